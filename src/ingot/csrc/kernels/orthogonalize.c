/* One-sided Jacobi iteration: rotates pairs of rows until all are orthogonal in their first `width`
   columns. The other columns rotate with those. A unit is one matrix. */
#include "dense.h"

/* Rows whose cosine is below this count as orthogonal. */
#define MAX_COSINE (4 / IG_WHOLE)
/* In a matrix scaled to about 1, a shorter row counts as zero, or it might shrink forever. */
#define NEGLIGIBLE_SQUARE IG_FOR_REAL(1e-18f, 1e-60)
#define MAX_SWEEPS 100

/* Rotates two rows, unless they are orthogonal, and updates their squared lengths. */
IG_INLINE int rotate(const ig_orthogonalize_shape *shape, ig_real *a, ig_real *b, ig_real *a_square,
                     ig_real *b_square) {
  ig_real dot = ig_dot(a, b, shape->width), gap = *b_square - *a_square;
  int matters = *a_square > NEGLIGIBLE_SQUARE && *b_square > NEGLIGIBLE_SQUARE;
  if (!matters || !(dot * dot > *a_square * *b_square * (MAX_COSINE * MAX_COSINE))) return 0;
  ig_real tangent = 2 * dot / (gap + IG_LIBM(copysign)(ig_root(gap * gap + 4 * dot * dot), gap));
  ig_vec cosine = ig_splat(1 / ig_root(1 + tangent * tangent)), sine = cosine * tangent;
  for (int64_t at = 0; at < shape->columns; at += IG_LANES) {
    ig_vec x = ig_load(a + at), y = ig_load(b + at);
    ig_store(a + at, ig_fma(-sine, y, cosine * x));
    ig_store(b + at, ig_fma(sine, x, cosine * y));
  }
  *a_square -= tangent * dot, *b_square += tangent * dot;
  return 1;
}

/* Takes each pair once. Neighbouring pairs share no row, so that their latencies overlap. */
static int sweep(const ig_orthogonalize_shape *shape, ig_dense x, ig_real *squares) {
  int has_moved = 0;
  for (int64_t i = 0; i < shape->rows; i++)
    squares[i] = ig_dot(x.at + i * x.stride, x.at + i * x.stride, shape->width);
  for (int64_t sum = 1; sum < 2 * shape->rows - 2; sum++)
    for (int64_t i = ig_larger(0, sum - shape->rows + 1), j = sum - i; i < j; i++, j--)
      has_moved |=
          rotate(shape, x.at + i * x.stride, x.at + j * x.stride, squares + i, squares + j);
  return has_moved;
}

void ig_orthogonalize_divide(const ig_orthogonalize_shape *shape, const ig_cpu *cpu,
                             ig_work *work) {
  (void)cpu;
  int64_t rows = shape->batch && shape->columns ? shape->rows : 0;
  int64_t stride = ig_dense_stride(shape->columns);
  *work = ig_dense_work(rows ? shape->batch : 0, 16 * rows * rows * stride, rows * (stride + 1));
}

void ig_orthogonalize(const ig_orthogonalize_shape *shape, const ig_real *matrix,
                      ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                      void *scratch) {
  int64_t rows = shape->rows;
  ig_dense x = {scratch, ig_dense_stride(shape->columns)};
  for (int64_t number = begin; number < end; number++) {
    ig_copy_dense(x, ig_in_stack(matrix, &shape->matrix, number), rows, shape->columns);
    int sweeps = 0;
    while (sweeps < MAX_SWEEPS && sweep(shape, x, x.at + rows * x.stride)) sweeps++;
    for (int64_t at = 0; sweeps == MAX_SWEEPS && at < rows * x.stride; at++)
      x.at[at] = __builtin_nanf("");
    epilogue(call, x.at, x.stride, number * rows, rows, 0, shape->columns);
  }
}
