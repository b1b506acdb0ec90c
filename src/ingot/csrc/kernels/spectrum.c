/* Singular values, or the eigenvalues of a symmetric matrix. A unit is one matrix.

   Reflections reduce it to a symmetric tridiagonal matrix, whose eigenvalues are then found by
   bisection, one in each lane. That always takes the same time, and cannot fail to converge. */
#include "householder.h"

/* Two vectors of eigenvalues hide the latency of a division. */
#define VECTORS 2
#define EACH_VECTOR IG_UNROLLED(v, VECTORS, VECTORS)

typedef struct {
  ig_real *diagonal, *beside; /* `beside[i]` couples rows i - 1 and i. */
  int64_t size;
} tridiagonal;

/* `room` holds a row. */
static void reduce_symmetric(ig_dense a, tridiagonal t, ig_real *room) {
  for (int64_t k = 0; k < t.size; k++) {
    int64_t rest = t.size - k - 1;
    ig_real *v = a.at + k * a.stride + k + 1;
    t.diagonal[k] = v[-1];
    if (rest == 0) return;
    ig_real weight = ig_make_reflection(v, rest);
    t.beside[k + 1] = v[0];
    v[0] = 1;
    for (int64_t i = 0; i < rest; i++) room[i] = weight * ig_dot(v + (i + 1) * a.stride, v, rest);
    ig_add_multiple(room, v, -weight / 2 * ig_dot(room, v, rest), rest);
    for (int64_t i = 0; i < rest; i++) {
      ig_add_multiple(v + (i + 1) * a.stride, room, -v[i], rest);
      ig_add_multiple(v + (i + 1) * a.stride, v, -room[i], rest);
    }
  }
}

/* Golub and Kahan's bidiagonal form. Its elements, in turn, lie beside a diagonal of zeros in a
   matrix whose eigenvalues are the singular values and their negatives. `room` holds two rows. */
static void reduce_general(ig_dense a, int64_t rows, int64_t columns, tridiagonal t,
                           ig_real *room) {
  ig_real *u = room, *mix = room + a.stride;
  __builtin_memset(t.diagonal, 0, t.size * sizeof(ig_real));
  for (int64_t k = 0; k < rows; k++) {
    int64_t below = rows - k - 1, after = columns - k - 1;
    ig_real *v = a.at + k * a.stride + k, *corner = v + a.stride + 1;
    ig_real weight = ig_make_reflection(v, after + 1);
    t.beside[2 * k + 1] = v[0];
    if (below == 0) return;
    ig_reflect_rows(ig_dense_from(a, k + 1, k), below, v, weight, after + 1);
    for (int64_t i = 0; i < below; i++) u[i] = corner[i * a.stride - 1];
    weight = ig_make_reflection(u, below);
    t.beside[2 * k + 2] = u[0];
    u[0] = 1;
    __builtin_memset(mix, 0, after * sizeof(ig_real));
    for (int64_t i = 0; i < below; i++) ig_add_multiple(mix, corner + i * a.stride, u[i], after);
    for (int64_t i = 0; i < below; i++)
      ig_add_multiple(corner + i * a.stride, mix, -weight * u[i], after);
  }
}

/* Integers ordered as the reals. Halving their range finds small values as exactly as large. */
IG_INLINE ig_vec from_key(ig_mask key) {
  return ig_select(key < 0, -(ig_vec)-key, (ig_vec)key);
}

/* The eigenvalues from number `first` on. Sturm's count of those up to x is the number of negative
   pivots of the matrix less x. `beside` holds squares. */
static void bisect(tridiagonal t, int64_t first, ig_real *values) {
  const ig_real tiny = IG_SMALLEST_NORMAL;
  ig_mask low[VECTORS], high[VECTORS];
  EACH_VECTOR high[v] = (ig_mask)ig_splat(IG_INFINITY), low[v] = -high[v];
  for (int round = 0; round < IG_REAL_BITS; round++) {
    ig_mask middle[VECTORS], negated_count[VECTORS];
    ig_vec x[VECTORS], pivot[VECTORS];
    EACH_VECTOR {
      middle[v] = (low[v] & high[v]) + ((low[v] ^ high[v]) >> 1);
      x[v] = from_key(middle[v]), pivot[v] = ig_splat(1), negated_count[v] = (ig_mask){0};
    }
    for (int64_t i = 0; i < t.size; i++) {
      EACH_VECTOR {
        ig_vec next = t.diagonal[i] - x[v] - t.beside[i] / pivot[v];
        negated_count[v] += next < tiny;
        pivot[v] = ig_select(ig_abs(next) < tiny, ig_splat(-tiny), next);
      }
    }
    EACH_VECTOR {
      ig_mask is_above =
          negated_count[v] + ig_lane_numbers() + (ig_integer)(first + v * IG_LANES) < 0;
      high[v] = ig_select_integers(is_above, middle[v], high[v]);
      low[v] = ig_select_integers(is_above, low[v], middle[v]);
    }
  }
  EACH_VECTOR {
    ig_vec value = from_key(high[v]);
    ig_store(values + v * IG_LANES, ig_select(ig_abs(value) <= 2 * tiny, ig_splat(0), value));
  }
}

void ig_spectrum_divide(const ig_spectrum_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t rows = shape->batch ? ig_smaller(shape->rows, shape->columns) : 0;
  int64_t stride = ig_dense_stride(ig_larger(shape->rows, shape->columns));
  *work = ig_dense_work(rows ? shape->batch : 0, rows * rows * (4 * stride + 1024),
                        (rows + 2) * stride + 4 * rows);
}

void ig_spectrum(const ig_spectrum_shape *shape, const ig_real *matrix, ig_epilogue *epilogue,
                 const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  int64_t rows = ig_smaller(shape->rows, shape->columns);
  int64_t columns = ig_larger(shape->rows, shape->columns);
  ig_dense a = {scratch, ig_dense_stride(columns)};
  ig_real *room = a.at + rows * a.stride, values[VECTORS * IG_LANES];
  tridiagonal t = {room + 2 * a.stride, room + 2 * (a.stride + rows),
                   (2 - shape->symmetric) * rows};
  for (int64_t number = begin; number < end; number++) {
    ig_strided given = ig_in_stack(matrix, &shape->matrix, number);
    ig_copy_dense(a, rows < shape->rows ? ig_transposed(given) : given, rows, columns);
    if (shape->symmetric) reduce_symmetric(a, t, room);
    else reduce_general(a, rows, columns, t, room);
    for (int64_t i = 0; i < t.size; i++) t.beside[i] = i ? t.beside[i] * t.beside[i] : 0;
    for (int64_t first = 0; first < rows; first += VECTORS * IG_LANES) {
      bisect(t, t.size - rows + first, values);
      epilogue(call, values, 0, number, 1, first, ig_smaller(VECTORS * IG_LANES, rows - first));
    }
  }
}
