// The prologue: a warpgroup turns a chunk's raw inputs into a Stage. Warp w takes channels
// [32w, 32w + 32); lane 4g + t takes 8 of them, for token g of each band.
//
// Decay is measured from the start of each band, so a product between bands has both factors at
// most 1. Inside a band one factor is a reciprocal. It fits bf16 for any gate because a token's
// decay is floored at exp(-10), which errs by less than a tenth of one fp16 rounding.

constexpr float LOG2_E = 1.4426950408889634f, LOG2_DECAY_FLOOR = -10 * LOG2_E, L2_EPS = 1e-6f;
constexpr u32 ALL_LANES = 0xffffffff;

// exp(g) = decay(x) with x = raw * slope + intercept, which folds in the bias and the base.
template <bool BOUNDED>
struct Gate {
  float slope, intercepts[8], strength;

  DEVICE Gate(const Arguments& a, int head, int channel) {
    float rate = exp2_fast(a.a_log[head] * LOG2_E);
    slope = BOUNDED ? -rate * LOG2_E : LOG2_E;
    strength = BOUNDED ? a.lower_bound * LOG2_E : -rate;
#pragma unroll
    for (int c = 0; c < 8; c++) intercepts[c] = a.bias[head * DIM + channel + c] * slope;
  }

  // `scale` is `strength`, or 0 past the end of the chunk.
  DEVICE float decay(float raw, int c, float scale) const {
    float x = fmaf(raw, slope, intercepts[c]);
    if (BOUNDED) return exp2_fast(scale * reciprocal(1 + exp2_fast(x)));
    // log2(1 + small) would round away exactly the channels that forget slowly.
    float small = exp2_fast(-fabsf(x));
    float tail = small < 0.004f ? small * fmaf(small, -LOG2_E / 2, LOG2_E) : log2_fast(1 + small);
    return exp2_fast(max_keeping_nan(scale * (fmaxf(x, 0) + tail), LOG2_DECAY_FLOOR));
  }
};

// The bits of this lane's word in a tile whose (row, column) pass the test.
template <typename Test>
DEVICE u32 tile_mask(Test test) {
  int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  return (test(row, column) ? 0xffff : 0) | (test(row, column + 1) ? 0xffff0000 : 0);
}

DEVICE void unpack_words(u32 (&words)[4], uint4 packed) {
  words[0] = packed.x, words[1] = packed.y, words[2] = packed.z, words[3] = packed.w;
}

DEVICE void fetch(const Arguments& a, const Run& run, int step, uint4 (&raw)[3][BANDS][128]) {
  int thread = threadIdx.x % 128, g = thread % 32 / 4;
  int channel = run.head * DIM + thread / 32 * 32 + thread % 4 * 8;
  int first = run.first_token(step), tokens = run.tokens_from(first);
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    bool valid = band * 8 + g < tokens;
    i64 token = run.start + first + (valid ? band * 8 + g : 0);
    i64 at = token * a.qkv_stride + channel;
    copy_async(&raw[Q][band][thread], a.q + at, valid);
    copy_async(&raw[K][band][thread], a.k + at, valid);
    copy_async(&raw[GATE][band][thread], a.gate + token * a.gate_stride + channel, valid);
  }
  if (thread / 2 < tokens) {  // the recurrence reads v itself
    prefetch(a.v + (run.start + first + thread / 2) * a.qkv_stride + run.head * DIM + thread % 2 * 64);
  }
}

// Squared norms are the diagonals of each band's product with itself.
DEVICE void measure(const uint4 (&raw)[3][BANDS][128], float4 (&squares)[2][CHUNK]) {
  int thread = threadIdx.x % 128, g = thread % 32 / 4;
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
#pragma unroll
    for (int which = Q; which <= K; which++) {
      u32 x[4];
      unpack_words(x, raw[which][band][thread]);
      float sums[4] = {};
      mma_bf16(sums, x, x, x);
      mma_bf16(sums, x + 2, x + 2, x + 2);
      if (g / 2 == thread % 4) (&squares[which][band * 8 + g].x)[thread / 32] = g % 2 ? sums[1] : sums[0];
    }
  }
}

// Fills the stage's wide operands, and leaves this warp's share of q k^T and k k^T in `raw`.
template <bool BOUNDED>
DEVICE void decay_and_multiply(const Gate<BOUNDED>& gate, int tokens, uint4 (&raw)[3][BANDS][128],
                               const float4 (&squares)[2][CHUNK], Stage& stage) {
  int thread = threadIdx.x % 128, warp = thread / 32, g = thread % 32 / 4;
  float since_entry[8];
  u32 earlier[BANDS][4];  // each earlier band's keys, decayed to the start of this one
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    float4 qs = squares[Q][band * 8 + g], ks = squares[K][band * 8 + g];
    float q_scale = rsqrt_fast((qs.x + qs.y + qs.z + qs.w + L2_EPS) * DIM);
    float k_scale = rsqrt_fast(ks.x + ks.y + ks.z + ks.w + L2_EPS);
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
        float so_far = gate.decay(half(raw_gate[p]), 2 * p + e, strength);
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
  if (g == 0) {
    auto decay = (float4*)&stage.decay[32 * warp + thread % 4 * 8];
    decay[0] = {since_entry[0], since_entry[1], since_entry[2], since_entry[3]};
    decay[1] = {since_entry[4], since_entry[5], since_entry[6], since_entry[7]};
  }
}

