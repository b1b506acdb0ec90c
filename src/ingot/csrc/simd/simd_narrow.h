/* Elements narrower than a lane: bool, small integers, float16 and bfloat16.
   `count` is as in simd_memory.h. */
#pragma once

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

IG_INLINE ig_mask ig_widen_bytes(ig_lane_bytes x) {
#if defined(IG_AVX512) && !defined(__clang__)
  return __builtin_ia32_pmovzxbd512_mask(x, (ig_mask){0}, IG_UNMASKED);
#elif defined(IG_AVX2) && !defined(__clang__)
  typedef uint64_t words __attribute__((vector_size(16)));
  typedef char bytes __attribute__((vector_size(16)));
  return __builtin_ia32_pmovzxbd256((bytes)(words){(uint64_t)x, 0});
#else
  typedef uint8_t unsigned_bytes __attribute__((vector_size(IG_LANES)));
  return __builtin_convertvector((unsigned_bytes)x, ig_mask);
#endif
}

/* Lane i is the unsigned integer of `width` bytes, 1 or 2, at `from + i * stride * width`. The
   elements between those may be read too, and so many `before` the first and `after` the last. So
   the members of an interleaved group make the same loads, and the compiler merges those. */
IG_INLINE ig_mask ig_load_member(const void *from, int width, int64_t stride, int count, int before,
                                 int after) {
  (void)before, (void)after;
  if (IG_KNOWN(stride == 1))
    return width == 1 ? ig_widen_bytes(ig_load_bytes(from, count))
                      : (ig_mask)ig_widen_shorts(ig_load_shorts(from, count));
#if defined(IG_MASKS_NARROW) || defined(IG_AVX2)
  typedef char bytes __attribute__((vector_size(IG_VECTOR_BYTES)));
  int step = stride * width, span = (count - 1) * step + (before + 1 + after) * width;
  const char *start = (const char *)from - before * width;
  int is_close = IG_KNOWN(stride > 0 && stride * width <= 4) && __builtin_constant_p(stride);
  ig_mask starts = ig_lane_numbers() * step + before * width;
  ig_mask kept = (ig_mask){0} + ((1 << 8 * width) - 1);
#endif
#if defined(IG_MASKS_NARROW)
  if (is_close) {
    uint64_t within = UINT64_MAX >> (64 - span);
    bytes all = __builtin_ia32_loaddquqi512_mask((const void *)start, (bytes){0}, within);
#if defined(__AVX512VBMI__)
    uint64_t own = width == 1 ? 0x1111111111111111 : 0x3333333333333333;
    __asm__("vpermb %1, %2, %0%{%3%}%{z%}"
            : "=v"(kept)
            : "v"(all), "v"(starts * 0x101 + 0x100), "Yk"(own));
    return kept;
#else
    return (ig_mask)ig_permute((ig_vec)all, starts >> 2) >> (starts & 3) * 8 & kept;
#endif
  }
#elif defined(IG_AVX2)
  if (is_close && count == IG_LANES) {
    /* A shuffle stays within its half, so one half gets the span's start and the other its end. */
    typedef uint64_t words __attribute__((vector_size(32)));
    uint64_t first[2] = {0}, last[2] = {0};
    int length = span < 16 ? 8 : 16;
    __builtin_memcpy(first, start, length);
    __builtin_memcpy(last, start + span - length, length);
    starts -= ~ig_first_lanes(4) & (span - length);
    bytes both = (bytes)(words){first[0], first[1], last[0], last[1]};
    return (ig_mask)__builtin_ia32_pshufb256(both, (bytes)((starts * 0x101 + 0x100) | ~kept));
  }
#endif
  ig_mask v = {0};
  for (int lane = 0; lane < count; lane++)
    v[lane] = width == 1 ? ((const uint8_t *)from)[lane * stride]
                         : ((const uint16_t *)from)[lane * stride];
  return v;
}

IG_INLINE ig_mask ig_load_small(const void *from, int width, int64_t stride, int count) {
  return ig_load_member(from, width, stride, count, 0, 0);
}

