// A counting sort of (token, choice) pairs by expert, and the table of tiles for a grouped product.
//
// Each expert's rows start on a multiple of ROW_MULTIPLE. Every block counts all the pairs and places
// its own share of them, so no block waits for another. The order within an expert is arbitrary, and
// no result depends on it. The host defines ROW_MULTIPLE and BAND.

// Mirrors hopper_sort.Arguments.
struct Arguments {
  const int* experts;
  int *places, *sources;  // each pair's row, or -1 if its expert is not here; each row's token
  int4* bands;            // for each tile of rows: its band's expert, first tile, first row and rows
  int* counters;          // the number of tiles, then a zero for each product's scheduler
  int pairs, active, count, tile_rows;
};

struct Shared {
  int counts[THREADS], starts[THREADS], totals[2][THREADS / 32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == 1024);

// Calls visit(pair, expert) for the pairs [first, end).
template <typename Visit>
DEVICE void for_each_pair(const Arguments& a, int first, int end, Visit visit) {
  constexpr int BATCH = 8;
  for (int pair = first + threadIdx.x; pair < end; pair += BATCH * THREADS) {
    u32 experts[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) experts[i] = a.experts[min(pair + i * THREADS, end - 1)];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (pair + i * THREADS < end) visit(pair + i * THREADS, experts[i]);
    }
  }
  __syncthreads();
}

// The sum over the threads before this one.
DEVICE int block_prefix_sum(int x, int (&totals)[THREADS / 32]) {
  int lane = threadIdx.x % 32, through = warp_prefix_sum(x);
  if (lane == 31) totals[threadIdx.x / 32] = through;
  __syncthreads();
  return warp_sum(lane < threadIdx.x / 32 ? totals[lane] : 0) + through - x;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) sort_pairs(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  Shared& shared = *(Shared*)shared_memory();
  int share = (a.pairs + gridDim.x - 1) / gridDim.x;
  int first = min(share * (int)blockIdx.x, a.pairs), end = min(first + share, a.pairs);
  shared.counts[threadIdx.x] = 0;
  __syncthreads();
  auto count = [&](int, u32 expert) { return expert < a.count ? atomicAdd(&shared.counts[expert], 1) : -1; };
  for_each_pair(a, 0, first, count);
  for_each_pair(a, first, end, [&](int pair, u32 expert) { a.places[pair] = count(pair, expert); });
  for_each_pair(a, end, a.pairs, count);

  int rows = shared.counts[threadIdx.x], tiles = (rows + a.tile_rows - 1) / a.tile_rows;
  int start = block_prefix_sum((rows + ROW_MULTIPLE - 1) / ROW_MULTIPLE * ROW_MULTIPLE, shared.totals[0]);
  shared.starts[threadIdx.x] = start;
  int first_tile = block_prefix_sum(tiles, shared.totals[1]);
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    int top = tile / BAND * BAND, skipped = top * a.tile_rows;
    a.bands[first_tile + tile] = {(int)threadIdx.x, first_tile + top, start + skipped, min(rows - skipped, BAND * a.tile_rows)};
  }
  if (blockIdx.x == 0 && threadIdx.x == THREADS - 1) a.counters[0] = first_tile + tiles, a.counters[1] = a.counters[2] = 0;
  for_each_pair(a, first, end, [&](int pair, u32 expert) {
    if (expert < a.count) a.sources[a.places[pair] += shared.starts[expert]] = pair / a.active;
  });
}
