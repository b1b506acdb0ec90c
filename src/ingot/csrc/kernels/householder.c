/* Makes and applies Householder reflections. */
#include "householder.h"

ig_real ig_make_reflection(ig_real *x, int64_t length) {
  ig_vec peaks = {0}, squares = {0};
  IG_IN_VECTORS(1, length) peaks = ig_max(peaks, ig_abs(ig_load_first(x + at, count)));
  ig_real peak = ig_max_lanes(peaks), head = x[0];
  if (peak == 0) return 0;
  /* Dividing by the largest element keeps the squares in range. It also keeps the digits of a
     subnormal length, without which the reflection would not be orthogonal. */
  if (IG_LIBM(fabs)(head) > peak) peak = IG_LIBM(fabs)(head);
  head /= peak;
  IG_IN_VECTORS(1, length) {
    ig_vec scaled = ig_load_first(x + at, count) / peak;
    squares = ig_fma(scaled, scaled, squares);
    ig_store_first(x + at, scaled, count);
  }
  ig_real image = -IG_LIBM(copysign)(ig_root(ig_sum_lanes(squares) + head * head), head);
  x[0] = image * peak;
  IG_IN_VECTORS(1, length)
    ig_store_first(x + at, ig_load_first(x + at, count) / (head - image), count);
  return (image - head) / image;
}

void ig_reflect_rows(ig_dense x, int64_t rows, const ig_real *v, ig_real weight, int64_t length) {
  for (int64_t row = 0; weight != 0 && row < rows; row++) {
    ig_real *own = x.at + row * x.stride;
    ig_real projection = weight * (own[0] + ig_dot(own + 1, v + 1, length - 1));
    own[0] -= projection;
    ig_add_multiple(own + 1, v + 1, -projection, length - 1);
  }
}

/* Sets `c`, which has IG_REFLECTIONS rows, to -A B'. */
static void negated_dots(ig_dense c, ig_dense a, ig_dense b, int64_t rows, int64_t length,
                         int64_t columns) {
  __builtin_memset(c.at, 0, rows * c.stride * sizeof(ig_real));
  ig_subtract_product(c, ig_as_read(a), ig_transposed(ig_as_read(b)), rows, length, columns);
}

/* Each row loses a multiple of each vector. Those multiples follow from the row's products with the
   vectors, and from the vectors' products with each other. */
void ig_apply_reflections(const ig_reflections *block, int backward, ig_dense x, int64_t rows,
                          ig_real *scratch) {
  int64_t count = block->count, length = block->length;
  ig_dense v = {scratch, ig_dense_stride(length)};
  ig_dense gram = {v.at + IG_REFLECTIONS * v.stride, IG_REFLECTIONS};
  ig_dense shares = {gram.at + IG_REFLECTIONS * gram.stride, IG_REFLECTED_ROWS};
  ig_copy_dense(v, block->tails, count, length);
  for (int64_t i = 0; i < count; i++) {
    __builtin_memset(v.at + i * v.stride, 0, (block->weights[i] ? i : length) * sizeof(ig_real));
    v.at[i * v.stride + i] = 1;
  }
  negated_dots(gram, v, v, count, length, count);
  for (int64_t first = 0; first < rows; first += IG_REFLECTED_ROWS) {
    int64_t height = ig_smaller(IG_REFLECTED_ROWS, rows - first);
    ig_dense part = ig_dense_from(x, first, 0);
    negated_dots(shares, v, part, count, length, height);
    for (int64_t step = 0; step < count; step++) {
      int64_t i = backward ? count - 1 - step : step, from = backward ? i + 1 : 0;
      for (ig_real *top = shares.at; top < shares.at + height; top += IG_LANES) {
        ig_vec rest = -ig_load(top + i * shares.stride);
        for (int64_t k = from; k < from + step; k++)
          rest = ig_fma(ig_splat(gram.at[i * gram.stride + k]), ig_load(top + k * shares.stride),
                        rest);
        ig_store(top + i * shares.stride, rest * block->weights[i]);
      }
    }
    ig_subtract_product(part, ig_transposed(ig_as_read(shares)), ig_as_read(v), height, count,
                        length);
  }
}
