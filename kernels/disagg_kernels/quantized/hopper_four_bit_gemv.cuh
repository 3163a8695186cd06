// GEMV of 4-bit experts. A thread block takes one warp's 16 rows of an arranged block of 64: eight from the
// matrix's upper half, and the same eight from its lower. Each of its warps streams steps of 128 columns
// through its own ring in shared memory, as in hopper_gemv.cuh. The host defines STAGES, and GATED:
//
//           blockIdx.x / 4    its warps divide
//   GATED   a token's choice  the columns of the chosen expert's gates and ups
//   else    a token           its choices, whose weighted sum is the output

constexpr int WARPS = THREADS / 32, STRIDE = GATED ? WARPS : 1;

// Mirrors hopper_four_bit_gemv.Arguments.
struct Arguments {
  const uint4 *x, *codes;
  const u32* scales;
  const float* row_scales;  // or null
  const int* experts;
  const float* weights;
  const u16* addend;  // or null
  u16* out;
  int rows, steps, active;  // an expert's rows, and its columns / 128
  float gate_limit, up_limit;
};

struct alignas(128) Step {
  uint4 codes[2][32];
  u32 x[64], scales[2][8][SCALE_WORDS];
};
union WarpMemory {
  Step steps[STAGES];
  float sums[2][8];
};
static_assert(WARPS * sizeof(WarpMemory) <= SHARED_BYTES);

// Every column of the right operand is the one token.
DEVICE void multiply(const Step& step, float (&sums)[2][4]) {
  int lane = threadIdx.x % 32;
#pragma unroll
  for (int chunk = 0; chunk < 2; chunk++) {
    u32 weights[16];
    dequantize(step.codes[chunk][lane], step.scales[chunk][lane / 4], weights);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 *w = weights + 4 * i, *from = step.x + 32 * chunk + 8 * i + lane % 4;
      u32 top[2] = {w[0], w[2]}, bottom[2] = {w[1], w[3]}, x[2] = {from[0], from[4]};
      mma_bf16(sums[chunk], top, bottom, x);
    }
  }
}

// Of the matrix, for row g of this thread block's eight in half h.
DEVICE int row_of(const Arguments& a, int h, int g) {
  return h * (a.rows / 2) + blockIdx.y / 2 * 64 + blockIdx.x % 4 * 16 + g / 2 * 4 + blockIdx.y % 2 * 2 + g % 2;
}

// Adds up the warps' sums, and stores them.
DEVICE void finish(const Arguments& a, const WarpMemory* warps) {
  int h = threadIdx.x / 8, g = threadIdx.x % 8;
  if (h >= 2 - GATED) return;
  float sum = 0, up = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; warp++) sum += warps[warp].sums[h][g], up += warps[warp].sums[1][g];
  int place = blockIdx.x / 4 * (a.rows >> GATED) + row_of(a, h, g);
  if (GATED) sum = activate(sum, up, a.gate_limit, a.up_limit);
  else if (a.addend) sum += low_bf16(a.addend[place]);
  a.out[place] = pack_bf16(sum, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) four_bit_gemv(const __grid_constant__ Arguments a) {
  WarpMemory* warps = (WarpMemory*)shared_memory();
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quarter = blockIdx.x % 4;
  WarpMemory& own = warps[warp];
  int pair = GATED ? blockIdx.x / 4 : blockIdx.x / 4 * WARPS + warp;
  // The second product starts after the first one's wait, so the routing is complete by then.
  if (GATED) pdl_wait();
  int expert = *(const volatile int*)(a.experts + pair), first = GATED ? warp : 0, end = expert < 0 ? 0 : a.steps;
  float weight = GATED ? 1 : *(const volatile float*)(a.weights + pair);

  i64 first_chunk = ((i64)expert * (a.rows / 64) + blockIdx.y) * a.steps * 2;
  const uint4 *codes = a.codes + first_chunk * 128 + 32 * quarter + lane;
  const uint4* scales = (const uint4*)(a.scales + ((first_chunk + lane / (2 * SCALE_WORDS)) * 32 + 8 * quarter) * SCALE_WORDS) + lane % (2 * SCALE_WORDS);
  const uint4* x = a.x + (GATED ? pair / a.active : pair) * a.steps * 16 + lane;
  auto fetch_weights = [&](Step& step, int number) {
    copy_async(&step.codes[0][lane], codes + 256 * number, true);
    copy_async(&step.codes[1][lane], codes + 256 * number + 128, true);
    if (lane < 4 * SCALE_WORDS) copy_async((uint4*)step.scales + lane, scales + 16 * SCALE_WORDS * number, true);
  };
  auto fetch_inputs = [&](Step& step, int number) {
    if (lane < 16) copy_async((uint4*)step.x + lane, x + 16 * number, true);
  };

#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) {
    if (first + stage * STRIDE < end) fetch_weights(own.steps[stage], first + stage * STRIDE);
  }
  float factors[2];
#pragma unroll
  for (int h = 0; h < 2; h++) factors[h] = FORMAT == NVFP4 && end ? a.row_scales[expert * a.rows + row_of(a, h, lane / 4)] : 1;
  pdl_wait();
  pdl_trigger();
  float sums[2][4] = {};
  multiply_ring<STRIDE>(own.steps, first, end, fetch_weights, fetch_inputs, sums);
#pragma unroll
  for (int h = 0; h < 2; h++) {
    float sum = (sums[0][2 * h] + sums[1][2 * h]) * SUM_FACTOR * factors[h];
    if (lane % 4 == 0) own.sums[h][lane / 4] = end ? sum * weight : 0;
  }
  __syncthreads();
  finish(a, warps);
}
