/* The gamma function and its relatives: a part of special.h. */
#pragma once

#define IG_ASYMPTOTIC 10 /* From here on, eight terms of a series in Bernoulli numbers will do. */

/* The Bernoulli numbers B(16), B(14) down to B(2), each divided by `divisor` of its index. */
#define IG_BERNOULLI(divisor)                                                              \
  {-3617. / 510 / divisor(16), 7. / 6 / divisor(14), -691. / 2730 / divisor(12),           \
   5. / 66 / divisor(10),      -1. / 30 / divisor(8), 1. / 42 / divisor(6),                \
   -1. / 30 / divisor(4),      1. / 6 / divisor(2)}
#define IG_INDEX(k) (k)
#define IG_INDEX_PAIR(k) ((k) * ((k) - 1))

/* What Stirling's formula leaves out of lgamma. */
IG_SCALAR double ig_stirling_rest(double x) {
  static const double terms[] = IG_BERNOULLI(IG_INDEX_PAIR);
  return IG_POWER_SUM(terms, 1 / (x * x)) / x;
}

/* lgamma(2 + x), for x within a half of 0. */
IG_SCALAR double ig_lgamma_2p(double x) { return x * IG_POWER_SUM(ig_fit_lgamma, 2 * x); }

IG_SCALAR double ig_lgamma_1p(double x) { return ig_lgamma_2p(x) - log1p(x); }

/* lgamma(x), for x >= -1/2. */
IG_SCALAR double ig_lgamma_right(double x) {
  if (x >= IG_ASYMPTOTIC)
    return (x - 0.5) * (log(x) - 1) + (log(2 * IG_PI) - 1) / 2 + ig_stirling_rest(x);
  if (x < 0.5) return ig_lgamma_1p(x) - log(fabs(x));
  if (x < 1.5) return ig_lgamma_1p(x - 1);
  double product = 1;
  while (x > 2.5) product *= --x;
  return ig_lgamma_2p(x - 2) + log(product);
}

IG_SCALAR double ig_lgamma(double x) {
  if (isinf(x)) return INFINITY;
  if (!(x < -0.5)) return ig_lgamma_right(x);
  return -log(fabs(sin(IG_PI * (x - rint(x))) / IG_PI * x)) - ig_lgamma_right(-x);
}

IG_SCALAR double ig_digamma(double x) {
  static const double terms[] = IG_BERNOULLI(IG_INDEX);
  double sum = 0;
  if (x < 0) {
    if (x == rint(x)) return NAN;
    sum = -IG_PI / tan(IG_PI * (x - rint(x)));
    x = 1 - x;
  }
  for (; x < IG_ASYMPTOTIC; x++) sum -= 1 / x;
  double square = 1 / (x * x);
  return sum + (log(x) - 0.5 / x - square * IG_POWER_SUM(terms, square));
}

/* q^-s. The orders of polygamma are small integers, for which a product is far faster. */
IG_SCALAR double ig_inverse_power(double q, double s) {
  if (s == 2 || s == 3 || s == 4) return 1 / (q * q * (s == 2 ? 1 : s == 3 ? q : q * q));
  return pow(q, -s);
}

/* Hurwitz's zeta function for positive q: the first terms, then the Euler-Maclaurin formula. */
IG_SCALAR double ig_zeta_right(double s, double q) {
  static const double terms[] = IG_BERNOULLI(IG_INDEX);
  double sum = 0, term = ig_inverse_power(q, s);
  for (; q < IG_ASYMPTOTIC + 2 * s; term = ig_inverse_power(++q, s)) {
    sum += term;
    if (!(term > IG_ROUNDING * sum)) return sum;
  }
  double tail = 0.5, factor = s / q;
  for (int k = 1; k <= 8; k++) {
    tail += terms[8 - k] * factor;
    factor *= (s + 2 * k - 1) / (2 * k * q) * ((s + 2 * k) / ((2 * k + 1) * q));
  }
  return sum + (pow(q, 1 - s) / (s - 1) + term * tail);
}

