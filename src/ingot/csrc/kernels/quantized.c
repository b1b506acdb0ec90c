/* Products with int8 or bfloat16 weights.

   A unit rounds its rows of the input into scratch, in the order in which the register tile reads
   them. Then it takes the weights a strip at a time, and meanwhile prefetches the next strip. */
#if defined(__aarch64__) && !defined(__clang__)
#pragma GCC optimize("no-schedule-insns") /* As in tile.c. */
#endif

#include "quantized.h"

#include "simd_dot.h"
#include "tile.h"

/* A library without one of these may say so in config.h. */
#ifndef IG_INT8_WEIGHTS
#define IG_INT8_WEIGHTS 1
#endif
#ifndef IG_BFLOAT16_WEIGHTS
#define IG_BFLOAT16_WEIGHTS 1
#endif

/* The notes in `ig_work`. */
enum { ROW_BLOCK, COLUMN_BLOCK };

#define ROWS IG_TILE_ROWS
#define MOST_VECTORS 4
#define MOST_ROWS 96
/* With this many rows for each thread, threads divide the rows, and no row is rounded twice. */
#define OWN_ROWS 24
#define GROUP_WORDS (IG_SCALE_GROUP / 4)
#define WORD_ROW (IG_PANEL * 4)

IG_INLINE int is_int8(ig_dtype dtype) {
  return IG_INT8_WEIGHTS && (!IG_BFLOAT16_WEIGHTS || dtype == IG_INT8);
}

IG_INLINE int parts(int int8) { return int8 ? IG_INT8_PARTS : IG_BFLOAT16_PARTS; }

/* A group is GROUP_WORDS of the depth for each row of a tile, with these before them. */
typedef struct {
  _Alignas(IG_CACHE_LINE) float scale[ROWS];
  int32_t start[ROWS]; /* Of each sum. It undoes the weights' bias. */
} group_head;

IG_INLINE int64_t row_bytes(int int8) { return GROUP_WORDS * 4 * parts(int8); }
IG_INLINE int64_t group_bytes(int int8) { return sizeof(group_head) + ROWS * row_bytes(int8); }

/* Up to ROWS rows by some columns of a strip. */
typedef struct {
  const char *inputs, *weights;
  const float *scales;
  int64_t words;
  float *sums;
  uintptr_t ahead, ahead_step; /* What to prefetch, and how far that moves with each word. */
} tile;

IG_INLINE void multiply(tile *job, int column, int rows, int vectors, int int8) {
#define EACH_ROW IG_UNROLLED(r, rows, ROWS)
#define EACH_VECTOR IG_UNROLLED(v, vectors, MOST_VECTORS)
#define SUM (job->sums + r * IG_STRIP + column + v * IG_LANES)
  ig_mask sum[ROWS][MOST_VECTORS];
  EACH_ROW EACH_VECTOR {
    sum[r][v] = (ig_mask){0};
    if (int8) ig_store(SUM, ig_in_register((ig_vec){0}));
  }
  int64_t panel_bytes = job->words * WORD_ROW;
  const char *line = job->weights + column / IG_PANEL * panel_bytes + column % IG_PANEL * 4;
  const char *end = line + panel_bytes;
  uintptr_t ahead = job->ahead, step = job->ahead_step * vectors * IG_LANES / IG_STRIP;
  for (const char *group = job->inputs; line != end; group += group_bytes(int8)) {
    const group_head *head = (const group_head *)group;
    const char *input = group + sizeof *head;
    const char *stop = line + ig_least(end - line, GROUP_WORDS * WORD_ROW);
    if (int8) EACH_ROW EACH_VECTOR sum[r][v] = (ig_mask){0} + head->start[r];
    do {
      IG_UNROLLED(part, parts(int8), 2) {
        ig_mask weights[MOST_VECTORS];
        EACH_VECTOR {
          const char *at = line + v * IG_LANES / IG_PANEL * panel_bytes + v * IG_LANES % IG_PANEL * 4;
          ig_bits words = (ig_bits)ig_load((const float *)at);
          weights[v] = int8 ? ig_int8_weights(words, part) : ig_bfloat16_weights(words, part);
        }
        EACH_ROW {
          int32_t word;
          __builtin_memcpy(&word, input + r * row_bytes(int8) + part * 4, 4);
          ig_mask inputs = (ig_mask){0} + word;
          EACH_VECTOR sum[r][v] = int8 ? ig_int8_dot(sum[r][v], weights[v], inputs)
                                       : ig_bfloat16_dot(sum[r][v], weights[v], inputs);
        }
      }
      /* Few rows are bound by memory, and have to ask for every line of the next strip. */
      int lines = rows < ROWS ? ig_pieces(vectors * IG_LANES, IG_PANEL) : 1;
      IG_UNROLLED(i, lines, MOST_VECTORS) ig_prefetch(ahead + i * IG_CACHE_LINE);
      ahead += step;
      input += 4 * parts(int8);
      line += WORD_ROW;
    } while (line != stop);
    if (int8) EACH_ROW EACH_VECTOR {
      ig_vec whole = __builtin_convertvector(sum[r][v], ig_vec);
      ig_store(SUM, ig_fma(whole, ig_splat(head->scale[r]), ig_load(SUM)));
    }
  }
  job->ahead = ahead;
  EACH_ROW EACH_VECTOR {
    const float *scales = int8 ? job->scales + column + v * IG_LANES : NULL;
    ig_store(SUM, int8 ? ig_load(SUM) * ig_load(scales) : (ig_vec)sum[r][v]);
  }
}

