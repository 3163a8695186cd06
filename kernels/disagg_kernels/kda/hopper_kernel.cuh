// KDA prefill in one kernel: a block takes one head of one group of a sequence's chunks. Two
// warpgroups prepare chunks while two run the recurrence, so no intermediate reaches memory.
// Groups and their maps are as in triton_scan.py, but the first group gives its outputs in the first pass.
//
// A block is bound by preparing. Where walks are too few to fill the GPU, a cluster of two shares one:
// each prepares alternate chunks for both, and holds half of the state's rows.

static_assert(sizeof(Shared) <= SHARED_BYTES);

// Blocks start in order, so with few sequences the longest goes first.
DEVICE int sequence_of_block(const int* starts) {
  int count = gridDim.z, lane = threadIdx.x % 32;
  if (count == 1 || count > 32) return blockIdx.z;
  int length = lane < count ? starts[lane + 1] - starts[lane] : 0, longer = 0;
  for (int other = 0; other < count; other++) {
    int its = __shfl_sync(ALL_LANES, length, other);
    longer += its > length || (its == length && other < lane);
  }
  return __ffs(__ballot_sync(ALL_LANES, longer == blockIdx.z)) - 1;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
kda_prefill(const __grid_constant__ Arguments a) {
  pdl_trigger(), pdl_wait();
  // A group that is summarised has two blocks for each head: one for B, and a second for M.
  int group = blockIdx.y + a.second_pass;
  bool summarising = group > 0 && !a.second_pass, second = blockIdx.x / CLUSTER >= a.heads;
  Run run;
  run.head = blockIdx.x / CLUSTER - second * a.heads;
  run.sequence = sequence_of_block(a.starts);
  run.start = a.starts[run.sequence];
  run.length = a.starts[run.sequence + 1] - run.start;
  run.offset = a.checkpoint_offsets ? a.checkpoint_offsets[run.sequence] : 0;
  run.first_chunk = group * a.group_chunks;
  int all_chunks = (run.offset + CHUNK - 1) / CHUNK + (run.length - run.offset + CHUNK - 1) / CHUNK;
  bool last = run.first_chunk + a.group_chunks >= all_chunks;
  if (run.first_chunk >= all_chunks || (summarising ? last : second)) return;
  run.chunks = min(a.group_chunks, all_chunks - run.first_chunk);

  Shared& shared = *(Shared*)shared_memory();
  if (threadIdx.x < STAGES) {
    barrier_init(&shared.filled[threadIdx.x], 128);
    barrier_init(&shared.emptied[threadIdx.x], CLUSTER > 1 ? 128 + 1 : 256);
  }
  if (CLUSTER > 1 && threadIdx.x == 0) {
    barrier_init(&shared.received, 1), barrier_init(&shared.may_send[0], 4), barrier_init(&shared.may_send[1], 4);
    publish_to_wgmma();
  }
  CLUSTER > 1 ? sync_cluster() : __syncthreads();

  int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (warpgroup >= 2) {
    if constexpr (CLUSTER == 1) shrink_registers<96>();
    prepare<BOUNDED_GATE != 0>(a, run.own(), shared, warpgroup - 2);
  } else if (CLUSTER > 1 && warpgroup == 1) {
    shrink_registers<40>();
    if (threadIdx.x == 128) send_chunks(run.own(), shared);
  } else {
    grow_registers<(CLUSTER > 1 ? 216 : 160)>();
    auto map = [&](int of_group, int part) {
      return a.maps + ((((i64)run.sequence * a.groups + of_group) * a.heads + run.head) * 2 + part) * DIM * DIM;
    };
    auto stored = [&] { return a.states + ((i64)a.slots[run.sequence] * a.heads + run.head) * DIM * DIM; };
    State state;
    load_state(state, a.second_pass ? map(group - 1, 0) : group == 0 && a.has_state[run.sequence] ? stored() : nullptr, second);
    walk(a, run, shared, state, !second, !summarising);
    if (last || !a.second_pass) store_state(state, last ? stored() : map(group, second));
  }
  if (CLUSTER > 1) __syncwarp(), sync_cluster();  // each may still read or signal the other
}
