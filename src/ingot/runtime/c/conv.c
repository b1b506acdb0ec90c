/* Convolution as a matrix product whose left operand, the patches of the input, is never stored:
   each run of taps that is contiguous in the input becomes one span of the register tile. */
#include "conv.h"

#include "tile_product.h"

/* Spans gathered before they are multiplied. */
#define SPANS 32
/* Taps join into runs where they have fewer channels than this; for more, it gains nothing. */
#define FEW_CHANNELS 16
/* In floats: the longest run of joined taps, and the room for those that cross the border. */
#define LONGEST_RUN 128
#define BORDER_SIZE 1024

/* What a tap outside the input reads. */
static const float zeros[IG_DEPTH_BLOCK];

/* An output pixel, by the input coordinates of its first tap and that tap's offset. */
typedef struct {
  int64_t start[3], offset;
} pixel;

IG_INLINE int is_inside(const ig_conv_axis *axis, int64_t coordinate) {
  return (uint64_t)coordinate < (uint64_t)axis->input;
}

/* Finds the tile's pixels, and repeats the last to fill it. Returns whether no tap is padding. */
static int find_pixels(const ig_conv_shape *shape, int64_t row, int count, pixel *pixels) {
  const ig_conv_axis *axes = shape->axes;
  int64_t at[3];
  IG_UNROLLED(i, 3, 3) {
    int64_t size = axes[2 - i].output;
    at[2 - i] = size == 1 ? 0 : row < size ? row : row % size;
    row = size == 1 ? row : row < size ? 0 : row / size;
  }
  int interior = 1;
  for (int r = 0; r < IG_TILE_ROWS; r++) {
    int64_t offset = row * shape->batch_stride;
    IG_UNROLLED(a, 3, 3) {
      int64_t start = at[a] * axes[a].step - axes[a].padding;
      interior &= (start >= 0) & (start + (axes[a].taps - 1) * axes[a].dilation < axes[a].input);
      offset += start * axes[a].input_stride;
      pixels[r].start[a] = start;
    }
    pixels[r].offset = offset;
    if (r + 1 >= count || ++at[2] < axes[2].output) continue;
    at[2] = 0;
    if (++at[1] < axes[1].output) continue;
    at[1] = 0;
    if (++at[0] < axes[0].output) continue;
    at[0] = 0;
    row++;
  }
  return interior;
}

/* How many neighbouring taps of the last axis are read as one run. */
static int64_t joined_taps(const ig_conv_shape *shape) {
  const ig_conv_axis *last = &shape->axes[2];
  int64_t channels = shape->input_channels;
  if (channels >= FEW_CHANNELS || last->dilation != 1 || last->input_stride != channels) return 1;
  return last->taps * channels <= LONGEST_RUN ? last->taps : ig_pieces(LONGEST_RUN, FEW_CHANNELS);
}

/* Writes `length` floats and then some, of which those from `from` up to `to` come from `source`
   and the others are zero. */
static void pad_run(float *run, int64_t length, const float *source, int64_t from, int64_t to) {
  for (int64_t at = 0; at < length; at += IG_LANES) ig_store(run + at, (ig_vec){0});
  for (int64_t at = 0; at < to - from; at += IG_LANES)
    ig_store(run + from + at, ig_load_first(source + at, ig_least(IG_LANES, to - from - at)));
}

