/* Elementary functions on vectors of float32 or float64.

   A lane's result depends on that lane alone. NaN, infinities, signed zeros, subnormals and
   overflow are as in C99; errno and the exception flags mean nothing. Each function states its
   largest error on any target, in units in the last place (ULP) of the true result.
   The bounds hold for both types. */
#pragma once

#include "scalar.h"
#include "simd.h"
#include "vmath_fits.h"

#define IG_LN2 ((ig_real)0.69314718055994530942)
#define IG_LOG2E ((ig_real)1.44269504088896340736)
#define IG_LN2_HEAD IG_FOR_REAL(0x1.62e4p-1f, 0x1.62e42feep-1)
#define IG_LN2_TAIL IG_FOR_REAL(0x1.7f7d1cp-20f, 0x1.a39ef35793c76p-33)

/* Where exp has underflowed, and where it has overflowed. */
#define IG_EXP_LOW IG_FOR_REAL(-104, -746)
#define IG_EXP_HIGH IG_FOR_REAL(89, 710)
/* Larger angles need more digits of pi for their range reduction, and go to libm. */
#define IG_MAX_ANGLE IG_FOR_REAL(0x1p17f, 0x1p20)

/* Adding this rounds to a whole number n, and leaves the biased exponent of 2^n in the low bits.
   Such a sum is called `shifted`. */
#define IG_SHIFT (1.5f * IG_WHOLE + IG_BIAS)

/* Evaluates a polynomial of vmath_fits.h. */
#define IG_POLYNOMIAL(x, name) IG_WITH_TERMS(x, IG_TYPED(IG_FIT_##name))
#define IG_WITH_TERMS(x, ...) \
  ig_horner(x, (const ig_real[]){__VA_ARGS__}, sizeof((ig_real[]){__VA_ARGS__}) / sizeof(ig_real))

#define ig_acos IG_TYPED(ig_acos)
#define ig_acosh IG_TYPED(ig_acosh)
#define ig_add_scaled IG_TYPED(ig_add_scaled)
#define ig_angle IG_TYPED(ig_angle)
#define ig_area IG_TYPED(ig_area)
#define ig_asin IG_TYPED(ig_asin)
#define ig_asinh IG_TYPED(ig_asinh)
#define ig_atan IG_TYPED(ig_atan)
#define ig_atan2 IG_TYPED(ig_atan2)
#define ig_atanh IG_TYPED(ig_atanh)
#define ig_clamp_between IG_TYPED(ig_clamp_between)
#define ig_cos IG_TYPED(ig_cos)
#define ig_cosh IG_TYPED(ig_cosh)
#define ig_erf IG_TYPED(ig_erf)
#define ig_erfc IG_TYPED(ig_erfc)
#define ig_erfc_of_size IG_TYPED(ig_erfc_of_size)
#define ig_exp IG_TYPED(ig_exp)
#define ig_exp2 IG_TYPED(ig_exp2)
#define ig_exp_in_range IG_TYPED(ig_exp_in_range)
#define ig_expm1 IG_TYPED(ig_expm1)
#define ig_expm1_reduced IG_TYPED(ig_expm1_reduced)
#define ig_finish_power IG_TYPED(ig_finish_power)
#define ig_floor_divide IG_TYPED(ig_floor_divide)
#define ig_fmod IG_TYPED(ig_fmod)
#define ig_fmod_by_lanes IG_TYPED(ig_fmod_by_lanes)
#define ig_from_small_integers IG_TYPED(ig_from_small_integers)
#define ig_half_arc IG_TYPED(ig_half_arc)
#define ig_half_exp IG_TYPED(ig_half_exp)
#define ig_horner IG_TYPED(ig_horner)
#define ig_hypot IG_TYPED(ig_hypot)
#define ig_log IG_TYPED(ig_log)
#define ig_log10 IG_TYPED(ig_log10)
#define ig_log1p IG_TYPED(ig_log1p)
#define ig_log2 IG_TYPED(ig_log2)
#define ig_log_parts IG_TYPED(ig_log_parts)
#define ig_power_of_two IG_TYPED(ig_power_of_two)
#define ig_redo_large_angles IG_TYPED(ig_redo_large_angles)
#define ig_reduce_angle IG_TYPED(ig_reduce_angle)
#define ig_remainder IG_TYPED(ig_remainder)
#define ig_scale_by_power IG_TYPED(ig_scale_by_power)
#define ig_sigmoid IG_TYPED(ig_sigmoid)
#define ig_sin IG_TYPED(ig_sin)
#define ig_sin_in_quadrant IG_TYPED(ig_sin_in_quadrant)
#define ig_sinh IG_TYPED(ig_sinh)
#define ig_split_exponent IG_TYPED(ig_split_exponent)
#define ig_subtract_ln2s IG_TYPED(ig_subtract_ln2s)
#define ig_tan IG_TYPED(ig_tan)
#define ig_tanh IG_TYPED(ig_tanh)
#define ig_times_sign IG_TYPED(ig_times_sign)

#include "vmath_elementary.h"
#include "vmath_derived.h"
