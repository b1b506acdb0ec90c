/* Checks one hot kernel against float64 on random shapes and strides.

   Usage: kernels_driver KERNEL FIRST_SEED COUNT. Operands and scratch are
   allocated to the byte, so that AddressSanitizer sees any stray access. Their gaps hold NaN. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gemm.h"

/* One random case, and the memory that it owns. */
typedef struct {
  uint64_t random;
  int took_its_way;
  int seed, poisoned; /* A poisoned case has a few infinities and NaNs in its inputs. */
  void *owned[32];
  int owned_count;
  union {
    ig_matmul_shape matmul;
    ig_conv_shape conv;
    ig_depthwise_shape depthwise;
    ig_planar_shape planar;
    ig_attention_shape attention;
  };
  const void *operands[4];
  int64_t channel_stride;
  int64_t rows, columns, group_width;
  double *expected, *magnitude; /* The second sums the absolute values of the terms. */
  float *result;
  uint8_t *visits;
} trial;

static void require(const trial *t, int condition, const char *what) {
  if (condition) return;
  printf("seed %d: %s\n", t->seed, what);
  exit(1);
}

static int64_t between(trial *t, int64_t low, int64_t high) {
  t->random = t->random * 6364136223846793005u + 1442695040888963407u;
  return low + (int64_t)((t->random >> 33) % (uint64_t)(high - low + 1));
}

static int one_in(trial *t, int count) { return between(t, 1, count) == 1; }

/* Favours the sizes at which kernels change course: 0, small, and multiples of a vector. */
static int64_t size_up_to(trial *t, int64_t limit) {
  if (one_in(t, 60)) return 0;
  if (one_in(t, 4)) return between(t, 1, limit < 6 ? limit : 6);
  if (one_in(t, 3) && limit >= 16) return 16 * between(t, 1, limit / 16);
  return between(t, 1, limit);
}

static void *allocate(trial *t, int64_t bytes, int fill) {
  void *memory;
  require(t, posix_memalign(&memory, 64, bytes) == 0, "out of memory");
  return t->owned[t->owned_count++] = memset(memory, fill, bytes);
}

static float random_float(trial *t) { return between(t, -1000000, 1000000) * 1e-6f; }

/* Chooses strides for `rank` axes, of which the last `dense` are contiguous, and allocates. The
   others may be permuted, padded, reversed or broadcast. Returns the address of element 0. */
static void *lay_out(trial *t, int rank, const int64_t *sizes, int dense, int bytes,
                     int64_t *strides) {
  int order[5] = {0, 1, 2, 3, 4}, loose = rank - dense, odd = one_in(t, 2);
  if (loose > 1 && one_in(t, 2)) order[loose - 1] = loose - 2, order[loose - 2] = loose - 1;
  int64_t stride = 1, low = 0, high = 0, empty = 0;
  for (int i = rank - 1; i >= 0; i--) {
    int axis = order[i];
    if (odd && axis < loose && one_in(t, 3)) stride += between(t, 1, 3);
    strides[axis] = stride;
    if (odd && axis < loose && one_in(t, 6)) strides[axis] *= between(t, -1, 0);
    stride *= sizes[axis];
    empty |= sizes[axis] == 0;
    *(strides[axis] < 0 ? &low : &high) += (sizes[axis] - 1) * strides[axis];
  }
  if (empty) return allocate(t, 0, 0);
  return (char *)allocate(t, (high - low + 1) * bytes, 0xff) - low * bytes;
}

static void store(trial *t, void *data, int64_t at, ig_dtype dtype) {
  int sign = one_in(t, 2) << 15;
  if (dtype == IG_FLOAT32) ((float *)data)[at] = random_float(t);
  else if (dtype == IG_FLOAT16) ((uint16_t *)data)[at] = sign | between(t, 0x2c00, 0x3c00);
  else ((uint16_t *)data)[at] = sign | between(t, 0x3d80, 0x3f80);
}

static double load(const void *data, int64_t at, ig_dtype dtype) {
  if (dtype == IG_FLOAT32) return ((const float *)data)[at];
  int bits = ((const uint16_t *)data)[at], digits = dtype == IG_FLOAT16 ? 10 : 7;
  int exponent = ((bits & 0x7fff) >> digits) - (dtype == IG_FLOAT16 ? 15 : 127);
  double size = ldexp((1 << digits) + bits % (1 << digits), exponent - digits);
  return bits >> 15 ? -size : size;
}

