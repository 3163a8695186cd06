// Sparse attention of one token's few heads, as a tensor-parallel rank has. It is bound by reading the latents,
// which go straight to registers. Keys are the rows of its products and heads the columns, so heads are padded only
// to HEAD_TILES times 8. Each warp takes 128 channels, which share a packed record's scale, and a quarter of
// the shared key. The warps add up their scores, and each does the whole softmax. Any further heads go to the blocks
// beside this one, which read the same latents.
//
// Lane 4g + t holds units t, t + 4, ... of row g's 128 channels, for keys, queries and outputs alike.

constexpr int WARPS = 4, ROW_TILES = KEY_TILE / 8, WORDS = 16;  // of a lane's part of a row, in bf16
constexpr int UNITS = PACKED ? 2 : 4, UNIT_WORDS = WORDS / UNITS;
static_assert(THREADS == 32 * WARPS && KEY_TILE == 32);

// Each warp's share of a tile's scores, for two tiles in turn.
using Shares = float4[2][WARPS][ROW_TILES / 2][HEAD_TILES][32];
static_assert(sizeof(Shares) <= SHARED_BYTES);

// The first channel of this lane's words from 4n on.
DEVICE int channel_of(int n) {
  return threadIdx.x / 32 * 128 + (4 * n / UNIT_WORDS * 4 + threadIdx.x % 4) * 2 * UNIT_WORDS + 8 * n % (2 * UNIT_WORDS);
}
DEVICE int shared_channel() { return threadIdx.x / 32 * 16 + threadIdx.x % 4 * 4; }

// A lane's part of a query or a key. One that does not exist is zeros.
struct Row {
  u32 words[WORDS], shared[2];
  float scale;
  bool exists;

  DEVICE void read_query(const Arguments& a, int token, int head) {
    const u16* latent = a.q_latent + token * a.q_stride + head * a.q_head_stride;
    exists = head < a.heads;
#pragma unroll
    for (int n = 0; n < 4; n++) unpack_words(words + 4 * n, exists ? *(const uint4*)(latent + channel_of(n)) : uint4{});
    read_shared(a.q_shared + token * a.shared_stride + head * a.shared_head_stride);
  }

  DEVICE void read_key(const Arguments& a, int row) {
    const unsigned char* record = a.cache + (i64)row * RECORD_BYTES;
    const uint4* units = (const uint4*)record + threadIdx.x / 32 * 4 * UNITS + threadIdx.x % 4;
    exists = row >= 0;
#pragma unroll
    for (int n = 0; n < UNITS; n++) unpack_words(words + 4 * n, exists ? units[4 * n] : uint4{});
    scale = PACKED && exists ? ((const float*)(record + RANK))[threadIdx.x / 32] : 1;
    read_shared((const u16*)(record + RECORD_BYTES) - SHARED_KEY);
  }

  DEVICE void read_shared(const u16* key) {
    uint2 pair = SHARED_KEY && exists ? *(const uint2*)(key + shared_channel()) : uint2{};
    shared[0] = pair.x, shared[1] = pair.y;
  }

  DEVICE void widen() {
#pragma unroll
    for (int n = WORDS / 2 - 1; PACKED && n >= 0; n--) words[2 * n + 1] = widened<2>(words[n]), words[2 * n] = widened<0>(words[n]);
  }
};

// Of a tile of 16 rows and 8 heads, a lane has rows g and g + 8 of heads 2t and 2t + 1.
using Scores = float[ROW_TILES / 2][HEAD_TILES][4];

DEVICE void score(const Row (&keys)[ROW_TILES], const Row (&queries)[HEAD_TILES], Shares& shares, int turn, Scores& scores) {
#pragma unroll
  for (int n = 0; n < ROW_TILES / 2 * HEAD_TILES; n++) {
    const Row &top = keys[n / HEAD_TILES * 2], &bottom = keys[n / HEAD_TILES * 2 + 1], &query = queries[n % HEAD_TILES];
    float own[4] = {};
#pragma unroll
    for (int word = 0; word < WORDS; word += 2) mma_bf16(own, top.words + word, bottom.words + word, query.words + word);
#pragma unroll
    for (int i = 0; i < 4; i++) own[i] *= i < 2 ? top.scale : bottom.scale;
    if (SHARED_KEY) mma_bf16(own, top.shared, bottom.shared, query.shared);
    shares[turn][threadIdx.x / 32][n / HEAD_TILES][n % HEAD_TILES][threadIdx.x % 32] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < ROW_TILES / 2 * HEAD_TILES; n++) {
    float4 sum = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      float4 x = shares[turn][warp][n / HEAD_TILES][n % HEAD_TILES][threadIdx.x % 32];
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    float whole[] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      scores[n / HEAD_TILES][n % HEAD_TILES][i] = keys[n / HEAD_TILES * 2 + i / 2].exists ? whole[i] : MINUS_INFINITY;
    }
  }
}

// Eight heads' running softmax, and their sums. Those are transposed: a row is a channel.
struct Heads {
  float peak[2] = {FLOOR, FLOOR}, mass[2] = {}, sums[WORDS / 2][4] = {};

