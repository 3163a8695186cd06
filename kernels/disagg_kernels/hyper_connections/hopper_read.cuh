// hyper_read for four streams, which cross memory once in each direction. Clusters are persistent.
//
// The projection is too large for one block, so the blocks of a cluster each keep a slice of the hidden
// width, and take tiles of eight tokens together. Lane 4g + t holds eight channels of token g's streams
// in registers. The blocks exchange their shares of the logits and of the streams' products with each
// other, which give both norms. The Sinkhorn rounds come last. The host defines CLUSTER.

constexpr int STREAMS = 4, LOGITS = 24, PRODUCTS = 10, TILE = 8, WARPS = THREADS / 32, HIDDEN = CLUSTER * THREADS;
constexpr float LOG2_E = 1.4426950408889634f;

// Mirrors hopper.Arguments.
struct Arguments {
  u16* streams;
  const u16* output;  // or null, if nothing is to be mixed in
  const float4 *old_write, *old_carry;
  const u16 *projection, *norm_weight;
  const float *base, *scale;
  u16* x;
  float *write, *carry;
  uint2* values;  // x in e4m3, or null
  float* scales;
  int tokens, rounds, scales_stride;
  float eps, norm_eps;
};

struct alignas(16) Sums {
  float of[LOGITS + PRODUCTS][TILE];
};

struct Shared {
  uint4 projection[STREAMS][LOGITS / 8][THREADS];  // lane 4g + t has logit g of each eight
  Sums warps[WARPS], blocks[2][CLUSTER], total;    // alternate tiles use alternate `blocks`
  float largest[WARPS][TILE];
  u64 received[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && CLUSTER == TILE);

DEVICE float sigmoid(float x) { return reciprocal(1 + exp2_fast(-LOG2_E * x)); }
DEVICE float channel_of(const u32 (&pairs)[4], int i) { return i % 2 ? high_bf16(pairs[i / 2]) : low_bf16(pairs[i / 2]); }
DEVICE int product_index(int i, int j) { return LOGITS + i * (i + 1) / 2 + j; }  // j <= i

struct Inputs {
  uint4 streams[STREAMS], output;
  float4 write, carry[STREAMS];

  DEVICE void load(const Arguments& a, int token, int channel) {
    if (token >= a.tokens) return;
#pragma unroll
    for (int i = 0; i < STREAMS; i++) streams[i] = *(const uint4*)(a.streams + ((i64)token * STREAMS + i) * HIDDEN + channel);
    if (!a.output) return;
    output = load_once((const uint4*)(a.output + (i64)token * HIDDEN + channel)), write = a.old_write[token];
#pragma unroll
    for (int i = 0; i < STREAMS; i++) carry[i] = a.old_carry[token * STREAMS + i];
  }

  DEVICE void mix(const Arguments& a, u32 (&mixed)[STREAMS][4]) const {
#pragma unroll
    for (int i = 0; i < STREAMS; i++) unpack_words(mixed[i], streams[i]);
    if (!a.output) return;
    u32 added[4];
    unpack_words(added, output);
    auto part = [](float4 x, int j) { return j == 0 ? x.x : j == 1 ? x.y : j == 2 ? x.z : x.w; };
#pragma unroll
    for (int p = 0; p < 4; p++) {
      float sums[STREAMS][2];
#pragma unroll
      for (int n = 0; n < 2 * STREAMS; n++) {
        float& sum = sums[n / 2][n % 2] = channel_of(added, 2 * p + n % 2) * part(write, n / 2);
#pragma unroll
        for (int i = 0; i < STREAMS; i++) sum = fmaf(channel_of(mixed[i], 2 * p + n % 2), part(carry[i], n / 2), sum);
      }
#pragma unroll
      for (int j = 0; j < STREAMS; j++) mixed[j][p] = pack_bf16(sums[j][0], sums[j][1]);
    }
  }
};

DEVICE void sum_over_warp(const u32 (&streams)[STREAMS][4], Shared& shared) {
  Sums& sums = shared.warps[threadIdx.x / 32];
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float logits[2][4] = {};
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
    u32 weights[3][4];
#pragma unroll
    for (int n = 0; n < 3; n++) unpack_words(weights[n], shared.projection[i][n][threadIdx.x]);
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      mma_bf16(logits[0], weights[0] + k, weights[1] + k, streams[i] + k);
      mma_bf16(logits[1], weights[2] + k, weights[2] + k, streams[i] + k);
    }
  }
