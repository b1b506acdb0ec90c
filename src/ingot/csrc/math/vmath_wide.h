/* vmath.h for float64 beside float32, and the functions that need the one even for the other. */
#pragma once

#include "simd_wide.h"
#include "vmath.h"

#undef IG_REAL_BITS
#define IG_REAL_BITS 64
#include "vmath_elementary.h"
#include "vmath_derived.h"

#define IG_STIRLING 0.41893853320467274178 /* (log(2 pi) - 1) / 2 */

/* A number as the sum of two, for about twice the precision. */
typedef struct {
  ig_vec head, tail;
} ig_pair;

/* The exact sum, if `large` is 0 or has the larger exponent. */
IG_INLINE ig_pair ig_exact_sum(ig_vec large, ig_vec small) {
  ig_vec head = large + small;
  return (ig_pair){head, small - (head - large)};
}

IG_INLINE ig_pair ig_pair_product(ig_pair a, ig_pair b) {
  ig_vec head = a.head * b.head;
  return (ig_pair){head,
                   ig_fma(a.head, b.tail, ig_fma(a.tail, b.head, ig_fma(a.head, b.head, -head)))};
}

/* n ln 2 + log(m), where log(m) is 2 atanh(s) for s = (m - 1) / (m + 1). */
IG_INLINE ig_pair ig_log_as_pair(ig_vec m, ig_vec n) {
  ig_vec r = m - 1;
  ig_pair above = ig_exact_sum(ig_splat(2), r);
  ig_vec inverse = 1 / above.head, rough = r * inverse;
  ig_pair s = {rough, ig_fma(-rough, above.tail, ig_fma(-rough, above.head, r)) * inverse};
  ig_pair square = ig_pair_product(s, s);
  ig_pair series = ig_exact_sum(ig_splat(2.0 / 3), square.head * IG_POLYNOMIAL(square.head, ATANH));
  series.tail += 0x1.5555555555555p-55; /* The rest of 2 / 3. */
  ig_pair odd = ig_pair_product(ig_pair_product(square, s), series);
  ig_pair first = ig_exact_sum(n * IG_LN2_HEAD, 2 * s.head);
  ig_pair sum = ig_exact_sum(first.head, odd.head);
  ig_vec tails = ig_add_scaled(first.tail + sum.tail + (2 * s.tail + odd.tail), n, IG_LN2_TAIL);
  return ig_exact_sum(sum.head, tails);
}

/* Within 1.0 ULP, and exact where the result can be. */
IG_INLINE ig_vec ig_pow_f64(ig_vec x, ig_vec y) {
  if (!IG_FUSED) { /* The pairs need exact products. */
    for (int lane = 0; lane < IG_LANES; lane++) x[lane] = __builtin_pow(x[lane], y[lane]);
    return x;
  }
  ig_vec n, m = ig_split_exponent(ig_abs(x), &n);
  ig_pair log = ig_log_as_pair(m, n);
  log.head = ig_select(ig_abs(n) < IG_INFINITY, log.head, n);
  ig_pair power = ig_pair_product(log, (ig_pair){y, ig_splat(0)});
  ig_vec head = ig_clamp_between(power.head, IG_EXP_LOW, IG_EXP_HIGH);
  ig_vec shifted = ig_add_scaled(ig_splat(IG_SHIFT), head, IG_LOG2E), whole = shifted - IG_SHIFT;
  ig_vec tail = ig_select(head == power.head, power.tail, ig_splat(0));
  ig_pair r = ig_exact_sum(ig_add_scaled(head, whole, -IG_LN2_HEAD),
                           ig_add_scaled(tail, whole, -IG_LN2_TAIL));
  ig_pair linear = ig_exact_sum(ig_splat(1), r.head);
  ig_vec rest = ig_fma(r.head * r.head, IG_POLYNOMIAL(r.head, EXPM1),
                       ig_fma(r.tail, linear.head, linear.tail));
  return ig_finish_power(x, y, ig_scale_by_power(linear.head + rest, shifted));
}

IG_INLINE ig_vec ig_rough_power(ig_vec size, ig_vec y) {
  return ig_exp_in_range(ig_clamp_between(y * ig_log(size), -110, 110));
}

/* Stirling's series, after eight steps of the recurrence; and for x below 0 the reflection. */
IG_INLINE ig_vec ig_rough_lgamma(ig_vec x) {
  ig_mask reflects = x < 0;
  ig_vec y = ig_select(reflects, 1 - x, x), z = y + 8, pair = y * (y + 7), inverse = 1 / z;
  ig_vec steps = pair * (pair + 6) * ((pair + 10) * (pair + 12));
  ig_mask is_large = y > 0x1p20; /* Where the steps could overflow, they are not needed. */
  z = ig_select(is_large, y, z), steps = ig_select(is_large, ig_splat(1), steps);
  if (ig_any(reflects)) {
    ig_vec turn = ig_abs(x - ig_round(x));
    steps = ig_select(reflects, steps * IG_PI / ig_sin(turn * IG_PI), steps);
  }
  ig_vec series = IG_WITH_TERMS(inverse * inverse, 1. / 12, -1. / 360, 1. / 1260, -1. / 1680,
                                1. / 1188, -691. / 360360, 1. / 156);
  ig_vec stirling = ig_fma(z - 0.5, ig_log(z) - 1, ig_fma(series, inverse, ig_splat(IG_STIRLING)));
  ig_vec size = ig_select((x == 1) | (x == 2), ig_splat(0), stirling - ig_log(steps));
  return ig_select(ig_abs(x) == IG_INFINITY, ig_abs(x), ig_select(reflects, -size, size));
}

#undef IG_REAL_BITS
#define IG_REAL_BITS 32

/* Within 1.0 ULP, and exact where the result can be. */
IG_INLINE ig_vec ig_pow_f32(ig_vec x, ig_vec y) {
  ig_vec_f64 sizes[2];
  IG_UNROLL_FULLY
  for (int half = 0; half < 2; half++)
    sizes[half] = ig_rough_power(ig_widen_floats(ig_abs(x), half), ig_widen_floats(y, half));
  return ig_finish_power(x, y, ig_narrow_floats(sizes[0], sizes[1]));
}

/* Within 1.5 ULP, apart from an absolute error of 1e-14 near the zeros below 0. */
IG_INLINE ig_vec ig_lgamma_f32(ig_vec x) {
  return ig_narrow_floats(ig_rough_lgamma(ig_widen_floats(x, 0)),
                          ig_rough_lgamma(ig_widen_floats(x, 1)));
}
