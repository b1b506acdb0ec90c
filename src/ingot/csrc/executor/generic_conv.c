/* Convolution on sizes from a plan: the width, and then the fields of its shape in order. */
#include "generic_library.h"
#include "winograd.h"

enum { GROUPS = IG_IMAGE_SIZES, INPUTS, OUTPUTS, FILTER, SIZES = FILTER + 6 };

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

/* A static build decides this when it is compiled. */
static int may_suit_winograd(const ig_conv_shape *shape) {
  const ig_conv_axis *plane = shape->axes;
  int suits = shape->groups == 1 && shape->input_channels >= IG_PANEL &&
              shape->output_channels >= IG_PANEL && plane->input == 1 && plane->output == 1 &&
              plane->taps == 1 && plane->padding == 0;
  for (const ig_conv_axis *axis = plane + 1; axis < plane + 3; axis++)
    suits &= axis->taps == 3 && axis->step == 1 && axis->dilation == 1;
  return suits;
}

IG_LIBRARY_KERNEL(conv, (may_suit_winograd(&shape) ? ig_winograd_divide : ig_conv_divide),
                  ig_winograd, operands[1], operands[2]);
