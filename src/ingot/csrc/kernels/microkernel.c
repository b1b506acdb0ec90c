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
IG_INLINE void step(ig_vec sum[MAX_ROWS][MAX_VECTORS], const ig_real *const left[IG_MR], int64_t at,
                    int64_t below, const char *line, int64_t panel_bytes, int rows, int vectors,
                    ig_dtype dtype, int is_unrolled) {
  ig_vec factor[MAX_VECTORS];
  EACH_VECTOR {
    factor[v] = ig_load_widened(line + column_offset(v * IG_LANES, panel_bytes, dtype), dtype);
    if (rows > 1) factor[v] = ig_in_register(factor[v]);
  }
  EACH_ROW {
    ig_vec element = ig_splat(r < IG_MR ? left[r][at] : left[r - IG_MR][at + below]);
    EACH_VECTOR sum[r][v] = is_unrolled ? ig_accumulate(sum[r][v], element, factor[v])
                                        : ig_fma(element, factor[v], sum[r][v]);
  }
}

/* The place that a tile prefetches from next, and the rounds until it does. */
typedef struct {
  uintptr_t ahead, wait;
} prefetcher;

IG_INLINE void end_round(prefetcher *next, const ig_tile *tile, int64_t panel_bytes, int rows,
                         int vectors) {
  if (!IG_PREFETCHED_LINES || --next->wait) return;
  next->wait = rows > IG_MR ? (tile->period + 1) / 2 : tile->period;
  IG_UNROLLED(line, IG_PREFETCHED_LINES, IG_K_UNROLL) {
    IG_UNROLLED(p, ig_ceil_div(vectors * IG_LANES, IG_PANEL), MAX_VECTORS)
      ig_prefetch(next->ahead + p * panel_bytes);
    next->ahead += tile->ahead_step;
  }
}

IG_INLINE void add_tile(ig_vec sum[MAX_ROWS][MAX_VECTORS], const ig_real *from, int64_t stride,
                        int rows, int vectors) {
  EACH_ROW {
    EACH_VECTOR sum[r][v] += ig_load(from + v * IG_LANES);
    from = ig_moved(from, stride);
    IG_OPAQUE(from);
  }
}

/* Whether an instance applies a simple epilogue itself. The rare ones save the room. */
#define FINISHES(type, rows) (IG_SIMPLE_EPILOGUES && IG_FUSED && type == IG_REAL && rows >= 5)

/* Applies a simple epilogue, short of storing. `at` is the tile's offset in the result. */
IG_INLINE void finish(ig_vec sum[MAX_ROWS][MAX_VECTORS], const ig_simple *simple, int64_t at,
                      int64_t column, int rows, int vectors) {
  if (simple->bias) {
    EACH_VECTOR {
      ig_vec bias = ig_load(simple->bias + column + v * IG_LANES);
      EACH_ROW sum[r][v] += bias;
    }
  }
  if (simple->residual) add_tile(sum, simple->residual + at, simple->stride, rows, vectors);
  if (simple->low > -__builtin_inff()) {
    EACH_ROW EACH_VECTOR sum[r][v] = ig_max_raw(ig_splat(simple->low), sum[r][v]);
  }
  if (simple->high < __builtin_inff()) {
    EACH_ROW EACH_VECTOR sum[r][v] = ig_min_raw(ig_splat(simple->high), sum[r][v]);
  }
}

/* The template: a row of as many tiles as fit before the column `end`. Returns where they stop.
   `rows`, `vectors` and `dtype` are constants once it is inlined. */