IG_SCALAR double ig_zeta(double s, double q) {
  if (s <= 1) return s == 1 ? INFINITY : NAN;
  if (!(q <= 0)) return ig_zeta_right(s, q);
  if (q == floor(q)) return INFINITY;
  if (s != floor(s)) return NAN;
  /* The terms left of 0, however many, are the difference of two series that run right. */
  double sign = fmod(s, 2) == 1 ? -1 : 1;
  double both_ways = ig_zeta_right(s, q - floor(q)) + sign * ig_zeta_right(s, ceil(q) - q);
  return both_ways - sign * ig_zeta_right(s, 1 - q);
}

/* The order is at least 1. */
IG_SCALAR double ig_polygamma(double order, double x) {
  double factor = -1;
  for (int k = 1; k <= order && isfinite(factor); k++) factor *= -k;
  return factor * ig_zeta(order + 1, x);
}

/* Incomplete gamma functions. */

/* u - log(1 + u) for u = x / a - 1. Near 0 it comes from the series of atanh(u / (2 + u)). */
IG_SCALAR double ig_gamma_deviance(double a, double x) {
  double u = (x - a) / a;
  if (fabs(u) > 0.5) return u - log(x / a);
  double z = u / (2 + u), sum = 0;
  for (int k = 35; k > 1; k -= 2) sum = (sum + 1. / k) * z * z;
  return z * (u - 2 * sum);
}

/* The Poisson density: x^a exp(-x) / gamma(a + 1). */
IG_SCALAR double ig_poisson(double a, double x) {
  if (a < IG_ASYMPTOTIC) return exp(a * log(x) - x - ig_lgamma_right(a + 1));
  return exp(-a * ig_gamma_deviance(a, x) - ig_stirling_rest(a)) / sqrt(2 * IG_PI * a);
}

/* Temme's expansion, for a so large that the series would take thousands of terms. */
IG_SCALAR double ig_igamma_large(double a, double x, int upper) {
  static const double first[] = {1. / 25515, -139. / 777600, 1. / 2835, 1. / 864,
                                 -2. / 135,  1. / 12,        -1. / 3};
  static const double second[] = {-77. / 77760, 1. / 378, -1. / 288, -1. / 540};
  double deviance = ig_gamma_deviance(a, x), density = exp(-a * deviance);
  if (density == 0) return upper == (x < a);
  double eta = copysign(sqrt(2 * deviance), x - a), side = upper ? 1 : -1;
  double series = IG_POWER_SUM(first, eta) + (IG_POWER_SUM(second, eta) + 25. / 6048 / a) / a;
  return erfc(side * eta * sqrt(a / 2)) / 2 + side * density * series / sqrt(2 * IG_PI * a);
}

/* The upper function for small a and x, where it is too small to be had from the lower. */
IG_SCALAR double ig_igammac_small(double a, double x) {
  double exponent = a * log(x) - ig_lgamma_1p(a), term = 1, sum = 0;
  for (int k = 1; k < 24; k++) sum += (term *= -x / k) / (a + k);
  return -expm1(exponent) - exp(exponent) * a * sum;
}

/* Legendre's continued fraction for the upper function, summed as the steps between convergents. */
IG_SCALAR double ig_igammac_fraction(double a, double x) {
  double ratio = 1 / (x - a + 1), step = ratio, sum = step;
  for (double k = 1; fabs(step) > IG_ROUNDING * sum; k++) {
    double part = k * (k - a) * ratio;
    ratio = 1 / (x - a + 2 * k + 1 - part);
    sum += step *= part * ratio;
  }
  return a * ig_poisson(a, x) * sum;
}

/* Regularized, so that the lower and the upper function add up to 1. */
IG_SCALAR double ig_igamma(double a, double x, int upper) {
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || isinf(a)))) return NAN;
  if (a == 0 || isinf(x)) return !upper;
  if (x == 0 || isinf(a)) return upper;
  if (a > 1e5) return ig_igamma_large(a, x, upper);
  if (x > a + 1) {
    double rest = ig_igammac_fraction(a, x);
    return upper ? rest : 1 - rest;
  }
  if (upper && a < 0.5) return ig_igammac_small(a, x);
  double term = 1, sum = 1;
  for (int k = 1; term > IG_ROUNDING * sum; k++) sum += term *= x / (a + k);
  double lower = fmin(ig_poisson(a, x) * sum, 1);
  return upper ? 1 - lower : lower;
}
