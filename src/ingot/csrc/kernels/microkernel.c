/* The GEMM microkernel: one template, instantiated for a few formats and tile shapes. */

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
#if IG_HAS_WORDS
#include "microkernel_words.h"
#endif

#define EACH_ROW IG_UNROLLED(r, rows, IG_MOST_ROWS)
#define EACH_VECTOR IG_UNROLLED(v, vectors, IG_MOST_VECTORS)

IG_INLINE int64_t column_offset(uint64_t column, int64_t panel_bytes, int format) {
  return column / IG_PANEL * panel_bytes + column % IG_PANEL * ig_element_bytes(format);
}

/* One row of B. */
IG_INLINE void step(ig_sums sum, const ig_real *const left[IG_MR], int64_t at, int64_t below,
                    const char *line, int64_t panel_bytes, int rows, int vectors, int format,
                    int is_unrolled) {
#if IG_HAS_WORDS
  if (ig_is_words(format)) {
    ig_word_step(sum, left, at, below, line, panel_bytes, rows, vectors, format);
    return;
  }
#endif
  ig_vec factor[IG_MOST_VECTORS];
  EACH_VECTOR {
    factor[v] = ig_load_widened(line + column_offset(v * IG_LANES, panel_bytes, format), format);
    if (rows > 1) factor[v] = ig_in_register(factor[v]);
  }
  EACH_ROW {
    ig_vec element = ig_splat(*ig_left_element(left, r, at, below));
    EACH_VECTOR sum[r][v] = is_unrolled ? ig_accumulate(sum[r][v], element, factor[v])
                                        : ig_fma(element, factor[v], sum[r][v]);
  }
}

IG_INLINE void add_tile(ig_sums sum, const ig_real *from, int64_t stride,
                        int rows, int vectors) {
  EACH_ROW {
    EACH_VECTOR sum[r][v] += ig_load(from + v * IG_LANES);
    from = ig_moved(from, stride);
    IG_OPAQUE(from);
  }
}

/* Whether an instance applies a simple epilogue itself. The rare ones save the room. */
IG_INLINE int finishes(const ig_tile *tile, int format, int rows) {
  if (!IG_FUSED || !tile->finishes || rows < 4) return 0;
  if (IG_BYTE_INPUTS && ig_is_bytes(format) && ig_as_bytes(tile->finishes->simple)) return 1;
  return IG_SIMPLE_EPILOGUES && (format == IG_REAL || ig_is_words(format)) && rows >= 5;
}

