/* Winograd's method. The input of each patch of outputs, and the filter, are transformed to a grid
   of points. Each point has a GEMM of its own, of patches by channels by columns, and the sums are
   transformed back.

   The filter is transformed on each call, in the cache. Stored, it would be up to four times as
   large. A small one is kept for all of a thread's units, and a large one made in blocks. */
#include "winograd.h"

#include "gemm.h"
#include "vmath.h"
#include "winograd_transforms.h"

/* The slots of `ig_work.block`. */
enum { PATCHES, COLUMNS, DEPTH, WIDTH, KEEPS_FILTER };

#define MAX_KC 128
#define MAX_PATCHES 54
#define MAX_UNIT_FLOATS (1 << 19)
#define LEAST_COST (1 << 19) /* A smaller convolution keeps the plain method's rounding. */
#define FINISHED_FLOATS 4096 /* The outputs that wait for the epilogue. */

/* The scheme for one plane of a convolution, or NULL. */
static const ig_winograd_scheme *scheme_of(const ig_conv_shape *shape) {
  const ig_conv_axis *plane = &shape->axes[0], *down = &shape->axes[1], *across = &shape->axes[2];
  int is_flat = plane->taps == 1 && !plane->padding;
  int is_square = down->taps == 3 && down->step == across->step && down->dilation == 1;
  int is_line = down->taps == 1 && down->step == 1 && down->dilation == 1;
  int has_scheme = (IG_WINOGRAD_SQUARES && is_square) || (IG_WINOGRAD_LINES && is_line);
  if (!is_flat || !has_scheme || shape->groups != 1) return NULL;
  if (across->taps != 3 || across->step > 2 || across->dilation != 1) return NULL;
  int64_t fewest = IG_PANEL * across->step * (is_square ? 1 : 2);
  if (shape->input_channels < fewest || shape->output_channels < fewest) return NULL;
  const ig_matrix *filter = &shape->filter;
  int has_panels = !ig_is_plain(filter) ||
                   (filter->column_stride == 1 && shape->output_channels % IG_PANEL == 0);
  if (!has_panels) return NULL;
  return &ig_winograd_schemes[is_square][across->step - 1];
}

static int points_of(const ig_winograd_scheme *scheme) {
  return scheme->points_down * scheme->points_across;
}

static int filter_points_of(const ig_winograd_scheme *scheme) {
  return IG_FILTER_POINTS * (scheme->points_down > 1 ? IG_FILTER_POINTS : 1);
}

/* Strides and sizes of the buffers, in floats. A cache line between points avoids conflict misses.
   The inputs are [blocks of K][points][patches][channels], and the sums [points][patches][columns].
   A block of the filter is [points][channels][a strip of columns]. */
typedef struct {
  int64_t depth, input_point, sum_point, filter_point;
  int64_t inputs, sums, filters;
} layout;

static layout lay_out(const ig_conv_shape *shape, const ig_winograd_scheme *scheme,
                      const int64_t *blocking) {
  layout s = {.depth = blocking[DEPTH]};
  int64_t blocks = ig_ceil_div(shape->input_channels, s.depth);
  s.input_point = blocking[PATCHES] * s.depth | IG_PANEL;
  s.sum_point = blocking[PATCHES] * blocking[COLUMNS] | IG_PANEL;
  s.filter_point = s.depth * blocking[WIDTH] + IG_PANEL;
  s.inputs = blocks * points_of(scheme) * s.input_point;
  s.sums = points_of(scheme) * s.sum_point;
  int64_t all =
      blocks * ig_ceil_div(shape->output_channels, blocking[WIDTH]) * filter_points_of(scheme);
  s.filters = s.filter_point * (blocking[KEEPS_FILTER] ? all : 2 * IG_FILTER_POINTS);
  return s;
}

static int64_t scratch_bytes(const ig_conv_shape *shape, const ig_winograd_scheme *scheme,
                             const int64_t *blocking) {
  layout space = lay_out(shape, scheme, blocking);
  return (space.inputs + space.sums + space.filters) * sizeof(float);
}

static int64_t count_patches(const ig_conv_shape *shape, const ig_winograd_scheme *scheme) {
  return shape->batch * ig_ceil_div(shape->axes[1].output, scheme->outputs_down) *
         ig_ceil_div(shape->axes[2].output, IG_PATCH_SIDE);
}

