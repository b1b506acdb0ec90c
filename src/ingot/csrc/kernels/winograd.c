/* Winograd's F(4x4, 3x3). A patch of 4 by 4 outputs is a product of polynomials in two variables,
   which takes 36 multiplications when they are evaluated on a grid of 6 by 6 points. So the input
   and the filter are transformed (evaluated), each point has a GEMM of its own, of patches by
   channels by columns, and the output is transformed back (interpolated).

   The filter is transformed on each call, in the cache. Stored, it would be four times as large. */
#include "winograd.h"

#include "gemm.h"
#include "vmath.h"

/* The points are 0, infinity, NEAR, -NEAR, FAR and -FAR. These round better than 1 and 2. */
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

#define SIDE 4
#define POINTS 6
#define GRID (POINTS * POINTS)
#define MAX_PATCHES 30
#define MAX_KC 64
/* The most floats of transformed input at one point, so that the whole grid stays in L2. */
#define POINT_SIZE 4096

#define EACH(index, count) IG_UNROLLED(index, count, count)

/* The slots of `ig_work.block`. */
enum { PATCH_BLOCK };

/* The input transform, B^T d, along one axis. */
IG_INLINE void transform_input(const ig_vec in[POINTS], ig_vec out[POINTS]) {
  EACH(i, 2)
    out[i] = ig_add_scaled(ig_add_scaled(in[4 + i], in[2 + i], -NEAR2 - FAR2), in[i], NEAR2 * FAR2);
  EACH(i, 2) {
    ig_vec even = ig_add_scaled(in[4], in[2], i ? -NEAR2 : -FAR2);
    ig_vec odd = ig_add_scaled(in[3], in[1], i ? -NEAR2 : -FAR2);
    out[2 + 2 * i] = ig_add_scaled(even, odd, i ? FAR : NEAR);
    out[3 + 2 * i] = ig_add_scaled(even, odd, i ? -FAR : -NEAR);
  }
}

/* The filter transform, G g, along one axis, at one of the three pairs of points. */
IG_INLINE void transform_taps(const ig_vec taps[3], int pair, ig_vec out[2]) {
  float point = pair == 1 ? NEAR : FAR;
  ig_vec even = ig_add_scaled(taps[0], taps[2], point * point);
  out[0] = pair == 0 ? taps[0] : ig_add_scaled(even, taps[1], point);
  out[1] = pair == 0 ? taps[2] : ig_add_scaled(even, taps[1], -point);
}

/* The output transform, A^T m, along one axis. */
IG_INLINE void transform_output(const ig_vec in[POINTS], ig_vec out[SIDE]) {
  const float near = 1 / (2 * NEAR2 * (NEAR2 - FAR2)), far = 1 / (2 * FAR2 * (FAR2 - NEAR2));
  ig_vec near_sum = in[2] + in[3], near_difference = in[2] - in[3];
  ig_vec far_sum = in[4] + in[5], far_difference = in[4] - in[5];
  out[0] = ig_add_scaled(ig_add_scaled(in[0] * (1 / (NEAR2 * FAR2)), near_sum, near), far_sum, far);
  out[1] = ig_add_scaled(near_difference * (near * NEAR), far_difference, far * FAR);
  out[2] = ig_add_scaled(near_sum * (near * NEAR2), far_sum, far * FAR2);
  out[3] = ig_add_scaled(ig_add_scaled(in[1], near_difference, near * NEAR * NEAR2), far_difference,
                         far * FAR * FAR2);
}

/* Strides of the buffers, in floats. A cache line between points avoids conflict misses. */
typedef struct {
  int64_t input_row, input_point, width, sum_point, depth, filter_point;
} layout;

static layout lay_out(const ig_conv_shape *shape, int64_t patches) {
  layout s = {.input_row = ig_round_up(shape->input_channels, IG_PANEL),
              .width = ig_smaller(ig_round_up(shape->output_channels, IG_PANEL), IG_STRIP),
              .depth = ig_block_size(shape->input_channels, MAX_KC, 1)};
  s.input_point = patches * s.input_row + IG_PANEL;
  s.sum_point = ig_round_up(patches, IG_MR) * s.width + IG_PANEL;
  s.filter_point = s.depth * s.width + IG_PANEL;
  return s;
}

