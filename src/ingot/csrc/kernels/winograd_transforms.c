/* Along one axis, 4 outputs of a filter with 3 taps are the coefficients of a product of
   polynomials. Both factors are evaluated at some points, multiplied there, and interpolated back.

   With a step of 1 that is F(4, 3): 6 multiplications in place of 12. With a step of 2, the outer
   taps meet only even inputs, as F(4, 2) in 5 multiplications, and the middle tap takes 4 more. */
#include "winograd_transforms.h"

#include "vmath.h"

#define EACH(index, count) IG_UNROLLED(index, count, IG_MOST_POINTS_ON_AXIS)
#define POINTS(step) (step == 1 ? 6 : 9)

/* F(4, 3) has the points 0, infinity, NEAR, -NEAR, FAR and -FAR. These round better than 1 and 2.
   F(4, 2) has 0, infinity, 1, -1 and HALF. */
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define HALF 0.5f

/* The input transform, B^T d. */
IG_INLINE void transform_input(int step, const ig_vec *in, ig_vec *out) {
  if (step == 2) {
    ig_vec low = in[4] - in[0], middle = in[6] - in[2], high = in[8] - in[4];
    out[0] = ig_add_scaled(middle, low, -HALF);
    out[1] = ig_add_scaled(high, middle, -HALF);
    out[2] = ig_add_scaled(ig_add_scaled(in[6], in[4], 1 - HALF), in[2], -HALF);
    out[3] = ig_add_scaled(ig_add_scaled(in[6], in[4], -1 - HALF), in[2], HALF);
    out[4] = middle;
    EACH(i, 4) out[5 + i] = in[2 * i + 1];
    return;
  }
  EACH(i, 2) {
    out[i] = ig_add_scaled(ig_add_scaled(in[4 + i], in[2 + i], -NEAR2 - FAR2), in[i], NEAR2 * FAR2);
    ig_vec even = ig_add_scaled(in[4], in[2], i ? -NEAR2 : -FAR2);
    ig_vec odd = ig_add_scaled(in[3], in[1], i ? -NEAR2 : -FAR2);
    out[2 + 2 * i] = ig_add_scaled(even, odd, i ? FAR : NEAR);
    out[3 + 2 * i] = ig_add_scaled(even, odd, i ? -FAR : -NEAR);
  }
}

/* The filter transform, G g, at one of the three pairs of points. */
IG_INLINE void transform_taps(int step, int pair, const ig_vec taps[3], ig_vec out[2]) {
  if (pair == 0) {
    out[0] = taps[0], out[1] = taps[2];
  } else if (step == 2) {
    out[0] = pair == 1 ? taps[0] + taps[2] : ig_add_scaled(taps[0], taps[2], HALF);
    out[1] = pair == 1 ? taps[0] - taps[2] : taps[1];
  } else {
    float point = pair == 1 ? NEAR : FAR;
    ig_vec even = ig_add_scaled(taps[0], taps[2], point * point);
    out[0] = ig_add_scaled(even, taps[1], point);
    out[1] = ig_add_scaled(even, taps[1], -point);
  }
}

/* The output transform, A^T m. It also divides by the constants of Lagrange's formula. */
IG_INLINE void transform_output(int step, const ig_vec *in, ig_vec out[IG_PATCH_SIDE]) {
  if (step == 2) {
    const float half = 1 / (HALF * (HALF * HALF - 1)), minus = -1 / (2 * (1 + HALF));
    ig_vec plus = in[2] * (1 / (2 * (1 - HALF)));
    ig_vec even = ig_add_scaled(plus, in[3], minus), odd = ig_add_scaled(plus, in[3], -minus);
    out[0] = ig_add_scaled(ig_add_scaled(in[5], in[0], 1 / HALF), in[4], half) + even;
    out[1] = ig_add_scaled(in[6], in[4], half * HALF) + odd;
    out[2] = ig_add_scaled(in[7], in[4], half * HALF * HALF) + even;
    out[3] = ig_add_scaled(in[8] + in[1], in[4], half * HALF * HALF * HALF) + odd;
    return;
  }
  const float near = 1 / (2 * NEAR2 * (NEAR2 - FAR2)), far = 1 / (2 * FAR2 * (FAR2 - NEAR2));
  ig_vec near_sum = in[2] + in[3], near_difference = in[2] - in[3];
  ig_vec far_sum = in[4] + in[5], far_difference = in[4] - in[5];
  out[0] = ig_add_scaled(ig_add_scaled(in[0] * (1 / (NEAR2 * FAR2)), near_sum, near), far_sum, far);
  out[1] = ig_add_scaled(near_difference * (near * NEAR), far_difference, far * FAR);
  out[2] = ig_add_scaled(near_sum * (near * NEAR2), far_sum, far * FAR2);
  out[3] = ig_add_scaled(ig_add_scaled(in[1], near_difference, near * NEAR * NEAR2), far_difference,
                         far * FAR * FAR2);
}

/* The templates. `step`, and whether the filter is `square` or one line, are constants. */

