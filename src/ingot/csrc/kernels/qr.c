/* The QR factorization of a matrix that is given by its columns, as rows. A unit is one matrix. */
#include "householder.h"

/* A narrow panel keeps short the part that is not done by products. */
#define PANEL_ROWS 16

void ig_qr_divide(const ig_qr_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t rows = shape->batch ? shape->rows : 0, length = shape->columns;
  int64_t reals = rows * ig_dense_stride(length + 1) + ig_reflections_scratch(length) + rows;
  *work = ig_dense_work(rows ? shape->batch : 0, rows * length * ig_smaller(rows, length), reals);
}

void ig_qr(const ig_qr_shape *shape, const ig_real *matrix, ig_epilogue *epilogue,
           const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  int64_t rows = shape->rows, length = shape->columns, count = ig_smaller(rows, length);
  ig_dense a = {scratch, ig_dense_stride(length + 1)};
  ig_real *room = a.at + rows * a.stride, *weights = room + ig_reflections_scratch(length);
  for (int64_t number = begin; number < end; number++) {
    ig_copy_dense(a, ig_in_stack(matrix, &shape->matrix, number), rows, length);
    for (int64_t first = 0; first < count; first += PANEL_ROWS) {
      int64_t stop = ig_smaller(first + PANEL_ROWS, count);
      for (int64_t k = first; k < stop; k++) {
        ig_real *v = ig_dense_from(a, k, k).at;
        weights[k] = ig_make_reflection(v, length - k);
        ig_reflect_rows(ig_dense_from(a, k + 1, k), stop - k - 1, v, weights[k], length - k);
      }
      ig_reflections panel = {ig_as_read(ig_dense_from(a, first, first)), weights + first,
                              stop - first, length - first};
      if (stop < rows)
        ig_apply_reflections(&panel, 0, ig_dense_from(a, stop, first), rows - stop, room);
    }
    for (int64_t k = 0; k < rows; k++) a.at[k * a.stride + length] = k < count ? weights[k] : 0;
    epilogue(call, a.at, a.stride, number * rows, rows, 0, length + 1);
  }
}
