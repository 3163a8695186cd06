// Flash attention for prefill, in bf16, with values of 128 channels. Blocks are persistent.
//
// It is bound by the tensor cores. Two warpgroups of 64 queries take turns at them: each starts the next
// tile's scores and the last tile's mixture together, and does its softmax during the other's turn. One
// thread of a third warpgroup loads the tiles. The host defines:
//   KEY_PANELS, SHARED_PANELS  a key's channels / 64: a head's own, and those common to all heads
//   RESUME  0: causal attention within each sequence. 1: every query sees all the keys, and the softmax
//           goes on from `out` and `lse`
//   CLUSTER 2 if pairs of blocks take neighbouring queries, and share the loads of keys and values

constexpr int TILE = 128, PANELS = KEY_PANELS + SHARED_PANELS, VALUE_DIM = 128, STAGES = 2;
constexpr int SECTION = 4;       // heads that run together, so that their keys stay in the L2 cache
constexpr float FLOOR = -1e30f;  // as in triton_softmax.py
constexpr float SLACK = 8;       // weights may reach 2^SLACK before the sums are rescaled

// Mirrors hopper.Arguments.
struct Arguments {
  TensorMap q, keys, shared_keys, values;
  u16* out;    // [tokens, heads, VALUE_DIM]
  float* lse;  // [tokens, heads], in base 2
  const int* starts;
  int* counter;
  u16* rounded;  // the output in e4m3, or null
  float* scales;
  int sequences, slots, heads, group, key_count, q_head_stride, key_head_stride, value_head_stride;
  int scales_stride, keeps;  // whether `out` and `lse` are written
  float scale;  // for base 2
};

// A tile of queries of one head. Its tiles of keys are visited from the last, which alone needs a mask.
struct alignas(16) Work {
  int head, first, count, tiles;
};

struct Shared {
  Panel<TILE> q[PANELS], keys[STAGES][PANELS], values[STAGES][2];
  Work work;  // given with the queries; no tiles means the end
  u64 q_filled, q_emptied, keys_filled[STAGES], keys_emptied[STAGES], values_filled[STAGES], values_emptied[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Sequence n's tiles take the slots from this one on, which leaves at most one empty.
DEVICE int first_slot(const Arguments& a, int n) { return (a.starts[n] - a.starts[0]) / TILE + n; }

// The longest come first within a section. An empty slot has no queries.
DEVICE Work find_work(const Arguments& a, int number) {
  int top = number / (SECTION * a.slots) * SECTION, heads = min(SECTION, a.heads - top), place = number - top * a.slots;
  int slot = a.slots - 1 - place / heads, n = 0;
  for (int end = a.sequences; end - n > 1;) {
    int middle = (n + end) / 2;
    if (first_slot(a, middle) <= slot) n = middle;
    else end = middle;
  }
  int tile = (slot - first_slot(a, n)) * CLUSTER + blockIdx.x % CLUSTER, first = a.starts[n] + tile * TILE;
  return {top + place % heads, first, min(a.starts[n + 1] - first, TILE), RESUME ? (a.key_count + TILE - 1) / TILE : tile + 1};
}

DEVICE void load_panel(Panel<TILE>& panel, const TensorMap& map, int row, int column, u64* filled) {
  int own = blockIdx.x % CLUSTER * (TILE / CLUSTER);
  if (CLUSTER > 1) multicast_box(panel.units[own], map, row + own, column, filled);
  else load_box(&panel, map, row, column, filled);
}

// With RESUME all work is equally long, and needs no counter.
DEVICE void load(const Arguments& a, Shared& shared) {
  Ring<STAGES> ring;
  int done = 0;
  for (int number = blockIdx.x / CLUSTER; number < a.slots * a.heads;
       number = gridDim.x / CLUSTER + (RESUME ? number : atomicAdd(a.counter, 1))) {
    Work work = find_work(a, number);
    if (!RESUME && work.count <= 0) continue;
    int head = work.head / a.group, last = RESUME ? (work.tiles - 1) * TILE : work.first;
    for (int tile = 0; tile < work.tiles; tile++, ring.advance()) {
      int stage = ring.stage, row = last - tile * TILE;
      barrier_wait(&shared.keys_emptied[stage], ring.lap - 1);
      u64* filled = &shared.keys_filled[stage];
      arrive_expecting(filled, sizeof shared.keys[0]);
#pragma unroll
      for (int i = 0; i < KEY_PANELS; i++) load_panel(shared.keys[stage][i], a.keys, row, head * a.key_head_stride + 64 * i, filled);
      if (SHARED_PANELS) load_panel(shared.keys[stage][PANELS - 1], a.shared_keys, row, 0, filled);
      if (tile == 0) {
        barrier_wait(&shared.q_emptied, done++ - 1);
        shared.work = work;
        arrive_expecting(&shared.q_filled, sizeof shared.q);
#pragma unroll
        for (int i = 0; i < PANELS; i++) load_box(&shared.q[i], a.q, work.first, work.head * a.q_head_stride + 64 * i, &shared.q_filled);
      }
      barrier_wait(&shared.values_emptied[stage], ring.lap - 1);
      filled = &shared.values_filled[stage];
      arrive_expecting(filled, sizeof shared.values[0]);
#pragma unroll
      for (int i = 0; i < 2; i++) load_panel(shared.values[stage][i], a.values, row, head * a.value_head_stride + 64 * i, filled);
    }
  }
  barrier_wait(&shared.q_emptied, done - 1);
  shared.work.tiles = 0;
  barrier_arrive(&shared.q_filled);
}

// A thread has two queries. Entry 4j + 2r + c of its scores or sums is of query r, and column 8j + 2 (lane % 4) + c.
struct Softmax {
  float peak[2] = {FLOOR, FLOOR}, mass[2] = {}, shrink[2];

  // Turns scores into weights.
  DEVICE void fold(float (&scores)[64], float scale) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float top[2] = {scores[2 * r], scores[2 * r + 1]};
#pragma unroll
      for (int i = 2; i < 32; i++) top[i % 2] = fmaxf(top[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
      float best = fmaxf(top[0], top[1]) * scale;
      best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
      best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
      bool grows = best > peak[r] + SLACK;
      shrink[r] = grows ? exp2_fast(peak[r] - best) : 1;
      peak[r] = grows ? best : peak[r];
      mass[r] *= shrink[r];
    }
#pragma unroll
    for (int i = 0; i < 64; i++) mass[i / 2 % 2] += scores[i] = exp2_fast(fmaf(scores[i], scale, -peak[i / 2 % 2]));
  }

  // Readies the operands of the next mixture.
  DEVICE void prepare(const float (&scores)[64], u32 (&weights)[32], float (&sums)[64]) const {
#pragma unroll
    for (int i = 0; i < 32; i++) weights[i] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
    if (__ballot_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
      for (int i = 0; i < 64; i++) sums[i] *= shrink[i / 2 % 2];
    }
    pin(weights), pin(sums);
  }
};

DEVICE void start_scores(const Shared& shared, int warpgroup, int stage, float (&scores)[64]) {
  u64 q = panels_at(shared.q[0].units[64 * warpgroup]), keys = panels_at(shared.keys[stage]);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 4 * PANELS; i++) {
    int offset = (i / 4 * sizeof(Panel<TILE>) + i % 4 * 32) / 16;
    wgmma_from_shared<128>(scores, i > 0, q + offset, keys + offset);
  }
  wgmma_commit();
}

DEVICE void start_mixture(const Shared& shared, int stage, const u32 (&weights)[32], float (&sums)[64]) {
  u64 values = panels_at(shared.values[stage], TILE);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < TILE / 16; i++) wgmma<128, true, BF16>(sums, true, weights + 4 * i, values + i * 16 * 128 / 16);
  wgmma_commit();
}