typedef struct {
  const ig_conv_shape *shape;
  const float *input, *filter;
  int64_t filter_row, filter_panel; /* Strides, in floats. */
  layout space;
  float *inputs, *sums, *filters; /* Transformed; `filters` holds two rows of the grid. */
  int64_t first, count, column, columns; /* The unit's patches and columns. */
  ig_epilogue *epilogue;
  const ig_call *call;
} job;

/* The first output pixel of a patch. */
typedef struct {
  int64_t image, y, x;
} corner;

static corner find_patch(const ig_conv_shape *shape, int64_t patch) {
  int64_t down = ig_ceil_div(shape->axes[1].output, SIDE);
  int64_t across = ig_ceil_div(shape->axes[2].output, SIDE), line = patch / across;
  return (corner){line / down, line % down * SIDE, patch % across * SIDE};
}

/* The channels of an input pixel, or NULL if it is padding. */
IG_INLINE const float *input_pixel(const job *j, corner at, int dy, int dx) {
  const ig_conv_axis *axes = j->shape->axes;
  int64_t y = at.y + dy - axes[1].padding, x = at.x + dx - axes[2].padding;
  if ((uint64_t)y >= (uint64_t)axes[1].input || (uint64_t)x >= (uint64_t)axes[2].input) return NULL;
  return j->input + (at.image * j->shape->batch_stride + y * axes[1].input_stride +
                     x * axes[2].input_stride);
}

IG_INLINE const float *filter_at(const job *j, int64_t row, int64_t column) {
  return j->filter +
         (row * j->filter_row + column / IG_PANEL * j->filter_panel + column % IG_PANEL);
}

static __attribute__((noinline)) void transform_patch(const job *j, int64_t patch) {
  corner at = find_patch(j->shape, j->first + patch);
  const float *pixels[POINTS][POINTS];
  for (int y = 0; y < POINTS; y++) EACH(x, POINTS) pixels[x][y] = input_pixel(j, at, y, x);
  int64_t channels = j->shape->input_channels, step = j->space.input_point;
  for (int64_t channel = 0; channel < channels; channel += IG_LANES) {
    int count = ig_smaller(IG_LANES, channels - channel);
    ig_vec half[POINTS][POINTS], in[POINTS], out[POINTS];
    for (int x = 0; x < POINTS; x++) {
      EACH(y, POINTS)
        in[y] = pixels[x][y] ? ig_load_first(pixels[x][y] + channel, count) : (ig_vec){0};
      transform_input(in, out);
      EACH(y, POINTS) half[y][x] = out[y];
    }
    float *to = j->inputs + patch * j->space.input_row + channel;
    for (int y = 0; y < POINTS; y++, to += POINTS * step) {
      transform_input(half[y], out);
      EACH(x, POINTS) ig_store(to + x * step, out[x]);
    }
  }
}

/* Transforms the filter for two rows of the grid, and `depth` channels from `from` on. */
IG_INLINE void transform_filter(const job *j, int pair, int64_t from, int64_t depth) {
  int64_t row = j->filter_row, tap = j->shape->input_channels * row;
  int64_t step = j->space.filter_point, width = j->space.width;
  for (int64_t column = 0; column < j->columns; column += IG_LANES) {
    int count = IG_PLAIN_WEIGHTS ? ig_smaller(IG_LANES, j->columns - column) : IG_LANES;
    const float *filter = filter_at(j, from, j->column + column);
    float *to = j->filters + column;
    for (int64_t left = depth; left > 0; left--, filter += left ? row : 0, to += width) {
      ig_vec half[2][3], taps[3], out[2];
      EACH(x, 3) {
        EACH(y, 3) taps[y] = ig_load_first(filter + (3 * y + x) * tap, count);
        transform_taps(taps, pair, out);
        EACH(y, 2) half[y][x] = out[y];
      }
      float *point = to;
      EACH(y, 2) EACH(across, 3) {
        transform_taps(half[y], across, out);
        EACH(x, 2) {
          ig_store(point, out[x]);
          point += step;
          IG_OPAQUE(point);
        }
      }
    }
  }
}

/* Prefetches one stretch of the filter's next block. A prepacked block is 9 taps by 4 panels, so
   there are as many stretches as points. */
