/* The CPU as the hot kernels see it, and the helpers that they share.

   The instruction set fixes the shape of a microkernel's tile. The size of the cache comes at run
   time, in an `ig_cpu`, and chooses only blocks that leave the order of additions alone. */
#pragma once

#include "hot_kernels.h"
#include "scalar.h"
#include "simd.h"

/* MR, and NR in vectors. The accumulators, one row of B and a broadcast of A fill the registers. */
#define IG_MR 6
#define IG_NR_VECTORS (IG_REGISTERS / 8)
#define IG_NR (IG_NR_VECTORS * IG_LANES)

/* Eight accumulators hide the latency of an FMA, so a narrow tile is tall and a short one wide. */
#define IG_MOST_ROWS (2 * IG_MR)
#define IG_MOST_VECTORS 8
typedef ig_vec ig_sums[IG_MOST_ROWS][IG_MOST_VECTORS];

/* The steps of K in a round of the microkernel. With 16 registers a step is so short that the
   loop's own instructions would hold it up. With AVX-512 a step is long, and gcc would move sums
   between registers. Without vector registers, unrolling only costs room. */
#if defined(IG_AVX2)
#define IG_K_UNROLL 4
#elif defined(IG_NEON) || defined(IG_SSE2)
#define IG_K_UNROLL 2
#else
#define IG_K_UNROLL 1
#endif

/* The lines of each panel that the microkernel prefetches at once. */
#define IG_PREFETCHED_LINES (IG_K_UNROLL > 2 ? IG_K_UNROLL / 2 : IG_K_UNROLL > 1 || IG_FUSED)

/* Whether the library has any of formats.h. */
#define IG_HAS_WORDS (IG_BYTE_INPUTS || IG_INT8_WEIGHTS || IG_INT4_WEIGHTS || IG_BFLOAT16_WEIGHTS)

/* A number of columns that is a multiple of NR on every CPU. */
#define IG_STRIP IG_REALS(64)
#define IG_CACHE_LINE 64

/* So many reals stay in L1 beside the other operands. */
#define IG_L1_REALS IG_REALS(8192)

/* How many reals fill that share of L2, in eighths. */
IG_INLINE int64_t ig_l2_reals(const ig_cpu *cpu, int eighths) {
  return cpu->l2_bytes / 8 * eighths / (int64_t)sizeof(ig_real);
}

/* A loop that is always unrolled, so that the arrays it indexes live in registers. `count` may be a
   parameter of an inlined function; `limit` caps it, and is a constant even before inlining, which
   is when clang unrolls. gcc would only take longer over the rounds that do nothing. */
#if defined(__clang__)
#define IG_UNROLLED(index, count, limit) \
  _Pragma("GCC unroll 32") for (int index = 0; index < (limit); index++) if (index < (count))
#else
#define IG_UNROLLED(index, count, limit) \
  _Pragma("GCC unroll 32")               \
  for (int index = 0, index##_end = ig_smaller(count, limit); index < index##_end; index++)
#endif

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

/* The same, and keeps its place among such calls. Left free, gcc mixes the steps of an unrolled
   loop, and runs out of registers. */
IG_INLINE ig_vec ig_in_order(ig_vec v) {
#if defined(IG_AVX512) || defined(IG_AVX2)
  __asm__ volatile("" : "+v"(v));
#endif
  return v;
}

/* `sum + a * b`, for a loop that is unrolled in few registers. Left free, gcc moves sums about. */
IG_INLINE ig_vec ig_accumulate(ig_vec sum, ig_vec a, ig_vec b) {
#if defined(IG_AVX2)
  __asm__ volatile("vfmadd231p" IG_FOR_REAL("s", "d") " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return ig_fma(a, b, sum);
#endif
}

/* Zeros in a register of their own. gcc would copy one register to all, which on some cores takes
   the place of multiply-adds. */
IG_INLINE ig_vec ig_fresh_zeros(void) {
  ig_vec zeros = {0};
#if defined(IG_AVX512) && defined(__AVX512VL__)
  __asm__ volatile("vpxord %x0, %x0, %x0" : "=v"(zeros));
#endif
  return zeros;
}

/* The simple epilogue to apply in registers, or NULL. Without real vectors that only costs room. */
IG_INLINE const ig_simple *ig_in_registers(const ig_call *call) {
  return (IG_SIMPLE_EPILOGUES || IG_BYTE_EPILOGUES) && IG_FUSED ? call->simple : NULL;
}

/* The same as an `ig_byte_simple`, or NULL if it is not one. */
IG_INLINE const ig_byte_simple *ig_as_bytes(const ig_simple *simple) {
  return IG_BYTE_EPILOGUES && !simple->result ? (const void *)simple : NULL;
}

/* The function that applies it to a tile in memory. */
IG_INLINE ig_epilogue *ig_epilogue_of(const ig_simple *simple) {
#if IG_BYTE_EPILOGUES
  if (ig_as_bytes(simple)) return ig_byte_epilogue;
#endif
  return (void)simple, IG_SIMPLE_EPILOGUES ? ig_simple_epilogue : NULL;
}

/* Prefetches into L2. The address need not be valid. */
IG_INLINE void ig_prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

/* Moves a pointer as an integer, since even forming one out of bounds is undefined. */
IG_INLINE ig_real *ig_moved(const ig_real *start, int64_t reals) {
  return (ig_real *)((uintptr_t)start + (uintptr_t)reals * sizeof(ig_real));
}

IG_INLINE int64_t ig_round_up(int64_t size, int64_t step) { return ig_ceil_div(size, step) * step; }

IG_INLINE int64_t ig_within(int64_t size, int64_t least, int64_t most) {
  return ig_smaller(ig_larger(size, least), most);
}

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

/* The first pixel of a unit, where each line along `axis` is cut into units of so many `pixels`. */
IG_INLINE int64_t ig_first_pixel(const ig_conv_axis *axis, int64_t pixels, int64_t unit) {
  int64_t part = ig_split_digit(&unit, ig_ceil_div(axis->output, pixels));
  return unit * axis->output + part * pixels;
}

IG_INLINE int ig_is_inside(const ig_conv_axis *axis, int64_t coordinate) {
  return (uint64_t)coordinate < (uint64_t)axis->input;
}

/* An odd number of cache lines, so that a column falls into all the sets of a cache. */
IG_INLINE int64_t ig_dense_stride(int64_t columns) {
  return ig_round_up(columns, IG_PANEL) | IG_PANEL;
}

IG_INLINE int64_t ig_count_taps(const ig_conv_axis *axes) {
  return axes[0].taps * axes[1].taps * axes[2].taps;
}

IG_INLINE int64_t ig_count_pixels(int64_t batch, const ig_conv_axis *axes) {
  return batch * axes[0].output * axes[1].output * axes[2].output;
}
