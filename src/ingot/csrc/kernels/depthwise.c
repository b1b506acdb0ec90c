/* Direct depthwise convolution. A tile is some adjacent pixels of one output line. For each vector
   of channels a window slides over the input lines, so that an input is loaded once for all its
   taps. With groups there is one pass for each channel of a group, which is broadcast to all the
   lanes of that group. */
#include "tiles.h"

#define PIXELS 8
#define TILE_CHANNELS 128
#define UNIT_PIXELS (16 * PIXELS)
#define MAX_LINES 32
#define MAX_VECTORS (IG_REGISTERS / 16)
#define MAX_TAPS 7
#define MAX_STEP 2
#define MAX_WINDOW ((PIXELS - 1) * MAX_STEP + MAX_TAPS)

/* The microkernel's arguments: adjacent taps of the last axis, over one window of several lines. */
typedef struct {
  uintptr_t input; /* The first window, which may start outside the input. */
  int64_t position_bytes, line_bytes;
  uint32_t positions; /* A bit for each that is not padding. */
  ig_range lines;     /* Those that are not padding. */
  const ig_real *filter;
  int64_t tap_stride, line_stride;
  int pixels, channels, group, accumulate;
  ig_real *sums;
  /* With a simple epilogue, sums go straight to the result, and a pass may take several tiles, one
     below the other. */
  const ig_simple *simple;
  const ig_real *bias;
  ig_real *result;
  int64_t tiles, tile_bytes, width;
} pass;

/* Whether a vector holds several groups, or lies within one. */
typedef enum { NO_GROUPS, NARROW, WIDE } grouping;

#define EACH_PIXEL IG_UNROLLED(p, PIXELS, PIXELS)
#define EACH_TAP IG_UNROLLED(t, taps, MAX_TAPS)
#define EACH_VECTOR IG_UNROLLED(v, vectors, MAX_VECTORS)

IG_INLINE void finish(const pass *job, ig_vec sum[PIXELS][MAX_VECTORS], int64_t tile, int channel,
                      int vectors) {
  const ig_simple *simple = job->simple;
  if (job->bias) {
    EACH_VECTOR {
      ig_vec bias = ig_load(job->bias + channel + v * IG_LANES);
      EACH_PIXEL sum[p][v] += bias;
    }
  }
  if (simple->low > -__builtin_inff()) {
    EACH_PIXEL EACH_VECTOR sum[p][v] = ig_max_raw(ig_splat(simple->low), sum[p][v]);
  }
  if (simple->high < __builtin_inff()) {
    EACH_PIXEL EACH_VECTOR sum[p][v] = ig_min_raw(ig_splat(simple->high), sum[p][v]);
  }
  int64_t stride = simple->stride, pixels = job->pixels;
  ig_real *to = job->result + tile * job->width * stride + channel;
  EACH_PIXEL {
    EACH_VECTOR ig_store(to + v * IG_LANES, sum[p][v]);
    if (p + 1 == pixels) break;
    to += stride;
    IG_OPAQUE(to);
  }
}

