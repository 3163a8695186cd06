// The product of up to TOKENS tokens in bf16 and fp8 weights, which is bound by reading those. A block takes ROWS
// rows, and a span of the columns. The weights are wgmma's left operand, so they are widened in registers.
// The host defines TOKENS, ROWS and STAGES.

constexpr int DEPTH = 128;  // the columns of a step
static_assert(THREADS == 2 * ROWS);

// Mirrors hopper_widening.Arguments.
struct Arguments {
  TensorMap x_map, weights_map;
  const float* scales;
  const u16* bias;
  void* out;  // [tokens, gridDim.y, rows]: in fp32 if there are several spans
  int tokens, rows, steps, span, block_rows, blocks_across;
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

// Of the lane's rows `top` and `top + 8`.
DEVICE void multiply(Stage& stage, int top, float (&products)[TOKENS / 2]) {
  u32 weights[DEPTH / 4];
#pragma unroll
  for (int i = 0; i < DEPTH / 4; i++) {
    auto pairs = (const u16*)&stage.weights.unit(top + i % 2 * 8, i / 4);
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
DEVICE void store(const Arguments& a, T* out, int row, const float (&sums)[TOKENS / 2]) {
  int first = threadIdx.x % 4 * 2, stride = gridDim.y * a.rows;
  out += first * stride + blockIdx.y * a.rows + row;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    int count = row + 8 * r < a.rows ? a.tokens - first : 0;
    float bias = a.bias && blockIdx.y == 0 && count > 0 ? low_bf16(a.bias[row + 8 * r]) : 0;
#pragma unroll
    for (int n = 0; n < TOKENS / 4; n++) {
      int token = n / 2 * 8 + n % 2;
      float sum = sums[n / 2 * 4 + 2 * r + n % 2] + bias;
      T value = sizeof(T) == 4 ? T(sum) : T(pack_bf16(sum, 0));
      if (token < count) out[token * stride + 8 * r] = value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 256 / ROWS) multiply_widened(const __grid_constant__ Arguments a) {
  Shared& shared = *(Shared*)shared_memory();
  int first = blockIdx.y * a.span, steps = min(a.span, a.steps - first);
  auto fetch_weights = [&](int step, int stage) {
    arrive_expecting(&shared.filled[stage], sizeof(Stage));
    load_box(&shared.stages[stage].weights, a.weights_map, blockIdx.x * ROWS, (first + step) * DEPTH, &shared.filled[stage]);
  };
  auto fetch_inputs = [&](int step, int stage) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      load_box(&shared.stages[stage].x[half], a.x_map, 0, (first + step) * DEPTH + 64 * half, &shared.filled[stage]);
    }
  };
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) barrier_init(&shared.filled[stage], 1);
    publish_to_wgmma();
    for (int step = 0; step < min(steps, STAGES); step++) fetch_weights(step, step);
  }
  __syncthreads();
  pdl_wait();
  pdl_trigger();
  for (int step = 0; threadIdx.x == 0 && step < min(steps, STAGES); step++) fetch_inputs(step, step);

  int top = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, row = blockIdx.x * ROWS + top;
  const float* scales[2];
#pragma unroll
  for (int r = 0; r < 2; r++) scales[r] = a.scales + min(row + 8 * r, a.rows - 1) / a.block_rows * a.blocks_across;
  float sums[TOKENS / 2] = {};
  Ring<STAGES> at;
#pragma unroll 1
  for (int step = 0; step < steps; step++, at.advance()) {
    int block = min(first + step, a.blocks_across - 1);
    float scale[] = {scales[0][block], scales[1][block]}, products[TOKENS / 2];
    __syncwarp();
    barrier_wait(&shared.filled[at.stage], at.lap);
    multiply(shared.stages[at.stage], top, products);
    __syncthreads();
    if (threadIdx.x == 0 && step + STAGES < steps) fetch_weights(step + STAGES, at.stage), fetch_inputs(step + STAGES, at.stage);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) sums[i] += products[i] * scale[i / 2 % 2];
  }

  if (gridDim.y > 1) store(a, (float*)a.out, row, sums);
  else store(a, (u16*)a.out, row, sums);
}
