/* With pixels in the lanes, the transforms down the lines need no shuffles. Each of the 6 points is
   then a convolution along one line, and 4 output lines take half of the multiplications. */
#include "planar_winograd.h"

#include "winograd_axis.h"

#define MAX_TAPS 7
#define PITCH (IG_PATCH_PIXELS + IG_PANEL)
#define MIN_DEPTH 24 /* With fewer terms or outputs, the transforms cost what they save. */
#define MIN_OUTPUTS 3
#define MIN_PRODUCTS (1 << 22) /* A smaller convolution keeps the plain method's rounding. */

/* The parts of the scratch, in floats for each point. They lie in this order. */
typedef struct {
  int64_t sums, inputs, filter;
} parts;

static parts parts_of(const ig_planar_shape *shape) {
  int64_t inputs = shape->input_channels, outputs = shape->output_channels;
  int64_t filter = ig_round_up(outputs * shape->axes[2].taps * inputs + IG_LANES, IG_PANEL);
  return (parts){outputs * IG_PATCH_PIXELS, inputs * PITCH, filter};
}

__attribute__((cold)) int64_t ig_patch_scratch(const ig_planar_shape *shape) {
  const ig_conv_axis *down = &shape->axes[1], *across = &shape->axes[2];
  int64_t depth = across->taps * shape->input_channels, outputs = shape->output_channels;
  if (down->taps != 3 || down->step != 1 || down->dilation != 1) return 0;
  if (across->taps > MAX_TAPS || across->step != 1 || across->dilation != 1) return 0;
  if (depth < MIN_DEPTH || outputs < MIN_OUTPUTS || outputs > IG_PANEL) return 0;
  if (down->output * across->output < MIN_PRODUCTS / (3 * depth * outputs)) return 0;
  parts sizes = parts_of(shape);
  return POINTS(1) * (sizes.sums + sizes.inputs + sizes.filter) * sizeof(float);
}

void ig_prepare_patches(const ig_planar_shape *shape, const float *filter, float *scratch) {
  parts sizes = parts_of(shape);
  int64_t channels = shape->input_channels, rows = shape->output_channels * shape->axes[2].taps;
  float *to = scratch + POINTS(1) * (sizes.sums + sizes.inputs);
  /* A row's last vector spills into the next row, which is written later. */
  for (int64_t row = 0; row < rows; row++, filter += 3 * channels, to += channels) {
    for (int64_t at = 0; at < channels; at += IG_LANES) {
      ig_vec taps[3], out[2];
      int lanes = ig_smaller(channels - at, IG_LANES);
      EACH(y, 3) taps[y] = ig_load_first(filter + y * channels + at, lanes);
      EACH(pair, 3) {
        transform_taps(1, pair, taps, out);
        EACH(i, 2) ig_store(to + (2 * pair + i) * sizes.filter + at, out[i]);
      }
    }
  }
}

static void transform_lines(ig_patch_lines from, int64_t channels, int64_t length, float *to) {
  for (int64_t channel = 0; channel < channels; channel++) {
    for (int64_t at = 0; at < length; at += IG_LANES) {
      ig_vec in[IG_MOST_POINTS_ON_AXIS], out[IG_MOST_POINTS_ON_AXIS];
      EACH(y, POINTS(1))
        in[y] = ig_load(from.start + y * from.line_size + channel * from.pitch + at);
      transform_input(1, in, out);
      EACH(y, POINTS(1)) ig_store(to + (y * channels + channel) * PITCH + at, out[y]);
    }
  }
}

/* Replaces the sums of the points by the output lines, and returns whether those are finite. */
static int transform_sums(float *sums, int64_t point, int64_t pixels) {
  ig_mask is_bad = {0};
  for (int64_t x = 0; x < pixels; x += IG_LANES) {
    ig_vec total = {0};
    for (int64_t at = x; at < point; at += IG_PATCH_PIXELS) {
      ig_vec in[IG_MOST_POINTS_ON_AXIS], out[IG_PATCH_SIDE];
      EACH(y, POINTS(1)) in[y] = ig_load(sums + y * point + at);
      transform_output(1, in, out);
      EACH(y, IG_PATCH_SIDE) ig_store(sums + y * point + at, out[y]);
      total += (out[0] + out[1]) + (out[2] + out[3]);
    }
    is_bad |= (total - total != 0) & ig_first_lanes(ig_smaller(pixels - x, IG_LANES));
  }
  return !ig_any(is_bad);
}

int ig_run_patch(const ig_planar_shape *shape, ig_patch_lines from, const float *next,
                 float *scratch) {
  parts sizes = parts_of(shape);
  int64_t channels = shape->input_channels, taps = shape->axes[2].taps;
  float *inputs = scratch + POINTS(1) * sizes.sums, *filter = inputs + POINTS(1) * sizes.inputs;
  transform_lines(from, channels, from.pixels + taps - 1, inputs);
  ig_span spans[MAX_TAPS];
  for (int64_t tap = 0; tap < taps; tap++) {
    EACH(r, IG_MR) spans[tap].rows[r] = ig_moved(filter, (r * taps + tap) * channels);
    spans[tap].right = tap * sizeof(float);
    spans[tap].length = channels;
  }
  ig_tile tile = {.rows = shape->output_channels,
                  .columns = from.pixels,
                  .spans = spans,
                  .spans_end = spans + taps,
                  .left_stride = taps * channels,
                  .left_step = 1,
                  .format = IG_REAL,
                  .row_bytes = PITCH * sizeof(float),
                  .panel_bytes = IG_PANEL_ROW_BYTES,
                  .stride = IG_PATCH_PIXELS};
  for (int point = 0; point < POINTS(1); point++) {
    tile.left_shift = point * sizes.filter;
    tile.right = (const char *)(inputs + point * sizes.inputs);
    tile.sums = scratch + point * sizes.sums;
    tile.period = 0;
    if (next && point < IG_PATCH_SIDE)
      ig_aim_prefetch(&tile, (uintptr_t)ig_moved(next, point * shape->axes[1].input_stride),
                      shape->channel_stride * sizeof(float), tile.rows * taps);
    ig_microkernel(&tile);
  }
  return transform_sums(scratch, sizes.sums, from.pixels);
}