/* The shapes, by pairs of rows (0 for a single row): the widest that fits, and one panel. */
#define NARROW ig_least(IG_PANEL / IG_LANES, 2)
#define WIDE(rows) (rows == 1 ? MOST_VECTORS : IG_TILE_VECTORS)
typedef void shape_function(tile *job, int column);
#define DEFINE(name, int8, rows)                       \
  static void name##_##rows(tile *job, int column) {   \
    multiply(job, column, rows, WIDE(rows), int8);     \
  }                                                    \
  static void name##_##rows##_narrow(tile *job, int column) { \
    multiply(job, column, rows, NARROW, int8);         \
  }
#define SHAPES(name, int8)                                                            \
  DEFINE(name, int8, 1) DEFINE(name, int8, 2) DEFINE(name, int8, 4) DEFINE(name, int8, 6) \
  __attribute__((unused)) static shape_function *const name##_shapes[][2] = {         \
      {name##_1, name##_1_narrow}, {name##_2, name##_2_narrow},                       \
      {name##_4, name##_4_narrow}, {name##_6, name##_6_narrow}};
SHAPES(int8, 1)
SHAPES(bfloat16, 0)

static void multiply_strip(tile *job, int rows, int columns, int int8) {
  int pairs = rows == 1 ? 0 : (rows + 1) / 2, widest = WIDE(rows) * IG_LANES;
  shape_function *const *shapes = int8 ? int8_shapes[pairs] : bfloat16_shapes[pairs];
  int padded = ig_round_up(columns, IG_PANEL), column = 0;
  for (; column + widest <= padded; column += widest) shapes[0](job, column);
  for (; column < columns; column += NARROW * IG_LANES) shapes[1](job, column);
}

/* Up to a group's worth of numbers, and zeros after them. */
IG_INLINE ig_vec load_part(const float *from, int64_t count, int vector) {
  int64_t left = count - vector * IG_LANES;
  if (left <= 0) return (ig_vec){0};
  return ig_load_first(from + vector * IG_LANES, ig_least(left, IG_LANES));
}

IG_INLINE void round_group(const float *from, int64_t count, char *group, int row, int int8) {
#define EACH_PART IG_UNROLLED(i, IG_SCALE_GROUP / IG_LANES / (int8 ? 1 : 2), 16)
  char *to = group + sizeof(group_head) + row * row_bytes(int8);
  if (!int8) {
    EACH_PART ig_store_bfloat16_inputs(to + i * IG_LANES * 2 * parts(0), load_part(from, count, i));
    return;
  }
  ig_vec peak = {0}, total = {0};
  EACH_PART peak = ig_max(peak, ig_abs(load_part(from, count, i)));
  /* An infinity or a NaN reaches the result through the scale. */
  float largest = ig_max_lanes(peak), factor = largest > 0x1p-100f ? 127 / largest : 0;
  EACH_PART {
    /* Adding this much leaves a whole number in the lowest bits. */
    ig_vec shifted = load_part(from, count, i) * factor + 0x1.8p23f;
    total += shifted - 0x1.8p23f;
    ig_store_int8_inputs(to + i * IG_LANES * parts(1), (ig_mask)shifted);
  }
  group_head *head = (group_head *)group;
  head->scale[row] = largest * (1.0f / 127);
  head->start[row] = largest < __builtin_inff() ? -IG_INT8_BIAS * (int32_t)ig_sum_lanes(total) : 0;
}

static void round_row(const float *from, int64_t depth, char *group, int row, int int8) {
  int64_t length = int8 ? IG_SCALE_GROUP : IG_SCALE_GROUP / 2, at = 0;
  for (; at + length <= depth; at += length, group += group_bytes(int8)) {
    if (int8) round_group(from + at, IG_SCALE_GROUP, group, row, 1);
    else round_group(from + at, IG_SCALE_GROUP / 2, group, row, 0);
  }
  if (at < depth) round_group(from + at, depth - at, group, row, int8);
}

static int64_t depth_of(const ig_quantized_shape *shape) {
  const ig_conv_axis *axes = shape->axes;
  return axes[0].taps * axes[1].taps * axes[2].taps * shape->input_channels;
}

static int64_t rows_of(const ig_quantized_shape *shape) {
  const ig_conv_axis *axes = shape->axes;
  return shape->batch * axes[0].output * axes[1].output * axes[2].output;
}

/* The inputs that meet the taps at one pixel: where they lie, or else gathered into `room`. */
static const float *patch_of(const ig_quantized_shape *shape, const float *input, int64_t row,
                             float *room) {
  const ig_conv_axis *axes = shape->axes;
  int64_t start[3], channels = shape->input_channels;
  for (int a = 2; a >= 0; a--) {
    int64_t outer = row < axes[a].output ? 0 : row / axes[a].output;
    start[a] = (row - outer * axes[a].output) * axes[a].step - axes[a].padding;
    row = outer;
  }
  int single = axes[0].taps * axes[1].taps * axes[2].taps == 1;
  float *to = room;
  for (int64_t z = 0; z < axes[0].taps; z++)
    for (int64_t y = 0; y < axes[1].taps; y++)
      for (int64_t x = 0; x < axes[2].taps; x++, to += channels) {
        int64_t tap[3] = {z, y, x}, offset = row * shape->batch_stride;
        int inside = 1;
        IG_UNROLLED(a, 3, 3) {
          int64_t at = start[a] + tap[a] * axes[a].dilation;
          inside &= (uint64_t)at < (uint64_t)axes[a].input;
          offset += at * axes[a].input_stride;
        }
        if (inside && single) return input + offset;
        if (inside) __builtin_memcpy(to, input + offset, channels * sizeof *to);
        else __builtin_memset(to, 0, channels * sizeof *to);
      }
  return room;
}

static int64_t words_of(const ig_quantized_shape *shape) {
  return ig_pieces(depth_of(shape), is_int8(shape->dtype) ? 4 : 2);
}

/* Of the rounded inputs of one tile. */
static int64_t tile_bytes(const ig_quantized_shape *shape) {
  return ig_pieces(words_of(shape), GROUP_WORDS) * group_bytes(is_int8(shape->dtype));
}

__attribute__((cold)) void ig_quantized_divide(const ig_quantized_shape *shape, int threads,
                                               ig_work *work) {
  int64_t rows = rows_of(shape), columns = shape->output_channels;
  *work = (ig_work){0};
  if (rows == 0) return;
  int64_t down = ig_pieces(rows, MOST_ROWS), across = 1;
  if (rows >= threads * OWN_ROWS) down = ig_round_up(down, threads);
  else across = threads * (columns >= 1024 * threads ? 4 : 1);
  int64_t row_block = ig_round_up(ig_pieces(rows, down), 2);
  int64_t column_block = ig_round_up(ig_pieces(columns, across), IG_PANEL);
  work->block[ROW_BLOCK] = row_block;
  work->block[COLUMN_BLOCK] = column_block;
  work->units = ig_pieces(rows, row_block) * ig_pieces(columns, column_block);
  work->cost = ig_pieces(columns, IG_LANES) * (rows + 3) * (words_of(shape) + 4) / 2;
  work->scratch = ig_pieces(row_block, ROWS) * tile_bytes(shape) + depth_of(shape) * sizeof(float);
}

void ig_quantized(const ig_quantized_shape *shape, const float *input, const void *weights,
                  const float *scales, ig_epilogue *epilogue, const ig_call *call, int64_t begin,
                  int64_t end, void *scratch) {
  const int int8 = is_int8(shape->dtype);
  int64_t row_block = call->work->block[ROW_BLOCK], column_block = call->work->block[COLUMN_BLOCK];
  int64_t across = ig_pieces(shape->output_channels, column_block), size = tile_bytes(shape);
  char *rounded = scratch;
  float *room = (float *)(rounded + ig_pieces(row_block, ROWS) * size);
  _Alignas(IG_CACHE_LINE) float sums[ROWS * IG_STRIP];
  tile job = {.words = words_of(shape), .sums = sums};
  for (int64_t unit = begin; unit < end; unit++) {
    int64_t first_row = unit / across * row_block, column = unit % across * column_block;
    int64_t rows = ig_least(row_block, rows_of(shape) - first_row);
    /* A tile of 3 or 5 rows works on one more, for which the last is repeated. */
    int64_t padded = rows % ROWS == 1 ? rows : ig_round_up(rows, 2);
    for (int64_t row = 0; row < padded && (unit == begin || column == 0); row++)
      round_row(patch_of(shape, input, first_row + ig_least(row, rows - 1), room), depth_of(shape),
                rounded + row / ROWS * size, row % ROWS, int8);

    job.ahead_step = ig_pieces(IG_STRIP * 4, ig_pieces(rows, ROWS));
    for (int64_t stop = ig_least(column + column_block, shape->output_channels); column < stop;
         column += IG_STRIP) {
      int columns = ig_least(IG_STRIP, stop - column);
      job.weights = (const char *)weights + column * job.words * 4;
      job.scales = int8 ? scales + column : NULL;
      job.ahead = (uintptr_t)job.weights + IG_STRIP * job.words * 4;
      job.inputs = rounded;
      for (int64_t row = 0; row < rows; row += ROWS, job.inputs += size) {
        int count = ig_least(ROWS, rows - row);
        multiply_strip(&job, count, columns, int8);
        epilogue(call, sums, IG_STRIP, first_row + row, count, column, columns);
      }
    }
  }
}
