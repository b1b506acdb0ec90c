/* The complex FFT of a length with only small prime factors, for fourier.c.

   Real and imaginary parts lie apart. An array has a vector of slack on either side, since loops
   run over its ends where a mask would cost more. */
#pragma once

#include "tiles.h"

#define IG_LARGEST_RADIX 61

typedef struct {
  ig_real *re, *im;
} ig_signal;

typedef struct {
  ig_vec re, im;
} ig_complex;

IG_INLINE ig_complex ig_load_complex(ig_signal x, int64_t at) {
  return (ig_complex){ig_load(x.re + at), ig_load(x.im + at)};
}

IG_INLINE void ig_store_complex(ig_signal x, int64_t at, ig_complex z) {
  ig_store(x.re + at, z.re);
  ig_store(x.im + at, z.im);
}

IG_INLINE ig_complex ig_times(ig_complex a, ig_complex b) {
  return (ig_complex){ig_fma(a.re, b.re, -a.im * b.im), ig_fma(a.re, b.im, a.im * b.re)};
}

IG_INLINE void ig_multiply_signal(ig_signal x, ig_signal factors, int64_t length) {
  for (int64_t at = 0; at < length; at += IG_LANES)
    ig_store_complex(x, at, ig_times(ig_load_complex(x, at), ig_load_complex(factors, at)));
}

/* Exchanging the parts, before and after, makes a transform its inverse. */
IG_INLINE ig_signal ig_exchanged(ig_signal x) { return (ig_signal){x.im, x.re}; }

/* A transform in four steps: the signal is a matrix of `height` by `width`, whose columns are
   transformed, twiddled, transposed and transformed again. So lanes always hold a row. */
typedef struct {
  int64_t height, width;
  ig_signal height_roots, width_roots, twiddles;
} ig_fft;

/* exp(-2 pi i turns / order), for turns from 0 to `order`. */
#define ig_roots IG_TYPED_LINK_NAME(roots)
void ig_roots(ig_signal to, int64_t at, const ig_mask *turns, int64_t order);

/* Tabulates `count` of those, for 0 turns and then `step` more each. */
#define ig_fill_roots IG_TYPED_LINK_NAME(fill_roots)
void ig_fill_roots(ig_signal to, int64_t at, int64_t count, int64_t step, int64_t order);

#define ig_prepare_fft IG_TYPED_LINK_NAME(prepare_fft)
void ig_prepare_fft(const ig_fft *plan);

/* Transforms `*x`, with `*spare` as room. It may exchange the two. */
#define ig_run_fft IG_TYPED_LINK_NAME(run_fft)
void ig_run_fft(const ig_fft *plan, ig_signal *x, ig_signal *spare);
