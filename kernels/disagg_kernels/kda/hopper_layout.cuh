// What the two halves of the KDA prefill kernel share: arguments, chunks and shared memory.
// The host defines BOUNDED_GATE and CLUSTER, the number of blocks that share a walk.

constexpr int DIM = 128, CHUNK = 32;
constexpr int STAGES = CLUSTER > 1 ? 3 : 4;  // for the block's own chunks; a fourth receives the other's
constexpr int BANDS = CHUNK / 8;  // a band is 8 tokens: the rows of a tile
constexpr int TILE_BYTES = 128;

// Mirrors hopper.Arguments.
struct Arguments {
  const u16 *q, *k, *v, *gate, *beta;
  const float *a_log, *bias;
  const int *starts, *slots, *has_state, *checkpoint_offsets, *checkpoint_rows;
  float *states, *maps;
  u16* out;
  i64 qkv_stride, gate_stride, beta_stride;
  int heads, groups, group_chunks, second_pass;
  float lower_bound;
};

// One block's run of chunks. A sequence is cut afresh at its checkpoint offset.
struct Run {
  int head, sequence, start, length, offset, first_chunk, chunks, stride = 1;

  DEVICE int first_token(int step) const {
    int chunk = first_chunk + step * stride, before = (offset + CHUNK - 1) / CHUNK;
    return chunk < before ? chunk * CHUNK : offset + (chunk - before) * CHUNK;
  }
  DEVICE int tokens_from(int first) const {
    return min(CHUNK, (first < offset ? offset : length) - first);
  }
  // The chunks that this block of the cluster prepares.
  DEVICE Run own() const {
    if (CLUSTER == 1) return *this;
    int member = blockIdx.x % CLUSTER;
    return {head, sequence, start, length, offset, first_chunk + member, (chunks - member + CLUSTER - 1) / CLUSTER, CLUSTER};
  }
};

using Tile = u32[32];

// A chunk's operands in fp16. With G the running log decay, and T and qk as in triton_prologue.py.
//
// Tile p of each run of four holds channels 8t + 2p and 8t + 2p + 1 in its columns 2t and 2t + 1,
// so that a lane's four words are eight adjacent channels. The state's columns follow that order.
struct alignas(128) Stage {
  Tile from_entry[2][BANDS][DIM / 8];  // k exp(G), then q exp(G)
  Tile to_exit[BANDS][DIM / 8];        // k exp(G[last] - G)
  Tile transform[BANDS][BANDS];        // T transposed
  Tile qk[BANDS][BANDS];
  float decay[DIM];                    // exp(G[last])
};

enum { Q, K, GATE };

// A preparing warpgroup's own memory.
struct Workbench {
  // Each thread's 8 channels of one token a band. Once used, Q and K hold its partial products.
  uint4 raw[2][3][BANDS][128];
  float intercepts[DIM];   // of the gate
  float scales[2][CHUNK];  // of q and k
  float betas[2][CHUNK];   // one row for each side of `raw`
};

struct Shared {
  Stage stages[4];
  Workbench benches[2];
  u64 filled[STAGES], emptied[STAGES];
  u64 received, may_send[2];
};
