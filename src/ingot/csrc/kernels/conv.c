/* Convolution as an implicit GEMM. A is the im2col matrix, with one patch of the input in each row,
   but it is never stored: each run of taps that is contiguous in the input becomes one span that
   the microkernel reads in place. */
#include "conv.h"

#include "gemm.h"

/* The most spans that one call of the microkernel takes. */
#define MAX_SPANS 32
/* With fewer channels than this, a span for each tap costs more than an explicit im2col copy. */
#define FEW_CHANNELS 16
#define MAX_IM2COL 160 /* The longest patch that is copied, in floats. */

/* What a tap outside the input reads. */
static const float zeros[IG_MAX_KC];

/* For each output pixel of a tile: its first tap's coordinates and offset in the input. */
typedef struct {
  int64_t start[3][IG_MR], offset[IG_MR];
} pixels;

#define EACH_PIXEL IG_UNROLLED(r, IG_MR, IG_MR)
#define EACH_AXIS IG_UNROLLED(a, 3, 3)

IG_INLINE int is_inside(const ig_conv_axis *axis, int64_t coordinate) {
  return (uint64_t)coordinate < (uint64_t)axis->input;
}

IG_INLINE int is_interior(const ig_conv_axis *axis, int64_t start) {
  return (start >= 0) & (start + (axis->taps - 1) * axis->dilation < axis->input);
}

/* Locates `count` pixels, and repeats the last to fill the tile. Returns whether no tap is padding;
   in that case only the offsets and the first pixel's coordinates are sure to be set. */
