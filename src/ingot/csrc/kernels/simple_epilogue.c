/* A simple epilogue, for the tiles that a kernel cannot finish in registers. */
#include "tiles.h"

/* Finishes a column of vectors, and prefetches the same for the tile below. */
IG_INLINE void finish_column(const ig_simple *simple, const ig_real *tile, int64_t stride,
                             int64_t at, int64_t rows, int64_t column, int count) {
  ig_vec bias = simple->bias ? ig_load_first(simple->bias + column, count) : ig_splat(-0.0f);
  ig_vec low = ig_splat(simple->low), high = ig_splat(simple->high);
  const ig_real *residual = simple->residual;
  ig_real *result = simple->result;
  int64_t step = simple->stride, below = rows * step;
  for (int64_t row = 0; row < rows; row++, at += step) {
    ig_vec sum = ig_load_first(tile + row * stride, count) + bias;
    if (residual) {
      __builtin_prefetch(ig_moved(residual, at + below));
      sum += ig_load_first(residual + at, count);
    }
    __builtin_prefetch(ig_moved(result, at + below));
    ig_store_first(result + at, ig_min_raw(high, ig_max_raw(low, sum)), count);
  }
}

void ig_simple_epilogue(const ig_call *call, const ig_real *tile, int64_t stride, int64_t row,
                        int64_t rows, int64_t column, int64_t columns) {
  const ig_simple *simple = call->simple;
  int64_t at = row * simple->stride + column, done = 0;
  for (; done + IG_LANES <= columns; done += IG_LANES)
    finish_column(simple, tile + done, stride, at + done, rows, column + done, IG_LANES);
  if (done < columns)
    finish_column(simple, tile + done, stride, at + done, rows, column + done, columns - done);
}
