/* A thread's floating-point mode: how it rounds, and whether it flushes subnormals to zero. */
#pragma once

#include <stdint.h>

typedef uintptr_t ig_float_mode;

#if defined(__SSE__)

static inline ig_float_mode ig_get_float_mode(void) {
  const unsigned exception_flags = 0x3F; /* Status bits, which control nothing. */
  return __builtin_ia32_stmxcsr() & ~exception_flags;
}
static inline void ig_set_float_mode(ig_float_mode mode) { __builtin_ia32_ldmxcsr(mode); }

#elif defined(__aarch64__)

static inline ig_float_mode ig_get_float_mode(void) {
  ig_float_mode mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static inline void ig_set_float_mode(ig_float_mode mode) {
  __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#elif defined(__arm__) && defined(__ARM_FP)

static inline ig_float_mode ig_get_float_mode(void) {
  ig_float_mode mode;
  __asm__ volatile("vmrs %0, fpscr" : "=r"(mode));
  return mode;
}
static inline void ig_set_float_mode(ig_float_mode mode) {
  __asm__ volatile("vmsr fpscr, %0" : : "r"(mode) : "memory");
}

#else

static inline ig_float_mode ig_get_float_mode(void) { return 0; }
static inline void ig_set_float_mode(ig_float_mode mode) { (void)mode; }

#endif
