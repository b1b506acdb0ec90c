/* Elementary functions on vectors of float32.

   A lane's result depends on that lane alone. NaN, infinities, signed zeros, subnormals and
   overflow are as in C99; errno and the exception flags mean nothing. Each function states its
   largest error on any target, in units in the last place (ULP) of the true result.
   The polynomials are minimax fits, made by tests/csrc/math_fit.py. */
#pragma once

#include "simd.h"

#define IG_LN2 0.6931472f
#define IG_LOG2E 1.442695f

/* Adding this rounds a float to a whole number n, and leaves the biased exponent n + 127 in the low
   bits. Such a sum is called `shifted` below. */
#define IG_SHIFT (0x1.8p23f + 127)

IG_INLINE ig_vec ig_horner(ig_vec x, const float *coefficients, int count) {
  ig_vec sum = ig_splat(coefficients[count - 1]);
  IG_UNROLL_FULLY
  for (int power = count - 2; power >= 0; power--)
    sum = ig_fma(sum, x, ig_splat(coefficients[power]));
  return sum;
}

/* The coefficients start with the constant term. */
#define IG_POLYNOMIAL(x, ...) \
  ig_horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

IG_INLINE ig_vec ig_add_scaled(ig_vec sum, ig_vec x, float scale) {
  return ig_fma(x, ig_splat(scale), sum);
}

IG_INLINE ig_vec ig_clamp_between(ig_vec x, float low, float high) {
  return ig_min(ig_max(x, ig_splat(low)), ig_splat(high));
}

/* Exponentials: with x = n ln 2 + r and |r| <= ln 2 / 2, exp(x) is 2^n exp(r). */

/* 2^n, for n from -126 to 127. */
IG_INLINE ig_vec ig_power_of_two(ig_vec shifted) { return (ig_vec)((ig_bits)shifted << 23); }

/* x 2^n, rounded once, for x near 1 and n from -250 to 250. */
IG_INLINE ig_vec ig_scale_by_power(ig_vec x, ig_vec shifted) {
#if defined(IG_AVX512)
  return __builtin_ia32_scalefps512_mask(x, shifted - IG_SHIFT, x, IG_UNMASKED,
                                         IG_CURRENT_ROUNDING);
#else
  ig_bits both = (ig_bits)shifted + 127, first = both >> 1;
  return x * (ig_vec)(first << 23) * (ig_vec)((both - first) << 23);
#endif
}

/* x - n ln 2, by Cody and Waite's reduction. The first product is exact even without an FMA. */
IG_INLINE ig_vec ig_subtract_ln2s(ig_vec x, ig_vec n) {
  return ig_add_scaled(ig_add_scaled(x, n, -0x1.62e4p-1f), n, -0x1.7f7d1cp-20f);
}

/* For x from -104, where the result has underflowed, to 89, where it has overflowed. */
IG_INLINE ig_vec ig_exp_in_range(ig_vec x) {
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), x, IG_LOG2E);
  ig_vec r = ig_subtract_ln2s(x, shifted - IG_SHIFT);
  return ig_scale_by_power(
      IG_POLYNOMIAL(r, 1, 0.9999997f, 0.49999148f, 0.1666765f, 0.041898157f, 0.008289483f),
      shifted);
}

/* Within 2.5 ULP. */
IG_INLINE ig_vec ig_exp(ig_vec x) { return ig_exp_in_range(ig_clamp_between(x, -104, 89)); }

/* Within 2.5 ULP, and exact for whole numbers. */
IG_INLINE ig_vec ig_exp2(ig_vec x) {
  x = ig_clamp_between(x, -151, 129);
  ig_vec shifted = x + IG_SHIFT, r = x - (shifted - IG_SHIFT);
  return ig_scale_by_power(
      IG_POLYNOMIAL(r, 1, 0.693147f, 0.24022247f, 0.055507112f, 0.009671294f, 0.0013269406f),
      shifted);
}

