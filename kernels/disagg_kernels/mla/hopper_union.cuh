// The union of the rows that GROUP consecutive tokens of one sequence have selected.
//
// With few heads, sparse attention is bound by gathering rows, and most of a 64-head tile is padding. A
// group of tokens fills the tile, and gathers once the rows that they have in common. An entry of the
// union is a position << 8, with a bit for each token that selected it. The host defines GROUP.

// Mirrors hopper_sparse.UnionArguments.
struct Arguments {
  const int *rows, *counts;
  const int* numbers;  // of each page of the cache, within the sequence
  int *entries, *lengths;
  i64 rows_stride, entries_stride;
  int positions, page_shift;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) unite_rows(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  static_assert(THREADS == 1024 && GROUP <= 8);
  int* totals = (int*)shared_memory();
  u32* readers = (u32*)totals + 32;  // a byte for each position
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, stretch = (a.positions + 4 * THREADS - 1) / (4 * THREADS) * 32;
  u32* own = readers + warp * stretch + lane;
  for (int i = 0; i < stretch; i += 32) own[i] = 0;
  __syncthreads();

  constexpr int SHARE = THREADS / GROUP, BATCH = 8;
  int member = threadIdx.x / SHARE, token = blockIdx.x * GROUP + member, count = a.counts[token];
  for (int first = threadIdx.x % SHARE; first < count; first += BATCH * SHARE) {
    int rows[BATCH], pages[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) rows[i] = first + i * SHARE < count ? a.rows[token * a.rows_stride + first + i * SHARE] : -1;
#pragma unroll
    for (int i = 0; i < BATCH; i++) pages[i] = a.numbers[max(rows[i], 0) >> a.page_shift];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      u32 position = ((u32)pages[i] << a.page_shift) + (rows[i] & ((1 << a.page_shift) - 1));
      if (rows[i] >= 0) atomicOr(&readers[position / 4], 1u << (position % 4 * 8 + member));
    }
  }
  __syncthreads();

  auto used = [](u32 word) { return __popc((((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080); };  // bytes
  int total = 0;
  for (int i = 0; i < stretch; i += 32) total += used(own[i]);
  total = warp_sum(total);
  if (lane == 0) totals[warp] = total;
  __syncthreads();
  int written = warp_sum(lane < warp ? totals[lane] : 0);
  for (int i = 0; i < stretch; i += 32) {
    u32 word = own[i];
    int through = warp_prefix_sum(used(word));
    int* entry = a.entries + blockIdx.x * a.entries_stride + written + through - used(word);
#pragma unroll
    for (int j = 0; j < 4; j++) {
      if (u32 byte = word >> 8 * j & 255) *entry++ = (4 * int(own + i - readers) + j) << 8 | byte;
    }
    written += __shfl_sync(ALL_LANES, through, 31);
  }
  if (threadIdx.x == THREADS - 1) a.lengths[blockIdx.x] = written;
}
