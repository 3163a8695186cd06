// The prologue: a warpgroup turns a chunk's raw inputs into a Stage. Warp w takes channels
// [32w, 32w + 32); lane 4g + t takes 8 of them, for token g of each band.
//
// Decay is measured from the start of each band, so a product between bands has both factors at
// most 1. Inside a band one factor is a reciprocal. It fits bf16 for any gate because a token's
// decay is floored at exp(-10), which errs by less than a tenth of one fp16 rounding.

constexpr float LOG2_E = 1.4426950408889634f, LOG2_DECAY_FLOOR = -10 * LOG2_E, L2_EPS = 1e-6f;

// exp(g) = decay(x) with x = raw * slope + intercept, which folds in the bias and the base.
template <bool BOUNDED>
struct Gate {
  float slope, strength;

  DEVICE Gate(const Arguments& a, int head, float (&intercepts)[DIM]) {
    float rate = exp2_fast(a.a_log[head] * LOG2_E);
    slope = BOUNDED ? -rate * LOG2_E : LOG2_E;
    strength = BOUNDED ? a.lower_bound * LOG2_E : -rate;
    intercepts[threadIdx.x % DIM] = a.bias[head * DIM + threadIdx.x % DIM] * slope;
  }

  // `scale` is `strength`, or 0 past the end of the chunk.
  DEVICE float decay(float raw, float intercept, float scale) const {
    float x = fmaf(raw, slope, intercept);
    if (BOUNDED) return exp2_fast(scale * reciprocal(1 + exp2_fast(x)));
    // log2(1 + small) would round away exactly the channels that forget slowly.
    float small = exp2_fast(-fabsf(x));
    float tail = small < 0.004f ? small * fmaf(small, -LOG2_E / 2, LOG2_E) : log2_fast(1 + small);
    return exp2_fast(max_keeping_nan(scale * (fmaxf(x, 0) + tail), LOG2_DECAY_FLOOR));
  }
};

// The bits of this lane's word in a tile whose (row, column) pass the test.
template <typename Test>
DEVICE u32 tile_mask(u32 lane, Test test) {
  u32 row = lane / 4, column = lane % 4 * 2;
  return (test(row, column) ? 0xffff : 0) | (test(row, column + 1) ? 0xffff0000 : 0);
}

DEVICE void fetch(const Arguments& a, const Run& run, int step, uint4 (&raw)[3][BANDS][128]) {
  if (step >= run.chunks) return;
  int thread = fresh_thread_index() & 127, g = thread % 32 / 4;
  int first = run.first_token(step), tokens = run.tokens_from(first);
  i64 token = run.start + first + g, channel = run.head * DIM + thread / 32 * 32 + thread % 4 * 8;
  const u16 *q = a.q + token * a.qkv_stride + channel, *k = q + (a.k - a.q);
  const u16* gate = a.gate + token * a.gate_stride + channel;
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    bool valid = band * 8 + g < tokens;
    copy_async(&raw[Q][band][thread], q, valid);
    copy_async(&raw[K][band][thread], k, valid);
    copy_async(&raw[GATE][band][thread], gate, valid);
    q += 8 * a.qkv_stride, k += 8 * a.qkv_stride, gate += 8 * a.gate_stride;
  }
  if (thread / 4 < tokens && thread % 4 < 3) {  // v and beta are read later, straight from memory
    token += thread / 32 * 8;
    prefetch(thread % 4 == 2 ? a.beta + token * a.beta_stride + run.head
                             : a.v + token * a.qkv_stride + run.head * DIM + thread % 4 * 64);
  }
}

