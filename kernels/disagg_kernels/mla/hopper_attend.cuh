// Attention of 64 heads of one token over tiles of 64 latents, which serve as keys and as values.
// A [64, 512] sum fills two warpgroups' registers, so each holds half of the channels. The first
// also scores the tile, and offers the softmax weights to the second. A third gathers the tiles.

static_assert(sizeof(Shared) <= SHARED_BYTES);

constexpr float SLACK = 8;  // weights may reach 2^SLACK before the sums are rescaled
constexpr int OWN_PANELS = RANK / 64 / 2, OWN_HEADS = HEAD_TILE / GROUP;

// A thread has two rows: heads g and g + 8 of its warp's 16.
struct Softmax {
  float peak[2] = {FLOOR, FLOOR}, mass[2] = {};

  // Gives the tile's weights, and returns what the sums so far must be multiplied by.
  DEVICE float2 fold(float (&scores)[32], u64 upper, u64 lower, float scale, u32 (&weights)[16]) {
    if (~(upper & lower)) {
      u64 valid[] = {upper >> threadIdx.x % 4 * 2, lower >> threadIdx.x % 4 * 2};
#pragma unroll
      for (int i = 0; i < 32; i++) scores[i] = valid[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1 ? scores[i] : MINUS_INFINITY;
    }
    float shrink[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float top[2] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < 16; i++) top[i % 2] = fmaxf(top[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      float best = fmaxf(top[0], top[1]) * scale;
      best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
      best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
      bool grows = best > peak[row] + SLACK;
      shrink[row] = grows ? exp2_fast(peak[row] - best) : 1;
      peak[row] = grows ? best : peak[row];
      mass[row] *= shrink[row];
    }
#pragma unroll
    for (int i = 0; i < 16; i++) {
      float left = exp2_fast(fmaf(scores[2 * i], scale, -peak[i % 2]));
      float right = exp2_fast(fmaf(scores[2 * i + 1], scale, -peak[i % 2]));
      mass[i % 2] += left + right;
      weights[i] = pack_bf16(left, right);
    }
    return {shrink[0], shrink[1]};
  }

  // Returns what normalises the sums, and leaves the log-sum-exp in `peak`.
  DEVICE float2 finish() {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      mass[row] += __shfl_xor_sync(ALL_LANES, mass[row], 1);
      mass[row] += __shfl_xor_sync(ALL_LANES, mass[row], 2);
      mass[row] = mass[row] == 0 ? 1 : mass[row];
      peak[row] += log2_fast(mass[row]);
    }
    return {reciprocal(mass[0]), reciprocal(mass[1])};
  }
};

// Each warp loads the part of the block that it later passes its output through.
template <int HALF>
DEVICE void load_queries(const Arguments& a, int group, Block& queries) {
  int thread = fresh_thread_index() & 127, unit = thread % 8;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int row = thread / 32 * 16 + 4 * i + thread % 32 / 8, head = blockIdx.x * HEAD_TILE + row % OWN_HEADS;
    int token = group * GROUP + row / OWN_HEADS;
    const u16* latent = a.q_latent + token * a.q_stride + head * a.q_head_stride + 8 * unit;
#pragma unroll
    for (int panel = HALF * OWN_PANELS; panel < (HALF + 1) * OWN_PANELS; panel++) {
      copy_async(&queries[panel].unit(row, unit), latent + 64 * panel, head < a.heads);
    }
    if (HALF && SHARED_KEY) {
      const u16* rest = a.q_shared + token * a.shared_stride + head * a.shared_head_stride + 8 * unit;
      copy_async(&queries[PANELS - 1].unit(row, unit), rest, head < a.heads);
    }
  }
  wait_for_copies();
  publish_to_wgmma();
  sync_threads(1, 256);
}

// To rows [heads, RANK], through shared memory so that the stores are whole lines.
template <int HALF>
DEVICE void store_output(const float (&sums)[128], float2 factors, Block& staging, u16* rows, int heads) {
  int thread = fresh_thread_index() & 127, top = thread / 32 * 16, lane = thread % 32;
#pragma unroll
  for (int i = 0; i < 64; i++) {
    float factor = i % 2 ? factors.y : factors.x;
    uint4& unit = staging[HALF * OWN_PANELS + i / 16].unit(top + i % 2 * 8 + lane / 4, i / 2 % 8);
    ((u32*)&unit)[lane % 4] = pack_bf16(sums[2 * i] * factor, sums[2 * i + 1] * factor);
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < 16; row++) {
    int head = blockIdx.x * HEAD_TILE + top + row;
    uint4 unit = staging[HALF * OWN_PANELS + lane / 8].unit(top + row, lane % 8);
    if (head < heads) ((uint4*)(rows + head * RANK))[32 * HALF + lane] = unit;
  }
  __syncwarp();
}

