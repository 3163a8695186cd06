// GEMV. A block takes 16 rows of weights. Each warp streams pieces of them, 128 bytes wide, through its own
// ring in shared memory. The rings are filled before the last kernel has ended, which hides the gap between
// the two. The host defines FP8, TOKENS, STAGES, and which of four products this is:
//
//                  blockIdx.x          its warps divide
//   plain          a head              the columns
//   GATED          0                   the columns of 8 gate rows and their 8 up rows
//   ROUTED, GATED  a token's choice    the same, of the chosen expert
//   ROUTED         a token             its choices, whose weighted sum is the output
//
// The choice after the `active` ones is the shared expert.

constexpr int WARPS = THREADS / 32, X_PANELS = FP8 ? 2 : 1, TILES = (TOKENS + 7) / 8, OUTPUTS = GATED ? 8 : 16;
constexpr bool MIXES = ROUTED && !GATED;

// Mirrors hopper.Arguments.
struct Arguments {
  const u16 *x, *addend;
  const uint4 *values, *shared_values;
  const float *scales, *shared_scales;
  const int* experts;
  const float* weights;
  void* out;
  i64 x_stride, x_head_stride, matrix_stride, scales_stride;
  int tokens, rows, pieces, block_rows, blocks_across, block_shift, active, choices, fp32, brief;
  float gate_limit, up_limit;
};

// Rows of 128 bytes. Lane 4g + t multiplies units t and t + 4 of row g, so odd rows are swizzled. A copy is
// quick only if a row stays in one piece.
struct alignas(128) Piece {
  uint4 weight_units[16][8], x_units[TOKENS][8 * X_PANELS];
  float scales[16];

  DEVICE uint4& weights(int row, int unit) { return weight_units[row][unit ^ row % 2 * 4]; }
  DEVICE uint4& x(int token, int unit) { return x_units[token][unit ^ token % 2 * (FP8 ? 1 : 4)]; }
};
union WarpMemory {
  Piece pieces[STAGES];
  float sums[16][8 * TILES];
};
static_assert(WARPS * sizeof(WarpMemory) <= SHARED_BYTES);

// The sum runs over the columns in any order, so both operands are taken as they lie in memory.
DEVICE void multiply(Piece& piece, float (&sums)[TILES][4]) {
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float products[2][TILES][4] = {};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    u32 stored[2][4], weights[2][4 * X_PANELS];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      unpack_words(stored[r], piece.weights(8 * r + g, t + 4 * half));
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if constexpr (FP8) weights[r][2 * i] = widened<0>(stored[r][i]), weights[r][2 * i + 1] = widened<2>(stored[r][i]);
        else weights[r][i] = stored[r][i];
      }
    }
#pragma unroll
    for (int n = 0; n < TILES * X_PANELS; n++) {
      int tile = n / X_PANELS, k = n % X_PANELS * 4;
      u32 x[4];
      unpack_words(x, piece.x((8 * tile + g) % TOKENS, (t + 4 * half) * X_PANELS + n % X_PANELS));
      mma_bf16(products[half][tile], weights[0] + k, weights[1] + k, x);
      mma_bf16(products[half][tile], weights[0] + k + 2, weights[1] + k + 2, x + 2);
    }
  }
#pragma unroll
  for (int n = 0; n < 4 * TILES; n++) {
    float product = products[0][n / 4][n % 4] + products[1][n / 4][n % 4];
    sums[n / 4][n % 4] += FP8 ? product * piece.scales[n % 4 / 2 * 8 + g] : product;
  }
}

