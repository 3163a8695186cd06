// What the three warpgroups of the absorbed-MLA kernel share. The host defines PACKED;
// SHARED_KEY, which is 64 or 0; and GROUP, the number of tokens whose heads share a tile. Above 1, the
// kernel's "token" is such a group, and its rows are the entries of hopper_union.cuh.

constexpr int RANK = 512, HEAD_TILE = 64, KEY_TILE = 64, STAGES = 2;
constexpr int PANELS = (RANK + SHARED_KEY) / 64;  // of 64 channels each
constexpr int RECORD_BYTES = PACKED ? RANK + 16 + 2 * SHARED_KEY : 2 * (RANK + SHARED_KEY);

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

using Block = Panel<64>[PANELS];  // 64 queries or keys, in bf16

struct Shared {
  Block queries;  // and at the end of a piece, its output
  Block keys[STAGES];
  // From each scoring thread to its twin in the other warpgroup.
  uint4 weights[4][128];
  float2 factors[128];
  alignas(8) u16 valid[STAGES][GROUP][4];  // for each token, a bit for each key
  u64 filled[STAGES], emptied[STAGES], offered, taken;
};
