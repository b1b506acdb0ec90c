/* Householder reflections, I - weight v v', as LAPACK stores them: the first element of v is 1, and
   is left out. The vectors here are rows, so that they are dense. */
#pragma once

#include "dense.h"

/* How many reflections are applied at once, and to how many rows. */
#define IG_REFLECTIONS 32
#define IG_REFLECTED_ROWS 128

/* Finds the reflection that clears `x` after its first element. Leaves that element's image and the
   rest of v in `x`, and returns the weight. */
#define ig_make_reflection IG_TYPED_LINK_NAME(make_reflection)
ig_real ig_make_reflection(ig_real *x, int64_t length);

#define ig_reflect_rows IG_TYPED_LINK_NAME(reflect_rows)
void ig_reflect_rows(ig_dense x, int64_t rows, const ig_real *v, ig_real weight, int64_t length);

/* Up to IG_REFLECTIONS reflections, of which number i starts at column i of its row. */
typedef struct {
  ig_strided tails;
  const ig_real *weights;
  int64_t count, length;
} ig_reflections;

IG_INLINE int64_t ig_reflections_scratch(int64_t length) {
  return IG_REFLECTIONS * (ig_dense_stride(length) + IG_REFLECTIONS + IG_REFLECTED_ROWS);
}

/* Applies them to each row, by products: first to last, or if `backward` last to first. */
#define ig_apply_reflections IG_TYPED_LINK_NAME(apply_reflections)
void ig_apply_reflections(const ig_reflections *block, int backward, ig_dense x, int64_t rows,
                          ig_real *scratch);
