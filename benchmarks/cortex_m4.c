/* A bare Cortex-M4 that runs a build's example.c once, and reports through semihosting: a status,
   the timer's ticks for a known loop and for the run, the bytes of stack, the outputs, and the
   error of a bad call. */
#include <stdint.h>

#include "case.h"
#include "model.h"

ingot_status example_start(const void *file, size_t size, ingot_error *error);
ingot_status example_run(const ingot_tensor *inputs, int input_count, const ingot_tensor *outputs,
                         int output_count, ingot_error *error);

extern uint32_t data_start[], data_end[], data_load[], bss_end[], stack_top[];

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define TIMER REGISTER(0xe000e018)
#define PAINT 0xdeadbeef

static void ask_host(int request, const void *argument) {
  register int r0 __asm__("r0") = request;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void report(uint32_t word) {
  char text[10] = {[8] = '\n'};
  for (int digit = 7; digit >= 0; digit--, word >>= 4) text[digit] = "0123456789abcdef"[word & 15];
  ask_host(4, text);
}

static union {
  float value;
  uint32_t bits;
} output_data[OUTPUT_COUNT];
static const ingot_tensor input = {(void *)input_data, INGOT_FLOAT32, INPUT_SHAPE};
static const ingot_tensor output = {output_data, INGOT_FLOAT32, OUTPUT_SHAPE};

static __attribute__((noinline)) void call_badly(void) {
  ingot_tensor bad = input;
  ingot_error error;
  bad.shape[0] = -7;
  if (example_run(&bad, 1, &output, 1, &error)) ask_host(4, error.message);
}

static __attribute__((noinline)) void measure(void) {
  uint32_t status = example_start(model_ingot, model_ingot_size, NULL), rounds = LOOP_ROUNDS;
  if (!status) status = example_run(&input, 1, &output, 1, NULL); /* This one binds the sizes. */
  uint32_t first = TIMER;
  __asm__ volatile("1: subs %0, #1\n\tbne 1b" : "+r"(rounds) : : "cc");
  uint32_t second = TIMER;
  if (!status) status = example_run(&input, 1, &output, 1, NULL);
  uint32_t third = TIMER, *untouched = bss_end;
  while (*untouched == PAINT) untouched++;
  report(status), report(first - second), report(second - third);
  report((stack_top - untouched) * sizeof *untouched);
  for (int at = 0; at < OUTPUT_COUNT; at++) report(output_data[at].bits);
}

void start(void) {
  REGISTER(0xe000ed88) |= 0xf << 20; /* Turns the FPU on. */
  REGISTER(0xe000e014) = 0xffffff, REGISTER(0xe000e010) = 5;
  volatile uint32_t *at = data_start;
  for (uint32_t *from = data_load; at < data_end;) *at++ = *from++;
  while (at < bss_end) *at++ = 0;
  while (at < stack_top - 16) *at++ = PAINT;
  measure();
  call_badly();
  ask_host(0x18, (void *)0x20026);
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, start};
