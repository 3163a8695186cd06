// The order of a product's tiles. The host defines BAND.
//
// Tokens are cut into bands of a few tiles, within one expert. A band's tiles meet one tile of weights
// after another, so blocks that run together share both operands in the L2 cache.

struct alignas(16) Tile {
  int expert, first, count;  // tokens [first, first + count) of the input; first is -1 past the last tile
  int column;                // the number of the tile of weights
};

// `bands` and `counters` are those of moe/hopper_sort.cuh, or null for a dense product of `tokens`.
template <int TOKENS>
DEVICE Tile find_tile(int number, int columns, const int4* bands, const int* counters, int tokens) {
  int row = number / columns, top = row / BAND * BAND;
  if (row >= (bands ? counters[0] : (tokens + TOKENS - 1) / TOKENS)) return {0, -1, 0, 0};
  int4 band = bands ? bands[row] : int4{0, top, top * TOKENS, min(tokens - top * TOKENS, BAND * TOKENS)};
  int height = (band.w + TOKENS - 1) / TOKENS, place = number - band.y * columns, skipped = place % height * TOKENS;
  return {band.x, band.z + skipped, min(band.w - skipped, TOKENS), place / height};
}

// The same tile, in registers that the compiler knows to be equal across the warp.
DEVICE Tile uniform(const Tile& tile) {
  auto same = [](int x) { return __shfl_sync(ALL_LANES, x, 0); };
  return {same(tile.expert), same(tile.first), same(tile.count), same(tile.column)};
}

// Hands tiles to a block's LOADERS threads. Experts' tiles differ in length, so there blocks take them
// from a counter. They do so late, so that neighbouring tiles start together and share the L2 cache.
template <int LOADERS>
struct TileQueue {
  int* counter;  // or null, for a fixed order
  int number, stride, turn = 0;

  // By one thread, at each step of a tile.
  DEVICE void reserve(int step, int steps) {
    if (counter && step == max(steps - 2, 0)) number = stride + atomicAdd(counter, 1);
  }

  DEVICE void advance(bool reserved, int (&numbers)[2]) {
    if (!counter) {
      number += stride;
      return;
    }
    if (reserved) numbers[turn ^ 1] = number;
    sync_threads(1, LOADERS);
    number = numbers[turn ^= 1];
  }
};
