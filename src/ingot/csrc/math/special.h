/* Special functions, in double. They use only C99's libm, and none of it that writes a global. */
#pragma once

#include "libm.h"

#include "scalar.h"
#include "special_fits.h"

#define IG_ROUNDING 0x1p-54 /* A term this much smaller than its sum does not change it. */

#define IG_POWER_SUM(terms, t) ig_power_sum(terms, sizeof(terms) / sizeof *(terms), t)

/* Evaluates a polynomial by Horner's rule. The highest power comes first. */
IG_SCALAR double ig_power_sum(const double *terms, int count, double t) {
  double sum = terms[0];
  for (int k = 1; k < count; k++) sum = sum * t + terms[k];
  return sum;
}

#include "special_bessel.h"
#include "special_gamma.h"

/* Error functions. */

IG_SCALAR double ig_erfcx(double x) {
  double scale = 1 / (fabs(x) + 4), right = scale * IG_POWER_SUM(ig_fit_erfcx, 1 - 8 * scale);
  return x < 0 ? 2 * exp(x * x) - right : right;
}

/* `rest` is 1 - y^2, which the caller can compute without cancellation. */
IG_SCALAR double ig_invert_erf(double y, double rest) {
  if (rest <= 0) return rest == 0 ? y * INFINITY : NAN;
  double w = -log(rest);
  if (w < 6) return y * IG_POWER_SUM(ig_fit_erfinv, w / 3 - 1);
  if (w < 36) return y * IG_POWER_SUM(ig_fit_erfinv_flank, (sqrt(w) - 4.2) / 1.8);
  return y * sqrt(w) * IG_POWER_SUM(ig_fit_erfinv_tail, (log(w) - 5.1) / 1.6);
}

IG_SCALAR double ig_erfinv(double y) { return ig_invert_erf(y, (1 - y) * (1 + y)); }

IG_SCALAR double ig_ndtri(double p) {
  return sqrt(2.) * ig_invert_erf(2 * p - 1, 4 * p * (1 - p));
}

/* Orthogonal polynomials. The degree is truncated, and one that is negative or NaN gives 0. */

/* The four kinds of Chebyshev polynomial differ only in `linear`, their value for degree 1. */
IG_SCALAR double ig_chebyshev(double x, double degree, double linear) {
  int64_t n = ig_to_int64(degree);
  if (n <= 0) return n == 0;
  if (fabs(x) == 1) return (n % 2 ? x : 1) * (1 + n * (linear * x - 1));
  if (fabs(x) < 1 && n > 64) {
    double angle = acos(x);
    return cos(n * angle) + (linear - x) * sin(n * angle) / sin(angle);
  }
  double before = 1, value = linear;
  for (int64_t k = 1; k < n && value == value; k++) {
    double next = 2 * x * value - before;
    before = value, value = next;
  }
  return value;
}

/* Defines a family by its value for degree k + 1, given `value` for k and `before` for k - 1. */
#define IG_DEFINE_RECURRENCE(name, step)                \
  IG_SCALAR double ig_##name(double x, double degree) { \
    int64_t n = ig_to_int64(degree);                    \
    double before = 0, value = n >= 0;                  \
    for (int64_t k = 0; k < n && value == value; k++) { \
      double next = step;                               \
      before = value, value = next;                     \
    }                                                   \
    return value;                                       \
  }

IG_DEFINE_RECURRENCE(hermite_h, 2 * (x * value - k * before))
IG_DEFINE_RECURRENCE(hermite_he, (x * value - k * before))
IG_DEFINE_RECURRENCE(laguerre, ((2 * k + 1 - x) * value - k * before) / (k + 1))
IG_DEFINE_RECURRENCE(legendre, ((2 * k + 1) * x * value - k * before) / (k + 1))
#undef IG_DEFINE_RECURRENCE

/* Decomposing numbers. */

IG_SCALAR double ig_mantissa(double x) {
  int exponent;
  return frexp(x, &exponent);
}

/* C leaves the exponent unspecified for infinities and NaN; here it is 0. */
IG_SCALAR double ig_exponent(double x) {
  int exponent = 0;
  if (isfinite(x)) (void)frexp(x, &exponent);
  return exponent;
}

IG_SCALAR uint64_t ig_magnitude(int64_t x) { return x < 0 ? -(uint64_t)x : (uint64_t)x; }

IG_SCALAR uint64_t ig_gcd(uint64_t a, uint64_t b) {
  while (b) {
    uint64_t rest = a % b;
    a = b, b = rest;
  }
  return a;
}