/* Estimates the cost, in multiply-adds of a panel. */
static int64_t estimate(const ig_conv_shape *shape, const ig_winograd_scheme *scheme) {
  /* For one point of a panel. A square filter's points spill from L1, which wide vectors feel. */
  const int64_t transform_cost = 6;
  int64_t filter_cost = scheme->points_down == 1 ? transform_cost : IG_LANES == IG_PANEL ? 14 : 9;
  int64_t patches = count_patches(shape, scheme), points = patches * points_of(scheme);
  int64_t channels = shape->input_channels, panels = ig_ceil_div(shape->output_channels, IG_PANEL);
  int64_t filters =
      ig_ceil_div(patches, MAX_PATCHES) * filter_points_of(scheme) * channels * panels;
  int64_t images = points * (ig_ceil_div(channels, IG_PANEL) + panels);
  return points * (channels + channels / 8) * panels + filter_cost * filters +
         transform_cost * images;
}

/* The patches of a unit. With the filter kept, their inputs and sums share L2 with it. Otherwise
   they are as many as memory allows, since each unit transforms the filter again. */
static int64_t most_patches(const ig_conv_shape *shape, const ig_winograd_scheme *scheme,
                            const ig_cpu *cpu, const int64_t *blocking) {
  int64_t floats = points_of(scheme) * (shape->input_channels + blocking[COLUMNS]);
  int64_t room = blocking[KEEPS_FILTER] ? ig_l2_reals(cpu, 4) : MAX_UNIT_FLOATS;
  return ig_within(room / floats / IG_MR * IG_MR, 2 * IG_MR, MAX_PATCHES);
}

/* The choice and the blocks of K affect rounding, so they follow the shape alone. */
__attribute__((cold)) void ig_winograd_consider(const ig_conv_shape *shape, const ig_cpu *cpu,
                                                ig_work *work) {
  const ig_winograd_scheme *scheme = scheme_of(shape);
  if (!scheme) return;
  int64_t channels = shape->input_channels, columns = ig_round_up(shape->output_channels, IG_PANEL);
  int64_t pixels = shape->batch * shape->axes[1].output * shape->axes[2].output;
  int64_t plain = pixels * 3 * shape->axes[1].taps * channels * (columns / IG_PANEL);
  int64_t cost = estimate(shape, scheme), patches = count_patches(shape, scheme);
  if (plain < LEAST_COST) return;

  int64_t blocking[IG_ALGORITHM + 1] = {[IG_ALGORITHM] = 1};
  blocking[DEPTH] = ig_block_size(channels, MAX_KC, IG_PANEL);
  blocking[WIDTH] = ig_smaller(ig_larger(IG_NR, 2 * IG_PANEL), columns);
  blocking[COLUMNS] = ig_smaller(IG_STRIP, ig_round_up(columns, blocking[WIDTH]));
  blocking[KEEPS_FILTER] = filter_points_of(scheme) * channels * columns <= ig_l2_reals(cpu, 3);
  blocking[PATCHES] = ig_smaller(patches, most_patches(shape, scheme, cpu, blocking));
  /* A smaller image may take this method even if this one does not. */
  work->most_scratch = ig_larger(work->most_scratch, scratch_bytes(shape, scheme, blocking));
  if (plain <= cost || shape->axes[0].input != 1 || shape->axes[0].output != 1) return;

  int64_t blocks = ig_ceil_div(patches, blocking[PATCHES]);
  int64_t strips = ig_ceil_div(columns, blocking[COLUMNS]);
  if (blocks > 1 || strips < cpu->threads) blocks = ig_round_up(blocks, cpu->threads);
  blocking[PATCHES] = ig_ceil_div(patches, blocks);
  work->units = ig_ceil_div(patches, blocking[PATCHES]) * strips;
  work->cost = cost * (IG_PANEL / IG_LANES) / 2;
  work->scratch = scratch_bytes(shape, scheme, blocking);
  __builtin_memcpy(work->block, blocking, sizeof blocking);
}

typedef struct {
  const ig_conv_shape *shape;
  const ig_winograd_scheme *scheme;
  const int64_t *blocking;
  const float *input;
  const char *filter;
  int64_t filter_element, filter_row, filter_panel; /* Strides, in bytes. */
  layout space;
  float *inputs, *sums, *filters;        /* Transformed. */
  int64_t first, count, column, columns; /* The unit's patches and columns. */
  ig_epilogue *epilogue;
  const ig_call *call;
} job;