static void *random_tensor(trial *t, int rank, const int64_t *sizes, int dense, ig_dtype dtype,
                           int poisoned, int64_t *strides) {
  void *data = lay_out(t, rank, sizes, dense, dtype == IG_FLOAT32 ? 4 : 2, strides);
  int64_t count = 1;
  for (int axis = 0; axis < rank; axis++) count *= sizes[axis];
  for (int64_t i = 0; i < count; i++) {
    int64_t at = 0, rest = i;
    for (int axis = 0; axis < rank; rest /= sizes[axis++]) at += rest % sizes[axis] * strides[axis];
    store(t, data, at, dtype);
    if (poisoned && between(t, 0, count) < 2) ((float *)data)[at] = one_in(t, 2) ? NAN : INFINITY;
  }
  return data;
}

static int64_t matrix_offset(const ig_matrix *m, int64_t depth, int64_t row, int64_t column) {
  if (m->packed) return (column / IG_PANEL * depth + row) * IG_PANEL + column % IG_PANEL;
  return row * m->row_stride + column * m->column_stride;
}

static void *random_right(trial *t, const int64_t sizes[4], ig_matrix *m) {
  ig_dtype dtype = IG_FLOAT32;
  if (IG_NARROW_WEIGHTS && one_in(t, 4)) dtype = one_in(t, 2) ? IG_FLOAT16 : IG_BFLOAT16;
  if (IG_PLAIN_WEIGHTS && one_in(t, 2)) {
    int64_t s[4];
    void *data = random_tensor(t, 4, sizes, 0, dtype, 0, s);
    *m = (ig_matrix){dtype, 0, {s[0], s[1]}, s[2], s[3]};
    return data;
  }
  int64_t each = (sizes[3] + IG_PANEL - 1) / IG_PANEL * IG_PANEL * sizes[2];
  int64_t count = one_in(t, 2) ? 1 : sizes[0] * sizes[1], stride = count == 1 ? 0 : each;
  *m = (ig_matrix){dtype, 1, {sizes[1] * stride, stride}, -7, -7};
  void *data = allocate(t, count * each * (dtype == IG_FLOAT32 ? 4 : 2), 0);
  for (int64_t i = 0; i < count; i++)
    for (int64_t row = 0; row < sizes[2]; row++)
      for (int64_t column = 0; column < sizes[3]; column++)
        store(t, data, i * each + matrix_offset(m, sizes[2], row, column), dtype);
  return data;
}

static void expect(trial *t, int64_t rows, int64_t columns) {
  t->rows = rows, t->columns = columns;
  t->expected = allocate(t, rows * columns * sizeof(double), 0);
  t->magnitude = allocate(t, rows * columns * sizeof(double), 0);
}

static void add_term(trial *t, int64_t row, int64_t column, double term) {
  t->expected[row * t->columns + column] += term;
  t->magnitude[row * t->columns + column] += fabs(term);
}

static void make_matmul(trial *t) {
  static const int64_t limits[][3] = {{20, 40, 150}, {20, 40, 150}, {600, 70, 70}, {40, 2300, 70},
                                      {2, 300, 700}, {13, 200, 1300}, {70, 300, 200}, {1, 40, 300}};
  int kind = between(t, 0, 7);
  ig_matmul_shape *s = &t->matmul;
  for (int i = 0; i < 2; i++) s->batch[i] = kind < 2 ? size_up_to(t, 3) : 1;
  s->rows = size_up_to(t, limits[kind][0]);
  s->depth = size_up_to(t, limits[kind][1]);
  s->columns = size_up_to(t, limits[kind][2]);
  if (one_in(t, 60)) s->rows = between(t, 100, 140), s->depth = 1030, s->columns = 65;
  int64_t sizes[] = {s->batch[0], s->batch[1], s->rows, s->depth}, l[4];
  const float *left = t->operands[0] = random_tensor(t, 4, sizes, 0, IG_FLOAT32, t->poisoned, l);
  s->left = (ig_matrix){IG_FLOAT32, 0, {l[0], l[1]}, l[2], l[3]};
  t->operands[1] =
      random_right(t, (int64_t[]){s->batch[0], s->batch[1], s->depth, s->columns}, &s->right);
  expect(t, s->batch[0] * s->batch[1] * s->rows, s->columns);
  for (int64_t row = 0; row < t->rows; row++) {
    int64_t outer = row / s->rows / s->batch[1], inner = row / s->rows % s->batch[1];
    int64_t base = outer * s->right.batch_stride[0] + inner * s->right.batch_stride[1];
    for (int64_t k = 0; k < s->depth; k++) {
      double x = left[outer * l[0] + inner * l[1] + row % s->rows * l[2] + k * l[3]];
      for (int64_t n = 0; n < s->columns; n++) {
        int64_t at = base + matrix_offset(&s->right, s->depth, k, n);
        add_term(t, row, n, x * load(t->operands[1], at, s->right.dtype));
      }
    }
  }
}

