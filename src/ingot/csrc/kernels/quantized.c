/* Products of float32 by weights in a lower precision. A unit rounds its rows of the input into
   scratch, by im2col if it is a convolution, and the GEMM does the rest. */
#include "gemm.h"

/* With this many rows, it pays to widen bfloat16 once, and not in each tile. */
#define WIDENING_ROWS 24

/* How a `Rounding` lays out the operands. */
typedef struct {
  int format;
  int inputs;     /* In a group, or for bfloat16 in as many rows of B as are rounded at once. */
  int rows;       /* Of B, for those. */
  int left_words; /* Of A, for those. */
} grouping;

IG_INLINE int is_fine(int64_t rounding) {
  return rounding == IG_FINE_BYTES || rounding == IG_FINE_NIBBLES;
}

static grouping grouping_of(int64_t rounding) {
  if (ig_has_halves(rounding)) return (grouping){IG_BFLOAT16_PAIRS, 32, 16, 16 * IG_BFLOAT16_PARTS};
  int inputs = rounding == IG_FINE_NIBBLES ? 32 : 64, is_full = rounding == IG_FULL_BYTES_BY_64;
  int format = ig_has_nibbles(rounding) ? IG_NIBBLE_GROUPS : IG_FULL_IF(is_full, IG_BYTE_GROUPS);
  return (grouping){format, inputs, ig_quantized_rows(rounding, inputs),
                    IG_HEADER_WORDS + inputs / 4 * ig_byte_parts(format)};
}

/* Loads vector number `vector` of `count` floats, with zeros past their end. */
IG_INLINE ig_vec load_part(const float *from, int64_t count, int vector) {
  int64_t left = count - vector * IG_LANES;
  if (left <= 0) return (ig_vec){0};
  return ig_load_first(from + vector * IG_LANES, ig_smaller(left, IG_LANES));
}

#if IG_NO_VECTORS /* Unrolled, with code for each lane, the rounding would take 20 KB. */
#define EACH_PART _Pragma("GCC unroll 1") for (int i = 0; i < length / IG_LANES; i++)
#else
#define EACH_PART IG_UNROLLED(i, length / IG_LANES, 16)
#endif

/* Puts the scale of a group of `length` inputs, of which `count` exist, into its header. For now
   the total has the factor that goes with it. */
IG_INLINE void measure_group(const float *from, int64_t count, int length, int64_t rounding,
                             float *group) {
  int fits_pairs = rounding == IG_BYTES_BY_64 || rounding == IG_FINE_BYTES;
  ig_vec peak = {0};
  EACH_PART {
    ig_vec x = load_part(from, count, i);
    if (fits_pairs) peak = ig_max_raw(ig_abs(x + ig_swap_lanes(x, 1)), peak);
    peak = ig_max(peak, ig_abs(x));
  }
  /* An infinity or a NaN reaches the result through the scale. */
  float largest = ig_max_lanes(peak), factor = largest > 0x1p-100f ? 127 / largest : 0;
  *(ig_group_header *)group = (ig_group_header){.scale = largest * (1.0f / 127), .total = factor};
}

/* Rounds a group that has been measured. `rest` may take what is lost. */
IG_INLINE void round_group(const float *from, int64_t count, int length, int64_t rounding,
                           int parts, float *group, float *rest) {
  if (ig_has_halves(rounding)) {
    char *to = (char *)group;
    EACH_PART ig_store_bfloat16_parts(to + i * IG_LANES * 2 * parts, load_part(from, count, i));
    return;
  }
  ig_group_header header = *(ig_group_header *)group;
  ig_vec total = {0};
  EACH_PART {
    /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the lowest bits. */
    ig_vec x = load_part(from, count, i), shifted = x * header.total + 0x1.8p23f;
    total += shifted - 0x1.8p23f;
    if (rest) ig_store(rest + i * IG_LANES, x - (shifted - 0x1.8p23f) * header.scale);
    char *to = (char *)(group + IG_HEADER_WORDS) + i * IG_LANES * parts;
    ig_store_signed_parts(to, (ig_mask)shifted, parts);
  }
  header.total = header.scale < __builtin_inff() ? ig_sum_lanes(total) : 0;
  if (!ig_has_nibbles(rounding))
    header.first_sum = (IG_UNSIGNED_BIAS - 128) * (int32_t)header.total;
  *(ig_group_header *)group = header;
}

