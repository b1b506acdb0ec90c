/* What CUDA and HIP build in, for a host's C++ compiler. Include it before a kernel. */
#ifndef EMULATOR_H
#define EMULATOR_H

typedef struct {
  unsigned x, y, z;
} dim3;

#ifdef __cplusplus
extern "C" {
#endif

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(void);
unsigned __shfl_xor(unsigned word, int distance);
/* Lets another warp run, as if it had come between a read and an atomic update. */
void emulate_delay(void);

typedef void emulated_kernel(void **parameters);
/* Gives NULL, or what the kernel did wrong. */
const char *emulate(emulated_kernel *kernel, const dim3 *shape, int warp, void **parameters);

#ifdef __cplusplus
#include "libm.h"
}

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
#define memcpy __builtin_memcpy

typedef __SIZE_TYPE__ size_t;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

static inline unsigned __shfl_xor_sync(unsigned mask, unsigned word, int distance) {
  if (mask != 0xffffffff || IG_WARP != 32) __builtin_trap();
  return __shfl_xor(word, distance);
}

template <class T> static T atomicAdd(T *place, T value) {
  const T old = *place;
  *place = old + value;
  return old;
}

template <class T> static T atomicCAS(T *place, T expected, T value) {
  emulate_delay();
  const T old = *place;
  if (old == expected) *place = value;
  return old;
}

/* Braces take their elements in order, so each parameter gets its own argument. */
template <class... Parameters> static void unpack(void (*kernel)(Parameters...), void **given) {
  struct call {
    call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  } in_order{kernel, *(Parameters *)*given++...};
}

#define EMULATE(kernel) \
  extern "C" void emulated_##kernel(void **parameters) { unpack(kernel, parameters); }

#endif
#endif
