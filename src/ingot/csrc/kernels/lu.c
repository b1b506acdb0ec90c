/* The LU factorization with partial pivoting. A unit is one matrix. */
#include "dense.h"

typedef struct {
  ig_dense a;
  int64_t rows, columns;
  ig_real *pivots;
} job;

/* The first row, from `k` on, with the largest element in column `k`, or with a NaN. */
static int64_t find_pivot(const job *j, int64_t k) {
  int64_t chosen = k;
  ig_real largest = -1;
  for (int64_t row = k; row < j->rows && largest == largest; row++) {
    ig_real size = IG_LIBM(fabs)(j->a.at[row * j->a.stride + k]);
    if (!(size <= largest)) largest = size, chosen = row;
  }
  return chosen;
}

/* Eliminates column `k`, and updates the columns after it up to `end`. */
static void eliminate(const job *j, int64_t k, int64_t end) {
  int64_t chosen = find_pivot(j, k), stride = j->a.stride;
  ig_real *top = j->a.at + k * stride, *other = j->a.at + chosen * stride;
  j->pivots[k] = chosen;
  for (int64_t at = 0; chosen != k && at < j->columns; at += IG_LANES) {
    ig_vec moved = ig_load(top + at);
    ig_store(top + at, ig_load(other + at));
    ig_store(other + at, moved);
  }
  ig_real pivot = top[k] == 0 ? 1 : top[k];
  for (ig_real *row = top + stride; row < j->a.at + j->rows * stride; row += stride) {
    ig_vec factor = ig_splat(row[k] / pivot);
    for (int64_t at = k & -IG_LANES; at < end; at += IG_LANES) {
      ig_mask past = ig_lane_numbers() + (ig_integer)(at - k);
      ig_vec old = ig_load(row + at), reduced = ig_fma(-factor, ig_load(top + at), old);
      ig_store(row + at, ig_select(past > 0, reduced, ig_select(past == 0, factor, old)));
    }
  }
}

/* Factors `width` columns from `k` on. Rows are swapped in all columns at once. */
static void factor(const job *j, int64_t k, int64_t width) {
  if (width <= IG_PANEL) {
    for (int64_t at = k; at < ig_smaller(k + width, j->rows); at++) eliminate(j, at, k + width);
    return;
  }
  int64_t half = ig_halfway(width), below = j->rows - k - half;
  ig_dense a = ig_dense_from(j->a, k, k), right = ig_dense_from(a, 0, half);
  factor(j, k, half);
  ig_solve_lower(ig_as_read(a), right, half + ig_smaller(below, 0), width - half, 1);
  if (below <= 0) return;
  ig_subtract_product(ig_dense_from(a, half, half), ig_as_read(ig_dense_from(a, half, 0)),
                      ig_as_read(right), below, half, width - half);
  factor(j, k + half, width - half);
}

void ig_lu_divide(const ig_lu_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t columns = shape->batch ? shape->columns : 0, rows = shape->rows;
  *work = ig_dense_work(columns ? shape->batch : 0, rows * columns * ig_smaller(rows, columns) / 2,
                        (rows + 1) * ig_dense_stride(columns));
}

void ig_lu(const ig_lu_shape *shape, const ig_real *matrix, ig_epilogue *epilogue,
           const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  ig_dense a = {scratch, ig_dense_stride(shape->columns)};
  job j = {a, shape->rows, shape->columns, a.at + shape->rows * a.stride};
  __builtin_memset(j.pivots, 0, j.columns * sizeof(ig_real));
  for (int64_t number = begin; number < end; number++) {
    ig_copy_dense(a, ig_in_stack(matrix, &shape->matrix, number), j.rows, j.columns);
    if (j.rows) factor(&j, 0, j.columns);
    epilogue(call, a.at, a.stride, number * (j.rows + 1), j.rows + 1, 0, j.columns);
  }
}
