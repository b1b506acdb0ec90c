/* The generic depthwise convolution. Its sizes are the result's width, then its shape's fields. */
#include "depthwise.h"
#include "generic_hot.h"

enum { CHANNELS = IG_IMAGE_SIZES, GROUP, SIZES };

static ig_depthwise_shape shape_of(const int64_t *sizes) {
  return (ig_depthwise_shape){IG_IMAGE_OF(sizes), .channels = sizes[CHANNELS],
                              .group = sizes[GROUP]};
}

int IG_LINK_NAME(check_depthwise)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  if (count != SIZES) return 0;
  int64_t channels = sizes[CHANNELS], group = sizes[GROUP];
  if (sizes[0] != channels || group < 1 || group > 8 || 8 % group || channels % group) return 0;
  int64_t taps = ig_touch_images(checker, sizes, channels, group);
  return taps && ig_touch_dense(checker, IG_FLOAT32, IG_READS, taps * group * channels);
}

IG_HOT_KERNEL(depthwise, ig_depthwise_divide, ig_depthwise, operands[1], operands[2]);