IG_INLINE ig_vec ig_expm1_reduced(ig_vec r) {
  ig_vec tail = IG_POLYNOMIAL(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366259f,
                              0.0013870646f);
  return ig_fma(r * r, tail, r);
}

/* Within 2.0 ULP. */
IG_INLINE ig_vec ig_expm1(ig_vec x) {
  ig_vec y = ig_clamp_between(x, -18, 89);
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), y, IG_LOG2E);
  ig_vec small = ig_expm1_reduced(ig_subtract_ln2s(y, shifted - IG_SHIFT));
  /* Half of the result comes first, since 2^n itself may overflow. */
  ig_vec power = ig_power_of_two(shifted - 1), half = ig_fma(power, small, power - 0.5f);
  return ig_select(ig_abs(x) < 0x1p-25f, x, half + half);
}

/* Within 4.0 ULP, and never outside 0 to 1. */
IG_INLINE ig_vec ig_sigmoid(ig_vec x) {
  ig_vec small = ig_exp_in_range(ig_max(-ig_abs(x), ig_splat(-104)));
  return ig_select(x < 0, small, ig_splat(1)) / (1 + small);
}

/* Within 3.0 ULP, and never outside -1 to 1. */
IG_INLINE ig_vec ig_tanh(ig_vec x) {
  /* With |x| = n ln 2 / 2 + r, tanh(n ln 2 / 2) is (2^n - 1) / (2^n + 1), and the addition formula
     joins it to tanh(r). An error in r matters less as n grows, so one step reduces enough. */
  ig_vec size = ig_min(ig_abs(x), ig_splat(10));
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), size, 2 * IG_LOG2E);
  ig_vec r = ig_add_scaled(size, shifted - IG_SHIFT, -IG_LN2 / 2), square = r * r;
  ig_vec small = ig_fma(r * square, IG_POLYNOMIAL(square, -0.3333127f, 0.1311044f), r);
  ig_vec power = ig_power_of_two(shifted), below = power - 1, above = power + 1;
  return ig_copysign(ig_fma(above, small, below) / ig_fma(below, small, above), x);
}

/* Within 2.5 ULP, and never outside -1 to 1. */
IG_INLINE ig_vec ig_erf(ig_vec x) {
  ig_vec size = ig_min(ig_abs(x), ig_splat(4));
#if defined(IG_AVX512)
  /* Lane i of the table is a polynomial about the point i * step; a row fits one register. */
  static const ig_vec table[6] = {
    {0, 0.29282323f, 0.54752845f, 0.740237f, 0.8670583f, 0.93965334f, 0.9757977f, 0.9914503f,
     0.997346f, 0.9992774f, 0.9998277f, 0.99996406f, 0.99999344f, 0.999999f, 0.9999999f, 1.0f},
    {1.1283792f, 1.0515082f, 0.85091394f, 0.5979623f, 0.36490288f, 0.1933731f, 0.08898772f,
     0.03556145f, 0.01234082f, 0.0037189808f, 0.0009732381f, 0.0002211717f, 4.3647087e-05f,
     7.4799086e-06f, 1.1131472e-06f, 0},
    {-1.3880502e-05f, -0.27929473f, -0.45204183f, -0.47650367f, -0.38771424f, -0.2568201f,
     -0.14182352f, -0.06613249f, -0.026229987f, -0.008899858f, -0.0025784997f, -0.0006443498f,
     -0.00013619859f, -3.8975082e-05f, -1.5673275e-05f, 0},
    {-0.37561193f, -0.30100086f, -0.1235518f, 0.053814054f, 0.1529922f, 0.16293995f, 0.12102756f,
     0.0701102f, 0.033037692f, 0.012929801f, 0.00425338f, 0.0011850189f, 0.00028105863f,
     5.695588e-05f, 9.88845e-06f, 0},
    {-0.006068499f, 0.13167004f, 0.18232667f, 0.13716236f, 0.048423786f, -0.022400565f,
     -0.04892801f, -0.04246666f, -0.02606725f, -0.012026743f, -0.005201908f, -0.0016400239f,
     -0.0005735415f, 0.0006531254f, 0.0006358859f, 0},
    {0.13481481f, 0.07358345f, -0.0010552134f, -0.059186816f, -0.06597241f, -0.036966674f,
     -0.005169678f, 0.010946859f, 0.012447404f, 0.008073578f, 0.003828292f, 0.0014286485f,
     0.0004334016f, 0.000108804685f, 2.2853284e-05f, 0},
  };
  const float step = 17.0f / 64;
  ig_vec piece = ig_add_scaled(ig_splat(0x1p23f), size, 1 / step);
  ig_vec r = ig_add_scaled(size, piece - 0x1p23f, -step);
  ig_vec sum = ig_permute(table[5], (ig_mask)piece);
  IG_UNROLL_FULLY
  for (int power = 4; power >= 0; power--)
    sum = ig_fma(sum, r, ig_permute(table[power], (ig_mask)piece));
  return ig_copysign(sum, x);
#else
  /* log(1 - erf(x)) is smooth, so one polynomial and expm1 cover the whole range. */
  ig_vec tail = IG_POLYNOMIAL(size, -0.12837918f, -0.6366186f, -0.10278772f, 0.019199472f,
                              5.776543e-05f, -0.0015484013f, 0.000559526f, -9.481801e-05f,
                              6.4579513e-06f);
  ig_vec y = ig_fma(size, tail, -size);
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), y, IG_LOG2E);
  ig_vec small = ig_expm1_reduced(ig_add_scaled(y, shifted - IG_SHIFT, -IG_LN2));
  ig_vec power = ig_power_of_two(shifted);
  return ig_copysign(ig_fma(power, small, power - 1), x);
