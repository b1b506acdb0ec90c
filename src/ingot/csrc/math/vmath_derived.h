/* The functions that are made of those in vmath_elementary.h: a template, and a part of vmath.h. */

/* Hyperbolic functions. */

/* exp(size) / 2, which overflows later than exp(size) does. */
IG_INLINE ig_vec ig_half_exp(ig_vec size) {
  size = ig_min(size, ig_splat(IG_EXP_HIGH + 1));
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), size, IG_LOG2E);
  ig_vec small = ig_expm1_reduced(ig_subtract_ln2s(size, shifted - IG_SHIFT));
  return ig_scale_by_power(small + 1, shifted - 1);
}

/* Within 3.0 ULP. */
IG_INLINE ig_vec ig_sinh(ig_vec x) {
  ig_vec half = ig_half_exp(ig_abs(x)), far = ig_copysign(half - 0.25f / half, x), square = x * x;
  ig_vec near = ig_fma(x * square, IG_POLYNOMIAL(square, SINH), x);
  return ig_select(square < 1, near, far);
}

/* Within 2.0 ULP. */
IG_INLINE ig_vec ig_cosh(ig_vec x) {
  ig_vec half = ig_half_exp(ig_abs(x));
  return ig_max(half + 0.25f / half, ig_splat(1));
}

/* log(1 + excess), or for a large size, whose square may overflow, log(2 size). */
IG_INLINE ig_vec ig_area(ig_vec size, ig_vec excess) {
  ig_mask is_large = size > IG_WHOLE;
  return ig_log1p(ig_select(is_large, size, excess)) +
         ig_select(is_large, ig_splat(IG_LN2), ig_splat(0));
}

/* Within 3.0 ULP. */
IG_INLINE ig_vec ig_asinh(ig_vec x) {
  ig_vec size = ig_abs(x), square = size * size;
  return ig_copysign(ig_area(size, size + square / (1 + ig_sqrt(1 + square))), x);
}

/* Within 3.0 ULP. */
IG_INLINE ig_vec ig_acosh(ig_vec x) {
  ig_vec above = x - 1, area = ig_area(x, above + ig_sqrt(ig_fma(above, above, above + above)));
  return ig_select(x < 1, ig_splat(__builtin_nanf("")), area);
}

/* Within 3.0 ULP. */
IG_INLINE ig_vec ig_atanh(ig_vec x) {
  ig_vec size = ig_abs(x);
  return ig_copysign(ig_log1p((size + size) / (1 - size)) / 2, x);
}

/* The tangent, and the inverse trigonometric functions. */

/* Within 4.0 ULP. */
IG_INLINE ig_vec ig_tan(ig_vec x) { return ig_sin(x) / ig_cos(x); }

/* The angle of the point (x, y), for y >= 0, given its smaller coordinate over its larger. */
IG_INLINE ig_vec ig_angle(ig_vec ratio, ig_mask is_steep, ig_mask is_left) {
  const ig_real rest = IG_FOR_REAL(-4.371139e-08f, 6.123233995736766e-17); /* Of pi / 2. */
  ig_vec square = ratio * ratio, angle = ig_fma(ratio * square, IG_POLYNOMIAL(square, ATAN), ratio);
  ig_vec quarters = ig_select(is_steep, ig_splat(1), (ig_vec)(is_left & (ig_mask)ig_splat(2)));
  angle = ig_add_scaled(ig_select(is_steep ^ is_left, -angle, angle), quarters, rest);
  return ig_add_scaled(angle, quarters, IG_PI / 2);
}

/* Within 3.0 ULP. */
IG_INLINE ig_vec ig_atan2(ig_vec y, ig_vec x) {
  ig_vec up = ig_abs(y), across = ig_abs(x);
  ig_mask is_steep = up > across;
  ig_vec ratio = ig_select(is_steep, across, up) / ig_select(is_steep, up, across);
  /* Two zeros, or two infinities, have an angle but no ratio. */
  ratio = ig_select(up == across, ig_select(up == 0, up, ig_splat(1)), ratio);
  return ig_copysign(ig_angle(ratio, is_steep, (ig_mask)x < 0), y);
}