IG_INLINE void prefetch_filter(const job *j, int point, int64_t from, ig_tile *tile) {
  int64_t channels = j->shape->input_channels, column = j->column + point / 9 * IG_PANEL;
  if (from >= channels) from = 0, column += IG_STRIP;
  if (ig_is_plain(&j->shape->filter) || column >= j->shape->output_channels) return;
  tile->ahead = (uintptr_t)filter_at(j, point % 9 * channels + from, column);
  tile->ahead_step = IG_CACHE_LINE * IG_NR_VECTORS * IG_LANES / IG_STRIP;
}

static __attribute__((noinline)) void multiply_grid(const job *j) {
  const layout *space = &j->space;
  ig_tile tile = {.columns = j->columns,
                  .left_step = 1,
                  .dtype = IG_FLOAT32,
                  .row_bytes = space->width * sizeof(float),
                  .panel_bytes = IG_PANEL * sizeof(float),
                  .stride = space->width};
  for (int64_t from = 0; from < j->shape->input_channels; from += space->depth) {
    int64_t depth = ig_smaller(space->depth, j->shape->input_channels - from);
    tile.accumulate = from > 0;
    for (int point = 0; point < GRID; point++) {
      EACH(pair, 3) if (point == 2 * POINTS * pair) transform_filter(j, pair, from, depth);
      const float *left = j->inputs + point * space->input_point + from;
      tile.right = (const char *)(j->filters + point % (2 * POINTS) * space->filter_point);
      for (int64_t patch = 0; patch < j->count; patch += IG_MR) {
        tile.ahead = (uintptr_t)tile.right;
        tile.ahead_step = 0;
        if (patch == 0) prefetch_filter(j, point, from + depth, &tile);
        tile.rows = ig_smaller(IG_MR, j->count - patch);
        tile.sums = j->sums + point * space->sum_point + patch * space->width;
        ig_microkernel_strided(&tile, left + patch * space->input_row, space->input_row, depth);
      }
    }
  }
}

/* Direct convolution, for a patch over which the transform has spread an infinity or a NaN. */
static __attribute__((cold, noinline)) ig_vec convolve_pixel(const job *j, corner at, int y, int x,
                                                             int64_t column) {
  int64_t channels = j->shape->input_channels;
  int count = ig_smaller(IG_LANES, j->columns - column);
  ig_vec sum = {0};
  for (int tap = 0; tap < 9; tap++) {
    const float *pixel = input_pixel(j, at, y + tap / 3, x + tap % 3);
    for (int64_t channel = 0; pixel && channel < channels; channel++) {
      const float *row = filter_at(j, tap * channels + channel, j->column + column);
      sum = ig_add_scaled(sum, ig_load_first(row, count), pixel[channel]);
    }
  }
  return sum;
}

static __attribute__((noinline)) void finish_patch(const job *j, int64_t patch) {
  const ig_conv_axis *axes = j->shape->axes;
  corner at = find_patch(j->shape, j->first + patch);
  _Alignas(IG_CACHE_LINE) float pixels[SIDE][SIDE][IG_STRIP];
  int64_t step = j->space.sum_point;
  for (int64_t column = 0; column < j->columns; column += IG_LANES) {
    const float *sums = j->sums + patch * j->space.width + column;
    ig_vec half[SIDE][POINTS], in[POINTS], out[SIDE], total = {0};
    for (int x = 0; x < POINTS; x++) {
      EACH(y, POINTS) in[y] = ig_load(sums + (y * POINTS + x) * step);
      transform_output(in, out);
      EACH(y, SIDE) half[y][x] = out[y];
    }
    for (int y = 0; y < SIDE; y++) {
      transform_output(half[y], out);
      EACH(x, SIDE) ig_store(pixels[y][x] + column, out[x]);
      total += (out[0] + out[1]) + (out[2] + out[3]);
    }
    if (ig_all(total - total == 0)) continue; /* All are finite. */
    for (int y = 0; y < SIDE; y++)
      for (int x = 0; x < SIDE; x++)
        ig_store(pixels[y][x] + column, convolve_pixel(j, at, y, x, column));
  }
  for (int y = 0; y < SIDE && at.y + y < axes[1].output; y++)
    j->epilogue(j->call, *pixels[y], IG_STRIP,
                (at.image * axes[1].output + at.y + y) * axes[2].output + at.x,
                ig_smaller(SIDE, axes[2].output - at.x), j->column, j->columns);
}

