/* Singular values, or the eigenvalues of a symmetric matrix. A unit is one matrix.

   Reflections reduce it to a symmetric tridiagonal matrix, whose eigenvalues are then found by
   bisection, one in each lane. That always takes the same time, and cannot fail to converge. */
#include "band.h"

/* Two vectors of eigenvalues hide the latency of a division. */
#define VECTORS 2
#define EACH_VECTOR IG_UNROLLED(v, VECTORS, VECTORS)

/* Integers ordered as the reals. Halving their range finds small values as exactly as large. */
IG_INLINE ig_vec from_key(ig_mask key) {
  return ig_select(key < 0, -(ig_vec)-key, (ig_vec)key);
}

/* The eigenvalues from number `first` on. Sturm's count of those up to x is the number of negative
   pivots of the matrix less x. `beside[i]` holds the square of what couples row i to the one
   before it. */
static void bisect(ig_bands t, int64_t first, ig_real *values) {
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

/* Makes `found` into what `bisect` takes. A bidiagonal form's elements, in turn, lie beside a
   diagonal of zeros in a matrix whose eigenvalues are the singular values and their negatives. */
static ig_bands for_bisection(ig_bands found, int symmetric, ig_real *room) {
  int64_t size = (2 - symmetric) * found.size;
  ig_bands t = {symmetric ? found.diagonal : room + size, room, size};
  for (int64_t i = 0; i < size; i++) {
    ig_real x = 0;
    if (i)
      x = symmetric ? found.beside[i - 1] : (i % 2 ? found.diagonal : found.beside)[(i - 1) / 2];
    t.beside[i] = x * x;
    if (!symmetric) t.diagonal[i] = 0;
  }
  return t;
}

void ig_spectrum_divide(const ig_spectrum_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t rows = shape->batch ? ig_smaller(shape->rows, shape->columns) : 0;
  int64_t stride = ig_dense_stride(ig_larger(shape->rows, shape->columns));
  *work = ig_dense_work(rows ? shape->batch : 0, rows * rows * (4 * stride + 1024),
                        (rows + 2) * stride + 6 * rows);
}

void ig_spectrum(const ig_spectrum_shape *shape, const ig_real *matrix, ig_epilogue *epilogue,
                 const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  int64_t rows = ig_smaller(shape->rows, shape->columns);
  int64_t columns = ig_larger(shape->rows, shape->columns);
  ig_dense a = {scratch, ig_dense_stride(columns)};
  ig_real *room = a.at + rows * a.stride, values[VECTORS * IG_LANES];
  ig_dense unkept = {room + a.stride, 0};
  ig_bands found = {room + 2 * a.stride, room + 2 * a.stride + rows, rows};
  for (int64_t number = begin; number < end; number++) {
    ig_strided given = ig_in_stack(matrix, &shape->matrix, number);
    ig_copy_dense(a, rows < shape->rows ? ig_transposed(given) : given, rows, columns);
    if (shape->symmetric) ig_tridiagonalize(a, found, room);
    else ig_bidiagonalize(a, columns, unkept, found, room);
    ig_bands t = for_bisection(found, shape->symmetric, found.beside + rows);
    for (int64_t first = 0; first < rows; first += VECTORS * IG_LANES) {
      bisect(t, t.size - rows + first, values);
      epilogue(call, values, 0, number, 1, first, ig_smaller(VECTORS * IG_LANES, rows - first));
    }
  }
}
