/* The vector headers are templates over the type of a lane: float32 or float64, as IG_REAL_BITS
   says. A name below stands for its instance for that type, such as `ig_exp` for `ig_exp_f32`. */
#pragma once

#include "simd_target.h"

#ifndef IG_REAL_BITS
#define IG_REAL_BITS 32
#endif

#define IG_WITH_BITS(name, bits) name##_f##bits
#define IG_WITH_EXPANDED_BITS(name, bits) IG_WITH_BITS(name, bits)
#define IG_TYPED(name) IG_WITH_EXPANDED_BITS(name, IG_REAL_BITS)

/* Gives its first argument for float32, and its second for float64. */
#define IG_FOR_REAL IG_TYPED(IG_FOR_REAL)
#define IG_FOR_REAL_f32(narrow, wide) narrow
#define IG_FOR_REAL_f64(narrow, wide) wide

#define IG_LANES (IG_VECTOR_BYTES * 8 / IG_REAL_BITS)
#define IG_FRACTION_BITS IG_FOR_REAL(23, 52)
#define IG_BIAS IG_FOR_REAL(127, 1023)
/* From here on every number is whole, so adding this much drops a fraction. */
#define IG_WHOLE IG_FOR_REAL(0x1p23f, 0x1p52)
#define IG_SMALLEST_NORMAL IG_FOR_REAL(0x1p-126f, 0x1p-1022)
#define IG_INFINITY ((ig_real)__builtin_inff())
#define IG_SIGN_BIT IG_FOR_REAL(INT32_MIN, INT64_MIN)

/* An initializer list of `f(0)`, `f(1)` and so on. */
#define IG_2_LANES(f) f(0), f(1)
#define IG_4_LANES(f) IG_2_LANES(f), f(2), f(3)
#define IG_8_LANES(f) IG_4_LANES(f), f(4), f(5), f(6), f(7)
#define IG_16_LANES(f) IG_8_LANES(f), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#if IG_VECTOR_BYTES == 64
#define IG_EACH_LANE(f) IG_FOR_REAL(IG_16_LANES, IG_8_LANES)(f)
#elif IG_VECTOR_BYTES == 32
#define IG_EACH_LANE(f) IG_FOR_REAL(IG_8_LANES, IG_4_LANES)(f)
#else
#define IG_EACH_LANE(f) IG_FOR_REAL(IG_4_LANES, IG_2_LANES)(f)
#endif

/* The names of x86's builtins and of libm's functions, and the operands of Arm's instructions. */
#define IG_X86(op, end) IG_FOR_REAL(__builtin_ia32_##op##ps##end, __builtin_ia32_##op##pd##end)
#define IG_LIBM(name) IG_FOR_REAL(__builtin_##name##f, __builtin_##name)
#define IG_NEON_UNARY IG_FOR_REAL(" %0.4s, %1.4s", " %0.2d, %1.2d")
#define IG_NEON_BINARY IG_NEON_UNARY IG_FOR_REAL(", %2.4s", ", %2.2d")

typedef float ig_real_f32;
typedef double ig_real_f64;

#define ig_real IG_TYPED(ig_real)
#define ig_integer IG_TYPED(ig_integer)
#define ig_vec IG_TYPED(ig_vec)
#define ig_mask IG_TYPED(ig_mask)
#define ig_bits IG_TYPED(ig_bits)
#define ig_builtin_mask IG_TYPED(ig_builtin_mask)

#define ig_abs IG_TYPED(ig_abs)
#define ig_ceil IG_TYPED(ig_ceil)
#define ig_copysign IG_TYPED(ig_copysign)
#define ig_floor IG_TYPED(ig_floor)
#define ig_fma IG_TYPED(ig_fma)
#define ig_keep_nan IG_TYPED(ig_keep_nan)
#define ig_max IG_TYPED(ig_max)
#define ig_max_raw IG_TYPED(ig_max_raw)
#define ig_min IG_TYPED(ig_min)
#define ig_min_raw IG_TYPED(ig_min_raw)
#define ig_round IG_TYPED(ig_round)
#define ig_select IG_TYPED(ig_select)
#define ig_select_integers IG_TYPED(ig_select_integers)
#define ig_splat IG_TYPED(ig_splat)
#define ig_splat_mask IG_TYPED(ig_splat_mask)
#define ig_sqrt IG_TYPED(ig_sqrt)
#define ig_trunc IG_TYPED(ig_trunc)

#define ig_all IG_TYPED(ig_all)
#define ig_any IG_TYPED(ig_any)
#define ig_first_lanes IG_TYPED(ig_first_lanes)
#define ig_lane_numbers IG_TYPED(ig_lane_numbers)
#define ig_max_lanes IG_TYPED(ig_max_lanes)
#define ig_min_lanes IG_TYPED(ig_min_lanes)
#define ig_permute IG_TYPED(ig_permute)
#define ig_permute_pair IG_TYPED(ig_permute_pair)
#define ig_product_lanes IG_TYPED(ig_product_lanes)
#define ig_shuffle_rows IG_TYPED(ig_shuffle_rows)
#define ig_sum_lanes IG_TYPED(ig_sum_lanes)
#define ig_swap_lanes IG_TYPED(ig_swap_lanes)
#define ig_transpose IG_TYPED(ig_transpose)

#define ig_aliasing_real IG_TYPED(ig_aliasing_real)
#define ig_first_bits IG_TYPED(ig_first_bits)
#define ig_load IG_TYPED(ig_load)
#define ig_load_first IG_TYPED(ig_load_first)
#define ig_load_spaced IG_TYPED(ig_load_spaced)
#define ig_load_strided IG_TYPED(ig_load_strided)
#define ig_store IG_TYPED(ig_store)
#define ig_store_first IG_TYPED(ig_store_first)
#define ig_store_strided IG_TYPED(ig_store_strided)
