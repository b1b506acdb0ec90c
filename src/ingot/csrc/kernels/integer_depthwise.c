/* Depthwise convolution of bytes, on the dot product of words.

   The input lines under a line of the output are interleaved, four at a time, so that a word holds
   one channel of a column of taps. One instruction then takes that whole column. Where `can_slide`
   holds, the filter stays in registers; otherwise the words go through scratch. */
#include "formats.h"

#if !IG_NO_VECTORS

#define PIXELS 4
#define MAX_CHANNELS 256
#define CACHED_WORDS 6144 /* Interleaved lines of this size stay in L1. */
#define UNIT_PIXELS 128

/* How many pixels and channels are interleaved at once, and the room for that. */
typedef struct {
  int64_t fours; /* Of lines. */
  int64_t channels, pixels;
  int64_t words; /* For four lines. */
} blocks;

IG_INLINE int64_t positions_under(const ig_conv_axis *axis, int64_t pixels) {
  return (pixels - 1) * axis->step + (axis->taps - 1) * axis->dilation + 1;
}

static blocks choose_blocks(const ig_integer_depthwise_shape *shape) {
  const ig_conv_axis *axes = shape->axes;
  blocks b = {.fours = ig_ceil_div(axes[0].taps * axes[1].taps, 4)};
  b.channels = ig_smaller(ig_block_size(shape->channels, MAX_CHANNELS, IG_STRIP), shape->channels);
  int64_t room = CACHED_WORDS / (b.fours * b.channels) - positions_under(&axes[2], 1);
  b.pixels = ig_within(room / axes[2].step + 1, 2 * PIXELS, UNIT_PIXELS);
  b.pixels = ig_block_size(axes[2].output, b.pixels, PIXELS);
  /* Vectors are stored and loaded whole, beyond the last position. */
  b.words = ig_round_up(positions_under(&axes[2], b.pixels) * b.channels + 4 * IG_LANES, IG_LANES);
  return b;
}

IG_INLINE void interleave_vector(const uint8_t *const lines[4], int distinct, int64_t at, int count,
                                 float *to) {
  ig_bytes x[4];
  IG_UNROLLED(i, 4, 4) x[i] = i < distinct ? ig_load_first_bytes(lines[i] + at, count) : x[0];
  ig_interleave_bytes(x);
  IG_UNROLLED(i, 4, 4) ig_store(to + i * IG_LANES, (ig_vec)x[i]);
}

/* Interleaves `runs` stretches of `length` bytes. A line moves by its step from run to run. */
IG_INLINE void interleave_runs(const uint8_t *const starts[4], const int64_t steps[4], int distinct,
                               int64_t runs, int64_t length, float *to) {
  const uint8_t *lines[4] = {starts[0], starts[1], starts[2], starts[3]};
  for (; runs > 0; runs--, to += length) {
    int64_t at = 0;
    for (; at + IG_VECTOR_BYTES <= length; at += IG_VECTOR_BYTES)
      interleave_vector(lines, distinct, at, IG_VECTOR_BYTES, to + at);
    if (at < length) interleave_vector(lines, distinct, at, length - at, to + at);
    IG_UNROLLED(i, distinct, 4) lines[i] = (const uint8_t *)((uintptr_t)lines[i] + steps[i]);
  }
}

static __attribute__((noinline)) void interleave(const uint8_t *const lines[4],
                                                 const int64_t steps[4], int distinct, int64_t runs,
                                                 int64_t length, float *to) {
  int are_adjacent = 1;
  for (int i = 0; i < distinct; i++) are_adjacent &= steps[i] == length;
  if (are_adjacent) length *= runs, runs = 1;
  if (distinct <= 3) interleave_runs(lines, steps, 3, runs, length, to);
  else interleave_runs(lines, steps, 4, runs, length, to);
}

/* One call, and the block in hand. */
typedef struct {
  const ig_integer_depthwise_shape *shape;
  const uint8_t *input, *border;
  const float *filter;
  ig_scaling scaling;
  ig_epilogue *epilogue;
  const ig_call *call;
  blocks block;
  float *words;
  float *tile; /* The block's sums, for an epilogue that takes whole panels. */
  int64_t image, at[3], row, pixels, channel, channels;
} job;

