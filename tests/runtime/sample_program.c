/* A hand-written stand-in for generated code, with one entry point for each thing to test. */
#include <string.h>

#include "program.h"

#include "sample.h"

enum { ROWS, COUNT };

static void by_rows(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  *work = (ig_work){.units = sizes[ROWS], .cost = sizes[ROWS] * 50, .scratch = 4 * sizeof(float)};
}

static void by_count(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  *work = (ig_work){.units = sizes[COUNT], .cost = sizes[COUNT] * 50};
}

static int multiply(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  const float *x = call->operands[0], *weight = call->operands[1];
  float *y = call->operands[2], *row = scratch;
  for (int64_t i = begin; i < end; i++) {
    for (int j = 0; j < 4; j++) row[j] = x[i * 4 + j] * weight[j];
    memcpy(y + i * 4, row, 4 * sizeof(float));
  }
  return 0;
}

static int add_bias(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  const float *x = call->operands[0];
  float *y = call->operands[1];
  (void)scratch;
  for (int64_t i = begin * 4; i < end * 4; i++) y[i] = x[i] + BIAS;
  return 0;
}

static int gather(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  const int64_t *index = call->operands[0];
  const float *table = call->operands[1];
  float *y = call->operands[2];
  (void)scratch;
  for (int64_t i = begin; i < end; i++) {
    if (index[i] < 0 || index[i] >= 4) return ig_fail(call, IG_FAULT_INDEX, index[i], 4);
    y[i] = table[index[i]];
  }
  return 0;
}

static const ig_kernel multiply_kernel = {by_rows, multiply}, bias_kernel = {by_rows, add_bias},
                       gather_kernel = {by_count, gather};
static const ig_kernel *const kernels[] = {&multiply_kernel, &bias_kernel, &gather_kernel};

static const char *always_fine(const int64_t *sizes) { return (void)sizes, NULL; }
static int64_t no_arena(const int64_t *sizes, int kernel) {
  return (void)kernel, (void)sizes, 0;
}

/* forward(x[rows, 4]) = x * weight + BIAS */
static const ig_port forward_ports[] = {{"x", IG_FLOAT32, 2, 0}, {"y", IG_FLOAT32, 2, 0}};
static const ig_symbol forward_symbols[] = {{"rows", ROWS, 0, 0, 1, 0, 0, 100000}};
static void forward_shapes(const int64_t *sizes, int64_t *dims) {
  dims[0] = dims[2] = sizes[ROWS];
  dims[1] = dims[3] = 4;
}
static int64_t forward_arena(const int64_t *sizes, int kernel) {
  return (void)kernel, sizes[ROWS] * 16;
}
static int forward(ig_run *run) {
  return ig_launch(run, 0, (void *[]){run->ports[0], run->weights, run->arena}, NULL) ||
         ig_launch(run, 1, (void *[]){run->arena, run->ports[1]}, NULL);
}

/* lookup(index[count]) = weight[index]. The arena is never used: it is there to overflow. */
static const ig_port lookup_ports[] = {{"index", IG_INT64, 1, 0}, {"found", IG_FLOAT32, 1, 0}};
static const ig_symbol lookup_symbols[] = {{"count", COUNT, 0, 0, 1, 0, 1, INT64_MAX}};
static void lookup_shapes(const int64_t *sizes, int64_t *dims) { dims[0] = dims[1] = sizes[COUNT]; }
static int64_t lookup_arena(const int64_t *sizes, int kernel) {
  return (void)kernel, sizes[COUNT] * sizes[COUNT];
}
static int lookup(ig_run *run) {
  return ig_launch(run, 2, (void *[]){run->ports[0], run->weights, run->ports[1]},
                   "aten.index at sample.py:7");
}

/* bump(target[2 * pairs + 1], step[the same]): target += step, for pairs other than 3. */
static const ig_port bump_ports[] = {{"target", IG_FLOAT32, 1, 1}, {"step", IG_FLOAT32, 1, 0}};
static const ig_symbol bump_symbols[] = {{"pairs", COUNT, 0, 0, 2, 1, 1, 8}};
static const char *bump_violated(const int64_t *sizes) {
  return sizes[COUNT] == 3 ? "pairs != 3" : NULL;
}
static void bump_shapes(const int64_t *sizes, int64_t *dims) {
  dims[0] = dims[1] = 2 * sizes[COUNT] + 1;
}
static int bump(ig_run *run) {
  for (int64_t i = 0; i < 2 * run->sizes[COUNT] + 1; i++)
    ((float *)run->ports[0])[i] += ((const float *)run->ports[1])[i];
  return 0;
}

/* tally(n) adds 100 / n to a total, which starts at 5 and lives in the state if there is one. */
static const ig_port tally_ports[] = {{"n", IG_INT64, 0, 0}, {"total", IG_INT64, 0, 0}};
static void no_shapes(const int64_t *sizes, int64_t *dims) { (void)sizes, (void)dims; }
static int tally(ig_run *run) {
  int64_t n = *(const int64_t *)run->ports[0], local[2] = {5, 0};
  volatile int64_t *state = STATE_BYTES ? (int64_t *)run->state : local;
  if (!n) return ig_fail(&(ig_call){.origin = "aten.div", .run = run}, IG_FAULT_DIVISION, 0, 0);
  /* One at a time, so that callers who overlap would lose counts. */
  for (int64_t i = 0; i < 100 / n; i++) state[1]++;
  *(int64_t *)run->ports[1] = state[0] + state[1];
  return 0;
}

/* halves() gives two bfloat16 values, and swap(h[2]) exchanges them. */
static const ig_port half_ports[] = {{"h", IG_BFLOAT16, 1, 0}, {"out", IG_BFLOAT16, 1, 0}};
static void halves_shapes(const int64_t *sizes, int64_t *dims) { (void)sizes, dims[0] = 2; }
static void swap_shapes(const int64_t *sizes, int64_t *dims) { (void)sizes, dims[0] = dims[1] = 2; }
static int halves(ig_run *run) { return memcpy(run->ports[0], (uint16_t[]){0x3FC0, 0xC000}, 4), 0; }
static int swap(ig_run *run) {
  const uint16_t *h = run->ports[0];
  return memcpy(run->ports[1], (uint16_t[]){h[1], h[0]}, 4), 0;
}

static const ig_entry entries[] = {
    {"forward", 1, 1, 1, 2, forward_ports, forward_symbols, kernels, always_fine, forward_shapes,
     forward_arena, forward, NULL, NULL},
    {"lookup", 1, 1, 1, 3, lookup_ports, lookup_symbols, kernels, always_fine, lookup_shapes,
     lookup_arena, lookup, NULL, NULL},
    {"bump", 2, 0, 1, 0, bump_ports, bump_symbols, NULL, bump_violated, bump_shapes, no_arena,
     bump, NULL, NULL},
    {"tally", 1, 1, 0, 0, tally_ports, NULL, NULL, always_fine, no_shapes, no_arena, tally,
     NULL, NULL},
    {"halves", 0, 1, 0, 0, half_ports + 1, NULL, NULL, always_fine, halves_shapes, no_arena,
     halves, NULL, NULL},
    {"swap", 1, 1, 0, 0, half_ports, NULL, NULL, always_fine, swap_shapes, no_arena, swap,
     NULL, NULL},
};

const ig_program ig_compiled = {{PLAN}, 16, STATE_BYTES, -1, 2, 6, entries, 0, NULL};
