// The product of e4m3 tokens and e4m3 weights, dense or grouped by expert. Blocks are persistent.
//
// Each of two warpgroups multiplies half of a tile. Block scales change
// with every stage, so the tensor cores sum one stage, and ordinary arithmetic scales that and adds it
// up in fp32. The tensor cores meanwhile serve the other warpgroup.

constexpr int SUMS = ROWS / 2;  // sum 4j + 2r + c is of token 8r + lane / 4, and row 8j + 2 (lane % 4) + c

struct Place {
  int warpgroup, warp, lane;  // the warp within its warpgroup

  DEVICE int half() const { return HALVES > 1 ? warpgroup : 0; }
  DEVICE int slice(int own) const { return HALVES > 1 ? own : warpgroup; }
  DEVICE int token(int own, int r) const { return 64 * slice(own) + 16 * warp + 8 * r + lane / 4; }
};

DEVICE void release(Shared& shared, int stage, int lane) {
  if (CLUSTER > 1 && lane < CLUSTER) barrier_arrive_in(lane, &shared.emptied[stage]);
  if (CLUSTER == 1 && lane == 0) barrier_arrive(&shared.emptied[stage]);
}

DEVICE void multiply_stage(float* sums, bool add, u64 x, u64 weights) {
#pragma unroll
  for (int i = 0; i < 4; i++) wgmma_from_shared<ROWS, E4M3>(sums, add || i > 0, x + 2 * i, weights + 2 * i);
}

template <int USED>
DEVICE void sum_scaled_stages(const Arguments& a, Shared& shared, Place at, Ring<STAGES>& ring, float (&sums)[USED][SUMS]) {
#pragma unroll 1
  for (int step = 0; step < a.steps; step++, ring.advance()) {
    int stage = ring.stage;
    barrier_wait(&shared.filled[stage], ring.lap);
    if (GATHERS) publish_to_wgmma();
    float boxes[PARTS];
#pragma unroll
    for (int i = 0; i < PARTS; i++) boxes[i] = ROW_SCALES ? 1 : shared.weight_scales[stage][PARTS * at.half() + i];
#pragma unroll
    for (int slice = 0; slice < USED; slice++) {
      float part[SUMS], tokens[] = {shared.x_scales[stage][at.token(slice, 0)], shared.x_scales[stage][at.token(slice, 1)]};
      wgmma_begin();
      multiply_stage(part, false, panels_at(&shared.x[stage][at.slice(slice)]), panels_at(&shared.weights[stage][PARTS * at.half()]));
      wgmma_commit();
      float scales[2 * PARTS];
#pragma unroll
      for (int i = 0; i < 2 * PARTS; i++) scales[i] = tokens[i % 2] * boxes[i / 2];
      pin(scales);
      wgmma_wait();
      pin(part);
      if (slice == USED - 1) release(shared, stage, at.lane);
#pragma unroll
      for (int i = 0; i < SUMS; i++) sums[slice][i] = fmaf(part[i], scales[i / (SUMS / PARTS) * 2 + i / 2 % 2], sums[slice][i]);
      pin(sums[slice]);
    }
  }
}

template <int USED>
DEVICE void sum_stages(const Arguments& a, Shared& shared, Place at, Ring<STAGES>& ring, float (&sums)[USED][SUMS]) {
  int previous = 0;
  for (int step = 0; step < a.steps; step++, ring.advance()) {
    barrier_wait(&shared.filled[ring.stage], ring.lap);
    if (GATHERS) publish_to_wgmma();
    wgmma_begin();
#pragma unroll
    for (int slice = 0; slice < USED; slice++) {
      multiply_stage(sums[slice], step > 0, panels_at(&shared.x[ring.stage][at.slice(slice)]), panels_at(&shared.weights[ring.stage][PARTS * at.half()]));
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step) release(shared, previous, at.lane);
    previous = ring.stage;
  }
  wgmma_wait();
  release(shared, previous, at.lane);
#pragma unroll
  for (int slice = 0; slice < USED; slice++) pin(sums[slice]);
}