/* In one pass, a group would be a chain too long for the CPU to overlap with the next. */
static void round_row(const float *from, int64_t depth, int64_t rounding, float *to, float *rest) {
  grouping group = grouping_of(rounding);
  int parts = ig_has_halves(rounding) ? IG_BFLOAT16_PARTS : ig_byte_parts(group.format);
#define EACH_GROUP(step, ...)                                                             \
  for (int64_t at = 0, word = 0; at < depth; at += group.inputs, word += group.left_words) \
    if (group.inputs == 32) step(from + at, depth - at, 32, rounding, __VA_ARGS__);       \
    else if (depth - at >= 64) step(from + at, 64, 64, rounding, __VA_ARGS__);            \
    else step(from + at, depth - at, 64, rounding, __VA_ARGS__)
  if (!ig_has_halves(rounding)) {
    EACH_GROUP(measure_group, to + word);
  }
  EACH_GROUP(round_group, parts, to + word, rest ? rest + at : NULL);
#undef EACH_GROUP
}

/* One row of the im2col matrix: in place if there is a single tap, or else copied into `buffer`. */
static const float *im2col_row(const ig_quantized_shape *shape, const float *input, int64_t row,
                               float *buffer) {
  const ig_conv_axis *axes = shape->axes;
  int64_t start[3], channels = shape->input_channels;
  for (int a = 2; a >= 0; a--)
    start[a] = ig_split_digit(&row, axes[a].output) * axes[a].step - axes[a].padding;
  int single = ig_count_taps(axes) == 1;
  float *to = buffer;
  for (int64_t z = 0; z < axes[0].taps; z++)
    for (int64_t y = 0; y < axes[1].taps; y++)
      for (int64_t x = 0; x < axes[2].taps; x++, to += channels) {
        int64_t tap[3] = {z, y, x}, offset = row * shape->batch_stride;
        int inside = 1;
        IG_UNROLLED(a, 3, 3) {
          int64_t at = start[a] + tap[a] * axes[a].dilation;
          inside &= ig_is_inside(&axes[a], at);
          offset += at * axes[a].input_stride;
        }
        if (inside && single) return input + offset;
        if (inside) __builtin_memcpy(to, input + offset, channels * sizeof *to);
        else __builtin_memset(to, 0, channels * sizeof *to);
      }
  return buffer;
}

typedef struct {
  const ig_quantized_shape *shape;
  grouping group;
  int64_t depth, stride; /* Of a row of the input, and of A. */
  int64_t rest;          /* Where in a row of A the second rounding starts, or 0. */
  ig_gemm gemm;
  ig_matrix left, right;
  ig_scaling scaling;
  int64_t mc;
  float *buffer, *rounded, *widened;
  ig_range held;            /* The rows in `rounded`. */
  const char *widened_from; /* The block of B in `widened`. */
} job;

IG_INLINE int widens(const job *j) {
  int lacks_dot = ig_has_halves(j->shape->rounding) && IG_BFLOAT16_PARTS == 2;
  return lacks_dot && j->gemm.rows >= WIDENING_ROWS;
}

/* Makes the tile's block of B float32. That changes no result. */
static void widen(job *j, int64_t rows, ig_tile *tile) {
  int64_t columns = j->widened_from == tile->right ? 0 : tile->columns;
  for (int64_t column = 0; column < columns; column += IG_PANEL) {
    const float *from = (const float *)(tile->right + column / IG_PANEL * tile->panel_bytes);
    float *to = j->widened + column * 2 * rows;
    for (int64_t row = 0; row < rows; row++, from += IG_PANEL, to += 2 * IG_PANEL)
      IG_UNROLLED(v, IG_PANEL / IG_LANES, 4) IG_UNROLLED(part, 2, 2) {
        ig_mask words = (ig_mask)ig_load(from + v * IG_LANES);
        ig_store(to + part * IG_PANEL + v * IG_LANES, ig_bfloat16_part(words, part));
      }
  }
  j->widened_from = tile->right;
  tile->right = (const char *)j->widened;
  tile->format = IG_FLOAT32;
  tile->panel_bytes = 2 * rows * IG_PANEL_ROW_BYTES;
  tile->left_step = 1;
}

