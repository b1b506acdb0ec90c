/* 3 by 3 convolution by Winograd's algorithm, or by `ig_conv` where that should be faster. */
#pragma once

#include "conv.h"

/* The convolution must be two-dimensional, with one group, and steps and dilations of 1. */
typedef ig_conv_shape ig_winograd_shape;

#define ig_winograd_divide IG_LINK_NAME(winograd_divide)
void ig_winograd_divide(const ig_winograd_shape *shape, int threads, ig_work *work);

#define ig_winograd IG_LINK_NAME(winograd)
void ig_winograd(const ig_winograd_shape *shape, const float *input, const void *filter,
                 ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                 void *scratch);
