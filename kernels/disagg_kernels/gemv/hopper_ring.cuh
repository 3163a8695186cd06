// A GEMV's main loop. One warp streams pieces first, first + STRIDE, ... through its own ring in shared memory,
// and calls its kernel's multiply on each. The weights of the first STAGES are on their way already.
// Each fetch takes a stage of the ring and a piece's number.

template <int STRIDE, class Stage, class Weights, class Inputs, class Sums>
DEVICE void multiply_ring(Stage* ring, int first, int end, Weights& fetch_weights, Inputs& fetch_inputs, Sums& sums) {
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) {
    if (first + stage * STRIDE < end) fetch_inputs(ring[stage], first + stage * STRIDE);
    commit_copies();
  }
  Ring<STAGES> at;
#pragma unroll 1
  for (int number = first; number < end; number += STRIDE, at.advance()) {
    Stage& stage = ring[at.stage];
    wait_for_commits<STAGES - 1>();
    __syncwarp();
    multiply(stage, sums);
    __syncwarp();
    if (int next = number + STAGES * STRIDE; next < end) fetch_weights(stage, next), fetch_inputs(stage, next);
    commit_copies();
  }
}