#endif
}

/* Logarithms: with x = 2^n m and m from 0.75 to 1.5, log(x) is n ln 2 + log(m). */

/* Returns log(m) and sets n. Any linear mix of the two is right for zero, infinity, NaN and
   negative numbers too, if it gives n a positive weight. */
IG_INLINE ig_vec ig_log_parts(ig_vec x, ig_vec *n) {
#if defined(IG_AVX512)
  enum { AROUND_ONE = 3, NAN_IF_NEGATIVE = 12 };
  ig_vec m = __builtin_ia32_getmantps512_mask(x, AROUND_ONE | NAN_IF_NEGATIVE, x, IG_UNMASKED,
                                              IG_CURRENT_ROUNDING);
  *n = __builtin_ia32_getexpps512_mask(x, x, IG_UNMASKED, IG_CURRENT_ROUNDING) -
       __builtin_ia32_getexpps512_mask(m, m, IG_UNMASKED, IG_CURRENT_ROUNDING);
#else
  ig_mask subnormal = x < 0x1p-126f;
  ig_bits lowest = (ig_bits)ig_splat(0.75f);
  ig_bits offset = (ig_bits)ig_select(subnormal, x * 0x1p23f, x) - lowest;
  ig_vec m = (ig_vec)((offset & 0x7fffff) + lowest);
  ig_vec exponent = __builtin_convertvector(((ig_mask)offset >> 23) - (subnormal & 23), ig_vec);
  ig_vec infinity = ig_splat(__builtin_inff());
  ig_vec special = ig_select(x == 0, -infinity, (ig_vec)((ig_mask)x | (x < 0)));
  *n = ig_select((x > 0) & (x < infinity), exponent, special);
#endif
  ig_vec r = m - 1;
  ig_vec tail = IG_POLYNOMIAL(r, -0.5000006f, 0.3333355f, -0.24993494f, 0.19977106f, -0.16822092f,
                              0.14983027f, -0.12069934f, 0.054172292f);
  return ig_fma(r * r, tail, r);
}

/* Within 1.5 ULP. */
IG_INLINE ig_vec ig_log(ig_vec x) {
  ig_vec n, small = ig_log_parts(x, &n);
  return ig_add_scaled(small, n, IG_LN2);
}

