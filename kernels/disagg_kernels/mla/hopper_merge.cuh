// The merge step of attention/triton_split.py, for latents. It is bound by latency, so a warp takes so few
// channels of a head that it has all of their pieces on the way at once: `abreast` lanes take different pieces.

constexpr int RANK = 512, LOADS = 8;

// Mirrors hopper.MergeArguments.
struct Arguments {
  const u16* parts;
  const float* lse;
  const int* pieces;
  u16* out;
  int heads, abreast;
};

extern "C" __global__ void __launch_bounds__(THREADS) merge_latents(const __grid_constant__ Arguments a) {
  int token = blockIdx.y, thread = blockIdx.x * THREADS + threadIdx.x, shift = __ffs(a.abreast) - 1;
  int wide = 32 >> shift, own = thread % 32 >> (5 - shift), unit = thread / 32 * wide + (thread & (wide - 1));
  int head = unit / (RANK / 8);
  pdl_trigger(), pdl_wait();
  int first = a.pieces[2 * token], count = a.pieces[2 * token + 1];
  if (count == 1 || head >= a.heads) return;
  float peak = -1e30f, sums[9] = {};  // the last is the weights' own
  auto raise_peak = [&](float to) {
    float shrink = exp2_fast(peak - to);
#pragma unroll
    for (float& sum : sums) sum *= shrink;
    peak = to;
  };
#pragma unroll 1
  for (int base = own; base < count; base += LOADS * a.abreast) {
    float lse[LOADS], best = peak;
    uint4 parts[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      int piece = base + i * a.abreast, row = (first + piece) * a.heads;
      lse[i] = piece < count ? a.lse[row + head] : MINUS_INFINITY;
      parts[i] = piece < count ? ((const uint4*)a.parts)[row * (RANK / 8) + unit] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < LOADS; i++) best = fmaxf(best, lse[i]);
    raise_peak(best);
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      u32 words[4];
      unpack_words(words, parts[i]);
      float weight = exp2_fast(lse[i] - peak);
#pragma unroll
      for (int n = 0; n < 4; n++) sums[2 * n] += weight * low_bf16(words[n]), sums[2 * n + 1] += weight * high_bf16(words[n]);
      sums[8] += weight;
    }
  }
#pragma unroll 1
  for (int other = wide; other < 32; other *= 2) {
    raise_peak(fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, other)));
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, other);
  }
  auto pair = [&](int n) { return pack_bf16(sums[n] * reciprocal(sums[8]), sums[n + 1] * reciprocal(sums[8])); };
  if (own == 0) ((uint4*)a.out)[token * a.heads * (RANK / 8) + unit] = {pair(0), pair(2), pair(4), pair(6)};
}
