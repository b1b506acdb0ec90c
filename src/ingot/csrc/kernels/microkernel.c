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

/* Eight accumulators hide the latency of an FMA, so a narrow tile is tall and a short one wide. */
#define MAX_ROWS (2 * IG_MR)
#define MAX_VECTORS 8

#define EACH_ROW IG_UNROLLED(r, rows, MAX_ROWS)
#define EACH_VECTOR IG_UNROLLED(v, vectors, MAX_VECTORS)

IG_INLINE int64_t column_offset(uint64_t column, int64_t panel_bytes, ig_dtype dtype) {
  return column / IG_PANEL * panel_bytes + column % IG_PANEL * ig_element_bytes(dtype);
}

/* One step of K. Rows from MR on are those of `left` again, `below` elements further. */
IG_INLINE void step(ig_vec sum[MAX_ROWS][MAX_VECTORS], const float *const left[IG_MR], int64_t at,
                    int64_t below, const char *line, int64_t panel_bytes, int rows, int vectors,
                    ig_dtype dtype) {
  ig_vec factor[MAX_VECTORS];
  EACH_VECTOR {
    factor[v] = ig_load_widened(line + column_offset(v * IG_LANES, panel_bytes, dtype), dtype);
    if (rows > 1) factor[v] = ig_in_register(factor[v]);
  }
  EACH_ROW {
    ig_vec element = ig_splat(r < IG_MR ? left[r][at] : left[r - IG_MR][at + below]);
    EACH_VECTOR sum[r][v] = ig_in_order(ig_fma(element, factor[v], sum[r][v]));
  }
}

/* The template: a row of as many tiles as fit before the column `end`. Returns where they stop.
   `rows`, `vectors` and `dtype` are constants once it is inlined. */
IG_INLINE int64_t multiply(ig_tile *tile, int64_t row, int64_t column, int64_t end, int rows,
                           int vectors, ig_dtype dtype) {
  const int is_main = IG_K_UNROLL > 1 && rows >= 4 && vectors == IG_NR_VECTORS;
  int is_spaced = tile->rows > IG_MR;
  size_t first = is_spaced ? 0 : row;
  int64_t shift = tile->left_shift + (is_spaced ? row * tile->left_stride : 0);
  int64_t below = rows > IG_MR ? IG_MR * tile->left_stride : 0;
  uintptr_t ahead_end = tile->ahead;
  do {
    ig_vec sum[MAX_ROWS][MAX_VECTORS];
    EACH_ROW EACH_VECTOR sum[r][v] = (ig_vec){0};
    int64_t row_bytes = tile->row_bytes, panel_bytes = tile->panel_bytes;
    int64_t offset = column_offset(column, panel_bytes, dtype);
    uintptr_t ahead = tile->ahead + offset;
    for (const ig_span *span = tile->spans; span != tile->spans_end; span++) {
      const float *left[IG_MR];
      const float *const *starts = span->rows + first;
      IG_UNROLLED(r, rows, IG_MR) left[r] = starts[r];
      uintptr_t line = (uintptr_t)tile->right + offset + span->right;
      int64_t at = shift, steps = span->length;
      if (is_main && tile->left_step == 1) {
        uintptr_t ahead_step = tile->ahead_step;
        for (int64_t stop = at + (steps & -IG_K_UNROLL); at != stop; at += IG_K_UNROLL) {
          IG_UNROLLED(k, IG_K_UNROLL, IG_K_UNROLL) {
            step(sum, left, at + k, 0, (const char *)line, panel_bytes, rows, vectors, dtype);
            line += row_bytes;
            if (k % 2 == 0) continue;
            IG_UNROLLED(p, ig_ceil_div(IG_NR, IG_PANEL), 4) ig_prefetch(ahead + p * panel_bytes);
            ahead += ahead_step;
          }
          IG_OPAQUE(at);
        }
        steps &= IG_K_UNROLL - 1;
      }
      for (int64_t left_step = tile->left_step; steps > 0; steps--) {
        step(sum, left, at, below, (const char *)line, panel_bytes, rows, vectors, dtype);
        at += left_step;
        line += row_bytes;
      }
    }
    ahead_end = ahead - offset;

    int64_t stride = tile->stride;
    float *sums = tile->sums + row * stride + column;
    if (tile->accumulate) {
      const float *old = sums;
      EACH_ROW {
        EACH_VECTOR sum[r][v] += ig_load(old + v * IG_LANES);
        old = ig_moved(old, stride);
        IG_OPAQUE(old);
      }
    }
    EACH_ROW {
      EACH_VECTOR ig_store(sums + v * IG_LANES, sum[r][v]);
      sums = ig_moved(sums, stride);
      IG_OPAQUE(sums);
    }
    column += vectors * IG_LANES;
  } while (column + vectors * IG_LANES <= end);
  if (is_main) tile->ahead = ahead_end;
  return column;
}