// A band's row of tiles, summed over the four warps. Above the diagonal it may hold inf or NaN.
DEVICE void add_shares(u32 (&row)[BANDS], const uint4 (&shares)[128]) {
  unpack_words(row, shares[threadIdx.x % 32]);
#pragma unroll
  for (int warp = 1; warp < 4; warp++) {
    u32 share[4];
    unpack_words(share, shares[32 * warp + threadIdx.x % 32]);
#pragma unroll
    for (int i = 0; i < BANDS; i++) row[i] = add_f16(row[i], share[i]);
  }
}

DEVICE void finish_qk(const uint4 (&shares)[BANDS][128], Stage& stage) {
  u32 causal = tile_mask([](int row, int column) { return column <= row; });
#pragma unroll
  for (int i = 0; i < BANDS; i++) {
    u32 row[BANDS];
    add_shares(row, shares[i]);
    row[i] &= causal;
#pragma unroll
    for (int j = 0; j < BANDS; j++) stage.qk[i][j][threadIdx.x % 32] = j <= i ? row[j] : 0;
  }
}

// T = (I + L)^-1 beta by forward substitution over blocks, which stays accurate when keys repeat.
// Lane n holds token n's beta.
DEVICE void finish_transform(const uint4 (&shares)[BANDS][128], float beta, Stage& stage) {
  constexpr u32 ONES = 0x3c003c00, SIGNS = 0x80008000;
  auto across = [](int half) {  // between the two halves of each block of 2 * half
    return tile_mask([half](int row, int column) { return column < row && (row ^ column) / half == 1; });
  };
  u32 betas[BANDS], flipped[BANDS][BANDS];  // flipped[j][i] is the inverse's tile (i, j), transposed
#pragma unroll
  for (int i = 0; i < BANDS; i++) {
    float own = __shfl_sync(ALL_LANES, beta, 8 * i + threadIdx.x % 32 / 4);
    betas[i] = pack_f16(own, own);
    u32 minus_l[BANDS];
    add_shares(minus_l, shares[i]);
#pragma unroll
    for (int j = 0; j <= i; j++) minus_l[j] = mul_f16(minus_l[j], betas[i] ^ SIGNS);

    u32 diagonal = ONES & tile_mask([](int row, int column) { return row == column; });
    diagonal |= minus_l[i] & across(1);
#pragma unroll
    for (int half = 2; half < 8; half *= 2) {
      u32 step = tile_product(transposed(diagonal), minus_l[i] & across(half), 0);
      diagonal = tile_product(diagonal, step, diagonal);
    }
    flipped[i][i] = transposed(diagonal);
#pragma unroll
    for (int j = 0; j < BANDS; j++) {
      if (j < i) {
        u32 sum = 0;
#pragma unroll
        for (int m = j; m < i; m++) sum = tile_product(flipped[j][m], minus_l[m], sum);
        flipped[j][i] = tile_product(sum, diagonal, 0);
      }
      stage.transform[j][i][threadIdx.x % 32] = j <= i ? mul_f16(flipped[j][i], betas[j]) : 0;
    }
  }
}

// The two preparing warpgroups take alternate chunks.
template <bool BOUNDED>
DEVICE void prepare(const Arguments& a, const Run& run, Shared& shared, int turn) {
  int warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
  Workbench& bench = shared.benches[turn];
  Gate<BOUNDED> gate(a, run.head, 32 * warp + lane % 4 * 8);
  if (turn < run.chunks) fetch(a, run, turn, bench.raw[0]);
  for (int step = turn; step < run.chunks; step += 2) {
    auto& raw = bench.raw[step / 2 % 2];
    Stage& stage = shared.stages[step % STAGES];
    int first = run.first_token(step), tokens = run.tokens_from(first);
    // Warps on different schedulers finish the two warpgroups' chunks.
    bool inverts = warp == 2 * turn;
    u32 raw_beta = 0;
    if (inverts && lane < tokens) raw_beta = a.beta[(run.start + first + lane) * a.beta_stride + run.head];

    wait_for_copies();
    measure(raw, bench.squares);
    sync_warpgroup(1 + turn);  // which also ends all reading of the other buffer
    if (step + 2 < run.chunks) fetch(a, run, step + 2, bench.raw[1 - step / 2 % 2]);
    barrier_wait(&shared.emptied[step % STAGES], step / STAGES - 1);
    decay_and_multiply(gate, tokens, raw, bench.squares, stage);
    sync_warpgroup(1 + turn);
    if (inverts) {
      finish_transform(raw[K], reciprocal(1 + exp2_fast(-LOG2_E * low_bf16(raw_beta))), stage);
    } else if (warp == 2 * turn + 1) {
      finish_qk(raw[Q], stage);
    }
    publish_to_wgmma();
    barrier_arrive(&shared.filled[step % STAGES]);
  }
}