DEVICE void release(u64* barrier) {
  int lane = threadIdx.x % 32;
  if (CLUSTER > 1 && lane < CLUSTER) barrier_arrive_in(lane, barrier);
  if (CLUSTER == 1 && lane == 0) barrier_arrive(barrier);
}

DEVICE int query_of(int r) { return threadIdx.x / 32 * 16 + 8 * r + threadIdx.x % 32 / 4; }

DEVICE void resume(const Arguments& a, const Work& work, Softmax& softmax, float (&sums)[64]) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    i64 row = (i64)(work.first + min(query_of(r), work.count - 1)) * a.heads + work.head;
    softmax.peak[r] = a.lse[row], softmax.mass[r] = 0.25f;  // four lanes share a query
#pragma unroll
    for (int j = 0; j < 16; j++) {
      u32 pair = ((const u32*)(a.out + row * VALUE_DIM))[4 * j + threadIdx.x % 4];
      sums[4 * j + 2 * r] = low_bf16(pair), sums[4 * j + 2 * r + 1] = high_bf16(pair);
    }
  }
}

DEVICE void store(const Arguments& a, const Work& work, const Softmax& softmax, const float (&sums)[64]) {
#pragma unroll
  for (int r = 0; r < 2; r++) {
    float mass = softmax.mass[r] + __shfl_xor_sync(ALL_LANES, softmax.mass[r], 1);
    mass += __shfl_xor_sync(ALL_LANES, mass, 2);
    bool live = query_of(r) < work.count;
    i64 row = (i64)(work.first + query_of(r)) * a.heads + work.head;
    float factor = reciprocal(mass), largest = 0;
    u32 pairs[16];
#pragma unroll
    for (int j = 0; j < 16; j++) pairs[j] = pack_bf16(sums[4 * j + 2 * r] * factor, sums[4 * j + 2 * r + 1] * factor);
    if (live && a.keeps) {
      a.lse[row] = softmax.peak[r] + log2_fast(mass);
#pragma unroll
      for (int j = 0; j < 16; j++) ((u32*)(a.out + row * VALUE_DIM))[4 * j + threadIdx.x % 4] = pairs[j];
    }
    if (!a.rounded) continue;
#pragma unroll
    for (u32 pair : pairs) largest = max_keeping_nan(largest, max_keeping_nan(fabsf(low_bf16(pair)), fabsf(high_bf16(pair))));
    float scale = e4m3_scale(largest_of_four_lanes(largest)), inverse = reciprocal(scale);
    if (!live) continue;
    a.scales[work.head * a.scales_stride + work.first + query_of(r)] = scale;
#pragma unroll
    for (int j = 0; j < 16; j++) {
      a.rounded[row * VALUE_DIM / 2 + 4 * j + threadIdx.x % 4] = pack_e4m3(low_bf16(pairs[j]) * inverse, high_bf16(pairs[j]) * inverse);
    }
  }
}

