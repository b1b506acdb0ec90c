/* Runs an embedded build on QEMU's MPS2 AN386, a Cortex-M4, with no C library. It prints the error
   of a bad call, and then the bits of each output. case.h has the input and the sizes. */
#include "case.h"
#include "model.h"

ingot_status example_start(const void *file, size_t size, ingot_error *error);
ingot_status example_run(const ingot_tensor *inputs, int input_count, const ingot_tensor *outputs,
                         int output_count, ingot_error *error);

extern char stack_top[];

static void semihost(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void print_line(const char *text) { semihost(4, text), semihost(4, "\n"); }

static void stop(void) { semihost(0x18, (void *)0x20026); }

static __attribute__((noinline)) void run(void) {
  static uint32_t bits[OUTPUT_COUNT];
  ingot_tensor input = {input_data, INGOT_FLOAT32, INPUT_SHAPE};
  ingot_tensor output = {bits, INGOT_FLOAT32, OUTPUT_SHAPE};
  ingot_error error = {"no error"};
  if (example_start(model_ingot, model_ingot_size, &error) ||
      example_run(&input, 1, &output, 1, &error))
    return print_line(error.message);
  input.shape[0] = -7;
  example_run(&input, 1, &output, 1, &error);
  print_line(error.message);
  for (int i = 0; i < OUTPUT_COUNT; i++) {
    char digits[9] = {0};
    for (int at = 0; at < 8; at++) digits[at] = "0123456789abcdef"[bits[i] >> (28 - 4 * at) & 15];
    print_line(digits);
  }
}

void start(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* Turns the floating-point unit on. */
  __asm__ volatile("dsb\nisb");
  run();
  stop();
}

__attribute__((section(".vectors"), used))
static const void *const vectors[] = {stack_top, start, stop, stop};
