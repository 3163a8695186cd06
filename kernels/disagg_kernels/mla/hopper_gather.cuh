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
DEVICE uint2 dequantised(u32 values, u32 high, u32 low) {
  u32 first = sign_extended<0>(values) << 4 & 0x87f087f0, second = sign_extended<2>(values) << 4 & 0x87f087f0;
  return {fma_bf16(first, high, mul_bf16(first, low)), fma_bf16(second, high, mul_bf16(second, low))};
}

// A thread's part of a packed record: 16 values under each scale, and 8 of the shared key.
struct PackedPart {
  uint4 values[4] = {}, scales = {}, shared_key = {};

  DEVICE void read(const unsigned char* record) {
    auto units = (const uint4*)record + threadIdx.x % 8;
#pragma unroll
    for (int group = 0; group < 4; group++) values[group] = load_once(units + 8 * group);
    scales = load_once((const uint4*)(record + RANK));
    if (SHARED_KEY) shared_key = load_once(units + RANK / 16 + 1);
  }

  DEVICE void write(Block& block, int key) const {
    // Half of the lanes store their second unit first, so that eight lanes use all banks.
    int lane = threadIdx.x % 8, swapped = lane / 4;
    u32 scale_bits[] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int group = 0; group < 4; group++) {
      float scale = __uint_as_float(scale_bits[group]) * 0x1p120f;
      u32 high = pack_bf16(scale, scale);
      u32 low = pack_bf16(scale - high_bf16(high), scale - high_bf16(high));
      uint4 v = values[group];
#pragma unroll
      for (int turn = 0; turn < 2; turn++) {
        bool second = turn != swapped;
        uint2 left = dequantised(second ? v.z : v.x, high, low), right = dequantised(second ? v.w : v.y, high, low);
        block[2 * group + swapped].unit(key, lane % 4 * 2 + second) = {left.x, left.y, right.x, right.y};
      }
    }
    if (SHARED_KEY) block[PANELS - 1].unit(key, lane) = shared_key;
  }
};

DEVICE void gather(const Arguments& a, Shared& shared) {
  int warp = threadIdx.x % 128 / 32, lane = threadIdx.x % 32;
  Tiles tiles = {{{a}, a.tokens, a.parts != nullptr}};
  Lookup ahead = tiles.next(a);
  for (int step = 0; ahead.exists; step++) {
    int row = ahead.row(a), rows[4], stage = step % STAGES;
    ahead = tiles.next(a);
    PackedPart parts[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      rows[i] = __shfl_sync(ALL_LANES, row, 4 * i + lane / 8);
      if (PACKED && rows[i] >= 0) parts[i].read(a.cache + (i64)rows[i] * RECORD_BYTES);
    }
    // Memory stays busy with the next tile while this one waits for its stage.
    auto prefetch_next = [&] {
      int next = ahead.row(a);
      if (PREFETCH && next >= 0 && lane < 16) prefetch_range(a.cache + (i64)next * RECORD_BYTES, RECORD_BYTES);
    };
    if (PACKED) prefetch_next();

    barrier_wait(&shared.emptied[stage], step / STAGES - 1);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int key = 16 * warp + 4 * i + lane / 8;
      if (PACKED) {
        parts[i].write(shared.keys[stage], key);
        continue;
      }
      auto units = (const uint4*)(a.cache + (i64)rows[i] * RECORD_BYTES) + lane % 8;
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++) {
        copy_async(&shared.keys[stage][panel].unit(key, lane % 8), units + 8 * panel, rows[i] >= 0);
      }
    }
    u32 valid = __ballot_sync(ALL_LANES, row >= 0);
    if (lane == 0) shared.valid[stage][warp] = valid;
    PACKED ? publish_to_wgmma() : hold_barrier_for_copies(&shared.filled[stage]);
    barrier_arrive(&shared.filled[stage]);
    if (!PACKED) prefetch_next();
  }
  wait_for_copies();
}
