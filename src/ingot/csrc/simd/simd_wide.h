/* Vectors of 64-bit elements beside those of 32 bits, for generated loops.

   All values of a loop have IG_LANES lanes, so one of 64 bits takes two registers, its halves. */
#pragma once

#include "simd.h"

#undef IG_REAL_BITS
#define IG_REAL_BITS 64
#include "simd_arithmetic.h"
#include "simd_lanes.h"
#include "simd_memory.h"
#undef IG_REAL_BITS
#define IG_REAL_BITS 32

#define IG_HALF_LANES (IG_LANES / 2)
#if IG_LANES == 16
#define IG_HALF_FROM(at) at, at + 1, at + 2, at + 3, at + 4, at + 5, at + 6, at + 7
#elif IG_LANES == 8
#define IG_HALF_FROM(at) at, at + 1, at + 2, at + 3
#else
#define IG_HALF_FROM(at) at, at + 1
#endif

/* How many of the first `count` lanes are in that half. */
IG_INLINE int ig_in_half(int count, int half) {
  count -= half * IG_HALF_LANES;
  return count < 0 ? 0 : count > IG_HALF_LANES ? IG_HALF_LANES : count;
}

IG_INLINE ig_vec_f64 ig_load_half(const void *from, int64_t stride, int count, int half) {
  if (half && count <= IG_HALF_LANES) return (ig_vec_f64){0};
  const ig_aliasing_real_f64 *start = from;
  return ig_load_strided_f64(start + half * IG_HALF_LANES * stride, stride,
                             ig_in_half(count, half));
}

IG_INLINE void ig_store_half(void *to, int64_t stride, ig_vec_f64 v, int count, int half) {
  if (half && count <= IG_HALF_LANES) return;
  ig_aliasing_real_f64 *start = to;
  ig_store_strided_f64(start + half * IG_HALF_LANES * stride, stride, v, ig_in_half(count, half));
}

typedef float ig_half_vec __attribute__((vector_size(IG_VECTOR_BYTES / 2)));
typedef int32_t ig_half_mask __attribute__((vector_size(IG_VECTOR_BYTES / 2)));

IG_INLINE ig_half_vec ig_half_of(ig_vec v, int half) {
  union { ig_vec whole; ig_half_vec halves[2]; } both = {v};
  return both.halves[half];
}

IG_INLINE ig_vec ig_join_halves(ig_half_vec low, ig_half_vec high) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(low, high, IG_HALF_FROM(0), IG_HALF_FROM(IG_HALF_LANES));
#else
  union { ig_half_vec halves[2]; ig_vec whole; } both = {{low, high}};
  return both.whole;
#endif
}

/* Conversions between the widths. gcc widens vectors piecewise, so these name the instruction. */

IG_INLINE ig_vec_f64 ig_widen_floats(ig_vec v, int half) {
#if defined(IG_AVX512)
  return __builtin_ia32_cvtps2pd512_mask(ig_half_of(v, half), (ig_vec_f64){0}, 0xff,
                                         IG_CURRENT_ROUNDING);
#elif defined(IG_AVX2) && !defined(__clang__)
  return __builtin_ia32_cvtps2pd256(ig_half_of(v, half));
#else
  return __builtin_convertvector(ig_half_of(v, half), ig_vec_f64);
#endif
}

IG_INLINE ig_vec ig_narrow_floats(ig_vec_f64 low, ig_vec_f64 high) {
  return ig_join_halves(__builtin_convertvector(low, ig_half_vec),
                        __builtin_convertvector(high, ig_half_vec));
}

/* Extends the sign, so it also widens a mask. */
IG_INLINE ig_mask_f64 ig_widen_integers(ig_mask v, int half) {
  ig_half_mask part = (ig_half_mask)ig_half_of((ig_vec)v, half);
#if defined(IG_AVX512) && !defined(__clang__)
  return (ig_mask_f64)__builtin_ia32_pmovsxdq512_mask(part, (ig_builtin_mask_f64){0}, 0xff);
#elif defined(IG_AVX2) && !defined(__clang__)
  return (ig_mask_f64)__builtin_ia32_pmovsxdq256(part);
#else
  return __builtin_convertvector(part, ig_mask_f64);
#endif
}

/* Keeps the low 32 bits of each. */
IG_INLINE ig_mask ig_narrow_integers(ig_mask_f64 low, ig_mask_f64 high) {
  return (ig_mask)ig_permute_pair((ig_vec)low, (ig_vec)high, 2 * ig_lane_numbers());
}

/* `ig_to_int64` for each lane. */
IG_INLINE ig_mask_f64 ig_truncate_wide(ig_vec_f64 x) {
  ig_vec_f64 fitting = ig_select_f64(ig_abs_f64(x) < 0x1p63, x, ig_splat_f64(-0x1p63));
  return __builtin_convertvector(fitting, ig_mask_f64);
}

/* The low 32 bits of `ig_to_int64` for each lane. */
IG_INLINE ig_mask ig_truncate(ig_vec x) {
  if (__builtin_expect(ig_all(ig_abs(x) < 0x1p31f), 1)) return __builtin_convertvector(x, ig_mask);
  return ig_narrow_integers(ig_truncate_wide(ig_widen_floats(x, 0)),
                            ig_truncate_wide(ig_widen_floats(x, 1)));
}

/* Chooses between two registers of any one type. `typed` is f32 or f64, by the width of a lane. */
#define IG_SELECT(typed, mask, yes, no)                                                         \
  ((__typeof__(yes))ig_select_integers_##typed((ig_mask_##typed)(mask), (ig_mask_##typed)(yes), \
                                               (ig_mask_##typed)(no)))

/* Checks the indices in the first `count` lanes, and stores them as positions. Returns the first
   lane whose index is out of bounds, or -1. */
IG_INLINE int ig_locate(int64_t positions[IG_LANES], ig_mask_f64 low, ig_mask_f64 high,
                        int64_t limit, int wraps, int count) {
  if (wraps) low += (low < 0) & limit, high += (high < 0) & limit;
  ig_store_f64((void *)positions, (ig_vec_f64)low);
  ig_store_f64((void *)(positions + IG_HALF_LANES), (ig_vec_f64)high);
  ig_mask is_outside = ig_narrow_integers((ig_mask_f64)((ig_bits_f64)low >= (uint64_t)limit),
                                          (ig_mask_f64)((ig_bits_f64)high >= (uint64_t)limit));
  if (__builtin_expect(!ig_any(is_outside & ig_first_lanes(count)), 1)) return -1;
  int lane = 0;
  while ((uint64_t)positions[lane] < (uint64_t)limit) lane++;
  return lane;
}