/* The GEMM's `gather` hook. It rounds each row when a unit first needs it. */
static void multiply_rounded(void *state, const float *input, int64_t row, int64_t from, int64_t to,
                             ig_tile *block) {
  job *j = state;
  if (row < j->held.from || row >= j->held.from + j->mc) j->held = (ig_range){row, row};
  for (; j->held.to < row + block->rows; j->held.to++) {
    const float *reals = im2col_row(j->shape, input, j->held.to, j->buffer);
    float *rounded = j->rounded + (j->held.to - j->held.from) * j->stride;
    round_row(reals, j->depth, j->shape->rounding, rounded, j->rest ? j->buffer : NULL);
    if (j->rest) round_row(j->buffer, j->depth, j->shape->rounding, rounded + j->rest, NULL);
  }
  const float *left = j->rounded + (row - j->held.from) * j->stride;
  left += (uint32_t)from / j->group.rows * j->group.left_words;
  ig_tile tile = *block;
  if (widens(j)) widen(j, to - from, &tile);
  if (j->rest) {
    tile.finishes = NULL;
    ig_microkernel_strided(&tile, left + j->rest, j->stride, to - from);
    tile.finishes = block->finishes, tile.accumulate = 1, tile.period = 0;
  }
  ig_microkernel_strided(&tile, left, j->stride, (to - from) << widens(j));
  block->ahead = tile.ahead;
}

static void start_job(const ig_quantized_shape *shape, job *j) {
  const ig_conv_axis *axes = shape->axes;
  grouping group = grouping_of(shape->rounding);
  int64_t depth = ig_count_taps(axes) * shape->input_channels;
  int64_t words = ig_ceil_div(depth, group.inputs) * group.left_words;
  int64_t rest = is_fine(shape->rounding) ? words : 0;
  *j = (job){.shape = shape,
             .group = group,
             .depth = depth,
             .stride = ig_dense_stride(words + rest),
             .rest = rest,
             .gemm = {.batch = {1, 1},
                      .groups = 1,
                      .rows = ig_count_pixels(shape->batch, axes),
                      .depth = ig_quantized_rows(shape->rounding, depth),
                      .columns = shape->output_channels,
                      .left = &j->left,
                      .right = &j->right,
                      .gather = multiply_rounded,
                      .state = j,
                      .scaling = &j->scaling},
             .left = {.column_stride = ig_left_words(group.format)},
             .right = {.dtype = group.format, .packed = 1},
             .scaling = {.group_rows = group.rows, .has_wide_scales = rest > 0}};
}

/* The bytes of a row of the input, of so many rows of A, and of a block of B that is widened. */
static int64_t scratch_bytes(const job *j, int64_t rows, int64_t block) {
  return (ig_round_up(j->depth, 64) + rows * j->stride + 2 * block) * sizeof(float);
}

__attribute__((cold)) void ig_quantized_divide(const ig_quantized_shape *shape, const ig_cpu *cpu,
                                               ig_work *work) {
  job j;
  start_job(shape, &j);
  ig_gemm_divide(&j.gemm, cpu, work);
  const int64_t *blocking = work->block;
  int64_t rows = j.gemm.rows, widened = widens(&j) * blocking[KC];
  int64_t widest = ig_smaller(ig_round_up(j.gemm.columns, IG_STRIP), IG_MAX_NC);
  work->most_scratch = ig_larger(work->most_scratch, work->scratch) +
                       scratch_bytes(&j, ig_smaller(rows, IG_MAX_MC), widened * widest);
  work->scratch += scratch_bytes(&j, ig_smaller(rows, blocking[MC]), widened * blocking[STRIP]);
  /* One row takes as long as its weights take to come from memory. */
  work->cost *= ig_larger(ig_parts(j.group.format), rows == 1 ? 3 : 1);
  /* Each call rounds its rows anew, so a unit here is a long run of the GEMM's. */
  if (rows >= IG_MR && work->units) {
    int64_t runs = ig_round_up(ig_ceil_div(rows, blocking[MC]), cpu->threads);
    work->units = ig_smaller(work->units, runs);
  }
}

void ig_quantized(const ig_quantized_shape *shape, const float *input, const void *weights,
                  const float *scales, ig_epilogue *epilogue, const ig_call *call, int64_t begin,
                  int64_t end, void *scratch) {
  const int64_t *blocking = call->work->block;
  job j;
  start_job(shape, &j);
  j.scaling.scales = scales;
  j.mc = ig_smaller(j.gemm.rows, blocking[MC]);
  j.buffer = scratch;
  j.rounded = j.buffer + ig_round_up(j.depth, 64);
  j.widened = j.rounded + j.mc * j.stride;
  float *rest = j.widened + 2 * widens(&j) * blocking[KC] * blocking[STRIP];
  int64_t runs = call->work->units, units = ig_ceil_div(j.gemm.rows, blocking[MC]);
  units *= ig_ceil_div(j.gemm.columns, blocking[NC]);
  begin = begin * units / runs, end = end * units / runs;
  ig_gemm_run(&j.gemm, input, weights, epilogue, call, begin, end, rest);
}
