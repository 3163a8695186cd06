// What the absorbed-MLA kernels are given. The host defines PACKED; SHARED_KEY, which is 64 or 0; and KEY_TILE.

constexpr int RANK = 512, RECORD_BYTES = PACKED ? RANK + 16 + 2 * SHARED_KEY : 2 * (RANK + SHARED_KEY);
constexpr float FLOOR = -1e30f;  // as in attention/triton_softmax.py

// Mirrors hopper.Arguments.
struct Arguments {
  const u16 *q_latent, *q_shared;
  const unsigned char* cache;
  // With owners, a page table and each token's position. Without, its rows and their count.
  const int *table, *owners, *limits;
  const int* pages;  // if not null, selected rows are first moved from page n to page pages[n]
  u16 *out, *parts;  // parts, lse and pieces are those of attention/triton_split.py, or null
  float* lse;
  int* pieces;
  i64 q_stride, q_head_stride, shared_stride, shared_head_stride, table_stride;
  int tokens, heads, page_shift, moved_shift;
  float scale;  // for base 2

  DEVICE int keys_of(int token) const { return limits[token] + (owners != nullptr); }
};

// A token with no keys has one tile, all masked, so that its output is written too.
struct TilesOfToken {
  const Arguments& a;
  DEVICE int operator()(int token) const { return max(1, (a.keys_of(token) + KEY_TILE - 1) / KEY_TILE); }
};
