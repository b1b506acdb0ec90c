/* The LDL factorization of a symmetric matrix, with Bunch and Kaufman's pivoting. A unit is one
   matrix. A column is updated only when a step needs it, so the rest is never written. */
#include "dense.h"

/* Their alpha: elements grow no more in a block of two than in two blocks of one. */
#define THRESHOLD ((ig_real)0.6403882032022076)
#define VECTORS 4

typedef struct {
  ig_strided a;
  int64_t size, stride;
  ig_real *factors, *products; /* Row k holds column k of L, and of L D. */
  int64_t *order;              /* The row of `a` that has moved to each place. */
} job;

IG_INLINE void swap(ig_real *row, int64_t i, int64_t j) {
  ig_real moved = row[i];
  row[i] = row[j], row[j] = moved;
}

/* Sets `to`, from `k` on, to a column of what is left after `k` steps. */
static void remaining_column(const job *j, int64_t k, int64_t column, ig_real *to) {
  const ig_real *given = j->a.at + j->order[column] * j->a.row;
  for (int64_t i = k; i < j->size; i++) to[i] = given[j->order[i] * j->a.column];
  for (int64_t at = k & -IG_LANES; at < j->size; at += VECTORS * IG_LANES) {
    ig_vec sums[VECTORS] = {0};
    for (int64_t row = 0; row < k * j->stride; row += j->stride) {
      ig_vec weight = ig_splat(j->products[row + column]);
      IG_UNROLLED(v, VECTORS, VECTORS)
        sums[v] = ig_fma(weight, ig_load(j->factors + row + at + v * IG_LANES), sums[v]);
    }
    IG_UNROLLED(v, VECTORS, VECTORS)
      ig_store(to + at + v * IG_LANES, ig_load(to + at + v * IG_LANES) - sums[v]);
  }
}

/* The first largest element from `k` on, apart from the diagonal one, which is `own`. */
static ig_real largest_other(const job *j, const ig_real *column, int64_t k, int64_t own,
                             int64_t *place) {
  ig_real largest = 0;
  for (int64_t i = k; i < j->size; i++)
    if (i != own && IG_LIBM(fabs)(column[i]) > largest)
      largest = IG_LIBM(fabs)(column[i]), *place = i;
  return largest;
}

/* Leaves the block's columns in the next rows of `products`, and returns how many there are. */
static int choose_block(const job *j, int64_t k, int64_t *chosen) {
  ig_real *first = j->products + k * j->stride, *second = first + j->stride;
  int64_t candidate = *chosen = k, unused;
  remaining_column(j, k, k, first);
  ig_real own = IG_LIBM(fabs)(first[k]), peak = largest_other(j, first, k, k, &candidate);
  if (!(own < THRESHOLD * peak)) return 1;
  remaining_column(j, k, candidate, second);
  ig_real row_peak = largest_other(j, second, k, candidate, &unused);
  if (!(own < THRESHOLD * peak * (peak / row_peak))) return 1;
  *chosen = candidate;
  if (IG_LIBM(fabs)(second[candidate]) < THRESHOLD * row_peak) return 2;
  __builtin_memcpy(first, second, j->size * sizeof *first);
  return 1;
}

/* Computes the block's columns of L, with D in the place of their first rows. */
static void divide_by_block(const job *j, int64_t k, int rows) {
  const ig_real *x = j->products + k * j->stride, *y = x + j->stride;
  ig_real *left = j->factors + k * j->stride, *right = left + j->stride;
  left[k] = x[k];
  if (rows == 1) {
    for (int64_t i = k + 1; i < j->size; i++) left[i] = x[k] == 0 ? x[i] : x[i] / x[k];
    return;
  }
  /* The block is scaled by its largest element, which is the one that couples its rows. */
  ig_real coupling = x[k + 1], own = x[k] / coupling, other = y[k + 1] / coupling;
  ig_real scale = 1 / (own * other - 1) / coupling;
  left[k + 1] = coupling, right[k + 1] = y[k + 1];
  for (int64_t i = k + 2; i < j->size; i++)
    left[i] = scale * (other * x[i] - y[i]), right[i] = scale * (own * y[i] - x[i]);
}

IG_INLINE int64_t padded_stride(int64_t size) { return ig_dense_stride(size + IG_STRIP); }

void ig_ldl_divide(const ig_ldl_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t size = shape->batch ? shape->rows : 0;
  *work = ig_dense_work(size ? shape->batch : 0, size * size * size / 2,
                        (2 * size + 2) * padded_stride(size));
}

void ig_ldl(const ig_ldl_shape *shape, const ig_real *matrix, ig_epilogue *epilogue,
            const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  int64_t size = shape->rows, stride = padded_stride(size);
  ig_real *factors = scratch, *products = factors + size * stride;
  job j = {.size = size, .stride = stride, .factors = factors, .products = products};
  j.order = (int64_t *)(products + size * stride);
  for (int64_t number = begin; number < end; number++) {
    j.a = ig_in_stack(matrix, &shape->matrix, number);
    __builtin_memset(factors, 0, 2 * size * stride * sizeof *factors);
    for (int64_t i = 0; i < size; i++) j.order[i] = i;
    for (int64_t k = 0, chosen, rows; k < size; k += rows) {
      rows = choose_block(&j, k, &chosen);
      int64_t last = k + rows - 1, moved = j.order[last];
      j.order[last] = j.order[chosen], j.order[chosen] = moved;
      for (int64_t row = 0; chosen != last && row <= last * stride; row += stride)
        swap(factors + row, last, chosen), swap(products + row, last, chosen);
      divide_by_block(&j, k, rows);
      /* LAPACK keeps a column as it is now, without the later swaps. */
      ig_real *done = factors + k * stride;
      done[size] = done[(rows - 1) * stride + size] = rows == 1 ? chosen + 1 : -1 - chosen;
      epilogue(call, done, stride, number * size + k, rows, 0, size + 1);
    }
  }
}
