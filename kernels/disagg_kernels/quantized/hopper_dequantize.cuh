// Dequantizes 4-bit weights, as hopper_four_bit.arrange lays them out. The host defines FORMAT, an Encoding.

enum Encoding { MXFP4, NVFP4, INT4 };
constexpr int SCALE_WORDS = FORMAT == MXFP4 ? 1 : 2;  // of two rows, in a chunk
// A code's bits in a bf16's places read 2^126 or more too small. The sums make up 2^64 of that, and the scales the rest.
constexpr float SUM_FACTOR = 0x1p64f;

// The scales of a thread's two rows in columns [16 part, 16 part + 16) of a chunk, as a pair of bf16.
DEVICE u32 scale_pair(const u32 (&scales)[SCALE_WORDS], int part) {
  if (FORMAT == INT4) return mul_bf16(scales[part / 2 % SCALE_WORDS], (127 + 69 << 7) | (127 + 65 << 23));  // the second row's bits lie higher
  if (FORMAT == MXFP4) return __byte_perm(scales[0], 0, part / 2 ? 0x4342 : 0x4140) * 128 + (62 << 7) * 0x10001;
  u32 word = scales[part / 2 % SCALE_WORDS], bytes = part % 2 ? sign_extended<2>(word) : sign_extended<0>(word);
  constexpr u32 ROOT = (127 + 91 << 7) * 0x10001;  // e4m3 bits read 2^120 too small, and 2^182 is no bf16
  return mul_bf16(mul_bf16(bytes << 4 & 0x87f087f0, ROOT), ROOT);
}

// Pair i of a word of codes, as bf16. The places of the bits are those of hopper_four_bit.py.
DEVICE u32 code_pair(u32 word, int i) {
  if (FORMAT == INT4) return word >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
  u32 signs = word << (i == 0 ? 0 : i == 1 ? 2 : i == 2 ? 6 : 1), sizes = i == 3 ? word >> 4 : word << 3 * i;
  return (signs & 0x80008000) | (sizes & 0x01c001c0);
}

// A thread's share of 16 rows and a chunk of 64 columns: the left operands of four products.
DEVICE void dequantize(uint4 packed, const u32 (&stored_scales)[SCALE_WORDS], u32 (&weights)[16]) {
  u32 words[4], scales[SCALE_WORDS];
  unpack_words(words, packed);
#pragma unroll
  for (int i = 0; i < SCALE_WORDS; i++) scales[i] = stored_scales[i];
#pragma unroll
  for (int i = 0; i < 16; i++) {
    auto own_row = [i](u32 pair) { return __byte_perm(pair, 0, i % 2 ? 0x3232 : 0x1010); };
    u32 codes = code_pair(words[i / 4], i % 4), scale = own_row(scale_pair(scales, i / 4));
    constexpr u32 OFFSET = (0x8000 | 127 - 61 << 7) * 0x10001u;  // -8 / SUM_FACTOR, since an int4 code is its value + 8
    weights[i] = FORMAT == INT4 ? fma_bf16(codes, scale, own_row(mul_bf16(scales[i / 8 % SCALE_WORDS], OFFSET))) : mul_bf16(codes, scale);
  }
}
