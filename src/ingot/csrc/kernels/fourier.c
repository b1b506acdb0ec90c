/* Fourier transforms of any length. A unit is one signal.

   A real signal of even length is taken as a complex one of half that. A length with a large prime
   factor becomes a convolution, by Bluestein's algorithm. Each thread makes its own tables. */
#include "fft.h"

typedef struct {
  int is_halved;
  int64_t points; /* Of the complex transform. */
  int64_t size;   /* Of the FFT, which is larger only for Bluestein's algorithm. */
  ig_fft fft;
  ig_signal x, spare, halving, chirp, filter;
  int64_t reals; /* Of all those arrays. */
} plan;

static int64_t fft_size(int64_t points) {
  int64_t rest = points, power = 1;
  for (int64_t factor = 2; factor <= IG_LARGEST_RADIX && rest > 1; factor++)
    while (rest % factor == 0) rest /= factor;
  if (rest == 1) return points;
  while (8 * power < 2 * points - 1) power *= 2;
  return power * (5 * power >= 2 * points - 1 ? 5 : 6 * power >= 2 * points - 1 ? 6 : 8);
}

static ig_signal take(plan *p, void *scratch, int64_t length) {
  int64_t each = length ? ig_round_up(length, IG_LANES) + 2 * IG_LANES : 0;
  ig_real *re = ig_moved(scratch, p->reals + IG_LANES);
  p->reals += 2 * each;
  return (ig_signal){re, ig_moved(re, each)};
}

static plan make_plan(const ig_fourier_shape *shape, int64_t size, void *scratch) {
  plan p = {.is_halved = shape->kind != IG_COMPLEX && shape->length % 2 == 0};
  p.points = shape->length >> p.is_halved;
  p.size = size = size ? size : fft_size(p.points);
  int64_t height = ig_smaller(IG_LANES, size);
  while (size % height) height++;
  p.fft.height = height, p.fft.width = size / height;
  p.fft.height_roots = take(&p, scratch, height);
  p.fft.width_roots = take(&p, scratch, size / height);
  p.fft.twiddles = take(&p, scratch, size);
  p.x = take(&p, scratch, size + 1), p.spare = take(&p, scratch, size + 1);
  p.halving = take(&p, scratch, p.is_halved ? p.points + 1 : 0);
  p.chirp = take(&p, scratch, size > p.points ? p.points : 0);
  p.filter = take(&p, scratch, size > p.points ? size : 0);
  return p;
}

static void copy(ig_real *to, const ig_real *from, int64_t count) {
  __builtin_memcpy(to, from, count * sizeof(ig_real));
}

static void clear(ig_real *to, int64_t count) { __builtin_memset(to, 0, count * sizeof(ig_real)); }

/* The chirp is exp(-pi i k^2 / points), and the filter the spectrum of its conjugate. */
static void prepare_chirp(plan *p) {
  for (int64_t at = 0; at < p->points; at += IG_LANES) {
    ig_mask turns;
    for (int lane = 0; lane < IG_LANES; lane++)
      turns[lane] = (at + lane) * (at + lane) % (2 * p->points);
    ig_roots(p->chirp, at, &turns, 2 * p->points);
  }
  for (int64_t k = 0; k < p->points; k++) {
    int64_t mirrored = k ? p->size - k : 0;
    p->x.re[k] = p->x.re[mirrored] = p->chirp.re[k] / p->size;
    p->x.im[k] = p->x.im[mirrored] = -p->chirp.im[k] / p->size;
  }
  ig_run_fft(&p->fft, &p->x, &p->spare);
  copy(p->filter.re, p->x.re, p->size), copy(p->filter.im, p->x.im, p->size);
}

static void exchange_parts(plan *p) {
  p->x = ig_exchanged(p->x), p->spare = ig_exchanged(p->spare);
}

static void transform(plan *p) {
  if (p->size > p->points) {
    ig_multiply_signal(p->x, p->chirp, p->points);
    clear(p->x.re + p->points, p->size - p->points);
    clear(p->x.im + p->points, p->size - p->points);
    ig_run_fft(&p->fft, &p->x, &p->spare);
    ig_multiply_signal(p->x, p->filter, p->size);
    exchange_parts(p);
  }
  ig_run_fft(&p->fft, &p->x, &p->spare);
  if (p->size > p->points) {
    exchange_parts(p);
    ig_multiply_signal(p->x, p->chirp, p->points);
  }
}

/* Goes between the spectrum of a real signal and that of its pairs of samples: forward with a
   `sign` of 1, and back with -1. Either has one element more than `points`. */