/* Applies a simple epilogue, short of storing. `at` is the tile's offset in the result. */
IG_INLINE void finish(ig_sums sum, const ig_simple *simple, int64_t at,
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
   `rows`, `vectors` and `format` are constants once it is inlined. */
IG_INLINE int64_t multiply(ig_tile *tile, int64_t row, int64_t column, int64_t end, int rows,
                           int vectors, int format) {
  const int is_words = ig_is_words(format), is_bytes = is_words && ig_is_bytes(format);
  const int unrolls = IG_K_UNROLL > 1 && rows >= 4 && vectors == IG_NR_VECTORS && !is_words;
  const int prefetches = unrolls || ((IG_K_UNROLL == 1 || is_words) && rows >= 4);
  int is_spaced = tile->rows > IG_MR;
  size_t first = is_spaced ? 0 : row;
  int64_t shift = tile->left_shift + (is_spaced ? row * tile->left_stride : 0);
  int64_t below = rows > IG_MR ? IG_MR * tile->left_stride : 0;
  uintptr_t ahead_end = tile->ahead;
  do {
    ig_sums sum;
    EACH_ROW EACH_VECTOR sum[r][v] = ig_fresh_zeros();
#if IG_BYTE_INPUTS
    if (IG_UNSIGNED_BIAS && is_bytes && !tile->accumulate)
      EACH_ROW EACH_VECTOR
        sum[r][v] = ig_first_byte_sums(tile->scaling, tile->column + column + v * IG_LANES);
#endif
    int64_t row_bytes = is_words ? IG_PANEL_ROW_BYTES : tile->row_bytes;
    int64_t panel_bytes = tile->panel_bytes;
    int64_t offset = column_offset(column, panel_bytes, format);
    ig_prefetcher next = {tile->ahead + offset, tile->period != 0};
    for (const ig_span *span = tile->spans; span != tile->spans_end; span++) {
      const ig_real *left[IG_MR];
      const ig_real *const *starts = span->rows + first;
      IG_UNROLLED(r, rows, IG_MR) left[r] = starts[r];
      uintptr_t line = (uintptr_t)tile->right + offset + span->right;
      int64_t at = shift, steps = span->length;
#if IG_HAS_WORDS
      if (ig_is_grouped(format)) {
        ig_sum_groups(sum, tile, left, at, (const char *)line, steps, &next, rows, vectors, format);
        continue;
      }
#endif
      if (unrolls && tile->left_step == 1) {
        for (int64_t stop = at + (steps & -IG_K_UNROLL); at != stop; at += IG_K_UNROLL) {
          IG_UNROLLED(k, IG_K_UNROLL, IG_K_UNROLL) {
            step(sum, left, at + k, 0, (const char *)line, panel_bytes, rows, vectors, format, 1);
            line += row_bytes;
          }
          IG_OPAQUE(at);
          ig_end_round(&next, tile, panel_bytes, rows, vectors, IG_K_UNROLL);
        }
        steps &= IG_K_UNROLL - 1;
      }
      for (int64_t left_step = is_bytes ? 1 : tile->left_step; steps > 0; steps--) {
        step(sum, left, at, below, (const char *)line, panel_bytes, rows, vectors, format, 0);
        at += left_step;
        line += row_bytes;
        if (prefetches && !unrolls) ig_end_round(&next, tile, panel_bytes, rows, vectors, 1);
      }
    }
    ahead_end = next.ahead - offset;

    int64_t stride = tile->stride;
    ig_real *to = tile->sums + row * stride + column;
    int64_t in_result = tile->column + column;
#if IG_HAS_WORDS
    if (is_words) ig_scale_sums(sum, tile, in_result, rows, vectors, format);
#endif
    if (tile->accumulate) add_tile(sum, to, stride, rows, vectors);
    if (finishes(tile, format, rows)) {
      const ig_simple *simple = tile->finishes->simple;
      int64_t place = (tile->row + row) * simple->stride + in_result;
#if IG_BYTE_INPUTS
      if (is_bytes && ig_as_bytes(simple)) {
        ig_finish_bytes(sum, rows, vectors, rows, (const void *)simple, place, in_result);
        continue;
      }
#endif
      finish(sum, simple, place, in_result, rows, vectors);
      to = simple->result + place, stride = simple->stride;
    }
    EACH_ROW {
      EACH_VECTOR ig_store(to + v * IG_LANES, sum[r][v]);
      to = ig_moved(to, stride);
      IG_OPAQUE(to);
    }
  } while ((column += vectors * IG_LANES) + vectors * IG_LANES <= end);
  if (prefetches) tile->ahead = ahead_end;
  return column;
}

/* The instances, as (dtype of B, rows, vectors), best first. Each list ends with one that fits any
   block. They are few, to keep the code small. */
#if IG_NR_VECTORS == 4
#define WIDEST(X, type, rows) X(type, rows, 4)
#define MIDDLE_SHAPES(X, type) X(type, 6, 3) X(type, 12, 2) X(type, 6, 2) X(type, 4, 2)
#else
#define WIDEST(X, type, rows) X(type, rows, 2)
#define MIDDLE_SHAPES(X, type)
#endif
#if IG_EDGE_TILES
#define EDGE_SHAPES(X, type) MIDDLE_SHAPES(X, type) X(type, 12, 1) X(type, 6, 1) X(type, 4, 1)
#else
#define EDGE_SHAPES(X, type)
#endif
#define TALL_SHAPES(X, type)                                                    \
  WIDEST(X, type, 6) WIDEST(X, type, 5) WIDEST(X, type, 4) EDGE_SHAPES(X, type) \
  X(type, 2, 4) X(type, 2, 2)
#define ROW_SHAPES(X, type) X(type, 1, 4) X(type, 1, 2) X(type, 1, 1)
#if IG_MANY_ROWS
#define REAL_SHAPES(X, type) TALL_SHAPES(X, type) X(type, 1, 8) X(type, 1, 6) ROW_SHAPES(X, type)
#else
#define REAL_SHAPES(X, type) X(type, 1, 8) X(type, 1, 6) ROW_SHAPES(X, type)
#endif
#define NARROW_SHAPES(X, type) \
  WIDEST(X, type, 6) WIDEST(X, type, 4) X(type, 6, 1) X(type, 1, 4) X(type, 1, 1)
#define BYTE_SHAPES(X, type) TALL_SHAPES(X, type) ROW_SHAPES(X, type)
#define TALL_WORD_SHAPES(X, type) \
  WIDEST(X, type, 6) WIDEST(X, type, 5) WIDEST(X, type, 4) X(type, 6, 1) X(type, 4, 1) X(type, 2, 4)
#define WORD_SHAPES(X, type) TALL_WORD_SHAPES(X, type) ROW_SHAPES(X, type)
/* Groups have sums of their own, which hide the latency. So one row takes a panel at a time. */
#if IG_LANES == 16
#define GROUP_SHAPES(X, type) TALL_WORD_SHAPES(X, type) X(type, 1, 1)
#elif IG_LANES == 8
#define GROUP_SHAPES(X, type) TALL_WORD_SHAPES(X, type) X(type, 1, 2) X(type, 1, 1)
#else
#define GROUP_SHAPES WORD_SHAPES
#endif
/* Where each lane takes a register of its own, larger tiles would only spill. */
#if IG_NO_VECTORS
#define SCALAR_ROW_SHAPES(X, type) X(type, 1, 4) X(type, 1, 1)
#define SHAPES(list, X, type) X(type, 6, 1) X(type, 4, 1) SCALAR_ROW_SHAPES(X, type)
#else
#define SHAPES(list, X, type) list(X, type)
#endif

/* The formats besides reals, as (the option that asks for it, its name, its instances). */
#if IG_HAS_WORDS
#define NEEDS_FULL (IG_FULL_RANGE && IG_GAINS_BY_PAIRS)
#define WORD_FORMATS(X)                                          \
  X(IG_BFLOAT16_WEIGHTS, BFLOAT16_PAIRS, WORD_SHAPES)            \
  X(IG_BYTE_INPUTS, BYTES, BYTE_SHAPES)                          \
  X(IG_BYTE_INPUTS && NEEDS_FULL, FULL_BYTES, WORD_SHAPES)       \
  X(IG_INT8_WEIGHTS, BYTE_GROUPS, GROUP_SHAPES)                   \
  X(IG_INT8_WEIGHTS && NEEDS_FULL, FULL_BYTE_GROUPS, GROUP_SHAPES) \
  X(IG_INT4_WEIGHTS, NIBBLE_GROUPS, GROUP_SHAPES)
#else
#define WORD_FORMATS(X)
#endif
#define OTHER_FORMATS(X)                                                                     \
  X(IG_NARROW_WEIGHTS, FLOAT16, NARROW_SHAPES) X(IG_NARROW_WEIGHTS, BFLOAT16, NARROW_SHAPES) \
  WORD_FORMATS(X)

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

/* The compiler drops a list that no option asks for, and with it the instances. */
#define DEFINE_LIST(option, type, shapes) \
  SHAPES(shapes, DEFINE, type) static const instance for_##type[] = {SHAPES(shapes, ENTRY, type)};
#if IG_NO_VECTORS && !IG_MANY_ROWS
SCALAR_ROW_SHAPES(DEFINE, REAL) static const instance for_REAL[] = {SCALAR_ROW_SHAPES(ENTRY, REAL)};
#else
DEFINE_LIST(1, REAL, REAL_SHAPES)
#endif
OTHER_FORMATS(DEFINE_LIST)

IG_INLINE const instance *best_instance(int format, uint32_t rows, uint32_t vectors) {
  const instance *found = for_REAL;
#define CHOOSE(option, type, shapes) if ((option) && format == IG_##type) found = for_##type;
  OTHER_FORMATS(CHOOSE)
  while (found->rows > rows || found->vectors > vectors) found++;
  return found;
}

/* The height of the next tile. Two or three nearly full tiles beat a full one and a stub. */
IG_INLINE uint32_t next_height(int64_t rows, uint32_t vectors) {
  if (rows >= IG_MOST_ROWS && vectors <= IG_NR_VECTORS / 2) return IG_MOST_ROWS;
  if (rows > 13) return IG_MR;
  static const uint8_t heights[] = {0, 1, 2, 3, 4, 5, 6, 6, 4, 5, 6, 6, 6, 5};
  return heights[rows];
}

/* Hands a part of the block, which is in C, to the simple epilogue. */
static void finish_stored(const ig_call *call, const ig_tile *tile, int64_t row, int64_t rows,
                          int64_t column, int64_t end) {
  if (call && ig_in_registers(call))
    ig_epilogue_of(call->simple)(call, tile->sums + row * tile->stride + column, tile->stride,
                                 tile->row + row, rows, tile->column + column, end - column);
}

/* Covers some rows and whole vectors of columns with the best instances. */
static void cover(ig_tile *tile, ig_range rows, int64_t column, int64_t end) {
  uint32_t vectors = (uint32_t)(end - column) / IG_LANES;
  for (int64_t row = rows.from; row < rows.to;) {
    uint32_t height = next_height(rows.to - row, vectors);
    const instance *best = best_instance(tile->format, height, vectors);
    int64_t reached = best->run(tile, row, column, end);
    if (!finishes(tile, tile->format, best->rows))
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
  const ig_call *call = tile->finishes;
  if (is_ragged) tile->finishes = NULL;
  if (IG_K_UNROLL == 1) tile->ahead = ahead;
  cover(tile, rows, whole, end);
  tile->finishes = call;
  if (is_ragged) finish_stored(call, tile, 0, tile->rows, whole, tile->columns);
}
