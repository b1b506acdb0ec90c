/* The formats in which the microkernel takes its operands, besides reals and 16-bit floats.

   In all of them an element of A or B is a word of 32 bits, which holds several steps of K. So the
   GEMM and the convolution move words as they would move float32, and only the microkernel knows
   what is in them. C is float32. */
#pragma once

#include "tiles.h"

#if IG_HAS_WORDS
#include "simd_bytes.h"
#endif

/* These continue `ig_dtype`. Where a format's name does not start with FULL, pairs of bytes fit. */
enum {
  IG_BFLOAT16_PAIRS = 16,
  /* A has unsigned bytes and B signed ones. Each column has a scale and a bias. */
  IG_BYTES,
  IG_FULL_BYTES,
  /* A has signed bytes, in groups with a scale each. B has bytes plus 128, and column scales. */
  IG_BYTE_GROUPS,
  IG_FULL_BYTE_GROUPS,
  /* A is the same. A group of B has a scale and a middle for each column, as bfloat16 in one row
     or float32 in two, and then 4-bit steps from that middle, plus 8.
     The low nibbles come first along K. */
  IG_NIBBLE_GROUPS
};

IG_INLINE int ig_is_words(int format) { return IG_HAS_WORDS && format >= IG_BFLOAT16_PAIRS; }
IG_INLINE int ig_is_bytes(int format) { return format == IG_BYTES || format == IG_FULL_BYTES; }
IG_INLINE int ig_is_grouped(int format) { return format >= IG_BYTE_GROUPS; }

/* A format of bytes, or its FULL twin if that is asked for and takes other instructions here. */
#define IG_FULL_IF(is_full, format) ((format) + (IG_FULL_RANGE && IG_GAINS_BY_PAIRS && (is_full)))

/* What turns sums of integers into C. The arrays go on to the end of the last panel. */
typedef struct {
  const float *scales, *biases;
  const int32_t *totals; /* The sum of each column of B. */
  int group_rows;        /* How many rows of B a group has. */
  int has_wide_scales;   /* Whether two of those are its scales and middles. */
} ig_scaling;

/* The words before each group of a row of A. */
typedef struct {
  float scale;
  union {
    int32_t first_sum; /* What makes up for the bias in bytes of B. */
    float total;       /* For nibbles: the sum of the group's bytes. */
  };
} ig_group_header;

#define IG_HEADER_WORDS 2

#if IG_HAS_WORDS

IG_INLINE int ig_byte_parts(int format) {
  int pairs_fit = format != IG_FULL_BYTES && format != IG_FULL_BYTE_GROUPS;
  return IG_GAINS_BY_PAIRS && !pairs_fit ? 2 : IG_BYTE_PARTS;
}

/* In how many parts a word of B is multiplied. */
IG_INLINE int ig_parts(int format) {
  if (format == IG_BFLOAT16_PAIRS) return IG_BFLOAT16_PARTS;
  return ig_byte_parts(format) * (format == IG_NIBBLE_GROUPS ? 2 : 1);
}

/* The words of A for each word of B. An A that a kernel has packed is in parts already. */
IG_INLINE int ig_left_words(int format) { return ig_is_bytes(format) ? 1 : ig_parts(format); }

IG_INLINE ig_mask ig_right_part(ig_mask words, int part, int format) {
  int parts = ig_byte_parts(format);
  if (format == IG_BFLOAT16_PAIRS) return (ig_mask)ig_bfloat16_part(words, part);
  if (ig_is_bytes(format)) return ig_signed_part(words, part, parts);
  if (format != IG_NIBBLE_GROUPS) return ig_unsigned_part(words, part, parts);
  int shift = part / parts * 4 + part % parts * 8;
  return (ig_mask)((ig_bits)words >> shift & (parts == 1 ? 0x0f0f0f0f : 0x000f000f));
}

/* In all lanes, a part of the words of A that go with one word of B. They need no alignment. */
IG_INLINE ig_mask ig_left_part(const char *words, int part, int format) {
  int32_t word;
  __builtin_memcpy(&word, words + (ig_is_bytes(format) ? 0 : 4 * part), sizeof word);
  ig_mask all = (ig_mask){0} + word;
  return ig_is_bytes(format) ? ig_unsigned_part(all, part, ig_byte_parts(format)) : all;
}

