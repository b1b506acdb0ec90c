/* Times the hot kernels on one thread, against the core's measured multiply-add peak.

   `python -m benchmarks.kernels [TEXT]` runs the cases whose name holds TEXT.
   As in a model, weights are never in the cache: each call takes the next ones from a large pool.
   The epilogue adds a bias, stores the tile and prefetches the place of the next. Each figure is
   the best of many calls. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "tiles.h"

#define POOL_SIZE (48 << 20)
#define TENSOR_SIZE (4 << 20)
/* A shared machine has slow spells, so each case is timed in several passes over them all. */
#define PASSES 8
#define SECONDS_IN_A_PASS 0.01
#define MOST_CASES 256

typedef struct {
  const char *wanted;
  float *pool, *input, *output, *bias;
  void *scratch;
  int pass, count;
  int64_t offset;
  double peak, best[MOST_CASES];
} bench;

typedef struct {
  enum { MATMUL, CONV, DEPTHWISE, ATTENTION } kind;
  const void *shape;
  int64_t weights, columns; /* Floats of the pool that a call reads; the result's columns. */
  double products;
} problem;

/* Not the thread's own clock: in a virtual machine, that sometimes runs short. */
static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Multiply-adds per second. */
static double measure_peak(void) {
  enum { CHAINS = 12, STEPS = 10000 };
  volatile float seed = 0.5f;
  double best = 1e9;
  for (int round = 0; round < 3; round++) {
    ig_vec sums[CHAINS], factor = ig_splat(seed);
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) sums[i] = ig_splat(seed);
    double start = now();
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
      for (int i = 0; i < CHAINS; i++) sums[i] = ig_fma(sums[i], factor, factor);
    }
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) seed = ig_sum_lanes(sums[i]) * 0.5f / IG_LANES;
    double time = now() - start;
    if (time < best) best = time;
  }
  return (double)CHAINS * STEPS * IG_LANES / best;
}

static void store_tile(const ig_call *call, const float *tile, int64_t stride, int64_t row,
                       int64_t rows, int64_t column, int64_t columns) {
  const float *bias = (const float *)call->operands[0] + column;
  int64_t width = call->sizes[0];
  float *to = (float *)call->operands[1] + row * width + column;
  for (int64_t r = 0; r < rows; r++, to += width, tile += stride) {
    int64_t c = 0;
    for (; c + IG_LANES <= columns; c += IG_LANES) {
      __builtin_prefetch((const void *)((uintptr_t)(to + c) + rows * width * sizeof(float)), 1);
      ig_store(to + c, ig_load(tile + c) + ig_load(bias + c));
    }
    int rest = columns - c;
    if (rest)
      ig_store_first(to + c, ig_load_first(tile + c, rest) + ig_load_first(bias + c, rest), rest);
  }
}

static void run_once(bench *b, const problem *p, const ig_call *call, const float *weights) {
  int64_t units = call->work->units;
  if (p->kind == MATMUL) {
    ig_matmul(p->shape, b->input, weights, store_tile, call, 0, units, b->scratch);
  } else if (p->kind == CONV) {
    ig_conv(p->shape, b->input, weights, store_tile, call, 0, units, b->scratch);
  } else if (p->kind == DEPTHWISE) {
    ig_depthwise(p->shape, b->input, weights, store_tile, call, 0, units, b->scratch);
  } else {
    ig_attention(p->shape, b->input, b->input + p->columns, b->input + 2 * p->columns, b->bias,
                 store_tile, call, 0, units, b->scratch);
  }
}

static void report(bench *b, const char *name, problem p) {
  if (!strstr(name, b->wanted)) return;
  ig_work work;
  ig_cpu cpu = {1, sysconf(_SC_LEVEL2_CACHE_SIZE)};
  if (p.kind == MATMUL) ig_matmul_divide(p.shape, &cpu, &work);
  if (p.kind == CONV) ig_conv_divide(p.shape, &cpu, &work);
  if (p.kind == DEPTHWISE) ig_depthwise_divide(p.shape, &cpu, &work);
  if (p.kind == ATTENTION) ig_attention_divide(p.shape, &cpu, &work);
  ig_call call = {.operands = (void *[]){b->bias, b->output}, .sizes = &p.columns, .work = &work};
  /* Tiny products belong to small models and recurrent loops, whose weights stay in the cache. */
  int tiny = p.products < 1e6 && p.weights < 1 << 15, repeats = tiny ? 100 : 1;
  int64_t step = tiny ? 0 : (p.weights + 1023) / 1024 * 1024;
  double *best = &b->best[b->count++], stop = now() + SECONDS_IN_A_PASS;
  do {
    if (b->offset + p.weights > POOL_SIZE) b->offset = 0;
    double start = now();
    for (int i = 0; i < repeats; i++) run_once(b, &p, &call, b->pool + b->offset);
    b->offset += step;
    double time = (now() - start) / repeats;
    if (*best == 0 || time < *best) *best = time;
  } while (now() < stop);
  double rate = measure_peak();
  if (rate > b->peak) b->peak = rate;
  if (b->pass < PASSES - 1) return;
  printf("%-44s %10.3f us %6.1f GFLOP/s %4.0f%% %6.1f GB/s of weights\n", name, *best * 1e6,
         2e-9 * p.products / *best, 100 * p.products / *best / b->peak, 4e-9 * p.weights / *best);
}

