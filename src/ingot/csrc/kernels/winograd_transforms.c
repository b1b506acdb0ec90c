/* The transforms of a patch, with channels in the lanes: winograd_axis.h along each axis. */
#include "winograd_axis.h"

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
