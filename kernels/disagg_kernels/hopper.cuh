// Hopper's instructions, one thin function each. It includes nothing, so NVRTC needs no headers.
//
// A *tile* is an 8 x 8 matrix of 16-bit values. In registers it is one word a lane: lane 4g + t
// holds row g, columns 2t and 2t + 1. In shared memory it is 128 contiguous bytes, row by row.

#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define MINUS_INFINITY __uint_as_float(0xff800000)

DEVICE unsigned char* shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return memory;
}
DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }
// shared_memory(), held in a register. The compiler would work its address out again in every loop.
DEVICE unsigned char* held_shared_memory() {
  return (unsigned char*)__cvta_shared_to_generic(__shfl_sync(0xffffffff, shared_address(shared_memory()), 0));
}
// threadIdx.x, unknown to the optimiser: what follows from it is not kept in registers over a loop.
DEVICE int fresh_thread_index() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Arithmetic.

DEVICE float exp2_fast(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float log2_fast(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float rsqrt_fast(float x) { asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float tanh_fast(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float min_keeping_nan(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE float max_keeping_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
// Bytes FIRST and FIRST + 1, each as a signed 16-bit integer.
template <int FIRST>
DEVICE u32 sign_extended(u32 bytes) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(bytes) : "n"(0x9180 + FIRST * 0x1111));
  return bytes;
}
DEVICE u32 mul_bf16(u32 a, u32 b) { asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
DEVICE u32 mul_f16(u32 a, u32 b) { asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
DEVICE u32 add_f16(u32 a, u32 b) { asm("add.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }

// Tiles in a warp's registers.

DEVICE u32 transposed(u32 tile) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(tile));
  return tile;
}

// a b^T + c, in fp16.
DEVICE u32 tile_product(u32 a, u32 b, u32 c) {
  u32 unused = 0;
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %2}, {%3}, {%0, %1};"
               : "+r"(c), "+r"(unused) : "r"(a), "r"(b));
  return c;
}

// sums[0, 1] += top b^T and sums[2, 3] += bottom b^T, where each operand is two tiles wide.
#define DEFINE_MMA(name, type)                                                                   \
  DEVICE void name(float (&sums)[4], const u32* top, const u32* bottom, const u32* b) {          \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                  \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                    \
                 : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(b[0]), "r"(b[1])); \
  }
DEFINE_MMA(mma_f16, "f16")
DEFINE_MMA(mma_bf16, "bf16")

// Lane 8i + r gives the place of row r of tile i.
DEVICE void store_tile_rows(void* row, const u32 (&tiles)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(tiles[0]), "r"(tiles[1]), "r"(tiles[2]), "r"(tiles[3]) : "memory");
}
// Four tiles to consecutive places.
DEVICE void store_tiles(void* first, const u32 (&tiles)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(first) + threadIdx.x % 32 * 16),
                  "r"(tiles[0]), "r"(tiles[1]), "r"(tiles[2]), "r"(tiles[3]) : "memory");
}

// Warpgroup products: sums[64, N] (+)= a[64, 16] b[16, N], with a in registers as four tiles
// (top left, bottom left, top right, bottom right) and b in shared memory, as tiles or as the panels
// of hopper_common.cuh. b has a row for each n, or with ROW_PER_K, a row for each k. In E4M3, two
// values stand in the place of each one.

enum Format { F16, BF16, E4M3 };

DEVICE u64 tiles_at(const void* first, u32 k_stride_bytes, u32 n_stride_bytes) {
  // In a cluster, an address also has the block's number.
  return (shared_address(first) >> 4 & 0x3fff) | k_stride_bytes >> 4 << 16 | (u64)(n_stride_bytes >> 4) << 32;
}
// Panels one after another. Their height matters only with ROW_PER_K.
DEVICE u64 panels_at(const void* first, int rows = 64) { return tiles_at(first, rows * 128, 8 * 128) | 1ull << 62; }

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)add), "n"((int)ROW_PER_K)
#define PLACES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PLACES_16 PLACES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_24 PLACES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define PLACES_32 PLACES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_48 PLACES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define PLACES_64 PLACES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define IF_ADDING(place) "{ .reg .pred add; setp.ne.b32 add, " place ", 0;\n"