// One warp finds what makes each token's q or k of unit length, over `width`. Squared norms are
// the diagonals of each band's product with itself.
DEVICE void measure(u32 lane, const uint4 (&raw)[BANDS][128], float width, float (&scales)[CHUNK]) {
  u32 g = lane / 4;
  float sums[BANDS][4] = {};
#pragma unroll
  for (int warp = 0; warp < 4; warp++) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      u32 x[4];
      unpack_words(x, raw[band][32 * warp + lane]);
      mma_bf16(sums[band], x, x, x);
      mma_bf16(sums[band], x + 2, x + 2, x + 2);
    }
  }
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    float scale = rsqrt_fast(((g % 2 ? sums[band][1] : sums[band][0]) + L2_EPS) * width);
    if (g / 2 == lane % 4) scales[band * 8 + g] = scale;
  }
}

// Fills the stage's wide operands, and leaves this warp's share of q k^T and k k^T in `raw`.
template <bool BOUNDED>
DEVICE void decay_and_multiply(const Gate<BOUNDED>& gate, int tokens, uint4 (&raw)[3][BANDS][128],
                               const Workbench& bench, Stage& stage) {
  u32 thread = fresh_thread_index() & 127, warp = thread / 32, g = thread % 32 / 4;
  float since_entry[8];
  u32 earlier[BANDS][4];  // each earlier band's keys, decayed to the start of this one
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    float q_scale = bench.scales[Q][band * 8 + g], k_scale = bench.scales[K][band * 8 + g];
    alignas(16) float intercepts[8];  // read again for each band, for want of registers
#pragma unroll
    for (int i = 0; i < 2; i++) {
      ((float4*)intercepts)[i] = ((const float4*)bench.intercepts)[8 * warp + thread % 4 * 2 + i];
    }
    float strength = band * 8 + g < tokens ? gate.strength : 0;
    u32 raw_q[4], raw_k[4], raw_gate[4];
    unpack_words(raw_q, raw[Q][band][thread]);
    unpack_words(raw_k, raw[K][band][thread]);
    unpack_words(raw_gate, raw[GATE][band][thread]);

    u32 q[4], k[4], wide_q[4], wide_k[4], undone_k[4], band_decay[4], entry_decay[4];
#pragma unroll
    for (int p = 0; p < 4; p++) {
      float decayed_q[2], decayed_k[2], undone[2], whole[2];
#pragma unroll
      for (int e = 0; e < 2; e++) {
        auto half = [e](u32 pair) { return e ? high_bf16(pair) : low_bf16(pair); };
        float so_far = gate.decay(half(raw_gate[p]), intercepts[2 * p + e], strength);
#pragma unroll
        for (int back = 1; back < 8; back *= 2) {
          float before = __shfl_up_sync(ALL_LANES, so_far, 4 * back);
          if (g >= back) so_far *= before;
        }
        whole[e] = __shfl_sync(ALL_LANES, so_far, 28 + thread % 4);
        float unit_k = half(raw_k[p]) * k_scale;
        decayed_q[e] = half(raw_q[p]) * q_scale * so_far;
        decayed_k[e] = unit_k * so_far;
        undone[e] = unit_k * reciprocal(so_far);
      }
      q[p] = pack_f16(decayed_q[0], decayed_q[1]), wide_q[p] = pack_bf16(decayed_q[0], decayed_q[1]);
      k[p] = pack_f16(decayed_k[0], decayed_k[1]), wide_k[p] = pack_bf16(decayed_k[0], decayed_k[1]);
      undone_k[p] = pack_bf16(undone[0], undone[1]);
      earlier[band][p] = pack_f16(undone[0] * whole[0], undone[1] * whole[1]);
      band_decay[p] = pack_f16(whole[0], whole[1]);
      if (band) entry_decay[p] = pack_f16(since_entry[2 * p], since_entry[2 * p + 1]);
#pragma unroll
      for (int e = 0; e < 2; e++) since_entry[2 * p + e] = whole[e] * (band ? since_entry[2 * p + e] : 1);
    }

    if (band == BANDS - 1) {  // every g stores the same
      auto decay = (float4*)&stage.decay[32 * warp + thread % 4 * 8];
      decay[0] = {since_entry[0], since_entry[1], since_entry[2], since_entry[3]};
      decay[1] = {since_entry[4], since_entry[5], since_entry[6], since_entry[7]};
    }

    u32 kk[4] = {}, qk[4] = {};
#pragma unroll
    for (int other = 0; other <= band; other++) {
      float sums[4] = {};
      if (other == band) {
        mma_bf16(sums, wide_k, wide_q, undone_k);
        mma_bf16(sums, wide_k + 2, wide_q + 2, undone_k + 2);
      } else {
        mma_f16(sums, k, q, earlier[other]);
        mma_f16(sums, k + 2, q + 2, earlier[other] + 2);
#pragma unroll
        for (int p = 0; p < 4; p++) earlier[other][p] = mul_f16(earlier[other][p], band_decay[p]);
      }
      kk[other] = pack_f16(sums[0], sums[1]), qk[other] = pack_f16(sums[2], sums[3]);
    }
    raw[K][band][thread] = {kk[0], kk[1], kk[2], kk[3]};
    raw[Q][band][thread] = {qk[0], qk[1], qk[2], qk[3]};

#pragma unroll
    for (int p = 0; p < 4; p++) {
      if (band) k[p] = mul_f16(k[p], entry_decay[p]), q[p] = mul_f16(q[p], entry_decay[p]);
    }
    store_tiles(stage.from_entry[0][band][4 * warp], k);
    store_tiles(stage.from_entry[1][band][4 * warp], q);
  }
