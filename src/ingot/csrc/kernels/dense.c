/* Products and triangular solves in place, on the GEMM's microkernel. */
#include "dense.h"

#define DEPTH_BLOCK 96

__attribute__((noinline)) void ig_subtract_product(ig_dense c, ig_strided a, ig_strided b,
                                                   int64_t rows, int64_t depth, int64_t columns) {
  _Alignas(IG_CACHE_LINE) ig_real packed[DEPTH_BLOCK * IG_STRIP];
  ig_tile tile = {.rows = rows,
                  .left_step = a.column,
                  .right = (const char *)packed,
                  .format = IG_REAL,
                  .row_bytes = IG_STRIP * sizeof(ig_real),
                  .panel_bytes = IG_PANEL_ROW_BYTES,
                  .stride = c.stride,
                  .accumulate = 1};
  for (int64_t from = 0; from < depth; from += DEPTH_BLOCK) {
    int64_t steps = ig_smaller(DEPTH_BLOCK, depth - from);
    for (int64_t column = 0; column < columns; column += IG_STRIP) {
      tile.columns = ig_smaller(IG_STRIP, columns - column);
      tile.sums = c.at + column;
      ig_copy_dense((ig_dense){packed, IG_STRIP}, ig_strided_from(b, from, column), steps,
                    tile.columns);
      for (ig_real *row = packed; row < packed + steps * IG_STRIP; row += IG_STRIP)
        for (int64_t at = 0; at < tile.columns; at += IG_LANES)
          ig_store(row + at, -ig_load(row + at));
      ig_microkernel_strided(&tile, ig_strided_from(a, 0, from).at, a.row, steps);
    }
  }
}

void ig_solve_lower(ig_strided l, ig_dense x, int64_t rows, int64_t columns, int unit) {
  if (rows > IG_PANEL) {
    int64_t half = ig_halfway(rows);
    ig_dense below = ig_dense_from(x, half, 0);
    ig_solve_lower(l, x, half, columns, unit);
    ig_subtract_product(below, ig_strided_from(l, half, 0), ig_as_read(x), rows - half, half,
                        columns);
    ig_solve_lower(ig_strided_from(l, half, half), below, rows - half, columns, unit);
    return;
  }
  for (int64_t row = 0; row < rows; row++) {
    const ig_real *factors = l.at + row * l.row;
    for (ig_real *top = x.at; top < x.at + columns; top += IG_LANES) {
      ig_vec rest = ig_load(top + row * x.stride);
      for (int64_t k = 0; k < row; k++)
        rest = ig_fma(ig_splat(-factors[k * l.column]), ig_load(top + k * x.stride), rest);
      ig_store(top + row * x.stride, unit ? rest : rest / factors[row * l.column]);
    }
  }
}
