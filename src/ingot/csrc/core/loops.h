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

/* Computes the address as an integer, since even forming a pointer out of bounds is undefined. */
#define IG_PREFETCH(array, index) \
  __builtin_prefetch((const void *)((uintptr_t)(array) + (index) * sizeof *(array)))

#define IG_REINTERPRET(from, to, value) (((union { from before; to after; }){value}).after)

/* Fails with the origin of place number `site`. A call's origin is a run of strings, one for each
   place where its kernel can fail. */
static __attribute__((cold, noinline, unused)) int
ig_fail_at(const ig_call *call, int site, ig_fault fault, int64_t value, int64_t limit) {
  ig_call here = *call;
  while (site > 0) site -= *here.origin++ == 0;
  return ig_fail(&here, fault, value, limit);
}