static int64_t count_patches(const ig_conv_shape *shape) {
  return shape->batch * ig_ceil_div(shape->axes[1].output, SIDE) *
         ig_ceil_div(shape->axes[2].output, SIDE);
}

static int64_t scratch_bytes(const ig_conv_shape *shape, int64_t patches) {
  layout space = lay_out(shape, patches);
  int64_t floats = GRID * (space.input_point + space.sum_point) + 2 * POINTS * space.filter_point;
  return floats * sizeof(float);
}

__attribute__((cold)) void ig_winograd_divide(const ig_winograd_shape *shape, int threads,
                                              ig_work *work) {
  ig_conv_divide(shape, threads, work);
  const ig_matrix *filter = &shape->filter;
  if (!work->units || !shape->input_channels || filter->dtype != IG_FLOAT32) return;
  if (ig_is_plain(filter) && filter->column_stride != 1) return;

  /* Compares costs, in multiply-adds of a panel. The choice affects rounding, so it must not depend
     on the threads. A patch costs 42 in its GEMMs and 250 to transform, and a filter 160. */
  int64_t patches = count_patches(shape), channels = shape->input_channels;
  int64_t panels = ig_ceil_div(shape->output_channels, IG_PANEL);
  int64_t max_patches = ig_smaller(ig_larger(POINT_SIZE / channels, 2 * IG_MR), MAX_PATCHES);
  int64_t blocks = ig_ceil_div(patches, max_patches);
  int64_t plain = shape->batch * shape->axes[1].output * shape->axes[2].output * 9;
  int64_t cost = (42 * patches + 160 * blocks) * channels * panels +
                 250 * patches * (ig_ceil_div(channels, IG_PANEL) + panels);
  if (plain * channels * panels < 1 << 19) return;
  int64_t most = scratch_bytes(shape, ig_smaller(patches, max_patches));
  work->most_scratch = ig_larger(work->most_scratch, most);
  if (plain * channels * panels < cost + cost / 4) return;

  int64_t strips = ig_ceil_div(shape->output_channels, IG_STRIP);
  if (blocks > 1 || strips < threads) blocks = ig_round_up(blocks, threads);
  int64_t block = ig_ceil_div(patches, blocks);
  *work = (ig_work){ig_ceil_div(patches, block) * strips, cost / 2, scratch_bytes(shape, block),
                    {[PATCH_BLOCK] = block, [IG_ALGORITHM] = 1}, work->most_scratch};
}

void ig_winograd(const ig_winograd_shape *shape, const float *input, const void *filter,
                 ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                 void *scratch) {
  if (!call->work->block[IG_ALGORITHM]) {
    ig_conv(shape, input, filter, epilogue, call, begin, end, scratch);
    return;
  }
  int64_t block = call->work->block[PATCH_BLOCK];
  int64_t strips = ig_ceil_div(shape->output_channels, IG_STRIP);
  int plain = ig_is_plain(&shape->filter);
  job j = {.shape = shape,
           .input = input,
           .filter = filter,
           .filter_row = plain ? shape->filter.row_stride : IG_PANEL,
           .filter_panel = plain ? IG_PANEL : 9 * shape->input_channels * IG_PANEL,
           .space = lay_out(shape, block),
           .inputs = scratch,
           .epilogue = epilogue,
           .call = call};
  j.sums = j.inputs + GRID * j.space.input_point;
  j.filters = j.sums + GRID * j.space.sum_point;
  for (int64_t unit = begin; unit < end; unit++) {
    j.first = unit / strips * block;
    j.count = ig_smaller(block, count_patches(shape) - j.first);
    j.column = unit % strips * IG_STRIP;
    j.columns = ig_smaller(IG_STRIP, shape->output_channels - j.column);
    if (unit == begin || j.column == 0)
      for (int64_t patch = 0; patch < j.count; patch++) transform_patch(&j, patch);
    multiply_grid(&j);
    for (int64_t patch = 0; patch < j.count; patch++) finish_patch(&j, patch);
  }
}