/* Within 2.5 ULP. */
IG_INLINE ig_vec ig_atan(ig_vec x) {
  ig_vec size = ig_abs(x);
  return ig_copysign(ig_angle(ig_select(size > 1, 1 / size, size), size > 1, (ig_mask){0}), x);
}

/* asin(size) up to a half, and beyond that acos(size) / 2. */
IG_INLINE ig_vec ig_half_arc(ig_vec size) {
  ig_mask is_far = size > 0.5f;
  ig_vec square = ig_select(is_far, (1 - size) / 2, size * size);
  ig_vec root = ig_select(is_far, ig_sqrt(square), size);
  return ig_fma(root * square, IG_POLYNOMIAL(square, ASIN), root);
}

/* Within 3.0 ULP. */
IG_INLINE ig_vec ig_asin(ig_vec x) {
  ig_vec size = ig_abs(x), arc = ig_half_arc(size);
  return ig_copysign(ig_select(size > 0.5f, (ig_real)(IG_PI / 2) - 2 * arc, arc), x);
}

/* Within 2.0 ULP. */
IG_INLINE ig_vec ig_acos(ig_vec x) {
  ig_vec size = ig_abs(x), arc = ig_half_arc(size);
  ig_vec far = ig_select(x < 0, (ig_real)IG_PI - 2 * arc, 2 * arc);
  return ig_select(size > 0.5f, far, (ig_real)(IG_PI / 2) - ig_times_sign(arc, x));
}

/* Within 1.5 ULP. */
IG_INLINE ig_vec ig_hypot(ig_vec x, ig_vec y) {
  /* Scaling by a power of two is exact, and keeps the squares in range. */
  const ig_real large = IG_FOR_REAL(0x1p50f, 0x1p450), down = IG_FOR_REAL(0x1p-90f, 0x1p-650);
  x = ig_abs(x), y = ig_abs(y);
  ig_vec scale = ig_select(x + y < 1 / large, ig_splat(1 / down), ig_splat(1));
  scale = ig_select(x + y > large, ig_splat(down), scale);
  ig_vec a = x * scale, b = y * scale, length = ig_sqrt(ig_fma(a, a, b * b)) / scale;
  return ig_select((x == IG_INFINITY) | (y == IG_INFINITY), ig_splat(IG_INFINITY), length);
}

/* The error function. */

/* For a size from 0 up to where the result has underflowed. */
IG_INLINE ig_vec ig_erfc_of_size(ig_vec size) {
  /* The square of the leading half of the bits is exact, which exp would otherwise magnify. */
  ig_vec head = (ig_vec)((ig_mask)size & -((ig_integer)1 << (IG_FRACTION_BITS / 2 + 1)));
  ig_vec exact = -(head * head), rest = (head - size) * (head + size);
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), exact + rest, IG_LOG2E);
  ig_vec small = ig_expm1_reduced(ig_subtract_ln2s(exact, shifted - IG_SHIFT) + rest);
  ig_vec inverse = 1 / (size + IG_ERFC_CENTRE);
  ig_vec scaled = IG_POLYNOMIAL((size - IG_ERFC_CENTRE) * inverse, ERFC) * inverse;
  return ig_scale_by_power(ig_fma(scaled, small, scaled), shifted);
}

/* Within 7.0 ULP. */
IG_INLINE ig_vec ig_erfc(ig_vec x) {
  ig_vec tail = ig_erfc_of_size(ig_min(ig_abs(x), ig_splat(IG_FOR_REAL(10.25f, 27.5))));
  return ig_select(x == 0, ig_splat(1), ig_select(x < 0, 2 - tail, tail));
}

