// The indexer's scores, stored as ranks: unsigned integers in the same order.
//
// A block keeps a unit of queries in shared memory, as panels of 4 queries by 32 heads. Each
// warpgroup takes tiles of 64 keys straight from the cache into registers, and multiplies them by
// every panel. A panel's rows are ordered so that lane 4g + t gets all heads of query t, for keys 2g
// and 2g + 1 of its warp's 16, so the sum over heads needs no exchange.
// The host defines E4M3_KEYS and HEADS.

constexpr int DIM = 128, KEY_TILE = 64, PANELS = 4, WARPGROUPS = THREADS / 128;
constexpr int HEAD_PANELS = (HEADS + 31) / 32;
constexpr int KEY_BYTES = E4M3_KEYS ? DIM : 2 * DIM, KEY_UNITS = KEY_BYTES / 64;  // 16 bytes a lane

// Mirrors hopper.ScoreArguments.
struct Arguments {
  const u16* q;
  const float* weights;
  const unsigned char* keys;
  const float* key_scales;
  const int *table, *owners, *positions;
  u32* ranks;  // row 0 is token `first`'s
  i64 table_stride, ranks_stride;
  int first, end, unit_tokens, pool_shift, page_shift, keep;  // a unit's tokens have one owner

  DEVICE int visible(int unit) const {
    return (positions[min(first + (unit + 1) * unit_tokens, end) - 1] + 1) >> pool_shift;
  }
};

struct Shared {
  Panel<128> queries[PANELS][KEY_BYTES / 128];
  float4 weights[PANELS][8][4];  // [heads / 4][query]
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Eight lanes take one head of one query. Words are reordered to match how keys are loaded.
DEVICE void load_queries(const Arguments& a, int top, int count, Shared& shared) {
  int part = threadIdx.x % 8;
  for (int index = threadIdx.x / 8; index < count * HEAD_PANELS * 32; index += THREADS / 8) {
    int query = index / (HEAD_PANELS * 32), head = index % (HEAD_PANELS * 32);
    u32 words[8] = {};
    float weight = 0;
    if (head < HEADS) {
      i64 place = (i64)(top + query) * HEADS + head;
      unpack_words(words, ((const uint4*)(a.q + place * DIM))[2 * part]);
      unpack_words(words + 4, ((const uint4*)(a.q + place * DIM))[2 * part + 1]);
      weight = a.weights[place] / 2;  // relu(x) is (x + |x|) / 2
    }
    if (E4M3_KEYS) {  // as LEAST_QUERY says
      float largest = 0x1p-60f;
#pragma unroll
      for (u32 pair : words) largest = fmaxf(largest, fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair))));
#pragma unroll
      for (int other = 1; other < 8; other *= 2) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, other));
      u32 scale = (__float_as_uint(largest) & 0x7f800000) - (7 << 23);
      float inverse = __uint_as_float(0x7f000000 - scale);
      weight *= __uint_as_float(scale);
      auto narrow = [inverse](u32 pair) { return pack_e4m3(low_bf16(pair) * inverse, high_bf16(pair) * inverse); };
#pragma unroll
      for (int i = 0; i < 4; i++) words[i] = narrow(words[2 * i]) | narrow(words[2 * i + 1]) << 16;
    }
    int panel = query / 4 * HEAD_PANELS + head / 32, row = head % 32 / 2 * 8 + query % 4 * 2 + head % 2;
#pragma unroll
    for (int i = 0; i < KEY_BYTES / 32; i++) {
      int word = part * (KEY_BYTES / 32) + i, unit = word / 16 * 4 + word % 4;
      ((u32*)&shared.queries[panel][unit / 8].unit(row, unit % 8))[word / 4 % 4] = words[i];
    }
    if (part == 0) ((float*)&shared.weights[panel][head % 32 / 4][query % 4])[head % 4] = weight;
  }
  publish_to_wgmma();
}

// Adds one panel's heads to the scores of a thread's two keys.
DEVICE void score_panel(u32 (&keys)[8 * KEY_UNITS], const Shared& shared, int panel, float (&scores)[4]) {
  float products[64];
  u64 queries = panels_at(shared.queries[panel]);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < KEY_BYTES / 32; i++) {
    int offset = (i / 4 * sizeof(Panel<128>) + i % 4 * 32) / 16;
    wgmma<128, false, E4M3_KEYS ? E4M3 : BF16>(products, i > 0, keys + 4 * i, queries + offset);
  }
  wgmma_commit();
  wgmma_wait();
  pin(products), pin(keys);
