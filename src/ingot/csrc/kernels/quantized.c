/* GEMM with int8 or bfloat16 weights, and dynamic quantization of the input.

   A unit quantizes its MC rows of A and packs them into scratch, in the order in which the
   microkernel reads them. Then it takes B a strip at a time, and meanwhile prefetches the next. */
#if defined(__aarch64__) && !defined(__clang__)
#pragma GCC optimize("no-schedule-insns") /* As in microkernel.c. */
#endif

#include "simd_dot.h"
#include "tiles.h"

/* How many int8 inputs along K share a scale. Changing it changes results. */
#define IG_SCALE_GROUP 64

/* The slots of `ig_work.block`. */
enum { MC, NC };

#define MAX_VECTORS 4
#define MAX_MC 96
/* With this many rows for each thread, threads divide the rows, and no row is quantized twice. */
#define ROWS_PER_THREAD 24
#define GROUP_WORDS (IG_SCALE_GROUP / 4)
#define WORD_ROW (IG_PANEL * 4) /* The bytes in a row of a panel. */

IG_INLINE int is_int8(ig_dtype dtype) {
  return IG_INT8_WEIGHTS && (!IG_BFLOAT16_WEIGHTS || dtype == IG_INT8);
}

IG_INLINE int parts(int int8) { return int8 ? IG_INT8_PARTS : IG_BFLOAT16_PARTS; }

/* Packed A is a run of groups: this header, and then GROUP_WORDS of K for each of MR rows. */
typedef struct {
  _Alignas(IG_CACHE_LINE) float scale[IG_MR];
  int32_t start[IG_MR]; /* Each accumulator's first value, which cancels the weights' bias. */
} group_header;

IG_INLINE int64_t row_bytes(int int8) { return GROUP_WORDS * 4 * parts(int8); }
IG_INLINE int64_t group_bytes(int int8) { return sizeof(group_header) + IG_MR * row_bytes(int8); }

/* The microkernel's arguments: up to MR rows by some columns of a strip. */
typedef struct {
  const char *inputs, *weights;
  const float *scales;
  int64_t words;
  float *sums;
  uintptr_t ahead, ahead_step; /* What to prefetch, and how far that moves with each word. */
} tile;

