/* Depthwise convolution. A tile is a few neighbouring pixels of one output line; each vector of its
   channels slides over the input lines, so that an input is loaded once for all its taps. */
#include "depthwise.h"

#include "tile.h"

#define PIXELS 8
#define TILE_CHANNELS 128
#define MOST_TAPS 7
#define MOST_STEP 2
#define WIDEST_WINDOW ((PIXELS - 1) * MOST_STEP + MOST_TAPS)
/* Passes gathered before they are run. */
#define PASSES 32

/* Some neighbouring taps of the last axis, over one window of one input line. */
typedef struct {
  int64_t input, filter; /* Offsets; the window may start outside the input. */
  uint32_t inside;       /* A bit for each position of the window that is not padding. */
} pass;

typedef struct {
  const pass *passes, *passes_end;
  const float *input, *filter;
  int64_t input_stride, filter_stride; /* Between positions of a window, and between taps. */
  int channels, resume;
  float *sums;
} pixel_tile;

/* Output pixel p takes tap t from position p * step + t of the window. */
IG_INLINE void slide(const pixel_tile *tile, int channel, int lanes, int taps, int step) {
#define EACH_PIXEL IG_UNROLLED(p, PIXELS, PIXELS)
#define EACH_TAP IG_UNROLLED(t, taps, MOST_TAPS)
  float *sums = tile->sums + channel;
  int64_t input_stride = tile->input_stride;
  ig_vec sum[PIXELS];
  EACH_PIXEL sum[p] = (ig_vec){0};
  if (tile->resume) {
    EACH_PIXEL sum[p] = ig_load(sums + p * TILE_CHANNELS);
  }
  for (const pass *at = tile->passes; at != tile->passes_end; at++) {
    ig_vec weight[MOST_TAPS];
    const float *filter = tile->filter + at->filter + channel;
    EACH_TAP weight[t] = ig_load_first(filter + t * tile->filter_stride, lanes);
    uintptr_t input = (uintptr_t)(tile->input + channel) + at->input * sizeof(float);
    uint32_t inside = at->inside;
    IG_UNROLLED(position, (PIXELS - 1) * step + taps, WIDEST_WINDOW) {
      if (__builtin_expect(inside >> position & 1, 1)) {
        ig_vec x = ig_load_first((const float *)input, lanes);
        EACH_PIXEL {
          int t = position - p * step;
          if (t >= 0 && t < taps) sum[p] = ig_fma(x, weight[t], sum[p]);
        }
      }
      input += input_stride * sizeof(float);
    }
  }
  EACH_PIXEL ig_store(sums + p * TILE_CHANNELS, sum[p]);
}

typedef void variant(const pixel_tile *tile, int channels);

/* Does the tile's first `channels` channels, which are whole vectors. */
#define VARIANT(taps, step)                                                 \
  static void slide_##taps##_##step(const pixel_tile *tile, int channels) { \
    for (int channel = 0; channel < channels; channel += IG_LANES)          \
      slide(tile, channel, IG_LANES, taps, step);                           \
  }
VARIANT(1, 1) VARIANT(3, 1) VARIANT(5, 1) VARIANT(7, 1) VARIANT(3, 2) VARIANT(5, 2)

/* How the taps of the last axis are cut into passes. */
typedef struct {
  variant *run;
  int taps, window;
  int64_t spacing; /* Input pixels between positions of the window. */
} method;

static method choose_method(const ig_conv_axis *axis, int whole_vectors) {
  if (whole_vectors && axis->step == axis->dilation) {
    if (axis->taps % 7 == 0) return (method){slide_7_1, 7, PIXELS + 6, axis->step};
    if (axis->taps % 5 == 0) return (method){slide_5_1, 5, PIXELS + 4, axis->step};
    if (axis->taps % 3 == 0) return (method){slide_3_1, 3, PIXELS + 2, axis->step};
  }
  if (whole_vectors && axis->step == 2 * axis->dilation) {
    if (axis->taps % 5 == 0) return (method){slide_5_2, 5, 2 * PIXELS + 3, axis->dilation};
    if (axis->taps % 3 == 0) return (method){slide_3_2, 3, 2 * PIXELS + 1, axis->dilation};
  }
  return (method){slide_1_1, 1, PIXELS, axis->step};
}

