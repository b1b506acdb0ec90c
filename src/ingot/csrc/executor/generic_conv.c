/* The generic convolution. Its sizes are the result's width, then the fields of its shape. */
#include "generic_hot.h"
#include "winograd.h"

enum { GROUPS = IG_IMAGE_SIZES, INPUTS, OUTPUTS, FILTER, SIZES = FILTER + IG_MATRIX_SIZES };

static ig_conv_shape shape_of(const int64_t *sizes) {
  return (ig_conv_shape){IG_IMAGE_OF(sizes), .groups = sizes[GROUPS],
                         .input_channels = sizes[INPUTS], .output_channels = sizes[OUTPUTS],
                         .filter = ig_matrix_of(sizes + FILTER)};
}

int IG_LINK_NAME(check_conv)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  if (count != SIZES || sizes[GROUPS] < 1 || sizes[0] != IG_POINTS(sizes[GROUPS], sizes[OUTPUTS]))
    return 0;
  int64_t channels = IG_POINTS(sizes[GROUPS], sizes[INPUTS]);
  int64_t taps = ig_touch_images(checker, sizes, channels, sizes[INPUTS]);
  return taps && ig_touch_right(checker, sizes + FILTER, sizes[GROUPS], 1, taps * sizes[INPUTS],
                                sizes[OUTPUTS]);
}

/* Whether Winograd's algorithm applies. For a static build, the compiler decides this. */
static int may_suit_winograd(const ig_conv_shape *shape) {
  const ig_conv_axis *plane = shape->axes;
  int suits = shape->groups == 1 && shape->input_channels >= IG_PANEL &&
              shape->output_channels >= IG_PANEL && plane->input == 1 && plane->output == 1 &&
              plane->taps == 1 && plane->padding == 0;
  for (const ig_conv_axis *axis = plane + 1; axis < plane + 3; axis++)
    suits &= axis->taps == 3 && axis->step == 1 && axis->dilation == 1;
  return suits;
}

IG_HOT_KERNEL(conv, (may_suit_winograd(&shape) ? ig_winograd_divide : ig_conv_divide), ig_winograd,
              operands[1], operands[2]);