#pragma unroll
  for (int four = 0; four < 8; four++) {
    float4 w = shared.weights[panel][four][threadIdx.x % 4];
    float weights[] = {w.x, w.y, w.z, w.w};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      float x = products[8 * four + i];
      scores[i % 4] = fmaf(x + fabsf(x), weights[i / 4 * 2 + i % 2], scores[i % 4]);
    }
  }
}

// NaN ranks as -inf, and -0 as 0.
DEVICE u32 rank_of(float score) {
  u32 bits = __float_as_uint(fmaxf(score, MINUS_INFINITY) + 0.0f);
  return bits ^ ((int)bits >> 31 | 0x80000000);
}

DEVICE void score_piece(const Arguments& a, const Piece& piece, int top, int count, const Shared& shared) {
  int t = threadIdx.x % 4, own = threadIdx.x % 128 / 4 * 2;
  const int* table = a.table + a.owners[top] * a.table_stride;
  int last = min(a.visible(piece.unit), piece.end * KEY_TILE) - 1;
  // Pages are looked up two tiles ahead, and keys loaded one ahead. Past the end, the last repeats.
  int pages[2];
  uint4 loaded[2][KEY_UNITS];
  float loaded_scales[2] = {1, 1};
  auto entry = [&](int tile, int key) { return min(tile * KEY_TILE + own + key, last); };
  auto look_up = [&](int tile) {
    for (int key = 0; key < 2; key++) pages[key] = table[entry(tile, key) >> a.page_shift];
  };
  auto load = [&](int tile) {
#pragma unroll
    for (int key = 0; key < 2; key++) {
      i64 row = (pages[key] << a.page_shift) + (entry(tile, key) & ((1 << a.page_shift) - 1));
#pragma unroll
      for (int i = 0; i < KEY_UNITS; i++) {
        loaded[key][i] = load_once((const uint4*)(a.keys + row * KEY_BYTES) + 4 * i + t);
      }
      if (E4M3_KEYS) loaded_scales[key] = a.key_scales[row];
    }
    look_up(tile + WARPGROUPS);
  };
  int tile = piece.first + __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  look_up(tile), load(tile);
  for (; tile < piece.end; tile += WARPGROUPS) {
    u32 keys[8 * KEY_UNITS];
    float scales[] = {loaded_scales[0], loaded_scales[1]};
#pragma unroll
    for (int i = 0; i < 2 * KEY_UNITS; i++) {
      uint4 unit = loaded[i % 2][i / 2];
      u32* words = keys + i / 2 * 8 + i % 2;
      words[0] = unit.x, words[2] = unit.y, words[4] = unit.z, words[6] = unit.w;
    }
    pin(keys);
    load(tile + WARPGROUPS);
    u32* target = a.ranks + (top - a.first + t) * a.ranks_stride + tile * KEY_TILE + own;
    for (int query = 0; query < count; query += 4, target += 4 * a.ranks_stride) {
      float scores[4] = {};
#pragma unroll 1
      for (int i = 0; i < HEAD_PANELS; i++) score_panel(keys, shared, query / 4 * HEAD_PANELS + i, scores);
      uint2 ranks = {rank_of((scores[0] + scores[1]) * scales[0]), rank_of((scores[2] + scores[3]) * scales[1])};
      if (query + t < count) *(uint2*)target = ranks;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) score_keys(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  Shared& shared = *(Shared*)shared_memory();
  auto tiles = [&](int unit) {
    int visible = a.visible(unit);
    return visible > a.keep ? (visible + KEY_TILE - 1) / KEY_TILE : 0;
  };
  Share<decltype(tiles)> share(tiles, (a.end - a.first + a.unit_tokens - 1) / a.unit_tokens, true);
  for (Piece piece; share.next(piece);) {
    if (piece.first == piece.end) continue;
    int top = a.first + piece.unit * a.unit_tokens, count = min(a.unit_tokens, a.end - top);
    load_queries(a, top, count, shared);
    __syncthreads();
    score_piece(a, piece, top, count, shared);
    __syncthreads();
  }
}