/* The bits of those positions of a window starting at `x` that lie inside the input. */
static uint32_t inside_bits(const ig_conv_axis *axis, const method *how, int64_t x) {
  int from = 0, to = how->window;
  while (from < to && x + from * how->spacing < 0) from++;
  while (from < to && x + (to - 1) * how->spacing >= axis->input) to--;
  return (1u << to) - (1u << from);
}

static void run_passes(const pixel_tile *tile, const method *how) {
  if (tile->channels < IG_LANES) slide(tile, 0, tile->channels, 1, 1);
  else how->run(tile, tile->channels);
}

/* Sums all taps of the tile whose first pixel has its first tap at `start`. */
static void sum_tile(const ig_depthwise_shape *shape, const method *how, const int64_t start[3],
                     pixel_tile *tile) {
  const ig_conv_axis *axes = shape->axes;
  pass passes[PASSES], *next = passes;
  tile->passes = passes;
  tile->resume = 0;
  for (int64_t tap_x = 0; tap_x < axes[2].taps; tap_x += how->taps) {
    int64_t x = start[2] + tap_x * axes[2].dilation;
    uint32_t inside = inside_bits(&axes[2], how, x);
    for (int64_t tap_z = 0; tap_z < axes[0].taps; tap_z++) {
      int64_t z = start[0] + tap_z * axes[0].dilation;
      if (z < 0 || z >= axes[0].input) continue;
      for (int64_t tap_y = 0; tap_y < axes[1].taps; tap_y++) {
        int64_t y = start[1] + tap_y * axes[1].dilation;
        if (y < 0 || y >= axes[1].input) continue;
        if (next == passes + PASSES) {
          tile->passes_end = next;
          run_passes(tile, how);
          tile->resume = 1;
          next = passes;
        }
        next->input = z * axes[0].input_stride + y * axes[1].input_stride + x * axes[2].input_stride;
        next->filter = ((tap_z * axes[1].taps + tap_y) * axes[2].taps + tap_x) * shape->channels;
        next->inside = inside;
        next++;
      }
    }
  }
  tile->passes_end = next;
  run_passes(tile, how);
}

/* A unit is one tile of pixels, with all its channels. */
void ig_depthwise_divide(const ig_depthwise_shape *shape, int threads, ig_work *work) {
  (void)threads;
  const ig_conv_axis *axes = shape->axes;
  int64_t lines = shape->batch * axes[0].output * axes[1].output;
  int64_t taps = axes[0].taps * axes[1].taps * axes[2].taps;
  *work = (ig_work){.units = shape->channels ? lines * ig_pieces(axes[2].output, PIXELS) : 0};
  work->cost = work->units * PIXELS * ig_pieces(shape->channels, IG_LANES) * (taps + 4) * 2 / 3;
}

void ig_depthwise(const ig_depthwise_shape *shape, const float *input, const float *filter,
                  ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                  void *scratch) {
  (void)scratch;
  if (begin >= end) return;
  const ig_conv_axis *axes = shape->axes;
  /* The second is for the channels that whole vectors leave over. */
  const method methods[2] = {choose_method(&axes[2], 1), choose_method(&axes[2], 0)};
  _Alignas(IG_CACHE_LINE) float sums[PIXELS * TILE_CHANNELS];
  pixel_tile tile = {.filter_stride = shape->channels, .sums = sums};

  int64_t across = ig_pieces(axes[2].output, PIXELS), line = begin / across;
  int64_t at[3] = {line / axes[1].output % axes[0].output, line % axes[1].output,
                   begin % across * PIXELS};
  int64_t image = line / axes[1].output / axes[0].output;
  for (int64_t unit = begin; unit < end; unit++) {
    int64_t start[3];
    IG_UNROLLED(a, 3, 3) start[a] = at[a] * axes[a].step - axes[a].padding;
    for (int64_t channel = 0; channel < shape->channels; channel += tile.channels) {
      int64_t left = shape->channels - channel;
      const method *how = &methods[left < IG_LANES];
      tile.channels = left < IG_LANES ? left : ig_least(TILE_CHANNELS, left - left % IG_LANES);
      tile.input = input + image * shape->batch_stride + channel;
      tile.filter = filter + channel;
      tile.input_stride = how->spacing * axes[2].input_stride;
      sum_tile(shape, how, start, &tile);
      epilogue(call, sums, TILE_CHANNELS, line * axes[2].output + at[2],
               ig_least(PIXELS, axes[2].output - at[2]), channel, tile.channels);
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
