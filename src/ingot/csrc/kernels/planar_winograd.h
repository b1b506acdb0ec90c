/* Winograd's method for planar.c, down the lines of a filter that is 3 taps tall. */
#pragma once

#include "winograd_transforms.h"

/* A patch is IG_PATCH_SIDE output lines of up to this many pixels. */
#define IG_PATCH_PIXELS 64

/* The copied input lines of a patch, each with a row for every channel. Strides count reals. */
typedef struct {
  const ig_real *start;
  int64_t line_size, pitch, pixels;
} ig_patch_lines;

/* The bytes of scratch that the method needs, or 0 if it does not pay. The shape alone decides. */
#define ig_patch_scratch IG_LINK_NAME(patch_scratch)
int64_t ig_patch_scratch(const ig_planar_shape *shape);

/* Transforms the filter of one group into the scratch. */
#define ig_prepare_patches IG_LINK_NAME(prepare_patches)
void ig_prepare_patches(const ig_planar_shape *shape, const ig_real *filter, ig_real *scratch);

/* Leaves [lines][outputs][IG_PATCH_PIXELS] at the start of the scratch, and returns whether all are
   finite. It prefetches the input lines from `next` on, unless that is NULL. */
#define ig_run_patch IG_LINK_NAME(run_patch)
int ig_run_patch(const ig_planar_shape *shape, ig_patch_lines from, const ig_real *next,
                 ig_real *scratch);
