/* Elements narrower than a lane: bool, float16 and bfloat16. `count` is as in simd_memory.h. */
#pragma once

#include "simd_memory.h"

/* One element a lane. The element types are those that the x86 builtins expect. */
typedef char ig_lane_bytes __attribute__((vector_size(IG_LANES)));
typedef short ig_lane_shorts __attribute__((vector_size(2 * IG_LANES)));

#if defined(IG_AVX512) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define IG_MASKS_NARROW 1
#endif

/* gcc widens and narrows vectors piecewise, so these name the instruction where there is one. */

IG_INLINE ig_bits ig_widen_shorts(ig_lane_shorts x) {
#if defined(IG_AVX512) && !defined(__clang__)
  return (ig_bits)__builtin_ia32_pmovzxwd512_mask(x, (ig_mask){0}, IG_UNMASKED);
#elif defined(IG_AVX2) && !defined(__clang__)
  return (ig_bits)__builtin_ia32_pmovzxwd256(x);
#elif defined(IG_NEON)
  ig_bits wide;
  __asm__("uxtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
  return wide;
#else
  typedef uint16_t unsigned_shorts __attribute__((vector_size(2 * IG_LANES)));
  return __builtin_convertvector((unsigned_shorts)x, ig_bits);
#endif
}

IG_INLINE ig_lane_shorts ig_narrow_to_shorts(ig_bits x) {
#if defined(IG_AVX512) && !defined(__clang__)
  return __builtin_ia32_pmovdw512_mask((ig_mask)x, (ig_lane_shorts){0}, IG_UNMASKED);
#else
  return __builtin_convertvector(x, ig_lane_shorts);
#endif
}

IG_INLINE ig_lane_shorts ig_load_shorts(const uint16_t *from, int count) {
  ig_lane_shorts x = {0};
#if defined(IG_MASKS_NARROW)
  if (!IG_KNOWN(count == IG_LANES))
    return __builtin_ia32_loaddquhi256_mask((const void *)from, x, ig_first_bits(count));
#endif
  if (count == IG_LANES) __builtin_memcpy(&x, from, sizeof x);
  else for (int lane = 0; lane < count; lane++) x[lane] = (short)from[lane];
  return x;
}

IG_INLINE void ig_store_shorts(uint16_t *to, ig_lane_shorts x, int count) {
#if defined(IG_MASKS_NARROW)
  if (IG_KNOWN(count == IG_LANES)) __builtin_memcpy(to, &x, sizeof x);
  else __builtin_ia32_storedquhi256_mask((void *)to, x, ig_first_bits(count));
#else
  if (count == IG_LANES) __builtin_memcpy(to, &x, sizeof x);
  else for (int lane = 0; lane < count; lane++) to[lane] = (uint16_t)x[lane];
#endif
}

IG_INLINE ig_lane_bytes ig_load_bytes(const uint8_t *from, int count) {
  ig_lane_bytes x = {0};
#if defined(IG_MASKS_NARROW)
  if (!IG_KNOWN(count == IG_LANES))
    return __builtin_ia32_loaddquqi128_mask((const void *)from, x, ig_first_bits(count));
#endif
  if (count == IG_LANES) __builtin_memcpy(&x, from, sizeof x);
  else for (int lane = 0; lane < count; lane++) x[lane] = (char)from[lane];
  return x;
}

/* Any byte but zero is true. */
IG_INLINE ig_mask ig_load_bools(const uint8_t *from, int count) {
  ig_lane_bytes x = ig_load_bytes(from, count);
#if defined(__clang__)
  return __builtin_convertvector(x, ig_mask) != 0;
#elif defined(IG_AVX512)
  return __builtin_ia32_pmovzxbd512_mask(x, (ig_mask){0}, IG_UNMASKED) != 0;
#elif defined(IG_AVX2)
  typedef uint64_t words __attribute__((vector_size(16)));
  typedef char bytes __attribute__((vector_size(16)));
  return __builtin_ia32_pmovzxbd256((bytes)(words){(uint64_t)x, 0}) != 0;
#else
  ig_bits own_byte = {0xff, 0xff00, 0xff0000, 0xff000000};
  return ((uint32_t)x & own_byte) != 0;
#endif
}

/* Writes 0 or 1. */
IG_INLINE void ig_store_bools(uint8_t *to, ig_mask mask, int count) {
#if defined(IG_AVX512)
  __builtin_ia32_pmovdb512mem_mask((void *)to, mask & 1, ig_first_bits(count));
#else
  ig_lane_bytes x = __builtin_convertvector(ig_narrow_to_shorts((ig_bits)mask & 1), ig_lane_bytes);
  if (count == IG_LANES) __builtin_memcpy(to, &x, sizeof x);
  else for (int lane = 0; lane < count; lane++) to[lane] = (uint8_t)x[lane];
#endif
}

IG_INLINE ig_vec ig_decode_float16(ig_lane_shorts x) {
#if defined(IG_AVX512)
  return __builtin_ia32_vcvtph2ps512_mask(x, (ig_vec){0}, IG_UNMASKED, IG_CURRENT_ROUNDING);
#elif defined(IG_AVX2) && defined(__F16C__)
  ig_vec wide;
  __asm__("vcvtph2ps %1, %0" : "=x"(wide) : "x"(x));
  return wide;
#elif defined(IG_NEON)
  ig_vec wide;
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
  return wide;
#else
  /* The steps are those of `ig_from_float16` in scalar.h. */
  ig_bits bits = ig_widen_shorts(x);
  ig_mask size = (ig_mask)(bits & 0x7fff);
  ig_mask normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
  ig_vec subnormal = __builtin_convertvector(size, ig_vec) * 0x1p-24f;
  return ig_copysign(ig_select(size < 0x400, subnormal, (ig_vec)normal), (ig_vec)(bits << 16));
#endif
}

IG_INLINE ig_lane_shorts ig_encode_float16(ig_vec x) {
#if defined(IG_AVX512)
  return __builtin_ia32_vcvtps2ph512_mask(x, 0, (ig_lane_shorts){0}, IG_UNMASKED);
#elif defined(IG_AVX2) && defined(__F16C__)
  return __builtin_ia32_vcvtps2ph256(x, 0);
#elif defined(IG_NEON)
  ig_lane_shorts narrow;
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
  return narrow;
#else
  /* The steps are those of `ig_to_float16` in scalar.h. */
  ig_vec size = ig_min_raw(ig_abs(x), ig_splat(0x1p16f));
  ig_mask bits = (ig_mask)size;
  ig_mask normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  ig_mask subnormal = (ig_mask)(size + 0.5f) - (ig_mask)ig_splat(0.5f);
  ig_mask code = ig_select_integers(size < 0x1p-14f, subnormal, normal) | ((x != x) & 0x7e00);
  return ig_narrow_to_shorts((ig_bits)code | ((ig_bits)x >> 16 & 0x8000));
#endif
}

/* The nearest float16, ties to even, as a float32. */
IG_INLINE ig_vec ig_round_float16(ig_vec x) { return ig_decode_float16(ig_encode_float16(x)); }

IG_INLINE ig_vec ig_load_float16(const uint16_t *from, int count) {
  return ig_decode_float16(ig_load_shorts(from, count));
}

IG_INLINE void ig_store_float16(uint16_t *to, ig_vec v, int count) {
  ig_store_shorts(to, ig_encode_float16(v), count);
}

/* The conversion in AVX512-BF16 is of no use here: it flushes subnormals to zero. */
IG_INLINE ig_vec ig_round_bfloat16(ig_vec x) {
  ig_bits bits = (ig_bits)x;
  ig_bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return ig_select(x == x, (ig_vec)rounded, ig_splat(__builtin_nanf("")));
}

IG_INLINE ig_vec ig_load_bfloat16(const uint16_t *from, int count) {
  return (ig_vec)(ig_widen_shorts(ig_load_shorts(from, count)) << 16);
}

IG_INLINE void ig_store_bfloat16(uint16_t *to, ig_vec v, int count) {
  ig_store_shorts(to, ig_narrow_to_shorts((ig_bits)ig_round_bfloat16(v) >> 16), count);
}
