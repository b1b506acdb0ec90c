/* `math_errors COUNT` prints the largest error in ULP of each function of vmath.h, for both types,
   on all pairs of special values and on COUNT random ones. The reference is libm in long double. */
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmath_wide.h"

static uint64_t random_bits(void) {
  static uint64_t state = 1;
  uint64_t x = state += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static double between(double low, double high) {
  return low + (high - low) * (random_bits() >> 11) * 0x1p-53;
}

static double random_operand(int exponents) {
  double sign = random_bits() & 1 ? 1 : -1;
  switch (random_bits() % 8) {
    case 0: return sign * ldexp(between(1, 2), between(-exponents - 52, exponents));
    case 1: return sign * (1 + ldexp(between(-1, 1), between(-52, 0)));
    case 2: return sign * between(0, exponents * 0.75);
    case 3: return sign * floor(between(0, 40)) / 2;
    case 4: return floor(between(0, 1e6)) * (M_PI / 2);
    default: return sign * ldexp(between(1, 2), between(-6, 5));
  }
}

static const double SIZES[] = {0,       5e-324, 1e-310, DBL_MIN, 1e-45, 1e-40,   FLT_MIN, 1e-20,
                               0.5,     1,      2,      3,       89.2,  710.2,   0x1p24,  0x1p53,
                               1e30,    1e200,  FLT_MAX, DBL_MAX, INFINITY, NAN};
enum { SPECIALS = 2 * sizeof SIZES / sizeof *SIZES };

static double special(long number) { return (number & 1 ? -1 : 1) * SIZES[number % SPECIALS / 2]; }

/* Infinity counts as the number after the largest, so a wrong overflow is a large error. */
static double error_in_ulp(long double actual, long double exact, int digits, int exponents) {
  if (isnan(actual) || isnan(exact)) return isnan(actual) && isnan(exact) ? 0 : INFINITY;
  if (!signbit(actual) != !signbit(exact)) return INFINITY;
  if (exact == 0 || isinf(exact)) return actual == exact ? 0 : INFINITY;
  long double limit = ldexpl(1, exponents), size = fminl(fabsl(exact), limit);
  int exponent = size ? ilogbl(size) : -exponents;
  exponent = exponent < 2 - exponents ? 2 - exponents : exponent - (exponent == exponents);
  return fabsl(fminl(fabsl(actual), limit) - size) / ldexpl(1, exponent - digits + 1);
}

static long double sigmoidl(long double x) { return 1 / (1 + expl(-x)); }

#define MEASURE(name, type, real, prefix, call, exact)                                     \
  {                                                                                        \
    enum { LANES = IG_VECTOR_BYTES / sizeof(real) };                                       \
    double worst = 0, worst_x = 0, worst_y = 0;                                            \
    for (long first = 0; first < SPECIALS * SPECIALS + count; first += LANES) {            \
      ig_vec_##type xs = {0}, ys = {0};                                                    \
      for (long at = first; at < first + LANES; at++) {                                    \
        int is_special = at < SPECIALS * SPECIALS;                                         \
        xs[at - first] = is_special ? special(at) : random_operand(prefix##_MAX_EXP);      \
        ys[at - first] =                                                                   \
            is_special ? special(at / SPECIALS) : random_operand(prefix##_MAX_EXP);        \
      }                                                                                    \
      ig_vec_##type results = call;                                                        \
      for (int lane = 0; lane < LANES; lane++) {                                           \
        real x = xs[lane], y = ys[lane];                                                   \
        double error =                                                                     \
            error_in_ulp(results[lane], exact, prefix##_MANT_DIG, prefix##_MAX_EXP);       \
        if (error > worst) worst = error, worst_x = x, worst_y = y;                        \
      }                                                                                    \
    }                                                                                      \
    printf(#name " " #type " %.4f %.17g %.17g\n", worst, worst_x, worst_y);                \
  }

#define UNARY(name)                                                \
  MEASURE(name, f32, float, FLT, ig_##name##_f32(xs), name##l(x))  \
  MEASURE(name, f64, double, DBL, ig_##name##_f64(xs), name##l(x))
#define BINARY(name)                                                      \
  MEASURE(name, f32, float, FLT, ig_##name##_f32(xs, ys), name##l(x, y))  \
  MEASURE(name, f64, double, DBL, ig_##name##_f64(xs, ys), name##l(x, y))
#define LIKE_SCALAR(name)                                                              \
  MEASURE(name, f32, float, FLT, ig_##name##_f32(xs, ys), ig_##name##_float32(x, y))   \
  MEASURE(name, f64, double, DBL, ig_##name##_f64(xs, ys), ig_##name##_float64(x, y))

int main(int argument_count, char **arguments) {
  if (argument_count != 2) return 2;
  long count = atol(arguments[1]);
  UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
  UNARY(sigmoid) UNARY(tanh) UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
  UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc)
  UNARY(floor) UNARY(ceil) UNARY(trunc)
  BINARY(atan2) BINARY(hypot) BINARY(pow) BINARY(fmod)
  LIKE_SCALAR(remainder) LIKE_SCALAR(floor_divide)
  MEASURE(lgamma, f32, float, FLT, ig_lgamma_f32(xs), lgammal(x))
  return 0;
}
