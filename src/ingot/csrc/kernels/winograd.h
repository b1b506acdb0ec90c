/* Convolution with 3 taps by Winograd's method, which `ig_conv` takes where it should be faster. */
#pragma once

#include "tiles.h"

/* A microcontroller lacks the memory for it. */
#define IG_WINOGRAD (!IG_NO_VECTORS && (IG_WINOGRAD_SQUARES || IG_WINOGRAD_LINES))

/* Replaces `work`, which is that of the plain method, if Winograd's applies and is cheaper. */
#define ig_winograd_consider IG_TYPED_LINK_NAME(winograd_consider)
void ig_winograd_consider(const ig_conv_shape *shape, const ig_cpu *cpu, ig_work *work);

#define ig_winograd IG_TYPED_LINK_NAME(winograd)
void ig_winograd(const ig_conv_shape *shape, const ig_real *input, const void *filter,
                 ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                 void *scratch);