/* Sets `a` to x86's instruction `name` of `a` and `b`, or without AVX to `otherwise`. */
#if defined(IG_MASKS_NARROW) || defined(IG_AVX2)
#define IG_ON_INTEGERS(name, otherwise) __asm__(name " %2, %1, %0" : "=v"(a) : "v"(a), "v"(b))
#else
#define IG_ON_INTEGERS(name, otherwise) a = otherwise
#endif

/* Both factors fit an int16, and one is not negative. */
IG_INLINE ig_mask ig_multiply_shorts(ig_mask a, ig_mask b) {
  IG_ON_INTEGERS("vpmaddwd", a * b);
  return a;
}

IG_INLINE ig_mask ig_max_integers(ig_mask a, ig_mask b) {
  IG_ON_INTEGERS("vpmaxsd", ig_select_integers(a > b, a, b));
  return a;
}

IG_INLINE ig_mask ig_min_integers(ig_mask a, ig_mask b) {
  IG_ON_INTEGERS("vpminsd", ig_select_integers(a < b, a, b));
  return a;
}
#undef IG_ON_INTEGERS

IG_INLINE ig_mask ig_abs_integers(ig_mask x) {
#if defined(IG_MASKS_NARROW) || defined(IG_AVX2)
  __asm__("vpabsd %1, %0" : "=v"(x) : "v"(x));
  return x;
#else
  return (x ^ (x < 0)) - (x < 0);
#endif
}

/* Writes the low bytes of each lane, and never the elements between. */
IG_INLINE void ig_store_small(void *to, int width, int64_t stride, ig_mask v, int count) {
#if defined(IG_MASKS_NARROW)
  if (IG_KNOWN(stride * width == 4)) {
    typedef char bytes __attribute__((vector_size(IG_VECTOR_BYTES)));
    uint64_t own = width == 1 ? 0x1111111111111111 : 0x3333333333333333;
    __builtin_ia32_storedquqi512_mask(to, (bytes)v, own >> 4 * (IG_LANES - count));
    return;
  }
#endif
  if (!IG_KNOWN(stride == 1)) {
    for (int lane = 0; lane < count; lane++)
      if (width == 1) ((uint8_t *)to)[lane * stride] = v[lane];
      else ((uint16_t *)to)[lane * stride] = v[lane];
  } else if (width == 2) {
    ig_store_shorts(to, ig_narrow_to_shorts((ig_bits)v), count);
  } else {
#if defined(IG_AVX512)
    __builtin_ia32_pmovdb512mem_mask(to, v, ig_first_bits(count));
#else
    ig_lane_bytes x = __builtin_convertvector(ig_narrow_to_shorts((ig_bits)v), ig_lane_bytes);
    if (count == IG_LANES) __builtin_memcpy(to, &x, sizeof x);
    else for (int lane = 0; lane < count; lane++) ((uint8_t *)to)[lane] = x[lane];
#endif
  }
}

/* Any byte but zero is true. */
IG_INLINE ig_mask ig_load_bools(const uint8_t *from, int count) {
#if IG_LANES == 4 && !defined(__clang__)
  ig_bits own_byte = {0xff, 0xff00, 0xff0000, 0xff000000};
  return ((uint32_t)ig_load_bytes(from, count) & own_byte) != 0;
#else
  return ig_load_small(from, 1, 1, count) != 0;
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

IG_INLINE ig_vec ig_float16_from_codes(ig_mask codes) {
  return ig_decode_float16(ig_narrow_to_shorts((ig_bits)codes));
}

IG_INLINE void ig_store_float16(uint16_t *to, int64_t stride, ig_vec v, int count) {
  if (IG_KNOWN(stride == 1)) ig_store_shorts(to, ig_encode_float16(v), count);
  else ig_store_small(to, 2, stride, (ig_mask)ig_widen_shorts(ig_encode_float16(v)), count);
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

IG_INLINE ig_vec ig_bfloat16_from_codes(ig_mask codes) { return (ig_vec)((ig_bits)codes << 16); }

IG_INLINE void ig_store_bfloat16(uint16_t *to, int64_t stride, ig_vec v, int count) {
  ig_store_small(to, 2, stride, (ig_mask)((ig_bits)ig_round_bfloat16(v) >> 16), count);
}