IG_INLINE int64_t multiply(ig_tile *tile, int64_t row, int64_t column, int64_t end, int rows,
                           int vectors, ig_dtype dtype) {
  const int unrolls = IG_K_UNROLL > 1 && rows >= 4 && vectors == IG_NR_VECTORS;
  const int prefetches = unrolls || (IG_K_UNROLL == 1 && rows >= 4);
  int is_spaced = tile->rows > IG_MR;
  size_t first = is_spaced ? 0 : row;
  int64_t shift = tile->left_shift + (is_spaced ? row * tile->left_stride : 0);
  int64_t below = rows > IG_MR ? IG_MR * tile->left_stride : 0;
  uintptr_t ahead_end = tile->ahead;
  do {
    ig_vec sum[MAX_ROWS][MAX_VECTORS];
    EACH_ROW EACH_VECTOR sum[r][v] = ig_fresh_zeros();
    int64_t row_bytes = tile->row_bytes, panel_bytes = tile->panel_bytes;
    int64_t offset = column_offset(column, panel_bytes, dtype);
    prefetcher next = {tile->ahead + offset, tile->period != 0};
    for (const ig_span *span = tile->spans; span != tile->spans_end; span++) {
      const ig_real *left[IG_MR];
      const ig_real *const *starts = span->rows + first;
      IG_UNROLLED(r, rows, IG_MR) left[r] = starts[r];
      uintptr_t line = (uintptr_t)tile->right + offset + span->right;
      int64_t at = shift, steps = span->length;
      if (unrolls && tile->left_step == 1) {
        for (int64_t stop = at + (steps & -IG_K_UNROLL); at != stop; at += IG_K_UNROLL) {
          IG_UNROLLED(k, IG_K_UNROLL, IG_K_UNROLL) {
            step(sum, left, at + k, 0, (const char *)line, panel_bytes, rows, vectors, dtype, 1);
            line += row_bytes;
          }
          IG_OPAQUE(at);
          end_round(&next, tile, panel_bytes, rows, vectors);
        }
        steps &= IG_K_UNROLL - 1;
      }
      for (int64_t left_step = tile->left_step; steps > 0; steps--) {
        step(sum, left, at, below, (const char *)line, panel_bytes, rows, vectors, dtype, 0);
        at += left_step;
        line += row_bytes;
        if (prefetches && !unrolls) end_round(&next, tile, panel_bytes, rows, vectors);
      }
    }
    ahead_end = next.ahead - offset;

    int64_t stride = tile->stride;
    ig_real *to = tile->sums + row * stride + column;
    if (tile->accumulate) add_tile(sum, to, stride, rows, vectors);
    if (FINISHES(dtype, rows) && tile->finishes) {
      const ig_simple *simple = tile->finishes->simple;
      int64_t place = (tile->row + row) * simple->stride + tile->column + column;
      finish(sum, simple, place, tile->column + column, rows, vectors);
      to = simple->result + place, stride = simple->stride;
    }
    EACH_ROW {
      EACH_VECTOR ig_store(to + v * IG_LANES, sum[r][v]);
      to = ig_moved(to, stride);
      IG_OPAQUE(to);
    }
    column += vectors * IG_LANES;
  } while (column + vectors * IG_LANES <= end);
  if (prefetches) tile->ahead = ahead_end;
  return column;
}

/* The instances, as (dtype of B, rows, vectors), best first. Each list ends with one that fits any
   block. They are few, to keep the code small. */
#if IG_NR_VECTORS == 4
#define WIDEST(X, type, rows) X(type, rows, 4)
#define MIDDLE_SHAPES(X) X(REAL, 6, 3) X(REAL, 12, 2) X(REAL, 6, 2) X(REAL, 4, 2)
#else
#define WIDEST(X, type, rows) X(type, rows, 2)
#define MIDDLE_SHAPES(X)
#endif
#if IG_EDGE_TILES
#define EDGE_SHAPES(X) MIDDLE_SHAPES(X) X(REAL, 12, 1) X(REAL, 6, 1) X(REAL, 4, 1)
#else
#define EDGE_SHAPES(X)
#endif
#if IG_MANY_ROWS
#define TALL_SHAPES(X)                                                             \
  WIDEST(X, REAL, 6) WIDEST(X, REAL, 5) WIDEST(X, REAL, 4) EDGE_SHAPES(X) \
  X(REAL, 2, 4) X(REAL, 2, 2)
