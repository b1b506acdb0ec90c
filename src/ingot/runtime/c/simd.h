/* Vectors of float32 as wide as the target's registers: all that differs between CPUs. */
#ifndef IG_SIMD_H
#define IG_SIMD_H

#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define IG_LANES 16
#define IG_REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__)
#define IG_LANES 8
#define IG_REGISTERS 16
#elif defined(__aarch64__)
#define IG_LANES 4
#define IG_REGISTERS 32
#else
#define IG_LANES 4
#define IG_REGISTERS 16
#endif

#define IG_INLINE static inline __attribute__((always_inline, unused))

typedef float ig_vec __attribute__((vector_size(4 * IG_LANES)));
/* What comparing two vectors gives: each lane is 0 or -1. */
typedef int32_t ig_mask __attribute__((vector_size(4 * IG_LANES)));

IG_INLINE ig_vec ig_splat(float x) { return x - (ig_vec){0}; }

IG_INLINE ig_vec ig_load(const float *from) {
  ig_vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

IG_INLINE void ig_store(float *to, ig_vec v) { __builtin_memcpy(to, &v, sizeof v); }

/* Touches only the first `count` elements, 1 to IG_LANES. The other lanes are zero. */
IG_INLINE ig_vec ig_load_first(const float *from, int count) {
  if (count == IG_LANES) return ig_load(from);
  ig_vec v = {0};
  for (int lane = 0; lane < count; lane++) v[lane] = from[lane];
  return v;
}

IG_INLINE void ig_store_first(float *to, ig_vec v, int count) {
  if (count == IG_LANES) ig_store(to, v);
  else for (int lane = 0; lane < count; lane++) to[lane] = v[lane];
}

/* a * b + c, rounded once where the CPU can. Builds turn the compiler's own contraction off. */
IG_INLINE ig_vec ig_fma(ig_vec a, ig_vec b, ig_vec c) {
#if defined(__AVX512F__)
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(__AVX2__) && defined(__FMA__)
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  return a * b + c;
#endif
}

IG_INLINE ig_vec ig_select(ig_mask mask, ig_vec yes, ig_vec no) {
  return (ig_vec)((mask & (ig_mask)yes) | (~mask & (ig_mask)no));
}

#endif
