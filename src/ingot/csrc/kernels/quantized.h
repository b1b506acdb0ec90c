/* GEMM and convolution with int8 or bfloat16 weights. Each call quantizes the input to match. */
#pragma once

#include "conv.h"

/* How many int8 inputs along K share a scale. Changing it changes results. */
#define IG_SCALE_GROUP 64

/* A convolution without groups; a matmul is one with a single tap. The weights are
   [panels][words][IG_PANEL] 32-bit words, each with 2 bfloat16 or 4 int8 of one column that are
   adjacent along K. An int8 is stored plus 128, and each int8 column has a scale. Weights and
   scales are padded to whole words and panels. */
typedef struct {
  int64_t batch, batch_stride;
  ig_conv_axis axes[3];
  int64_t input_channels, output_channels;
  ig_dtype dtype; /* IG_INT8 or IG_BFLOAT16. */
} ig_quantized_shape;

#define ig_quantized_divide IG_LINK_NAME(quantized_divide)
void ig_quantized_divide(const ig_quantized_shape *shape, int threads, ig_work *work);

#define ig_quantized IG_LINK_NAME(quantized)
void ig_quantized(const ig_quantized_shape *shape, const float *input, const void *weights,
                  const float *scales, ig_epilogue *epilogue, const ig_call *call, int64_t begin,
                  int64_t end, void *scratch);
