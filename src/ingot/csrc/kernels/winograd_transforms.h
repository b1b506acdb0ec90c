/* The transforms of Winograd's method, for a patch of 4 outputs across and 4 or 1 down. */
#pragma once

#include "microkernel.h"

#define IG_PATCH_SIDE 4
#define IG_MOST_POINTS_ON_AXIS 9
/* An axis of the transformed filter has this many values. Further points use the last. */
#define IG_FILTER_POINTS 6

/* Vectors of channels or columns in a grid of points, which are `point` floats apart. */
typedef struct {
  float *start;
  int64_t point, width;
} ig_grid_rows;

/* Some rows of a panel of the filter, `row` bytes apart, whose taps are `tap` bytes apart. */
typedef struct {
  const char *start;
  int64_t tap, row, rows;
  ig_dtype dtype;
} ig_filter_rows;

typedef struct {
  int outputs_down;             /* In a patch. */
  int points_down, points_across; /* A patch reads as many inputs as it has points. */
  /* `pixels` has the channels of each input, column by column, or NULL for padding. `to.width` is
     at least a vector. */
  void (*input)(const float *const *pixels, ig_grid_rows to);
  /* Each gives two lines of the filter's points, or if there is one line, the first gives that. It
     writes rows that are `to.width` apart. */
  void (*filter[3])(ig_filter_rows from, ig_grid_rows to);
  /* Writes pixels that are `from.width` apart in lines that are `line` apart. Returns whether all
     are finite. */
  int (*output)(ig_grid_rows from, float *to, int64_t line);
} ig_winograd_scheme;

/* By whether the filter has 3 taps down, and by its step less 1. */
#define ig_winograd_schemes IG_LINK_NAME(winograd_schemes)
extern const ig_winograd_scheme ig_winograd_schemes[2][2];
