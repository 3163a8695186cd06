// The fp8 product's shared memory, and the warpgroup that fills it. The host defines:
//   SLICES, ROWS  a tile is SLICES x 64 tokens by HALVES x ROWS rows of weights
//   HALVES        2 if each warpgroup has half of the rows, and 1 if each has a slice of the tokens
//   STAGES        of the pipeline; each holds 128 columns
//   GROUPED       the tokens are sorted by expert, and blocks take tiles from a counter
//   GATED         the weights are gate rows above up rows, and the output is the activation in e4m3
//   BLOCK_SCALES  the tokens have a scale for each stage, and not only one
//   ROW_SCALES    the weights have a scale for each row, and not for each block
//   CLUSTER       2 if pairs of blocks share the loads of their weights

constexpr int TOKENS = 64 * SLICES, DEPTH = 128;
constexpr int PARTS = ROWS % 3 ? 2 : 3, BOX = ROWS / PARTS;  // a warpgroup's boxes of rows, each under one scale
constexpr bool GATHERS = GROUPED && GATED;  // the first product reads each token where it lies
// One warp starts the TMA's copies, and another copies the scales. All four gather.
constexpr int LOADERS = GATHERS ? 128 : 64, COPIERS = GATHERS ? 128 : 32;
constexpr int BOXES = GATED ? 4 : CLUSTER;  // in which the TMA brings a stage's weights

// Mirrors hopper_fp8.Arguments.
struct Arguments {
  TensorMap x_map, weights_map, out_map;
  const unsigned char* x;
  const float *x_scales, *weight_scales;
  const u16* bias;
  unsigned char* out;
  float* out_scales;
  const int* sources;
  const int4* bands;
  int* counters;
  int tokens, rows, steps, scale_rows;  // an expert's rows, its columns / DEPTH, and a block's rows
  int scale_stride, out_stride;        // x_scales and out_scales are [steps, tokens]
  float gate_limit, up_limit;
};