/* The block's positions along a line of the input, and those of them that are no padding. */
typedef struct {
  int64_t start, count;
  ig_range inside;
} positions;

IG_INLINE positions find_positions(const job *j) {
  const ig_conv_axis *last = &j->shape->axes[2];
  positions p = {j->at[2] * last->step - last->padding, positions_under(last, j->pixels), {0, 0}};
  p.inside.from = ig_within(-p.start, 0, p.count);
  p.inside.to = ig_within(last->input - p.start, p.inside.from, p.count);
  return p;
}

/* Where the lines of up to four taps, from `tap` on, start, and their steps. Returns how many. */
static int find_lines(const job *j, const positions *p, int64_t tap, const uint8_t *lines[4],
                      int64_t steps[4]) {
  const ig_conv_axis *axes = j->shape->axes;
  int distinct = ig_smaller(axes[0].taps * axes[1].taps - tap, 4);
  int64_t plane = tap, line = tap ? ig_split_digit(&plane, axes[1].taps) : 0;
  for (int i = 0; i < distinct; i++) {
    int64_t z = j->at[0] * axes[0].step - axes[0].padding + plane * axes[0].dilation;
    int64_t y = j->at[1] * axes[1].step - axes[1].padding + line * axes[1].dilation;
    int64_t offset = j->image * j->shape->batch_stride + z * axes[0].input_stride +
                     y * axes[1].input_stride + (p->start + p->inside.from) * axes[2].input_stride;
    int is_inside =
        ig_is_inside(&axes[0], z) && ig_is_inside(&axes[1], y) && p->inside.from < p->inside.to;
    lines[i] = (is_inside ? j->input + offset : j->border) + j->channel;
    steps[i] = is_inside ? axes[2].input_stride : 0;
    if (++line == axes[1].taps) line = 0, plane++;
  }
  for (int i = distinct; i < 4; i++) lines[i] = lines[0], steps[i] = steps[0];
  return distinct;
}

static void interleave_block(const job *j) {
  const positions p = find_positions(j);
  int64_t from = p.inside.from, to = p.inside.to, channels = j->channels;
  const uint8_t *border = j->border + j->channel;
  const uint8_t *const outside[] = {border, border, border, border};
  const int64_t stays[4] = {0};
  for (int64_t four = 0; four < j->block.fours; four++) {
    const uint8_t *lines[4];
    int64_t steps[4];
    int distinct = find_lines(j, &p, 4 * four, lines, steps);
    float *words = j->words + four * j->block.words;
    if (from > 0) interleave(outside, stays, 1, from, channels, words);
    if (from < to) interleave(lines, steps, distinct, to - from, channels, words + from * channels);
    if (to < p.count) interleave(outside, stays, 1, p.count - to, channels, words + to * channels);
  }
}

IG_INLINE int64_t tile_stride(int64_t channels) { return ig_round_up(channels, IG_LANES); }

IG_INLINE const ig_byte_simple *as_bytes(const ig_call *call) {
  return ig_in_registers(call) ? ig_as_bytes(call->simple) : NULL;
}

/* Hands the channels of the tile from `offset` on to the epilogue. */
static void finish_tile(const job *j, int64_t offset) {
  if (offset < j->channels)
    j->epilogue(j->call, j->tile + offset, tile_stride(j->channels), j->row, j->pixels,
                j->channel + offset, j->channels - offset);
}

#define EACH_PIXEL IG_UNROLLED(p, PIXELS, PIXELS)
#define EACH_VECTOR IG_UNROLLED(v, vectors, 4)

