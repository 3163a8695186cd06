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
#define __cluster_dims__(...)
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
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

static struct { u32 x, y, z; } threadIdx, blockIdx, gridDim;
// The blocks of a cluster run together. `member` is the running thread's.
alignas(1024) static unsigned char memories[8][228 << 10];
static unsigned char* memory;
static ucontext_t scheduler, fibres[8][1024];
static int block_threads, cluster_blocks, member;
static bool progressed;

inline int fresh_thread_index() { return threadIdx.x; }
inline void yield() { swapcontext(&fibres[member][threadIdx.x], &scheduler); }
template <typename T>
T* in_member(int other, T* own) { return (T*)((unsigned char*)own - memory + memories[other]); }

struct Barrier { u32 expected : 14, arrived : 14, phase : 4; int bytes; };
inline void barrier_init(u64* b, u32 arrivals) { *(Barrier*)b = {arrivals, 0, 0, 0}; }
inline void barrier_count(u64* at, int arrivals, int bytes) {
  Barrier& b = *(Barrier*)at;
  progressed = true, b.arrived += arrivals, b.bytes += bytes;
  if (b.arrived == b.expected && !b.bytes) b.arrived = 0, b.phase++;
}
inline void barrier_arrive(u64* b) { barrier_count(b, 1, 0); }
inline void barrier_arrive_in(int other, u64* b) { barrier_arrive(in_member(other, b)); }
inline void arrive_expecting(u64* b, u32 bytes) { barrier_count(b, 1, bytes); }
inline void barrier_wait(u64* b, int phase) { while ((((Barrier*)b)->phase & 1) == (phase & 1)) yield(); }
inline void meet(Barrier& b, int threads, bool waits = true) {
  int phase = b.phase;
  b.expected = threads;
  barrier_arrive((u64*)&b);
  if (waits) barrier_wait((u64*)&b, phase);
}
static Barrier named[8][16], warps[8][32], cluster;
inline void __syncthreads() { meet(named[member][0], block_threads); }
inline void sync_threads(int barrier, int threads) { meet(named[member][barrier], threads); }
inline void signal_threads(int barrier, int threads) { meet(named[member][barrier], threads, false); }
inline void sync_cluster() { meet(cluster, cluster_blocks * block_threads); }
inline void __syncwarp() { meet(warps[member][threadIdx.x / 32], 32); }

inline bool elected() { return __syncwarp(), threadIdx.x % 32 == 0; }

// Every lane's words, once the whole warp has offered them: lanes[lane][word].
using Words = u32[6];
inline const Words* exchange(std::initializer_list<u32> words) {
  static Words offered[8][32][2][32];
  int warp = threadIdx.x / 32;
  Words* lanes = offered[member][warp][warps[member][warp].phase & 1];
  std::copy(words.begin(), words.end(), lanes[threadIdx.x % 32]);
  meet(warps[member][warp], 32);
  return lanes;
}