static void random_axis(trial *t, ig_conv_axis *axis, int64_t longest, int most_taps) {
  axis->input = size_up_to(t, longest);
  axis->taps = one_in(t, 3) && most_taps >= 3 ? 3 : between(t, 1, most_taps);
  if (one_in(t, 3)) axis->step = between(t, 2, 3);
  if (one_in(t, 5)) axis->dilation = between(t, 2, 3);
  int64_t reach = (axis->taps - 1) * axis->dilation;
  axis->padding = one_in(t, 3) ? between(t, 0, reach + 1) : reach / 2;
  int64_t room = axis->input + axis->padding + reach / 2 + one_in(t, 8) - reach - 1;
  axis->output = room < 0 ? 0 : room / axis->step + 1;
}

/* Chooses the axes and makes the input. Returns the number of output pixels. */
static int64_t random_image(trial *t, ig_conv_shape *s, int64_t channels, int most_taps) {
  int rank = between(t, 1, 3), pointwise = one_in(t, 6);
  int64_t pixels = s->batch = size_up_to(t, 2), strides[5];
  for (int a = 0; a < 3; a++) {
    ig_conv_axis *axis = &s->axes[a];
    *axis = (ig_conv_axis){.input = 1, .output = 1, .taps = 1, .step = 1, .dilation = 1};
    if (a < 3 - rank) continue;
    random_axis(t, axis, rank == 1 ? 190 : a == 2 ? 80 - 20 * rank : 9 - 2 * rank,
                pointwise ? 1 : rank == 3 && most_taps > 4 ? 4 : most_taps);
    pixels *= axis->output;
  }
  int64_t sizes[] = {s->batch, s->axes[0].input, s->axes[1].input, s->axes[2].input, channels};
  t->operands[0] = random_tensor(t, 5, sizes, between(t, 1, 3), IG_FLOAT32, t->poisoned, strides);
  s->batch_stride = strides[0];
  for (int a = 0; a < 3; a++) s->axes[a].input_stride = strides[a + 1];
  return pixels;
}

static int64_t tap_count(const ig_conv_shape *s) {
  return s->axes[0].taps * s->axes[1].taps * s->axes[2].taps;
}

static void expect_conv(trial *t, const ig_conv_shape *s, int64_t pixels) {
  expect(t, pixels, s->groups * s->output_channels);
  int64_t taps = tap_count(s), channels = s->input_channels;
  for (int64_t i = 0; i < pixels * taps; i++) {
    int64_t pixel = i / taps, tap = i % taps, offset = 0, inside = 1;
    for (int a = 2; a >= 0; a--) {
      const ig_conv_axis *axis = &s->axes[a];
      int64_t x = pixel % axis->output * axis->step + tap % axis->taps * axis->dilation;
      inside &= x >= axis->padding && x - axis->padding < axis->input;
      offset += (x - axis->padding) * axis->input_stride;
      pixel /= axis->output, tap /= axis->taps;
    }
    for (int64_t c = 0; inside && c < s->groups * channels; c++) {
      double x = load(t->operands[0], pixel * s->batch_stride + offset + c * t->channel_stride,
                      IG_FLOAT32);
      int64_t group = c / channels, row = i % taps * channels + c % channels;
      for (int64_t n = 0; n < s->output_channels; n++) {
        int64_t at = group * s->filter.batch_stride[0] +
                     matrix_offset(&s->filter, taps * channels, row, n);
        add_term(t, i / taps, group * s->output_channels + n,
                 x * load(t->operands[1], at, s->filter.dtype));
      }
    }
  }
}

