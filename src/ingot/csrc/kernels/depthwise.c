/* Direct depthwise convolution. A tile is some adjacent pixels of one output line. For each vector
   of channels a window slides over the input lines, so that an input is loaded once for all its
   taps. With groups there is one pass for each channel of a group, which is broadcast to all the
   lanes of that group. */
#include "tiles.h"

#define PIXELS 8
#define TILE_CHANNELS 128
#define UNIT_PIXELS (16 * PIXELS)
#define MAX_TAPS 7
#define MAX_STEP 2
#define MAX_WINDOW ((PIXELS - 1) * MAX_STEP + MAX_TAPS)

/* The microkernel's arguments: adjacent taps of the last axis, over one window of several lines. */
typedef struct {
  uintptr_t input; /* The first window, which may start outside the input. */
  int64_t position_bytes, line_bytes;
  ig_range positions, lines; /* Those that are not padding. */
  const float *filter;
  int64_t tap_stride, line_stride;
  int pixels, channels, group, accumulate;
  float *sums;
} pass;

/* Whether a vector holds several groups, or lies within one. */
typedef enum { NO_GROUPS, NARROW, WIDE } grouping;

/* The microkernel. Output pixel p takes tap t from position p * step + t of the window. */
IG_INLINE void slide(const pass *job, int channel, int lanes, int taps, int step, grouping groups) {
#define EACH_PIXEL IG_UNROLLED(p, PIXELS, PIXELS)
#define EACH_TAP IG_UNROLLED(t, taps, MAX_TAPS)
  float *sums = job->sums + channel;
  ig_vec sum[PIXELS];
  EACH_PIXEL sum[p] = (ig_vec){0};
  if (job->accumulate) {
    EACH_PIXEL sum[p] = ig_load(sums + p * TILE_CHANNELS);
  }
  int group = groups == NO_GROUPS ? 1 : job->group, shift = __builtin_ctz(group);
  for (int64_t round = job->lines.from * group; round < job->lines.to * group; round++) {
    int64_t line = round >> shift, member = round & (group - 1);
    ig_mask source = (ig_lane_numbers() & -group) + (int)member;
    ig_vec weight[MAX_TAPS];
    const float *filter =
        job->filter + line * job->line_stride + member * (job->tap_stride >> shift) + channel;
    EACH_TAP weight[t] = ig_load_first(filter + t * job->tap_stride, lanes);
    int64_t first = groups == WIDE ? (channel & -group) + member : channel;
    uintptr_t input = job->input + line * job->line_bytes + first * sizeof(float);
    uint32_t inside = (1u << job->positions.to) - (1u << job->positions.from);
    IG_OPAQUE(inside);
    IG_UNROLLED(position, (PIXELS - 1) * step + taps, MAX_WINDOW) {
      if (__builtin_expect((inside & 1u << position) != 0, 1)) {
        const float *from = (const float *)input;
        ig_vec x = ig_in_register(groups == WIDE ? ig_splat(*from) : ig_load_first(from, lanes));
        if (groups == NARROW) x = ig_permute(x, source);
        EACH_PIXEL {
          int t = position - p * step;
          if (t >= 0 && t < taps) sum[p] = ig_fma(x, weight[t], sum[p]);
        }
      }
      input += job->position_bytes;
      IG_OPAQUE(input);
    }
  }
  EACH_PIXEL ig_store(sums + p * TILE_CHANNELS, sum[p]);
}

typedef void microkernel(const pass *job);

#define DEFINE(name, taps, step, groups)                                \
  static void name##_##taps##_##step(const pass *job) {                 \
    for (int channel = 0; channel < job->channels; channel += IG_LANES) \
      slide(job, channel, IG_LANES, taps, step, groups);                \
  }
DEFINE(slide, 1, 1, NO_GROUPS) DEFINE(slide, 3, 1, NO_GROUPS) DEFINE(slide, 5, 1, NO_GROUPS)
DEFINE(slide, 7, 1, NO_GROUPS) DEFINE(slide, 3, 2, NO_GROUPS) DEFINE(slide, 5, 2, NO_GROUPS)
DEFINE(narrow, 1, 1, NARROW) DEFINE(narrow, 3, 1, NARROW) DEFINE(narrow, 3, 2, NARROW)
DEFINE(wide, 1, 1, WIDE) DEFINE(wide, 3, 1, WIDE) DEFINE(wide, 3, 2, WIDE)

/* For the last channels, which do not fill a vector. */
static void slide_tail(const pass *job) {
  slide(job, 0, job->channels, 1, 1, IG_NARROW_GROUPS ? NARROW : NO_GROUPS);
}

/* The microkernel for a filter, and how many taps of the last axis it takes in a pass. A step equal
   to the dilation, or twice it, is a step of 1 or 2 over a subsampled input. With any other step,
   taps are taken one at a time. */
typedef struct {
  microkernel *run;
  int taps, step;
} method;

static method choose_method(const ig_depthwise_shape *shape) {
  const ig_conv_axis *last = &shape->axes[2];
  int step = last->step == last->dilation ? 1 : last->step == 2 * last->dilation ? 2 : 0;
  int64_t taps = last->taps;
  if (IG_NARROW_GROUPS && shape->group > 1) {
    int is_wide = IG_LANES <= 8 && shape->group >= IG_LANES;
    if (step == 1 && taps % 3 == 0) return (method){is_wide ? wide_3_1 : narrow_3_1, 3, 1};
    if (step == 2 && taps % 3 == 0) return (method){is_wide ? wide_3_2 : narrow_3_2, 3, 2};
    return (method){is_wide ? wide_1_1 : narrow_1_1, 1, 1};
  }
  if (step == 1 && taps % 7 == 0) return (method){slide_7_1, 7, 1};
  if (step && taps % 5 == 0) return (method){step == 1 ? slide_5_1 : slide_5_2, 5, step};
  if (step && taps % 3 == 0) return (method){step == 1 ? slide_3_1 : slide_3_2, 3, step};
  return (method){slide_1_1, 1, 1};
}

