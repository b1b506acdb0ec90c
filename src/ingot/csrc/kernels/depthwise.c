/* Direct depthwise convolution. A tile is a few adjacent pixels of one output line. For each vector
   of channels a window slides over the input lines, so that an input is loaded once for all its
   taps. With groups there is one pass for each channel of a group, which is broadcast to all the
   lanes of that group. */
#include "depthwise.h"

#include "microkernel.h"

/* A build's config.h sets this to 0 if every group is a single channel. */
#ifndef IG_NARROW_GROUPS
#define IG_NARROW_GROUPS 1
#endif

#define PIXELS 8
#define TILE_CHANNELS 128
#define MAX_TAPS 7
#define MAX_STEP 2
#define MAX_WINDOW ((PIXELS - 1) * MAX_STEP + MAX_TAPS)

/* The microkernel's arguments: adjacent taps of the last axis, over one window of several lines. */
typedef struct {
  uintptr_t input; /* The first window, which may start outside the input. */
  int64_t position_bytes, line_bytes;
  uint32_t inside; /* A bit for each position of the window that is not padding. */
  const float *filter;
  int64_t tap_stride, line_stride;
  int64_t lines;
  int channels, group, accumulate;
  float *sums;
} pass;

/* The microkernel. Output pixel p takes tap t from position p * step + t of the window. */
IG_INLINE void slide(const pass *job, int channel, int lanes, int taps, int step, int has_groups) {
#define EACH_PIXEL IG_UNROLLED(p, PIXELS, PIXELS)
#define EACH_TAP IG_UNROLLED(t, taps, MAX_TAPS)
  float *sums = job->sums + channel;
  ig_vec sum[PIXELS];
  EACH_PIXEL sum[p] = (ig_vec){0};
  if (job->accumulate) {
    EACH_PIXEL sum[p] = ig_load(sums + p * TILE_CHANNELS);
  }
  int group = has_groups ? job->group : 1, shift = __builtin_ctz(group);
  for (int64_t round = 0; round < job->lines * group; round++) {
    int64_t line = round >> shift, member = round & (group - 1);
    ig_mask source = (ig_lane_numbers() & -group) + (int)member;
    ig_vec weight[MAX_TAPS];
    const float *filter =
        job->filter + line * job->line_stride + member * (job->tap_stride >> shift) + channel;
    EACH_TAP weight[t] = ig_load_first(filter + t * job->tap_stride, lanes);
    int64_t first = (channel & -group) + (member & -IG_LANES); /* A group may be two vectors. */
    uintptr_t input = job->input + line * job->line_bytes + first * sizeof(float);
    uint32_t inside = job->inside;
    IG_OPAQUE(inside);
    IG_UNROLLED(position, (PIXELS - 1) * step + taps, MAX_WINDOW) {
      if (__builtin_expect((inside & 1u << position) != 0, 1)) {
        ig_vec x = ig_in_register(ig_load_first((const float *)input, lanes));
        if (has_groups) x = ig_permute(x, source);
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

#define DEFINE(name, taps, step, has_groups)                            \
  static void name##_##taps##_##step(const pass *job) {                 \
    for (int channel = 0; channel < job->channels; channel += IG_LANES) \
      slide(job, channel, IG_LANES, taps, step, has_groups);            \
  }
DEFINE(slide, 1, 1, 0) DEFINE(slide, 3, 1, 0) DEFINE(slide, 5, 1, 0) DEFINE(slide, 7, 1, 0)
DEFINE(slide, 3, 2, 0) DEFINE(slide, 5, 2, 0)
DEFINE(grouped, 1, 1, 1) DEFINE(grouped, 3, 1, 1) DEFINE(grouped, 3, 2, 1)

/* For the last channels, which do not fill a vector. */
static void slide_tail(const pass *job) { slide(job, 0, job->channels, 1, 1, IG_NARROW_GROUPS); }

/* The microkernel for a filter, and how many taps of the last axis it takes in a pass. A step equal
   to the dilation, or twice it, is a step of 1 or 2 over a subsampled input. With any other step,
   taps are taken one at a time. */
typedef struct {
  microkernel *run;
  int taps, window;
  int64_t spacing; /* Input pixels between positions of the window. */
} method;

static method choose_method(const ig_conv_axis *axis, int64_t group) {
  if (IG_NARROW_GROUPS && group > 1) {
    if (axis->taps % 3 == 0 && axis->step == axis->dilation)
      return (method){grouped_3_1, 3, PIXELS + 2, axis->step};
    if (axis->taps % 3 == 0 && axis->step == 2 * axis->dilation)
      return (method){grouped_3_2, 3, 2 * PIXELS + 1, axis->dilation};
    return (method){grouped_1_1, 1, PIXELS, axis->step};
  }
  if (axis->step == axis->dilation) {
    if (axis->taps % 7 == 0) return (method){slide_7_1, 7, PIXELS + 6, axis->step};
    if (axis->taps % 5 == 0) return (method){slide_5_1, 5, PIXELS + 4, axis->step};
    if (axis->taps % 3 == 0) return (method){slide_3_1, 3, PIXELS + 2, axis->step};
  }
  if (axis->step == 2 * axis->dilation) {
    if (axis->taps % 5 == 0) return (method){slide_5_2, 5, 2 * PIXELS + 3, axis->dilation};
    if (axis->taps % 3 == 0) return (method){slide_3_2, 3, 2 * PIXELS + 1, axis->dilation};
  }
  return (method){slide_1_1, 1, PIXELS, axis->step};
}

/* Sums all taps of the tile whose first pixel has its first tap at `start`. */
IG_INLINE void sum_tile(const ig_depthwise_shape *shape, const method *chosen,
                        const int64_t start[3], const float *input, const float *filter,
                        pass *job) {
  const ig_conv_axis *axes = shape->axes;
  ig_range planes = ig_clip(start[0], axes[0].dilation, axes[0].taps, axes[0].input);
  ig_range lines = ig_clip(start[1], axes[1].dilation, axes[1].taps, axes[1].input);
  job->position_bytes = chosen->spacing * axes[2].input_stride * sizeof(float);
  job->lines = planes.from < planes.to ? lines.to - lines.from : 0;
  job->accumulate = 0;
  if (job->lines == 0) {
    chosen->run(job);
    return;
  }
  for (int64_t tap_x = 0; tap_x < axes[2].taps; tap_x += chosen->taps) {
    int64_t x = start[2] + tap_x * axes[2].dilation, y = start[1] + lines.from * axes[1].dilation;
    ig_range positions = ig_clip(x, chosen->spacing, chosen->window, axes[2].input);
    job->inside = (1u << positions.to) - (1u << positions.from);
    for (int64_t tap_z = planes.from; tap_z < planes.to; tap_z++) {
      int64_t offset = (start[0] + tap_z * axes[0].dilation) * axes[0].input_stride +
                       y * axes[1].input_stride + x * axes[2].input_stride;
      job->input = (uintptr_t)input + offset * sizeof(float);
      job->filter =
          filter + (tap_z * axes[1].taps + lines.from) * job->line_stride + tap_x * job->tap_stride;
      chosen->run(job);
      job->accumulate = 1;
    }
  }
}

/* A unit is one tile of pixels, with all its channels. */
void ig_depthwise_divide(const ig_depthwise_shape *shape, int threads, ig_work *work) {
  (void)threads;
  const ig_conv_axis *axes = shape->axes;
  int64_t lines = shape->batch * axes[0].output * axes[1].output;
  int64_t taps = axes[0].taps * axes[1].taps * axes[2].taps * shape->group;
  *work = (ig_work){.units = shape->channels ? lines * ig_ceil_div(axes[2].output, PIXELS) : 0};
  work->cost = work->units * PIXELS * ig_ceil_div(shape->channels, IG_LANES) * (taps + 4) * 2 / 3;
}

void ig_depthwise(const ig_depthwise_shape *shape, const float *input, const float *filter,
                  ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                  void *scratch) {
  (void)scratch;
  if (begin >= end) return;
  const ig_conv_axis *axes = shape->axes;
  /* The second is for the channels that whole vectors leave over. */
  const method methods[2] = {choose_method(&axes[2], shape->group),
                             {slide_tail, 1, PIXELS, axes[2].step}};
  _Alignas(IG_CACHE_LINE) float sums[PIXELS * TILE_CHANNELS];
  pass job = {.line_bytes = axes[1].dilation * axes[1].input_stride * sizeof(float),
              .tap_stride = shape->group * shape->channels,
              .line_stride = axes[2].taps * shape->group * shape->channels,
              .group = shape->group,
              .sums = sums};

  int64_t across = ig_ceil_div(axes[2].output, PIXELS), line = begin / across;
  int64_t at[3] = {line / axes[1].output % axes[0].output, line % axes[1].output,
                   begin % across * PIXELS};
  int64_t image = line / axes[1].output / axes[0].output;
  for (int64_t unit = begin; unit < end; unit++) {
    int64_t start[3];
    IG_UNROLLED(a, 3, 3) start[a] = at[a] * axes[a].step - axes[a].padding;
    for (int64_t channel = 0; channel < shape->channels; channel += job.channels) {
      int64_t rest = shape->channels - channel;
      const method *chosen = &methods[rest < IG_LANES];
      job.channels = rest < IG_LANES ? rest : ig_smaller(TILE_CHANNELS, rest - rest % IG_LANES);
      sum_tile(shape, chosen, start, input + image * shape->batch_stride + channel,
               filter + channel, &job);
      epilogue(call, sums, TILE_CHANNELS, line * axes[2].output + at[2],
               ig_smaller(PIXELS, axes[2].output - at[2]), channel, job.channels);
    }
    if ((at[2] += PIXELS) < axes[2].output) continue;
    at[2] = 0;
    line++;
    if (++at[1] < axes[1].output) continue;
    at[1] = 0;
    if (++at[0] < axes[0].output) continue;
    at[0] = 0;
    image++;
  }
}