/* The microkernel. Output pixel p takes tap t from position p * step + t of the window. */
IG_INLINE void slide(const pass *job, int64_t tile, int channel, int vectors, int lanes, int taps,
                     int step, grouping groups) {
  ig_real *sums = job->sums + channel;
  ig_vec sum[PIXELS][MAX_VECTORS];
  EACH_PIXEL EACH_VECTOR sum[p][v] = ig_fresh_zeros();
  if (vectors == 1 && job->accumulate) {
    EACH_PIXEL sum[p][0] = ig_load(sums + p * TILE_CHANNELS);
  }
  int group = groups == NO_GROUPS ? 1 : job->group, shift = __builtin_ctz(group);
  uintptr_t window = job->input + tile * job->tile_bytes;
  for (int64_t round = job->lines.from * group; round < job->lines.to * group; round++) {
    int64_t line = round >> shift, member = round & (group - 1);
    ig_mask source = (ig_lane_numbers() & -group) + (int)member;
    ig_vec weight[MAX_TAPS][MAX_VECTORS];
    const ig_real *filter =
        job->filter + line * job->line_stride + member * (job->tap_stride >> shift) + channel;
    EACH_TAP EACH_VECTOR {
      weight[t][v] = ig_load_first(filter + t * job->tap_stride + v * IG_LANES, lanes);
    }
    int64_t first = groups == WIDE ? (channel & -group) + member : channel;
    uintptr_t input = window + line * job->line_bytes + first * sizeof(ig_real);
    uint32_t inside = job->positions;
    IG_OPAQUE(inside);
    IG_UNROLLED(position, (PIXELS - 1) * step + taps, MAX_WINDOW) {
      if (__builtin_expect((inside & 1u << position) != 0, 1)) {
        EACH_VECTOR {
          const ig_real *from = (const ig_real *)input + v * IG_LANES;
          ig_vec x = ig_in_register(groups == WIDE ? ig_splat(*from) : ig_load_first(from, lanes));
          if (groups == NARROW) x = ig_permute(x, source);
          EACH_PIXEL {
            int t = position - p * step;
            if (t >= 0 && t < taps) sum[p][v] = ig_fma(x, weight[t][v], sum[p][v]);
          }
        }
      }
      input += job->position_bytes;
      IG_OPAQUE(input);
    }
  }
  if (IG_SIMPLE_EPILOGUES && IG_FUSED && taps > 1 && job->simple) {
    finish(job, sum, tile, channel, vectors);
  } else {
    EACH_PIXEL EACH_VECTOR ig_store(sums + p * TILE_CHANNELS + v * IG_LANES, sum[p][v]);
  }
}

/* A short filter gives one vector too little work to hide the latency, so it takes two at once. */
IG_INLINE void slide_all(const pass *job, int taps, int step, grouping groups) {
  int vectors = taps == 3 && groups != WIDE ? MAX_VECTORS : 1;
  for (int64_t tile = 0; tile < job->tiles; tile++) {
    int channel = 0;
    if (vectors > 1 && !job->accumulate)
      for (; channel + vectors * IG_LANES <= job->channels; channel += vectors * IG_LANES)
        slide(job, tile, channel, vectors, IG_LANES, taps, step, groups);
    for (; channel < job->channels; channel += IG_LANES)
      slide(job, tile, channel, 1, IG_LANES, taps, step, groups);
  }
}

typedef void microkernel(const pass *job);

#define DEFINE(name, taps, step, groups) \
  static void name##_##taps##_##step(const pass *job) { slide_all(job, taps, step, groups); }
DEFINE(slide, 1, 1, NO_GROUPS) DEFINE(slide, 3, 1, NO_GROUPS) DEFINE(slide, 5, 1, NO_GROUPS)
DEFINE(slide, 7, 1, NO_GROUPS) DEFINE(slide, 3, 2, NO_GROUPS) DEFINE(slide, 5, 2, NO_GROUPS)
DEFINE(narrow, 1, 1, NARROW) DEFINE(narrow, 3, 1, NARROW) DEFINE(narrow, 3, 2, NARROW)
DEFINE(wide, 1, 1, WIDE) DEFINE(wide, 3, 1, WIDE) DEFINE(wide, 3, 2, WIDE)

/* For fewer channels than a vector holds. */
static void slide_few(const pass *job) {
  slide(job, 0, 0, 1, job->channels, 1, 1, IG_NARROW_GROUPS ? NARROW : NO_GROUPS);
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
  int is_double = IG_DOUBLE_STEPS && last->step == 2 * last->dilation;
  int step = last->step == last->dilation ? 1 : is_double ? 2 : 0;
  int64_t taps = last->taps;
  if (shape->channels < IG_LANES) return (method){slide_few, 1, 1};
  if (IG_NARROW_GROUPS && shape->group > 1) {
    int is_wide = IG_LANES <= 8 && shape->group >= IG_LANES;
    if (step == 1 && taps % 3 == 0) return (method){is_wide ? wide_3_1 : narrow_3_1, 3, 1};
    if (step == 2 && taps % 3 == 0) return (method){is_wide ? wide_3_2 : narrow_3_2, 3, 2};
    return (method){is_wide ? wide_1_1 : narrow_1_1, 1, 1};
  }
  if (IG_LONG_TAPS && step == 1 && taps % 7 == 0) return (method){slide_7_1, 7, 1};
  if (IG_LONG_TAPS && step && taps % 5 == 0)
    return (method){step == 1 ? slide_5_1 : slide_5_2, 5, step};
  if (step && taps % 3 == 0) return (method){step == 1 ? slide_3_1 : slide_3_2, 3, step};
  return (method){slide_1_1, 1, 1};
}

