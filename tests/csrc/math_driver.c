/* Runs the functions of simd.h, vmath.h and scalar.h for the tests.

   math_driver NAME                 applies one function to the records on standard input
   math_driver NAME LOW HIGH STEP   prints the largest error in ULP, and its input, over every
                                    STEPth float32 of either sign with a size from LOW to HIGH */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "scalar.h"
#include "vmath_wide.h"

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

#define ig_lgamma ig_lgamma_f32
#define ELEMENTARY(f)                                                                              \
  f(exp) f(exp2) f(expm1) f(log) f(log2) f(log10) f(log1p) f(tanh) f(sigmoid) f(erf) f(sin) f(cos) \
  f(sinh) f(cosh) f(asinh) f(acosh) f(atanh) f(tan) f(atan) f(asin) f(acos) f(erfc) f(lgamma)
#define EXACT(f) \
  f(abs) f(sqrt) f(floor) f(ceil) f(trunc) f(round) f(round_float16) f(round_bfloat16)

#define DEFINE(name) static ig_vec call_##name(ig_vec x) { return ig_##name(x); }
ELEMENTARY(DEFINE)
EXACT(DEFINE)

typedef struct {
  const char *name;
  ig_vec (*call)(ig_vec);
  double (*reference)(double);
} unary;

#define WITH_REFERENCE(name) {#name, call_##name, name},
#define ALONE(name) {#name, call_##name, NULL},
static const unary UNARY[] = {ELEMENTARY(WITH_REFERENCE) EXACT(ALONE)};

/* Infinity counts as the number after the largest float, so a wrong overflow is a large error. */
static double error_in_ulp(float actual, double expected) {
  if (isnan(actual) || isnan(expected)) return isnan(actual) && isnan(expected) ? 0 : INFINITY;
  if (!signbit(actual) != !signbit(expected)) return INFINITY;
  double got = isinf(actual) ? 0x1p128 : fabsf(actual);
  double size = fabs(expected) < 0x1p128 ? fabs(expected) : 0x1p128;
  /* The power of two at or below the size, within the range of normal floats. */
  double power = size < 0x1p-126 ? 0x1p-126 : size > 0x1p127 ? 0x1p127 : size;
  uint64_t bits;
  memcpy(&bits, &power, sizeof bits);
  bits &= UINT64_MAX << 52;
  memcpy(&power, &bits, sizeof bits);
  return fabs(got - size) * 0x1p23 / power;
}

static void sweep(const unary *function, float low, float high, uint32_t step) {
  double worst = 0;
  float worst_input = 0;
  uint64_t last = isinf(high) ? INT32_MAX : ig_float_to_bits(high); /* NaNs come after infinity. */
  ig_bits lanes = (ig_bits)ig_lane_numbers(), offsets = (lanes >> 1) * step + (lanes << 31);
  for (uint64_t bits = ig_float_to_bits(low); bits <= last; bits += (uint64_t)step * IG_LANES / 2) {
    ig_vec x = (ig_vec)((uint32_t)bits + offsets);
    ig_vec y = function->call(x);
    for (int lane = 0; lane < IG_LANES; lane++) {
      double error = error_in_ulp(y[lane], function->reference(x[lane]));
      if (error > worst) worst = error, worst_input = x[lane];
    }
  }
  printf("%.4f %.9g\n", worst, worst_input);
}

#define READ(x) (fread(&x, sizeof x, 1, stdin) == 1)
#define WRITE(x) fwrite(&x, sizeof x, 1, stdout)

static void apply(const unary *function) {
  float lanes[IG_LANES] = {0};
  for (size_t count; (count = fread(lanes, sizeof *lanes, IG_LANES, stdin));) {
    ig_store(lanes, function->call(ig_load(lanes)));
    fwrite(lanes, sizeof *lanes, count, stdout);
  }
}

/* Reads records of `arity` arguments, as `x`, and writes `result` for each. */
#define CASE(label, type, arity, result)     \
  if (!strcmp(name, label)) {                \
    for (type x[arity]; READ(x);) {          \
      __auto_type y = result;                \
      WRITE(y);                              \
    }                                        \
    return 0;                                \
  }
#define SCALAR(name, type) CASE(#name, type, 2, ig_##name(x[0], x[1]))
#define VECTOR(name) CASE(#name, float, 2, ig_##name(ig_splat(x[0]), ig_splat(x[1]))[IG_LANES - 1])

static uint16_t store_float16(float x) {
  uint16_t code;
  ig_store_float16(&code, 1, ig_splat(x), 1);
  return code;
}

static uint16_t store_bfloat16(float x) {
  uint16_t code;
  ig_store_bfloat16(&code, 1, ig_splat(x), 1);
  return code;
}

static int apply_to_records(const char *name) {
  VECTOR(max) VECTOR(min) VECTOR(max_raw) VECTOR(min_raw) VECTOR(copysign)
  SCALAR(floor_divide_float32, float) SCALAR(remainder_float32, float)
  SCALAR(floor_divide_float64, double) SCALAR(remainder_float64, double)
  SCALAR(floor_divide_int64, int64_t) SCALAR(remainder_int64, int64_t)
  SCALAR(trunc_divide_int64, int64_t) SCALAR(fmod_int64, int64_t) SCALAR(power_int64, int64_t)
  SCALAR(floor_div, int64_t) SCALAR(smaller, int64_t) SCALAR(larger, int64_t)
  CASE("to_int64", double, 1, ig_to_int64(*x))
  CASE("to_float16", float, 1, ig_to_float16(*x))
  CASE("to_bfloat16", float, 1, ig_to_bfloat16(*x))
  CASE("store_float16", float, 1, store_float16(*x))
  CASE("store_bfloat16", float, 1, store_bfloat16(*x))
  CASE("from_float16", uint16_t, 1, ig_from_float16(*x))
  CASE("from_bfloat16", uint16_t, 1, ig_from_bfloat16(*x))
  CASE("load_float16", uint16_t, 1, ig_load_float16(x, 1)[0])
  CASE("load_bfloat16", uint16_t, 1, ig_load_bfloat16(x, 1)[0])
  fprintf(stderr, "no function is called %s\n", name);
  return 2;
}

int main(int count, char **arguments) {
  if (count != 2 && count != 5) return 2;
  for (const unary *function = UNARY; function < UNARY + sizeof UNARY / sizeof *UNARY; function++) {
    if (strcmp(function->name, arguments[1])) continue;
    if (count == 2) apply(function);
    else sweep(function, atof(arguments[2]), atof(arguments[3]), atoi(arguments[4]));
    return 0;
  }
  return apply_to_records(arguments[1]);
}