/* The first output pixel of a patch. */
typedef struct {
  int64_t image, y, x;
} corner;

static corner find_patch(const job *j, int64_t patch) {
  const ig_conv_axis *axes = j->shape->axes;
  int down = j->scheme->outputs_down;
  int64_t x = ig_split_digit(&patch, ig_ceil_div(axes[2].output, IG_PATCH_SIDE)) * IG_PATCH_SIDE;
  int64_t y = ig_split_digit(&patch, ig_ceil_div(axes[1].output, down)) * down;
  return (corner){patch, y, x};
}

static corner next_patch(const job *j, corner at) {
  if ((at.x += IG_PATCH_SIDE) < j->shape->axes[2].output) return at;
  at.x = 0;
  if ((at.y += j->scheme->outputs_down) < j->shape->axes[1].output) return at;
  return (corner){at.image + 1, 0, 0};
}

/* The channels of an input pixel, counted from a patch's first, or NULL if it is padding. */
IG_INLINE const float *input_pixel(const job *j, corner at, int dy, int dx) {
  const ig_conv_axis *down = &j->shape->axes[1], *across = &j->shape->axes[2];
  int64_t y = at.y * down->step + dy - down->padding;
  int64_t x = at.x * across->step + dx - across->padding;
  if (!ig_is_inside(down, y) || !ig_is_inside(across, x)) return NULL;
  return j->input +
         (at.image * j->shape->batch_stride + y * down->input_stride + x * across->input_stride);
}

IG_INLINE const char *filter_at(const job *j, int64_t row, int64_t column) {
  int64_t across = column / IG_PANEL * j->filter_panel + column % IG_PANEL * j->filter_element;
  return (const char *)((uintptr_t)j->filter + row * j->filter_row + across);
}

/* The channels of block `from` that are transformed: at least a vector, so perhaps earlier ones. */
IG_INLINE ig_range transformed_channels(const job *j, int64_t from) {
  int64_t to = ig_smaller(from + j->space.depth, j->shape->input_channels);
  return (ig_range){ig_smaller(from, to - IG_LANES), to};
}

static __attribute__((noinline)) void transform_inputs(const job *j) {
  const ig_winograd_scheme *scheme = j->scheme;
  const ig_conv_axis *axes = j->shape->axes;
  int down = scheme->points_down, across = scheme->points_across, points = down * across;
  corner at = find_patch(j, j->first);
  for (int64_t patch = 0; patch < j->count; patch++, at = next_patch(j, at)) {
    ig_grid_rows to = {j->inputs + patch * j->space.depth, j->space.input_point, 0};
    const float *first = input_pixel(j, at, 0, 0);
    int is_interior = first && input_pixel(j, at, down - 1, across - 1);
    for (int64_t from = 0; from < j->shape->input_channels; from += j->space.depth) {
      ig_range channels = transformed_channels(j, from);
      const float *pixels[IG_MOST_POINTS_ON_AXIS * IG_MOST_POINTS_ON_AXIS], **next = pixels;
      for (int x = 0; x < across; x++) {
        for (int y = 0; is_interior && y < down; y++)
          *next++ = first + (x * axes[2].input_stride + y * axes[1].input_stride + channels.from);
        for (int y = 0; !is_interior && y < down; y++) {
          const float *pixel = input_pixel(j, at, y, x);
          *next++ = pixel ? pixel + channels.from : NULL;
        }
      }
      to.width = channels.to - channels.from;
      scheme->input(pixels, to);
      to.start = ig_moved(to.start, points * to.point);
    }
  }
}

/* A block of the filter: some channels by a strip of columns. */
typedef struct {
  int64_t from, depth, column, columns;
} filter_block;

static filter_block block_at(const job *j, int64_t from, int64_t column) {
  return (filter_block){from, ig_smaller(j->space.depth, j->shape->input_channels - from), column,
                        ig_smaller(j->blocking[WIDTH], j->shape->output_channels - column)};
}