#pragma unroll
  for (int band = 0; band < BANDS; band++) store_tiles(stage.to_exit[band][4 * warp], earlier[band]);
}

// A band's row of tiles, summed over the four warps. Above the diagonal it may hold inf or NaN.
DEVICE void add_shares(u32 lane, u32 (&row)[BANDS], const uint4 (&shares)[128]) {
  unpack_words(row, shares[lane]);
#pragma unroll
  for (int warp = 1; warp < 4; warp++) {
    u32 share[4];
    unpack_words(share, shares[32 * warp + lane]);
#pragma unroll
    for (int i = 0; i < BANDS; i++) row[i] = add_f16(row[i], share[i]);
  }
}

DEVICE void finish_qk(u32 lane, const uint4 (&shares)[BANDS][128], Stage& stage) {
  u32 causal = tile_mask(lane, [](int row, int column) { return column <= row; });
  u32 rows[BANDS][BANDS];
#pragma unroll
  for (int i = 0; i < BANDS; i++) add_shares(lane, rows[i], shares[i]);
#pragma unroll
  for (int i = 0; i < BANDS; i++) {
#pragma unroll
    for (int j = i; j < BANDS; j++) rows[i][j] &= j == i ? causal : 0;
    store_tiles(stage.qk[i], rows[i]);
  }
}

