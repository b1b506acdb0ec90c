/* Convolution in a channels-last layout, over three spatial axes; unused ones lead, with size 1. */
#pragma once

#include "matmul.h"

typedef struct {
  int64_t input, output; /* Sizes. */
  int64_t input_stride;  /* In elements. */
  int64_t taps, step, dilation; /* PyTorch's kernel size, stride and dilation. */
  int64_t padding; /* Zeros before the first element; `output` implies those after the last. */
} ig_conv_axis;

/* The input is float32 with adjacent channels. The filter is one matrix for each group,
   `filter.batch_stride[0]` apart, with a row for each tap and input channel (channels vary fastest)
   and a column for each output channel. The epilogue's rows are the output's pixels, over the whole
   batch, and its columns the output channels of all groups. */
typedef struct {
  int64_t batch, batch_stride;
  ig_conv_axis axes[3];
  int64_t groups, input_channels, output_channels; /* Channels are counted per group. */
  ig_matrix filter;
} ig_conv_shape;

#define ig_conv_divide IG_LINK_NAME(conv_divide)
void ig_conv_divide(const ig_conv_shape *shape, int threads, ig_work *work);

#define ig_conv IG_LINK_NAME(conv)
void ig_conv(const ig_conv_shape *shape, const float *input, const void *filter,
             ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end, void *scratch);