static void make_conv(trial *t) {
  ig_conv_shape *s = &t->conv;
  int deep = one_in(t, 4);
  s->groups = one_in(t, 4) ? between(t, 2, 3) : 1;
  s->input_channels = size_up_to(t, deep ? 400 : 18);
  s->output_channels = size_up_to(t, deep ? 20 : 140);
  int64_t pixels = random_image(t, s, s->groups * s->input_channels, deep ? 3 : 11);
  int64_t sizes[] = {s->groups, 1, tap_count(s) * s->input_channels, s->output_channels};
  t->operands[1] = random_right(t, sizes, &s->filter);
  expect_conv(t, s, pixels);
}

/* Large enough, as a rule, for the kernel to take its own way. */
static void make_winograd(trial *t) {
  ig_conv_shape *s = &t->conv;
  int step = between(t, 1, 2), is_line = one_in(t, 3),
      deep = one_in(t, 2) || (is_line && step == 2);
  *s = (ig_conv_shape){.batch = between(t, 1, 2), .groups = 1, .axes = {{1, 1, 0, 1, 1, 1, 0}}};
  s->input_channels = deep ? between(t, 100, 200) : between(t, 16 * step, 70);
  s->output_channels = between(t, deep ? 64 : 33, deep ? 140 : 70);
  int64_t pixels = s->batch, strides[4];
  for (int a = 1; a < 3; a++) {
    int64_t size = deep ? between(t, 7, 14) : between(t, 18, 30), padding = between(t, 0, 3);
    if (is_line) size = a == 1 ? between(t, 1, 2) : size * 40;
    int64_t output = size + padding / step - between(t, 0, is_line ? 0 : 2);
    s->axes[a] = is_line && a == 1 ? (ig_conv_axis){size, output, 0, 1, 1, 1, padding / step}
                                   : (ig_conv_axis){size * step, output, 0, 3, step, 1, padding};
    pixels *= output;
  }
  int64_t image[] = {s->batch, s->axes[1].input, s->axes[2].input, s->input_channels};
  t->operands[0] = random_tensor(t, 4, image, 1, IG_FLOAT32, t->poisoned |= one_in(t, 3), strides);
  s->batch_stride = strides[0];
  for (int a = 1; a < 3; a++) s->axes[a].input_stride = strides[a];
  int64_t sizes[] = {1, 1, tap_count(s) * s->input_channels, s->output_channels};
  t->operands[1] = random_right(t, sizes, &s->filter);
  expect_conv(t, s, pixels);
  /* An error comes from the whole patch, also to a pixel whose own taps are mostly padding. */
  for (int64_t i = 0; i < t->rows * t->columns; i++) t->magnitude[i] = sizes[2] / 4.;
}

static void make_depthwise(trial *t) {
  int64_t group = one_in(t, 3) ? 1 << between(t, 1, 3) : 1, strides[2];
  int64_t channels = size_up_to(t, one_in(t, 4) ? 300 : 40) / group * group;
  ig_conv_shape s = {.groups = channels / group, .input_channels = group, .output_channels = group};
  int64_t pixels = random_image(t, &s, channels, one_in(t, 2) ? 7 : 15);
  s.filter = (ig_matrix){IG_FLOAT32, 0, {group, 0}, channels, 1};
  int64_t sizes[] = {tap_count(&s) * group, channels};
  t->operands[1] = random_tensor(t, 2, sizes, 2, IG_FLOAT32, 0, strides);
  t->depthwise = (ig_depthwise_shape){
      s.batch, s.batch_stride, {s.axes[0], s.axes[1], s.axes[2]}, channels, group};
  expect_conv(t, &s, pixels);
}

