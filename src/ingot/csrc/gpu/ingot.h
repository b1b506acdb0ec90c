/* What the CUDA of an ingot.Library can use. It is included before the library's first line. */
#ifndef IG_INGOT_H
#define IG_INGOT_H

#include "dialect.h"

#include "types.h"

/* The number of a tensor's elements. */
static inline int64_t ingot_count(const ingot_tensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
  return count;
}

/* The number of this thread, in a grid of one axis. */
static inline int64_t ingot_thread() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }

#endif