/* All pixels of the block, for some vectors of its channels, of which `count` lanes exist. */
IG_INLINE void sum_taps(const job *j, int64_t offset, int vectors, int count, int format) {
  const ig_conv_axis *last = &j->shape->axes[2];
  int is_finished = as_bytes(j->call) && count == vectors * IG_LANES;
  const ig_byte_simple bytes = is_finished ? *as_bytes(j->call) : (ig_byte_simple){0};
  int64_t channel = j->channel + offset, taps = last->taps, fours = j->block.fours;
  int64_t pixel_step = last->step * j->channels, tap_step = last->dilation * j->channels;
  int64_t filter_step = ig_round_up(j->shape->channels, IG_PANEL), pixels = j->pixels;
  ig_vec scale[4], bias[4];
  EACH_VECTOR {
    scale[v] = ig_load(j->scaling.scales + channel + v * IG_LANES);
    bias[v] = ig_load(j->scaling.biases + channel + v * IG_LANES);
  }
  for (int64_t x = 0; x < pixels; x += PIXELS) {
    ig_sums sum;
    EACH_PIXEL EACH_VECTOR sum[p][v] = ig_first_byte_sums(&j->scaling, channel + v * IG_LANES);
    const float *filter = j->filter + channel, *words = j->words + x * pixel_step + offset;
    for (int64_t left = fours * taps, tap = 0; left > 0; left--, filter += filter_step) {
      IG_UNROLLED(part, ig_byte_parts(format), 2) {
        ig_mask weights[4];
        EACH_VECTOR
          weights[v] = ig_right_part((ig_mask)ig_load(filter + v * IG_LANES), part, format);
        EACH_PIXEL EACH_VECTOR {
          ig_mask inputs = (ig_mask)ig_load(words + p * pixel_step + v * IG_LANES);
          inputs = ig_unsigned_part(inputs, part, ig_byte_parts(format));
          sum[p][v] = ig_dot_words(sum[p][v], inputs, weights[v], format);
        }
      }
      words += tap_step;
      if (++tap == taps) tap = 0, words = ig_moved(words, j->block.words - taps * tap_step);
    }
    EACH_PIXEL EACH_VECTOR sum[p][v] = ig_fma(ig_sum_as_float(sum[p][v]), scale[v], bias[v]);
    int rows = ig_smaller(PIXELS, pixels - x);
    if (is_finished) {
      int64_t place = (j->row + x) * bytes.floats.stride + channel;
      ig_finish_bytes(sum, PIXELS, vectors, rows, &bytes, place, channel);
    } else {
      float *to = j->tile + offset;
      EACH_PIXEL EACH_VECTOR
        ig_store(to + (x + p) * tile_stride(j->channels) + v * IG_LANES, sum[p][v]);
    }
  }
}

IG_INLINE void sum_block(const job *j, int format) {
  int64_t offset = 0, channels = j->channels;
  for (; IG_NR_VECTORS == 4 && offset + 4 * IG_LANES <= channels; offset += 4 * IG_LANES)
    sum_taps(j, offset, 4, 4 * IG_LANES, format);
  for (; offset + 2 * IG_LANES <= channels; offset += 2 * IG_LANES)
    sum_taps(j, offset, 2, 2 * IG_LANES, format);
  for (; offset < channels; offset += IG_LANES)
    sum_taps(j, offset, 1, ig_smaller(IG_LANES, channels - offset), format);
  finish_tile(j, as_bytes(j->call) ? channels & -IG_LANES : 0);
}

static int can_slide(const ig_integer_depthwise_shape *shape) {
  const ig_conv_axis *axes = shape->axes;
  return IG_BYTE_PARTS == 1 && !IG_FULL_IF(shape->is_full, 0) && shape->channels % IG_LANES == 0 &&
         axes[0].taps * axes[1].taps <= 3 && axes[2].taps == 3 && axes[2].dilation == 1 &&
         axes[2].step <= 2;
}

/* The epilogue, if all that it does is to round to bytes below some bound. */
IG_INLINE const ig_byte_simple *clamped_bytes(const ig_call *call) {
  const ig_byte_simple *simple = as_bytes(call);
  return simple && !simple->residual && simple->floats.low <= 0 ? simple : NULL;
}

/* Reads the columns of taps under a block, one after another. */
typedef struct {
  const uint8_t *lines[4], *border;
  int64_t steps[4];
  uint64_t position, length; /* From the first that is no padding, and how many are none. */
} columns;

