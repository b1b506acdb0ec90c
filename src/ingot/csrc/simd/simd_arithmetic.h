/* The vector types, and the lane-wise operations. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The kernels round by adding and subtracting, and find NaN by comparing a number with itself. */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "Fast-math flags, such as -Ofast, would make the model's answers wrong; add -fno-fast-math"
#endif

#if defined(__AVX512F__)
#define IG_AVX512 1
#define IG_LANES 16
#define IG_REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__)
#define IG_AVX2 1
#define IG_LANES 8
#define IG_REGISTERS 16
#elif defined(__aarch64__)
#define IG_NEON 1
#define IG_LANES 4
#define IG_REGISTERS 32
#else
#if defined(__SSE2__)
#define IG_SSE2 1
#endif
#define IG_LANES 4
#define IG_REGISTERS 16
#endif

/* Whether `ig_fma` rounds once. */
#if defined(IG_AVX512) || defined(IG_AVX2) || defined(IG_NEON)
#define IG_FUSED 1
#else
#define IG_FUSED 0
#endif

/* The trailing arguments of many AVX-512 builtins: no write mask, and the current rounding mode. */
#define IG_UNMASKED ((uint16_t)0xffff)
#define IG_CURRENT_ROUNDING 4

#define IG_INLINE static inline __attribute__((always_inline, unused))

/* For a short loop whose length is a constant once it is inlined. Given a count, clang would unroll
   by that much before inlining, and leave a loop for the remainder. */
#if defined(__clang__)
#define IG_UNROLL_FULLY _Pragma("clang loop unroll(full)")
#else
#define IG_UNROLL_FULLY _Pragma("GCC unroll 16")
#endif

typedef float ig_vec __attribute__((vector_size(4 * IG_LANES)));
/* What comparing two vectors gives: each lane is 0 or -1. Also holds other small integers. */
typedef int32_t ig_mask __attribute__((vector_size(4 * IG_LANES)));
/* The bit patterns of a vector, for arithmetic that may wrap. */
typedef uint32_t ig_bits __attribute__((vector_size(4 * IG_LANES)));

IG_INLINE ig_vec ig_splat(float x) { return x - (ig_vec){0}; }

IG_INLINE ig_mask ig_splat_mask(int truth) { return (ig_mask){0} - (truth != 0); }

IG_INLINE ig_mask ig_select_integers(ig_mask mask, ig_mask yes, ig_mask no) {
#if defined(IG_AVX512) && !defined(__clang__)
  /* gcc 12 makes one blend of a sum, and two masked operations of the usual form. */
  return (mask & yes) + (~mask & no);
#else
  return (mask & yes) | (~mask & no);
#endif
}

IG_INLINE ig_vec ig_select(ig_mask mask, ig_vec yes, ig_vec no) {
  return (ig_vec)ig_select_integers(mask, (ig_mask)yes, (ig_mask)no);
}

/* a * b + c, rounded once where the CPU can. Builds turn the compiler's own contraction off. */
IG_INLINE ig_vec ig_fma(ig_vec a, ig_vec b, ig_vec c) {
#if !IG_FUSED
  return a * b + c;
#elif __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif defined(IG_AVX512)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, IG_UNMASKED, IG_CURRENT_ROUNDING);
#elif defined(IG_AVX2)
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif __has_builtin(__builtin_aarch64_fmav4sf)
  return __builtin_aarch64_fmav4sf(a, b, c);
#elif __has_builtin(__builtin_neon_vfmaq_v)
  typedef int8_t untyped __attribute__((vector_size(16)));
  enum { FOUR_FLOATS = 41 };
  return (ig_vec)__builtin_neon_vfmaq_v((untyped)c, (untyped)a, (untyped)b, FOUR_FLOATS);
#else
  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#endif
}

IG_INLINE ig_vec ig_abs(ig_vec x) { return (ig_vec)((ig_mask)x & INT32_MAX); }

IG_INLINE ig_vec ig_copysign(ig_vec magnitude, ig_vec sign) {
  return (ig_vec)(((ig_mask)magnitude & INT32_MAX) | ((ig_mask)sign & INT32_MIN));
}

/* Sets `a` to the max or the min (`op`) of `a` and `b`. `order` is the matching comparison. */
#if defined(IG_AVX512) && defined(__clang__)
#define IG_EXTREME(op, order) a = __builtin_ia32_##op##ps512(a, b, IG_CURRENT_ROUNDING)
#elif defined(IG_AVX512)
#define IG_EXTREME(op, order) \
  a = __builtin_ia32_##op##ps512_mask(a, b, a, IG_UNMASKED, IG_CURRENT_ROUNDING)