#pragma unroll
  for (int n = 0; n < 3; n++) *(float2*)&sums.of[8 * n + g][2 * t] = {logits[n / 2][n % 2 * 2], logits[n / 2][n % 2 * 2 + 1]};
  // Two products at a time, each on the diagonal of a tile.
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
#pragma unroll
    for (int j = 0; j <= i; j += 2) {
      float products[4] = {};
#pragma unroll
      for (int k = 0; k < 4; k += 2) mma_bf16(products, streams[j] + k, streams[j + 1] + k, streams[i] + k);
      if (g / 2 == t) sums.of[product_index(i, j)][g] = g % 2 ? products[1] : products[0];
      if (g / 2 == t && j < i) sums.of[product_index(i, j + 1)][g] = g % 2 ? products[3] : products[2];
    }
  }
}

// Calls use(i, the sum of the parts' float4 number i) for each i.
template <int COUNT, typename Use>
DEVICE void add_up(const Sums (&parts)[COUNT], Use use) {
#pragma unroll 1
  for (int i = threadIdx.x; i < sizeof(Sums) / 16; i += THREADS) {
    float4 sum = {};
#pragma unroll
    for (const Sums& part : parts) {
      float4 x = ((const float4*)&part)[i];
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    use(i, sum);
  }
}

// From the warps' sums to `total`. A block cannot be two tiles ahead of another, since it needs its share.
DEVICE void sum_over_cluster(Shared& shared, int turn) {
  float4* own = (float4*)&shared.blocks[turn % 2][blockIdx.x % CLUSTER];
  u64* received = &shared.received[turn % 2];
  __syncthreads();
  if (threadIdx.x == 0) arrive_expecting(received, CLUSTER * sizeof(Sums));
  add_up(shared.warps, [&](int i, float4 sum) {
#pragma unroll
    for (int block = 0; block < CLUSTER; block++) send_value(block, own + i, sum, received);
  });
  barrier_wait(received, turn / 2);
  add_up(shared.blocks[turn % 2], [&](int i, float4 sum) { ((float4*)&shared.total)[i] = sum; });
  __syncthreads();
}

// Four warps share a scale.
DEVICE void store_rounded(const Arguments& a, Shared& shared, const u32 (&pairs)[4], i64 token, int channel) {
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4;
  float largest = 0;
#pragma unroll
  for (int n = 0; n < 8; n++) largest = max_keeping_nan(largest, fabsf(channel_of(pairs, n)));
  shared.largest[warp][g] = largest_of_four_lanes(largest);
  sync_threads(1 + warp / 4, 128);
#pragma unroll
  for (int other = 0; other < 4; other++) largest = max_keeping_nan(largest, shared.largest[warp / 4 * 4 + other][g]);
  if (token >= a.tokens) return;
  float scale = e4m3_scale(largest), inverse = reciprocal(scale);
  auto pair = [&](int i) { return pack_e4m3(low_bf16(pairs[i]) * inverse, high_bf16(pairs[i]) * inverse); };
  a.values[(token * HIDDEN + channel) / 8] = {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
  if (channel % 128 == 0) a.scales[channel / 128 * a.scales_stride + token] = scale;
}

// Turns the logits that were left in `write` and `carry` into their shares.
DEVICE void finish_mixing(const Arguments& a, int token) {
  float carry[STREAMS][STREAMS];
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
    float& write = a.write[token * STREAMS + i];
    write = 2 * sigmoid(fmaf(write, a.scale[1], a.base[STREAMS + i]));
    float peak = MINUS_INFINITY, mass = 0;
#pragma unroll
    for (int j = 0; j < STREAMS; j++) {
      carry[i][j] = fmaf(a.carry[(token * STREAMS + i) * STREAMS + j], a.scale[2], a.base[(2 + i) * STREAMS + j]);
      peak = fmaxf(peak, carry[i][j]);
    }
#pragma unroll
    for (float& share : carry[i]) mass += share = exp2_fast((share - peak) * LOG2_E);
#pragma unroll
    for (float& share : carry[i]) share = fmaf(share, reciprocal(mass), a.eps);
  }
  auto normalize = [&](bool columns) {
    auto at = [&](int i, int j) -> float& { return columns ? carry[j][i] : carry[i][j]; };
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
      float factor = reciprocal((at(i, 0) + at(i, 1)) + (at(i, 2) + at(i, 3)) + a.eps);
#pragma unroll
      for (int j = 0; j < STREAMS; j++) at(i, j) *= factor;
    }
  };
  for (int round = 0; round < a.rounds; round++) {
    if (round) normalize(false);
    normalize(true);
  }
#pragma unroll
  for (int i = 0; i < STREAMS; i++) ((float4*)a.carry)[token * STREAMS + i] = {carry[i][0], carry[i][1], carry[i][2], carry[i][3]};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
hyper_read(const __grid_constant__ Arguments a) {
  pdl_trigger();
  Shared& shared = *(Shared*)shared_memory();
  int member = blockIdx.x % CLUSTER, g = threadIdx.x % 32 / 4, top = blockIdx.x - member;
  int channel = member * THREADS + threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8;
#pragma unroll
  for (int n = 0; n < STREAMS * 3; n++) {
    copy_async(&shared.projection[n / 3][n % 3][threadIdx.x], a.projection + ((n % 3 * 8 + g) * STREAMS + n / 3) * HIDDEN + channel, true);
  }
  prefetch(a.base), prefetch(a.scale);
  u32 norm_weight[4];
  unpack_words(norm_weight, *(const uint4*)(a.norm_weight + channel));
  if (threadIdx.x == 0) barrier_init(&shared.received[0], 1), barrier_init(&shared.received[1], 1), publish_to_wgmma();
  sync_cluster();
  pdl_wait();
  Inputs inputs = {};
  inputs.load(a, top + g, channel);
  wait_for_copies();

  for (int turn = 0; top < a.tokens; top += gridDim.x, turn++) {
    i64 token = top + g;
    u32 streams[STREAMS][4];
    inputs.mix(a, streams);
    inputs.load(a, token + gridDim.x, channel);
    sum_over_warp(streams, shared);
    sum_over_cluster(shared, turn);

    auto total = [&](int i) { return shared.total.of[i][g]; };
    float squares = 0, read[STREAMS], mixed_squares = 0;
#pragma unroll
    for (int i = 0; i < STREAMS; i++) squares += total(product_index(i, i));
    float shrink = rsqrt_fast(squares / (STREAMS * HIDDEN) + a.norm_eps);
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
      read[i] = sigmoid(fmaf(total(i) * shrink, a.scale[0], a.base[i])) + a.eps;
#pragma unroll
      for (int j = 0; j <= i; j++) mixed_squares += (j < i ? 2 : 1) * read[i] * read[j] * total(product_index(i, j));
    }
    float factor = rsqrt_fast(max_keeping_nan(mixed_squares, 0) / HIDDEN + a.norm_eps), x[8] = {};
#pragma unroll
    for (int n = 0; n < 8; n++) {
#pragma unroll
      for (int i = 0; i < STREAMS; i++) x[n] = fmaf(channel_of(streams[i], n), read[i], x[n]);
      x[n] *= factor * channel_of(norm_weight, n);
    }
    u32 pairs[] = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
    if (a.values) store_rounded(a, shared, pairs, token, channel);
    if (token >= a.tokens) continue;
    *(uint4*)(a.x + token * HIDDEN + channel) = {pairs[0], pairs[1], pairs[2], pairs[3]};
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
      if (a.output) *(uint4*)(a.streams + (token * STREAMS + i) * HIDDEN + channel) = {streams[i][0], streams[i][1], streams[i][2], streams[i][3]};
    }
    if (threadIdx.x / 4 == member) {  // each block keeps the other logits of one token
      int t = threadIdx.x % 4;
      a.write[token * STREAMS + t] = total(STREAMS + t) * shrink;
#pragma unroll
      for (int i = 0; i < STREAMS; i++) a.carry[(token * STREAMS + i) * STREAMS + t] = total((2 + i) * STREAMS + t) * shrink;
    }
  }
  sync_cluster();  // no block may leave while its values are on their way
  for (int token = blockIdx.x + threadIdx.x * gridDim.x; token < a.tokens; token += THREADS * gridDim.x) finish_mixing(a, token);
}
