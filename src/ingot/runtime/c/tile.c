/* The register tile's inner loop, compiled once for each shape that it takes. */
#include "tile.h"

/* Fewer rows leave room for more vectors, and need them to hide the latency of a multiply-add. */
#define ONE_ROW_VECTORS 8
#define TWO_ROW_VECTORS 4

IG_INLINE int64_t column_offset(unsigned column, int64_t panel_bytes, ig_dtype dtype) {
  return column / IG_PANEL * panel_bytes + column % IG_PANEL * ig_element_bytes(dtype);
}

IG_INLINE void multiply(ig_tile *tile, const char *right, float *sums, int rows, int vectors,
                        ig_dtype dtype) {
  ig_vec sum[IG_TILE_ROWS][ONE_ROW_VECTORS];
#define EACH_ROW IG_UNROLLED(r, rows, IG_TILE_ROWS)
#define EACH_VECTOR IG_UNROLLED(v, vectors, ONE_ROW_VECTORS)
  EACH_ROW EACH_VECTOR sum[r][v] = (ig_vec){0};
  if (tile->resume) {
    EACH_ROW EACH_VECTOR sum[r][v] = ig_load(sums + r * tile->stride + v * IG_LANES);
  }
  uintptr_t ahead = tile->ahead;
  for (const ig_span *span = tile->spans; span != tile->spans_end; span++) {
    const char *line = right + span->first * tile->row_bytes;
    const char *end = line + span->length * tile->row_bytes;
    int64_t at = 0;
    do {
      ig_vec factor[ONE_ROW_VECTORS];
      EACH_VECTOR {
        int64_t offset = column_offset(v * IG_LANES, tile->panel_bytes, dtype);
        factor[v] = ig_load_widened(line + offset, dtype);
      }
      EACH_ROW {
        ig_vec left = ig_splat(span->rows[r][at]);
        EACH_VECTOR sum[r][v] = ig_fma(left, factor[v], sum[r][v]);
      }
      if (rows > 1) {
        __builtin_prefetch((const void *)ahead, 0, 2);
        ahead += tile->ahead_step;
      }
      at += tile->left_step;
      line += tile->row_bytes;
    } while (line != end);
  }
  tile->ahead = ahead;
  int64_t stride = tile->stride;
  EACH_ROW EACH_VECTOR ig_store(sums + r * stride + v * IG_LANES, sum[r][v]);
}

typedef void variant(ig_tile *tile, const char *right, float *sums);

#define VARIANT(name, rows, vectors, dtype)                             \
  static void name(ig_tile *tile, const char *right, float *sums) {     \
    multiply(tile, right, sums, rows, vectors, dtype);                  \
  }

#define FLOAT32_VARIANT(rows, vectors) \
  VARIANT(multiply_##rows##x##vectors, rows, vectors, IG_FLOAT32)
#define FLOAT32_ENTRY(rows, vectors) [rows / 2][vectors - 1] = multiply_##rows##x##vectors,

#if IG_TILE_VECTORS == 4
#define TALL_SHAPES(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#else
#define TALL_SHAPES(X, rows) X(rows, 1) X(rows, 2)
#endif
#define FLOAT32_SHAPES(X)                                         \
  X(1, 1) X(1, 2) X(1, 3) X(1, 4) X(1, 5) X(1, 6) X(1, 7) X(1, 8) \
  X(2, 1) X(2, 2) X(2, 3) X(2, 4) TALL_SHAPES(X, 4) TALL_SHAPES(X, 6)

FLOAT32_SHAPES(FLOAT32_VARIANT)

/* Narrow weights are read in place only where memory sets the pace, so a few shapes are enough. */
VARIANT(multiply_float16_row, 1, IG_TILE_VECTORS, IG_FLOAT16)
VARIANT(multiply_float16_pair, 2, IG_TILE_VECTORS, IG_FLOAT16)
VARIANT(multiply_bfloat16_row, 1, IG_TILE_VECTORS, IG_BFLOAT16)
VARIANT(multiply_bfloat16_pair, 2, IG_TILE_VECTORS, IG_BFLOAT16)

void ig_tile_multiply(ig_tile *tile) {
  static variant *const float32[IG_TILE_ROWS / 2 + 1][ONE_ROW_VECTORS] = {
      FLOAT32_SHAPES(FLOAT32_ENTRY)};
  static variant *const narrow[2][2] = {{multiply_float16_row, multiply_float16_pair},
                                        {multiply_bfloat16_row, multiply_bfloat16_pair}};
  unsigned pairs = tile->rows == 1 ? 0 : (tile->rows + 1u) / 2;
  unsigned widest = pairs == 0 ? ONE_ROW_VECTORS : pairs == 1 ? TWO_ROW_VECTORS : IG_TILE_VECTORS;
  if (tile->dtype != IG_FLOAT32) widest = IG_TILE_VECTORS;
  for (unsigned column = 0, columns = tile->columns; column < columns;) {
    unsigned vectors = ig_least(widest, (columns - column + IG_LANES - 1) / IG_LANES);
    variant *chosen = tile->dtype == IG_FLOAT32 ? float32[pairs][vectors - 1]
                                                : narrow[tile->dtype == IG_BFLOAT16][pairs];
    chosen(tile, tile->right + column_offset(column, tile->panel_bytes, tile->dtype),
           tile->sums + column);
    column += vectors * IG_LANES;
  }
}