/* The expected result is that of a plain convolution, with its rows and columns rearranged. */
static void make_planar(trial *t) {
  ig_conv_shape s = {.batch = size_up_to(t, 2), .groups = one_in(t, 4) ? between(t, 2, 3) : 1};
  s.input_channels = between(t, 1, one_in(t, 2) ? 3 : 20);
  s.output_channels = size_up_to(t, one_in(t, 5) ? 40 : 15);
  int is_line = one_in(t, 3), is_long = is_line && one_in(t, 2);
  for (int a = 0; a < 3; a++) {
    s.axes[a] = (ig_conv_axis){1, 1, 0, 1, 1, 1, 0};
    if (a > is_line) random_axis(t, &s.axes[a], a == 1 ? 24 : is_long ? 1400 : 90, 5);
  }
  if (!is_line && one_in(t, 8)) { /* Large enough for Winograd's method. */
    s.input_channels = between(t, 10, 20), s.output_channels = between(t, 6, 16);
    int64_t height = between(t, 20, 30), length = between(t, 100, 200), taps = between(t, 2, 7);
    s.axes[1] = (ig_conv_axis){height, height - between(t, 0, 1), 0, 3, 1, 1, between(t, 0, 2)};
    s.axes[2] = (ig_conv_axis){length, length, 0, taps, 1, 1, taps / 2};
    t->poisoned |= one_in(t, 3);
  }
  if (is_long && one_in(t, 2)) s.axes[2].dilation = between(t, 2, 600), s.axes[2].padding = 300;
  int64_t channels = s.groups * s.input_channels, depth = tap_count(&s) * s.input_channels;
  int64_t lines = s.batch * s.axes[1].output, width = s.axes[2].output, strides[4];
  int64_t planes[] = {s.batch, s.axes[1].input, channels, s.axes[2].input};
  int64_t pixels[] = {s.batch, s.axes[1].input, s.axes[2].input, channels};
  int last = one_in(t, 2); /* Whether channels are the last axis. */
  t->operands[0] = random_tensor(t, 4, last ? pixels : planes, 0, IG_FLOAT32, t->poisoned, strides);
  s.batch_stride = strides[0], s.axes[1].input_stride = strides[1];
  s.axes[2].input_stride = strides[3 - last];
  t->channel_stride = strides[2 + last];

  int64_t outputs = s.groups * s.output_channels, down = s.axes[1].taps, across = s.axes[2].taps;
  float *plain = allocate(t, outputs * depth * sizeof(float), 0);
  float *turned = allocate(t, outputs * depth * sizeof(float), 0);
  for (int64_t i = 0; i < outputs * depth; i++) {
    int64_t tap = i % depth / s.input_channels, moved = tap % across * down + tap / across;
    turned[i + (moved - tap) * s.input_channels] = plain[i] = random_float(t);
  }
  s.filter = (ig_matrix){IG_FLOAT32, 0, {s.output_channels * depth, 0}, 1, depth};
  t->operands[1] = plain;
  expect_conv(t, &s, lines * width);
  double *expected = t->expected, *magnitude = t->magnitude;
  expect(t, lines * outputs, width);
  for (int64_t i = 0; i < lines * width * outputs; i++) {
    int64_t pixel = i / outputs,
            at = (pixel / width * outputs + i % outputs) * width + pixel % width;
    t->expected[at] = expected[i], t->magnitude[at] = magnitude[i];
  }
  t->operands[1] = turned;
  t->planar = (ig_planar_shape){s.batch,  s.batch_stride,   {s.axes[0], s.axes[1], s.axes[2]},
                                t->channel_stride, s.groups, s.input_channels, s.output_channels};
}

static void *random_heads(trial *t, int64_t heads, int64_t rows, int64_t depth, int poisoned,
                          ig_head_strides *strides) {
  int64_t s[4], sizes[] = {t->attention.batch, heads, rows, depth};
  void *data = random_tensor(t, 4, sizes, 1, IG_FLOAT32, poisoned, s);
  *strides = (ig_head_strides){s[0], s[1], s[2]};
  return data;
}

static int64_t row_offset(ig_head_strides s, int64_t batch, int64_t head, int64_t row) {
  return batch * s.batch + head * s.head + row * s.row;
}

/* Rows are wholly visible, wholly hidden, hidden up to some key, or mixed. */
static void *random_mask(trial *t, ig_attention_shape *s) {
  int added = s->mask_kind == IG_MASK_ADDED, plain = one_in(t, 3);
  int64_t sizes[] = {s->batch, s->heads, one_in(t, 3) ? 1 : s->queries, s->keys}, m[4];
  void *mask = lay_out(t, 4, sizes, 1, added ? 4 : 1, m);
  s->mask = (ig_head_strides){m[0], m[1], sizes[2] == 1 ? 0 : m[2]};
  for (int64_t i = 0; i < s->batch * s->heads * sizes[2]; i++) {
    int64_t head = i / sizes[2];
    int64_t row = row_offset(s->mask, head / s->heads, head % s->heads, i % sizes[2]);
    int kind = plain && !one_in(t, 30) ? 0 : between(t, 0, 3);
    int64_t edge = kind == 1 ? s->keys : kind == 2 ? between(t, 0, s->keys) : 0;
    float hidden = one_in(t, 2) ? -INFINITY : -3.4e38f;
    for (int64_t key = 0; key < s->keys; key++) {
      int visible = kind == 3 ? one_in(t, 2) : key >= edge;
      if (added) ((float *)mask)[row + key] = !visible ? hidden : kind == 3 ? random_float(t) : 0;
      else ((uint8_t *)mask)[row + key] = visible ? between(t, 1, 255) : 0;
    }
  }
  return mask;
}

