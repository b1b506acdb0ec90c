/* Exponentials, logarithms, sine and cosine: a template, and a part of vmath.h. */

IG_INLINE ig_vec ig_horner(ig_vec x, const ig_real *coefficients, int count) {
  ig_vec sum = ig_splat(coefficients[count - 1]);
  IG_UNROLL_FULLY
  for (int power = count - 2; power >= 0; power--)
    sum = ig_fma(sum, x, ig_splat(coefficients[power]));
  return sum;
}

IG_INLINE ig_vec ig_add_scaled(ig_vec sum, ig_vec x, ig_real scale) {
  return ig_fma(x, ig_splat(scale), sum);
}

IG_INLINE ig_vec ig_clamp_between(ig_vec x, ig_real low, ig_real high) {
  return ig_min(ig_max(x, ig_splat(low)), ig_splat(high));
}

IG_INLINE ig_vec ig_times_sign(ig_vec x, ig_vec sign) {
  return (ig_vec)((ig_mask)x ^ ((ig_mask)sign & IG_SIGN_BIT));
}

/* Converts integers below IG_WHOLE / 2. Only AVX-512 has an instruction for those of 64 bits. */
IG_INLINE ig_vec ig_from_small_integers(ig_mask n) {
  if (IG_REAL_BITS == 32) return __builtin_convertvector(n, ig_vec);
  return (ig_vec)(n + (ig_mask)ig_splat(IG_SHIFT)) - IG_SHIFT;
}

/* Exponentials: with x = n ln 2 + r and |r| <= ln 2 / 2, exp(x) is 2^n exp(r). */

/* 2^n, if that is a normal number. */
IG_INLINE ig_vec ig_power_of_two(ig_vec shifted) {
  return (ig_vec)((ig_bits)shifted << IG_FRACTION_BITS);
}

/* x 2^n, rounded once, for x near 1 and n within nearly twice the range of exponents. */
IG_INLINE ig_vec ig_scale_by_power(ig_vec x, ig_vec shifted) {
#if defined(IG_AVX512)
  return IG_X86(scalef, 512_mask)(x, shifted - IG_SHIFT, x, IG_UNMASKED, IG_CURRENT_ROUNDING);
#else
  ig_bits both = (ig_bits)shifted + IG_BIAS, first = both >> 1;
  return x * ig_power_of_two((ig_vec)first) * ig_power_of_two((ig_vec)(both - first));
#endif
}

/* x - n ln 2, by Cody and Waite's reduction. The first product is exact even without an FMA. */
IG_INLINE ig_vec ig_subtract_ln2s(ig_vec x, ig_vec n) {
  return ig_add_scaled(ig_add_scaled(x, n, -IG_LN2_HEAD), n, -IG_LN2_TAIL);
}

/* For x from IG_EXP_LOW to IG_EXP_HIGH. */
IG_INLINE ig_vec ig_exp_in_range(ig_vec x) {
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), x, IG_LOG2E);
  ig_vec r = ig_subtract_ln2s(x, shifted - IG_SHIFT);
  return ig_scale_by_power(IG_POLYNOMIAL(r, EXP), shifted);
}

/* Within 2.5 ULP. */
IG_INLINE ig_vec ig_exp(ig_vec x) {
  return ig_exp_in_range(ig_clamp_between(x, IG_EXP_LOW, IG_EXP_HIGH));
}

/* Within 2.5 ULP, and exact for whole numbers. */
IG_INLINE ig_vec ig_exp2(ig_vec x) {
  x = ig_clamp_between(x, -IG_BIAS - IG_FRACTION_BITS - 1, IG_BIAS + 2);
  ig_vec shifted = x + IG_SHIFT, r = x - (shifted - IG_SHIFT);
  return ig_scale_by_power(IG_POLYNOMIAL(r, EXP2), shifted);
}

IG_INLINE ig_vec ig_expm1_reduced(ig_vec r) { return ig_fma(r * r, IG_POLYNOMIAL(r, EXPM1), r); }

