// An exact top-k of one token's ranks, written as physical rows in order of position.
//
// The row crosses memory once. A sample of it gives a rank that a few more than k entries reach, and
// those candidates are copied, in order, to shared memory. Three histograms of them find the lowest rank
// that is kept, 11, 11 and 10 bits of it at a time. If the sample misled, so that the candidates are too
// few or too many, the histograms are made of the whole row instead.
// The host defines MOST_KEPT, CANDIDATES, RESIDENT blocks on a multiprocessor, and OWN, the ranks that a
// thread reads at once.

constexpr int WARPS = THREADS / 32, BINS = 2048, OWN_BINS = BINS / THREADS;

// Mirrors hopper.SelectArguments.
struct Arguments {
  const u32* ranks;  // row 0 is token `first`'s
  const int *table, *owners, *positions;
  int *rows, *counts;
  i64 table_stride, ranks_stride;
  int first, pool_shift, page_shift, keep;
};

// The entries above `rank` are kept, and the first `ties` of those at it.
struct Cut {
  u32 rank;
  int ties;
};

struct Shared {
  union {
    int histogram[BINS], winners[MOST_KEPT];
  };
  // The candidates. Before that, the sample fills both halves.
  alignas(16) u32 ranks[2 * CANDIDATES];
  DEVICE int* entries() { return (int*)ranks + CANDIDATES; }
  int totals[2][WARPS];
  Cut cut;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Calls visit(entry, four ranks) over the warp's stretch, in order and in step with the other lanes.
// Past the end the rank is 0, below every score's.
template <typename Visit>
DEVICE void for_each_quad(const u32* ranks, int visible, Visit visit) {
  constexpr int BATCH = 2;
  int stretch = (visible + 4 * THREADS - 1) / (4 * THREADS) * 128;
  int begin = threadIdx.x / 32 * stretch, end = min(begin + stretch, visible);
  for (int base = begin; base < end; base += 128 * BATCH) {
    int first = base + threadIdx.x % 32 * 4;
    u32 quads[BATCH][4] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + 128 * i < end) unpack_words(quads[i], *(const uint4*)(ranks + first + 128 * i));
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (base + 128 * i >= end) break;
      if (base + 128 * i + 128 > end) {
#pragma unroll
        for (int j = 1; j < 4; j++) quads[i][j] = first + 128 * i + j < end ? quads[i][j] : 0;
      }
      visit(first + 128 * i, quads[i]);
    }
  }
}

// The sum of the warps before this one.
DEVICE int before_warp(const int (&totals)[WARPS]) {
  int lane = threadIdx.x % 32;
  return warp_sum(lane < threadIdx.x / 32 ? totals[lane] : 0);
}

// Settles bits [LOW, HIGH) of the cut, whose `ties` counts what is wanted from under its higher bits.
template <int HIGH, int LOW>
DEVICE Cut narrow(const u32* ranks, int visible, Cut cut, Shared& shared) {
  int top = BINS - 1 - OWN_BINS * threadIdx.x;  // the highest first
#pragma unroll
  for (int i = 0; i < OWN_BINS; i++) shared.histogram[top - i] = 0;
  __syncthreads();
  for_each_quad(ranks, visible, [&](int, const u32 (&quad)[4]) {
#pragma unroll
    for (u32 rank : quad) {
      u32 rest = rank - cut.rank;
      if (HIGH == 32 || rest < 1ull << HIGH) atomicAdd(&shared.histogram[rest >> LOW], 1);
    }
  });
  __syncthreads();
  int counts[OWN_BINS], own = 0;
#pragma unroll
  for (int i = 0; i < OWN_BINS; i++) own += counts[i] = shared.histogram[top - i];
  int through = warp_prefix_sum(own);
  if (threadIdx.x % 32 == 31) shared.totals[0][threadIdx.x / 32] = through;
  __syncthreads();
  int wanted = cut.ties - (before_warp(shared.totals[0]) + through - own);
#pragma unroll
  for (int i = 0; i < OWN_BINS; wanted -= counts[i++]) {
    if (0 < wanted && wanted <= counts[i]) shared.cut = {cut.rank + ((u32)(top - i) << LOW), wanted};
  }
  __syncthreads();
  return shared.cut;
}

DEVICE void list_winners(const u32* ranks, int visible, Cut cut, Shared& shared) {
  int above = 0, tied = 0;
  for_each_quad(ranks, visible, [&](int, const u32 (&quad)[4]) {
#pragma unroll
    for (u32 rank : quad) above += rank > cut.rank, tied += rank == cut.rank;
  });
  above = warp_sum(above), tied = warp_sum(tied);
  if (threadIdx.x % 32 == 0) shared.totals[0][threadIdx.x / 32] = above, shared.totals[1][threadIdx.x / 32] = tied;
  __syncthreads();
  int ties_before = min(before_warp(shared.totals[1]), cut.ties);
  int written = before_warp(shared.totals[0]) + ties_before, ties_left = cut.ties - ties_before;
  u32 earlier_lanes = (1u << threadIdx.x % 32) - 1;
  // How many of this lane's four pass the test, with the counts of the lanes before it and of all.
  auto tally = [&](int own, int& total) {
    int before = total = 0;
#pragma unroll
    for (int bit = 0; bit < 3; bit++) {
      u32 votes = __ballot_sync(ALL_LANES, own >> bit & 1);
      before += __popc(votes & earlier_lanes) << bit, total += __popc(votes) << bit;
    }
    return before;
  };
  bool all_ties_win = tied <= ties_left, some_ties_win = !all_ties_win && ties_left;
  u32 least = cut.rank + !all_ties_win;
  for_each_quad(ranks, visible, [&](int entry, const u32 (&quad)[4]) {
    bool wins[4];
    int total;
#pragma unroll
    for (int j = 0; j < 4; j++) wins[j] = quad[j] >= least;
    if (some_ties_win) {
      int own = 0;
#pragma unroll
      for (u32 rank : quad) own += rank == cut.rank;
      int ahead = tally(own, total);
#pragma unroll
      for (int j = 0; j < 4; j++) wins[j] |= quad[j] == cut.rank && ahead++ < ties_left;
      ties_left -= total;
    }
    int place = written + tally(wins[0] + wins[1] + wins[2] + wins[3], total);
    written += total;
#pragma unroll
    for (int j = 0; j < 4; j++) {
      if (wins[j]) shared.winners[place++] = entry + j;
    }
  });
  __syncthreads();
}

