// hopper.cuh on a CPU: each thread of a block is a fibre, and each instruction does what the PTX
// manual says. It checks a kernel's arithmetic, layouts and barriers, not its memory ordering.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define MINUS_INFINITY (-INFINITY)
using std::max;
using std::min;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
struct alignas(8) uint2 { u32 x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

static struct { u32 x, y, z; } threadIdx, blockIdx, gridDim;
alignas(1024) static unsigned char memory[228 << 10];
static ucontext_t scheduler, fibres[1024];
static int block_threads;
static bool progressed;

inline int fresh_thread_index() { return threadIdx.x; }
inline void yield() { swapcontext(&fibres[threadIdx.x], &scheduler); }

struct Barrier { u16 expected, arrived; int phase; };
inline void barrier_init(u64* b, u32 arrivals) { *(Barrier*)b = {(u16)arrivals, 0, 0}; }
inline void barrier_arrive(u64* at) {
  Barrier& b = *(Barrier*)at;
  progressed = true;
  if (++b.arrived == b.expected) b.arrived = 0, b.phase++;
}
inline void barrier_wait(u64* b, int phase) { while ((((Barrier*)b)->phase & 1) == (phase & 1)) yield(); }
inline void meet(Barrier& b, int threads) {
  int phase = b.phase;
  b.expected = threads;
  barrier_arrive((u64*)&b);
  barrier_wait((u64*)&b, phase);
}
static Barrier named[16], warps[32];
inline void __syncthreads() { meet(named[0], block_threads); }
inline void sync_threads(int barrier, int threads) { meet(named[barrier], threads); }
inline void __syncwarp() { meet(warps[threadIdx.x / 32], 32); }

// Every lane's words, once the whole warp has offered them: lanes[lane][word].
using Words = u32[6];
inline const Words* exchange(std::initializer_list<u32> words) {
  static Words offered[32][2][32];
  int warp = threadIdx.x / 32;
  Words* lanes = offered[warp][warps[warp].phase & 1];
  std::copy(words.begin(), words.end(), lanes[threadIdx.x % 32]);
  meet(warps[warp], 32);
  return lanes;
}

template <typename To, typename From>
To bits(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(u32 x) { return bits<float>(x); }
inline u32 __float_as_uint(float x) { return bits<u32>(x); }
inline void atomicAdd(int* at, int x) { *at += x; }
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline int __ffs(u32 x) { return __builtin_ffs(x); }
template <typename T>
T __shfl_sync(u32, T x, int lane) { return bits<T>(exchange({bits<u32>(x)})[lane][0]); }
template <typename T>
T __shfl_up_sync(u32 mask, T x, int by) {
  int lane = threadIdx.x % 32;
  return __shfl_sync(mask, x, lane >= by ? lane - by : lane);
}
template <typename T>
T __shfl_xor_sync(u32 mask, T x, int flipped) { return __shfl_sync(mask, x, threadIdx.x % 32 ^ flipped); }
inline int __reduce_add_sync(u32, int x) {
  int sum = 0;
  auto lanes = exchange({(u32)x});
  for (int lane = 0; lane < 32; lane++) sum += lanes[lane][0];
  return sum;
}
inline u32 __ballot_sync(u32, bool vote) {
  u32 votes = 0;
  auto lanes = exchange({vote});
  for (int lane = 0; lane < 32; lane++) votes |= lanes[lane][0] << lane;
  return votes;
}

inline float flushed(float x) { return std::fabs(x) < 1.17549435e-38f ? 0 : x; }
inline float exp2_fast(float x) { return flushed(std::exp2(x)); }
inline float log2_fast(float x) { return std::log2(x); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float rsqrt_fast(float x) { return 1 / std::sqrt(x); }
inline float max_keeping_nan(float x, float y) { return x < y ? y : x; }
inline float f16(u32 pair, int half) { return bits<_Float16>((u16)(pair >> 16 * half)); }
inline float bf16(u32 pair, int half) { return bits<float>(pair >> 16 * half << 16); }
inline u32 pack_f16(float low, float high) { return bits<u16>((_Float16)low) | bits<u16>((_Float16)high) << 16; }
inline u32 pack_bf16(float low, float high) {
  auto round = [](float x) { u32 b = bits<u32>(x); return x != x ? 0x7fff : (b + 0x7fff + (b >> 16 & 1)) >> 16; };
  return round(low) | round(high) << 16;
}
inline float e4m3(u32 byte) {
  int exponent = byte >> 3 & 15, mantissa = byte & 7;
  float size = (byte & 127) == 127 ? NAN : exponent ? (8 + mantissa << exponent) / 1024.0f : mantissa / 512.0f;
  return byte & 128 ? -size : size;
}
inline u32 pack_e4m3(float low, float high) {
  auto nearest = [](float x) -> u32 {
    if (x != x) return 127;
    float size = min(std::fabs(x), 448.0f);
    int exponent = size < 0x1p-6f ? -6 : std::ilogb(size);
    return std::signbit(x) << 7 | (exponent + 6) * 8 + (int)std::nearbyint(std::ldexp(size, 3 - exponent));
  };
  return nearest(low) | nearest(high) << 8;
}
template <int FIRST>
u32 sign_extended(u32 bytes) { return (u16)(signed char)(bytes >> 8 * FIRST) | (u32)(signed char)(bytes >> 8 * FIRST + 8) << 16; }
inline u32 mul_bf16(u32 a, u32 b) { return pack_bf16(bf16(a, 0) * bf16(b, 0), bf16(a, 1) * bf16(b, 1)); }
inline u32 fma_bf16(u32 a, u32 b, u32 c) {
  return pack_bf16(bf16(a, 0) * bf16(b, 0) + bf16(c, 0), bf16(a, 1) * bf16(b, 1) + bf16(c, 1));
}
inline u32 mul_f16(u32 a, u32 b) { return pack_f16(f16(a, 0) * f16(b, 0), f16(a, 1) * f16(b, 1)); }
inline u32 add_f16(u32 a, u32 b) { return pack_f16(f16(a, 0) + f16(b, 0), f16(a, 1) + f16(b, 1)); }

inline int my_row() { return threadIdx.x % 32 / 4; }
inline int my_column(int half) { return threadIdx.x % 4 * 2 + half; }
// This lane's entry of tile `a` times tile `b` transposed, both given as offered words.
inline float entry(const Words* lanes, int a, int b, int half, float (*value)(u32, int)) {
  float sum = 0;
  for (int k = 0; k < 8; k++) {
    sum += value(lanes[4 * my_row() + k / 2][a], k % 2) * value(lanes[4 * my_column(half) + k / 2][b], k % 2);
  }
  return sum;
}
inline u32 transposed(u32 tile) {
  auto lanes = exchange({tile});
  auto at = [&](int half) { return lanes[4 * my_column(half) + my_row() / 2][0] >> my_row() % 2 * 16 & 0xffff; };
  return at(0) | at(1) << 16;
}
inline u32 tile_product(u32 a, u32 b, u32 c) {
  auto lanes = exchange({a, b});
  return pack_f16(entry(lanes, 0, 1, 0, f16) + f16(c, 0), entry(lanes, 0, 1, 1, f16) + f16(c, 1));
}
template <float (*VALUE)(u32, int)>
void mma(float (&sums)[4], const u32* top, const u32* bottom, const u32* b) {
  auto lanes = exchange({top[0], top[1], bottom[0], bottom[1], b[0], b[1]});
  for (int i = 0; i < 4; i++) {
    sums[i] += entry(lanes, i / 2 * 2, 4, i % 2, VALUE) + entry(lanes, i / 2 * 2 + 1, 5, i % 2, VALUE);
  }
}
constexpr auto mma_f16 = mma<f16>;
constexpr auto mma_bf16 = mma<bf16>;
inline void store_tiles(void* first, const u32 (&tiles)[4]) {
  for (int i = 0; i < 4; i++) ((u32*)first)[32 * i + threadIdx.x % 32] = tiles[i];
}

inline unsigned char* shared_memory() { return memory; }
inline u64 tiles_at(const void* first, u32 k_stride_bytes, u32 n_stride_bytes) {
  return ((unsigned char*)first - memory) >> 4 | k_stride_bytes >> 4 << 16 | (u64)(n_stride_bytes >> 4) << 32;
}
inline u64 panels_at(const void* first) { return tiles_at(first, 64 * 128, 8 * 128) | 1ull << 62; }

// The 16 bits at (n, k) of an operand in shared memory.
inline u32 operand_at(u64 descriptor, int n, int k, bool row_per_k) {
  u32 at = 16 * (descriptor & 0x3fff), leading = 16 * (descriptor >> 16 & 0x3fff), stride = 16 * (descriptor >> 32 & 0x3fff);
  if (descriptor >> 62) {
    at += row_per_k ? n / 64 * leading + k / 8 * stride + k % 8 * 128 + n % 64 * 2 : n / 8 * stride + n % 8 * 128 + 2 * k;
    at ^= at >> 3 & 0x70;
  } else {
    at += k / 8 * leading + n / 8 * stride + 2 * (row_per_k ? k % 8 * 8 + n % 8 : n % 8 * 8 + k % 8);
  }
  return *(u16*)(memory + at);
}

enum Format { F16, BF16, E4M3 };
template <int N, bool ROW_PER_K, Format FORMAT, typename Left>
void add_products(float* sums, bool add, Left left, u64 b) {
  for (int i = 0; i < N / 2; i++) {
    if (!add) sums[i] = 0;
    for (int k = 0; k < 16; k++) {
      u32 x = left(i / 2 % 2, k), y = operand_at(b, i / 4 * 8 + my_column(i % 2), k, ROW_PER_K);
      if (FORMAT == E4M3) sums[i] += e4m3(x) * e4m3(y) + e4m3(x >> 8) * e4m3(y >> 8);
      else sums[i] += FORMAT == F16 ? f16(x, 0) * f16(y, 0) : bf16(x, 0) * bf16(y, 0);
    }
  }
}
template <int N, bool ROW_PER_K, Format FORMAT = F16>
void wgmma(float* sums, bool add, const u32* a, u64 b) {
  auto lanes = exchange({a[0], a[1], a[2], a[3]});
  auto left = [&](int bottom, int k) { return lanes[4 * my_row() + k % 8 / 2][k / 8 * 2 + bottom] >> k % 2 * 16; };
  add_products<N, ROW_PER_K, FORMAT>(sums, add, left, b);
}
inline void wgmma_from_shared(float* sums, bool add, u64 a, u64 b) {
  auto left = [&](int bottom, int k) { return operand_at(a, threadIdx.x % 128 / 32 * 16 + 8 * bottom + my_row(), k, false); };
  add_products<64, false, BF16>(sums, add, left, b);
}

inline void copy_async(void* shared, const void* global, bool valid) {
  valid ? memcpy(shared, global, 16) : memset(shared, 0, 16);
}
inline void wait_for_copies() {}
inline void hold_barrier_for_copies(u64*) {}
inline uint4 load_once(const uint4* global) { return *global; }
inline void copy_bulk(void* shared, const void* global, u32 bytes, u64* barrier) {
  memcpy(shared, global, bytes), barrier_init(barrier, 1), barrier_arrive(barrier);
}
inline void store_back(float4* global, float4 x) { *global = x; }
inline void prefetch(const void*) {}
inline void publish_to_wgmma() {}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
inline void wgmma_wait() {}
template <typename T> void pin(T&) {}
template <int> void grow_registers() {}
template <int> void shrink_registers() {}

// Runs every block, the last first. Returns false if one deadlocks.
inline bool run_grid(u32 x, u32 y, u32 z, int threads, std::function<void()> kernel) {
  static std::function<void()> body;
  static std::vector<bool> done;
  std::vector<char> stacks(threads << 15);
  body = kernel, gridDim = {x, y, z}, block_threads = threads;
  for (int block = x * y * z - 1; block >= 0; block--) {
    blockIdx = {block % x, block / x % y, block / x / y};
    memset(memory, 0xff, sizeof memory);  // NaN in every format
    done.assign(threads, false);
    for (int t = 0; t < threads; t++) {
      getcontext(&fibres[t]);
      fibres[t].uc_stack = {&stacks[t << 15], 0, 1 << 15};
      fibres[t].uc_link = &scheduler;
      makecontext(&fibres[t], [] { body(), done[threadIdx.x] = progressed = true; }, 0);
    }
    // Each warp runs as far as it can, which is the order most likely to expose a missing barrier.
    while (std::count(done.begin(), done.end(), false)) {
      bool any = false;
      for (int warp = 0; warp < threads; warp += 32) {
        do {
          progressed = false;
          for (int t = warp; t < warp + 32; t++) {
            if (!done[t]) threadIdx.x = t, swapcontext(&scheduler, &fibres[t]);
          }
          any |= progressed;
        } while (progressed);
      }
      if (!any) return false;
    }
  }
  return true;
}