static void expect_query(trial *t, int64_t batch, int64_t head, int64_t query, double *scores) {
  const ig_attention_shape *s = &t->attention;
  const float *q = t->operands[0], *k = t->operands[1], *v = t->operands[2];
  int64_t key_head = head / (s->heads / s->key_heads);
  int64_t keys = s->causal && query < s->keys ? query + 1 : s->keys;
  double peak = -INFINITY, total = 0;
  for (int64_t key = 0; key < keys; key++) {
    double score = 0;
    for (int64_t i = 0; i < s->depth; i++)
      score += (double)q[row_offset(s->query, batch, head, query) + i] *
               k[row_offset(s->key, batch, key_head, key) + i];
    score *= s->scale;
    int64_t at = row_offset(s->mask, batch, head, query) + key;
    if (s->mask_kind == IG_MASK_ADDED) score += ((const float *)t->operands[3])[at];
    if (s->mask_kind == IG_MASK_BOOL && !((const uint8_t *)t->operands[3])[at]) score -= INFINITY;
    scores[key] = score;
    if (score > peak || isnan(score)) peak = score;
  }
  if (peak == -INFINITY) return;
  for (int64_t key = 0; key < keys; key++) total += scores[key] = exp(scores[key] - peak);
  for (int64_t key = 0; key < keys; key++)
    for (int64_t i = 0; i < s->value_depth; i++)
      add_term(t, batch * s->queries + query, head * s->value_depth + i,
               scores[key] / total * v[row_offset(s->value, batch, key_head, key) + i]);
}

static void make_attention(trial *t) {
  ig_attention_shape *s = &t->attention;
  int many_keys = one_in(t, 5), deep = one_in(t, 4);
  s->batch = size_up_to(t, 2);
  s->key_heads = between(t, 1, 2);
  int decodes = one_in(t, 6);
  s->heads = s->key_heads * between(t, 1, decodes ? 10 : 2);
  s->queries = decodes ? 1 : size_up_to(t, many_keys ? 30 : 300);
  s->keys = size_up_to(t, many_keys ? 1200 : 300);
  s->depth = size_up_to(t, deep ? 260 : 33);
  s->value_depth = size_up_to(t, deep ? 260 : 33);
  s->causal = one_in(t, 3);
  s->scale = between(t, -1, 4) / sqrtf(s->depth + 1);
  s->mask_kind = between(t, 0, 2);
  t->operands[0] = random_heads(t, s->heads, s->queries, s->depth, t->poisoned, &s->query);
  t->operands[1] = random_heads(t, s->key_heads, s->keys, s->depth, t->poisoned, &s->key);
  t->operands[2] = random_heads(t, s->key_heads, s->keys, s->value_depth, 0, &s->value);
  if (s->mask_kind != IG_MASK_NONE) t->operands[3] = random_mask(t, s);
  expect(t, s->batch * s->queries, s->heads * s->value_depth);
  double *scores = allocate(t, s->keys * sizeof(double), 0);
  for (int64_t i = 0; i < s->batch * s->heads * s->queries; i++)
    expect_query(t, i / s->queries / s->heads, i / s->queries % s->heads, i % s->queries, scores);
}

static void record(const ig_call *call, const float *tile, int64_t stride, int64_t row,
                   int64_t rows, int64_t column, int64_t columns) {
  trial *t = call->operands[0];
  require(t, row >= 0 && rows > 0 && row + rows <= t->rows, "a tile's rows are out of range");
  require(t, column >= 0 && columns > 0 && column + columns <= t->columns,
          "a tile's columns are out of range");
  require(t, t->group_width % IG_PANEL || (column | columns) % IG_PANEL == 0,
          "a tile cuts a panel");
  for (int64_t i = 0; i < rows * columns; i++) {
    int64_t at = (row + i / columns) * t->columns + column + i % columns;
    t->result[at] = tile[i / columns * stride + i % columns];
    t->visits[at]++;
  }
}