static int find_pixels(const ig_conv_shape *shape, int64_t row, int count, pixels *found) {
  const ig_conv_axis *axes = shape->axes;
  int64_t at[3];
  EACH_AXIS at[2 - a] = ig_split_digit(&row, axes[2 - a].output);
  int interior = 1;
  for (int r = 0; r < IG_MR; r++) {
    int64_t offset = row * shape->batch_stride;
    EACH_AXIS {
      int64_t start = found->start[a][r] = at[a] * axes[a].step - axes[a].padding;
      interior &= is_interior(&axes[a], start);
      offset += start * axes[a].input_stride;
    }
    found->offset[r] = offset;
    if (r == 0 && interior && at[2] + IG_MR <= axes[2].output &&
        is_interior(&axes[2], found->start[2][0] + (IG_MR - 1) * axes[2].step)) {
      EACH_PIXEL found->offset[r] = offset + r * axes[2].step * axes[2].input_stride;
      break;
    }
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

/* A for the latest tile: the patches of its pixels, for K in [from, to). */
typedef struct {
  const ig_conv_shape *shape;
  const float *input;
  int64_t row, from, to;
  /* Later tiles that start before this row are on the same line and meet no padding, so the same
     spans serve them, shifted. */
  int64_t shifts_until;
  pixels found;
  const ig_span *spans_end;
  union {
    ig_span spans[MAX_SPANS];
    float copies[IG_MR * MAX_IM2COL + IG_LANES];
  };
} patches;

/* Which taps of an axis lie inside the input, if the first is at `start`. */
IG_INLINE ig_range taps_inside(const ig_conv_axis *axis, int64_t start) {
  return ig_clip(start, axis->dilation, axis->taps, axis->input);
}

/* im2col for pixel `r`, whose taps along the last axis are contiguous. Stores are whole vectors in
   rising order, so the zeros that trail each run are either overwritten or padding. */
IG_INLINE void copy_patch(const patches *left, int r, int64_t depth, float *patch) {
  const ig_conv_axis *axes = left->shape->axes;
  int64_t channels = left->shape->input_channels, run = axes[2].taps * channels;
  int64_t x = left->found.start[2][r], skipped = ig_larger(-x, 0) * channels;
  int64_t length = ig_smaller((axes[2].input - x) * channels, run) - skipped;
  for (int64_t at = 0; at < depth; at += IG_LANES)
    ig_store(patch + at, ig_in_register((ig_vec){0}));
  ig_range planes = taps_inside(&axes[0], left->found.start[0][r]);
  ig_range lines = taps_inside(&axes[1], left->found.start[1][r]);
  if (length <= 0) return;
  int64_t whole = (length - 1) & -IG_LANES, line_stride = axes[1].dilation * axes[1].input_stride;
  for (int64_t plane = planes.from; plane < planes.to; plane++) {
    int64_t offset = left->found.offset[r] + plane * axes[0].dilation * axes[0].input_stride +
                     lines.from * line_stride + skipped;
    float *to = patch + (plane * axes[1].taps + lines.from) * run + skipped;
    const float *input = left->input;
    for (int64_t line = lines.from; line < lines.to; line++, offset += line_stride, to += run) {
      for (int64_t at = 0; at < whole; at += IG_LANES)
        ig_store(to + at, ig_in_register(ig_load(input + offset + at)));
      ig_store(to + whole, ig_load_first(input + offset + whole, length - whole));
    }
  }
}

static void multiply_im2col(patches *left, int64_t depth, ig_tile *tile) {
  for (int r = 0; r < tile->rows; r++) copy_patch(left, r, depth, left->copies + r * depth);
  ig_microkernel_strided(tile, left->copies + left->from, depth, left->to - left->from);
}

/* Builds spans of up to `joined` taps of the last axis, except for padding, and multiplies. */
static void multiply_spans(patches *left, int interior, int64_t joined, ig_tile *tile) {
  const ig_conv_axis *axes = left->shape->axes;
  const pixels *found = &left->found;
  int64_t channels = left->shape->input_channels;
  int64_t tap[3] = {0}, rest = left->from, channel = 0;
  if (rest > 0) {
    channel = ig_split_digit(&rest, channels);
    EACH_AXIS tap[2 - a] = ig_split_digit(&rest, axes[2 - a].taps);
  }

  ig_span *spans = left->spans, *span = spans;
  tile->left_shift = 0;
  tile->spans = spans;
  for (int64_t at = 0, depth = left->to - left->from; at < depth;) {
    if (span == spans + MAX_SPANS) {
      tile->spans_end = span;
      ig_microkernel(tile);
      tile->accumulate = 1;
      left->shifts_until = 0;
      span = spans;
    }
    int64_t taps = ig_smaller(joined, axes[2].taps - tap[2]), shift[3], offset = channel;
    EACH_AXIS {
      shift[a] = tap[a] * axes[a].dilation;
      offset += shift[a] * axes[a].input_stride;
    }
    uintptr_t moved = (uintptr_t)left->input + offset * sizeof(float);
    int used = interior;
    EACH_PIXEL span->rows[r] = (const float *)(moved + found->offset[r] * sizeof(float));
    if (!interior) {
      EACH_PIXEL {
        int inside = 1;
        EACH_AXIS inside &= is_inside(&axes[a], found->start[a][r] + shift[a]);
        if (!inside) span->rows[r] = zeros;
        used |= inside;
      }
    }
    span->first = at;
    at += span->length = ig_smaller(taps * channels - channel, depth - at);
    span += used;
    channel = 0;
    if ((tap[2] += taps) < axes[2].taps) continue;
    tap[2] = 0;
    if (++tap[1] < axes[1].taps) continue;
    tap[1] = 0;
    tap[0]++;
  }
  tile->spans_end = left->spans_end = span;
  ig_microkernel(tile);
}

static __attribute__((noinline)) void rebuild_and_multiply(patches *left, ig_tile *tile) {
  const ig_conv_shape *shape = left->shape;
  const ig_conv_axis *axes = shape->axes, *last = &axes[2];
  int interior = find_pixels(shape, left->row, tile->rows, &left->found);
  left->shifts_until = 0;
  if (interior && last->output >= 3 * IG_MR) {
    int64_t start = left->found.start[2][0];
    int64_t to_border = last->input - 1 - (last->taps - 1) * last->dilation - start;
    int64_t to_line_end = (last->output - 1) * last->step - last->padding - start;
    int64_t more_pixels = ig_smaller(to_border, to_line_end) / last->step;
    left->shifts_until = left->row + more_pixels + 2 - IG_MR;
  }
  int contiguous = last->dilation == 1 && last->input_stride == shape->input_channels;
  int64_t depth = axes[0].taps * axes[1].taps * last->taps * shape->input_channels;
  if (!interior && contiguous && shape->input_channels < FEW_CHANNELS && depth <= MAX_IM2COL)
    multiply_im2col(left, depth, tile);
  else multiply_spans(left, interior, interior && contiguous ? last->taps : 1, tile);
}

/* The GEMM's `gather` hook. It reuses the last tile's spans where a shift is all that differs. */
static void multiply_patches(void *state, const float *input, int64_t row, int64_t from, int64_t to,
                             ig_tile *tile) {
  patches *left = state;
  if (row > left->row && row < left->shifts_until && from == left->from && input == left->input) {
    const ig_conv_axis *last = &left->shape->axes[2];
    tile->spans = left->spans;
    tile->spans_end = left->spans_end;
    tile->left_shift = (row - left->row) * last->step * last->input_stride;
    ig_microkernel(tile);
  } else {
    left->input = input, left->row = row, left->from = from, left->to = to;
    rebuild_and_multiply(left, tile);
  }
}

/* Whether this is a plain GEMM: one tap, no padding, and pixels evenly spaced in the input. */
static int is_pointwise(const ig_conv_shape *shape) {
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

/* Describes the convolution as a GEMM. Fills in `input`, which must outlive the result. */
static ig_gemm as_gemm(const ig_conv_shape *shape, ig_matrix *input) {
  const ig_conv_axis *axes = shape->axes;
  *input = (ig_matrix){
      .dtype = IG_FLOAT32, .row_stride = axes[2].step * axes[2].input_stride, .column_stride = 1};
  return (ig_gemm){.batch = {1, 1},
                   .groups = shape->groups,
                   .rows = shape->batch * axes[0].output * axes[1].output * axes[2].output,
                   .depth = axes[0].taps * axes[1].taps * axes[2].taps * shape->input_channels,
                   .columns = shape->output_channels,
                   .left = input,
                   .right = &shape->filter,
                   .left_group_stride = shape->input_channels,
                   .right_group_stride = shape->filter.batch_stride[0],
                   .gather = is_pointwise(shape) ? NULL : multiply_patches};
}

void ig_conv_divide(const ig_conv_shape *shape, int threads, ig_work *work) {
  ig_matrix matrix;
  ig_gemm gemm = as_gemm(shape, &matrix);
  ig_gemm_divide(&gemm, threads, work);
}

void ig_conv(const ig_conv_shape *shape, const float *input, const void *filter,
             ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
             void *scratch) {
  ig_matrix matrix;
  ig_gemm gemm = as_gemm(shape, &matrix);
  patches left;
  left.shape = shape;
  left.row = left.shifts_until = 0;
  gemm.state = &left;
  ig_gemm_run(&gemm, input, filter, epilogue, call, begin, end, scratch);
}
