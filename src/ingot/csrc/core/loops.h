/* The support code of generated CPU kernels. */
#pragma once

#include "kernel.h"
#include "libm.h"
#include "scalar.h"
#include "sort.h"
#include "special_lanes.h"
#include "transpose.h"
#include "vmath_wide.h"

/* A model may well compare a tensor with itself. */
#pragma GCC diagnostic ignored "-Wtautological-compare"

/* A scalar loop over the `count` active lanes, for operations with no vector form. */
#define IG_LIVE_LANES for (int lane = 0; lane < count; lane++)

/* The vector of an expression of `lane`. Inactive lanes repeat the first. Built in registers, it
   does not wait for stores to an array to reach the cache. */
#define IG_IN_LANE(number, ...) \
  ({ const int lane = number < count ? number : 0; (void)lane; __VA_ARGS__; })
#define IG_IN_4_LANES(first, ...)                                             \
  IG_IN_LANE(first, __VA_ARGS__), IG_IN_LANE(first + 1, __VA_ARGS__),         \
      IG_IN_LANE(first + 2, __VA_ARGS__), IG_IN_LANE(first + 3, __VA_ARGS__)
#define IG_IN_8_LANES(first, ...) \
  IG_IN_4_LANES(first, __VA_ARGS__), IG_IN_4_LANES(first + 4, __VA_ARGS__)
#if IG_VECTOR_BYTES == 64
#define IG_GATHERED(...) {IG_IN_8_LANES(0, __VA_ARGS__), IG_IN_8_LANES(8, __VA_ARGS__)}
#elif IG_VECTOR_BYTES == 32
#define IG_GATHERED(...) {IG_IN_8_LANES(0, __VA_ARGS__)}
#else
#define IG_GATHERED(...) {IG_IN_4_LANES(0, __VA_ARGS__)}
#endif

/* Computes the address as an integer, since even forming a pointer out of bounds is undefined. */
#define IG_PREFETCH(array, index) \
  __builtin_prefetch((const void *)((uintptr_t)(array) + (index) * sizeof *(array)))

#ifdef __AVX__
#define IG_STREAMING_STORE "vmovntps"
#else
#define IG_STREAMING_STORE "movntps"
#endif

/* A non-temporal store, where the address allows one. Other threads see it once it has ended. */
IG_INLINE void ig_stream_first(float *to, ig_vec v, int count) {
#if defined(__SSE2__) && !IG_NO_VECTORS
  if (count == IG_LANES && (uintptr_t)to % sizeof v == 0) {
    __asm__(IG_STREAMING_STORE " %1, %0" : "=m"(*(ig_vec *)to) : "x"(v));
    return;
  }
#endif
  ig_store_first(to, v, count);
}

IG_INLINE void ig_end_streaming(void) {
#if defined(__SSE2__) && !IG_NO_VECTORS
  __asm__ volatile("sfence" ::: "memory");
#endif
}

#define IG_REINTERPRET(from, to, value) (((union { from before; to after; }){value}).after)

/* Fails with the origin of place number `site`. A call's origin is a run of strings, one for each
   place where its kernel can fail. */
static __attribute__((cold, noinline, unused)) int
ig_fail_at(const ig_call *call, int site, ig_fault fault, int64_t value, int64_t limit) {
  ig_call here = *call;
  while (site > 0) site -= *here.origin++ == 0;
  return ig_fail(&here, fault, value, limit);
}
