/* The CUDA dialect. NVRTC is told to treat every function as a __device__ function. */
#include <stdint.h>

#define IG_LIBM_H /* Skips libm.h, whose functions are built in here. */

static inline unsigned ig_exchange(unsigned word, int distance) {
  return __shfl_xor_sync(0xffffffff, word, distance);
}

#ifdef __CUDACC_RTC__

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define __builtin_inff() INFINITY
#define __builtin_nanf(text) NAN
#define __builtin_memcpy memcpy
#define __builtin_fabs fabs
#define __builtin_fabsf fabsf
#define __builtin_floor floor
#define __builtin_floorf floorf
#define __builtin_fmod fmod
#define __builtin_fmodf fmodf
#define __builtin_copysign(size, sign) copysign((double)(size), sign)
#define __builtin_copysignf copysignf

#define IG_HAS_FLOAT16

static inline float ig_from_float16(uint16_t code) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
  return x;
}

static inline uint16_t ig_to_float16(float x) {
  uint16_t code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
}

#if __CUDA_ARCH__ >= 800
#define IG_HAS_BFLOAT16

static inline uint16_t ig_to_bfloat16(float x) {
  uint16_t code;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
}
#endif

#endif
