/* Bessel functions of order 0 and 1, and Airy's function: a part of special.h.
   Each is a power series near 0, and beyond that its asymptotic form times a fitted polynomial. */
#pragma once

#define IG_EULER 0.57721566490153286061

#define IG_BY_ORDER(fit, order, t) ((order) ? IG_POWER_SUM(fit##1, t) : IG_POWER_SUM(fit##0, t))

typedef struct {
  double regular;  /* J or I. */
  double harmonic; /* The same with each term weighted by harmonic numbers, as Y and K need it. */
} ig_bessel_sums;

/* `sign` is -1 for J and Y, and 1 for I and K. */
IG_SCALAR ig_bessel_sums ig_bessel_series(int order, double x, double sign) {
  double term = order ? x / 2 : 1, weight = order / 2., small = IG_ROUNDING * fabs(term);
  ig_bessel_sums sums = {term, term * weight};
  for (double k = 1; fabs(term) > small; k++) {
    double inverse = 1 / (k * (k + order));
    term *= sign * x * x / 4 * inverse;
    weight += (k + order / 2.) * inverse;
    sums.regular += term;
    sums.harmonic += term * weight;
  }
  return sums;
}

/* The logarithmic series that Y and K share near 0. */
IG_SCALAR double ig_bessel_singular(int order, double x, double sign) {
  if (x <= 0) return x == 0 ? -INFINITY : NAN;
  ig_bessel_sums sums = ig_bessel_series(order, x, sign);
  double sum = (log(x) + (IG_EULER - log(2.))) * sums.regular - sums.harmonic;
  return order ? -sign * sum - 1 / x : sum;
}

/* sqrt(2) (p cos(a) - q sin(a)), for a = x - pi/4 - turns pi/2. Subtracting from a large x would
   round, so the sine and cosine are rotated instead. */
IG_SCALAR double ig_wave(double p, double q, double x, int turns) {
  double cosine = cos(x) + sin(x), sine = sin(x) - cos(x);
  if (turns == 1) return p * sine + q * cosine;
  return (p * cosine - q * sine) * (turns ? -1 : 1);
}

/* J, or Y if `second` is 1, for x >= 4, by Hankel's asymptotic form. */
IG_SCALAR double ig_bessel_far(int order, double x, int second) {
  double t = 32 / (x * x) - 1;
  double p = IG_BY_ORDER(ig_fit_p, order, t), q = IG_BY_ORDER(ig_fit_q, order, t) / x;
  return ig_wave(p, q, x, order + second) / sqrt(x) / sqrt(IG_PI);
}

IG_SCALAR double ig_bessel_j(int order, double x) {
  if (fabs(x) < 4) return ig_bessel_series(order, x, -1).regular;
  return ig_bessel_far(order, fabs(x), 0) * (order && x < 0 ? -1 : 1);
}

IG_SCALAR double ig_bessel_y(int order, double x) {
  return x < 4 ? 2 / IG_PI * ig_bessel_singular(order, x, -1) : ig_bessel_far(order, x, 1);
}

/* The modified Bessel function I; if `scaled`, times exp(-|x|). */
IG_SCALAR double ig_bessel_i(int order, double x, int scaled) {
  double size = fabs(x);
  if (size < 8) return ig_bessel_series(order, x, 1).regular * (scaled ? exp(-size) : 1);
  double far = IG_BY_ORDER(ig_fit_i, order, 16 / size - 1) / sqrt(size);
  return (order ? copysign(far, x) : far) * (scaled ? 1 : exp(size));
}

/* The modified Bessel function K; if `scaled`, times exp(x). */
IG_SCALAR double ig_bessel_k(int order, double x, int scaled) {
  if (x < 2) return -ig_bessel_singular(order, x, 1) * (scaled ? exp(x) : 1);
  return IG_BY_ORDER(ig_fit_k, order, 4 / x - 1) / sqrt(x) * (scaled ? 1 : exp(-x));
}

/* Away from 0 it is a Bessel function of order 1/3 in z. */
IG_SCALAR double ig_airy_ai(double x) {
  if (isinf(x)) return NAN;
  double root = sqrt(fabs(x)), z = 2 * fabs(x) * root / 3;
  if (x > 0 && z >= 2)
    return IG_POWER_SUM(ig_fit_k_third, 4 / z - 1) * exp(-z) / (IG_PI * sqrt(2 * root));
  if (x < 0 && z >= 4) {
    double t = 32 / (z * z) - 1;
    double p = IG_POWER_SUM(ig_fit_p_third, t), q = IG_POWER_SUM(ig_fit_q_third, t) / z;
    return ig_wave(p, q, z, 0) / sqrt(2 * IG_PI * root);
  }
  /* The value and the slope at 0 start two series, which the equation y'' = x y continues. */
  double level = 0.35502805388781723926, slope = -0.25881940379280679841 * x, sum = level + slope;
  for (int k = 3; k <= 48; k += 3) {
    level *= x * x * x / (k * (k - 1));
    slope *= x * x * x / (k * (k + 1));
    sum += level + slope;
  }
  return sum;
}
