/* What the hot kernels and their callers share, for each type that the kernels are compiled for.

   A kernel's file is written for `ig_real`. Its copy for float64 sets IG_REAL_BITS first, and its
   symbols then start with `f64_`. */
#pragma once

#include "kernel.h"
#include "simd_names.h"

#define IG_TYPED_LINK_NAME(name) IG_FOR_REAL(IG_LINK_NAME(name), IG_LINK_NAME(f64_##name))
#define IG_REAL IG_FOR_REAL(IG_FLOAT32, IG_FLOAT64)
/* How many reals take the room of so many float32. */
#define IG_REALS(count) ((count) * 32 / IG_REAL_BITS)

/* Hot kernels see their result as a matrix, and never store it. They hand each finished tile, while
   it is still in L1, to a generated `ig_epilogue`. `tile` holds `rows` by `columns` elements, with
   rows `stride` apart, and starts at (`row`, `column`) of the result. If the primitive's
   `group_width` is whole panels, so are the tile's columns, however few lanes the CPU has.

   An `ig_simple` is an epilogue as data: `result = min(max(sums + bias + residual, low), high)`, in
   that order. A hot kernel may apply it to sums that are still in registers, in place of calling
   `ig_simple_epilogue`. The bias has an element for each column; it and the residual may be NULL.
   `stride` is between the rows of the result, and those of the residual. */
#define IG_DECLARE_EPILOGUES(real, typed)                                                 \
  typedef void ig_epilogue_##typed(const ig_call *call, const real *tile, int64_t stride, \
                                   int64_t row, int64_t rows, int64_t column, int64_t columns); \
  typedef struct {                                                                        \
    real *result;                                                                         \
    const real *bias, *residual;                                                          \
    int64_t stride;                                                                       \
    real low, high;                                                                       \
  } ig_simple_##typed;
IG_DECLARE_EPILOGUES(float, f32)
IG_DECLARE_EPILOGUES(double, f64)
#undef IG_DECLARE_EPILOGUES

#define ig_epilogue IG_TYPED(ig_epilogue)
#define ig_simple IG_TYPED(ig_simple)
#define ig_simple_epilogue IG_TYPED(ig_simple_epilogue)
#define ig_simple_epilogue_f32 IG_LINK_NAME(simple_epilogue)
#define ig_simple_epilogue_f64 IG_LINK_NAME(f64_simple_epilogue)
ig_epilogue_f32 ig_simple_epilogue_f32;
ig_epilogue_f64 ig_simple_epilogue_f64;

/* The simple epilogue of a kernel on integers, if its result is bytes too: `sums + residual *
   residual_scales`, clamped and then rounded to the nearest. There is a scale for each column. */
typedef struct {
  ig_simple_f32 floats; /* It has only the stride, and bounds within 0 to 255. */
  uint8_t *result;
  const uint8_t *residual;
  const float *residual_scales;
} ig_byte_simple;

#define ig_byte_epilogue IG_LINK_NAME(byte_epilogue)
ig_epilogue_f32 ig_byte_epilogue;
