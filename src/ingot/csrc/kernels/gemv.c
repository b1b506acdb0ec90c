/* GEMV as dot products, for a matrix that is read too few times to repay packing. */
#include "microkernel.h"

/* How many rows are read at once, each into its own accumulator. */
#define STREAMS (IG_LANES < 8 ? IG_LANES : 8)
#define EACH_STREAM IG_UNROLLED(i, STREAMS, STREAMS)

/* A horizontal add: the sums of pairs of adjacent lanes of `a`, and then of `b`. */
IG_INLINE ig_vec add_pairs(ig_vec a, ig_vec b) {
  ig_mask even = 2 * ig_lane_numbers();
  return ig_permute_pair(a, b, even) + ig_permute_pair(a, b, even + 1);
}

void ig_gemv(const ig_real *vector, const ig_real *rows, int64_t stride, int64_t count,
             int64_t depth, ig_real *to) {
  int64_t whole = depth & -IG_LANES;
  for (int64_t first = 0; first < count; first += STREAMS) {
    int streams = ig_smaller(STREAMS, count - first);
    const ig_real *row[STREAMS];
    ig_vec sum[STREAMS];
    EACH_STREAM {
      row[i] = rows + (first + ig_smaller(i, streams - 1)) * stride;
      sum[i] = (ig_vec){0};
    }
    for (int64_t at = 0; at < whole; at += IG_LANES) {
      ig_vec factor = ig_load(vector + at);
      EACH_STREAM sum[i] = ig_fma(factor, ig_load(row[i] + at), sum[i]);
    }
    if (whole < depth) {
      ig_vec factor = ig_load_first(vector + whole, depth - whole);
      EACH_STREAM sum[i] = ig_fma(factor, ig_load_first(row[i] + whole, depth - whole), sum[i]);
    }
    /* A tree reduction: each round halves the vectors, and each stream's lanes in them. */
    IG_UNROLLED(round, __builtin_ctz(IG_LANES), 4) {
      int pairs = STREAMS >> (round + 1);
      IG_UNROLLED(i, pairs, STREAMS / 2) sum[i] = add_pairs(sum[2 * i], sum[2 * i + 1]);
      if (pairs == 0) sum[0] = add_pairs(sum[0], sum[0]);
    }
    ig_store_first(to + first, sum[0], streams);
  }
}