DEVICE void score(const Block& queries, const Block& keys, float (&scores)[32]) {
  u64 left = panels_at(queries), right = panels_at(keys);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 4 * PANELS; i++) {
    int offset = (i / 4 * sizeof(Panel<64>) + i % 4 * 32) / 16;
    wgmma_from_shared(scores, i > 0, left + offset, right + offset);
  }
  wgmma_commit();
  wgmma_wait();
  pin(scores);
}

// sums <- sums * factors + weights values
DEVICE void mix(float (&sums)[128], float2 factors, u32 (&weights)[16], const Panel<64>* values) {
  if (__ballot_sync(ALL_LANES, factors.x != 1 || factors.y != 1)) {
#pragma unroll
    for (int i = 0; i < 128; i++) sums[i] *= i / 2 % 2 ? factors.y : factors.x;
  }
  pin(sums), pin(weights);
  u64 first = panels_at(values);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 8; i++) {
    int offset = (i % 2 * 2 * sizeof(Panel<64>) + i / 2 * 16 * 128) / 16;
    wgmma<128, true, BF16>(sums + i % 2 * 64, true, weights + i / 2 * 4, first + offset);
  }
  wgmma_commit();
  wgmma_wait();
  pin(sums), pin(weights);
}

// Passes a thread's factors, and its weights if it has any, from the first half to the second.
template <int HALF>
DEVICE void hand_over(Shared& shared, int turn, float2& factors, u32* weights) {
  int thread = threadIdx.x % 128;
  HALF ? barrier_wait(&shared.offered, turn) : barrier_wait(&shared.taken, turn - 1);
  HALF ? factors = shared.factors[thread] : shared.factors[thread] = factors;
#pragma unroll
  for (int i = 0; i < (weights ? 4 : 0); i++) {
    u32* four = weights + 4 * i;
    if (HALF) unpack_words(four, shared.weights[i][thread]);
    else shared.weights[i][thread] = {four[0], four[1], four[2], four[3]};
  }
  barrier_arrive(HALF ? &shared.taken : &shared.offered);
}

template <int HALF>
DEVICE void attend(const Arguments& a, Shared& shared) {
  Share<TilesOfToken> share({a}, a.tokens, a.parts != nullptr);
  int step = 0, turn = 0;
  for (Piece piece; share.next(piece);) {
    load_queries<HALF>(a, piece.unit, shared.queries);
    Softmax softmax;
    float sums[128] = {};
    float2 factors;
    for (int end = step + piece.end - piece.first; step < end; step++) {
      int stage = step % STAGES;
      u32 weights[16];
      if (!HALF) {
        barrier_wait(&shared.filled[stage], step / STAGES);
        publish_to_wgmma();
        auto valid = [&](int row) { return *(const u64*)shared.valid[stage][GROUP > 1 ? row / OWN_HEADS : 0]; };
        u64 top = valid(threadIdx.x / 32 * 16), bottom = valid(threadIdx.x / 32 * 16 + 8);
        float scores[32];
        score(shared.queries, shared.keys[stage], scores);
        factors = softmax.fold(scores, top, bottom, a.scale, weights);
      }
      hand_over<HALF>(shared, turn++, factors, weights);
      mix(sums, factors, weights, &shared.keys[stage][HALF * OWN_PANELS]);
      barrier_arrive(&shared.emptied[stage]);
    }
    if (!HALF) factors = softmax.finish();
    hand_over<HALF>(shared, turn++, factors, nullptr);

    i64 slot = blockIdx.y + piece.unit;
    u16* rows = piece.pieces > 1 ? a.parts + slot * a.heads * RANK : a.out + (i64)piece.unit * a.heads * RANK;
    store_output<HALF>(sums, factors, shared.queries, rows, a.heads);
    if (HALF || !a.parts) continue;
    int thread = fresh_thread_index();
    int head = blockIdx.x * HEAD_TILE + thread / 32 * 16 + thread % 32 / 4 + thread % 2 * 8;
    if (head < a.heads) a.lse[slot * a.heads + head] = thread % 2 ? softmax.peak[1] : softmax.peak[0];
    if (thread < 2 && piece.first == 0) a.pieces[2 * piece.unit + thread] = thread ? piece.pieces : slot;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_latents(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  Shared& shared = *(Shared*)shared_memory();
  if (threadIdx.x < STAGES) {
    barrier_init(&shared.filled[threadIdx.x], 128);
    barrier_init(&shared.emptied[threadIdx.x], 256);
    barrier_init(threadIdx.x ? &shared.taken : &shared.offered, 128);
  }
  __syncthreads();
  int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    grow_registers<200>();
    attend<0>(a, shared);
  } else if (warpgroup == 1) {
    grow_registers<176>();
    attend<1>(a, shared);
  } else {
    shrink_registers<128>();
    PACKED ? gather_packed(a, shared) : gather(a, shared);
    wait_for_copies();
  }
}