IG_INLINE void input(const float *const *pixels, ig_grid_rows to, int step, int square) {
  const int across = POINTS(step), down = square ? across : 1;
  for (int64_t next = 0; next < to.width; next += IG_LANES) {
    /* The last vector overlaps the one before, which spares it a mask. */
    int64_t channel = ig_smaller(next, to.width - IG_LANES);
    ig_vec half[IG_MOST_POINTS_ON_AXIS][IG_MOST_POINTS_ON_AXIS];
    ig_vec in[IG_MOST_POINTS_ON_AXIS], out[IG_MOST_POINTS_ON_AXIS];
    for (int x = 0; x < across; x++) {
      EACH(y, down) {
        const float *pixel = pixels[x * down + y];
        out[y] = in[y] =
            __builtin_expect(pixel != NULL, 1) ? ig_load(pixel + channel) : (ig_vec){0};
      }
      if (square) transform_input(step, in, out);
      EACH(y, down) half[y][x] = out[y];
    }
    float *point = to.start + channel;
    for (int y = 0; y < down; y++) {
      transform_input(step, half[y], out);
      EACH(x, across) {
        ig_store(point, out[x]);
        point = ig_moved(point, to.point);
        IG_OPAQUE(point);
      }
    }
  }
}

/* Taps often lie in one set of the cache, and drive each other out. So a cache line is used up at
   once, if there are registers for that. */
#define AT_ONCE (IG_LANES == 8 ? 2 : 1)

IG_INLINE void filter(ig_filter_rows from, ig_grid_rows to, int step, int square, int pair) {
  int64_t size = ig_element_bytes(from.dtype);
  for (int64_t row = 0; row < from.rows; row++) {
    for (int column = 0; column < IG_PANEL; column += AT_ONCE * IG_LANES) {
      const char *start = from.start + row * from.row + column * size;
      ig_vec half[AT_ONCE][2][3], taps[3], out[2];
      EACH(x, 3) EACH(v, AT_ONCE) {
        EACH(y, square ? 3 : 1)
          out[0] = taps[y] =
              ig_load_widened(start + (3 * y + x) * from.tap + v * IG_LANES * size, from.dtype);
        if (square) transform_taps(step, pair, taps, out);
        EACH(y, 1 + square) half[v][y][x] = ig_in_order(out[y]);
      }
      float *point = to.start + row * to.width + column;
      EACH(y, 1 + square) EACH(across, 3) {
        EACH(v, AT_ONCE) {
          transform_taps(step, across, half[v][y], out);
          EACH(x, 2) ig_store(point + x * to.point + v * IG_LANES, out[x]);
        }
        point = ig_moved(point, 2 * to.point);
        IG_OPAQUE(point);
      }
    }
  }
}

IG_INLINE int output(ig_grid_rows from, float *to, int64_t line, int step, int square) {
  const int across = POINTS(step), down = square ? across : 1;
  ig_vec total = {0};
  for (int64_t column = 0; column < from.width; column += IG_LANES) {
    ig_vec half[IG_PATCH_SIDE][IG_MOST_POINTS_ON_AXIS];
    ig_vec in[IG_MOST_POINTS_ON_AXIS], out[IG_PATCH_SIDE];
    const float *point = from.start + column;
    for (int y = 0; y < down; y++) {
      EACH(x, across) {
        in[x] = ig_load(point);
        point = ig_moved(point, from.point);
        IG_OPAQUE(point);
      }
      transform_output(step, in, out);
      EACH(x, IG_PATCH_SIDE) half[x][y] = out[x];
    }
    for (int x = 0; x < IG_PATCH_SIDE; x++) {
      if (square) transform_output(step, half[x], out);
      else out[0] = half[x][0];
      EACH(y, square ? IG_PATCH_SIDE : 1) ig_store(to + y * line + x * from.width + column, out[y]);
      total += square ? (out[0] + out[1]) + (out[2] + out[3]) : out[0];
    }
  }
  return ig_all(total - total == 0);
}

#define DEFINE_FILTER(step, square, pair)                                                  \
  static void filter_##step##_##square##_##pair(ig_filter_rows from, ig_grid_rows to) { \
    filter(from, to, step, square, pair);                                                  \
  }
#define DEFINE(step, square)                                                         \
  static void input_##step##_##square(const float *const *pixels, ig_grid_rows to) { \
    input(pixels, to, step, square);                                                 \
  }                                                                                  \
  static int output_##step##_##square(ig_grid_rows from, float *to, int64_t line) {  \
    return output(from, to, line, step, square);                                     \
  }                                                                                  \
  DEFINE_FILTER(step, square, 0)
#if IG_WINOGRAD_LINES
DEFINE(1, 0) DEFINE(2, 0)
#define LINE(step) \
  {1, 1, POINTS(step), input_##step##_0, {filter_##step##_0_0}, output_##step##_0}
#else
#define LINE(step) {0}
#endif
#if IG_WINOGRAD_SQUARES
DEFINE(1, 1) DEFINE_FILTER(1, 1, 1) DEFINE_FILTER(1, 1, 2)
DEFINE(2, 1) DEFINE_FILTER(2, 1, 1) DEFINE_FILTER(2, 1, 2)
#define SQUARE(step)                                                  \
  {IG_PATCH_SIDE, POINTS(step), POINTS(step), input_##step##_1, \
   {filter_##step##_1_0, filter_##step##_1_1, filter_##step##_1_2}, output_##step##_1}
#else
#define SQUARE(step) {0}
#endif

const ig_winograd_scheme ig_winograd_schemes[2][2] = {{LINE(1), LINE(2)}, {SQUARE(1), SQUARE(2)}};
