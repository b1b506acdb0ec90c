/* The reductions to tridiagonal and bidiagonal form. */
#include "band.h"

/* `row -= x_factor * x + y_factor * y`. */
IG_INLINE void subtract_two(ig_real *row, const ig_real *x, ig_real x_factor, const ig_real *y,
                            ig_real y_factor, int64_t length) {
  IG_IN_VECTORS(0, length) {
    ig_vec rest = ig_load_first(row + at, count);
    rest = ig_fma(ig_load_first(x + at, count), ig_splat(-x_factor), rest);
    rest = ig_fma(ig_load_first(y + at, count), ig_splat(-y_factor), rest);
    ig_store_first(row + at, rest, count);
  }
}

void ig_tridiagonalize(ig_dense a, ig_bands bands, ig_real *room) {
  for (int64_t k = 0; k < bands.size; k++) {
    int64_t rest = bands.size - k - 1;
    ig_real *v = a.at + k * a.stride + k + 1;
    bands.diagonal[k] = v[-1];
    if (rest == 0) return;
    ig_real weight = ig_make_reflection(v, rest);
    bands.beside[k] = v[0];
    v[0] = 1;
    for (int64_t i = 0; i < rest; i++) room[i] = weight * ig_dot(v + (i + 1) * a.stride, v, rest);
    ig_add_multiple(room, v, -weight / 2 * ig_dot(room, v, rest), rest);
    for (int64_t i = 0; i < rest; i++)
      subtract_two(v + (i + 1) * a.stride, room, v[i], v, room[i], rest);
    v[0] = weight;
  }
}

void ig_bidiagonalize(ig_dense a, int64_t columns, ig_dense left, ig_bands bands, ig_real *room) {
  for (int64_t k = 0; k < bands.size; k++) {
    int64_t below = bands.size - k - 1, after = columns - k - 1;
    ig_real *v = a.at + k * a.stride + k;
    ig_real weight = ig_make_reflection(v, after + 1);
    bands.diagonal[k] = v[0];
    v[0] = weight;
    if (below == 0) return;
    ig_reflect_rows(ig_dense_from(a, k + 1, k), below, v, weight, after + 1);
    ig_real *u = left.at + k * left.stride + k + 1, *corner = v + a.stride + 1;
    for (int64_t i = 0; i < below; i++) u[i] = corner[i * a.stride - 1];
    weight = ig_make_reflection(u, below);
    bands.beside[k] = u[0];
    u[0] = 1;
    __builtin_memset(room, 0, after * sizeof(ig_real));
    for (int64_t i = 0; i < below; i++) ig_add_multiple(room, corner + i * a.stride, u[i], after);
    for (int64_t i = 0; i < below; i++)
      ig_add_multiple(corner + i * a.stride, room, -weight * u[i], after);
    u[0] = weight;
  }
}