/* Sums all taps of `job->pixels` pixels, of which the first has its first tap at `start`. */
IG_INLINE void sum_pixels(const ig_depthwise_shape *shape, const method *chosen,
                          const int64_t start[3], const float *input, const float *filter,
                          pass *job) {
  const ig_conv_axis *axes = shape->axes;
  int64_t spacing = axes[2].step >> (chosen->step - 1); /* Between positions of the window. */
  int window = (job->pixels - 1) * chosen->step + chosen->taps;
  ig_range planes = ig_clip(start[0], axes[0].dilation, axes[0].taps, axes[0].input);
  job->lines = ig_clip(start[1], axes[1].dilation, axes[1].taps, axes[1].input);
  if (planes.from == planes.to) planes = (ig_range){0, 1}, job->lines = (ig_range){0, 0};
  job->position_bytes = spacing * axes[2].input_stride * sizeof(float);
  job->accumulate = 0;
  for (int64_t tap_x = 0; tap_x < axes[2].taps; tap_x += chosen->taps) {
    int64_t x = start[2] + tap_x * axes[2].dilation;
    job->positions = ig_clip(x, spacing, window, axes[2].input);
    for (int64_t tap_z = planes.from; tap_z < planes.to; tap_z++) {
      int64_t offset = (start[0] + tap_z * axes[0].dilation) * axes[0].input_stride +
                       start[1] * axes[1].input_stride + x * axes[2].input_stride;
      job->input = (uintptr_t)ig_moved(input, offset);
      job->filter = filter + tap_z * axes[1].taps * job->line_stride + tap_x * job->tap_stride;
      chosen->run(job);
      job->accumulate = 1;
    }
  }
}

void ig_depthwise_band(const ig_depthwise_shape *shape, const float *input, const float *filter,
                       ig_epilogue *epilogue, const ig_call *call, int64_t first_row,
                       int64_t end_row, void *scratch) {
  (void)scratch;
  const ig_conv_axis *axes = shape->axes;
  /* The second is for the channels that whole vectors leave over. */
  const method methods[2] = {choose_method(shape), {slide_tail, 1, 1}};
  _Alignas(IG_CACHE_LINE) float sums[PIXELS * TILE_CHANNELS];
  pass job = {.line_bytes = axes[1].dilation * axes[1].input_stride * sizeof(float),
              .tap_stride = shape->group * shape->channels,
              .line_stride = axes[2].taps * shape->group * shape->channels,
              .group = shape->group,
              .sums = sums};
  int64_t image = first_row, at[3], start[3];
  IG_UNROLLED(a, 3, 3) at[2 - a] = ig_split_digit(&image, axes[2 - a].output);
  for (int64_t row = first_row; row < end_row; row += job.pixels) {
    IG_UNROLLED(a, 3, 3) start[a] = at[a] * axes[a].step - axes[a].padding;
    job.pixels = ig_smaller(PIXELS, ig_smaller(end_row - row, axes[2].output - at[2]));
    for (int64_t channel = 0; channel < shape->channels; channel += job.channels) {
      int64_t rest = shape->channels - channel;
      const method *chosen = &methods[rest < IG_LANES];
      job.channels = rest < IG_LANES ? rest : ig_smaller(TILE_CHANNELS, rest & -IG_LANES);
      sum_pixels(shape, chosen, start, ig_moved(input, image * shape->batch_stride + channel),
                 filter + channel, &job);
      epilogue(call, sums, TILE_CHANNELS, row, job.pixels, channel, job.channels);
    }
    if ((at[2] += job.pixels) < axes[2].output) continue;
    at[2] = 0;
    if (++at[1] < axes[1].output) continue;
    at[1] = 0;
    if (++at[0] < axes[0].output) continue;
    at[0] = 0;
    image++;
  }
}

/* A unit is a line of pixels, or a part of a long one, with all their channels. */
void ig_depthwise_divide(const ig_depthwise_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  const ig_conv_axis *axes = shape->axes;
  int64_t lines = shape->batch * axes[0].output * axes[1].output;
  int64_t taps = axes[0].taps * axes[1].taps * axes[2].taps * shape->group;
  int64_t vectors = lines * axes[2].output * ig_ceil_div(shape->channels, IG_LANES);
  *work = (ig_work){.units = vectors ? lines * ig_ceil_div(axes[2].output, UNIT_PIXELS) : 0,
                    .cost = vectors * (taps + 4) * 2 / 3};
}

static int64_t first_row_of(const ig_depthwise_shape *shape, int64_t unit) {
  int64_t width = shape->axes[2].output;
  int64_t part = ig_split_digit(&unit, ig_ceil_div(width, UNIT_PIXELS));
  return unit * width + part * UNIT_PIXELS;
}

void ig_depthwise(const ig_depthwise_shape *shape, const float *input, const float *filter,
                  ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                  void *scratch) {
  ig_depthwise_band(shape, input, filter, epilogue, call, first_row_of(shape, begin),
                    first_row_of(shape, end), scratch);
}