// Leaves in `winners` the places of the best `keep` of these ranks.
DEVICE void select_best(const u32* ranks, int count, int keep, Shared& shared) {
  Cut cut = narrow<21, 10>(ranks, count, narrow<32, 21>(ranks, count, {0, keep}, shared), shared);
  list_winners(ranks, count, narrow<10, 0>(ranks, count, cut, shared), shared);
}

// A rank that at least `keep` entries very likely reach: the sample's share of them, with a margin of
// five standard deviations, since neighbours in it are not independent.
DEVICE u32 estimate_threshold(const u32* ranks, int visible, int keep, Shared& shared) {
  if (visible <= CANDIDATES) return 1;
  int quads = min(max(visible / 128, CANDIDATES / 12), CANDIDATES / 2), apart = visible / 4 / quads;
  for (int i = threadIdx.x; i < quads; i += THREADS) ((uint4*)shared.ranks)[i] = ((const uint4*)ranks)[i * apart];
  float share = 4.0f * quads * keep / visible;
  Cut cut = {0, min(int(share + 5 * sqrtf(share)) + 2, 4 * quads)};
  cut = narrow<32, 21>(shared.ranks, 4 * quads, cut, shared);
  return max(narrow<21, 10>(shared.ranks, 4 * quads, cut, shared).rank, 1u);
}

// Returns how many entries reach the threshold, which may be more than were copied.
DEVICE int copy_candidates(const u32* ranks, int visible, u32 threshold, Shared& shared) {
  constexpr int STRIDE = OWN * THREADS;
  auto read = [&](int first, uint4 (&quads)[OWN / 4]) {
#pragma unroll
    for (int i = 0; i < OWN / 4; i++) {
      if (first < visible) quads[i] = ((const uint4*)(ranks + first))[i];
    }
  };
  uint4 ahead[OWN / 4] = {};
  read(OWN * threadIdx.x, ahead);
  int total = 0, lane = threadIdx.x % 32;
  for (int base = 0, turn = 0; base < visible; base += STRIDE, turn ^= 1) {
    int first = base + OWN * threadIdx.x, count = 0;
    u32 own[OWN];
#pragma unroll
    for (int i = 0; i < OWN / 4; i++) unpack_words(own + 4 * i, ahead[i]);
    read(first + STRIDE, ahead);
    if (base + STRIDE > visible) {
#pragma unroll
      for (int i = 0; i < OWN; i++) own[i] = first + i < visible ? own[i] : 0;
    }
#pragma unroll
    for (u32 rank : own) count += rank >= threshold;
    int through = warp_prefix_sum(count);
    if (lane == 31) shared.totals[turn][threadIdx.x / 32] = through;
    __syncthreads();
    int place = total + before_warp(shared.totals[turn]) + through - count;
    total += warp_sum(lane < WARPS ? shared.totals[turn][lane] : 0);
    if (total > CANDIDATES) break;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (own[i] >= threshold) shared.ranks[place] = own[i], shared.entries()[place++] = first + i;
    }
  }
  __syncthreads();
  return total;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) select_rows(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  Shared& shared = *(Shared*)shared_memory();
  i64 token = a.first + blockIdx.x;
  int seen = a.positions[token] + 1, visible = seen >> a.pool_shift, pool = 1 << a.pool_shift;
  const int* table = a.table + a.owners[token] * a.table_stride;
  if (visible > a.keep) {
    const u32* ranks = a.ranks + blockIdx.x * a.ranks_stride;
    int found = copy_candidates(ranks, visible, estimate_threshold(ranks, visible, a.keep, shared), shared);
    if (a.keep <= found && found <= CANDIDATES) {
      select_best(shared.ranks, found, a.keep, shared);
      for (int i = threadIdx.x; i < a.keep; i += THREADS) shared.winners[i] = shared.entries()[shared.winners[i]];
      __syncthreads();
    } else {
      select_best(ranks, visible, a.keep, shared);
    }
  }
  int kept = min(visible, a.keep), count = kept * pool + seen % pool, width = (a.keep + 1) * pool - 1;
  int token_shift = a.page_shift + a.pool_shift;
  for (int place = threadIdx.x; place < width; place += THREADS) {
    int row = -1, number = place >> a.pool_shift;
    if (place < count) {
      int entry = number == kept ? visible : visible > a.keep ? shared.winners[number] : number;
      int position = entry * pool + (place & (pool - 1));
      row = (table[position >> token_shift] << token_shift) + (position & ((1 << token_shift) - 1));
    }
    a.rows[token * width + place] = row;
  }
  if (threadIdx.x == 0) a.counts[token] = count;
}