typedef enum { MATMUL, CONV, WINOGRAD, DEPTHWISE, PLANAR, ATTENTION } kernel;
typedef enum { AT_ONCE, IN_PIECES, IN_BANDS } order;

static void divide(trial *t, kernel which, const ig_cpu *cpu, ig_work *work) {
  if (which == MATMUL) ig_matmul_divide(&t->matmul, cpu, work);
  if (which == CONV || which == WINOGRAD) ig_conv_divide(&t->conv, cpu, work);
  if (which == DEPTHWISE) ig_depthwise_divide(&t->depthwise, cpu, work);
  if (which == PLANAR) ig_planar_divide(&t->planar, cpu, work);
  if (which == ATTENTION) ig_attention_divide(&t->attention, cpu, work);
}

static void run(trial *t, kernel which, order how, const ig_call *call, int64_t begin, int64_t end,
                void *scratch) {
  const void *const *x = t->operands;
  int bands = how == IN_BANDS;
#define REST call->simple ? ig_simple_epilogue : record, call, begin, end, scratch
  if (which == MATMUL) (bands ? ig_matmul_band : ig_matmul)(&t->matmul, x[0], x[1], REST);
  if (which == CONV || which == WINOGRAD)
    (bands ? ig_conv_band : ig_conv)(&t->conv, x[0], x[1], REST);
  if (which == DEPTHWISE)
    (bands ? ig_depthwise_band : ig_depthwise)(&t->depthwise, x[0], x[1], REST);
  if (which == PLANAR) ig_planar(&t->planar, x[0], x[1], REST);
  if (which == ATTENTION) ig_attention(&t->attention, x[0], x[1], x[2], x[3], REST);
}

/* Pieces and bands are short ranges of units or rows, on a CPU with another cache. Returns NULL if
   the case has no bands. */
static float *compute(trial *t, kernel which, order how, const ig_simple *simple) {
  ig_cpu cpu = {how == IN_PIECES ? between(t, 2, 9) : 1, 1 << between(t, 17, 21)};
  ig_work work;
  ig_call call = {.operands = (void *[]){t}, .work = &work, .simple = simple};
  divide(t, which, &cpu, &work);
  int has_bands = which == DEPTHWISE || (which <= CONV && !work.block[IG_ALGORITHM]);
  if (how == IN_BANDS && !(has_bands && work.units)) return NULL;
  t->took_its_way = which != WINOGRAD || work.block[IG_ALGORITHM];
  if (which == MATMUL && t->matmul.right.packed)
    require(t, work.scratch <= t->rows * (t->matmul.depth + t->columns) * 4 / 15,
            "the scratch is large beside the input and output");
  t->result = allocate(t, t->rows * t->columns * sizeof(float), 0);
  t->visits = allocate(t, t->rows * t->columns, 0);
  void *scratch = allocate(t, work.scratch, 0);
  int64_t count = how == IN_BANDS ? t->rows : work.units;
  for (int64_t begin = 0, end; begin < count; begin = end) {
    end =
        how == AT_ONCE ? count : ig_smaller(count, begin + between(t, 1, how == IN_BANDS ? 90 : 3));
    call.resumes = begin > 0 && one_in(t, 2);
    if (!call.resumes) memset(scratch, 0xff, work.scratch);
    run(t, which, how, &call, begin, end, scratch);
  }
  for (int64_t i = 0; !simple && i < t->rows * t->columns; i++)
    require(t, t->visits[i] == 1, "an element did not reach the epilogue exactly once");
  return t->result;
}

static int same(double a, double b) { return isnan(a) ? isnan(b) : !memcmp(&a, &b, sizeof a); }

static void shrink(trial *t, int64_t *size) { *size = between(t, *size > 0, *size); }

/* Where sizes come from data, the scratch for the largest must serve the smaller ones. */
static void check_smaller_scratch(trial *t, kernel which) {
  ig_cpu cpu = {between(t, 1, 4), 1 << between(t, 17, 21)};
  ig_work largest, work;
  divide(t, which, &cpu, &largest);
  for (int round = 0; round < 50; round++) {
    trial less = *t;
    if (which == MATMUL) shrink(t, &less.matmul.rows), shrink(t, &less.matmul.depth);
    if (which == MATMUL) shrink(t, &less.matmul.columns);
    if (which == ATTENTION) shrink(t, &less.attention.queries), shrink(t, &less.attention.keys);
    for (int a = 0; which != MATMUL && which != ATTENTION && a < 3; a++)
      shrink(t, &less.conv.axes[a].output);
    divide(&less, which, &(ig_cpu){between(t, 1, cpu.threads), cpu.l2_bytes}, &work);
    require(t, work.scratch <= (largest.most_scratch ? largest.most_scratch : largest.scratch),
            "a smaller shape needs more scratch");
  }
}