/* Transforms a block for one of the scheme's pairs of lines. */
static void transform_filter(const job *j, filter_block block, int pair, float *to) {
  for (int64_t column = 0; column < block.columns; column += IG_PANEL) {
    ig_filter_rows from = {filter_at(j, block.from, block.column + column),
                           j->shape->input_channels * j->filter_row, j->filter_row, block.depth,
                           j->shape->filter.dtype};
    j->scheme->filter[pair](from,
                            (ig_grid_rows){to + column, j->space.filter_point, j->blocking[WIDTH]});
  }
}

/* Where a filter that is kept whole has that block. */
static float *kept_block(const job *j, filter_block block) {
  int64_t blocks = ig_ceil_div(j->shape->input_channels, j->space.depth);
  int64_t number = block.column / j->blocking[WIDTH] * blocks + block.from / j->space.depth;
  return j->filters + number * filter_points_of(j->scheme) * j->space.filter_point;
}

static void transform_whole_filter(const job *j) {
  for (int64_t column = 0; column < j->shape->output_channels; column += j->blocking[WIDTH])
    for (int64_t from = 0; from < j->shape->input_channels; from += j->space.depth)
      for (int pair = 0; pair < 3 && j->scheme->filter[pair]; pair++) {
        filter_block block = block_at(j, from, column);
        int64_t offset = pair * 2 * IG_FILTER_POINTS * j->space.filter_point;
        transform_filter(j, block, pair, kept_block(j, block) + offset);
      }
}

/* Has each of the first points prefetch one tap of one panel, in a block of a prepacked filter. */
IG_INLINE void prefetch_filter(const job *j, filter_block next, int point, ig_tile *tile) {
  int taps = 3 * j->shape->axes[1].taps;
  tile->period = 0;
  if (j->blocking[KEEPS_FILTER] || ig_is_plain(&j->shape->filter)) return;
  int64_t column = point / taps * IG_PANEL, panels = j->blocking[WIDTH] / IG_PANEL;
  if (column >= next.columns) return;
  const char *start =
      filter_at(j, point % taps * j->shape->input_channels + next.from, next.column + column);
  ig_aim_prefetch(tile, (uintptr_t)start, tile->row_bytes, j->count * panels);
}

static __attribute__((noinline)) void multiply_block(const job *j, filter_block block,
                                                     filter_block next) {
  const ig_winograd_scheme *scheme = j->scheme;
  const layout *space = &j->space;
  int keeps = j->blocking[KEEPS_FILTER];
  const float *filters = keeps ? kept_block(j, block) : j->filters;
  const float *left = j->inputs +
                      block.from / space->depth * points_of(scheme) * space->input_point +
                      (block.from - transformed_channels(j, block.from).from);
  ig_tile tile = {.rows = j->count,
                  .columns = block.columns,
                  .left_step = 1,
                  .format = IG_FLOAT32,
                  .row_bytes = j->blocking[WIDTH] * sizeof(float),
                  .panel_bytes = IG_PANEL_ROW_BYTES,
                  .stride = j->blocking[COLUMNS],
                  .accumulate = block.from > 0};
  for (int y = 0, point = 0; y < scheme->points_down; y++) {
    int line = ig_smaller(y, IG_FILTER_POINTS - 1);
    if (!keeps && line == y && y % 2 == 0) transform_filter(j, block, y / 2, j->filters);
    for (int x = 0; x < scheme->points_across; x++, point++) {
      int own = (keeps ? line : line % 2) * IG_FILTER_POINTS + ig_smaller(x, IG_FILTER_POINTS - 1);
      tile.right = (const char *)(filters + own * space->filter_point);
      tile.sums = j->sums + point * space->sum_point + (block.column - j->column);
      prefetch_filter(j, next, point, &tile);
      ig_microkernel_strided(&tile, left + point * space->input_point, space->depth, block.depth);
    }
  }
}

static void multiply_grid(const job *j) {
  int64_t strip = j->blocking[WIDTH], end = j->column + j->columns;
  for (int64_t from = 0; from < j->shape->input_channels; from += j->space.depth) {
    for (int64_t column = j->column; column < end; column += strip) {
      int64_t next_from = from, next_column = column + strip;
      if (next_column >= end) next_from += j->space.depth, next_column = j->column;
      if (next_from >= j->shape->input_channels)
        next_from = 0, next_column = end < j->shape->output_channels ? end : 0;
      multiply_block(j, block_at(j, from, column), block_at(j, next_from, next_column));
    }
  }
}