#define WGMMA_128(shape, rest)                                                                        \
  asm volatile(IF_ADDING("%69") "wgmma.mma_async.sync.aligned.m64n128" shape " {" PLACES_64 "}, "     \
               "{%64, %65, %66, %67}, %68, add, 1, 1" rest "; }"                                      \
               : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48) : OPERANDS)

#define NARROW_BF16(n, places, a_and_b, adding, ...)                                                    \
  asm volatile(IF_ADDING(adding) "wgmma.mma_async.sync.aligned.m64n" n "k16.f32.bf16.bf16 {" places "}, " \
               a_and_b ", add, 1, 1, 0; }" : __VA_ARGS__ : OPERANDS)

template <int N, bool ROW_PER_K, Format FORMAT = F16>
DEVICE void wgmma(float* sums, bool add, const u32* a, u64 b) {
  static_assert(!ROW_PER_K || FORMAT == F16 || (FORMAT == BF16 && N == 128));
  if constexpr (FORMAT == BF16 && N == 16) {
    NARROW_BF16("16", PLACES_8, "{%8, %9, %10, %11}, %12", "%13", SUMS_4(0), SUMS_4(4));
  } else if constexpr (FORMAT == BF16 && N == 32) {
    NARROW_BF16("32", PLACES_16, "{%16, %17, %18, %19}, %20", "%21", SUMS_16(0));
  } else if constexpr (FORMAT == BF16 && N == 64) {
    NARROW_BF16("64", PLACES_32, "{%32, %33, %34, %35}, %36", "%37", SUMS_16(0), SUMS_16(16));
  } else if constexpr (N != 128) {
    static_assert(FORMAT == F16 && N == 32);
    asm volatile(IF_ADDING("%21") "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" PLACES_16 "}, "
                 "{%16, %17, %18, %19}, %20, add, 1, 1, %22; }" : SUMS_16(0) : OPERANDS);
  } else if constexpr (FORMAT == F16) {
    WGMMA_128("k16.f32.f16.f16", ", %70");
  } else if constexpr (FORMAT == BF16) {
    WGMMA_128("k16.f32.bf16.bf16", ", %70");
  } else {
    WGMMA_128("k32.f32.e4m3.e4m3", "");
  }
}

#define FROM_SHARED(shape, places, a_and_b, adding, rest, ...)                              \
  asm volatile(IF_ADDING(adding) "wgmma.mma_async.sync.aligned.m64n" shape " {" places "}, " \
               a_and_b ", add, 1, 1" rest "; }" : __VA_ARGS__ : "l"(a), "l"(b), "r"((int)add))
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)

// a is in shared memory too, with a row for each m.
template <int N = 64, Format FORMAT = BF16>
DEVICE void wgmma_from_shared(float* sums, bool add, u64 a, u64 b) {
  static_assert(FORMAT == BF16 ? N == 64 || N == 128 : FORMAT == E4M3 && (N == 48 || N == 96 || N == 128));
  if constexpr (N == 48) FROM_SHARED("48k32.f32.e4m3.e4m3", PLACES_24, "%24, %25", "%26", "", SUMS_16(0), SUMS_4(16), SUMS_4(20));
  else if constexpr (N == 64) FROM_SHARED("64k16.f32.bf16.bf16", PLACES_32, "%32, %33", "%34", ", 0, 0", SUMS_32(0));
  else if constexpr (N == 96) FROM_SHARED("96k32.f32.e4m3.e4m3", PLACES_48, "%48, %49", "%50", "", SUMS_32(0), SUMS_16(32));
  else if constexpr (FORMAT == BF16) FROM_SHARED("128k16.f32.bf16.bf16", PLACES_64, "%64, %65", "%66", ", 0, 0", SUMS_32(0), SUMS_32(32));
  else FROM_SHARED("128k32.f32.e4m3.e4m3", PLACES_64, "%64, %65", "%66", "", SUMS_32(0), SUMS_32(32));
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// For all but the last PENDING commits.
template <int PENDING = 0>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of these registers across a begin or a wait.
template <int N>
DEVICE void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i]) :: "memory");
}
template <int N>
DEVICE void pin(u32 (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(values[i]) :: "memory");
}

// Memory.