// Adds up the warps' sums, and stores them.
DEVICE void finish(const Arguments& a, const WarpMemory* warps) {
  for (int n = threadIdx.x; n < OUTPUTS * a.tokens; n += THREADS) {
    int token = n / OUTPUTS, row = blockIdx.y * OUTPUTS + n % OUTPUTS;
    if (row >= a.rows) continue;
    float sum = 0, up = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      sum += warps[warp].sums[n % OUTPUTS][token];
      if (GATED) up += warps[warp].sums[8 + n % 8][token];
    }
    i64 place = ((i64)token * gridDim.x + blockIdx.x) * a.rows + row;
    if (GATED) sum = activate(sum, up, a.gate_limit, a.up_limit);
    else if (a.addend) sum += low_bf16(a.addend[MIXES ? place : row]);
    if (a.fp32) ((float*)a.out)[place] = sum;
    else ((u16*)a.out)[place] = pack_bf16(sum, 0);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) gemv(const __grid_constant__ Arguments a) {
  WarpMemory* warps = (WarpMemory*)shared_memory();
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, matrix = blockIdx.x;
  WarpMemory& own = warps[warp];
  const u16* x = a.x + blockIdx.x * a.x_head_stride;
  const uint4* values = a.values;
  const float* scales = a.scales;
  float weight = 1;
  if (a.brief) pdl_trigger();  // after a long product, a kernel that started so early would only be in the way
  if (ROUTED) {
    int token = MIXES ? blockIdx.x : blockIdx.x / a.choices, choice = MIXES ? warp : blockIdx.x % a.choices;
    x = a.x + (MIXES ? token * a.choices + choice : token) * a.x_stride;
    if (choice == a.active) {
      matrix = 0, values = a.shared_values, scales = a.shared_scales;
    } else {
      // The second product starts after the first one's wait, so the routing is complete by then.
      if (GATED) pdl_wait();
      matrix = *(const volatile int*)(a.experts + token * a.active + choice);
      if (MIXES) weight = *(const volatile float*)(a.weights + token * a.active + choice);
    }
  }
  constexpr int STEP = MIXES ? 1 : WARPS;
  int first = MIXES ? 0 : warp, end = matrix < 0 ? 0 : a.pieces;

  auto row = [&](int r) { return min(int(blockIdx.y * OUTPUTS + r % OUTPUTS), a.rows - 1) + r / OUTPUTS * a.rows; };
  const uint4* sources[4];
#pragma unroll
  for (int i = 0; i < 4; i++) sources[i] = values + matrix * a.matrix_stride + (i64)row(4 * i + lane / 8) * a.pieces * 8 + lane % 8;
  if (FP8) scales += matrix * a.scales_stride + row(lane % 16) / a.block_rows * a.blocks_across;
  auto fetch_weights = [&](Piece& piece, int number) {
#pragma unroll
    for (int i = 0; i < 4; i++) copy_async(&piece.weights(4 * i + lane / 8, lane % 8), sources[i] + 8 * number, true);
    if (FP8 && lane < 16) copy_word_async(&piece.scales[lane], scales + (number >> a.block_shift), true);
  };
  auto fetch_inputs = [&](Piece& piece, int number) {
    constexpr int UNITS = 8 * X_PANELS;
#pragma unroll
    for (int n = 0; n < TOKENS * UNITS; n += 32) {
      int token = (n + lane) / UNITS, unit = lane % UNITS;
      const u16* source = x + token * a.x_stride + (number * UNITS + unit) * 8;
      if (token < a.tokens) copy_async(&piece.x(token, unit), source, true);
    }
  };

#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) {
    if (first + stage * STEP < end) fetch_weights(own.pieces[stage], first + stage * STEP);
  }
  pdl_wait();
  pdl_trigger();
  float sums[TILES][4] = {};
  multiply_ring<STEP>(own.pieces, first, end, fetch_weights, fetch_inputs, sums);
#pragma unroll
  for (int n = 0; n < 4 * TILES; n++) {
    own.sums[n % 4 / 2 * 8 + lane / 4][n / 4 * 8 + lane % 4 * 2 + n % 2] = matrix < 0 ? 0 : sums[n / 4][n % 4] * weight;
  }
  __syncthreads();
  finish(a, warps);
}