IG_INLINE void next_column(columns *c, int vectors, ig_bytes x[4]) {
  if (__builtin_expect(c->position++ < c->length, 1)) {
    IG_UNROLLED(i, 3, 3) {
      x[i] = ig_load_first_bytes(c->lines[i], vectors * IG_LANES);
      c->lines[i] = (const uint8_t *)((uintptr_t)c->lines[i] + c->steps[i]);
    }
  } else {
    x[0] = x[1] = x[2] = ig_load_first_bytes(c->border, vectors * IG_LANES);
  }
  x[3] = x[2];
  ig_interleave_bytes(x);
}

/* Each column is read once, and goes into the sums of all the pixels that it lies under. A pixel is
   finished while the next column is on its way, or the chain from load to store would be too long
   for the CPU to overlap. */
IG_INLINE void slide(const job *j, columns c, int64_t offset, int vectors, int step) {
  const ig_byte_simple *simple = clamped_bytes(j->call);
  int64_t channel = j->channel + offset, filter_step = ig_round_up(j->shape->channels, IG_PANEL);
  ig_byte_simple bytes = {.floats.high = simple ? simple->floats.high : 0};
  int64_t stride = simple ? simple->floats.stride : j->channels * (int64_t)sizeof(float);
  bytes.result = simple ? simple->result + j->row * stride + channel : (void *)(j->tile + offset);
  IG_UNROLLED(i, 3, 3) c.lines[i] += offset;
  c.border += offset;
  ig_mask weights[3][4];
  ig_vec first[4], scales[4], biases[4], one_tap[4], two_taps[4];
  EACH_VECTOR {
    int64_t at = channel + v * IG_LANES;
    IG_UNROLLED(t, 3, 3) weights[t][v] = (ig_mask)ig_load(j->filter + t * filter_step + at);
    first[v] = IG_UNSIGNED_BIAS ? ig_first_byte_sums(&j->scaling, at) : (ig_vec){0};
    scales[v] = ig_load(j->scaling.scales + at), biases[v] = ig_load(j->scaling.biases + at);
  }
#define WITH(sum, tap) ig_dot_bytes(sum, ig_unsigned_part((ig_mask)x[v], 0, 1), weights[tap][v], 1)
#define FIRST_TAP WITH(IG_UNSIGNED_BIAS ? first[v] : ig_fresh_zeros(), 0)
  ig_bytes x[4];
  next_column(&c, vectors, x);
  EACH_VECTOR one_tap[v] = FIRST_TAP;
  next_column(&c, vectors, x);
  EACH_VECTOR two_taps[v] = WITH(one_tap[v], 1), one_tap[v] = FIRST_TAP;
  next_column(&c, vectors, x);
  for (int64_t left = j->pixels; left > 0; left--, bytes.result += stride) {
    ig_sums sum;
    EACH_VECTOR {
      sum[0][v] = WITH(two_taps[v], 2);
      if (step == 1) two_taps[v] = WITH(one_tap[v], 1);
      one_tap[v] = FIRST_TAP;
    }
    next_column(&c, vectors, x);
    EACH_VECTOR sum[0][v] = ig_fma(ig_sum_as_float(sum[0][v]), scales[v], biases[v]);
    if (step == 2) {
      EACH_VECTOR two_taps[v] = WITH(one_tap[v], 1);
      next_column(&c, vectors, x);
    }
    if (simple) ig_finish_bytes(sum, 1, vectors, 1, &bytes, 0, 0);
    else EACH_VECTOR ig_store((float *)bytes.result + v * IG_LANES, sum[0][v]);
  }
#undef FIRST_TAP
#undef WITH
}

IG_INLINE void slide_channels(const job *j, columns c, int step) {
  int64_t offset = 0, channels = j->channels;
  for (; IG_NR_VECTORS == 4 && offset + 4 * IG_LANES <= channels; offset += 4 * IG_LANES)
    slide(j, c, offset, 4, step);
  for (; offset + 2 * IG_LANES <= channels; offset += 2 * IG_LANES) slide(j, c, offset, 2, step);
  if (offset < channels) slide(j, c, offset, 1, step);
}