#else
#define TALL_SHAPES(X)
#endif
#define REAL_SHAPES(X) \
  TALL_SHAPES(X)          \
  X(REAL, 1, 8) X(REAL, 1, 6) X(REAL, 1, 4) X(REAL, 1, 2) X(REAL, 1, 1)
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

REAL_SHAPES(DEFINE)
static const instance for_reals[] = {REAL_SHAPES(ENTRY)};
#if IG_NARROW_WEIGHTS
NARROW_SHAPES(DEFINE, FLOAT16)
NARROW_SHAPES(DEFINE, BFLOAT16)
static const instance for_float16[] = {NARROW_SHAPES(ENTRY, FLOAT16)};
static const instance for_bfloat16[] = {NARROW_SHAPES(ENTRY, BFLOAT16)};
#endif

IG_INLINE const instance *best_instance(ig_dtype dtype, uint32_t rows, uint32_t vectors) {
  const instance *found = for_reals;
#if IG_NARROW_WEIGHTS
  if (dtype != IG_REAL) found = dtype == IG_FLOAT16 ? for_float16 : for_bfloat16;
#endif
  (void)dtype;
  while (found->rows > rows || found->vectors > vectors) found++;
  return found;
}

/* The height of the next tile. Two or three nearly full tiles beat a full one and a stub. */
IG_INLINE uint32_t next_height(int64_t rows, uint32_t vectors) {
  if (rows >= MAX_ROWS && vectors <= IG_NR_VECTORS / 2) return MAX_ROWS;
  if (rows > 13) return IG_MR;
  static const uint8_t heights[] = {0, 1, 2, 3, 4, 5, 6, 6, 4, 5, 6, 6, 6, 5};
  return heights[rows];
}

/* Hands a part of the block, which is in C, to the simple epilogue. */
static void finish_stored(const ig_call *call, const ig_tile *tile, int64_t row, int64_t rows,
                          int64_t column, int64_t end) {
  if (IG_SIMPLE_EPILOGUES && call)
    ig_simple_epilogue(call, tile->sums + row * tile->stride + column, tile->stride,
                       tile->row + row, rows, tile->column + column, end - column);
}

/* Covers some rows and whole vectors of columns with the best instances. */
static void cover(ig_tile *tile, ig_range rows, int64_t column, int64_t end) {
  uint32_t vectors = (uint32_t)(end - column) / IG_LANES;
  for (int64_t row = rows.from; row < rows.to;) {
    const instance *best = best_instance(tile->dtype, next_height(rows.to - row, vectors), vectors);
    int64_t reached = best->run(tile, row, column, end);
    if (!FINISHES(tile->dtype, best->rows))
      finish_stored(tile->finishes, tile, row, best->rows, column, reached);
    if (reached < end) cover(tile, (ig_range){row, row + best->rows}, reached, end);
    row += best->rows;
  }
}

void ig_microkernel(ig_tile *tile) {
  ig_range rows = {0, tile->rows};
  int64_t end = ig_round_up(tile->columns, IG_LANES);
  int is_ragged = end > tile->columns;
  int64_t whole =
      tile->rows > IG_MR || (tile->finishes && is_ragged) ? tile->columns & -IG_NR : end;
  uintptr_t ahead = tile->ahead;
  if (whole > 0) cover(tile, rows, 0, whole);
  if (whole == end) return;
  /* The result has no room for whole vectors, so ragged tiles pass through C. */
  const ig_call *finishes = tile->finishes;
  if (is_ragged) tile->finishes = NULL;
  if (IG_K_UNROLL == 1) tile->ahead = ahead;
  cover(tile, rows, whole, end);
  tile->finishes = finishes;
  if (is_ragged) finish_stored(finishes, tile, 0, tile->rows, whole, tile->columns);
}