/* The instances, as (dtype of B, rows, vectors), best first. Each list ends with one that fits any
   block. They are few, to keep the code small. */
#if IG_NR_VECTORS == 4
#define WIDEST(X, type, rows) X(type, rows, 4)
#define MIDDLE_SHAPES(X) X(FLOAT32, 6, 3) X(FLOAT32, 6, 2) X(FLOAT32, 4, 2)
#else
#define WIDEST(X, type, rows) X(type, rows, 2)
#define MIDDLE_SHAPES(X)
#endif
#if IG_MANY_ROWS
#define TALL_SHAPES(X)                                                                  \
  WIDEST(X, FLOAT32, 6) WIDEST(X, FLOAT32, 5) WIDEST(X, FLOAT32, 4) MIDDLE_SHAPES(X) \
  X(FLOAT32, 12, 1) X(FLOAT32, 6, 1) X(FLOAT32, 4, 1) X(FLOAT32, 2, 4) X(FLOAT32, 2, 2)
#else
#define TALL_SHAPES(X)
#endif
#define FLOAT32_SHAPES(X) \
  TALL_SHAPES(X) X(FLOAT32, 1, 8) X(FLOAT32, 1, 6) X(FLOAT32, 1, 4) X(FLOAT32, 1, 2) X(FLOAT32, 1, 1)
#define NARROW_SHAPES(X, type) \
  WIDEST(X, type, 6) WIDEST(X, type, 4) X(type, 6, 1) X(type, 1, 4) X(type, 1, 1)

typedef struct {
  int64_t (*run)(ig_tile *tile, int64_t row, int64_t column, int64_t end);
  uint32_t rows, vectors;
} instance;

#define NAME(type, rows, vectors) multiply_##type##_##rows##x##vectors
#define DEFINE(type, rows, vectors)                                                    \
  static int64_t NAME(type, rows, vectors)(ig_tile *tile, int64_t row, int64_t column, \
                                           int64_t end) {                              \
    return multiply(tile, row, column, end, rows, vectors, IG_##type);                 \
  }
#define ENTRY(type, rows, vectors) {NAME(type, rows, vectors), rows, vectors},

FLOAT32_SHAPES(DEFINE)
static const instance for_float32[] = {FLOAT32_SHAPES(ENTRY)};
#if IG_NARROW_WEIGHTS
NARROW_SHAPES(DEFINE, FLOAT16)
NARROW_SHAPES(DEFINE, BFLOAT16)
static const instance for_float16[] = {NARROW_SHAPES(ENTRY, FLOAT16)};
static const instance for_bfloat16[] = {NARROW_SHAPES(ENTRY, BFLOAT16)};
#endif

IG_INLINE const instance *best_instance(ig_dtype dtype, uint32_t rows, uint32_t vectors) {
  const instance *found = for_float32;
#if IG_NARROW_WEIGHTS
  if (dtype != IG_FLOAT32) found = dtype == IG_FLOAT16 ? for_float16 : for_bfloat16;
#endif
  (void)dtype;
  while (found->rows > rows || found->vectors > vectors) found++;
  return found;
}

/* The height of the next tile. Two or three nearly full tiles beat a full one and a stub. */
IG_INLINE uint32_t next_height(int64_t rows, uint32_t vectors) {
  if (rows > 13) return vectors == 1 ? MAX_ROWS : IG_MR;
  if (rows >= MAX_ROWS && vectors == 1) return MAX_ROWS;
  static const uint8_t heights[] = {0, 1, 2, 3, 4, 5, 6, 6, 4, 5, 6, 6, 6, 5};
  return heights[rows];
}

/* Covers some rows and whole vectors of columns with the best instances. */
static void cover(ig_tile *tile, ig_range rows, int64_t column, int64_t end) {
  uint32_t vectors = (uint32_t)(end - column) / IG_LANES;
  for (int64_t row = rows.from; row < rows.to;) {
    const instance *best = best_instance(tile->dtype, next_height(rows.to - row, vectors), vectors);
    int64_t reached = best->run(tile, row, column, end);
    if (reached < end) cover(tile, (ig_range){row, row + best->rows}, reached, end);
    row += best->rows;
  }
}

void ig_microkernel(ig_tile *tile) {
  ig_range rows = {0, tile->rows};
  int64_t end = (tile->columns + IG_LANES - 1) & -IG_LANES;
  int64_t whole = tile->rows > IG_MR ? end & -IG_NR : end;
  if (whole > 0) cover(tile, rows, 0, whole);
  if (whole < end) cover(tile, rows, whole, end);
}
