/* The upper Cholesky factor, from the upper triangle alone. A unit is one matrix. */
#include "dense.h"

static void factor_block(ig_dense a, int64_t size) {
  for (int64_t k = 0; k < size; k++) {
    ig_real *top = a.at + k * a.stride, root = top[k] = ig_root(top[k]);
    for (int64_t j = k + 1; j < size; j++) top[j] /= root;
    for (int64_t i = k + 1; i < size; i++)
      for (int64_t j = i; j < size; j++) a.at[i * a.stride + j] -= top[i] * top[j];
  }
}

static void factor(ig_dense a, int64_t size) {
  if (size <= IG_PANEL) {
    factor_block(a, size);
    return;
  }
  int64_t half = ig_halfway(size), rest = size - half;
  ig_dense right = ig_dense_from(a, 0, half), corner = ig_dense_from(a, half, half);
  factor(a, half);
  ig_solve_lower(ig_transposed(ig_as_read(a)), right, half, rest, 0);
  /* Each strip stops at the diagonal. */
  for (int64_t column = 0; column < rest; column += IG_STRIP) {
    int64_t end = ig_smaller(column + IG_STRIP, rest);
    ig_subtract_product(ig_dense_from(corner, 0, column), ig_transposed(ig_as_read(right)),
                        ig_as_read(ig_dense_from(right, 0, column)), end, half, end - column);
  }
  factor(corner, rest);
}

void ig_cholesky_divide(const ig_cholesky_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t size = shape->batch ? shape->rows : 0;
  *work =
      ig_dense_work(size ? shape->batch : 0, size * size * size / 4, size * ig_dense_stride(size));
}

void ig_cholesky(const ig_cholesky_shape *shape, const ig_real *matrix, ig_epilogue *epilogue,
                 const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  int64_t size = shape->rows;
  ig_dense a = {scratch, ig_dense_stride(size)};
  for (int64_t number = begin; number < end; number++) {
    ig_copy_dense(a, ig_in_stack(matrix, &shape->matrix, number), size, size);
    factor(a, size);
    for (int64_t row = 1; row < size; row++)
      __builtin_memset(a.at + row * a.stride, 0, row * sizeof(ig_real));
    epilogue(call, a.at, a.stride, number * size, size, 0, size);
  }
}