/* Within 2.5 ULP, and never outside -1 to 1. */
IG_INLINE ig_vec ig_erf(ig_vec x) {
#if IG_REAL_BITS == 64
  ig_vec near = ig_fma(x, IG_POLYNOMIAL(x * x, ERF), x);
  ig_vec size = ig_min(ig_abs(x), ig_splat(6));
  return ig_select(size < 1, near, ig_copysign(1 - ig_erfc_of_size(size), x));
#elif defined(IG_AVX512) || defined(IG_AVX2)
  /* Lane i of the table is a polynomial about the point i * step; a row fits one register. */
#if defined(IG_AVX512)
  static const ig_vec table[] = {IG_ERF_TABLE_16};
#else
  static const ig_vec table[] = {IG_ERF_TABLE_8};
#endif
  const int degree = sizeof table / sizeof *table - 1;
  const float step = IG_ERF_SPAN / IG_LANES;
  ig_vec size = ig_min(ig_abs(x), ig_splat(IG_ERF_END));
  ig_vec piece = ig_add_scaled(ig_splat(0x1p23f), size, 1 / step);
  ig_vec r = ig_add_scaled(size, piece - 0x1p23f, -step);
  ig_vec sum = ig_permute(table[degree], (ig_mask)piece);
  IG_UNROLL_FULLY
  for (int power = degree - 1; power >= 0; power--)
    sum = ig_fma(sum, r, ig_permute(table[power], (ig_mask)piece));
  return ig_copysign(sum, x);
#else
  /* log(1 - erf(x)) is smooth, so one polynomial and expm1 cover the whole range. */
  ig_vec size = ig_min(ig_abs(x), ig_splat(4)), y = ig_fma(size, IG_POLYNOMIAL(size, ERF), -size);
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), y, IG_LOG2E);
  ig_vec small = ig_expm1_reduced(ig_add_scaled(y, shifted - IG_SHIFT, -IG_LN2));
  ig_vec power = ig_power_of_two(shifted);
  return ig_copysign(ig_fma(power, small, power - 1), x);
#endif
}

/* Division with a remainder. These give the same bits as the functions of scalar.h. */

static __attribute__((noinline, cold, unused)) ig_vec ig_fmod_by_lanes(ig_vec a, ig_vec b) {
  for (int lane = 0; lane < IG_LANES; lane++)
    a[lane] = a[lane] == 0 && b[lane] == 0 ? __builtin_nanf("") : IG_LIBM(fmod)(a[lane], b[lane]);
  return a;
}

IG_INLINE ig_vec ig_fmod(ig_vec a, ig_vec b) {
  ig_vec top = ig_abs(a), bottom = ig_abs(b), quotient = ig_trunc(top / bottom);
  if (!IG_FUSED || ig_any((quotient > IG_WHOLE) | (bottom == IG_INFINITY)))
    return ig_fmod_by_lanes(a, b);
  /* The rounded quotient may be too large by one. Either remainder is exact. */
  ig_vec rest = ig_fma(-quotient, bottom, top);
  return ig_copysign(ig_select(rest < 0, rest + bottom, rest), a);
}

IG_INLINE ig_vec ig_remainder(ig_vec a, ig_vec b) {
  ig_vec rest = ig_fmod(a, b);
  return ig_select((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest);
}

IG_INLINE ig_vec ig_floor_divide(ig_vec a, ig_vec b) {
  ig_vec rest = ig_fmod(a, b), quotient = (a - rest) / b, plain = a / b;
  quotient = ig_select((rest != 0) & ((rest < 0) ^ (b < 0)), quotient - 1, quotient);
  ig_vec whole = ig_floor(quotient);
  whole = ig_select(quotient - whole > 0.5f, whole + 1, whole);
  return ig_select(b == 0, plain, ig_select(quotient == 0, ig_copysign(quotient, plain), whole));
}

/* x^y, given |x|^y as exp(y log |x|) gives it. */
IG_INLINE ig_vec ig_finish_power(ig_vec x, ig_vec y, ig_vec size) {
  ig_mask is_whole = ig_floor(y) == y, is_odd = is_whole & (ig_floor(y / 2) != y / 2);
  size = ig_select((y == 0) | (x == 1) | ((x == -1) & is_whole), ig_splat(1), size);
  ig_mask is_complex = (x < 0) & (x > -IG_INFINITY) & ~is_whole;
  return (ig_vec)((ig_mask)ig_select(is_odd, ig_times_sign(size, x), size) | is_complex);
}
