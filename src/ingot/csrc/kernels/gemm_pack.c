/* Packing of B: copies a block into the form that the microkernel reads, dense rows of reals. */
#include "microkernel.h"

/* Gathers `count` elements of any stride into a vector; the other lanes are zero. */
static __attribute__((noinline)) ig_vec gather(const char *from, int64_t step, int count,
                                               ig_dtype dtype) {
  union {
    ig_real wide[IG_LANES];
    uint16_t narrow[IG_LANES];
  } lanes = {{0}};
  for (int lane = 0; lane < count; lane++) {
    if (dtype == IG_REAL) lanes.wide[lane] = *(const ig_real *)(from + lane * step);
    else lanes.narrow[lane] = *(const uint16_t *)(from + lane * step);
  }
  return ig_load_widened(&lanes, dtype);
}

/* Copies `rows` rows of up to IG_LANES columns. */
static void copy_rows(const char *from, int64_t row_bytes, int64_t column_bytes, ig_dtype dtype,
                      int64_t rows, int columns, ig_real *to, int64_t stride) {
  int dense = column_bytes == ig_element_bytes(dtype);
  if (dense && columns == IG_LANES) {
    for (int64_t row = 0; row < rows; row++)
      ig_store(to + row * stride, ig_load_widened(from + row * row_bytes, dtype));
  } else if (dense && dtype == IG_REAL) {
    for (int64_t row = 0; row < rows; row++)
      ig_store(to + row * stride,
               ig_load_first((const ig_real *)(from + row * row_bytes), columns));
  } else {
    for (int64_t row = 0; row < rows; row++)
      ig_store(to + row * stride, gather(from + row * row_bytes, column_bytes, columns, dtype));
  }
}

/* Transposes a square of reals whose rows are `row_bytes` apart. */
static __attribute__((noinline)) void transpose_square(const char *from, int64_t row_bytes,
                                                       ig_real *to, int64_t stride) {
  ig_vec square[IG_LANES];
  IG_UNROLLED(i, IG_LANES, IG_LANES) square[i] = ig_load((const ig_real *)(from + i * row_bytes));
  ig_transpose(square);
  IG_UNROLLED(i, IG_LANES, IG_LANES) ig_store(to + i * stride, square[i]);
}

/* Copies up to IG_LANES columns of a column-major block. */
static void transpose_columns(const ig_block *block, const char *from, int columns, ig_real *to,
                              int64_t stride) {
  for (int64_t row = 0; row < block->rows; row += IG_LANES) {
    int rows = ig_smaller(block->rows - row, IG_LANES);
    const char *corner = from + row * block->row_bytes;
    if (rows == IG_LANES && columns == IG_LANES && block->format == IG_REAL) {
      transpose_square(corner, block->column_bytes, to + row * stride, stride);
      continue;
    }
    _Alignas(ig_vec) ig_real square[IG_LANES][IG_LANES];
    copy_rows(corner, block->column_bytes, block->row_bytes, block->format, columns, rows, *square,
              IG_LANES);
    for (int column = columns; column < IG_LANES; column++) ig_store(square[column], (ig_vec){0});
    transpose_square((const char *)square, sizeof *square, *square, IG_LANES);
    for (int i = 0; i < rows; i++) ig_store(to + (row + i) * stride, ig_load(square[i]));
  }
}

/* Copies a row of adjacent reals. */
IG_INLINE void copy_row(const ig_real *from, int64_t columns, ig_real *to) {
  int64_t at = 0;
  for (; at + IG_LANES <= columns; at += IG_LANES)
    ig_store(to + at, ig_in_register(ig_load(from + at)));
  if (at < columns) ig_store(to + at, ig_load_first(from + at, columns - at));
}

void ig_pack_block(const ig_block *block, ig_real *to, int64_t stride) {
  int is_dense = block->column_bytes == sizeof(ig_real);
  if (is_dense && block->format == IG_REAL && block->columns > IG_PANEL) {
    for (int64_t row = 0; row < block->rows; row++)
      copy_row((const ig_real *)(block->start + row * block->row_bytes), block->columns,
               to + row * stride);
    return;
  }
  int64_t size = ig_element_bytes(block->format);
  int transposed = block->row_bytes == size && block->column_bytes != size;
  /* Working in bands of a few rows keeps in L1 the cache lines that neighbouring vectors share. */
  int64_t band = transposed ? block->rows : 8;
  for (int64_t row = 0; row < block->rows; row += band) {
    for (int64_t column = 0; column < block->columns; column += IG_LANES) {
      const char *from = block->start + row * block->row_bytes + column * block->column_bytes;
      int columns = ig_smaller(block->columns - column, IG_LANES);
      if (transposed) transpose_columns(block, from, columns, to + column, stride);
      else
        copy_rows(from, block->row_bytes, block->column_bytes, block->format,
                  ig_smaller(band, block->rows - row), columns, to + row * stride + column, stride);
    }
  }
}