#elif defined(IG_AVX2)
#define IG_EXTREME(op, order) a = __builtin_ia32_##op##ps256(a, b)
#elif defined(IG_SSE2)
#define IG_EXTREME(op, order) a = __builtin_ia32_##op##ps(a, b)
#elif defined(IG_NEON)
#define IG_EXTREME(op, order) __asm__("f" #op " %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b))
#else
#define IG_EXTREME(op, order) a = ig_select(a order b, a, b)
#endif

/* One instruction. If either operand is NaN, the result is NaN or `b`, depending on the CPU. */
IG_INLINE ig_vec ig_max_raw(ig_vec a, ig_vec b) { IG_EXTREME(max, >); return a; }
IG_INLINE ig_vec ig_min_raw(ig_vec a, ig_vec b) { IG_EXTREME(min, <); return a; }
#undef IG_EXTREME

/* Makes a raw maximum or minimum NaN where its first operand is. Folds away for a constant. */
IG_INLINE ig_vec ig_keep_nan(ig_vec first, ig_vec raw) {
#if defined(IG_NEON)
  (void)first;
  return raw;
#elif defined(IG_AVX512)
  return ig_select(first == first, raw, first);
#else
  return (ig_vec)((ig_mask)raw | (first != first));
#endif
}

/* NaN in either operand gives NaN. Pass a constant as `b`: then this is one instruction. */
IG_INLINE ig_vec ig_max(ig_vec a, ig_vec b) { return ig_keep_nan(b, ig_max_raw(b, a)); }

IG_INLINE ig_vec ig_min(ig_vec a, ig_vec b) { return ig_keep_nan(b, ig_min_raw(b, a)); }

IG_INLINE ig_vec ig_sqrt(ig_vec x) {
#if __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#elif defined(IG_AVX512) && defined(__clang__)
  return __builtin_ia32_sqrtps512(x, IG_CURRENT_ROUNDING);
#elif defined(IG_AVX512)
  return __builtin_ia32_sqrtps512_mask(x, x, IG_UNMASKED, IG_CURRENT_ROUNDING);
#elif defined(IG_AVX2)
  return __builtin_ia32_sqrtps256(x);
#elif defined(IG_SSE2)
  return __builtin_ia32_sqrtps(x);
#elif defined(IG_NEON)
  __asm__("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
  return x;
#else
  for (int lane = 0; lane < IG_LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

/* Rounds `x` in place. `mode` is x86's immediate for the direction, and `letter` Arm's suffix. */
#if defined(IG_AVX512)
#define IG_ROUND(x, mode, letter) \
  x = __builtin_ia32_rndscaleps_mask(x, mode, x, IG_UNMASKED, IG_CURRENT_ROUNDING)
#elif defined(IG_AVX2)
#define IG_ROUND(x, mode, letter) x = __builtin_ia32_roundps256(x, mode)
#elif defined(IG_SSE2) && defined(__SSE4_1__)
#define IG_ROUND(x, mode, letter) x = __builtin_ia32_roundps(x, mode)
#elif defined(IG_NEON)
#define IG_ROUND(x, mode, letter) __asm__("frint" letter " %0.4s, %1.4s" : "=w"(x) : "w"(x))
#endif

/* `ig_round` rounds ties to even. All four keep the sign of a zero result. */
#ifdef IG_ROUND
IG_INLINE ig_vec ig_round(ig_vec x) { IG_ROUND(x, 8, "n"); return x; }
IG_INLINE ig_vec ig_floor(ig_vec x) { IG_ROUND(x, 9, "m"); return x; }
IG_INLINE ig_vec ig_ceil(ig_vec x) { IG_ROUND(x, 10, "p"); return x; }
IG_INLINE ig_vec ig_trunc(ig_vec x) { IG_ROUND(x, 11, "z"); return x; }
#undef IG_ROUND
#else
IG_INLINE ig_vec ig_round(ig_vec x) {
  /* From 2^23 on every float32 is whole, so adding that much drops the fraction. */
  ig_vec size = ig_abs(x);
  ig_vec shift = ig_select(size < 0x1p23f, ig_splat(0x1p23f), ig_splat(0));
  return ig_copysign(size + shift - shift, x);
}

IG_INLINE ig_vec ig_floor(ig_vec x) {
  ig_vec nearest = ig_round(x);
  return nearest - ig_select(nearest > x, ig_splat(1), ig_splat(0));
}

IG_INLINE ig_vec ig_ceil(ig_vec x) { return -ig_floor(-x); }
IG_INLINE ig_vec ig_trunc(ig_vec x) { return ig_copysign(ig_floor(ig_abs(x)), x); }
#endif