static __attribute__((noinline)) void slide_block(const job *j) {
  const positions p = find_positions(j);
  columns c = {.border = j->border + j->channel,
               .position = -p.inside.from,
               .length = p.inside.to - p.inside.from};
  find_lines(j, &p, 0, c.lines, c.steps);
  if (j->shape->axes[2].step == 1) slide_channels(j, c, 1);
  else slide_channels(j, c, 2);
  if (!clamped_bytes(j->call)) finish_tile(j, 0);
}

void ig_integer_depthwise_band(const ig_integer_depthwise_shape *shape, const uint8_t *input,
                               const int8_t *filter, const float *scales, const float *biases,
                               const int32_t *totals, const uint8_t *border, ig_epilogue *epilogue,
                               const ig_call *call, int64_t first_row, int64_t end_row,
                               void *scratch) {
  const ig_conv_axis *axes = shape->axes;
  job j = {.shape = shape,
           .input = input,
           .border = border,
           .filter = (const void *)filter,
           .scaling = {.scales = scales, .biases = biases, .totals = totals},
           .epilogue = epilogue,
           .call = call,
           .block = choose_blocks(shape),
           .words = scratch,
           .image = first_row};
  j.tile = j.words + j.block.fours * j.block.words;
  IG_UNROLLED(a, 3, 3) j.at[2 - a] = ig_split_digit(&j.image, axes[2 - a].output);
  for (j.row = first_row; j.row < end_row; j.row += j.pixels) {
    j.pixels = ig_smaller(ig_smaller(end_row - j.row, axes[2].output - j.at[2]), j.block.pixels);
    for (j.channel = 0; j.channel < shape->channels; j.channel += j.channels) {
      j.channels = ig_smaller(j.block.channels, shape->channels - j.channel);
      if (can_slide(shape)) {
        slide_block(&j);
        continue;
      }
      interleave_block(&j);
      if (IG_FULL_IF(shape->is_full, 0)) sum_block(&j, IG_FULL_BYTES);
      else sum_block(&j, IG_BYTES);
    }
    j.at[2] += j.pixels;
    for (int a = 2; a >= 0 && j.at[a] == axes[a].output; a--)
      j.at[a] = 0, ++*(a > 0 ? &j.at[a - 1] : &j.image);
  }
}

/* A unit is a line of pixels, or a part of a long one, with all their channels. */
void ig_integer_depthwise_divide(const ig_integer_depthwise_shape *shape, const ig_cpu *cpu,
                                 ig_work *work) {
  (void)cpu;
  const ig_conv_axis *axes = shape->axes;
  int64_t lines = shape->batch * axes[0].output * axes[1].output;
  ig_integer_depthwise_shape widest = *shape;
  widest.axes[2].output = UNIT_PIXELS * UNIT_PIXELS;
  blocks b = choose_blocks(&widest);
  int64_t vectors = lines * axes[2].output * ig_ceil_div(shape->channels, IG_LANES);
  int64_t floats = b.fours * b.words + b.pixels * tile_stride(b.channels);
  *work = (ig_work){.units = lines * ig_ceil_div(axes[2].output, UNIT_PIXELS),
                    .cost = vectors * (b.fours * (axes[2].taps + 3) + 3),
                    .scratch = floats * sizeof(float)};
}

void ig_integer_depthwise(const ig_integer_depthwise_shape *shape, const uint8_t *input,
                          const int8_t *filter, const float *scales, const float *biases,
                          const int32_t *totals, const uint8_t *border, ig_epilogue *epilogue,
                          const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  begin = ig_first_pixel(&shape->axes[2], UNIT_PIXELS, begin);
  end = ig_first_pixel(&shape->axes[2], UNIT_PIXELS, end);
  ig_integer_depthwise_band(shape, input, filter, scales, biases, totals, border, epilogue, call,
                            begin, end, scratch);
}

#endif
