// The recurrence: two warpgroups hold 64 rows of the state each, in fp32 registers.
//
//   update = (v^T - S from_entry[k]^T) T^T
//   o^T = S from_entry[q]^T + update qk^T        S <- S * decay + update to_exit
//
// Rows are permuted so that a lane's two tiles, transposed, are four adjacent channels of v and o.

using State = float[64];

// Of the warp's 16. In a cluster, each block has one of the two warpgroups.
DEVICE int first_row() { return blockIdx.x % CLUSTER * 64 + threadIdx.x / 32 * 16; }

// Calls visit(offset in a [DIM, DIM] state, index in a State) for each run of four channels,
// which are at index + {0, 1, 4, 5}.
template <typename Visit>
DEVICE void for_each_quad(Visit visit) {
  int g = threadIdx.x % 32 / 4;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    int row = first_row() + g / 2 * 4 + 2 * half + g % 2;
#pragma unroll
    for (int quad = 0; quad < 8; quad++) {
      visit(row * DIM + quad / 2 * 32 + threadIdx.x % 4 * 8 + quad % 2 * 4, 8 * quad + 2 * half);
    }
  }
}

// From `source`; without one, the identity or zero.
DEVICE void load_state(State& s, const float* source, bool identity) {
  for_each_quad([&](int at, int i) {
    int ahead = identity ? at / DIM - at % DIM : -1;
    float4 x = {float(ahead == 0), float(ahead == 1), float(ahead == 2), float(ahead == 3)};
    if (source) x = *(const float4*)(source + at);
    s[i] = x.x, s[i + 1] = x.y, s[i + 4] = x.z, s[i + 5] = x.w;
  });
}

DEVICE void store_state(const State& s, float* target) {
  for_each_quad([&](int at, int i) { *(float4*)(target + at) = {s[i], s[i + 1], s[i + 4], s[i + 5]}; });
}

template <int N>
DEVICE void pack_operand(u32 (&tiles)[N], const float* sums) {
#pragma unroll
  for (int i = 0; i < N; i++) tiles[i] = pack_f16(sums[2 * i], sums[2 * i + 1]);
  pin(tiles);
}

// Advances the state over one chunk and gives its outputs. `midway` is called once v and from_entry are free.
template <typename Midway>
DEVICE void advance(State& state, const Stage& stage, const uint2 (&v)[BANDS], Midway midway, float (&outputs)[16]) {
  constexpr int BAND_BYTES = DIM / 8 * TILE_BYTES, ROW_BYTES = BANDS * TILE_BYTES;
  u32 state_f16[32], operand[8];
  float reads[16], update[16];
  pack_operand(state_f16, state);
  u64 from_entry = tiles_at(stage.from_entry, TILE_BYTES, BAND_BYTES);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 8; i++) {
    wgmma<32, false>(reads, i > 0, state_f16 + 4 * i, from_entry + i * 2 * TILE_BYTES / 16);
    wgmma<32, false>(outputs, i > 0, state_f16 + 4 * i, from_entry + (BANDS * BAND_BYTES + i * 2 * TILE_BYTES) / 16);
  }
  wgmma_commit();
#pragma unroll
  for (int quad = 0; quad < 8; quad++) {
    float4 decay = *(const float4*)&stage.decay[quad / 2 * 32 + threadIdx.x % 4 * 8 + quad % 2 * 4];
#pragma unroll
    for (int i = 8 * quad; i < 8 * quad + 4; i += 2) {
      state[i] *= decay.x, state[i + 1] *= decay.y, state[i + 4] *= decay.z, state[i + 5] *= decay.w;
    }
  }
  pin(state);
  wgmma_wait();
  pin(reads), pin(outputs), pin(state_f16);

