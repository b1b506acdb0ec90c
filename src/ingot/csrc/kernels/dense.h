/* The building blocks of the factorizations, which work on a row-major copy of their matrix.

   They halve it again and again, as Gustavson and Toledo do, so that nearly all the arithmetic is
   in products. Whole vectors are touched, so columns are cut at multiples of IG_PANEL, or else the
   rows have room to spare. */
#pragma once

#include "microkernel.h"

/* Steps `at` through a range, with the `count` of lanes that each vector has. */
#define IG_IN_VECTORS(from, to)                                                      \
  for (int64_t at = from, count; count = ig_smaller((to) - at, IG_LANES), at < (to); \
       at += IG_LANES)

/* A matrix that is written, whose rows are padded to whole vectors. */
typedef struct {
  ig_real *at;
  int64_t stride;
} ig_dense;

/* A matrix that is only read. */
typedef struct {
  const ig_real *at;
  int64_t row, column;
} ig_strided;

IG_INLINE ig_dense ig_dense_from(ig_dense m, int64_t row, int64_t column) {
  return (ig_dense){ig_moved(m.at, row * m.stride + column), m.stride};
}

IG_INLINE ig_strided ig_strided_from(ig_strided m, int64_t row, int64_t column) {
  return (ig_strided){ig_moved(m.at, row * m.row + column * m.column), m.row, m.column};
}

IG_INLINE ig_strided ig_as_read(ig_dense m) { return (ig_strided){m.at, m.stride, 1}; }
IG_INLINE ig_strided ig_transposed(ig_strided m) { return (ig_strided){m.at, m.column, m.row}; }

IG_INLINE ig_strided ig_in_stack(const ig_real *stack, const ig_stack *strides, int64_t number) {
  return (ig_strided){ig_moved(stack, number * strides->batch), strides->row, strides->column};
}

/* Where to cut a size that is larger than IG_PANEL. */
IG_INLINE int64_t ig_halfway(int64_t size) { return ig_round_up(size / 2, IG_PANEL); }

IG_INLINE void ig_copy_dense(ig_dense to, ig_strided from, int64_t rows, int64_t columns) {
  ig_block block = ig_real_block(from.at, rows, columns, from.row, from.column);
  ig_pack_block(&block, to.at, to.stride);
}

/* Work of `units` pieces, each with so many multiply-adds and reals of scratch. */
IG_INLINE ig_work ig_dense_work(int64_t units, int64_t multiply_adds, int64_t reals) {
  if (units == 0) return (ig_work){0};
  return (ig_work){.units = units,
                   .cost = units * (multiply_adds / IG_LANES + 256),
                   .scratch = reals * sizeof(ig_real)};
}

IG_INLINE ig_real ig_root(ig_real x) { return ig_sqrt(ig_splat(x))[0]; }

IG_INLINE ig_real ig_dot(const ig_real *a, const ig_real *b, int64_t length) {
  ig_vec even = {0}, odd = {0};
  int64_t at = 0;
  for (; at + 2 * IG_LANES <= length; at += 2 * IG_LANES) {
    even = ig_fma(ig_load(a + at), ig_load(b + at), even);
    odd = ig_fma(ig_load(a + at + IG_LANES), ig_load(b + at + IG_LANES), odd);
  }
  for (; at < length; at += IG_LANES) {
    int count = ig_smaller(length - at, IG_LANES);
    even = ig_fma(ig_load_first(a + at, count), ig_load_first(b + at, count), even);
  }
  return ig_sum_lanes(even + odd);
}

/* `to += factor * from`. */
IG_INLINE void ig_add_multiple(ig_real *to, const ig_real *from, ig_real factor, int64_t length) {
  int64_t at = 0;
  for (; at + IG_LANES <= length; at += IG_LANES)
    ig_store(to + at, ig_fma(ig_load(from + at), ig_splat(factor), ig_load(to + at)));
  int rest = length - at;
  if (rest == 0) return;
  ig_vec sum =
      ig_fma(ig_load_first(from + at, rest), ig_splat(factor), ig_load_first(to + at, rest));
  ig_store_first(to + at, sum, rest);
}

/* C -= A B. */
#define ig_subtract_product IG_TYPED_LINK_NAME(subtract_product)
void ig_subtract_product(ig_dense c, ig_strided a, ig_strided b, int64_t rows, int64_t depth,
                         int64_t columns);

/* Replaces X by the solution of L Y = X. It reads L below the diagonal, and on it unless `unit`. */
#define ig_solve_lower IG_TYPED_LINK_NAME(solve_lower)
void ig_solve_lower(ig_strided l, ig_dense x, int64_t rows, int64_t columns, int unit);