static void multiply_patches(const ig_product *product, const ig_place *place, ig_tile *tile) {
  const ig_conv_shape *shape = product->shape;
  const ig_conv_axis *axes = shape->axes;
  int64_t channels = shape->input_channels, joined = joined_taps(shape);
  const float *input = product->left + place->group * channels;
  pixel pixels[IG_TILE_ROWS];
  int interior = find_pixels(shape, place->row, tile->rows, pixels);

  int64_t tap[3] = {0}, channel = 0;
  if (place->from > 0) {
    int64_t index = place->from / channels;
    channel = place->from % channels;
    tap[2] = index % axes[2].taps, index /= axes[2].taps;
    tap[1] = index % axes[1].taps;
    tap[0] = index / axes[1].taps;
  }

  ig_span spans[SPANS], *span = spans;
  float border[BORDER_SIZE];
  int64_t bordered = 0;
  tile->spans = spans;
  tile->left_step = 1;
  for (int64_t at = place->from; at < place->to;) {
    if (span == spans + SPANS || bordered > BORDER_SIZE - IG_LANES - IG_TILE_ROWS * LONGEST_RUN) {
      tile->spans_end = span;
      ig_tile_multiply(tile);
      tile->resume = 1;
      span = spans;
      bordered = 0;
    }
    int64_t taps = ig_least(joined, axes[2].taps - tap[2]);
    int64_t length = ig_least(taps * channels - channel, place->to - at);
    int64_t shift[3], offset = channel;
    IG_UNROLLED(a, 3, 3) {
      shift[a] = tap[a] * axes[a].dilation;
      offset += shift[a] * axes[a].input_stride;
    }
    span->first = at - place->from;
    span->length = length;
    if (interior) {
      IG_UNROLLED(r, IG_TILE_ROWS, IG_TILE_ROWS) span->rows[r] = input + (pixels[r].offset + offset);
    } else {
      for (int r = 0; r < IG_TILE_ROWS; r++) {
        const pixel *p = &pixels[r];
        /* The part of the run that is inside the input. */
        int64_t x = p->start[2] + shift[2];
        int64_t from = ig_greatest(-x * channels - channel, 0);
        int64_t to = ig_least((axes[2].input - x) * channels - channel, length);
        if (from >= to || !is_inside(&axes[0], p->start[0] + shift[0]) ||
            !is_inside(&axes[1], p->start[1] + shift[1])) {
          span->rows[r] = zeros;
        } else if (to - from == length) {
          span->rows[r] = input + (p->offset + offset);
        } else {
          pad_run(border + bordered, length, input + (p->offset + offset + from), from, to);
          span->rows[r] = border + bordered;
          bordered += length;
        }
      }
    }
    span++;
    at += length;
    channel = 0;
    if ((tap[2] += taps) < axes[2].taps) continue;
    tap[2] = 0;
    if (++tap[1] < axes[1].taps) continue;
    tap[1] = 0;
    tap[0]++;
  }
  tile->spans_end = span;
  ig_tile_multiply(tile);
}

/* For one tap, no padding, and pixels that are evenly spaced in the input. */
static void multiply_pixels(const ig_product *product, const ig_place *place, ig_tile *tile) {
  const ig_conv_shape *shape = product->shape;
  int64_t stride = shape->axes[2].step * shape->axes[2].input_stride;
  int64_t offset = place->row * stride + place->group * shape->input_channels + place->from;
  ig_span span =
      ig_strided_span(product->left + offset, stride, tile->rows, place->to - place->from);
  tile->spans = &span;
  tile->spans_end = &span + (span.length > 0);
  tile->left_step = 1;
  ig_tile_multiply(tile);
}

static int is_plain_product(const ig_conv_shape *shape) {
  int64_t stride = shape->axes[2].step * shape->axes[2].input_stride;
  for (int a = 2; a >= 0; a--) {
    const ig_conv_axis *axis = &shape->axes[a];
    if (axis->taps != 1 || axis->padding != 0) return 0;
    if ((axis->output - 1) * axis->step >= axis->input) return 0;
    if (axis->output > 1 && axis->step * axis->input_stride != stride) return 0;
    stride *= axis->output;
  }
  return shape->batch == 1 || shape->batch_stride == stride;
}

static ig_product describe(const ig_conv_shape *shape, const float *input) {
  const ig_conv_axis *axes = shape->axes;
  return (ig_product){.batch = {1, 1},
                      .groups = shape->groups,
                      .rows = shape->batch * axes[0].output * axes[1].output * axes[2].output,
                      .depth = axes[0].taps * axes[1].taps * axes[2].taps * shape->input_channels,
                      .columns = shape->output_channels,
                      .right = &shape->filter,
                      .right_group_stride = shape->filter.batch_stride[0],
                      .multiply = is_plain_product(shape) ? multiply_pixels : multiply_patches,
                      .shape = shape,
                      .left = input};
}

void ig_conv_divide(const ig_conv_shape *shape, int threads, ig_work *work) {
  ig_product product = describe(shape, NULL);
  ig_product_divide(&product, threads, work);
}

void ig_conv(const ig_conv_shape *shape, const float *input, const void *filter,
             ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
             void *scratch) {
  ig_product product = describe(shape, input);
  ig_product_run(&product, filter, epilogue, call, begin, end, scratch);
}