// Applies the scales that hold for a whole row or token, and the bias.
template <int USED>
DEVICE void finish_sums(const Arguments& a, const Tile& tile, Place at, float (&sums)[USED][SUMS]) {
  auto row_of = [&](int j) {
    return min(box_row(a, tile, PARTS * at.half() + j / (BOX / 8)) + j % (BOX / 8) * 8, a.rows - 8) + at.lane % 4 * 2;
  };
  if (ROW_SCALES) {
    float tokens[2 * USED];
#pragma unroll
    for (int i = 0; i < 2 * USED; i++) {
      int token = at.token(i / 2, i % 2), row = tile.first + token;
      tokens[i] = BLOCK_SCALES || token >= tile.count ? 1 : a.x_scales[GATHERS ? a.sources[row] : row];
    }
#pragma unroll
    for (int j = 0; j < ROWS / 8; j++) {
      float2 scales = *(const float2*)(a.weight_scales + tile.expert * a.rows + row_of(j));
#pragma unroll
      for (int i = 0; i < 4 * USED; i++) sums[i / 4][4 * j + i % 4] *= (i % 2 ? scales.y : scales.x) * tokens[i / 2];
    }
  }
  if (!GROUPED && a.bias) {
#pragma unroll
    for (int j = 0; j < ROWS / 8; j++) {
      u32 pair = *(const u32*)(a.bias + row_of(j));
#pragma unroll
      for (int i = 0; i < 4 * USED; i++) sums[i / 4][4 * j + i % 4] += i % 2 ? high_bf16(pair) : low_bf16(pair);
    }
  }
}

// A warp stores 16 tokens by 64 outputs at a time, through its two panels in turn.
template <int USED>
DEVICE void store_bf16(const Arguments& a, Shared& shared, const Tile& tile, Place at, int& stores, const float (&sums)[USED][SUMS]) {
  constexpr int ACROSS = (ROWS + 63) / 64;
#pragma unroll
  for (int i = 0; i < USED * ACROSS; i++) {
    int slice = i / ACROSS, part = i % ACROSS, top = 64 * at.slice(slice) + 16 * at.warp;
    int left = box_row(a, tile, PARTS * at.half()) + 64 * part, units = ROWS - 64 * part < 64 ? ROWS % 64 / 8 : 8;
    if (top >= tile.count || left >= a.rows) continue;
    Panel<16>& panel = shared.staging[4 * at.warpgroup + at.warp][stores % 2];
    if (at.lane == 0) wait_for_stores<1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < units / 2; j++) {
      const float* s = sums[slice] + 32 * part + 8 * j;
      u32 tiles[] = {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]), pack_bf16(s[6], s[7])};
      store_tile_rows(&panel.unit(at.lane % 16, 2 * j + at.lane / 16), tiles);
    }
    if (units == 8) publish_to_wgmma(), stores++;
    __syncwarp();
    if (units == 8 && at.lane == 0) store_box(a.out_map, tile.first + top, left, &panel);
#pragma unroll
    for (int j = 0; j < units % 8 / 2; j++) {  // the TMA would write a whole panel
      int row = (32 * j + at.lane) / units, unit = (32 * j + at.lane) % units;
      u16* target = (u16*)a.out + (i64)(tile.first + top + row) * a.rows + left + 8 * unit;
      if (top + row < tile.count && left + 8 * unit < a.rows) *(uint4*)target = panel.unit(row, unit);
    }
  }
}

// What a warp keeps in its staging panels while it rounds activations.
struct Rounding {
  uint4 values[32][5];     // 64 bytes a token, and padding against bank conflicts
  float largest[2][4][8];  // in alternate tiles, since its twin may still be reading the last one's
};
static_assert(sizeof(Rounding) <= 2 * sizeof(Panel<16>));

