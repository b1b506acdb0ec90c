/* The support code of a runtime's generated loops, which the generic kernels call. */
#pragma once

#include "loops.h"
#include "kernel_table.h"

#define IG_MAP_PARAMETERS \
  __attribute__((unused)) const ig_call *call, int length, void *to, const void *const *from

#define IG_EACH_VECTOR \
  for (int i = 0, count; count = ig_smaller(length - i, IG_LANES), i < length; i += IG_LANES)

/* As in compiled kernels, blocks of this many terms are reduced in float32, then in double. */
enum { IG_SERIAL_TERMS = 256, IG_VECTOR_TERMS = 2048 };

/* Reduces float32 rows. It vectorizes along a row if that is dense, and otherwise across rows. The
   three functions combine two vectors, the lanes of one vector, and two blocks. */
IG_INLINE void ig_reduce_floats(const ig_rows *job, float identity,
                                ig_vec (*vectors)(ig_vec, ig_vec), float (*lanes)(ig_vec),
                                double (*blocks)(double, double)) {
  const ig_rows r = *job;
  int is_along = r.from_column == 1 && r.columns >= IG_LANES / 2;
  for (int64_t row = 0; row < r.rows; row += is_along ? 1 : IG_LANES) {
    const float *from = (const float *)r.from + row * r.from_row;
    int rows = is_along ? 1 : ig_smaller(r.rows - row, IG_LANES);
    int64_t terms = is_along ? IG_VECTOR_TERMS : IG_SERIAL_TERMS, start = 0;
    double totals[IG_LANES];
    ig_vec part;
    do {
      int64_t stop = ig_smaller(start + terms, r.columns);
      part = ig_splat(identity);
      if (is_along) {
        for (int64_t i = start; i < stop; i += IG_LANES) {
          int count = ig_smaller(stop - i, IG_LANES);
          ig_vec combined = vectors(part, ig_load_first(from + i, count));
          part = ig_select(ig_first_lanes(count), combined, part);
        }
        part = ig_splat(lanes(part));
      } else if (r.from_row == 1) {
        for (int64_t i = start; i < stop; i++)
          part = vectors(part, ig_load_first(from + i * r.from_column, rows));
      } else {
        for (int64_t i = start; i < stop; i++)
          part = vectors(part, ig_load_strided(from + i * r.from_column, r.from_row, rows));
      }
      if (r.columns <= terms) break;
      for (int lane = 0; lane < rows; lane++)
        part[lane] = totals[lane] = start ? blocks(totals[lane], part[lane]) : part[lane];
    } while ((start += terms) < r.columns);
    float *to = (float *)r.to + row * r.to_row;
    if (r.to_row == 1) ig_store_first(to, part, rows);
    else ig_store_strided(to, r.to_row, part, rows);
  }
}
