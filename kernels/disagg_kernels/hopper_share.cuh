// Deals the tiles of several units of work (queries, say) evenly among blocks, from lengths that
// only the device knows. All tiles stand in one line and each block takes a run of them, so a long
// unit is cut into pieces and short ones share a block. attention/triton_split.py does the same.

struct Piece {
  int unit, first, end;  // tiles [first, end) of the unit
  int pieces;            // that the unit is cut into, in consecutive blocks
};

// Every warp works this out for itself. `tiles(unit)` is the unit's length.
template <typename Tiles>
struct Share {
  Tiles tiles;
  int units, unit;
  int size = 0, start = 0;  // the length of a run, and where `unit` starts within this block's

  // Without `splitting`, blocks take whole units in turn.
  DEVICE Share(Tiles tiles, int units, bool splitting) : tiles(tiles), units(units), unit(blockIdx.y) {
    if (!splitting) return;
    int lane = threadIdx.x % 32, total = 0;
#pragma unroll 1
    for (int other = lane; other < units; other += 32) total += tiles(other);
    size = max(1, (warp_sum(total) + (int)gridDim.y - 1) / (int)gridDim.y);
    unit = 0, start = -size * (int)blockIdx.y;
    for (int passed = 32; passed == 32; unit += passed) {
      int own = unit + lane < units ? tiles(unit + lane) : 0;
      bool before = start + warp_prefix_sum(own) <= 0 && unit + lane < units;
      passed = warp_sum(before);
      start += warp_sum(before ? own : 0);
    }
  }

  DEVICE bool next(Piece& piece) {
    if (unit >= units || (size && start >= size)) return false;
    int length = tiles(unit);
    if (!size) {
      piece = {unit, 0, length, 1};
      unit += gridDim.y;
      return true;
    }
    int place = start + size * blockIdx.y;
    piece = {unit++, max(-start, 0), min(size - start, length), (place + length - 1) / size - place / size + 1};
    start += length;
    return true;
  }
};
