// What the three warpgroups of the absorbed-MLA kernel share. The host defines GROUP, the number of tokens
// whose heads share a tile. Above 1, the kernel's "token" is such a group, and its rows are the entries of
// hopper_union.cuh.

static_assert(KEY_TILE == 64);
constexpr int HEAD_TILE = 64, STAGES = 2;
constexpr int PANELS = (RANK + SHARED_KEY) / 64;  // of 64 channels each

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
