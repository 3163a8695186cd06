// The grouped product of bf16 tokens and 4-bit weights. Blocks are persistent.
//
// Only wgmma's left operand may come from registers, so the weights are on the left: a thread reads its
// codes from shared memory, in the order of hopper_four_bit.arrange, and scales them to bf16 while the
// tensor cores work on the last ones. The tokens are on the right, where a tile may be as narrow as 16.
// The host defines:
//   WARPGROUPS, BLOCKS  a tile has WARPGROUPS x BLOCKS blocks of 64 rows
//   TOKENS, STAGES      the most tokens of a tile, and the pipeline's stages of two chunks of 64 columns
//   GATED               the rows are gates above ups, the tokens are gathered, and the output is the activation
//   RESIDENT            blocks on each multiprocessor

constexpr int LOADERS = THREADS - 128 * WARPGROUPS, TILE_BLOCKS = WARPGROUPS * BLOCKS;
constexpr bool JOINED = WARPGROUPS == 2 && BLOCKS == 1;

// Mirrors hopper_four_bit.Arguments.
struct Arguments {
  const u16* x;
  const uint4* codes;
  const u32* scales;
  const float* row_scales;  // or null
  u16* out;
  const int* sources;
  const int4* bands;
  int* counters;
  int rows, steps;  // an expert's rows, and its columns / 128
  float gate_limit, up_limit;
};