struct Shared {
  Panel<64> x[STAGES][SLICES];
  Panel<BOX> weights[STAGES][PARTS * HALVES];
  Panel<16> staging[8][2];        // of each warp's output
  alignas(16) float x_scales[STAGES][TOKENS];
  alignas(8) float weight_scales[STAGES][2 * PARTS];
  Tile tiles[STAGES];  // given with a tile's first stage
  u64 filled[STAGES], emptied[STAGES];
  int numbers[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Within the expert. With GATED, a warpgroup has a box of gates and the box of their ups.
DEVICE int box_row(const Arguments& a, const Tile& tile, int box) {
  return GATED ? box % 2 * (a.rows / 2) + tile.column * ROWS + box / 2 * BOX : (tile.column * PARTS * HALVES + box) * BOX;
}

DEVICE int slices_of(const Tile& tile) { return SLICES > 1 && tile.count > 64 ? 2 : 1; }

DEVICE void load_boxes(const Arguments& a, const Tile& tile, int step, int stage, Shared& shared) {
  u64* filled = &shared.filled[stage];
  int slices = GATHERS ? 0 : slices_of(tile);
  shared.tiles[stage] = tile;
  arrive_expecting(filled, sizeof shared.weights[0] + slices * sizeof(Panel<64>));
#pragma unroll
  for (int i = 0; i < BOXES / CLUSTER; i++) {
    int box = (i * CLUSTER + blockIdx.x % CLUSTER) * (PARTS * HALVES / BOXES), row = tile.expert * a.rows + box_row(a, tile, box);
    if (CLUSTER > 1) multicast_box(&shared.weights[stage][box], a.weights_map, row, step * DEPTH, filled);
    else load_box(&shared.weights[stage][box], a.weights_map, row, step * DEPTH, filled);
  }
#pragma unroll
  for (int i = 0; i < SLICES; i++) {
    if (i < slices) load_box(&shared.x[stage][i], a.x_map, tile.first + 64 * i, step * DEPTH, filled);
  }
}

// A thread's share of what the TMA cannot bring: the scales, and gathered tokens.
struct Copier {
  int thread, block;               // its box's row of weight scales
  int own, gathered[4 * SLICES];  // the tokens whose scale, and whose values, it gathers; eight lanes share the values

  DEVICE Copier(const Arguments& a, const Tile& tile) : thread(threadIdx.x % COPIERS) {
    int blocks_down = (a.rows + a.scale_rows - 1) / a.scale_rows;
    block = tile.expert * blocks_down + min(box_row(a, tile, thread % (2 * PARTS)) / a.scale_rows, blocks_down - 1);
    if (!GATHERS) return;
    auto source = [&](int row) { return row < tile.count ? a.sources[tile.first + row] : -1; };
    own = source(thread);
#pragma unroll
    for (int i = 0; i < 4 * SLICES; i++) gathered[i] = source(16 * i + thread / 8);
  }

  DEVICE void copy(const Arguments& a, const Tile& tile, int step, int stage, Shared& shared) const {
#pragma unroll
    for (int i = 0; i < (GATHERS ? 4 * SLICES : 0); i++) {
      const unsigned char* from = a.x + (u64)u32(max(gathered[i], 0) * a.steps + step) * DEPTH + thread % 8 * 16;
      uint4& to = shared.x[stage][i / 4].unit(i % 4 * 16 + thread / 8, thread % 8);
      if (i < 4 * slices_of(tile)) copy_async(&to, from, gathered[i] >= 0);
    }
    const float* scales = a.x_scales + step * a.scale_stride;
    if (BLOCK_SCALES && GATHERS) {
      copy_word_async(&shared.x_scales[stage][thread], scales + max(own, 0), own >= 0);
    } else if (BLOCK_SCALES && 4 * thread < tile.count) {
      copy_async(&shared.x_scales[stage][4 * thread], scales + tile.first + 4 * thread, true);
    }
    if (!ROW_SCALES && thread < 2 * PARTS) copy_word_async(&shared.weight_scales[stage][thread], a.weight_scales + block * a.steps + step, true);
    arrive_after_copies(&shared.filled[stage]);
  }
};

DEVICE void load(const Arguments& a, Shared& shared, int warp) {
  bool copies = GATHERS || warp == 1, reserves = threadIdx.x % 128 == 32;
  int columns = (a.rows + HALVES * ROWS - 1) / (HALVES * ROWS);
  TileQueue<LOADERS> queue = {GROUPED ? &a.counters[2 - GATED] : nullptr, int(blockIdx.x / CLUSTER), int(gridDim.x / CLUSTER)};
  Ring<STAGES> ring;
  for (;; queue.advance(reserves, shared.numbers)) {
    Tile tile = uniform(find_tile<CLUSTER * TOKENS>(queue.number, columns, GROUPED ? a.bands : nullptr, a.counters, a.tokens));
    if (tile.first < 0) break;
    int skipped = blockIdx.x % CLUSTER * TOKENS;
    tile.first += skipped, tile.count = min(tile.count - skipped, TOKENS);
    Copier copier(a, tile);
    for (int step = 0; step < a.steps; step++, ring.advance()) {
      if (reserves) queue.reserve(step, a.steps);
      barrier_wait(&shared.emptied[ring.stage], ring.lap - 1);
      if (warp == 0 && elected()) load_boxes(a, tile, step, ring.stage, shared);
      if (copies) copier.copy(a, tile, step, ring.stage, shared);
    }
  }
  barrier_wait(&shared.emptied[ring.stage], ring.lap - 1);
  if (warp == 0 && elected()) shared.tiles[ring.stage].first = -1, barrier_arrive(&shared.filled[ring.stage]);
  if (copies) barrier_arrive(&shared.filled[ring.stage]);
  wait_for_copies();
}
