/* The parts of the microkernel's template that are particular to formats.h. */
#pragma once

#include "microkernel.h"

#define EACH_ROW IG_UNROLLED(r, rows, IG_MOST_ROWS)
#define EACH_VECTOR IG_UNROLLED(v, vectors, IG_MOST_VECTORS)

IG_INLINE ig_mask ig_right_words(const char *line, int vector, int64_t panel_bytes) {
  int column = vector * IG_LANES;
  const char *panel = line + column / IG_PANEL * panel_bytes;
  return (ig_mask)ig_load((const float *)panel + column % IG_PANEL);
}

/* A tile of few rows waits for memory. With one panel it reads one stream, which goes on in the
   next panel, so it can ask far ahead. With several it stays within those. */
IG_INLINE void ig_prefetch_panels(const char *line, int64_t panel_bytes, int rows, int vectors) {
  int panels = rows < 4 ? ig_ceil_div(vectors * IG_LANES, IG_PANEL) : 0;
  int ahead = (panels == 1 ? 48 : 8) * IG_PANEL_ROW_BYTES;
  IG_UNROLLED(p, panels, IG_MOST_VECTORS)
    __builtin_prefetch((const void *)((uintptr_t)line + p * panel_bytes + ahead));
}

/* One row of B. */
IG_INLINE void ig_word_step(ig_sums sum, const float *const left[IG_MR], int64_t at, int64_t below,
                            const char *line, int64_t panel_bytes, int rows, int vectors,
                            int format) {
  ig_prefetch_panels(line, panel_bytes, rows, vectors);
  IG_UNROLLED(part, ig_parts(format), 4) {
    ig_mask factor[IG_MOST_VECTORS];
    EACH_VECTOR {
      ig_mask words = ig_right_words(line, v, panel_bytes);
      factor[v] = (ig_mask)ig_in_order((ig_vec)ig_right_part(words, part, format));
    }
    EACH_ROW {
      ig_mask words = ig_left_part((const char *)ig_left_element(left, r, at, below), part, format);
      EACH_VECTOR sum[r][v] = ig_dot_words(sum[r][v], words, factor[v], format);
    }
  }
}

/* Like `ig_end_round` for each row in so many bytes of B, but skips the rounds that only wait. */
IG_INLINE void ig_end_steps(ig_prefetcher *next, const ig_tile *tile, int64_t panel_bytes, int rows,
                            int vectors, uintptr_t bytes) {
  uintptr_t steps = bytes / IG_PANEL_ROW_BYTES;
  while (IG_PREFETCHED_LINES && next->wait - 1 < steps) {
    steps -= next->wait, next->wait = 1;
    ig_end_round(next, tile, panel_bytes, rows, vectors, 1);
  }
  next->wait -= steps;
}

/* Multiplies a span of a grouped format. The integers of each group are scaled, and added to
   `total`, for which there are no registers left. */
IG_INLINE void ig_sum_groups(ig_sums total, const ig_tile *tile, const float *const left[IG_MR],
                             int64_t at, const char *line, int64_t steps, ig_prefetcher *next,
                             int rows, int vectors, int format) {
  const int has_scales = format == IG_NIBBLE_GROUPS;
  int64_t panel_bytes = tile->panel_bytes;
  int is_wide = has_scales && tile->scaling->has_wide_scales;
  for (const char *end = line + steps * IG_PANEL_ROW_BYTES; line != end;) {
    const char *first = line;
    int64_t group_bytes = tile->scaling->group_rows * IG_PANEL_ROW_BYTES;
    const char *stop = line + ig_smaller(end - line, group_bytes);
    int64_t start = at;
#define HEADER ((const ig_group_header *)(left[r] + start))
    ig_sums sum;
    EACH_ROW EACH_VECTOR {
      sum[r][v] = has_scales ? ig_fresh_zeros() : (ig_vec)((ig_mask){0} + HEADER->first_sum);
    }
    if (has_scales) ig_prefetch_panels(line, panel_bytes, rows, vectors);
    /* With this branch in the loop below, gcc would spill the sums. */
    if (rows >= 4) ig_end_steps(next, tile, panel_bytes, rows, vectors, stop - line);
    at += IG_HEADER_WORDS, line += (has_scales + is_wide) * IG_PANEL_ROW_BYTES;
    do {
      ig_word_step(sum, left, at, 0, line, panel_bytes, rows, vectors, format);
      at += ig_left_words(format);
    } while ((line += IG_PANEL_ROW_BYTES) != stop);
    EACH_VECTOR {
      ig_bits both = has_scales ? (ig_bits)ig_right_words(first, v, panel_bytes) : (ig_bits){0};
      ig_vec scale = (ig_vec)(both << 16), middle = (ig_vec)(both & 0xffff0000);
      if (is_wide) {
        scale = (ig_vec)both;
        middle = (ig_vec)ig_right_words(first + IG_PANEL_ROW_BYTES, v, panel_bytes);
      }
      ig_vec lowest = middle - 8 * scale;
      EACH_ROW {
        ig_vec group = ig_sum_as_float(sum[r][v]);
        if (has_scales) group = ig_fma(group, scale, lowest * HEADER->total);
        total[r][v] = ig_fma(group, ig_splat(HEADER->scale), total[r][v]);
      }
    }
#undef HEADER
  }
}

/* Scales a tile's sums by column. The bias goes in only once, however K is divided. */
IG_INLINE void ig_scale_sums(ig_sums sum, const ig_tile *tile, int64_t column, int rows,
                             int vectors, int format) {
  if (format == IG_BFLOAT16_PAIRS || format == IG_NIBBLE_GROUPS) return;
  EACH_VECTOR {
    int64_t at = column + v * IG_LANES;
    ig_vec scale = ig_load(tile->scaling->scales + at), bias = {0};
    if (ig_is_bytes(format) && !tile->accumulate) bias = ig_load(tile->scaling->biases + at);
    EACH_ROW {
      ig_vec own = sum[r][v];
      sum[r][v] = ig_is_bytes(format) ? ig_fma(ig_sum_as_float(own), scale, bias) : own * scale;
    }
  }
}

#undef EACH_ROW
#undef EACH_VECTOR