/* Within 2.0 ULP. */
IG_INLINE ig_vec ig_expm1(ig_vec x) {
  ig_vec y = ig_clamp_between(x, IG_FOR_REAL(-18, -38), IG_EXP_HIGH);
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), y, IG_LOG2E);
  ig_vec small = ig_expm1_reduced(ig_subtract_ln2s(y, shifted - IG_SHIFT));
  /* Half of the result comes first, since 2^n itself may overflow. */
  ig_vec power = ig_power_of_two(shifted - 1), half = ig_fma(power, small, power - 0.5f);
  return ig_select(ig_abs(x) < 0.25f / IG_WHOLE, x, half + half);
}

/* Within 4.0 ULP, and never outside 0 to 1. */
IG_INLINE ig_vec ig_sigmoid(ig_vec x) {
  ig_vec small = ig_exp_in_range(ig_max(-ig_abs(x), ig_splat(IG_EXP_LOW)));
  return ig_select(x < 0, small, ig_splat(1)) / (1 + small);
}

/* Within 3.0 ULP, and never outside -1 to 1. */
IG_INLINE ig_vec ig_tanh(ig_vec x) {
  /* With |x| = n ln 2 / 2 + r, tanh(n ln 2 / 2) is (2^n - 1) / (2^n + 1), and the addition formula
     joins it to tanh(r). An error in r matters less as n grows, so one step reduces enough. */
  ig_vec size = ig_min(ig_abs(x), ig_splat(IG_FOR_REAL(10, 20)));
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), size, 2 * IG_LOG2E);
  ig_vec r = ig_add_scaled(size, shifted - IG_SHIFT, -IG_LN2 / 2), square = r * r;
  ig_vec small = ig_fma(r * square, IG_POLYNOMIAL(square, TANH), r);
  ig_vec power = ig_power_of_two(shifted), below = power - 1, above = power + 1;
  return ig_copysign(ig_fma(above, small, below) / ig_fma(below, small, above), x);
}

/* Logarithms: with x = 2^n m and m from 0.75 to 1.5, log(x) is n ln 2 + log(m). */

/* Returns m and sets n. For zero, infinity, NaN and negative numbers, n + log(m) is log(x). */
IG_INLINE ig_vec ig_split_exponent(ig_vec x, ig_vec *n) {
#if defined(IG_AVX512)
  enum { AROUND_ONE = 3, NAN_IF_NEGATIVE = 12 };
  ig_vec m = IG_X86(getmant, 512_mask)(x, AROUND_ONE | NAN_IF_NEGATIVE, x, IG_UNMASKED,
                                       IG_CURRENT_ROUNDING);
  *n = IG_X86(getexp, 512_mask)(x, x, IG_UNMASKED, IG_CURRENT_ROUNDING) -
       IG_X86(getexp, 512_mask)(m, m, IG_UNMASKED, IG_CURRENT_ROUNDING);
  return m;
#else
  ig_mask subnormal = x < IG_SMALLEST_NORMAL;
  ig_bits lowest = (ig_bits)ig_splat(0.75f);
  ig_bits offset = (ig_bits)ig_select(subnormal, x * IG_WHOLE, x) - lowest;
  ig_mask exponent = ((ig_mask)offset >> IG_FRACTION_BITS) - (subnormal & IG_FRACTION_BITS);
  ig_vec infinity = ig_splat(IG_INFINITY);
  ig_vec special = ig_select(x == 0, -infinity, (ig_vec)((ig_mask)x | (x < 0)));
  *n = ig_select((x > 0) & (x < infinity), ig_from_small_integers(exponent), special);
  return (ig_vec)((offset & (((ig_integer)1 << IG_FRACTION_BITS) - 1)) + lowest);
#endif
}

/* Returns log(m) and sets n. */
IG_INLINE ig_vec ig_log_parts(ig_vec x, ig_vec *n) {
  ig_vec r = ig_split_exponent(x, n) - 1;
  return ig_fma(r * r, IG_POLYNOMIAL(r, LOG), r);
}

/* Within 2.0 ULP. */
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
  ig_vec n, small = ig_log_parts(x, &n) * (ig_real)0.43429448190325182765;
  ig_vec sum = ig_add_scaled(small, n, IG_FOR_REAL(4.605039e-06f, 0x1.9fef311f12b36p-42));
  return ig_add_scaled(sum, n, IG_FOR_REAL(0x1.344p-2f, 0x1.34413509f6p-2));
}

