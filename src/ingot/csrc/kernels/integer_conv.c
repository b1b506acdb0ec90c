/* Convolution of bytes. Four channels are a word, and on words it is the convolution of conv.c. */
#include "conv.h"

#if !IG_NO_VECTORS

typedef struct {
  ig_conv_shape in_words;
  ig_scaling scaling;
  ig_implicit_gemm implicit;
} room;

static ig_gemm *as_gemm(const ig_integer_conv_shape *shape, room *own) {
  const ig_conv_axis *axes = shape->axes;
  int64_t channels = shape->input_channels / 4;
  int64_t depth = ig_count_taps(axes) * channels;
  own->in_words = (ig_conv_shape){
      .batch = shape->batch,
      .batch_stride = shape->batch_stride / 4,
      .axes = {axes[0], axes[1], axes[2]},
      .groups = shape->groups,
      .input_channels = channels,
      .output_channels = shape->output_channels,
      .filter = {.dtype = IG_FULL_IF(shape->is_full, IG_BYTES),
                 .packed = 1,
                 .batch_stride = {depth * ig_round_up(shape->output_channels, IG_PANEL)}}};
  for (int a = 0; a < 3; a++) own->in_words.axes[a].input_stride /= 4;
  ig_gemm *gemm = ig_conv_as_gemm(&own->in_words, &own->implicit);
  own->scaling.group_rows = 0;
  gemm->scaling = &own->scaling;
  return gemm;
}

static ig_gemm *prepare(const ig_integer_conv_shape *shape, const uint8_t *input,
                        const ig_scaling scaling, const uint8_t *border, room *own) {
  ig_gemm *gemm = as_gemm(shape, own);
  own->scaling = scaling;
  own->implicit.left.border = (const void *)border;
  own->implicit.left.origin = (const void *)input;
  return gemm;
}

void ig_integer_conv_divide(const ig_integer_conv_shape *shape, const ig_cpu *cpu, ig_work *work) {
  room own;
  ig_gemm_divide(as_gemm(shape, &own), cpu, work);
}

void ig_integer_conv(const ig_integer_conv_shape *shape, const uint8_t *input, const int8_t *filter,
                     const float *scales, const float *biases, const int32_t *totals,
                     const uint8_t *border, ig_epilogue *epilogue, const ig_call *call,
                     int64_t begin, int64_t end, void *scratch) {
  room own;
  ig_gemm *gemm = prepare(shape, input, (ig_scaling){scales, biases, totals, 0, 0}, border, &own);
  ig_gemm_run(gemm, (const void *)input, filter, epilogue, call, begin, end, scratch);
}

void ig_integer_conv_band(const ig_integer_conv_shape *shape, const uint8_t *input,
                          const int8_t *filter, const float *scales, const float *biases,
                          const int32_t *totals, const uint8_t *border, ig_epilogue *epilogue,
                          const ig_call *call, int64_t first_row, int64_t end_row, void *scratch) {
  room own;
  ig_gemm *gemm = prepare(shape, input, (ig_scaling){scales, biases, totals, 0, 0}, border, &own);
  ig_gemm_band(gemm, (const void *)input, filter, epilogue, call, first_row, end_row, scratch);
}

#endif