/* Direct convolution, for a patch over which the transform has spread an infinity or a NaN. */
static __attribute__((cold, noinline)) void convolve_patch(const job *j, corner at, float *to,
                                                           int64_t width, int64_t line) {
  const ig_conv_axis *axes = j->shape->axes;
  int64_t channels = j->shape->input_channels;
  for (int i = 0; i < j->scheme->outputs_down * IG_PATCH_SIDE; i++) {
    int y = i / IG_PATCH_SIDE, x = i % IG_PATCH_SIDE;
    for (int64_t column = 0; column < j->columns; column += IG_LANES) {
      ig_vec sum = {0};
      for (int tap = 0; tap < 3 * axes[1].taps; tap++) {
        const float *pixel =
            input_pixel(j, at, y * axes[1].step + tap / 3, x * axes[2].step + tap % 3);
        for (int64_t channel = 0; pixel && channel < channels; channel++) {
          const char *row = filter_at(j, tap * channels + channel, j->column + column);
          sum = ig_add_scaled(sum, ig_load_widened(row, j->shape->filter.dtype), pixel[channel]);
        }
      }
      float *place = to + y * line + x * width + column;
      ig_vec transformed = ig_load(place);
      ig_store(place, ig_select(transformed - transformed == 0, transformed, sum));
    }
  }
}

/* Transforms the sums back, and gives the epilogue the lines of a few neighbouring patches. */
static __attribute__((noinline)) void finish_patches(const job *j) {
  const ig_conv_axis *axes = j->shape->axes;
  _Alignas(IG_CACHE_LINE) float pixels[FINISHED_FLOATS];
  int down = j->scheme->outputs_down;
  int64_t width = ig_round_up(j->columns, IG_LANES), line = FINISHED_FLOATS / down;
  corner at = find_patch(j, j->first), start = at;
  for (int64_t patch = 0; patch < j->count; patch++) {
    ig_grid_rows sums = {j->sums + patch * j->blocking[COLUMNS], j->space.sum_point, width};
    float *to = pixels + (at.x - start.x) * width;
    if (!j->scheme->output(sums, to, line)) convolve_patch(j, at, to, width, line);
    int64_t ready = ig_smaller(at.x + IG_PATCH_SIDE, axes[2].output) - start.x;
    at = next_patch(j, at);
    if (at.x > 0 && patch + 1 < j->count && (ready + IG_PATCH_SIDE) * width <= line) continue;
    for (int y = 0; y < down && start.y + y < axes[1].output; y++)
      j->epilogue(j->call, pixels + y * line, width,
                  (start.image * axes[1].output + start.y + y) * axes[2].output + start.x, ready,
                  j->column, j->columns);
    start = at;
  }
}

void ig_winograd(const ig_conv_shape *shape, const float *input, const void *filter,
                 ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                 void *scratch) {
  const int64_t *blocking = call->work->block;
  const ig_winograd_scheme *scheme = scheme_of(shape);
  int plain = ig_is_plain(&shape->filter);
  int64_t size = ig_element_bytes(shape->filter.dtype);
  int64_t depth = 3 * shape->axes[1].taps * shape->input_channels;
  job j = {.shape = shape,
           .scheme = scheme,
           .blocking = blocking,
           .input = input,
           .filter = filter,
           .filter_element = size,
           .filter_row = size * (plain ? shape->filter.row_stride : IG_PANEL),
           .filter_panel = size * IG_PANEL * (plain ? 1 : depth),
           .space = lay_out(shape, scheme, blocking),
           .inputs = scratch,
           .epilogue = epilogue,
           .call = call};
  j.sums = j.inputs + j.space.inputs;
  j.filters = j.sums + j.space.sums;
  if (blocking[KEEPS_FILTER] && !call->resumes) transform_whole_filter(&j);
  int64_t strips = ig_ceil_div(shape->output_channels, blocking[COLUMNS]);
  for (int64_t unit = begin; unit < end; unit++) {
    j.first = unit / strips * blocking[PATCHES];
    j.count = ig_smaller(blocking[PATCHES], count_patches(shape, scheme) - j.first);
    j.column = unit % strips * blocking[COLUMNS];
    j.columns = ig_smaller(blocking[COLUMNS], shape->output_channels - j.column);
    if (j.column == 0 || (unit == begin && !call->resumes)) transform_inputs(&j);
    multiply_grid(&j);
    finish_patches(&j);
  }
}
