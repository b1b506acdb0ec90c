/* The register tile: the one inner loop that matmul, convolution and attention share. */
#ifndef IG_TILE_H
#define IG_TILE_H

#include "matmul.h"
#include "simd.h"

/* A library whose right operands are all packed, or all float32, may say so in config.h by setting
   these to 0. The code for the other kinds is then left out. */
#ifndef IG_PLAIN_WEIGHTS
#define IG_PLAIN_WEIGHTS 1
#endif
#ifndef IG_NARROW_WEIGHTS
#define IG_NARROW_WEIGHTS 1
#endif

/* Six rows of sums, one row of the right operand and a splat fill the registers. */
#define IG_TILE_ROWS 6
#define IG_TILE_VECTORS (IG_REGISTERS / 8)
/* Callers walk the result in strips this wide, whatever the width of a vector. */
#define IG_STRIP 64
#define IG_CACHE_LINE 64
/* Lines prefetched at each step of the depth. Narrower vectors take more steps over a strip. */
#define IG_TILE_PREFETCHES (IG_LANES == 16 ? 2 : 1)

/* A loop that is always unrolled, so that the arrays it indexes live in registers. `count` may be a
   parameter of an inlined function; `limit` bounds it, and is a constant even before inlining. */
#define IG_UNROLLED(index, count, limit) \
  _Pragma("GCC unroll 32") for (int index = 0; index < (limit); index++) if (index < (count))

/* Keeps the compiler from working out ahead, and holding on to, all that follows from a value. */
#define IG_OPAQUE(value) __asm__ volatile("" : "+r"(value))

/* Makes the compiler produce a vector here, in a register. Otherwise gcc may load it anew for each
   use, put off computing it, or turn a short loop of stores into a call. */
IG_INLINE ig_vec ig_in_register(ig_vec v) {
#if defined(IG_AVX512) || defined(IG_AVX2)
  __asm__("" : "+v"(v));
#endif
  return v;
}

/* Into the second cache. The address need not be valid. */
IG_INLINE void ig_prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

IG_INLINE int64_t ig_least(int64_t a, int64_t b) { return a < b ? a : b; }
IG_INLINE int64_t ig_greatest(int64_t a, int64_t b) { return a > b ? a : b; }
IG_INLINE int64_t ig_pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
IG_INLINE int64_t ig_round_up(int64_t size, int64_t step) { return ig_pieces(size, step) * step; }

/* The size that cuts `size` into the fewest equal blocks of about `limit` at most. */
IG_INLINE int64_t ig_even_block(int64_t size, int64_t limit, int64_t multiple) {
  if (size == 0) return multiple;
  return ig_round_up(ig_pieces(size, ig_pieces(size, limit)), multiple);
}

typedef struct {
  int64_t from, to;
} ig_range;

/* Which of `count` coordinates, `spacing` apart from `start` on, lie from 0 up to `size`. */
IG_INLINE ig_range ig_clip(int64_t start, int64_t spacing, int64_t count, int64_t size) {
  ig_range inside = {0, count};
  while (inside.from < inside.to && start + inside.from * spacing < 0) inside.from++;
  while (inside.from < inside.to && start + (inside.to - 1) * spacing >= size) inside.to--;
  return inside;
}

IG_INLINE int ig_is_plain(const ig_matrix *matrix) { return IG_PLAIN_WEIGHTS && !matrix->packed; }
IG_INLINE int ig_is_narrow(ig_dtype dtype) { return IG_NARROW_WEIGHTS && dtype != IG_FLOAT32; }
IG_INLINE int64_t ig_element_bytes(ig_dtype dtype) { return ig_is_narrow(dtype) ? 2 : 4; }

IG_INLINE ig_vec ig_load_widened(const void *from, ig_dtype dtype) {
  if (!ig_is_narrow(dtype)) return ig_load(from);
  return dtype == IG_FLOAT16 ? ig_load_float16(from, IG_LANES) : ig_load_bfloat16(from, IG_LANES);
}

/* A stretch of the depth over which each row of the left operand has a constant step. */
typedef struct {
  const float *rows[IG_TILE_ROWS]; /* Those past the tile's last row are readable too. */
  int64_t first, length;           /* The rows of the right operand that it meets; 1 or more. */
} ig_span;

/* Up to IG_TILE_ROWS rows of a product. Work is done in whole vectors and, unless there is just one
   row, may be done on all IG_TILE_ROWS: the right operand and the sums have room for that. */
typedef struct {
  int rows, columns;
  const ig_span *spans, *spans_end;
  int64_t left_shift, left_step; /* In elements. The shift moves the rows of all spans. */
  const char *right;
  ig_dtype dtype;
  int64_t row_bytes, panel_bytes; /* To the next row (not 0), and to IG_PANEL columns further. */
  float *sums;
  int64_t stride;
  int resume; /* Whether to add to the sums that are there. */
  /* At each step of the depth, tiles of more than two rows prefetch `ahead` and move it on. The
     second of IG_TILE_PREFETCHES is `panel_bytes` further. */
  uintptr_t ahead, ahead_step;
} ig_tile;

/* Each sum starts from zero and takes its terms in the order of the spans, whatever the tile's
   shape. What `resume` keeps is added last, so that rounding errors do not pile up over blocks. */
#define ig_tile_multiply IG_LINK_NAME(tile_multiply)
void ig_tile_multiply(ig_tile *tile);

/* The same for a left operand whose rows are `stride` apart. */
IG_INLINE void ig_tile_multiply_strided(ig_tile *tile, const float *left, int64_t stride,
                                        int64_t depth) {
  ig_span span = {.length = depth};
  IG_UNROLLED(r, IG_TILE_ROWS, IG_TILE_ROWS)
    span.rows[r] = r < tile->rows ? left + r * stride : left;
  tile->left_shift = 0;
  tile->spans = &span;
  tile->spans_end = &span + (depth > 0);
  ig_tile_multiply(tile);
}

/* A part of a matrix. Strides count bytes. */
typedef struct {
  const char *start;
  ig_dtype dtype;
  int64_t rows, columns;
  int64_t row_bytes, column_bytes, panel_bytes;
} ig_block;

/* Copies a block as float32, into rows `stride` apart that zeros fill up to a whole vector.
   A single square of IG_LANES may be transposed in place. */
#define ig_tile_copy IG_LINK_NAME(tile_copy)
void ig_tile_copy(const ig_block *block, float *to, int64_t stride);

/* `to[i]` is the dot product of `vector` and the i-th of `count` dense rows, `stride` apart. */
#define ig_tile_dots IG_LINK_NAME(tile_dots)
void ig_tile_dots(const float *vector, const float *rows, int64_t stride, int64_t count,
                  int64_t depth, float *to);

#endif
