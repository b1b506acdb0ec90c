/* The GEMM microkernel, which matmul, convolution and attention share, and its helpers.

   In the terms of Goto and BLIS, `left` is A, `right` is B, `sums` is C, and `depth` is K. The
   microkernel keeps an MR by NR tile of C in registers while it runs down K. */
#pragma once

#include "formats.h"

#define IG_PANEL_ROW_BYTES (IG_PANEL * (int64_t)sizeof(ig_real))

IG_INLINE int ig_is_plain(const ig_matrix *matrix) { return IG_PLAIN_WEIGHTS && !matrix->packed; }

/* A format is a dtype, or one of formats.h. */
IG_INLINE int64_t ig_element_bytes(int format) {
  return IG_NARROW_WEIGHTS && format < IG_FLOAT32 ? 2 : sizeof(ig_real);
}

IG_INLINE ig_vec ig_load_widened(const void *from, ig_dtype dtype) {
#if IG_NARROW_WEIGHTS
  if (dtype == IG_FLOAT16) return ig_load_float16(from, IG_LANES);
  if (dtype != IG_REAL) return ig_load_bfloat16(from, IG_LANES);
#endif
  (void)dtype;
  return ig_load(from);
}

/* A stretch of K over which each row of A has a constant step. A list of spans lets a convolution
   read its input in place, like the indirection buffer of XNNPACK's IGEMM. */
typedef struct {
  const ig_real *rows[IG_MR];
  int64_t right; /* Where in B it starts, in bytes. */
  int64_t length;
} ig_span;

/* The microkernel's arguments, for a block of C. It works in whole vectors: B and C must have room
   for that. */
typedef struct {
  int64_t rows, columns;
  const ig_span *spans, *spans_end;
  /* In elements. The shift moves the rows of all spans. If there are more than MR rows, they must
     all be `left_stride` apart. */
  int64_t left_shift, left_stride, left_step;
  const char *right;
  int format;
  const ig_scaling *scaling; /* For a format of integers. It has an element for each `column`. */
  int64_t row_bytes, panel_bytes; /* To the next row, and to IG_PANEL columns further. */
  ig_real *sums;
  int64_t stride;
  int accumulate; /* If set, C += A B; otherwise C = A B. */
  /* If not NULL, a call with a simple epilogue, which the block then goes to, at that place. */
  const ig_call *finishes;
  int64_t row, column;
  /* Once in `period` rounds, a tall tile prefetches lines that are `ahead_step` apart, for each of
     its panels. They are as far from `ahead` as that panel is from `right`. Each row of tiles then
     moves `ahead` on. A period of 0 means never. */
  uintptr_t ahead, ahead_step, period;
} ig_tile;

/* Each accumulator takes its terms in the order of the spans, whatever the block's shape. The old
   C is added last, so that rounding errors do not pile up over blocks. */
#define ig_microkernel IG_TYPED_LINK_NAME(microkernel)
void ig_microkernel(ig_tile *tile);

/* Runs the microkernel on an ordinary matrix A, whose rows are `stride` elements apart. */
IG_INLINE void ig_microkernel_strided(ig_tile *tile, const ig_real *left, int64_t stride,
                                      int64_t depth) {
  ig_span span;
  IG_UNROLLED(r, IG_MR, IG_MR) span.rows[r] = ig_moved(left, r * stride);
  span.right = 0;
  span.length = depth;
  tile->left_shift = 0;
  tile->left_stride = stride;
  tile->spans = &span;
  tile->spans_end = &span + 1;
  ig_microkernel(tile);
}

/* Spreads the prefetch of a block as large as B over the tiles of so many rows. Each line is asked
   for about once, since on Intel's cores even a prefetch that hits L2 takes bandwidth from B. */
IG_INLINE void ig_aim_prefetch(ig_tile *tile, uintptr_t start, int64_t row_bytes, uint32_t rows) {
  tile->ahead = start;
  tile->ahead_step = row_bytes;
  tile->period = ig_larger((rows + 2) * IG_PREFETCHED_LINES / (IG_K_UNROLL * IG_MR), 1);
}

/* The place that a tile prefetches from next, and the rounds until it does. */
typedef struct {
  uintptr_t ahead, wait;
} ig_prefetcher;

/* Follows a round of so many steps of K. */
IG_INLINE void ig_end_round(ig_prefetcher *next, const ig_tile *tile, int64_t panel_bytes, int rows,
                            int vectors, int steps) {
  if (!IG_PREFETCHED_LINES || --next->wait) return;
  next->wait = (rows > IG_MR ? (tile->period + 1) / 2 : tile->period) * (IG_K_UNROLL / steps);
  IG_UNROLLED(line, IG_PREFETCHED_LINES, IG_K_UNROLL) {
    IG_UNROLLED(p, ig_ceil_div(vectors * IG_LANES, IG_PANEL), IG_MOST_VECTORS)
      ig_prefetch(next->ahead + p * panel_bytes);
    next->ahead += tile->ahead_step;
  }
}

/* A tile's rows from MR on are those of `left` again, `below` elements further. */
IG_INLINE const ig_real *ig_left_element(const ig_real *const left[IG_MR], int row, int64_t at,
                                         int64_t below) {
  return row < IG_MR ? left[row] + at : left[row - IG_MR] + (at + below);
}

/* A block of a matrix. Strides count bytes. */
typedef struct {
  const char *start;
  int format;
  int64_t rows, columns;
  int64_t row_bytes, column_bytes, panel_bytes;
} ig_block;

/* A block of reals, whose strides count elements. */
IG_INLINE ig_block ig_real_block(const ig_real *start, int64_t rows, int64_t columns,
                                  int64_t row_stride, int64_t column_stride) {
  int64_t size = sizeof(ig_real);
  return (ig_block){(const char *)start, IG_REAL,          rows, columns, row_stride * size,
                    column_stride * size, column_stride * IG_PANEL_ROW_BYTES};
}

/* Packs a block that is not in panels as rows of reals that are `stride` apart, padded with zeros
   to whole vectors. */
#define ig_pack_block IG_TYPED_LINK_NAME(pack_block)
void ig_pack_block(const ig_block *block, ig_real *to, int64_t stride);

/* GEMV: `to[i]` is the dot product of `vector` and row i. Rows are dense, and `stride` apart. */
#define ig_gemv IG_TYPED_LINK_NAME(gemv)
void ig_gemv(const ig_real *vector, const ig_real *rows, int64_t stride, int64_t count,
             int64_t depth, ig_real *to);
