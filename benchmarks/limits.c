/* Loops that do nothing but multiply-adds, and nothing but reads. */
#include "simd.h"

/* More independent chains than any CPU needs to hide the latency, and all in registers. */
enum { CHAINS = 12, READS = 8 };

/* Returns the number of floating-point operations done. */
double multiply_add(int64_t steps, float factor, float *sink) {
  ig_vec sums[CHAINS], v = ig_splat(factor);
  IG_UNROLL_FULLY
  for (int chain = 0; chain < CHAINS; chain++) sums[chain] = v * (float)(chain + 1);
  for (int64_t step = 0; step < steps; step++) {
    IG_UNROLL_FULLY
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = ig_fma(sums[chain], v, v);
  }
  IG_UNROLL_FULLY
  for (int chain = 0; chain < CHAINS; chain++) v += sums[chain];
  *sink = ig_sum_lanes(v);
  return 2.0 * IG_LANES * CHAINS * steps;
}

/* Returns the number of bytes read. Several streams at once keep more misses in flight than one. */
double read_memory(const float *data, int64_t count, int64_t passes, float *sink) {
  int64_t length = count / (READS * IG_LANES) * IG_LANES;
  ig_vec sums[READS] = {0}, total = {0};
  for (int64_t pass = 0; pass < passes; pass++)
    for (int64_t index = 0; index < length; index += IG_LANES) {
      IG_UNROLL_FULLY
      for (int stream = 0; stream < READS; stream++)
        sums[stream] += ig_load(data + stream * length + index);
    }
  IG_UNROLL_FULLY
  for (int stream = 0; stream < READS; stream++) total += sums[stream];
  *sink = ig_sum_lanes(total);
  return (double)sizeof(float) * READS * length * passes;
}
