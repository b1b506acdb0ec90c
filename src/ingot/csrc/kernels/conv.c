/* Convolution as an implicit GEMM. A is the im2col matrix, with one patch of the input in each row,
   but it is never stored: each run of taps that is contiguous in the input becomes one span that
   the microkernel reads in place. */
#include "conv.h"

#include "winograd.h"

#define NO_SPANS (-1) /* As the `from` of `ig_patches`. */

/* What a tap outside the input reads. */
#define ZEROS 256
static const ig_real zeros[ZEROS];

#define EACH_PIXEL IG_UNROLLED(r, IG_MR, IG_MR)
#define EACH_AXIS IG_UNROLLED(a, 3, 3)

/* How far the filter can move on from `start` before its last tap leaves the input. */
IG_INLINE int64_t room_after(const ig_conv_axis *axis, int64_t start) {
  return axis->input - 1 - (axis->taps - 1) * axis->dilation - start;
}

/* Locates the tile that starts at `row`. At the end of the output, the last pixel is repeated. */
static void find_pixels(const ig_conv_shape *shape, int64_t row, ig_pixels *found) {
  const ig_conv_axis *axes = shape->axes, *last = &axes[2];
  int64_t at[3];
  EACH_AXIS at[2 - a] = ig_split_digit(&row, axes[2 - a].output);
  found->is_interior = 1;
  found->spaced = 0;
  for (int r = 0; r < IG_MR; r++) {
    if (row == shape->batch) {
      EACH_AXIS found->start[a][r] = found->start[a][r - 1];
      found->offset[r] = found->offset[r - 1];
      continue;
    }
    int64_t offset = row * shape->batch_stride;
    EACH_AXIS {
      int64_t start = found->start[a][r] = at[a] * axes[a].step - axes[a].padding;
      found->is_interior &= (start >= 0) & (room_after(&axes[a], start) >= 0);
      offset += start * axes[a].input_stride;
    }
    found->offset[r] = offset;
    if (r == 0 && found->is_interior && at[2] + IG_MR <= last->output) {
      int64_t to_border = room_after(last, found->start[2][0]) / last->step + 1;
      found->spaced = ig_smaller(to_border, last->output - at[2]) / IG_MR * IG_MR;
    }
    if (found->spaced) {
      EACH_PIXEL found->offset[r] = offset + r * last->step * last->input_stride;
      return;
    }
    if (++at[2] < axes[2].output) continue;
    at[2] = 0;
    if (++at[1] < axes[1].output) continue;
    at[1] = 0;
    if (++at[0] < axes[0].output) continue;
    at[0] = 0;
    row++;
  }
}

/* Builds the spans of the tile's pixels from `skipped` on, without taps that are padding for all,
   and multiplies. Returns whether one list held them all. */
