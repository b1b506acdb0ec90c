/* An `ig_byte_simple`, for the tiles that a kernel cannot finish in registers. */
#include "formats.h"

#if !IG_NO_VECTORS

IG_INLINE void finish_column(const ig_byte_simple *simple, const float *tile, int64_t stride,
                             int64_t at, int64_t rows, int64_t column, int count) {
  ig_vec low = ig_splat(simple->floats.low), high = ig_splat(simple->floats.high), scale = {0};
  if (simple->residual) scale = ig_load_first(simple->residual_scales + column, count);
  for (int64_t row = 0; row < rows; row++, at += simple->floats.stride) {
    ig_vec sum = ig_load_first(tile + row * stride, count);
    if (simple->residual)
      sum += ig_sum_as_float((ig_vec)ig_load_small(simple->residual + at, 1, 1, count)) * scale;
    ig_mask nearest = ig_nearest(ig_min_raw(ig_max_raw(sum, low), high));
    ig_store_small(simple->result + at, 1, 1, nearest, count);
  }
}

void ig_byte_epilogue(const ig_call *call, const float *tile, int64_t stride, int64_t row,
                      int64_t rows, int64_t column, int64_t columns) {
  const ig_byte_simple simple = *(const ig_byte_simple *)call->simple;
  int64_t at = row * simple.floats.stride + column, done = 0;
  for (; done + IG_LANES <= columns; done += IG_LANES)
    finish_column(&simple, tile + done, stride, at + done, rows, column + done, IG_LANES);
  if (done < columns)
    finish_column(&simple, tile + done, stride, at + done, rows, column + done, columns - done);
}

#endif
