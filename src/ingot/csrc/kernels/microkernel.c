/* The GEMM microkernel: one template, instantiated for a few dtypes and tile shapes. */

#if defined(__x86_64__) && !defined(__clang__)
/* The loop needs nearly all the integer registers. Tuned for AMD or for no CPU in particular, gcc
   spills the rest to vector registers, and getting them back waits behind all the multiply-adds.
   This tuning spills to the stack, and does not change which instructions exist. */
#pragma GCC target("tune=skylake-avx512")
#elif defined(__aarch64__) && !defined(__clang__)
/* gcc would start all the loads first, and then have to spill sums. */
#pragma GCC optimize("no-schedule-insns")
#endif

#include "microkernel.h"

/* A tile of one row needs this many accumulators to hide the latency of an FMA. */
#define MAX_VECTORS 8

IG_INLINE int64_t column_offset(unsigned column, int64_t panel_bytes, ig_dtype dtype) {
  return column / IG_PANEL * panel_bytes + column % IG_PANEL * ig_element_bytes(dtype);
}

/* The template. `rows`, `vectors` and `dtype` are constants once it is inlined. */
IG_INLINE void multiply(ig_tile *tile, const char *right, float *sums, int rows, int vectors,
                        ig_dtype dtype) {
#define EACH_ROW IG_UNROLLED(r, rows, IG_MR)
#define EACH_VECTOR IG_UNROLLED(v, vectors, MAX_VECTORS)
  ig_vec sum[IG_MR][MAX_VECTORS];
  EACH_ROW EACH_VECTOR sum[r][v] = (ig_vec){0};
  uintptr_t ahead = tile->ahead;
  for (const ig_span *span = tile->spans; span != tile->spans_end; span++) {
    const float *left[IG_MR];
    EACH_ROW left[r] = span->rows[r];
    int64_t row_bytes = tile->row_bytes, panel_bytes = tile->panel_bytes;
    int64_t left_step = tile->left_step, ahead_step = tile->ahead_step, at = tile->left_shift;
    const char *line = right + span->first * row_bytes, *end = line + span->length * row_bytes;
    do {
      ig_vec factor[MAX_VECTORS];
      EACH_VECTOR {
        factor[v] = ig_load_widened(line + column_offset(v * IG_LANES, panel_bytes, dtype), dtype);
        if (rows > 1) factor[v] = ig_in_register(factor[v]);
      }
      EACH_ROW {
        ig_vec element = ig_splat(left[r][at]);
        EACH_VECTOR sum[r][v] = ig_fma(element, factor[v], sum[r][v]);
      }
      if (rows > 2) {
        ig_prefetch(ahead);
        if (IG_TILE_PREFETCHES == 2 && vectors > 1) ig_prefetch(ahead + panel_bytes);
        ahead += ahead_step;
      }
      at += left_step;
      line += row_bytes;
    } while (line != end);
  }
  if (rows > 2) tile->ahead = ahead;

  int64_t stride = tile->stride;
  if (tile->accumulate) {
    const float *row = sums;
    EACH_ROW {
      EACH_VECTOR sum[r][v] += ig_load(row + v * IG_LANES);
      row += stride;
      IG_OPAQUE(row);
    }
  }
  EACH_ROW {
    EACH_VECTOR ig_store(sums + v * IG_LANES, sum[r][v]);
    sums += stride;
    IG_OPAQUE(sums);
  }
}

/* The instances, as (dtype of B, rows, vectors). They are few, to keep the code small. */
#if IG_NR_VECTORS == 4
#define WIDEST_SHAPE(X, type, rows) X(type, rows, 4)
#define MIDDLE_SHAPES(X) X(FLOAT32, 6, 2) X(FLOAT32, 6, 3)
#else
#define WIDEST_SHAPE(X, type, rows) X(type, rows, 2)
#define MIDDLE_SHAPES(X)
#endif
#define BASIC_SHAPES(X, type) X(type, 1, 1) X(type, 1, 4) X(type, 6, 1) WIDEST_SHAPE(X, type, 6)
#if IG_NARROW_WEIGHTS
#define NARROW_SHAPES(X) BASIC_SHAPES(X, FLOAT16) BASIC_SHAPES(X, BFLOAT16)
#else
#define NARROW_SHAPES(X)
#endif
#define SHAPES(X)                                                                              \
  BASIC_SHAPES(X, FLOAT32) X(FLOAT32, 1, 2) X(FLOAT32, 1, 6) X(FLOAT32, 1, 8) X(FLOAT32, 2, 4) \
  WIDEST_SHAPE(X, FLOAT32, 4) MIDDLE_SHAPES(X) NARROW_SHAPES(X)

#define NAME(type, rows, vectors) multiply_##type##_##rows##x##vectors
#define DEFINE(type, rows, vectors)                                                      \
  static void NAME(type, rows, vectors)(ig_tile *tile, const char *right, float *sums) { \
    multiply(tile, right, sums, rows, vectors, IG_##type);                               \
  }
SHAPES(DEFINE)

/* By dtype (float32, bfloat16, float16), by pairs of rows (0 for one row), and by vectors. */
typedef void instance(ig_tile *tile, const char *right, float *sums);
#define ENTRY(type, rows, vectors) \
  [IG_FLOAT32 - IG_##type][rows / 2][vectors - 1] = NAME(type, rows, vectors),
static instance *const instances[IG_NARROW_WEIGHTS ? 3 : 1][IG_MR / 2 + 1][MAX_VECTORS] = {
    SHAPES(ENTRY)};

/* Covers an irregular tile from left to right with the widest instances that fit. An instance of
   the tile's own height is preferred to one of MR rows. */
static __attribute__((noinline)) void multiply_irregular(ig_tile *tile) {
  unsigned type = IG_NARROW_WEIGHTS ? IG_FLOAT32 - tile->dtype : 0;
  unsigned pairs = tile->rows == 1 ? 0 : (tile->rows + 1) >> 1;
  instance *const *exact = instances[type][pairs], *const *full = instances[type][IG_MR / 2];
  unsigned vectors = MAX_VECTORS, columns = tile->columns;
  for (unsigned column = 0; column < columns; column += vectors * IG_LANES) {
    vectors = ig_smaller(vectors, (columns - column + IG_LANES - 1) / IG_LANES);
    instance *chosen;
    while (!(chosen = exact[vectors - 1]) && !(pairs > 0 && (chosen = full[vectors - 1])))
      vectors--;
    chosen(tile, tile->right + column_offset(column, tile->panel_bytes, tile->dtype),
           tile->sums + column);
  }
}

void ig_microkernel(ig_tile *tile) {
  int is_full_tile = tile->rows == IG_MR && tile->columns == IG_NR_VECTORS * IG_LANES;
  if (is_full_tile && tile->dtype == IG_FLOAT32)
    instances[0][IG_MR / 2][IG_NR_VECTORS - 1](tile, tile->right, tile->sums);
  else multiply_irregular(tile);
}