static int multiply_spans(ig_patches *left, int skipped, ig_tile *tile) {
  const ig_conv_axis *axes = left->shape->axes;
  const ig_pixels *found = &left->found;
  int64_t channels = left->shape->input_channels;
  int joins = found->is_interior && axes[2].dilation == 1 && axes[2].input_stride == channels;
  int64_t tap[3] = {0}, start = left->from, channel = 0;
  if (start > 0) {
    channel = ig_split_digit(&start, channels);
    EACH_AXIS tap[2 - a] = ig_split_digit(&start, axes[2 - a].taps);
  }

  const ig_real *border = IG_BYTE_INPUTS ? left->border : NULL;
  if (border) border += left->input - left->origin;
  ig_span *span = left->spans;
  int accumulates = tile->accumulate, is_whole = 1;
  const ig_call *finishes = tile->finishes;
  tile->finishes = NULL;
  tile->spans = span;
  for (int64_t at = 0, depth = left->to - left->from, room = IG_MAX_SPANS; at < depth;) {
    if (room == 0) {
      tile->spans_end = span;
      ig_microkernel(tile);
      tile->accumulate = 1;
      span = left->spans, room = IG_MAX_SPANS, is_whole = 0;
    }
    int64_t taps = joins ? axes[2].taps - tap[2] : 1, shift[3], offset = channel;
    EACH_AXIS {
      shift[a] = tap[a] * axes[a].dilation;
      offset += shift[a] * axes[a].input_stride;
    }
    int used = found->is_interior;
    EACH_PIXEL span->rows[r] = ig_moved(left->input, offset + found->offset[r]);
    if (!found->is_interior) {
      EACH_PIXEL {
        int inside = 1;
        EACH_AXIS inside &= ig_is_inside(&axes[a], found->start[a][r] + shift[a]);
        if (!inside) span->rows[r] = border ? border + channel : zeros;
        used |= inside || border;
      }
    }
    for (int r = 0; skipped && r + skipped < IG_MR; r++) span->rows[r] = span->rows[r + skipped];
    span->right = at * tile->row_bytes;
    int64_t rest = ig_smaller(taps * channels - channel, depth - at);
    int64_t length = found->is_interior || border ? rest : ig_smaller(rest, ZEROS);
    at += span->length = length;
    span += used;
    room -= used;
    channel = length < rest ? channel + length : 0;
    if (channel) continue;
    if ((tap[2] += taps) < axes[2].taps) continue;
    tap[2] = 0;
    if (++tap[1] < axes[1].taps) continue;
    tap[1] = 0;
    tap[0]++;
  }
  tile->spans_end = left->spans_end = span;
  tile->finishes = finishes;
  ig_microkernel(tile);
  tile->accumulate = accumulates;
  return is_whole;
}

/* Multiplies as many of the rows from `row` to `end` as one list of spans serves. */
static __attribute__((noinline)) void rebuild_and_multiply(ig_patches *left, int64_t row,
                                                           int64_t end, ig_tile *tile) {
  int skipped = row % IG_MR;
  left->row = row - skipped;
  find_pixels(left->shape, left->row, &left->found);
  int64_t spaced = left->found.spaced;
  tile->rows = ig_smaller(end, left->row + (spaced ? spaced : IG_MR)) - row;
  tile->left_shift = spaced ? skipped * tile->left_stride : 0;
  int is_whole = multiply_spans(left, spaced ? 0 : skipped, tile);
  left->shifts_until = is_whole ? left->row + spaced : 0;
}

/* The GEMM's `gather` hook. It reuses the last spans where a shift is all that differs. */
static void multiply_patches(void *state, const ig_real *input, int64_t row, int64_t from,
                             int64_t to, ig_tile *block) {
  ig_patches *left = state;
  const ig_conv_axis *last = &left->shape->axes[2];
  if (from != left->from || input != left->input || row < left->row) left->shifts_until = 0;
  left->input = input, left->from = from, left->to = to;
  ig_tile tile = *block;
  tile.left_stride = last->step * last->input_stride;
  for (int64_t end = row + block->rows; row < end; row += tile.rows) {
    if (row < left->shifts_until && tile.row_bytes == left->row_bytes) {
      tile.rows = ig_smaller(end, left->shifts_until) - row;
      tile.spans = left->spans;
      tile.spans_end = left->spans_end;
      tile.left_shift = (row - left->row) * tile.left_stride;
      ig_microkernel(&tile);
    } else {
      left->row_bytes = tile.row_bytes;
      rebuild_and_multiply(left, row, end, &tile);
    }
    tile.sums = ig_moved(tile.sums, tile.rows * tile.stride);
    tile.row += tile.rows;
  }
  block->ahead = tile.ahead;
}

/* The `gather` hook where no tap is padding. Then one list of spans, shifted, serves any run of
   pixels in a line. */
