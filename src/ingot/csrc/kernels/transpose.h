/* Transposes a tile of an operand into scratch memory, for generated loops. */
#pragma once

#include "scalar.h"
#include "simd_wide.h"

#define IG_TILE_SIDE 64

/* `to[row * IG_TILE_SIDE + column] = from[column * stride + row]`, a square of vectors at a time.
   Past the last column, that one is read again. */
#define IG_DEFINE_TRANSPOSE(width, typed, lanes, load, store)                                    \
  static __attribute__((noinline, unused)) void ig_transpose_tile_##width(                       \
      void *to, const void *from, int64_t stride, int64_t rows, int64_t columns) {               \
    for (int64_t column = 0; column < columns; column += lanes) {                                \
      for (int64_t row = 0; row < rows; row += lanes) {                                          \
        int count = ig_smaller(rows - row, lanes);                                               \
        ig_vec_##typed square[lanes];                                                            \
        for (int i = 0; i < lanes; i++) {                                                        \
          const void *at =                                                                       \
              (const char *)from + (ig_smaller(column + i, columns - 1) * stride + row) * width; \
          square[i] = load;                                                                      \
        }                                                                                        \
        ig_transpose_##typed(square);                                                            \
        IG_UNROLL_FULLY for (int i = 0; i < lanes; i++) {                                        \
          void *at = (char *)to + ((row + i) * IG_TILE_SIDE + column) * width;                   \
          store;                                                                                 \
        }                                                                                        \
      }                                                                                          \
    }                                                                                            \
  }

IG_DEFINE_TRANSPOSE(1, f32, IG_LANES, (ig_vec)ig_load_small(at, 1, 1, count),
                    ig_store_small(at, 1, 1, (ig_mask)square[i], IG_LANES))
IG_DEFINE_TRANSPOSE(2, f32, IG_LANES, (ig_vec)ig_load_small(at, 2, 1, count),
                    ig_store_small(at, 2, 1, (ig_mask)square[i], IG_LANES))
IG_DEFINE_TRANSPOSE(4, f32, IG_LANES, ig_load_first(at, count), ig_store(at, square[i]))
IG_DEFINE_TRANSPOSE(8, f64, IG_HALF_LANES, ig_load_first_f64(at, count),
                    ig_store_f64(at, square[i]))
#undef IG_DEFINE_TRANSPOSE
