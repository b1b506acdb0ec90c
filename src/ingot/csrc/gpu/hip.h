/* The HIP dialect. */
#if defined(__HIPCC__) && !defined(__HIPCC_RTC__)
#include <hip/hip_runtime.h>
#endif

#include <stdint.h>

#define IG_LIBM_H /* Skips libm.h, whose functions are built in here. */

#ifdef __HIP__

#pragma clang force_cuda_host_device begin

#define memcpy __builtin_memcpy

#ifndef INFINITY
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#endif

#define IG_HAS_FLOAT16

static inline float ig_from_float16(uint16_t code) { return __builtin_bit_cast(_Float16, code); }

static inline uint16_t ig_to_float16(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }

#endif

static inline unsigned ig_exchange(unsigned word, int distance) {
  return __shfl_xor(word, distance);
}
