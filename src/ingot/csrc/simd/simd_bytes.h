/* Whole vectors of bytes, which are four times as many as a vector has lanes. */
#pragma once

#include "simd_dot.h"

typedef uint8_t ig_bytes __attribute__((vector_size(IG_VECTOR_BYTES)));

/* x86 packs and unpacks within each 16 bytes. */
#define IG_BLOCKS (IG_X86_BYTES ? IG_VECTOR_BYTES / 16 : 1)

#if IG_X86_BYTES
#define IG_X86_BINARY(name, to, a, b) __asm__("v" name " %2, %1, %0" : "=v"(to) : "v"(a), "v"(b))
#elif defined(IG_SSE2)
#define IG_X86_BINARY(name, to, a, b) \
  __asm__(name " %2, %0" : "=x"(to) : "0"((__typeof__(to))a), "x"(b))
#endif

/* Rounds to the nearest integer, ties to even. No lane may be NaN, or above 2^22. One below -1
   gives some negative number. */
IG_INLINE ig_mask ig_nearest(ig_vec x) {
  ig_mask nearest;
#if IG_X86_BYTES
  __asm__("vcvtps2dq %1, %0" : "=v"(nearest) : "v"(x));
#elif defined(IG_NEON)
  __asm__("fcvtns %0.4s, %1.4s" : "=w"(nearest) : "w"(x));
#else
  nearest = (ig_mask)(ig_max_raw(x, ig_splat(-1)) + 0x1.8p23f) - (ig_mask)ig_splat(0x1.8p23f);
#endif
  return nearest;
}

/* The lanes of four vectors in a row, as bytes. None may exceed 255; a negative one gives 0. */
IG_INLINE ig_bytes ig_pack_bytes(const ig_mask x[4]) {
  ig_bytes packed;
#if defined(IG_X86_BINARY)
  ig_mask low, high, lane = ig_lane_numbers();
  IG_X86_BINARY("packssdw", low, x[0], x[1]);
  IG_X86_BINARY("packssdw", high, x[2], x[3]);
  IG_X86_BINARY("packuswb", packed, low, high);
  packed = (ig_bytes)ig_permute((ig_vec)packed, lane % IG_BLOCKS * 4 + lane / IG_BLOCKS);
#elif defined(IG_NEON)
  ig_mask low, high;
  __asm__("sqxtn %0.4h, %1.4s\n\tsqxtn2 %0.8h, %2.4s" : "=&w"(low) : "w"(x[0]), "w"(x[1]));
  __asm__("sqxtn %0.4h, %1.4s\n\tsqxtn2 %0.8h, %2.4s" : "=&w"(high) : "w"(x[2]), "w"(x[3]));
  __asm__("sqxtun %0.8b, %1.8h\n\tsqxtun2 %0.16b, %2.8h" : "=&w"(packed) : "w"(low), "w"(high));
#elif defined(__wasm_simd128__)
  packed = (ig_bytes)__builtin_wasm_narrow_u_i8x16_i16x8(
      __builtin_wasm_narrow_s_i16x8_i32x4(x[0], x[1]),
      __builtin_wasm_narrow_s_i16x8_i32x4(x[2], x[3]));
#else
  for (int at = 0; at < IG_VECTOR_BYTES; at++) {
    int32_t element = x[at / IG_LANES][at % IG_LANES];
    packed[at] = element < 0 ? 0 : element;
  }
#endif
  return packed;
}

/* `count` is from 1 to the whole vector. The other bytes are zero. */
IG_INLINE ig_bytes ig_load_first_bytes(const uint8_t *from, int count) {
  ig_bytes x = {0};
#if defined(IG_MASKS_NARROW)
  typedef char chars __attribute__((vector_size(IG_VECTOR_BYTES)));
  if (!IG_KNOWN(count == IG_VECTOR_BYTES))
    return (ig_bytes)__builtin_ia32_loaddquqi512_mask((const void *)from, (chars)x,
                                                      UINT64_MAX >> (64 - count));
#endif
  __builtin_memcpy(&x, from, count);
  return x;
}

/* `count` is a constant. */
IG_INLINE void ig_store_first_bytes(uint8_t *to, ig_bytes x, int count) {
#if defined(IG_MASKS_NARROW)
  typedef char chars __attribute__((vector_size(IG_VECTOR_BYTES)));
  if (count & (count - 1)) {
    __builtin_ia32_storedquqi512_mask((void *)to, (chars)x, UINT64_MAX >> (64 - count));
    return;
  }
#endif
  __builtin_memcpy(to, &x, count);
}

/* Interleaves four vectors, such that word i of the result has byte i of each. */
IG_INLINE void ig_interleave_bytes(ig_bytes x[4]) {
  ig_bytes low[2], high[2];
#if defined(IG_X86_BINARY)
  ig_mask lane = ig_lane_numbers();
  IG_UNROLL_FULLY for (int i = 0; i < 4; i++)
    x[i] = (ig_bytes)ig_permute((ig_vec)x[i], lane % 4 * IG_BLOCKS + lane / 4);
  IG_UNROLL_FULLY for (int i = 0; i < 2; i++) {
    IG_X86_BINARY("punpcklbw", low[i], x[2 * i], x[2 * i + 1]);
    IG_X86_BINARY("punpckhbw", high[i], x[2 * i], x[2 * i + 1]);
  }
  IG_X86_BINARY("punpcklwd", x[0], low[0], low[1]);
  IG_X86_BINARY("punpckhwd", x[1], low[0], low[1]);
  IG_X86_BINARY("punpcklwd", x[2], high[0], high[1]);
  IG_X86_BINARY("punpckhwd", x[3], high[0], high[1]);
#elif IG_VECTOR_BYTES == 16 && __has_builtin(__builtin_shufflevector)
#define IG_ZIP_4(at) at, at + 16, at + 1, at + 17, at + 2, at + 18, at + 3, at + 19
#define IG_ZIP(a, b, at) __builtin_shufflevector(a, b, IG_ZIP_4(at), IG_ZIP_4(at + 4))
  IG_UNROLL_FULLY for (int i = 0; i < 2; i++)
    low[i] = IG_ZIP(x[i], x[i + 2], 0), high[i] = IG_ZIP(x[i], x[i + 2], 8);
  x[0] = IG_ZIP(low[0], low[1], 0), x[1] = IG_ZIP(low[0], low[1], 8);
  x[2] = IG_ZIP(high[0], high[1], 0), x[3] = IG_ZIP(high[0], high[1], 8);
#undef IG_ZIP
#undef IG_ZIP_4
#else
  ig_bytes given[4] = {x[0], x[1], x[2], x[3]};
  (void)low, (void)high;
  for (int at = 0; at < 4 * IG_VECTOR_BYTES; at++)
    x[at / IG_VECTOR_BYTES][at % IG_VECTOR_BYTES] = given[at % 4][at / 4];
#endif
}