/* Except for bfloat16, the sums are the bits of integers. */
IG_INLINE ig_vec ig_dot_words(ig_vec sum, ig_mask left, ig_mask right, int format) {
  if (format == IG_BFLOAT16_PAIRS) return ig_dot_bfloat16(sum, (ig_vec)left, (ig_vec)right);
  ig_mask u = ig_is_bytes(format) ? left : right, s = ig_is_bytes(format) ? right : left;
  return ig_dot_bytes(sum, u, s, ig_byte_parts(format));
}

IG_INLINE ig_vec ig_sum_as_float(ig_vec sum) {
  return __builtin_convertvector((ig_mask)sum, ig_vec);
}

/* Where the sums of IG_BYTES start, to make up for IG_UNSIGNED_BIAS. */
IG_INLINE ig_vec ig_first_byte_sums(const ig_scaling *scaling, int64_t column) {
  if (!IG_UNSIGNED_BIAS) return ig_fresh_zeros();
  return (ig_vec)((ig_mask)ig_load((const float *)scaling->totals + column) * IG_UNSIGNED_BIAS);
}

/* Applies an `ig_byte_simple` to a tile in registers, and stores its first `stored` rows. `at` is
   the tile's offset in the result. */
IG_INLINE void ig_finish_bytes(ig_sums sum, int rows, int vectors, int stored,
                               const ig_byte_simple *simple, int64_t at, int64_t column) {
#define EACH_ROW IG_UNROLLED(r, rows, IG_MOST_ROWS)
#define EACH_VECTOR IG_UNROLLED(v, vectors, 4)
  int64_t stride = simple->floats.stride;
  if (simple->residual) {
    const uint8_t *from = simple->residual + at;
    const float *scales = simple->residual_scales + column;
    EACH_ROW {
      EACH_VECTOR {
        ig_vec steps = ig_sum_as_float((ig_vec)ig_load_small(from + v * IG_LANES, 1, 1, IG_LANES));
        sum[r][v] = ig_in_order(sum[r][v] + steps * ig_load(scales + v * IG_LANES));
      }
      if (r + 1 < stored) from += stride;
      IG_OPAQUE(from);
    }
  }
  if (simple->floats.low > 0) {
    EACH_ROW EACH_VECTOR sum[r][v] = ig_max_raw(sum[r][v], ig_splat(simple->floats.low));
  }
  ig_vec high = ig_splat(simple->floats.high);
  uint8_t *to = simple->result + at;
  EACH_ROW {
    ig_mask whole[4];
    EACH_VECTOR whole[v] = ig_nearest(ig_min_raw(sum[r][v], high));
    IG_UNROLLED(v, 4, 4) whole[v] = whole[v % vectors];
    ig_store_first_bytes(to, ig_pack_bytes(whole), vectors * IG_LANES);
    if (r + 1 == stored) break;
    to += stride;
    IG_OPAQUE(to);
  }
#undef EACH_ROW
#undef EACH_VECTOR
}

#endif

/* These take the `Rounding` of `ig_quantized`. */

IG_INLINE int ig_has_nibbles(int64_t rounding) {
  return IG_INT4_WEIGHTS && (rounding == IG_NIBBLES_BY_64 || rounding == IG_FINE_NIBBLES);
}

IG_INLINE int ig_has_bytes(int64_t rounding) {
  int is_full = IG_FULL_RANGE && rounding == IG_FULL_BYTES_BY_64;
  return IG_INT8_WEIGHTS && (is_full || rounding == IG_BYTES_BY_64 || rounding == IG_FINE_BYTES);
}

IG_INLINE int ig_has_halves(int64_t rounding) {
  return IG_BFLOAT16_WEIGHTS && rounding == IG_HALVES;
}

/* The rows of words in the weights. */
IG_INLINE int64_t ig_quantized_rows(int64_t rounding, int64_t depth) {
  if (rounding == IG_FINE_NIBBLES) return ig_ceil_div(depth, 32) * 6;
  if (rounding == IG_NIBBLES_BY_64) return ig_ceil_div(depth, 64) * 9;
  return ig_ceil_div(depth, rounding == IG_HALVES ? 2 : 4);
}
