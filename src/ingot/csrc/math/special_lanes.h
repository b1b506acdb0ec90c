/* The commonest functions of special.h for vectors, also in double; and nextafter. */
#pragma once

#include "special.h"
#include "vmath_wide.h"

#undef IG_REAL_BITS
#define IG_REAL_BITS 64

#define IG_FIT_IN_LANES(terms, t) ig_fit_in_lanes(terms, sizeof(terms) / sizeof *(terms), t)

IG_INLINE ig_vec ig_fit_in_lanes(const double *terms, int count, ig_vec t) {
  ig_vec sum = ig_splat(terms[0]);
  for (int k = 1; k < count; k++) sum = ig_fma(sum, t, ig_splat(terms[k]));
  return sum;
}

/* As `ig_invert_erf`, to which it leaves the tails. */
IG_INLINE ig_vec ig_invert_erf_in_lanes(ig_vec y, ig_vec rest) {
  ig_vec w = -ig_log(rest), result = y * IG_FIT_IN_LANES(ig_fit_erfinv, w / 3 - 1);
  if (!ig_all(w < 6))
    for (int lane = 0; lane < IG_LANES; lane++)
      if (!(w[lane] < 6)) result[lane] = ig_invert_erf(y[lane], rest[lane]);
  return result;
}

IG_INLINE ig_vec ig_erfinv_f64(ig_vec y) { return ig_invert_erf_in_lanes(y, (1 - y) * (1 + y)); }

IG_INLINE ig_vec ig_ndtri_f64(ig_vec p) {
  return sqrt(2.) * ig_invert_erf_in_lanes(2 * p - 1, 4 * p * (1 - p));
}

/* As `ig_bessel_i`. Up to 8, the series needs 24 terms. */
IG_INLINE ig_vec ig_bessel_i_in_lanes(int order, ig_vec x, int scaled) {
  ig_vec size = ig_abs(x), square = x * x / 4, near = ig_splat(1);
  IG_UNROLL_FULLY
  for (int k = 24; k > 0; k--) near = ig_fma(near, square * (1. / (k * (k + order))), ig_splat(1));
  ig_vec t = 16 / size - 1, growth = ig_exp(scaled ? -size : size);
  ig_vec far = (order ? IG_FIT_IN_LANES(ig_fit_i1, t) : IG_FIT_IN_LANES(ig_fit_i0, t));
  far /= ig_sqrt(size);
  if (order) near *= x / 2, far = ig_copysign(far, x);
  return ig_select(size < 8, scaled ? near * growth : near, scaled ? far : far * growth);
}

IG_INLINE ig_vec ig_bessel_i0_f64(ig_vec x) { return ig_bessel_i_in_lanes(0, x, 0); }
IG_INLINE ig_vec ig_bessel_i1_f64(ig_vec x) { return ig_bessel_i_in_lanes(1, x, 0); }
IG_INLINE ig_vec ig_bessel_i0e_f64(ig_vec x) { return ig_bessel_i_in_lanes(0, x, 1); }
IG_INLINE ig_vec ig_bessel_i1e_f64(ig_vec x) { return ig_bessel_i_in_lanes(1, x, 1); }

#undef IG_REAL_BITS
#define IG_REAL_BITS 32

#define IG_DEFINE_NARROWED(name)                                     \
  IG_INLINE ig_vec ig_##name##_f32(ig_vec x) {                       \
    return ig_narrow_floats(ig_##name##_f64(ig_widen_floats(x, 0)),  \
                            ig_##name##_f64(ig_widen_floats(x, 1))); \
  }

IG_DEFINE_NARROWED(erfinv)
IG_DEFINE_NARROWED(ndtri)
IG_DEFINE_NARROWED(bessel_i0)
IG_DEFINE_NARROWED(bessel_i1)
IG_DEFINE_NARROWED(bessel_i0e)
IG_DEFINE_NARROWED(bessel_i1e)
#undef IG_DEFINE_NARROWED

/* Magnitudes sort like their bit patterns. A step from zero takes the goal's sign. */
#define IG_DEFINE_NEXTAFTER(t)                                                                \
  IG_INLINE ig_vec_##t ig_nextafter_##t(ig_vec_##t x, ig_vec_##t goal) {                      \
    ig_bits_##t bits = (ig_bits_##t)ig_select_##t(x == 0, ig_copysign_##t(x, goal), x);       \
    ig_bits_##t grows = (ig_bits_##t)((x == 0) | ((x < goal) == (x > 0)));                    \
    ig_vec_##t next = ig_select_##t(x == goal, goal, (ig_vec_##t)(bits - (grows | 1)));       \
    return ig_select_##t((x != x) | (goal != goal), x + goal, next);                          \
  }

IG_DEFINE_NEXTAFTER(f32)
IG_DEFINE_NEXTAFTER(f64)
#undef IG_DEFINE_NEXTAFTER