#pragma unroll
  for (int i = 0; i < 8; i++) {
    u32 values = transposed(i % 2 ? v[i / 2].y : v[i / 2].x);
    operand[i] = pack_f16(low_bf16(values) - reads[2 * i], high_bf16(values) - reads[2 * i + 1]);
  }
  pin(operand);
  u64 transform = tiles_at(stage.transform, ROW_BYTES, TILE_BYTES);
  wgmma_begin();
  wgmma<32, true>(update, false, operand, transform);
  wgmma<32, true>(update, true, operand + 4, transform + 2 * ROW_BYTES / 16);
  wgmma_commit();
  midway();
  wgmma_wait();
  pin(update), pin(operand);

  pack_operand(operand, update);
  u64 to_exit = tiles_at(stage.to_exit, BAND_BYTES, TILE_BYTES);
  u64 qk = tiles_at(stage.qk, TILE_BYTES, ROW_BYTES);
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 2; i++) {
    wgmma<128, true>(state, true, operand + 4 * i, to_exit + i * 2 * BAND_BYTES / 16);
    wgmma<32, false>(outputs, true, operand + 4 * i, qk + i * 2 * TILE_BYTES / 16);
  }
  wgmma_commit();
  wgmma_wait();
  pin(state), pin(outputs), pin(operand);
}

DEVICE void walk(const Arguments& a, const Run& run, Shared& shared, State& state, bool with_values, bool with_outputs) {
  int g = threadIdx.x % 32 / 4, channel = run.head * DIM + first_row() + threadIdx.x % 4 * 4;
  uint2 v[BANDS];
  auto load_v = [&](int step) {
    int first = run.first_token(step);
    int tokens = with_values && step < run.chunks ? run.tokens_from(first) : 0;
    const u16* source = a.v + (run.start + first + g) * a.qkv_stride + channel;
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      v[band] = {0, 0};
      if (8 * band + g < tokens) v[band] = *(const uint2*)(source + 8 * band * a.qkv_stride);
    }
  };
  load_v(0);
  for (int step = 0; step < run.chunks; step++) {
    float outputs[16];
    int own = step / CLUSTER, other = !(blockIdx.x % CLUSTER);
    bool received = CLUSTER > 1 && step % 2 == other;
    if (received) {
      if (threadIdx.x == 0) arrive_expecting(&shared.received, sizeof(Stage));
      barrier_wait(&shared.received, own);
      if (threadIdx.x == 0) barrier_arrive_in(other, &shared.emptied[own % STAGES]);
    } else {
      barrier_wait(&shared.filled[own % STAGES], own / STAGES);
    }
    if (CLUSTER > 1) __syncwarp();
    auto ask_for = [&](int part) {
      if (received && threadIdx.x % 32 == 0) barrier_arrive_in(other, &shared.may_send[part]);
    };
    advance(state, shared.stages[received ? STAGES : own % STAGES], v, [&] { ask_for(0), load_v(step + 1); }, outputs);
    ask_for(1);
    if (!received) barrier_arrive(&shared.emptied[own % STAGES]);
    if (!with_outputs) continue;

    int first = run.first_token(step), tokens = run.tokens_from(first);
    u16* target = a.out + (i64)(run.start + first + g) * a.heads * DIM + channel;
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      const float* o = outputs + 4 * band;
      uint2 packed = {transposed(pack_bf16(o[0], o[1])), transposed(pack_bf16(o[2], o[3]))};
      if (8 * band + g < tokens) store_whole((uint2*)(target + 8 * band * a.heads * DIM), packed);
    }
    if (first + tokens == run.offset) {
      i64 row = a.checkpoint_rows[run.sequence];
      store_state(state, a.states + (row * a.heads + run.head) * DIM * DIM);
    }
  }
}

// One thread sends each chunk that this block has prepared to the other block of the cluster. That has
// room for only one, so each of two parts goes as soon as its place is free.
DEVICE void send_chunks(const Run& own, Shared& shared) {
  for (int step = 0; step < own.chunks; step++) {
    barrier_wait(&shared.filled[step % STAGES], step / STAGES);
    Stage &from = shared.stages[step % STAGES], &to = shared.stages[3];
    barrier_wait(&shared.may_send[0], step - 1);
    send_bytes(!(blockIdx.x % 2), to.from_entry, from.from_entry, sizeof to.from_entry, &shared.received);
    barrier_wait(&shared.may_send[1], step - 1);
    send_bytes(!(blockIdx.x % 2), to.to_exit, from.to_exit, sizeof to - sizeof to.from_entry, &shared.received);
  }
}
