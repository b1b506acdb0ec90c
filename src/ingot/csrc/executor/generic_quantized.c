/* The generic quantized GEMM. Its sizes are the result's width, then the fields of its shape. */
#include "generic_hot.h"
#include "quantized.h"

enum { INPUTS = IG_IMAGE_SIZES, OUTPUTS, DTYPE, SIZES };

static ig_quantized_shape shape_of(const int64_t *sizes) {
  return (ig_quantized_shape){IG_IMAGE_OF(sizes), .input_channels = sizes[INPUTS],
                              .output_channels = sizes[OUTPUTS], .dtype = sizes[DTYPE]};
}

int IG_LINK_NAME(check_quantized)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  if (count != SIZES || sizes[0] != sizes[OUTPUTS] || sizes[INPUTS] < 1 || sizes[OUTPUTS] < 1)
    return 0;
  int is_int8 = sizes[DTYPE] == IG_INT8, per_word = is_int8 ? 4 : 2;
  int64_t taps = ig_touch_images(checker, sizes, sizes[INPUTS], sizes[INPUTS]);
  if (!taps || !(is_int8 || sizes[DTYPE] == IG_BFLOAT16)) return 0;
  int64_t columns = ig_round_up(sizes[OUTPUTS], IG_PANEL);
  return ig_touch_dense(checker, is_int8 ? IG_UINT8 : IG_BFLOAT16, IG_READS,
                        IG_POINTS(columns, ig_round_up(taps * sizes[INPUTS], per_word))) &&
         (!is_int8 || ig_touch_dense(checker, IG_FLOAT32, IG_READS, columns));
}

IG_HOT_KERNEL(quantized, ig_quantized_divide, ig_quantized, operands[1], operands[2],
              shape.dtype == IG_INT8 ? operands[3] : NULL);