// 16 bytes, or zeros if not valid; they arrive by the next wait_for_copies.
DEVICE void copy_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0) : "memory");
}
DEVICE void copy_word_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :: "r"(shared_address(shared)), "l"(global), "r"(valid ? 4 : 0) : "memory");
}
// This thread's arrival, made once its copies so far have arrived.
DEVICE void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(barrier)) : "memory");
}
// The barrier's phase cannot end before this thread's copies so far have arrived.
DEVICE void hold_barrier_for_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" :: "r"(shared_address(barrier)) : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// For the copies of all but this thread's last PENDING commits.
template <int PENDING>
DEVICE void wait_for_commits() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
// One thread starts it, on a barrier that it sets up for the purpose. The bytes end phase 0. They are
// kept in L2 until `store_back` replaces them.
DEVICE void copy_bulk(void* shared, const void* global, u32 bytes, u64* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%3], 1;\n"
               "fence.proxy.async.shared::cta;\n"
               "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
               "{.reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 1.0;\n"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], policy;}"
               :: "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}
DEVICE void store_back(float4* global, float4 x) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_normal.b64 policy, 1.0;\n"
               "st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, policy;}"
               :: "l"(global), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
}
DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" :: "l"(global)); }
// Of memory that this block will not read again. A non-coherent load could move before `pdl_wait`.
DEVICE uint4 load_once(const uint4* global) {
  uint4 x;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(global));
  return x;
}
// In one instruction. The compiler may use two, which each fill only half of a sector.
DEVICE void store_whole(uint2* global, uint2 x) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" :: "l"(global), "r"(x.x), "r"(x.y) : "memory");
}
// Makes this thread's stores to shared memory visible to wgmma and the TMA.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The tensor memory accelerator (TMA) copies a box of a matrix, whose rows are 128 bytes, to or from a
// panel. What lies outside the matrix is read as zeros, and is not written.

struct alignas(64) TensorMap { u64 opaque[16]; };  // from cuda_program.tensor_map

// An arrival, after which the phase also waits for so many bytes of boxes.
DEVICE void arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}
DEVICE void load_box(void* shared, const TensorMap& map, int row, int column, u64* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(shared_address(shared)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier)) : "memory");
}
// To the same place, and the same barrier, in both blocks of a cluster.
DEVICE void multicast_box(void* shared, const TensorMap& map, int row, int column, u64* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(shared_address(shared)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier)),
                  "h"((u16)3) : "memory");
}
DEVICE void load_bytes(void* shared, const void* global, u32 bytes, u64* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}
// From this block's shared memory to another's in the cluster. `to` and `barrier` are places there.
DEVICE void send_bytes(int block, void* to, const void* from, u32 bytes, u64* barrier) {
  asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %4; mapa.shared::cluster.u32 barrier, %3, %4;\n"
               "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [to], [%1], %2, [barrier]; }"
               :: "r"(shared_address(to)), "r"(shared_address(from)), "r"(bytes), "r"(shared_address(barrier)), "r"(block)
               : "memory");
}
// The same for one value from registers, to any block of the cluster. It needs no fence.
DEVICE void send_value(int block, float4* to, float4 x, u64* barrier) {
  asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier]; }"
               :: "r"(shared_address(to)), "r"(shared_address(barrier)), "r"(block), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}
DEVICE void store_box(const TensorMap& map, int row, int column, const void* shared) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
               "cp.async.bulk.commit_group;"
               :: "l"(&map), "r"(column), "r"(row), "r"(shared_address(shared)) : "memory");
}
// Until all but the last PENDING of this thread's stores have left shared memory.
template <int PENDING>
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory"); }

// Synchronisation.

// Programmatic dependent launch (PDL). Every kernel may start while earlier ones still run. Until it has
// waited for them, it may read only weights and uploads, and may neither write nor end.
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// The next kernel may start, once every block has said so.
DEVICE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// True in one lane of the warp. The compiler knows that, and so starts a TMA copy without a loop over lanes.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}
// Counts towards a sync_threads without waiting for it.
DEVICE void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
// At the barrier in the same place in that block of the cluster.
DEVICE void barrier_arrive_in(int block, u64* barrier) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" :: "r"(shared_address(barrier)), "r"(block) : "memory");
}
DEVICE void barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
DEVICE void barrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}
// Until phase number `phase`, counted from 0, is complete. Phase -1 is complete from the start.
DEVICE void barrier_wait(u64* barrier, int phase) {
  asm volatile("{ .reg .pred done;\n"
               "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra AGAIN; }" :: "r"(shared_address(barrier)), "r"(phase & 1) : "memory");
}
template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