struct Shared {
  Panel<TOKENS> x[STAGES][2];
  uint4 codes[STAGES][TILE_BLOCKS][2][128];
  u32 scales[STAGES][TILE_BLOCKS][2][32][SCALE_WORDS];
  Tile tiles[STAGES];  // given with a tile's first stage
  u64 filled[STAGES], emptied[STAGES];
  int numbers[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void load_weights(const Arguments& a, const Tile& tile, int step, int stage, Shared& shared) {
  u64* filled = &shared.filled[stage];
  shared.tiles[stage] = tile;
  arrive_expecting(filled, sizeof shared.codes[0] + sizeof shared.scales[0]);
#pragma unroll
  for (int i = 0; i < TILE_BLOCKS; i++) {
    i64 place = (i64)(tile.expert * (a.rows / 64) + tile.column * TILE_BLOCKS + i) * a.steps + step;
    load_bytes(shared.codes[stage][i], a.codes + place * 256, sizeof shared.codes[0][0], filled);
    load_bytes(shared.scales[stage][i], a.scales + place * 64 * SCALE_WORDS, sizeof shared.scales[0][0], filled);
  }
}

// Eight lanes copy a token's stage. Rows past the tile's end reach no output, and may hold anything.
DEVICE void load(const Arguments& a, Shared& shared, int warp) {
  constexpr int TOGETHER = LOADERS / 8;
  int thread = threadIdx.x % LOADERS;
  bool reserves = thread == LOADERS - 1;
  TileQueue<LOADERS> queue = {TOKENS > 16 ? &a.counters[2 - GATED] : nullptr, (int)blockIdx.x, (int)gridDim.x};
  Ring<STAGES> ring;
  for (;; queue.advance(reserves, shared.numbers)) {
    Tile tile = uniform(find_tile<TOKENS>(queue.number, a.rows / (64 * TILE_BLOCKS), a.bands, a.counters, 0));
    if (tile.first < 0) break;
    u32 sources[TOKENS / TOGETHER];  // in stages of 256 bytes
#pragma unroll
    for (int i = 0; i < TOKENS / TOGETHER; i++) {
      int row = tile.first + min(TOGETHER * i + thread / 8, tile.count - 1);
      sources[i] = (GATED ? a.sources[row] : row) * a.steps;
    }
    pin(sources);
    for (int step = 0; step < a.steps; step++, ring.advance()) {
      if (reserves) queue.reserve(step, a.steps);
      barrier_wait(&shared.emptied[ring.stage], ring.lap - 1);
      if (warp == 0 && elected()) load_weights(a, tile, step, ring.stage, shared);
      const uint4* from = (const uint4*)a.x + 16 * step + thread % 8;
#pragma unroll
      for (int i = 0; i < TOKENS / TOGETHER; i++) {
        if (i % 2 == 0 && TOGETHER * i >= tile.count) break;
        uint4* to = &shared.x[ring.stage][0].unit(TOGETHER * i % 8 + thread / 8, thread % 8) + TOGETHER * i / 8 * 64;
        copy_async(to, from + 16ull * sources[i], true);
        copy_async(to + 8 * TOKENS, from + 16ull * sources[i] + 8, true);
      }
      arrive_after_copies(&shared.filled[ring.stage]);
    }
  }
  barrier_wait(&shared.emptied[ring.stage], ring.lap - 1);
  if (warp == 0 && elected()) shared.tiles[ring.stage].first = -1, barrier_arrive(&shared.filled[ring.stage]);
  barrier_arrive(&shared.filled[ring.stage]);
  wait_for_copies();
}

// Sum 4j + 2h + c is of token 8j + 2 (lane % 4) + c. With g = lane / 4, its row is
//   h x rows / 2 + 64 (block / 2) + 16 warp + 4 (g / 2) + 2 (block % 2) + g % 2,
// so that after a transposition, a thread has neighbouring outputs of one token. This calls
// use(token, h, those outputs), where each of the warpgroup's blocks gives a pair.
template <int N, typename Use>
DEVICE void for_each_output(const Arguments& a, const Tile& tile, int first_block, float (&sums)[BLOCKS][N / 2], Use use) {
  int lane = threadIdx.x % 32, top = first_block / 2 * 64 + threadIdx.x % 128 / 32 * 16 + first_block % 2 * 2;
#pragma unroll
  for (int i = 0; i < 2 * BLOCKS; i++) {
    int row = i % 2 * (a.rows / 2) + top + lane / 8 * 4 + i / 2 * 2 + lane / 4 % 2;
    float factor = SUM_FACTOR * (FORMAT == NVFP4 ? a.row_scales[tile.expert * a.rows + row] : 1);
#pragma unroll
    for (int j = 0; j < N / 4; j++) sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] *= factor;
  }
#pragma unroll
  for (int j = 0; j < N / 8; j++) {
#pragma unroll
    for (int h = 0; h < 2 - GATED; h++) {
      u32 pairs[BLOCKS];
#pragma unroll
      for (int b = 0; b < BLOCKS; b++) {
        const float* s = sums[b] + 4 * j + 2 * h;
        auto output = [&](int c) { return GATED ? activate(s[c], s[c + 2], a.gate_limit, a.up_limit) : s[c]; };
        pairs[b] = transposed(pack_bf16(output(0), output(1)));
      }
      use(8 * j + lane / 4, h, pairs);
    }
  }
}

DEVICE u16* output_at(const Arguments& a, const Tile& tile, int token, int h, int block) {
  return a.out + (i64)(tile.first + token) * (a.rows >> GATED) + h * (a.rows / 2) + block / 2 * 64;
}

template <int N>
DEVICE void store(const Arguments& a, const Tile& tile, int block, float (&sums)[BLOCKS][N / 2]) {
  for_each_output<N>(a, tile, block, sums, [&](int token, int h, const u32 (&pairs)[BLOCKS]) {
    u16* target = output_at(a, tile, token, h, block) + threadIdx.x % 128 / 32 * 16 + block % 2 * 2 + threadIdx.x % 4 * 4;
    if (token < tile.count && BLOCKS == 2) *(uint2*)target = {pairs[0], pairs[BLOCKS - 1]};
    if (token < tile.count && BLOCKS == 1) *(u32*)target = pairs[0];
  });
}

// Two warpgroups with a block each join their outputs into whole lines, in their last stage's panels.
template <int N>
DEVICE void store_joined(const Arguments& a, const Tile& tile, int block, float (&sums)[BLOCKS][N / 2], Panel<TOKENS> (&panels)[2]) {
  sync_threads(2, 256);
  for_each_output<N>(a, tile, block, sums, [&](int token, int h, const u32 (&pairs)[BLOCKS]) {
    ((u32*)&panels[h].unit(token, threadIdx.x % 128 / 32 * 2 + threadIdx.x % 4 / 2))[threadIdx.x % 2 * 2 + block % 2] = pairs[0];
  });
  sync_threads(2, 256);
#pragma unroll
  for (int i = 0; i < N / 32 * (2 - GATED); i++) {
    int h = i / (N / 32), token = i % (N / 32) * 32 + threadIdx.x / 8;
    if (token < tile.count) ((uint4*)output_at(a, tile, token, h, block))[threadIdx.x % 8] = panels[h].unit(token, threadIdx.x % 8);
  }
  __syncwarp();
}

template <int N>
DEVICE void multiply_tile(const Arguments& a, Shared& shared, const Tile& tile, int warpgroup, Ring<STAGES>& ring) {
  constexpr int WIDTH = N < 128 ? N : 128;  // of one product
  float sums[BLOCKS][N / 2] = {};
  u32 weights[2][16];
  int previous = 0;
  for (int step = 0; step < a.steps; step++, ring.advance()) {
    barrier_wait(&shared.filled[ring.stage], ring.lap);
    publish_to_wgmma();
#pragma unroll
    for (int turn = 0; turn < 2 * BLOCKS; turn++) {
      int chunk = turn / BLOCKS, b = turn % BLOCKS;
      int block = warpgroup * BLOCKS + b, thread = threadIdx.x % 128;
      dequantize(shared.codes[ring.stage][block][chunk][thread], shared.scales[ring.stage][block][chunk][thread / 4], weights[turn % 2]);
      pin(weights[turn % 2]);
      u64 x = panels_at(&shared.x[ring.stage][chunk]);
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < 4; i++) {
#pragma unroll
        for (int top = 0; top < N; top += WIDTH) {
          wgmma<WIDTH, false, BF16>(sums[b] + top / 2, true, weights[turn % 2] + 4 * i, x + 8 * top + 2 * i);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (turn == 0 && step && threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[previous]);
    }
    previous = ring.stage;
  }
  wgmma_wait();
#pragma unroll
  for (int b = 0; b < BLOCKS; b++) pin(sums[b]);
  int block = tile.column * TILE_BLOCKS + warpgroup * BLOCKS;
  if constexpr (JOINED) store_joined<N>(a, tile, block, sums, shared.x[previous]);
  if (threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[previous]);
  if constexpr (!JOINED) store<N>(a, tile, block, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) multiply_four_bit(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  Shared& shared = *(Shared*)held_shared_memory();
  if (threadIdx.x == 0) {
#pragma unroll
    for (int i = 0; i < STAGES; i++) barrier_init(&shared.filled[i], LOADERS + 1), barrier_init(&shared.emptied[i], 4 * WARPGROUPS);
    publish_to_wgmma();
  }
  __syncthreads();
  int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp >= 4 * WARPGROUPS) {
    if constexpr (RESIDENT == 1) shrink_registers<56>();
    load(a, shared, warp - 4 * WARPGROUPS);
  } else {
    if constexpr (RESIDENT == 1) grow_registers<224>();
    for (Ring<STAGES> ring;;) {
      barrier_wait(&shared.filled[ring.stage], ring.lap);
      __syncwarp();
      Tile tile = uniform(shared.tiles[ring.stage]);
      if (tile.first < 0) break;
      // With a fourth width, ptxas runs out of registers and stops overlapping the products.
      if constexpr (TOKENS <= 32) multiply_tile<TOKENS>(a, shared, tile, warp / 4, ring);
      else if (tile.count <= TOKENS / 4) multiply_tile<TOKENS / 4>(a, shared, tile, warp / 4, ring);
      else if (tile.count <= TOKENS / 2) multiply_tile<TOKENS / 2>(a, shared, tile, warp / 4, ring);
      else multiply_tile<TOKENS>(a, shared, tile, warp / 4, ring);
    }
  }
}