// A tile gives 128 activations a token, under one scale. A warp has half of them, and its twin in the
// other warpgroup has the rest.
template <int USED>
DEVICE void store_activations(const Arguments& a, Shared& shared, const Tile& tile, Place at, int& stores, float (&sums)[USED][SUMS]) {
  Rounding &own = *(Rounding*)shared.staging[4 * at.warpgroup + at.warp], &twin = *(Rounding*)shared.staging[4 * !at.warpgroup + at.warp];
  int turn = stores++ % 2, width = a.rows / 2;
  float largest[2 * USED] = {};
#pragma unroll
  for (int n = 0; n < 2 * USED; n++) {
#pragma unroll
    for (int i = 0; i < SUMS / 4; i++) {
      float* gate = &sums[n / 2][i / 2 * 4 + n % 2 * 2 + i % 2];
      *gate = activate(*gate, gate[SUMS / 2], a.gate_limit, a.up_limit);
      largest[n] = max_keeping_nan(largest[n], fabsf(*gate));
    }
    own.largest[turn][n][at.lane / 4] = largest[n] = largest_of_four_lanes(largest[n]);
  }
  sync_threads(2 + at.warp, 64);
#pragma unroll
  for (int n = 0; n < 2 * USED; n++) {
    float both = max_keeping_nan(largest[n], twin.largest[turn][n][at.lane / 4]);
    float scale = e4m3_scale(both), inverse = reciprocal(scale);
    uint4* row = own.values[8 * n + at.lane / 4];
#pragma unroll
    for (int j = 0; j < SUMS / 8; j++) {
      const float* pair = &sums[n / 2][4 * j + n % 2 * 2];
      ((u16*)row)[4 * j + at.lane % 4] = pack_e4m3(pair[0] * inverse, pair[1] * inverse);
    }
    __syncwarp();
    int token = at.token(n / 2, n % 2);
    if (token >= tile.count) continue;
    i64 first = (i64)(tile.first + token) * width + tile.column * ROWS;
    ((uint4*)(a.out + first + at.warpgroup * BOX))[at.lane % 4] = row[at.lane % 4];
    if (at.warpgroup == 0 && at.lane % 4 == 0) a.out_scales[tile.column * a.out_stride + tile.first + token] = scale;
  }
}

template <int USED>
DEVICE void multiply_tile(const Arguments& a, Shared& shared, const Tile& tile, Place at, Ring<STAGES>& ring, int& stores) {
  float sums[USED][SUMS] = {};
  BLOCK_SCALES ? sum_scaled_stages(a, shared, at, ring, sums) : sum_stages(a, shared, at, ring, sums);
  finish_sums(a, tile, at, sums);
  GATED ? store_activations(a, shared, tile, at, stores, sums) : store_bf16(a, shared, tile, at, stores, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
multiply_fp8(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  static_assert((HALVES * ROWS == 256 || !GATED) && (BLOCK_SCALES || ROW_SCALES) && (CLUSTER == 1 || (!GROUPED && PARTS == 2)));
  Shared& shared = *(Shared*)held_shared_memory();
  if (threadIdx.x == 0) {
#pragma unroll
    for (int i = 0; i < STAGES; i++) barrier_init(&shared.filled[i], COPIERS + 1), barrier_init(&shared.emptied[i], 8 * CLUSTER);
    publish_to_wgmma();
  }
  CLUSTER > 1 ? sync_cluster() : __syncthreads();
  int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp >= 8) {
    shrink_registers<56>();
    if (warp < 8 + LOADERS / 32) load(a, shared, warp - 8);
  } else {
    grow_registers<224>();
    Place at = {warp / 4, warp % 4, int(threadIdx.x % 32)};
    Ring<STAGES> ring;
    for (int stores = 0;;) {
      barrier_wait(&shared.filled[ring.stage], ring.lap);
      __syncwarp();
      Tile tile = shared.tiles[ring.stage];
      int slices = __shfl_sync(ALL_LANES, tile.first < 0 ? 0 : slices_of(tile), 0);
      if (!slices) break;
      if (slices == SLICES && HALVES > 1) multiply_tile<HALVES == 1 ? 1 : SLICES>(a, shared, tile, at, ring, stores);
      else multiply_tile<1>(a, shared, tile, at, ring, stores);
    }
    wait_for_stores<0>();
  }
  if (CLUSTER > 1) sync_cluster();  // the other block may still arrive at this one's barriers
}
