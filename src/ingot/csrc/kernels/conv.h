/* Convolution as an implicit GEMM, for the kernels that build on it. */
#pragma once

#include "gemm.h"

/* The most spans that one call of the microkernel takes. */
#define IG_MAX_SPANS 32

/* For each output pixel of a tile: its first tap's coordinates and offset in the input. */
typedef struct {
  int64_t start[3][IG_MR], offset[IG_MR];
  int is_interior; /* Whether no tap is padding. */
  /* How many pixels, in whole tiles from the first on, are on its line and meet no padding. If any
     are, only the offsets are sure to be set. */
  int64_t spaced;
} ig_pixels;

/* A for the latest tile: the patches of its pixels, for K in [from, to). Tiles start at multiples
   of MR whoever computes them, since the taps that one leaves out depend on all its pixels. */
typedef struct {
  const ig_conv_shape *shape;
  const ig_real *input;
  /* If not NULL, the pixel that a tap outside the input reads, and where the first group starts. */
  const ig_real *border, *origin;
  int64_t row, from, to, row_bytes;
  int64_t shifts_until; /* Up to this row, the same spans serve, shifted. */
  ig_pixels found;
  const ig_span *spans_end;
  ig_span spans[IG_MAX_SPANS];
} ig_patches;

/* The convolution as a GEMM, with what that points to. */
typedef struct {
  ig_gemm gemm;
  ig_matrix input;
  ig_patches left;
} ig_implicit_gemm;

/* Fills `room`, and returns its GEMM. */
#define ig_conv_as_gemm IG_TYPED_LINK_NAME(conv_as_gemm)
ig_gemm *ig_conv_as_gemm(const ig_conv_shape *shape, ig_implicit_gemm *room);