  // Gives the keys' weights as tiles with a row for each head, times the keys' scales.
  DEVICE void fold(const Scores& scores, int tile, const Row (&keys)[ROW_TILES], float scale, u32 (&weights)[ROW_TILES]) {
    float own[2][ROW_TILES];
#pragma unroll
    for (int head = 0; head < 2; head++) {
      float best = peak[head];
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++) best = fmaxf(best, own[head][r] = scores[r / 2][tile][r % 2 * 2 + head] * scale);
#pragma unroll
      for (int other = 4; other < 32; other *= 2) best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, other));
      float shrink = exp2_fast(peak[head] - best);
      peak[head] = best, mass[head] *= shrink;
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++) mass[head] += own[head][r] = exp2_fast(own[head][r] - best);
#pragma unroll
      for (int word = 0; word < WORDS; word++) sums[word / 2][word % 2 * 2 + head] *= shrink;
    }
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++) weights[r] = transposed(pack_bf16(own[0][r] * keys[r].scale, own[1][r] * keys[r].scale));
  }

  // To the rows of `count` heads, with their log-sum-exp if that is wanted.
  DEVICE void store(u16* rows, float* lse, int count) {
    float factors[2];
#pragma unroll
    for (int head = 0; head < 2; head++) {
#pragma unroll
      for (int other = 4; other < 32; other *= 2) mass[head] += __shfl_xor_sync(ALL_LANES, mass[head], other);
      mass[head] = mass[head] == 0 ? 1 : mass[head];
      factors[head] = reciprocal(mass[head]);
      if (lse && int(2 * threadIdx.x + head) < min(count, 8)) lse[2 * threadIdx.x + head] = peak[head] + log2_fast(mass[head]);
    }
    int head = threadIdx.x % 32 / 4;
#pragma unroll
    for (int n = 0; n < 4; n++) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float* pair = sums[2 * n + i / 2] + i % 2 * 2;
        words[i] = transposed(pack_bf16(pair[0] * factors[0], pair[1] * factors[1]));
      }
      if (head < count) *(uint4*)(rows + head * RANK + channel_of(n)) = {words[0], words[1], words[2], words[3]};
    }
  }
};

DEVICE void mix(const Row (&keys)[ROW_TILES], const u32 (&weights)[HEAD_TILES][ROW_TILES], Heads (&heads)[HEAD_TILES]) {
#pragma unroll
  for (int n = 0; n < ROW_TILES / 2 * WORDS / 2; n++) {
    int r = n / (WORDS / 2) * 2, word = n % (WORDS / 2) * 2;
    u32 top[] = {transposed(keys[r].words[word]), transposed(keys[r + 1].words[word])};
    u32 bottom[] = {transposed(keys[r].words[word + 1]), transposed(keys[r + 1].words[word + 1])};
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++) mma_bf16(heads[tile].sums[word / 2], top, bottom, weights[tile] + r);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attend_few_heads(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  Share<TilesOfToken> share({a}, a.tokens, a.parts != nullptr);
  int lane = threadIdx.x % 32, first_head = 8 * HEAD_TILES * blockIdx.x, turn = 0;
  for (Piece piece; share.next(piece);) {
    int token = piece.unit, end = min(a.keys_of(token), piece.end * KEY_TILE);
    // Lane n looks up a tile's key n, two tiles ahead, so that nothing waits for it.
    auto row_of = [&](int tile) { return tile * KEY_TILE + lane < end ? a.table[token * a.table_stride + tile * KEY_TILE + lane] : -1; };
    int row = row_of(piece.first), next = row_of(piece.first + 1);
    Row queries[HEAD_TILES];
    Heads heads[HEAD_TILES];
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++) queries[tile].read_query(a, token, first_head + 8 * tile + lane / 4);
#pragma unroll 1
    for (int tile = piece.first; tile < piece.end; tile++, turn ^= 1) {
      Row keys[ROW_TILES];
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++) keys[r].read_key(a, __shfl_sync(ALL_LANES, row, 8 * r + lane / 4));
      const unsigned char* record = a.cache + (i64)next * RECORD_BYTES;
#pragma unroll
      for (int at = 0; at < RECORD_BYTES + 127; at += 128 * WARPS) {
        if (next >= 0) prefetch(record + min(at + int(threadIdx.x / 32 * 128), RECORD_BYTES - 1));
      }
      row = next, next = row_of(tile + 2);
#pragma unroll
      for (int r = 0; r < ROW_TILES; r++) keys[r].widen();
      Scores scores;
      score(keys, queries, *(Shares*)shared_memory(), turn, scores);
      u32 weights[HEAD_TILES][ROW_TILES];
#pragma unroll
      for (int n = 0; n < HEAD_TILES; n++) heads[n].fold(scores, n, keys, a.scale, weights[n]);
      mix(keys, weights, heads);
    }
    i64 slot = blockIdx.y + token;
    u16* rows = piece.pieces > 1 ? a.parts + slot * a.heads * RANK : a.out + (i64)token * a.heads * RANK;
#pragma unroll
    for (int n = 0; n < HEAD_TILES; n++) {
      int head = first_head + 8 * n;
      heads[n].store(rows + head * RANK, a.parts ? a.lse + slot * a.heads + head : nullptr, a.heads - head);
    }
    if (a.parts && threadIdx.x < 2 && piece.first == 0) a.pieces[2 * token + threadIdx.x] = threadIdx.x ? piece.pieces : slot;
  }
}
