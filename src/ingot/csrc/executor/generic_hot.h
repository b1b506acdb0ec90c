/* The support code of the hot kernels' generic forms, which are generated from their records. */
#pragma once

#include "kernel_table.h"
#include "microkernel.h"

#define IG_TOUCH(dtype, rank, ...) /* Declares a read: extents, then strides. */ \
  ig_touch_read(checker, dtype, rank, (const int64_t[2 * (rank)]){__VA_ARGS__})

IG_INLINE int ig_touch_read(ig_checker *checker, int64_t dtype, int rank, const int64_t *both) {
  return ig_touch(checker, dtype, IG_READS, rank, both, both + rank);
}

/* Declares the read of `outer` by `inner` matrices. */
static __attribute__((unused)) int ig_touch_matrices(ig_checker *checker, const ig_matrix *matrix,
                                                     int64_t outer, int64_t inner, int64_t rows,
                                                     int64_t columns) {
  int64_t dtype = matrix->dtype;
  const int64_t *between = matrix->batch_stride;
  int is_narrow = dtype == IG_FLOAT16 || dtype == IG_BFLOAT16;
  if (dtype != IG_REAL && !(IG_NARROW_WEIGHTS && is_narrow)) return 0;
  if (!matrix->packed)
    return IG_TOUCH(dtype, 4, outer, inner, rows, columns, between[0], between[1],
                    matrix->row_stride, matrix->column_stride);
  int64_t elements = IG_POINTS(ig_ceil_div(columns, IG_PANEL), rows, IG_PANEL);
  return IG_TOUCH(dtype, 3, outer, inner, elements, between[0], between[1], 1);
}

/* The epilogue: stores the tile as it is, in a result whose width is the first size. */
static __attribute__((unused)) void
ig_store_tile(const ig_call *call, const ig_real *tile, int64_t stride, int64_t row, int64_t rows,
              int64_t column, int64_t columns) {
  int64_t width = call->sizes[0];
  ig_real *to = (ig_real *)call->operands[0] + row * width + column;
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < columns; j += IG_LANES) {
      int count = ig_smaller(columns - j, IG_LANES);
      ig_store_first(to + i * width + j, ig_load_first(tile + i * stride + j, count), count);
    }
}