// T = (I + L)^-1 beta by forward substitution over blocks, which stays accurate when keys repeat.
// The other warps wait for this one, so each round's independent products are issued together.
DEVICE void finish_transform(u32 lane, const uint4 (&shares)[BANDS][128], const float (&beta)[CHUNK],
                             Stage& stage) {
  constexpr u32 ONES = 0x3c003c00, SIGNS = 0x80008000;
  auto across = [lane](int half) {  // between the two halves of each block of 2 * half
    return tile_mask(lane, [half](int row, int column) { return column < row && (row ^ column) / half == 1; });
  };
  u32 identity = ONES & tile_mask(lane, [](int row, int column) { return row == column; });
  u32 betas[BANDS], minus_l[BANDS][BANDS], diagonal[BANDS];
  u32 flipped[BANDS][BANDS] = {};  // flipped[j][i] is the inverse's tile (i, j), transposed
#pragma unroll
  for (int i = 0; i < BANDS; i++) {
    float own = beta[8 * i + lane / 4];
    betas[i] = pack_f16(own, own);
    add_shares(lane, minus_l[i], shares[i]);
#pragma unroll
    for (int j = 0; j <= i; j++) minus_l[i][j] = mul_f16(minus_l[i][j], betas[i] ^ SIGNS);
    diagonal[i] = identity | (minus_l[i][i] & across(1));
    flipped[i][i] = transposed(diagonal[i]);
  }
#pragma unroll
  for (int half = 2; half < 8; half *= 2) {
    u32 steps[BANDS];
#pragma unroll
    for (int i = 0; i < BANDS; i++) steps[i] = tile_product(flipped[i][i], minus_l[i][i] & across(half), 0);
#pragma unroll
    for (int i = 0; i < BANDS; i++) {
      flipped[i][i] = tile_product(steps[i], diagonal[i], flipped[i][i]);
      diagonal[i] = tile_product(diagonal[i], steps[i], diagonal[i]);
    }
  }
#pragma unroll
  for (int distance = 1; distance < BANDS; distance++) {
    u32 sums[BANDS] = {};
#pragma unroll
    for (int m = 0; m < distance; m++) {
#pragma unroll
      for (int j = 0; j + distance < BANDS; j++) {
        sums[j] = tile_product(flipped[j][j + m], minus_l[j + distance][j + m], sums[j]);
      }
    }
#pragma unroll
    for (int j = 0; j + distance < BANDS; j++) {
      flipped[j][j + distance] = tile_product(sums[j], diagonal[j + distance], 0);
    }
  }
#pragma unroll
  for (int j = 0; j < BANDS; j++) {
#pragma unroll
    for (int i = j; i < BANDS; i++) flipped[j][i] = mul_f16(flipped[j][i], betas[j]);
    store_tiles(stage.transform[j], flipped[j]);
  }
}

// The two preparing warpgroups take alternate chunks. Between two chunks each warp has its own
// duty: two finish the last chunk, and two measure the next.
template <bool BOUNDED>
DEVICE void prepare(const Arguments& a, const Run& run, Shared& shared, int turn) {
  enum { FINISH_QK = 2, INVERT };  // duties Q and K measure those
  // The two warps that invert are on different schedulers.
  int duty = __shfl_sync(ALL_LANES, (threadIdx.x / 32 + 2 * turn) % 4, 0);
  Workbench& bench = shared.benches[turn];
  Gate<BOUNDED> gate(a, run.head, bench.intercepts);
  fetch(a, run, turn, bench.raw[0]);
  for (int step = turn;; step += 2) {
    int side = step / 2 % 2, first = run.first_token(step);
    int tokens = step < run.chunks ? run.tokens_from(first) : 0;
    bool finishing = step >= 2;
    Stage& last = shared.stages[(step + STAGES - 2) % STAGES];
    int lane = fresh_thread_index() & 31;
    wait_for_copies();
    sync_threads(1 + turn, 128);
    if (duty == INVERT) {
      if (finishing) finish_transform(lane, bench.raw[1 - side][K], bench.betas[1 - side], last);
    } else if (duty == FINISH_QK) {
      u32 raw_beta = lane < tokens ? a.beta[(run.start + first + lane) * a.beta_stride + run.head] : 0;
      if (finishing) finish_qk(lane, bench.raw[1 - side][Q], last);
      bench.betas[side][lane] = reciprocal(1 + exp2_fast(-LOG2_E * low_bf16(raw_beta)));
    } else {
      measure(lane, bench.raw[side][duty], duty == Q ? DIM : 1, bench.scales[duty]);
    }
    publish_to_wgmma();
    if (finishing) barrier_arrive(&shared.filled[(step - 2) % STAGES]);
    if (!tokens) return;

    sync_threads(1 + turn, 128);
    fetch(a, run, step + 2, bench.raw[1 - side]);
    barrier_wait(&shared.emptied[step % STAGES], step / STAGES - 1);
    __syncwarp();
    decay_and_multiply(gate, tokens, bench.raw[side], bench, shared.stages[step % STAGES]);
  }
}
