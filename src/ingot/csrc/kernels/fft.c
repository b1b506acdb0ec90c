/* Stockham's FFT, which goes from one array to another and needs no reordering. */
#include "fft.h"

#include "vmath.h"

/* Enough to unroll the loops of a radix of up to 5 fully. */
#if defined(__clang__)
#define UNROLL_SMALL
#else
#define UNROLL_SMALL _Pragma("GCC unroll 5")
#endif

void ig_roots(ig_signal to, int64_t at, const ig_mask *turns, int64_t order) {
  /* The angle is reduced in integers, so quarter turns are exact. */
  ig_vec rough = ig_from_small_integers(*turns) * (ig_real)4 / (ig_real)order + IG_WHOLE;
  ig_mask quarters = (ig_mask)rough & 7;
  ig_vec rest = ig_from_small_integers(4 * *turns - quarters * (ig_integer)order);
  ig_vec angle = rest / (ig_real)order * (ig_real)(IG_PI / 2);
  ig_store_complex(to, at, (ig_complex){ig_sin_in_quadrant(angle, (ig_bits)quarters + 1),
                                        ig_sin_in_quadrant(angle, (ig_bits)quarters + 2)});
}

void ig_fill_roots(ig_signal to, int64_t at, int64_t count, int64_t step, int64_t order) {
  for (int64_t done = 0; done < count; done += IG_LANES) {
    ig_mask turns = (ig_lane_numbers() + (ig_integer)done) * (ig_integer)step;
    ig_roots(to, at + done, &turns, order);
  }
}

void ig_prepare_fft(const ig_fft *plan) {
  int64_t height = plan->height, width = plan->width;
  ig_fill_roots(plan->height_roots, 0, height, 1, height);
  ig_fill_roots(plan->width_roots, 0, width, 1, width);
  for (int64_t row = 0; row < height; row++)
    ig_fill_roots(plan->twiddles, row * width, width, row, height * width);
}

IG_INLINE ig_complex sum(ig_complex a, ig_complex b) {
  return (ig_complex){a.re + b.re, a.im + b.im};
}
IG_INLINE ig_complex gap(ig_complex a, ig_complex b) {
  return (ig_complex){a.re - b.re, a.im - b.im};
}
IG_INLINE ig_complex over_i(ig_complex a) { return (ig_complex){a.im, -a.re}; }

IG_INLINE ig_complex root_at(ig_signal roots, int64_t at) {
  return (ig_complex){ig_splat(roots.re[at]), ig_splat(roots.im[at])};
}

IG_INLINE ig_complex add_scaled(ig_complex a, ig_complex b, ig_real factor) {
  return (ig_complex){ig_add_scaled(a.re, b.re, factor), ig_add_scaled(a.im, b.im, factor)};
}

/* The transform of `radix` points. Its own roots are `spacing` apart in the table. */
IG_INLINE void butterfly(ig_complex *x, ig_complex *y, int radix, ig_signal roots,
                         int64_t spacing) {
  if (radix == 2) {
    y[0] = sum(x[0], x[1]), y[1] = gap(x[0], x[1]);
  } else if (radix == 4) {
    ig_complex even = sum(x[0], x[2]), odd = sum(x[1], x[3]);
    ig_complex straight = gap(x[0], x[2]), turned = over_i(gap(x[1], x[3]));
    y[0] = sum(even, odd), y[2] = gap(even, odd);
    y[1] = sum(straight, turned), y[3] = gap(straight, turned);
  } else {
    /* Opposite points share their cosines, and their sines but for the sign. */
    y[0] = x[0];
    UNROLL_SMALL for (int k = 1; 2 * k < radix; k++) {
      ig_complex both = sum(x[k], x[radix - k]);
      x[radix - k] = over_i(gap(x[radix - k], x[k])), x[k] = both, y[0] = sum(y[0], both);
    }
    UNROLL_SMALL for (int j = 1; 2 * j < radix; j++) {
      ig_complex cosines = x[0], sines = {{0}, {0}};
      int turn = 0;
      UNROLL_SMALL for (int k = 1; 2 * k < radix; k++) {
        turn += turn + j < radix ? j : j - radix;
        cosines = add_scaled(cosines, x[k], roots.re[turn * spacing]);
        sines = add_scaled(sines, x[radix - k], roots.im[turn * spacing]);
      }
      y[j] = sum(cosines, sines), y[radix - j] = gap(cosines, sines);
    }
  }
}