typedef struct {
  const ig_depthwise_shape *shape;
  const ig_real *filter;
  ig_epilogue *epilogue;
  const ig_call *call;
  method chosen;
  int64_t spacing; /* Between the positions of a window. */
  pass next;
  /* The block in hand: its image, its first output pixel and that one's row, and its lines. */
  const ig_real *input;
  int64_t at[3], row, lines;
} job;

IG_INLINE int64_t first_tap(const job *j, int axis, int64_t moved) {
  const ig_conv_axis *own = &j->shape->axes[axis];
  return (j->at[axis] + moved) * own->step - own->padding;
}

/* Sums all taps of the tiles from `line` of the block on, which meet the same padding. */
IG_INLINE void sum_taps(job *j, int64_t line, int64_t x, int64_t channel) {
  const ig_conv_axis *axes = j->shape->axes;
  const method *chosen = &j->chosen;
  pass *next = &j->next;
  int64_t z = first_tap(j, 0, 0), y = first_tap(j, 1, line);
  int window = (next->pixels - 1) * chosen->step + chosen->taps;
  ig_range planes = ig_clip(z, axes[0].dilation, axes[0].taps, axes[0].input);
  if (planes.from == planes.to) planes = (ig_range){0, 1}, next->lines = (ig_range){0, 0};
  next->accumulate = 0;
  for (int64_t tap_x = 0; tap_x < axes[2].taps; tap_x += chosen->taps) {
    int64_t start = first_tap(j, 2, x) + tap_x * axes[2].dilation;
    ig_range inside = ig_clip(start, j->spacing, window, axes[2].input);
    next->positions = (1u << inside.to) - (1u << inside.from);
    for (int64_t tap_z = planes.from; tap_z < planes.to; tap_z++) {
      int64_t offset = (z + tap_z * axes[0].dilation) * axes[0].input_stride +
                       y * axes[1].input_stride + start * axes[2].input_stride;
      next->input = (uintptr_t)ig_moved(j->input, offset + channel);
      next->filter = j->filter + tap_z * axes[1].taps * next->line_stride +
                     tap_x * next->tap_stride + channel;
      chosen->run(next);
      next->accumulate = 1;
    }
  }
}

/* Goes down the lines of the block, so that the input lines that they share are still in L1. If the
   last channels do not fill a vector, they are computed with some `repeated` ones before them. */
static void run_column(job *j, int64_t x, int64_t channel, int repeated) {
  const ig_conv_axis *down = &j->shape->axes[1];
  int64_t width = j->shape->axes[2].output;
  pass *next = &j->next;
  const ig_simple *simple = next->simple;
  for (int64_t line = 0; line < j->lines; line += next->tiles) {
    int64_t y = first_tap(j, 1, line), row = j->row + line * width + x;
    next->lines = ig_clip(y, down->dilation, down->taps, down->input);
    next->tiles = 1;
    if (simple) {
      int64_t limit = down->input - (down->taps - 1) * down->dilation;
      while (y >= 0 && line + next->tiles < j->lines && (y += down->step) < limit) next->tiles++;
      next->result = simple->result + row * simple->stride + channel;
      next->bias = simple->bias ? simple->bias + channel : NULL;
    }
    sum_taps(j, line, x, channel);
    if (!simple)
      j->epilogue(j->call, next->sums + repeated, TILE_CHANNELS, row, next->pixels,
                  channel + repeated, next->channels - repeated);
  }
}

