// Small helpers on top of hopper.cuh, for every kernel.

constexpr u32 ALL_LANES = 0xffffffff;

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

DEVICE void unpack_words(u32* words, uint4 packed) {
  words[0] = packed.x, words[1] = packed.y, words[2] = packed.z, words[3] = packed.w;
}

// Bytes FIRST and FIRST + 1 as bf16. In its places their bits read 2^120 times too small.
template <int FIRST>
DEVICE u32 widened(u32 e4m3) { return mul_bf16(sign_extended<FIRST>(e4m3) << 4 & 0x87f087f0, 0x7b807b80); }

DEVICE int warp_sum(int x) { return __reduce_add_sync(ALL_LANES, x); }

DEVICE float largest_of_four_lanes(float x) {
  x = max_keeping_nan(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return max_keeping_nan(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// Of activations whose largest size is this, as in triton_rounding.py.
DEVICE float e4m3_scale(float largest) { return max_keeping_nan(largest * (1 / 448.0f), 0x1p-100f); }

// This lane's included.
DEVICE int warp_prefix_sum(int x) {
#pragma unroll
  for (int back = 1; back < 32; back *= 2) {
    int before = __shfl_up_sync(ALL_LANES, x, back);
    if (threadIdx.x % 32 >= back) x += before;
  }
  return x;
}

// Rows of 128 bytes as wgmma reads them, swizzled so that a column of units spans all banks.
// It must start on a multiple of 1,024 bytes.
template <int ROWS>
struct Panel {
  uint4 units[ROWS][8];

  DEVICE uint4& unit(u32 row, u32 column) { return units[row][column ^ row % 8]; }
};

// A place in a ring of pipeline stages.
template <int STAGES>
struct Ring {
  int stage = 0, lap = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, lap++;
  }
};