static void join_halves(plan *p, ig_real sign) {
  ig_signal from = p->x, to = p->spare;
  ig_mask reversed = IG_LANES - 1 - ig_lane_numbers();
  ig_real scale = sign > 0 ? 0.5f : 1;
  for (int64_t at = 0; at <= p->points; at += IG_LANES) {
    ig_complex z = ig_load_complex(from, at), root = ig_load_complex(p->halving, at);
    ig_complex mirrored = ig_load_complex(from, p->points - at - (IG_LANES - 1));
    ig_vec re = ig_permute(mirrored.re, reversed), im = ig_permute(mirrored.im, reversed);
    ig_complex odd =
        ig_times((ig_complex){z.re - re, z.im + im}, (ig_complex){root.im, -sign * root.re});
    ig_store_complex(to, at,
                     (ig_complex){(z.re + re + odd.re) * scale, (z.im - im + odd.im) * scale});
  }
  p->x = to, p->spare = from;
}

static void from_real(plan *p, const ig_real *samples) {
  if (!p->is_halved) {
    copy(p->x.re, samples, p->points), clear(p->x.im, p->points);
    transform(p);
    p->x.im[0] = 0;
    return;
  }
  ig_mask even = 2 * ig_lane_numbers();
  int64_t at = 0;
  for (; at + IG_LANES <= p->points; at += IG_LANES) {
    ig_vec first = ig_load(samples + 2 * at), second = ig_load(samples + 2 * at + IG_LANES);
    ig_store(p->x.re + at, ig_permute_pair(first, second, even));
    ig_store(p->x.im + at, ig_permute_pair(first, second, even + 1));
  }
  for (; at < p->points; at++) p->x.re[at] = samples[2 * at], p->x.im[at] = samples[2 * at + 1];
  transform(p);
  p->x.re[p->points] = p->x.re[0], p->x.im[p->points] = p->x.im[0];
  join_halves(p, 1);
  p->x.im[0] = p->x.im[p->points] = 0;
}

/* Inverts the half of a spectrum that is in `x`, and returns the samples. */
static const ig_real *to_real(plan *p) {
  p->x.im[0] = 0;
  if (p->is_halved) {
    p->x.im[p->points] = 0;
    join_halves(p, -1);
  } else {
    for (int64_t k = 1; 2 * k < p->points; k++)
      p->x.re[p->points - k] = p->x.re[k], p->x.im[p->points - k] = -p->x.im[k];
  }
  exchange_parts(p), transform(p), exchange_parts(p);
  if (!p->is_halved) return p->x.re;
  /* The two parts of an array are neighbours, and so have room for both. */
  ig_real *samples = p->spare.re < p->spare.im ? p->spare.re : p->spare.im;
  ig_mask zipped = (ig_lane_numbers() >> 1) + (ig_lane_numbers() & 1) * IG_LANES;
  for (int64_t at = 0; at < p->points; at += IG_LANES) {
    ig_complex z = ig_load_complex(p->x, at);
    ig_store(samples + 2 * at, ig_permute_pair(z.re, z.im, zipped));
    ig_store(samples + 2 * at + IG_LANES, ig_permute_pair(z.re, z.im, zipped + IG_LANES / 2));
  }
  return samples;
}

void ig_fourier_divide(const ig_fourier_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  *work = (ig_work){0};
  if (shape->rows == 0 || shape->length == 0) return;
  plan p = make_plan(shape, 0, NULL);
  work->units = shape->rows;
  work->cost = shape->rows * (p.size * (p.size > p.points ? 96 : 48) / IG_LANES + 256);
  work->scratch = p.reals * sizeof(ig_real);
  /* A shorter signal may need Bluestein's algorithm, whose FFT is under three times as long. */
  work->most_scratch = (36 * shape->length + 64 * IG_LANES) * sizeof(ig_real);
  work->block[0] = p.size;
}

void ig_fourier(const ig_fourier_shape *shape, const ig_real *real, const ig_real *imag,
                ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                void *scratch) {
  plan p = make_plan(shape, call->work->block[0], scratch);
  if (!call->resumes) {
    clear(scratch, p.reals);
    ig_prepare_fft(&p.fft);
    if (p.is_halved) ig_fill_roots(p.halving, 0, p.points + 1, 1, shape->length);
    if (p.size > p.points) prepare_chirp(&p);
  }
  int64_t length = shape->length, half = length / 2 + 1;
  int64_t given = shape->kind == IG_TO_REAL ? half : length;
  int64_t kept = shape->kind == IG_FROM_REAL ? half : length;
  for (int64_t row = begin; row < end; row++) {
    if (shape->kind == IG_FROM_REAL) {
      from_real(&p, real + row * shape->real_stride);
    } else {
      copy(p.x.re, real + row * shape->real_stride, given);
      copy(p.x.im, imag + row * shape->imag_stride, given);
    }
    if (shape->kind == IG_TO_REAL) {
      epilogue(call, to_real(&p), 0, row, 1, 0, length);
      continue;
    }
    if (shape->kind == IG_COMPLEX) transform(&p);
    epilogue(call, p.x.re, 0, row, 1, 0, kept);
    epilogue(call, p.x.im, 0, row, 1, kept, kept);
  }
}
