// The product of a few tokens in bf16 and fp8 weights, which is bound by reading those. A block takes 64 rows of
// the weights. They are wgmma's left operand, so they are widened in registers. The host defines:
//   TOKENS, STAGES  the most tokens of a block, and the pipeline's stages of 128 columns
//   GROUPED         a block takes a tile of hopper_tiles.cuh; else all the tokens, and a span of the columns
//   GATED           of a grouped product: half of a block's rows are gates and half ups, the tokens are gathered,
//                   and the output is the activation

constexpr int DEPTH = 128, ROWS = 64, OUTPUTS = ROWS >> GATED;
constexpr int BELOW = GATED ? OUTPUTS : 8;  // from a lane's first row in a stage to its second
static_assert(THREADS == 128);

// Mirrors hopper_widening.Arguments.
struct Arguments {
  TensorMap x_map, weights_map;
  const uint4* x;
  const float* scales;
  const u16* bias;
  void* out;  // [tokens, gridDim.y, outputs]: in fp32 if there are several spans
  const int* sources;
  const int4* bands;
  const int* counters;
  int tokens, outputs, steps, span, block_rows, blocks_down, blocks_across;
  float gate_limit, up_limit;
};

struct Stage {
  Panel<ROWS> weights;
  Panel<TOKENS> x[2];
};
struct Shared {
  Stage stages[STAGES];
  u64 filled[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Of the lane's rows `top` and `top + BELOW`.
DEVICE void multiply(Stage& stage, int top, float (&products)[TOKENS / 2]) {
  u32 weights[DEPTH / 4];
#pragma unroll
  for (int i = 0; i < DEPTH / 4; i++) {
    auto pairs = (const u16*)&stage.weights.unit(top + i % 2 * BELOW, i / 4);
    weights[i] = widened<0>(pairs[i % 4 / 2 * 4 + threadIdx.x % 4]);
  }
  pin(weights);
  u64 x = panels_at(stage.x);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < DEPTH / 16; i++) {
    wgmma<TOKENS, false, BF16>(products, i > 0, weights + 4 * i, x + (i / 4 * sizeof(Panel<TOKENS>) + i % 4 * 32) / 16);
  }
  wgmma_commit();
  wgmma_wait();
  pin(products), pin(weights);
}

template <typename T>
DEVICE void store(const Arguments& a, const Tile& tile, T* out, int row, const float (&sums)[TOKENS / 2]) {
  int first = threadIdx.x % 4 * 2, stride = gridDim.y * a.outputs;
  out += (i64)(tile.first + first) * stride + blockIdx.y * a.outputs + row;
#pragma unroll
  for (int r = 0; r < 2 - GATED; r++) {
    int count = row + 8 * r < a.outputs ? tile.count - first : 0;
    float bias = !GROUPED && a.bias && blockIdx.y == 0 && count > 0 ? low_bf16(a.bias[row + 8 * r]) : 0;
#pragma unroll
    for (int n = 0; n < TOKENS / 4; n++) {
      int token = n / 2 * 8 + n % 2, at = n / 2 * 4 + 2 * r + n % 2;
      float sum = GATED ? activate(sums[at], sums[at ^ 2], a.gate_limit, a.up_limit) : sums[at] + bias;
      T value = sizeof(T) == 4 ? T(sum) : T(pack_bf16(sum, 0));
      if (token < count) out[token * stride + 8 * r] = value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) multiply_widened(const __grid_constant__ Arguments a) {
  Shared& shared = *(Shared*)shared_memory();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) barrier_init(&shared.filled[stage], 1 + GATED * THREADS);
    publish_to_wgmma();
  }
  // The second grouped product starts after the first one's wait, so the sort is complete by then.
  if (GATED) pdl_wait();
  Tile tile = {0, 0, a.tokens, (int)blockIdx.x};
  if (GROUPED) tile = find_tile<TOKENS>(blockIdx.x, (a.outputs + OUTPUTS - 1) / OUTPUTS, a.bands, a.counters, 0);
  int first = blockIdx.y * a.span, steps = tile.first < 0 ? 0 : min(a.span, a.steps - first);
  int top_row = (tile.expert * a.outputs << GATED) + tile.column * OUTPUTS;

  auto fetch_weights = [&](int step, int stage) {
    arrive_expecting(&shared.filled[stage], GATED ? sizeof(Stage::weights) : sizeof(Stage));
#pragma unroll
    for (int up = 0; up <= GATED; up++) {
      void* box = shared.stages[stage].weights.units[up * OUTPUTS];
      load_box(box, a.weights_map, top_row + up * a.outputs, (first + step) * DEPTH, &shared.filled[stage]);
    }
  };
  for (int step = 0; threadIdx.x == 0 && step < min(steps, STAGES); step++) fetch_weights(step, step);
  __syncthreads();
  pdl_wait();
  pdl_trigger();
  if (!steps) return;

  // Eight lanes gather a token. Rows past the tile's end reach no output, and may hold anything.
  const uint4* sources[TOKENS / 16];
#pragma unroll
  for (int i = 0; i < GATED * TOKENS / 16; i++) {
    int token = 16 * i + threadIdx.x / 8;
    sources[i] = token < tile.count ? a.x + 16ll * a.steps * a.sources[tile.first + token] + threadIdx.x % 8 : nullptr;
  }
  auto fetch_inputs = [&](int step, int stage) {
    Panel<TOKENS>* x = shared.stages[stage].x;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      int column = (first + step) * DEPTH + 64 * half;
      if (!GATED && threadIdx.x == 0) load_box(&x[half], a.x_map, tile.first, column, &shared.filled[stage]);
#pragma unroll
      for (int i = 0; i < GATED * TOKENS / 16; i++) {
        if (sources[i]) copy_async(&x[half].unit(16 * i + threadIdx.x / 8, threadIdx.x % 8), sources[i] + column / 8, true);
      }
    }
    if (GATED) arrive_after_copies(&shared.filled[stage]);
  };
  for (int step = 0; step < min(steps, STAGES); step++) fetch_inputs(step, step);

  int top = threadIdx.x / 32 * (16 >> GATED) + threadIdx.x % 32 / 4, row = tile.column * OUTPUTS + top;
  const float* scales[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    int own = GATED ? row + r * a.outputs : min(row + 8 * r, a.outputs - 1);
    scales[r] = a.scales + (tile.expert * a.blocks_down + own / a.block_rows) * a.blocks_across;
  }
  float sums[TOKENS / 2] = {};
  Ring<STAGES> at;
#pragma unroll 1
  for (int step = 0; step < steps; step++, at.advance()) {
    int block = min(first + step, a.blocks_across - 1);
    float scale[] = {scales[0][block], scales[1][block]}, products[TOKENS / 2];
    __syncwarp();
    barrier_wait(&shared.filled[at.stage], at.lap);
    if (GATED) publish_to_wgmma();
    multiply(shared.stages[at.stage], top, products);
    __syncthreads();
    if (threadIdx.x == 0 && step + STAGES < steps) fetch_weights(step + STAGES, at.stage);
    if (step + STAGES < steps) fetch_inputs(step + STAGES, at.stage);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) sums[i] += products[i] * scale[i / 2 % 2];
  }

  if (!GROUPED && gridDim.y > 1) store(a, tile, (float*)a.out, row, sums);
  else store(a, tile, (u16*)a.out, row, sums);
}