template <typename To, typename From>
To bits(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(u32 x) { return bits<float>(x); }
inline u32 __float_as_uint(float x) { return bits<u32>(x); }
inline int atomicAdd(int* at, int x) { return (*at += x) - x; }
inline void atomicOr(u32* at, u32 x) { *at |= x; }
inline u32 __byte_perm(u32 low, u32 high, u32 choices) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= (((u64)high << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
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
inline float tanh_fast(float x) { return std::tanh(x); }
inline float min_keeping_nan(float x, float y) { return x > y || y != y ? y : x; }
inline float max_keeping_nan(float x, float y) { return x < y || y != y ? y : x; }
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
inline void store_tile_rows(void* row, const u32 (&tiles)[4]) {
  auto lanes = exchange({u32((unsigned char*)row - memory)});
  for (int i = 0; i < 4; i++) ((u32*)(memory + lanes[8 * i + my_row()][0]))[threadIdx.x % 4] = tiles[i];
}
inline void store_tiles(void* first, const u32 (&tiles)[4]) {
  for (int i = 0; i < 4; i++) ((u32*)first)[32 * i + threadIdx.x % 32] = tiles[i];
}

inline unsigned char* shared_memory() { return memory; }
inline unsigned char* held_shared_memory() { return memory; }
inline u64 tiles_at(const void* first, u32 k_stride_bytes, u32 n_stride_bytes) {
  return ((unsigned char*)first - memory) >> 4 | k_stride_bytes >> 4 << 16 | (u64)(n_stride_bytes >> 4) << 32;
}
inline u64 panels_at(const void* first, int rows = 64) { return tiles_at(first, rows * 128, 8 * 128) | 1ull << 62; }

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
  static const std::vector<float2> meanings = [] {
    std::vector<float2> all;
    for (u32 x = 0; x < 1 << 16; x++) {
      all.push_back(FORMAT == E4M3 ? float2{e4m3(x), e4m3(x >> 8)} : float2{FORMAT == F16 ? f16(x, 0) : bf16(x, 0), 0});
    }
    return all;
  }();
  if (!add) std::fill_n(sums, N / 2, 0);
  for (int k = 0; k < 16; k++) {
    float2 rows[] = {meanings[(u16)left(0, k)], meanings[(u16)left(1, k)]};
    for (int i = 0; i < N / 4; i++) {
      float2 y = meanings[operand_at(b, i / 2 * 8 + my_column(i % 2), k, ROW_PER_K)];
      for (int row : {0, 1}) sums[i / 2 * 4 + 2 * row + i % 2] += rows[row].x * y.x + rows[row].y * y.y;
    }
  }
}
template <int N, bool ROW_PER_K, Format FORMAT = F16>
void wgmma(float* sums, bool add, const u32* a, u64 b) {
  auto lanes = exchange({a[0], a[1], a[2], a[3]});
  auto left = [&](int bottom, int k) { return lanes[4 * my_row() + k % 8 / 2][k / 8 * 2 + bottom] >> k % 2 * 16; };
  add_products<N, ROW_PER_K, FORMAT>(sums, add, left, b);
}
template <int N = 64, Format FORMAT = BF16>
void wgmma_from_shared(float* sums, bool add, u64 a, u64 b) {
  auto left = [&](int bottom, int k) { return operand_at(a, threadIdx.x % 128 / 32 * 16 + 8 * bottom + my_row(), k, false); };
  add_products<N, false, FORMAT>(sums, add, left, b);
}

inline void copy_async(void* shared, const void* global, bool valid) {
  valid ? memcpy(shared, global, 16) : memset(shared, 0, 16);
}
inline void copy_word_async(void* shared, const void* global, bool valid) { *(u32*)shared = valid ? *(const u32*)global : 0; }
inline void arrive_after_copies(u64* barrier) { barrier_arrive(barrier); }
inline void wait_for_copies() {}
inline void commit_copies() {}
template <int> void wait_for_commits() {}
inline void pdl_wait() {}
inline void pdl_trigger() {}
inline void hold_barrier_for_copies(u64*) {}
inline void store_whole(uint2* global, uint2 x) { *global = x; }
inline uint4 load_once(const uint4* global) { return *global; }
inline void copy_bulk(void* shared, const void* global, u32 bytes, u64* barrier) {
  memcpy(shared, global, bytes), barrier_init(barrier, 1), barrier_arrive(barrier);
}
inline void store_back(float4* global, float4 x) { *global = x; }
inline void prefetch(const void*) {}
inline void publish_to_wgmma() {}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <int = 0> void wgmma_wait() {}
template <typename T> void pin(T&) {}
template <int> void grow_registers() {}
template <int> void shrink_registers() {}

struct TensorMap { i64 address, itemsize, rows, columns, stride, box_rows, unused[10]; };
// Calls visit(byte of the panel, byte of the matrix or null) over a box.
template <typename Visit>
void for_each_byte(const void* panel, const TensorMap& map, i64 top, i64 left, Visit visit) {
  if (((unsigned char*)panel - memories[0]) % 1024 || map.address % 16 || map.stride * map.itemsize % 16) abort();
  for (int at = 0; at < map.box_rows * 128; at++) {
    i64 row = top + at / 128, byte = left * map.itemsize + at % 128;
    bool inside = row < map.rows && byte < map.columns * map.itemsize;
    visit(((char*)panel)[at ^ (at >> 3 & 0x70)], inside ? (char*)map.address + row * map.stride * map.itemsize + byte : nullptr);
  }
}
inline void load_box(void* shared, const TensorMap& map, int row, int column, u64* barrier) {
  for_each_byte(shared, map, row, column, [](char& to, char* from) { to = from ? *from : 0; });
  barrier_count(barrier, 0, -128 * map.box_rows);
}
inline void multicast_box(void* shared, const TensorMap& map, int row, int column, u64* barrier) {
  for (int other : {0, 1}) load_box(in_member(other, shared), map, row, column, in_member(other, barrier));
}
inline void store_box(const TensorMap& map, int row, int column, const void* shared) {
  for_each_byte(shared, map, row, column, [](char& from, char* to) { if (to) *to = from; });
}
inline void load_bytes(void* shared, const void* global, u32 bytes, u64* barrier) {
  memcpy(shared, global, bytes), barrier_count(barrier, 0, -bytes);
}
inline void send_bytes(int other, void* to, const void* from, u32 bytes, u64* barrier) {
  load_bytes(in_member(other, to), from, bytes, in_member(other, barrier));
}
inline void send_value(int other, float4* to, float4 x, u64* barrier) { send_bytes(other, to, &x, 16, barrier); }
template <int> void wait_for_stores() {}

// Runs every cluster of blocks, the last first. Returns false if one deadlocks.
inline bool run_grid(u32 x, u32 y, u32 z, int threads, int members, std::function<void()> kernel) {
  static std::function<void()> body;
  static std::vector<bool> done;
  std::vector<char> stacks(members * threads << 15);
  body = kernel, gridDim = {x, y, z}, block_threads = threads, cluster_blocks = members;
  for (int first = x * y * z - members; first >= 0; first -= members) {
    memset(memories, 0xff, members * sizeof memories[0]);  // NaN in every format
    memset(named, 0, sizeof named);
    done.assign(members * threads, false);
    for (int t = 0; t < members * threads; t++) {
      ucontext_t& fibre = fibres[t / threads][t % threads];
      getcontext(&fibre);
      fibre.uc_stack = {&stacks[t << 15], 0, 1 << 15};
      fibre.uc_link = &scheduler;
      makecontext(&fibre, [] { body(), done[member * block_threads + threadIdx.x] = progressed = true; }, 0);
    }
    // Each warp runs as far as it can, which is the order most likely to expose a missing barrier.
    while (std::count(done.begin(), done.end(), false)) {
      bool any = false;
      for (int warp = 0; warp < members * threads; warp += 32) {
        member = warp / threads, memory = memories[member];
        u32 block = first + member;
        blockIdx = {block % x, block / x % y, block / x / y};
        do {
          progressed = false;
          for (int t = warp; t < warp + 32; t++) {
            if (!done[t]) threadIdx.x = t % threads, swapcontext(&scheduler, &fibres[member][t % threads]);
          }
          any |= progressed;
        } while (progressed);
      }
      if (!any) return false;
    }
  }
  return true;
}
