// One warpgroup gathers tiles of cache rows into shared memory, as bf16. Warp w takes keys
// [16w, 16w + 16) of a tile, and eight lanes share a key. A key that is not valid becomes zeros.

// A row that may still be on its way from the table.
struct Lookup {
  bool exists;
  int entry, offset;

  DEVICE int row(const Arguments& a) const { return entry < 0 ? -1 : (entry << a.page_shift) + offset; }
};

// The block's tiles in order, across its pieces. Lanes n and n + 16 look up the warp's key n.
struct Tiles {
  Share<TilesOfToken> share;
  Piece piece = {};
  const int* table = nullptr;
  int keys = 0;

  DEVICE Lookup next(const Arguments& a) {
    if (piece.first == piece.end) {
      if (!share.next(piece)) return {false, -1, 0};
      keys = a.keys_of(piece.unit);
      table = a.table + (a.owners ? a.owners[piece.unit] : piece.unit) * a.table_stride;
    }
    int key = piece.first++ * KEY_TILE + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16;
    return {true, key < keys ? table[key >> a.page_shift] : -1, key & ((1 << a.page_shift) - 1)};
  }
};

// Four e4m3 values times a scale. Moved into a bf16's fields, a value reads 2^-120 times too small,
// and the scale makes up for that. It comes as two bf16 terms, so its low bits count too.
DEVICE uint2 dequantized(u32 values, u32 high, u32 low) {
  u32 first = sign_extended<0>(values) << 4 & 0x87f087f0, second = sign_extended<2>(values) << 4 & 0x87f087f0;
  return {fma_bf16(first, high, mul_bf16(first, low)), fma_bf16(second, high, mul_bf16(second, low))};
}

// A thread's part of a packed record: 16 values under each scale.
struct PackedPart {
  uint4 values[4], scales;

  DEVICE void read(const Arguments& a, int row) {
    auto units = (const uint4*)(a.cache + (i64)max(row, 0) * RECORD_BYTES);
#pragma unroll
    for (int group = 0; group < 4; group++) values[group] = load_once(units + 8 * group + threadIdx.x % 8);
    scales = load_once(units + RANK / 16);
  }

  // A key that is not valid has read row 0. No byte dequantizes to NaN, so a scale of 0 clears it.
  DEVICE void write(Block& block, int key, bool valid) const {
    // Half of the lanes store their second unit first, so that eight lanes use all banks.
    int lane = threadIdx.x % 8, swapped = lane / 4;
    u32 scale_bits[] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int group = 0; group < 4; group++) {
      float scale = valid ? __uint_as_float(scale_bits[group]) * 0x1p120f : 0;
      u32 high = pack_bf16(scale, scale);
      u32 low = pack_bf16(scale - high_bf16(high), scale - high_bf16(high));
      uint4 v = values[group];
#pragma unroll
      for (int turn = 0; turn < 2; turn++) {
        bool second = turn != swapped;
        uint2 left = dequantized(second ? v.z : v.x, high, low), right = dequantized(second ? v.w : v.y, high, low);
        block[2 * group + swapped].unit(key, lane % 4 * 2 + second) = {left.x, left.y, right.x, right.y};
      }
    }
  }
};

// Of a thread's four keys: its place in the warp's 16, and in the tile.
DEVICE int key_in_warp(int i) { return 4 * i + threadIdx.x % 32 / 8; }
DEVICE int key_in_tile(int i) { return threadIdx.x % 128 / 32 * 16 + key_in_warp(i); }

// `readers` has a bit for each token of the group that attends to this lane's key.
DEVICE void hand_in(Shared& shared, int stage, u32 readers) {
#pragma unroll
  for (int token = 0; token < GROUP; token++) {
    u32 valid = __ballot_sync(ALL_LANES, readers >> token & 1);
    if (threadIdx.x % 32 == 0) shared.valid[stage][token][threadIdx.x % 128 / 32] = valid;
  }
  hold_barrier_for_copies(&shared.filled[stage]);
  barrier_arrive(&shared.filled[stage]);
}

DEVICE void gather(const Arguments& a, Shared& shared) {
  Tiles tiles = {{{a}, a.tokens, a.parts != nullptr}};
  Lookup ahead = tiles.next(a);
  for (int step = 0; ahead.exists; step++) {
    int row = ahead.row(a), stage = step % STAGES, lane = threadIdx.x % 8;
    u32 readers = row < 0 ? 0 : GROUP > 1 ? row & 255 : 1;
    if (GROUP > 1) row >>= 8;
    if (a.pages && row >= 0) row = (a.pages[row >> a.moved_shift] << a.moved_shift) + (row & ((1 << a.moved_shift) - 1));
    ahead = tiles.next(a);
    barrier_wait(&shared.emptied[stage], step / STAGES - 1);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int own = __shfl_sync(ALL_LANES, row, key_in_warp(i));
      auto units = (const uint4*)(a.cache + (i64)own * RECORD_BYTES) + lane;
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++) {
        copy_async(&shared.keys[stage][panel].unit(key_in_tile(i), lane), units + 8 * panel, own >= 0);
      }
    }
    hand_in(shared, stage, readers);
  }
}

// Packed records pass through registers, which hold one tile. Memory stays busy during its
// conversion by bringing the next tile to the L2 cache, so rows are looked up two tiles ahead.
DEVICE void gather_packed(const Arguments& a, Shared& shared) {
  Tiles tiles = {{{a}, a.tokens, a.parts != nullptr}};
  Lookup first = tiles.next(a), ahead = tiles.next(a);
  int row = first.row(a);
  for (int step = 0, exists = first.exists; exists; step++) {
    int next_row = ahead.row(a), stage = step % STAGES;
    u32 valid = __ballot_sync(ALL_LANES, row >= 0);
    PackedPart parts[4];
#pragma unroll
    for (int i = 0; i < 4; i++) parts[i].read(a, __shfl_sync(ALL_LANES, row, key_in_warp(i)));
    if (next_row >= 0) {  // two lanes share a record's lines
      const unsigned char* record = a.cache + (i64)next_row * RECORD_BYTES;
#pragma unroll
      for (int line = 0; line < 3; line++) {
        prefetch(record + min(256 * line + int(threadIdx.x % 32 / 16) * 128, RECORD_BYTES - 1));
      }
    }
    exists = ahead.exists, ahead = tiles.next(a);
    barrier_wait(&shared.emptied[stage], step / STAGES - 1);
#pragma unroll
    for (int i = 0; i < (SHARED_KEY ? 4 : 0); i++) {
      int own = __shfl_sync(ALL_LANES, row, key_in_warp(i)), lane = threadIdx.x % 8;
      const unsigned char* shared_key = a.cache + (i64)own * RECORD_BYTES + RANK + 16;
      copy_async(&shared.keys[stage][PANELS - 1].unit(key_in_tile(i), lane), shared_key + 16 * lane, own >= 0);
    }
    row = next_row;
#pragma unroll
    for (int i = 0; i < 4; i++) parts[i].write(shared.keys[stage], key_in_tile(i), valid >> key_in_warp(i) & 1);
    hand_in(shared, stage, valid >> threadIdx.x % 32 & 1);
  }
}