/* Within 3.0 ULP, and exact for powers of two. */
IG_INLINE ig_vec ig_log2(ig_vec x) {
  ig_vec n, small = ig_log_parts(x, &n);
  return ig_add_scaled(n, small, IG_LOG2E);
}

/* Within 3.5 ULP, and exact for 10^0 to 10^10: for that, log10(2) comes in two parts. */
IG_INLINE ig_vec ig_log10(ig_vec x) {
  ig_vec n, small = ig_log_parts(x, &n) * 0.4342945f;
  return ig_add_scaled(ig_add_scaled(small, n, 4.605039e-06f), n, 0x1.344p-2f);
}

/* Within 2.0 ULP. */
IG_INLINE ig_vec ig_log1p(ig_vec x) {
  /* What the sum loses to rounding comes back through the derivative. */
  ig_vec sum = 1 + x, lost = (x - (sum - 1)) / sum;
  ig_vec n, small = ig_log_parts(sum, &n) + ig_select(lost == lost, lost, ig_splat(0));
  return ig_copysign(ig_add_scaled(small, n, IG_LN2), x);
}

/* Sine and cosine: |x| = n pi / 2 + r, and n says which of +-sin(r) and +-cos(r) is wanted. */

/* Larger angles need more digits of pi for their range reduction, and go to libm. */
#define IG_MAX_ANGLE 0x1p17f

/* sin(size + quarters * pi / 2), for a size from 0 to IG_MAX_ANGLE. */
IG_INLINE ig_vec ig_sin_shifted(ig_vec size, uint32_t quarters) {
  ig_vec rounded = ig_add_scaled(ig_splat(0x1p23f), size, 0.63661975f), n = rounded - 0x1p23f;
#if IG_FUSED
  ig_vec r = ig_add_scaled(size, n, -0x1.921fb6p0f);
  r = ig_add_scaled(ig_add_scaled(r, n, 0x1.777a5cp-25f), n, 0x1.ee59dap-50f);
#else
  typedef double wide __attribute__((vector_size(8 * IG_LANES)));
  wide turns = __builtin_convertvector(n, wide);
  wide rest = __builtin_convertvector(size, wide) - turns * 0x1.921fb544p0;
  ig_vec r = __builtin_convertvector(rest - turns * 0x1.0b4611a626331p-34, ig_vec);
#endif
  ig_vec square = r * r;
  ig_vec tail = IG_POLYNOMIAL(square, -0.16666652f, 0.008332011f, -0.00019495051f);
  ig_vec sine = ig_fma(r * square, tail, r);
  ig_vec cosine = IG_POLYNOMIAL(square, 1, -0.5f, 0.04166664f, -0.0013887126f, 2.4411222e-05f);
  ig_bits quadrant = (ig_bits)rounded + quarters;
  return (ig_vec)((ig_bits)ig_select((quadrant & 1) == 0, sine, cosine) ^ (quadrant >> 1 << 31));
}

static __attribute__((noinline, cold, unused)) ig_vec ig_redo_large_angles(ig_vec x, ig_vec result,
                                                                           int cosine) {
  for (int lane = 0; lane < IG_LANES; lane++)
    if (__builtin_fabsf(x[lane]) > IG_MAX_ANGLE)
      result[lane] = cosine ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  return result;
}

/* Within 2.0 ULP, and never outside -1 to 1. */
IG_INLINE ig_vec ig_sin(ig_vec x) {
  ig_vec result = (ig_vec)((ig_mask)ig_sin_shifted(ig_abs(x), 0) ^ ((ig_mask)x & INT32_MIN));
  return ig_any(ig_abs(x) > IG_MAX_ANGLE) ? ig_redo_large_angles(x, result, 0) : result;
}

/* Within 2.0 ULP, and never outside -1 to 1. */
IG_INLINE ig_vec ig_cos(ig_vec x) {
  ig_vec result = ig_sin_shifted(ig_abs(x), 1);
  return ig_any(ig_abs(x) > IG_MAX_ANGLE) ? ig_redo_large_angles(x, result, 1) : result;
}
