/* Dot products of one vector with many rows, for operands that are read too few times to copy. */
#include "tile.h"

#define STREAMS 8

void ig_tile_dots(const float *vector, const float *rows, int64_t stride, int64_t count,
                  int64_t depth, float *to) {
  int64_t whole = depth - depth % IG_LANES;
  for (int64_t first = 0; first < count; first += STREAMS) {
    int64_t last = ig_least(STREAMS, count - first) - 1;
    const float *row[STREAMS];
    ig_vec sum[STREAMS];
#define EACH_STREAM IG_UNROLLED(i, STREAMS, STREAMS)
    EACH_STREAM {
      row[i] = rows + (first + ig_least(i, last)) * stride;
      sum[i] = (ig_vec){0};
    }
    for (int64_t at = 0; at < whole; at += IG_LANES) {
      ig_vec factor = ig_load(vector + at);
      EACH_STREAM sum[i] = ig_fma(factor, ig_load(row[i] + at), sum[i]);
    }
    ig_vec sums[STREAMS];
    EACH_STREAM sums[i] = sum[i];
    for (int64_t i = 0; i <= last; i++) {
      ig_vec total = sums[i];
      if (whole < depth) {
        ig_vec tail = ig_load_first(rows + (first + i) * stride + whole, depth - whole);
        total = ig_fma(ig_load_first(vector + whole, depth - whole), tail, total);
      }
      to[first + i] = ig_sum_lanes(total);
    }
  }
}
