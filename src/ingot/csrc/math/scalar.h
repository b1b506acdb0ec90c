/* Scalar operations that C lacks, or defines otherwise than PyTorch does on the CPU. */
#pragma once

#include <stdint.h>

#define IG_SCALAR static inline __attribute__((unused))
#define IG_TRIVIAL IG_SCALAR __attribute__((always_inline)) /* Inlined even into cold code. */

#define IG_PI 3.14159265358979323846

/* Sizes and indices. */

IG_TRIVIAL int64_t ig_smaller(int64_t a, int64_t b) { return a < b ? a : b; }
IG_TRIVIAL int64_t ig_larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* In both, `b` is positive. In the second, `a` is not negative. */
IG_SCALAR int64_t ig_floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
IG_TRIVIAL int64_t ig_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Divides `*number` by `size`, and returns the remainder. Easy cases skip the slow division. */
IG_SCALAR int64_t ig_split_digit(int64_t *number, int64_t size) {
  if (size == 1) return 0;
  int64_t whole = *number;
  *number = whole < size ? 0 : whole / size;
  return whole - *number * size;
}

/* Narrow floats. Conversions round to nearest, ties to even. */

IG_SCALAR uint32_t ig_float_to_bits(float x) {
  uint32_t bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  return bits;
}

IG_SCALAR float ig_float_from_bits(uint32_t bits) {
  float x;
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

#ifndef IG_HAS_FLOAT16
/* float16 has 13 bits less of fraction than float32, and an exponent bias that is 112 less. */
IG_SCALAR float ig_from_float16(uint16_t code) {
  uint32_t size = code & 0x7fffu, bits = (size << 13) + (112u << 23);
  if (size >= 0x7c00) bits |= 0x7f800000;
  if (size < 0x400) bits = ig_float_to_bits((float)size * 0x1p-24f);
  return ig_float_from_bits(bits | (code & 0x8000u) << 16);
}

IG_SCALAR uint16_t ig_to_float16(float x) {
  float size = __builtin_fabsf(x);
  uint32_t bits = ig_float_to_bits(size);
  uint32_t code = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  /* Floats just above 0.5 are spaced like float16's subnormals, so the addition rounds. */
  if (size < 0x1p-14f) code = ig_float_to_bits(size + 0.5f) - ig_float_to_bits(0.5f);
  if (size >= 0x1p16f) code = 0x7c00;
  if (x != x) code = 0x7e00;
  return (uint16_t)(code | (ig_float_to_bits(x) >> 16 & 0x8000));
}
#endif

IG_SCALAR float ig_from_bfloat16(uint16_t code) { return ig_float_from_bits((uint32_t)code << 16); }

#ifndef IG_HAS_BFLOAT16
IG_SCALAR uint16_t ig_to_bfloat16(float x) {
  uint32_t bits = ig_float_to_bits(x);
  return (uint16_t)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
#endif

/* Division as in Python: the remainder has the divisor's sign. The quotient comes from the exact
   remainder, because a / b may round up to a whole number that the true quotient is short of. */
#define IG_DEFINE_DIVISION(type, name, suffix)                                      \
  IG_SCALAR type ig_remainder_##name(type a, type b) {                              \
    type rest = __builtin_fmod##suffix(a, b);                                       \
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                    \
  }                                                                                 \
                                                                                    \
  IG_SCALAR type ig_floor_divide_##name(type a, type b) {                           \
    if (b == 0) return a / b;                                                       \
    type rest = __builtin_fmod##suffix(a, b), quotient = (a - rest) / b;            \
    if (rest != 0 && (rest < 0) != (b < 0)) quotient -= 1;                          \
    if (quotient == 0) return __builtin_copysign##suffix(0, a / b);                 \
    type whole = __builtin_floor##suffix(quotient);                                 \
    return quotient - whole > (type)0.5 ? whole + 1 : whole;                        \
  }

IG_DEFINE_DIVISION(float, float32, f)
IG_DEFINE_DIVISION(double, float64, )
#undef IG_DEFINE_DIVISION

/* Integer division. `b` is not zero. INT64_MIN / -1 wraps, where the instruction would trap. */

IG_SCALAR int64_t ig_trunc_divide_int64(int64_t a, int64_t b) {
  return b == -1 ? (int64_t)-(uint64_t)a : a / b;
}

IG_SCALAR int64_t ig_fmod_int64(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

IG_SCALAR int64_t ig_floor_divide_int64(int64_t a, int64_t b) {
  int64_t rest = ig_fmod_int64(a, b);
  return ig_trunc_divide_int64(a, b) - (rest != 0 && (rest < 0) != (b < 0));
}

IG_SCALAR int64_t ig_remainder_int64(int64_t a, int64_t b) {
  int64_t rest = ig_fmod_int64(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* Wraps on overflow. A negative exponent gives 0, unless the base is 1 or -1. */
IG_SCALAR int64_t ig_power_int64(int64_t base, int64_t exponent) {
  if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
  uint64_t power = 1, square = (uint64_t)base;
  for (; exponent > 0; exponent >>= 1, square *= square)
    if (exponent & 1) power *= square;
  return (int64_t)power;
}

/* Truncates. Where a cast is undefined, for NaN or out of range, gives INT64_MIN as x86 does. */
IG_SCALAR int64_t ig_to_int64(double x) {
  return __builtin_fabs(x) < 0x1p63 ? (int64_t)x : INT64_MIN;
}

/* A size times a float, rounded down. */
IG_SCALAR int64_t ig_scale_size(int64_t size, double factor) {
  int64_t whole = ig_to_int64(size * factor);
  return whole - (whole != INT64_MIN && (double)whole > size * factor);
}