static void run_block(job *j, int64_t pixels) {
  int64_t channels = j->shape->channels;
  for (int64_t x = 0; x < pixels; x += PIXELS) {
    j->next.pixels = ig_smaller(PIXELS, pixels - x);
    for (int64_t channel = 0; channel < channels; channel += j->next.channels) {
      int64_t rest = channels - channel;
      int repeated = rest < IG_LANES && channel > 0 ? IG_LANES - rest : 0;
      j->next.channels =
          rest < IG_LANES ? rest + repeated : ig_smaller(TILE_CHANNELS, rest & -IG_LANES);
      run_column(j, x, channel - repeated, repeated);
    }
  }
}

/* The simple epilogue, if each tile takes one pass, which can then apply it. */
static const ig_simple *finished_in_pass(const job *j) {
  const ig_conv_axis *axes = j->shape->axes;
  const ig_simple *simple = ig_in_registers(j->call);
  int is_one_pass = axes[0].taps == 1 && axes[2].taps == j->chosen.taps && j->chosen.taps > 1;
  return simple && !simple->residual && is_one_pass ? simple : NULL;
}

void ig_depthwise_band(const ig_depthwise_shape *shape, const ig_real *input, const ig_real *filter,
                       ig_epilogue *epilogue, const ig_call *call, int64_t first_row,
                       int64_t end_row, void *scratch) {
  (void)scratch;
  const ig_conv_axis *axes = shape->axes;
  _Alignas(IG_CACHE_LINE) ig_real sums[PIXELS * TILE_CHANNELS];
  job j = {.shape = shape, .filter = filter, .epilogue = epilogue, .call = call};
  j.chosen = choose_method(shape);
  j.spacing = axes[2].step >> (j.chosen.step - 1);
  j.next = (pass){.position_bytes = j.spacing * axes[2].input_stride * sizeof(ig_real),
                  .line_bytes = axes[1].dilation * axes[1].input_stride * sizeof(ig_real),
                  .tile_bytes = axes[1].step * axes[1].input_stride * sizeof(ig_real),
                  .tap_stride = shape->group * shape->channels,
                  .line_stride = axes[2].taps * shape->group * shape->channels,
                  .width = axes[2].output,
                  .group = shape->group,
                  .sums = sums,
                  .simple = finished_in_pass(&j)};
  for (j.row = first_row; j.row < end_row;) {
    int64_t image = j.row, width = axes[2].output;
    IG_UNROLLED(a, 3, 3) j.at[2 - a] = ig_split_digit(&image, axes[2 - a].output);
    j.input = ig_moved(input, image * shape->batch_stride);
    int64_t pixels = ig_smaller(end_row - j.row, width - j.at[2]);
    int64_t whole = ig_smaller((end_row - j.row) / width, axes[1].output - j.at[1]);
    j.lines = pixels < width ? 1 : ig_block_size(whole, MAX_LINES, 1);
    run_block(&j, pixels);
    j.row += j.lines * pixels;
  }
}

/* A unit is a line of pixels, or a part of a long one, with all their channels. */
void ig_depthwise_divide(const ig_depthwise_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  const ig_conv_axis *axes = shape->axes;
  int64_t lines = shape->batch * axes[0].output * axes[1].output;
  int64_t taps = ig_count_taps(axes) * shape->group;
  int64_t vectors = lines * axes[2].output * ig_ceil_div(shape->channels, IG_LANES);
  *work = (ig_work){.units = vectors ? lines * ig_ceil_div(axes[2].output, UNIT_PIXELS) : 0,
                    .cost = vectors * (taps + 4) * 2 / 3};
}

void ig_depthwise(const ig_depthwise_shape *shape, const ig_real *input, const ig_real *filter,
                  ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                  void *scratch) {
  begin = ig_first_pixel(&shape->axes[2], UNIT_PIXELS, begin);
  end = ig_first_pixel(&shape->axes[2], UNIT_PIXELS, end);
  ig_depthwise_band(shape, input, filter, epilogue, call, begin, end, scratch);
}