IG_INLINE void multiply(tile *job, int column, int rows, int vectors, int int8) {
#define EACH_ROW IG_UNROLLED(r, rows, IG_MR)
#define EACH_VECTOR IG_UNROLLED(v, vectors, MAX_VECTORS)
#define SUM (job->sums + r * IG_STRIP + column + v * IG_LANES)
  ig_mask sum[IG_MR][MAX_VECTORS];
  EACH_ROW EACH_VECTOR {
    sum[r][v] = (ig_mask){0};
    if (int8) ig_store(SUM, ig_in_register((ig_vec){0}));
  }
  int64_t panel_bytes = job->words * WORD_ROW;
  const char *line = job->weights + column / IG_PANEL * panel_bytes + column % IG_PANEL * 4;
  const char *end = line + panel_bytes;
  uintptr_t ahead = job->ahead, step = job->ahead_step * vectors * IG_LANES / IG_STRIP;
  for (const char *group = job->inputs; line != end; group += group_bytes(int8)) {
    const group_header *head = (const group_header *)group;
    const char *input = group + sizeof *head;
    const char *stop = line + ig_smaller(end - line, GROUP_WORDS * WORD_ROW);
    if (int8) EACH_ROW EACH_VECTOR sum[r][v] = (ig_mask){0} + head->start[r];
    do {
      IG_UNROLLED(part, parts(int8), 2) {
        ig_mask weights[MAX_VECTORS];
        EACH_VECTOR {
          const char *at =
              line + v * IG_LANES / IG_PANEL * panel_bytes + v * IG_LANES % IG_PANEL * 4;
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
      /* A tile of few rows is memory-bound, and must prefetch every line of the next strip. */
      int lines = rows < IG_MR ? ig_ceil_div(vectors * IG_LANES, IG_PANEL) : 1;
      IG_UNROLLED(i, lines, MAX_VECTORS) ig_prefetch(ahead + i * IG_CACHE_LINE);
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

/* The microkernel's instances: a wide and a narrow one, by pairs of rows (0 for one row). */
#define NARROW (IG_LANES == IG_PANEL ? 1 : 2)
#define WIDE(rows) (rows == 1 ? MAX_VECTORS : IG_NR_VECTORS)
typedef void microkernel(tile *job, int column);
#define DEFINE(name, int8, rows)                              \
  static void name##_##rows(tile *job, int column) {          \
    multiply(job, column, rows, WIDE(rows), int8);            \
  }                                                           \
  static void name##_##rows##_narrow(tile *job, int column) { \
    multiply(job, column, rows, NARROW, int8);                \
  }
#define SHAPES(name, int8)                                                                \
  DEFINE(name, int8, 1) DEFINE(name, int8, 2) DEFINE(name, int8, 4) DEFINE(name, int8, 6) \
  __attribute__((unused)) static microkernel *const name##_shapes[][2] = {                \
      {name##_1, name##_1_narrow}, {name##_2, name##_2_narrow},                           \
      {name##_4, name##_4_narrow}, {name##_6, name##_6_narrow}};
SHAPES(int8, 1)
SHAPES(bfloat16, 0)

static void multiply_strip(tile *job, int rows, int columns, int int8) {
  int pairs = rows == 1 ? 0 : (rows + 1) / 2, widest = WIDE(rows) * IG_LANES;
  microkernel *const *shapes = int8 ? int8_shapes[pairs] : bfloat16_shapes[pairs];
  int padded = ig_round_up(columns, IG_PANEL), column = 0;
  for (; column + widest <= padded; column += widest) shapes[0](job, column);
  for (; column < columns; column += NARROW * IG_LANES) shapes[1](job, column);
}

/* Loads vector number `vector` of `count` floats, with zeros past their end. */
IG_INLINE ig_vec load_part(const float *from, int64_t count, int vector) {
  int64_t left = count - vector * IG_LANES;
  if (left <= 0) return (ig_vec){0};
  return ig_load_first(from + vector * IG_LANES, ig_smaller(left, IG_LANES));
}

IG_INLINE void quantize_group(const float *from, int64_t count, char *group, int row, int int8) {
#define EACH_PART IG_UNROLLED(i, IG_SCALE_GROUP / IG_LANES / (int8 ? 1 : 2), 16)
  char *to = group + sizeof(group_header) + row * row_bytes(int8);
  if (!int8) {
    EACH_PART ig_store_bfloat16_inputs(to + i * IG_LANES * 2 * parts(0), load_part(from, count, i));
    return;
  }
  ig_vec peak = {0}, total = {0};
  EACH_PART peak = ig_max(peak, ig_abs(load_part(from, count, i)));
  /* An infinity or a NaN reaches the result through the scale. */
  float largest = ig_max_lanes(peak), factor = largest > 0x1p-100f ? 127 / largest : 0;
  EACH_PART {
    /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the lowest bits. */
    ig_vec shifted = load_part(from, count, i) * factor + 0x1.8p23f;
    total += shifted - 0x1.8p23f;
    ig_store_int8_inputs(to + i * IG_LANES * parts(1), (ig_mask)shifted);
  }
  group_header *head = (group_header *)group;
  head->scale[row] = largest * (1.0f / 127);
  head->start[row] = largest < __builtin_inff() ? -IG_INT8_BIAS * (int32_t)ig_sum_lanes(total) : 0;
}

static void quantize_row(const float *from, int64_t depth, char *group, int row, int int8) {
  int64_t length = int8 ? IG_SCALE_GROUP : IG_SCALE_GROUP / 2, at = 0;
  for (; at + length <= depth; at += length, group += group_bytes(int8)) {
    if (int8) quantize_group(from + at, IG_SCALE_GROUP, group, row, 1);
    else quantize_group(from + at, IG_SCALE_GROUP / 2, group, row, 0);
  }
  if (at < depth) quantize_group(from + at, depth - at, group, row, int8);
}

static int64_t depth_of(const ig_quantized_shape *shape) {
  const ig_conv_axis *axes = shape->axes;
  return axes[0].taps * axes[1].taps * axes[2].taps * shape->input_channels;
}

static int64_t rows_of(const ig_quantized_shape *shape) {
  const ig_conv_axis *axes = shape->axes;
  return shape->batch * axes[0].output * axes[1].output * axes[2].output;
}

/* One row of the im2col matrix: in place if there is a single tap, or else copied into `buffer`. */
static const float *im2col_row(const ig_quantized_shape *shape, const float *input, int64_t row,
                               float *buffer) {
  const ig_conv_axis *axes = shape->axes;
  int64_t start[3], channels = shape->input_channels;
  for (int a = 2; a >= 0; a--) {
    int64_t outer = row < axes[a].output ? 0 : row / axes[a].output;
    start[a] = (row - outer * axes[a].output) * axes[a].step - axes[a].padding;
    row = outer;
  }
  int single = axes[0].taps * axes[1].taps * axes[2].taps == 1;
  float *to = buffer;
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
  return buffer;
}

static int64_t words_of(const ig_quantized_shape *shape) {
  return ig_ceil_div(depth_of(shape), is_int8(shape->dtype) ? 4 : 2);
}

/* The bytes of packed A for one tile. */
static int64_t tile_bytes(const ig_quantized_shape *shape) {
  return ig_ceil_div(words_of(shape), GROUP_WORDS) * group_bytes(is_int8(shape->dtype));
}

__attribute__((cold)) void ig_quantized_divide(const ig_quantized_shape *shape, const ig_cpu *cpu,
                                               ig_work *work) {
  int threads = cpu->threads;
  int64_t rows = rows_of(shape), columns = shape->output_channels;
  *work = (ig_work){0};
  if (rows == 0) return;
  int64_t down = ig_ceil_div(rows, MAX_MC), across = 1;
  if (rows >= threads * ROWS_PER_THREAD) down = ig_round_up(down, threads);
  else across = threads * (columns >= 1024 * threads ? 4 : 1);
  int64_t mc = ig_round_up(ig_ceil_div(rows, down), 2);
  int64_t nc = ig_round_up(ig_ceil_div(columns, across), IG_PANEL);
  work->block[MC] = mc;
  work->block[NC] = nc;
  work->units = ig_ceil_div(rows, mc) * ig_ceil_div(columns, nc);
  work->cost = ig_ceil_div(columns, IG_LANES) * (rows + 3) * (words_of(shape) + 4) / 2;
  int64_t row_bytes = depth_of(shape) * sizeof(float), most_rows = ig_smaller(rows + 1, MAX_MC);
  work->scratch = ig_ceil_div(mc, IG_MR) * tile_bytes(shape) + row_bytes;
  work->most_scratch = ig_ceil_div(most_rows, IG_MR) * tile_bytes(shape) + row_bytes;
}

void ig_quantized(const ig_quantized_shape *shape, const float *input, const void *weights,
                  const float *scales, ig_epilogue *epilogue, const ig_call *call, int64_t begin,
                  int64_t end, void *scratch) {
  const int int8 = is_int8(shape->dtype);
  int64_t mc = call->work->block[MC], nc = call->work->block[NC];
  int64_t across = ig_ceil_div(shape->output_channels, nc), size = tile_bytes(shape);
  char *packed = scratch;
  float *buffer = (float *)(packed + ig_ceil_div(mc, IG_MR) * size);
  _Alignas(IG_CACHE_LINE) float sums[IG_MR * IG_STRIP];
  tile job = {.words = words_of(shape), .sums = sums};
  for (int64_t unit = begin; unit < end; unit++) {
    int64_t first_row = unit / across * mc, column = unit % across * nc;
    int64_t rows = ig_smaller(mc, rows_of(shape) - first_row);
    /* A tile of 3 or 5 rows computes one more, for which the last row is repeated. */
    int64_t padded = rows % IG_MR == 1 ? rows : ig_round_up(rows, 2);
    for (int64_t row = 0; row < padded && (unit == begin || column == 0); row++)
      quantize_row(im2col_row(shape, input, first_row + ig_smaller(row, rows - 1), buffer),
                   depth_of(shape), packed + row / IG_MR * size, row % IG_MR, int8);

    job.ahead_step = ig_ceil_div(IG_STRIP * 4, ig_ceil_div(rows, IG_MR));
    for (int64_t stop = ig_smaller(column + nc, shape->output_channels); column < stop;
         column += IG_STRIP) {
      int columns = ig_smaller(IG_STRIP, stop - column);
      job.weights = (const char *)weights + column * job.words * 4;
      job.scales = int8 ? scales + column : NULL;
      job.ahead = (uintptr_t)job.weights + IG_STRIP * job.words * 4;
      job.inputs = packed;
      for (int64_t row = 0; row < rows; row += IG_MR, job.inputs += size) {
        int count = ig_smaller(IG_MR, rows - row);
        multiply_strip(&job, count, columns, int8);
        epilogue(call, sums, IG_STRIP, first_row + row, count, column, columns);
      }
    }
  }
}
