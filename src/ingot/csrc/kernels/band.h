/* Reduces a matrix to two bands by reflections, which keeps its eigenvalues or singular values.

   A reflection is left in a row, from its first column on: its weight, and then its tail. */
#pragma once

#include "householder.h"

typedef struct {
  ig_real *diagonal, *beside; /* `beside[i]` couples rows i and i + 1. */
  int64_t size;
} ig_bands;

/* Of a symmetric matrix. Reflection k is left in row k, after the diagonal. `room` holds a row. */
#define ig_tridiagonalize IG_TYPED_LINK_NAME(tridiagonalize)
void ig_tridiagonalize(ig_dense a, ig_bands bands, ig_real *room);

/* Golub and Kahan's lower bidiagonal form, of a matrix with `bands.size` rows and no fewer columns.
   Reflection k from the right is left in row k, from the diagonal on, and that from the left in
   row k of `left`, after the diagonal. `room` holds a row. */
#define ig_bidiagonalize IG_TYPED_LINK_NAME(bidiagonalize)
void ig_bidiagonalize(ig_dense a, int64_t columns, ig_dense left, ig_bands bands, ig_real *room);