static void multiply_lines(void *state, const ig_real *input, int64_t row, int64_t from, int64_t to,
                           ig_tile *block) {
  ig_patches *left = state;
  const ig_conv_axis *axes = left->shape->axes;
  int has_spans = from == left->from && input == left->input && block->row_bytes == left->row_bytes;
  left->input = input, left->from = from, left->to = to, left->row_bytes = block->row_bytes;
  ig_tile tile = *block;
  tile.left_stride = axes[2].step * axes[2].input_stride;
  for (int64_t end = row + block->rows; row < end; row += tile.rows) {
    int64_t image = row, at[3];
    EACH_AXIS at[2 - a] = ig_split_digit(&image, axes[2 - a].output);
    tile.rows = ig_smaller(end - row, axes[2].output - at[2]);
    tile.left_shift = image * left->shape->batch_stride;
    EACH_AXIS tile.left_shift += at[a] * axes[a].step * axes[a].input_stride;
    if (has_spans) {
      tile.spans = left->spans;
      tile.spans_end = left->spans_end;
      ig_microkernel(&tile);
    } else {
      left->found.is_interior = 1;
      EACH_PIXEL left->found.offset[r] = r * tile.left_stride;
      has_spans = multiply_spans(left, 0, &tile);
    }
    tile.sums = ig_moved(tile.sums, tile.rows * tile.stride);
    tile.row += tile.rows;
  }
  if (!has_spans) left->from = NO_SPANS;
  block->ahead = tile.ahead;
}

/* Whether no tap is padding, and lines are long enough to fill tiles of their own. */
static int has_whole_lines(const ig_conv_shape *shape) {
  for (const ig_conv_axis *axis = shape->axes; axis < shape->axes + 3; axis++)
    if (axis->padding != 0 || room_after(axis, (axis->output - 1) * axis->step) < 0) return 0;
  return shape->axes[2].output >= IG_MR - 2;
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

ig_gemm *ig_conv_as_gemm(const ig_conv_shape *shape, ig_implicit_gemm *room) {
  const ig_conv_axis *axes = shape->axes;
  int by_lines = has_whole_lines(shape);
  room->input = (ig_matrix){
      .dtype = IG_REAL, .row_stride = axes[2].step * axes[2].input_stride, .column_stride = 1};
  room->left.shape = shape;
  room->left.from = NO_SPANS;
  if (IG_BYTE_INPUTS) room->left.border = NULL;
  room->gemm =
      (ig_gemm){.batch = {1, 1},
                .groups = shape->groups,
                .rows = ig_count_pixels(shape->batch, axes),
                .depth = ig_count_taps(axes) * shape->input_channels,
                .columns = shape->output_channels,
                .left = &room->input,
                .right = &shape->filter,
                .left_group_stride = shape->input_channels,
                .right_group_stride = shape->filter.batch_stride[0],
                .gather = is_pointwise(shape) ? NULL : by_lines ? multiply_lines : multiply_patches,
                .line = by_lines ? axes[2].output : 0,
                .state = &room->left};
  return &room->gemm;
}

void ig_conv_divide(const ig_conv_shape *shape, const ig_cpu *cpu, ig_work *work) {
  ig_implicit_gemm room;
  ig_gemm_divide(ig_conv_as_gemm(shape, &room), cpu, work);
  if (IG_WINOGRAD && work->units) ig_winograd_consider(shape, cpu, work);
}

void ig_conv(const ig_conv_shape *shape, const ig_real *input, const void *filter,
             ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
             void *scratch) {
  if (IG_WINOGRAD && call->work->block[IG_ALGORITHM]) {
    ig_winograd(shape, input, filter, epilogue, call, begin, end, scratch);
  } else {
    ig_implicit_gemm room;
    const ig_gemm *gemm = ig_conv_as_gemm(shape, &room);
    ig_gemm_run(gemm, input, filter, epilogue, call, begin, end, scratch);
  }
}

void ig_conv_band(const ig_conv_shape *shape, const ig_real *input, const void *filter,
                  ig_epilogue *epilogue, const ig_call *call, int64_t first_row, int64_t end_row,
                  void *scratch) {
  ig_implicit_gemm room;
  const ig_gemm *gemm = ig_conv_as_gemm(shape, &room);
  ig_gemm_band(gemm, input, filter, epilogue, call, first_row, end_row, scratch);
}
