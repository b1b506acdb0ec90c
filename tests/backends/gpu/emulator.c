/* Runs a grid on one core. Each thread is a fiber, and a warp goes as far as it can before the next
   starts, so a missing barrier shows. The order of blocks, warps and threads keeps changing. */
#include "emulator.h"

#include <stddef.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 18 };
enum state { READY, DELAYED, AT_SHUFFLE, AT_BARRIER, DONE };

static struct thread {
  ucontext_t context;
  enum state state;
  unsigned word, distance;
  void *place;
} threads[MOST_THREADS], *current;

static char stacks[MOST_THREADS][STACK_BYTES];
static ucontext_t scheduler;
static emulated_kernel *running;
static void **arguments;
static unsigned turn;

dim3 threadIdx, blockIdx, blockDim, gridDim;

static void wait_as(enum state state, void *place) {
  current->state = state, current->place = place;
  swapcontext(&current->context, &scheduler);
}

void __syncthreads(void) { wait_as(AT_BARRIER, __builtin_return_address(0)); }

void emulate_delay(void) { wait_as(DELAYED, NULL); }

unsigned __shfl_xor(unsigned word, int distance) {
  current->word = word, current->distance = distance;
  wait_as(AT_SHUFFLE, __builtin_return_address(0));
  return current->word;
}

static void start(void) {
  running(arguments);
  wait_as(DONE, NULL);
}

static dim3 position(size_t number, dim3 shape) {
  return (dim3){number % shape.x, number / shape.x % shape.y, number / shape.x / shape.y};
}

static size_t in_turn(size_t number, size_t count, unsigned bit) {
  return turn >> bit & 1 ? count - 1 - number : number;
}

static int count_of(enum state state, const struct thread *first, int count) {
  int found = 0;
  for (int n = 0; n < count; n++) found += first[n].state == state;
  return found;
}

static int are_at_one_place(const struct thread *first, int count) {
  for (int n = 1; n < count; n++)
    if (first[n].state != first->state || first[n].place != first->place) return 0;
  return 1;
}

static const char *run_warp(struct thread *first, int count) {
  for (;;) {
    for (int n = 0; n < count; n++) {
      current = first + in_turn(n, count, 1);
      threadIdx = position(current - threads, blockDim);
      if (current->state <= DELAYED) swapcontext(&scheduler, &current->context);
    }
    if (count_of(DELAYED, first, count)) continue;
    if (!count_of(AT_SHUFFLE, first, count)) return NULL;
    if (!are_at_one_place(first, count)) return "only part of a warp came to a shuffle";
    unsigned words[64];
    for (int n = 0; n < count; n++) words[n] = first[n].word;
    for (int n = 0; n < count; n++) {
      if ((n ^ first[n].distance) >= (unsigned)count) return "a shuffle reached past its warp";
      first[n].word = words[n ^ first[n].distance], first[n].state = READY;
    }
  }
}

static const char *run_block(int count, int warp) {
  for (int n = 0; n < count; n++) {
    getcontext(&threads[n].context);
    threads[n].context.uc_stack = (stack_t){.ss_sp = stacks[n], .ss_size = STACK_BYTES};
    makecontext(&threads[n].context, start, 0);
  }
  for (const int warps = (count + warp - 1) / warp;;) {
    for (int n = 0; n < count; n++) threads[n].state = READY;
    for (int n = 0; n < warps; n++) {
      const int first = in_turn(n, warps, 0) * warp, left = count - first;
      const char *fault = run_warp(threads + first, left < warp ? left : warp);
      if (fault) return fault;
    }
    if (!are_at_one_place(threads, count)) return "only part of a block came to a barrier";
    if (threads->state == DONE) return NULL;
  }
}

const char *emulate(emulated_kernel *kernel, const dim3 *shape, int warp, void **parameters) {
  running = kernel, arguments = parameters, gridDim = shape[0], blockDim = shape[1];
  const size_t blocks = (size_t)gridDim.x * gridDim.y * gridDim.z;
  const size_t count = (size_t)blockDim.x * blockDim.y * blockDim.z;
  if (!blocks || !count || count > MOST_THREADS) return "no device would take this grid";
  const int is_reversed = turn >> 2 & 1;
  for (size_t n = 0; n < blocks; n++, turn++) {
    blockIdx = position(is_reversed ? blocks - 1 - n : n, gridDim);
    const char *fault = run_block(count, warp);
    if (fault) return fault;
  }
  return NULL;
}
