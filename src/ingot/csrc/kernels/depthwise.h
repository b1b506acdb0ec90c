/* Convolution of each channel alone, or of narrow groups of them, in a channels-last layout. */
#pragma once

#include "conv.h"

/* As for a convolution, but the filter is a dense float32 matrix with a column for each channel
   and a row for each tap and member of a group (members vary fastest). */
typedef struct {
  int64_t batch, batch_stride;
  ig_conv_axis axes[3];
  int64_t channels, group; /* The size of a group is 1, 2, 4 or 8. */
} ig_depthwise_shape;

#define ig_depthwise_divide IG_LINK_NAME(depthwise_divide)
void ig_depthwise_divide(const ig_depthwise_shape *shape, int threads, ig_work *work);

#define ig_depthwise IG_LINK_NAME(depthwise)
void ig_depthwise(const ig_depthwise_shape *shape, const float *input, const float *filter,
                  ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                  void *scratch);