typedef enum { PACKED, BFLOAT16, ROW_MAJOR, TRANSPOSED, LEFT_TRANSPOSED } layout;

static void matmul(bench *b, layout how, int rows, int depth, int columns) {
  static const char *const names[] = {"packed", "bfloat16", "row-major", "transposed",
                                      "left-turned"};
  ig_matrix left = {.dtype = IG_FLOAT32, .row_stride = depth, .column_stride = 1};
  ig_matrix right = {.dtype = how == BFLOAT16 ? IG_BFLOAT16 : IG_FLOAT32,
                     .packed = how == PACKED || how == BFLOAT16,
                     .row_stride = columns,
                     .column_stride = 1};
  if (how == TRANSPOSED) right.row_stride = 1, right.column_stride = depth;
  if (how == LEFT_TRANSPOSED) left.row_stride = 1, left.column_stride = rows;
  ig_matmul_shape shape = {{1, 1}, rows, depth, columns, left, right};
  char name[64];
  snprintf(name, sizeof name, "matmul %s %dx%dx%d", names[how], rows, depth, columns);
  int64_t padded = (columns + IG_PANEL - 1) / IG_PANEL * IG_PANEL;
  int64_t weights = depth * padded / (how == BFLOAT16 ? 2 : 1);
  report(b, name, (problem){MATMUL, &shape, weights, columns, (double)rows * depth * columns});
}

static ig_conv_axis axis(int size, int stride, int taps, int step) {
  int padding = taps == step ? 0 : (taps - 1) / 2;
  int output = (size + 2 * padding - taps) / step + 1;
  return (ig_conv_axis){size, output, stride, taps, step, 1, padding};
}

/* With `outputs` 0, the convolution is depthwise. */
static void conv(bench *b, int height, int width, int inputs, int outputs, int taps_y,
                 int taps_x, int step) {
  ig_conv_axis z = axis(1, 0, 1, 1), y = axis(height, width * inputs, taps_y, step);
  ig_conv_axis x = axis(width, inputs, taps_x, step);
  ig_conv_shape full = {1, 0, {z, y, x}, 1, inputs, outputs, {IG_FLOAT32, 1, {0, 0}, 0, 0}};
  ig_depthwise_shape depthwise = {1, 0, {z, y, x}, inputs, 1};
  int64_t weights = (int64_t)taps_y * taps_x * inputs * (outputs ? outputs : 1);
  double products = (double)weights * y.output * x.output;
  char name[64];
  snprintf(name, sizeof name, "%s %dx%dx%d to %d, %dx%d/%d", outputs ? "conv" : "depthwise", height,
           width, inputs, outputs ? outputs : inputs, taps_y, taps_x, step);
  if (outputs) report(b, name, (problem){CONV, &full, weights, outputs, products});
  else report(b, name, (problem){DEPTHWISE, &depthwise, weights, inputs, products});
}

static void grouped_conv(bench *b, int size, int groups, int channels) {
  int all = groups * channels, each = 9 * channels * ((channels + IG_PANEL - 1) & -IG_PANEL);
  ig_conv_axis z = axis(1, 0, 1, 1), y = axis(size, size * all, 3, 1), x = axis(size, all, 3, 1);
  ig_conv_shape shape = {1, 0, {z, y, x}, groups, channels, channels,
                         {IG_FLOAT32, 1, {each, 0}, 0, 0}};
  char name[64];
  snprintf(name, sizeof name, "conv %dx%dx%d in %d groups, 3x3/1", size, size, all, groups);
  report(b, name, (problem){CONV, &shape, groups * each, all, 9.0 * size * size * all * channels});
}

/* Query, key and value lie side by side, as one projection leaves them. */
static void attention(bench *b, int heads, int queries, int keys, int depth, int causal,
                      int mask) {
  ig_head_strides strides = {0, depth, 3 * heads * depth};
  ig_attention_shape shape = {1, heads, heads, queries, keys, depth, depth, strides, strides,
                              strides, {0, 0, keys}, mask, causal, 0.125f};
  char name[64];
  snprintf(name, sizeof name, "attention %d heads %dx%dx%d%s%s", heads, queries, keys, depth,
           causal ? " causal" : "", mask ? " masked" : "");
  double products = 2.0 * heads * queries * keys * depth / (causal ? 2 : 1);
  report(b, name, (problem){ATTENTION, &shape, 0, heads * depth, products});
}