static float *random_floats(trial *t, int64_t count) {
  float *numbers = allocate(t, count * sizeof(float), 0);
  for (int64_t i = 0; i < count; i++) numbers[i] = random_float(t);
  return numbers;
}

/* A simple epilogue must give the bits of its formula, and leave the gaps between rows alone. */
static void check_simple(trial *t, kernel which, const float *sums) {
  int64_t stride = t->columns + between(t, 0, 1) * 5;
  int64_t count = t->rows && t->columns ? (t->rows - 1) * stride + t->columns : 0;
  const float *before = random_floats(t, count);
  ig_simple simple = {.result = memcpy(allocate(t, count * 4, 0), before, count * 4),
                      .bias = one_in(t, 3) ? NULL : random_floats(t, t->columns),
                      .stride = stride,
                      .low = one_in(t, 2) ? -INFINITY : -0.25f,
                      .high = one_in(t, 2) ? INFINITY : 0.5f};
  if (one_in(t, 3)) simple.residual = one_in(t, 2) ? before : simple.result;
  if (one_in(t, 2) || !compute(t, which, IN_BANDS, &simple)) compute(t, which, IN_PIECES, &simple);
  for (int64_t at = 0; at < count; at++) {
    float expected = before[at];
    if (at % stride < t->columns) {
      expected = sums[at / stride * t->columns + at % stride];
      if (simple.bias) expected += simple.bias[at % stride];
      if (simple.residual) expected += before[at];
      expected = expected < simple.low    ? simple.low
                 : expected > simple.high ? simple.high
                                          : expected;
    }
    require(t, same(simple.result[at], expected), "a simple epilogue gives another result");
  }
}

/* Returns whether the kernel took the way that the case was made for. */
static int check(kernel which, int seed) {
  static void (*const makers[])(trial *) = {make_matmul,    make_conv,   make_winograd,
                                            make_depthwise, make_planar, make_attention};
  trial t = {.seed = seed, .random = (seed + 1) * 0x9e3779b97f4a7c15u, .channel_stride = 1};
  t.poisoned = one_in(&t, 8);
  makers[which](&t);
  t.group_width = which == CONV ? t.conv.output_channels
                                : which == ATTENTION ? t.attention.value_depth : t.columns;
  const float *serial = compute(&t, which, AT_ONCE, NULL);
  const float *parallel = compute(&t, which, IN_PIECES, NULL);
  const float *banded = compute(&t, which, IN_BANDS, NULL);
  check_smaller_scratch(&t, which);
  if (which <= DEPTHWISE) check_simple(&t, which, serial);
  /* The rounding of a score is an error in an exponent. */
  double tolerance = which == ATTENTION ? 1e-5 : 2e-6;
  for (int64_t i = 0; i < t.rows * t.columns; i++) {
    require(&t, same(serial[i], parallel[i]), "the result depends on the threads or the cache");
    require(&t, !banded || same(serial[i], banded[i]), "the result depends on the bands");
    double expected = t.expected[i];
    int close = isfinite(expected) ? fabs(serial[i] - expected) <= tolerance * t.magnitude[i]
                                   : same(serial[i], expected);
    if (!close) printf("element %ld is %.9g, not %.9g\n", (long)i, serial[i], expected);
    require(&t, close, "the result is wrong");
  }
  while (t.owned_count > 0) free(t.owned[--t.owned_count]);
  return t.took_its_way;
}

int main(int count, char **arguments) {
  static const char *const names[] = {"matmul",    "conv",   "winograd",
                                      "depthwise", "planar", "attention"};
  for (kernel which = MATMUL; count == 4 && which <= ATTENTION; which++) {
    if (strcmp(arguments[1], names[which]) != 0) continue;
    int trials = atoi(arguments[3]);
    for (int seed = atoi(arguments[2]), passed = 0; passed < trials; seed++)
      passed += check(which, seed);
    printf("%d passed\n", trials);
    return 0;
  }
  return 2;
}