/* One pass, over `run` interleaved signals whose length is `radix * parts`. The roots of that
   length are `spacing` apart in the table. */
typedef struct {
  ig_signal from, to, roots;
  int64_t radix, parts, run, spacing;
} pass;

/* A run's last vector comes first, so that what it writes past the run is later overwritten. */
#define DEFINE_PASS(name, radix, most)                                                       \
  static void name(const pass *given) {                                                      \
    const pass p = *given;                                                                   \
    for (int64_t part = 0; part < p.parts; part++) {                                         \
      for (int64_t at = (p.run - 1) & -IG_LANES; at >= 0; at -= IG_LANES) {                  \
        ig_complex x[most], y[most];                                                         \
        UNROLL_SMALL for (int k = 0; k < radix; k++)                                         \
          x[k] = ig_load_complex(p.from, at + p.run * (part + k * p.parts));                 \
        butterfly(x, y, radix, p.roots, p.parts * p.spacing);                                \
        UNROLL_SMALL for (int j = 0; j < radix; j++)                                         \
          ig_store_complex(                                                                  \
              p.to, at + p.run * (part * radix + j),                                         \
              j ? ig_times(y[j], root_at(p.roots, j * part * p.spacing)) : y[0]);            \
      }                                                                                      \
    }                                                                                        \
  }
DEFINE_PASS(by_2, 2, 2)
DEFINE_PASS(by_3, 3, 3)
DEFINE_PASS(by_4, 4, 4)
DEFINE_PASS(by_5, 5, 5)
DEFINE_PASS(by_any, p.radix, IG_LARGEST_RADIX)

IG_INLINE void exchange(ig_signal *a, ig_signal *b) {
  ig_signal first = *a;
  *a = *b, *b = first;
}

static void transform_columns(ig_signal *x, ig_signal *spare, int64_t length, int64_t columns,
                              ig_signal roots) {
  static void (*const passes[])(const pass *) = {[2] = by_2, by_3, by_4, by_5};
  for (pass p = {.roots = roots, .parts = length, .run = columns, .spacing = 1}; p.parts > 1;) {
    p.radix = p.parts % 4 == 0 ? 4 : 2;
    while (p.parts % p.radix) p.radix++;
    p.from = *x, p.to = *spare, p.parts /= p.radix;
    (p.radix <= 5 ? passes[p.radix] : by_any)(&p);
    p.run *= p.radix, p.spacing *= p.radix;
    exchange(x, spare);
  }
}

/* The same order as in a pass keeps what is written past a row from lasting. */
static void transpose(const ig_real *from, ig_real *to, int64_t height, int64_t width) {
  for (int64_t row = (height - 1) & -IG_LANES; row >= 0; row -= IG_LANES) {
    for (int64_t column = 0; column < width; column += IG_LANES) {
      ig_vec square[IG_LANES];
      IG_UNROLLED(i, IG_LANES, IG_LANES)
        square[i] = ig_load(from + ig_smaller(row + i, height - 1) * width + column);
      ig_transpose(square);
      IG_UNROLLED(i, IG_LANES, IG_LANES)
        if (column + i < width) ig_store(to + (column + i) * height + row, square[i]);
    }
  }
}

void ig_run_fft(const ig_fft *plan, ig_signal *x, ig_signal *spare) {
  int64_t height = plan->height, width = plan->width;
  transform_columns(x, spare, height, width, plan->height_roots);
  ig_multiply_signal(*x, plan->twiddles, height * width);
  transpose(x->re, spare->re, height, width);
  transpose(x->im, spare->im, height, width);
  exchange(x, spare);
  transform_columns(x, spare, width, height, plan->width_roots);
}