// The rows past a sequence's end are the next one's, and a weight of 0 would not hide a NaN there.
DEVICE void clear_values(Shared& shared, int warpgroup, const Ring<STAGES>& ring, int first) {
  barrier_wait(&shared.values_filled[ring.stage], ring.lap);
  for (int unit = 16 * first + threadIdx.x % 128; unit < 16 * TILE; unit += 128) {
    shared.values[ring.stage][unit / 8 % 2].units[unit / 16][unit % 8] = {0, 0, 0, 0};
  }
  publish_to_wgmma();
  sync_threads(3 + warpgroup, 128);
}

DEVICE void attend(const Arguments& a, Shared& shared, int warpgroup) {
  auto take_turn = [&] { sync_threads(1 + warpgroup, 256); };
  auto pass_turn = [&] { signal_threads(2 - warpgroup, 256); };
  if (warpgroup) pass_turn();
  Ring<STAGES> ring;
  for (int done = 0;; done++) {
    barrier_wait(&shared.q_filled, done);
    Work work = shared.work;
    int tiles = __shfl_sync(ALL_LANES, work.tiles, 0);
    if (!tiles) break;
    Softmax softmax;
    float scores[64], sums[64] = {};
    u32 weights[32];
    if (RESUME) resume(a, work, softmax, sums);
    else if (work.count < TILE) clear_values(shared, warpgroup, ring, work.count);

    barrier_wait(&shared.keys_filled[ring.stage], ring.lap);
    start_scores(shared, warpgroup, ring.stage, scores);
    wgmma_wait();
    pin(scores);
    release(&shared.keys_emptied[ring.stage]);
#pragma unroll
    for (int i = 0; i < 64; i++) {
      int last = RESUME ? (a.key_count - 1) % TILE : query_of(i / 2 % 2);
      if (i / 4 * 8 + i % 2 > last - int(threadIdx.x % 4 * 2)) scores[i] = MINUS_INFINITY;
    }
    softmax.fold(scores, a.scale);
    softmax.prepare(scores, weights, sums);

    for (int tile = 1; tile < tiles; tile++) {
      Ring<STAGES> previous = ring;
      ring.advance();
      barrier_wait(&shared.keys_filled[ring.stage], ring.lap);
      take_turn();
      start_scores(shared, warpgroup, ring.stage, scores);
      barrier_wait(&shared.values_filled[previous.stage], previous.lap);
      start_mixture(shared, previous.stage, weights, sums);
      pass_turn();
      wgmma_wait<1>();
      pin(scores);
      release(&shared.keys_emptied[ring.stage]);
      softmax.fold(scores, a.scale);
      pin(scores);
      wgmma_wait();
      pin(sums), pin(weights);
      release(&shared.values_emptied[previous.stage]);
      softmax.prepare(scores, weights, sums);
    }
    if (threadIdx.x % 32 == 0) barrier_arrive(&shared.q_emptied);
    barrier_wait(&shared.values_filled[ring.stage], ring.lap);
    start_mixture(shared, ring.stage, weights, sums);
    wgmma_wait();
    pin(sums), pin(weights);
    release(&shared.values_emptied[ring.stage]);
    ring.advance();
    store(a, work, softmax, sums);
  }
  if (!warpgroup) take_turn();  // the one that is left over
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
flash_attention(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  Shared& shared = *(Shared*)shared_memory();
  if (threadIdx.x == 0) {
    barrier_init(&shared.q_filled, 1), barrier_init(&shared.q_emptied, 8);
    for (int i = 0; i < STAGES; i++) {
      barrier_init(&shared.keys_filled[i], 1), barrier_init(&shared.keys_emptied[i], 8 * CLUSTER);
      barrier_init(&shared.values_filled[i], 1), barrier_init(&shared.values_emptied[i], 8 * CLUSTER);
    }
    publish_to_wgmma();
  }
  CLUSTER > 1 ? sync_cluster() : __syncthreads();
  int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (warpgroup == 2) {
    shrink_registers<40>();
    if (__shfl_sync(ALL_LANES, threadIdx.x / 32, 0) == 8 && elected()) load(a, shared);
  } else {
    grow_registers<232>();
    attend(a, shared, warpgroup);
  }
  if (CLUSTER > 1) __syncwarp(), sync_cluster();  // the other block may still arrive at this one's barriers
}