/* Within 2.0 ULP. */
IG_INLINE ig_vec ig_log1p(ig_vec x) {
  /* What the sum loses to rounding comes back through the derivative. */
  ig_vec sum = 1 + x, lost = (x - (sum - 1)) / sum;
  ig_vec n, small = ig_log_parts(sum, &n) + ig_select(lost == lost, lost, ig_splat(0));
  return ig_copysign(ig_add_scaled(small, n, IG_LN2), x);
}

/* Sine and cosine: |x| = n pi / 2 + r, and n says which of +-sin(r) and +-cos(r) is wanted. */

/* Returns r, and sets the low bits of `quadrant` to n, for a size from 0 to IG_MAX_ANGLE. */
IG_INLINE ig_vec ig_reduce_angle(ig_vec size, ig_bits *quadrant) {
  ig_vec rounded = ig_add_scaled(ig_splat(IG_WHOLE), size, 1 / (IG_PI / 2)), n = rounded - IG_WHOLE;
  *quadrant = (ig_bits)rounded;
#if IG_REAL_BITS == 64
  /* The first three parts of pi / 2 have 33 bits, so their products are exact. */
  ig_vec r = ig_add_scaled(ig_add_scaled(size, n, -0x1.921fb544p0), n, -0x1.0b4611a6p-34);
  return ig_add_scaled(ig_add_scaled(r, n, -0x1.3198a2ep-69), n, -0x1.b839a252049c1p-104);
#elif IG_FUSED
  ig_vec r = ig_add_scaled(size, n, -0x1.921fb6p0f);
  return ig_add_scaled(ig_add_scaled(r, n, 0x1.777a5cp-25f), n, 0x1.ee59dap-50f);
#else
  typedef double wide __attribute__((vector_size(8 * IG_LANES)));
  wide turns = __builtin_convertvector(n, wide);
  wide rest = __builtin_convertvector(size, wide) - turns * 0x1.921fb544p0;
  return __builtin_convertvector(rest - turns * 0x1.0b4611a626331p-34, ig_vec);
#endif
}

/* sin(r + quadrant * pi / 2), for r within pi / 4 of 0. */
IG_INLINE ig_vec ig_sin_in_quadrant(ig_vec r, ig_bits quadrant) {
  ig_vec square = r * r, sine = ig_fma(r * square, IG_POLYNOMIAL(square, SIN), r);
  ig_vec size = ig_select((quadrant & 1) == 0, sine, IG_POLYNOMIAL(square, COS));
  return (ig_vec)((ig_bits)size ^ (quadrant >> 1 << (IG_REAL_BITS - 1)));
}

static __attribute__((noinline, cold, unused)) ig_vec ig_redo_large_angles(ig_vec x, ig_vec result,
                                                                           int cosine) {
  for (int lane = 0; lane < IG_LANES; lane++)
    if (IG_LIBM(fabs)(x[lane]) > IG_MAX_ANGLE)
      result[lane] = cosine ? IG_LIBM(cos)(x[lane]) : IG_LIBM(sin)(x[lane]);
  return result;
}

/* Within 2.0 ULP, and never outside -1 to 1. */
IG_INLINE ig_vec ig_sin(ig_vec x) {
  ig_bits quadrant;
  ig_vec r = ig_reduce_angle(ig_abs(x), &quadrant);
  ig_vec result = ig_times_sign(ig_sin_in_quadrant(r, quadrant), x);
  return ig_any(ig_abs(x) > IG_MAX_ANGLE) ? ig_redo_large_angles(x, result, 0) : result;
}

/* Within 2.0 ULP, and never outside -1 to 1. */
IG_INLINE ig_vec ig_cos(ig_vec x) {
  ig_bits quadrant;
  ig_vec r = ig_reduce_angle(ig_abs(x), &quadrant), result = ig_sin_in_quadrant(r, quadrant + 1);
  return ig_any(ig_abs(x) > IG_MAX_ANGLE) ? ig_redo_large_angles(x, result, 1) : result;
}
