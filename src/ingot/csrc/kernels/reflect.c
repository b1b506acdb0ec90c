/* Applies a QR factorization's reflections to vectors. A unit is some vectors of one matrix. */
#include "householder.h"

#define UNIT_ROWS (2 * IG_REFLECTED_ROWS)

void ig_reflect_divide(const ig_reflect_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t rows = ig_smaller(shape->rows, UNIT_ROWS), length = shape->length;
  int64_t units = length ? shape->batch * ig_ceil_div(shape->rows, UNIT_ROWS) : 0;
  *work = ig_dense_work(units, units ? rows * length * shape->count : 0,
                        rows * ig_dense_stride(length) + ig_reflections_scratch(length));
}

void ig_reflect(const ig_reflect_shape *shape, const ig_real *tails, const ig_real *weights,
                const ig_real *given, ig_epilogue *epilogue, const ig_call *call, int64_t begin,
                int64_t end, void *scratch) {
  int64_t length = shape->length, blocks = ig_ceil_div(shape->count, IG_REFLECTIONS);
  ig_dense x = {(ig_real *)scratch + ig_reflections_scratch(length), ig_dense_stride(length)};
  for (int64_t unit = begin; unit < end; unit++) {
    int64_t number = unit;
    int64_t top = ig_split_digit(&number, ig_ceil_div(shape->rows, UNIT_ROWS)) * UNIT_ROWS;
    int64_t rows = ig_smaller(UNIT_ROWS, shape->rows - top);
    ig_copy_dense(x, ig_strided_from(ig_in_stack(given, &shape->given, number), top, 0), rows,
                  length);
    for (int64_t step = 0; step < blocks; step++) {
      int64_t first = (shape->backward ? blocks - 1 - step : step) * IG_REFLECTIONS;
      ig_reflections block = {
          ig_strided_from(ig_in_stack(tails, &shape->tails, number), first, first),
          weights + number * shape->weights_stride + first,
          ig_smaller(IG_REFLECTIONS, shape->count - first), length - first};
      ig_apply_reflections(&block, shape->backward, ig_dense_from(x, 0, first), rows, scratch);
    }
    epilogue(call, x.at, x.stride, number * shape->rows + top, rows, 0, length);
  }
}
