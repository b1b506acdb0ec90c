/* The GEMM microkernel, which matmul, convolution and attention share, and its helpers.

   In the terms of Goto and BLIS, `left` is A, `right` is B, `sums` is C, and `depth` is K. The
   microkernel keeps an MR by NR tile of C in registers while it runs down K. */
#pragma once

#include "matmul.h"
#include "scalar.h"
#include "simd.h"

/* A build's config.h sets the first to 0 if every B is prepacked, and the second if every B is
   float32. The code for the other kinds is then left out. */
#ifndef IG_PLAIN_WEIGHTS
#define IG_PLAIN_WEIGHTS 1
#endif
#ifndef IG_NARROW_WEIGHTS
#define IG_NARROW_WEIGHTS 1
#endif

/* MR, and NR in vectors. The accumulators, one row of B and a broadcast of A fill the registers. */
#define IG_MR 6
#define IG_NR_VECTORS (IG_REGISTERS / 8)
/* Callers walk C in strips of this many columns, which is a multiple of NR on every CPU. */
#define IG_STRIP 64
#define IG_CACHE_LINE 64
/* Cache lines prefetched at each step of K. Narrower vectors take more passes over a strip. */
#define IG_TILE_PREFETCHES (IG_LANES == 16 ? 2 : 1)

/* A loop that is always unrolled, so that the arrays it indexes live in registers. `count` may be a
   parameter of an inlined function; `limit` bounds it, and is a constant even before inlining. */
#define IG_UNROLLED(index, count, limit) \
  _Pragma("GCC unroll 32") for (int index = 0; index < (limit); index++) if (index < (count))

/* An optimization barrier: stops the compiler from precomputing, and spilling, derived values. */
#define IG_OPAQUE(value) __asm__ volatile("" : "+r"(value))

/* Forces a vector into a register here. Otherwise gcc may reload it for each use, delay computing
   it, or turn a short loop of stores into a call of memset or memcpy. */
IG_INLINE ig_vec ig_in_register(ig_vec v) {
#if defined(IG_AVX512) || defined(IG_AVX2)
  __asm__("" : "+v"(v));
#endif
  return v;
}

/* Prefetches into L2. The address need not be valid. */
IG_INLINE void ig_prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

IG_INLINE int64_t ig_round_up(int64_t size, int64_t step) { return ig_ceil_div(size, step) * step; }

/* The block size that cuts `size` into the fewest equal blocks of at most about `limit`. */
IG_INLINE int64_t ig_block_size(int64_t size, int64_t limit, int64_t multiple) {
  if (size == 0) return multiple;
  return ig_round_up(ig_ceil_div(size, ig_ceil_div(size, limit)), multiple);
}

typedef struct {
  int64_t from, to;
} ig_range;

/* The range of i below `count` for which `start + i * spacing` lies in [0, size). */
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

/* A stretch of K over which each row of A has a constant step. A list of spans lets a convolution
   read its input in place, like the indirection buffer of XNNPACK's IGEMM. */
typedef struct {
  const float *rows[IG_MR]; /* Rows past the tile's last must be readable too. */
  int64_t first, length;           /* The rows of B that it multiplies; at least one. */
} ig_span;

/* The microkernel's arguments, for up to MR rows of C. It works in whole vectors and, unless there
   is just one row, may compute all MR rows: B and C must have room for that. */
typedef struct {
  int rows, columns;
  const ig_span *spans, *spans_end;
  int64_t left_shift, left_step; /* In elements. The shift moves the rows of all spans. */
  const char *right;
  ig_dtype dtype;
  int64_t row_bytes, panel_bytes; /* To the next row (not 0), and to IG_PANEL columns further. */
  float *sums;
  int64_t stride;
  int accumulate; /* If set, C += A B; otherwise C = A B. */
  /* At each step of K, tiles of more than two rows prefetch `ahead` and add `ahead_step` to it. If
     IG_TILE_PREFETCHES is 2, they also prefetch `ahead + panel_bytes`. */
  uintptr_t ahead, ahead_step;
} ig_tile;

/* Each accumulator starts from zero and takes its terms in the order of the spans, whatever the
   tile's shape. The old C is added last, so that rounding errors do not pile up over blocks. */
#define ig_microkernel IG_LINK_NAME(microkernel)
void ig_microkernel(ig_tile *tile);

/* Runs the microkernel on an ordinary matrix A, whose rows are `stride` elements apart. */
IG_INLINE void ig_microkernel_strided(ig_tile *tile, const float *left, int64_t stride,
                                      int64_t depth) {
  ig_span span = {.length = depth};
  IG_UNROLLED(r, IG_MR, IG_MR)
    span.rows[r] = r < tile->rows ? left + r * stride : left;
  tile->left_shift = 0;
  tile->spans = &span;
  tile->spans_end = &span + (depth > 0);
  ig_microkernel(tile);
}

/* A block of a matrix. Strides count bytes. */
typedef struct {
  const char *start;
  ig_dtype dtype;
  int64_t rows, columns;
  int64_t row_bytes, column_bytes, panel_bytes;
} ig_block;

/* Packs a block as float32 rows that are `stride` apart, each padded with zeros to a whole vector.
   A single square of IG_LANES by IG_LANES may be transposed in place. */
#define ig_pack_block IG_LINK_NAME(pack_block)
void ig_pack_block(const ig_block *block, float *to, int64_t stride);

/* GEMV: `to[i]` is the dot product of `vector` and row i. Rows are dense, and `stride` apart. */
#define ig_gemv IG_LINK_NAME(gemv)
void ig_gemv(const float *vector, const float *rows, int64_t stride, int64_t count, int64_t depth,
             float *to);