static float *random_floats(int64_t count) {
  float *data = aligned_alloc(2 << 20, count * sizeof(float));
  if (!data) exit(1);
  madvise(data, count * sizeof(float), MADV_HUGEPAGE); /* As a model's memory is. */
  for (int64_t i = 0; i < count; i++) data[i] = (int32_t)(i * 2654435761u) * 0x1p-31f;
  return data;
}

static void run_cases(bench *b) {
  static const int products[][3] = {
      {128, 384, 384},  {128, 384, 1536}, {128, 1536, 384}, {197, 768, 768},   {197, 768, 3072},
      {197, 3072, 768}, {64, 768, 2304},  {64, 3072, 768},  {64, 768, 50257},  {1500, 384, 1536},
      {64, 128, 512},   {125, 64, 64},    {16, 768, 3072},  {4, 768, 3072},    {1, 768, 3072},
      {1, 128, 128},    {1, 32, 96},      {4096, 256, 16},  {1024, 1024, 1024}};
  for (layout how = PACKED; how <= LEFT_TRANSPOSED; how++)
    for (size_t i = 0; i < sizeof products / sizeof *products; i++)
      matmul(b, how, products[i][0], products[i][1], products[i][2]);

  /* Size, input channels, output channels, taps, step. */
  static const int squares[][5] = {
      {224, 3, 64, 7, 2},    {56, 64, 64, 1, 1},     {56, 64, 64, 3, 1},    {56, 64, 256, 1, 1},
      {56, 256, 64, 1, 1},   {56, 256, 128, 1, 1},   {56, 128, 128, 3, 2},  {56, 256, 512, 1, 2},
      {28, 128, 512, 1, 1},  {28, 512, 128, 1, 1},   {28, 128, 128, 3, 1},  {28, 512, 256, 1, 1},
      {28, 256, 256, 3, 2},  {28, 512, 1024, 1, 2},  {14, 256, 1024, 1, 1}, {14, 1024, 256, 1, 1},
      {14, 256, 256, 3, 1},  {14, 1024, 512, 1, 1},  {14, 512, 512, 3, 2},  {14, 1024, 2048, 1, 2},
      {7, 512, 2048, 1, 1},  {7, 2048, 512, 1, 1},   {7, 512, 512, 3, 1},   {224, 3, 768, 16, 16},
      {224, 3, 32, 3, 2},    {112, 16, 16, 3, 1},    {112, 16, 96, 1, 1},   {112, 32, 0, 3, 1},
      {112, 96, 0, 3, 2},    {14, 384, 0, 3, 1},     {28, 240, 0, 5, 1},    {56, 96, 0, 7, 1},
      {56, 144, 0, 3, 1},    {7, 960, 0, 3, 1},      {56, 24, 144, 1, 1},   {56, 144, 24, 1, 1},
      {128, 32, 32, 3, 1},   {96, 32, 64, 3, 2},     {48, 64, 128, 3, 2},   {192, 16, 32, 3, 2}};
  for (size_t i = 0; i < sizeof squares / sizeof *squares; i++) {
    const int *s = squares[i];
    conv(b, s[0], s[0], s[1], s[2], s[3], s[3], s[4]);
  }
  grouped_conv(b, 14, 32, 16);
  conv(b, 49, 10, 1, 64, 10, 4, 2);
  conv(b, 1, 3000, 80, 384, 1, 3, 1);
  conv(b, 1, 1199, 512, 512, 1, 3, 2);
  conv(b, 25, 5, 64, 0, 3, 3, 1);

  attention(b, 12, 128, 128, 32, 0, IG_MASK_NONE);
  attention(b, 12, 128, 128, 32, 0, IG_MASK_ADDED);
  attention(b, 12, 197, 197, 64, 0, IG_MASK_NONE);
  attention(b, 12, 64, 64, 64, 1, IG_MASK_NONE);
  attention(b, 12, 1024, 1024, 64, 1, IG_MASK_NONE);
  attention(b, 6, 1500, 1500, 64, 0, IG_MASK_NONE);
  attention(b, 192, 49, 49, 32, 0, IG_MASK_NONE);
  attention(b, 12, 1, 512, 64, 0, IG_MASK_NONE);
}

int main(int count, char **arguments) {
  bench b = {.wanted = count > 1 ? arguments[1] : "",
             .pool = random_floats(POOL_SIZE),
             .input = random_floats(TENSOR_SIZE),
             .output = random_floats(TENSOR_SIZE),
             .bias = random_floats(TENSOR_SIZE),
             .scratch = random_floats(TENSOR_SIZE)};
  for (; b.pass < PASSES; b.pass++, b.count = 0) run_cases(&b);
  return 0;
}
