/* Eigenvectors of a symmetric matrix, or singular vectors, with their values. A unit is one matrix.

   Reflections reduce it to two bands, and implicit QR steps rotate the second band away. The
   vectors are rows, which take the same reflections and rotations. */
#include "band.h"

#define EPSILON (0.5f / IG_WHOLE)
/* In a matrix scaled to about 1, less counts as zero, so that fourth powers stay in range. */
#define NEGLIGIBLE IG_FOR_REAL(1e-9f, 1e-60)
#define MAX_STEPS_PER_VALUE 30
/* For shorter rows, applying reflections in blocks does not pay. */
#define MAX_UNBLOCKED 48
/* Rotations wait until there are so many for each row, and then pass over one strip of columns
   after another, which stays in the cache. */
#define WAITING_PER_ROW 16
#define STRIP_VECTORS 4
#define STRIP (STRIP_VECTORS * IG_LANES)
#define EACH_VECTOR IG_UNROLLED(v, STRIP_VECTORS, STRIP_VECTORS)

/* It turns `row` and the next one. */
typedef struct {
  ig_real cosine, sine;
  int64_t row;
} rotation;

typedef struct {
  ig_dense vectors;
  int64_t columns;
  rotation *waiting;
  int64_t count, capacity;
} basis;

static void apply_waiting(basis *b) {
  int64_t stride = b->vectors.stride;
  const rotation *end = b->waiting + b->count;
  for (int64_t column = 0; column < b->columns; column += STRIP)
    for (const rotation *turn = b->waiting; turn < end;) {
      /* A step turns one pair of rows after another, so the shared row stays in registers. */
      ig_real *at = b->vectors.at + turn->row * stride + column;
      ig_vec upper[STRIP_VECTORS];
      EACH_VECTOR upper[v] = ig_load(at + v * IG_LANES);
      do {
        ig_vec cosine = ig_splat(turn->cosine), sine = ig_splat(turn->sine);
        EACH_VECTOR {
          ig_vec lower = ig_load(at + stride + v * IG_LANES);
          ig_store(at + v * IG_LANES, ig_fma(cosine, upper[v], sine * lower));
          upper[v] = ig_fma(-sine, upper[v], cosine * lower);
        }
        at += stride, turn++;
      } while (turn < end && turn->row == turn[-1].row + 1);
      EACH_VECTOR ig_store(at + v * IG_LANES, upper[v]);
    }
  b->count = 0;
}

/* Finds the rotation that takes (`*x`, y) to (its length, 0), and gives it to two vectors too. */
IG_INLINE rotation rotate(basis *b, int64_t row, ig_real *x, ig_real y) {
  rotation turn = {1, 0, row};
  ig_real square = *x * *x + y * y;
  if (square >= IG_SMALLEST_NORMAL) {
    ig_real length = IG_LIBM(sqrt)(square);
    turn.cosine = *x / length, turn.sine = y / length, *x = length;
  }
  return b->waiting[b->count++] = turn;
}

/* The eigenvalue of a symmetric 2 by 2 matrix that is nearer to its last element. */
IG_INLINE ig_real wilkinson_shift(ig_real first, ig_real beside, ig_real last) {
  ig_real half = (first - last) / 2;
  ig_real root = IG_LIBM(copysign)(IG_LIBM(sqrt)(half * half + beside * beside), half);
  return last - beside * beside / (half + root);
}

static void symmetric_step(ig_bands t, int64_t low, int64_t high, basis *b) {
  ig_real *d = t.diagonal, *e = t.beside;
  ig_real x = d[low] - wilkinson_shift(d[high - 1], e[high - 1], d[high]), bulge = e[low];
  for (int64_t k = low; k < high; k++) {
    rotation turn = rotate(b, k, &x, bulge);
    if (k > low) e[k - 1] = x;
    ig_real mixed = turn.sine * (d[k + 1] - d[k]) + 2 * turn.cosine * e[k];
    d[k] += turn.sine * mixed, d[k + 1] -= turn.sine * mixed;
    x = turn.cosine * mixed - e[k];
    if (k + 1 < high) bulge = turn.sine * e[k + 1], e[k + 1] *= turn.cosine;
  }
  e[high - 1] = x;
}

/* Golub and Kahan's step. */
static void singular_step(ig_bands t, int64_t low, int64_t high, basis *left, basis *right) {
  ig_real *d = t.diagonal, *e = t.beside;
  ig_real before = high - 1 > low ? e[high - 2] : 0, first = d[high - 1], last = e[high - 1];
  ig_real shift = wilkinson_shift(first * first + before * before, first * last,
                                  d[high] * d[high] + last * last);
  ig_real x = d[low] * d[low] - shift, bulge = d[low] * e[low];
  for (int64_t k = low; k < high; k++) {
    rotation turn = rotate(left, k, &x, bulge);
    if (k > low) e[k - 1] = x;
    x = turn.cosine * d[k] + turn.sine * e[k];
    ig_real beside = turn.cosine * e[k] - turn.sine * d[k], next = turn.cosine * d[k + 1];
    turn = rotate(right, k, &x, turn.sine * d[k + 1]);
    d[k] = x;
    x = turn.cosine * beside + turn.sine * next;
    d[k + 1] = turn.cosine * next - turn.sine * beside;
    if (k + 1 < high) bulge = turn.sine * e[k + 1], e[k + 1] *= turn.cosine;
  }
  e[high - 1] = x;
}

/* Demmel and Kahan's step without a shift. It moves a zero on the diagonal out at the end. */
static void unshifted_step(ig_bands t, int64_t low, int64_t high, basis *left, basis *right) {
  ig_real *d = t.diagonal, *e = t.beside;
  rotation first = {1, 0, 0}, second = first;
  for (int64_t k = low; k < high; k++) {
    ig_real x = d[k] * first.cosine;
    first = rotate(left, k, &x, e[k]);
    if (k > low) e[k - 1] = second.sine * x;
    d[k] = second.cosine * x;
    second = rotate(right, k, d + k, d[k + 1] * first.sine);
  }
  e[high - 1] = d[high] * first.cosine * second.sine;
  d[high] *= first.cosine * second.cosine;
}

/* Clears the elements that do not exceed `noise`, NaN among them. Returns whether there are any. */
static int clear_noise(ig_real *x, int64_t count, ig_real noise) {
  int has_zero = 0;
  for (int64_t i = 0; i < count; i++)
    if (!(IG_LIBM(fabs)(x[i]) > noise)) x[i] = 0, has_zero = 1;
  return has_zero;
}

/* Rotates until only the diagonal is left. `left` is NULL for a symmetric matrix. */
static int converges(ig_bands t, basis *left, basis *right) {
  int64_t steps = MAX_STEPS_PER_VALUE * t.size;
  for (int64_t high = t.size - 1; high > 0;) {
    /* Noise is measured within the last block that does not split, so small blocks keep theirs. */
    int64_t low = high;
    ig_real peak = IG_LIBM(fabs)(t.diagonal[high]);
    for (; low > 0 && t.beside[low - 1] != 0; low--) {
      ig_real size = IG_LIBM(fabs)(t.diagonal[low - 1]) + IG_LIBM(fabs)(t.beside[low - 1]);
      peak = size > peak ? size : peak;
    }
    ig_real noise = EPSILON * peak + NEGLIGIBLE;
    if (low == high) high--;
    else if (!clear_noise(t.beside + low, high - low, noise)) {
      if (steps-- == 0) return 0;
      if (!left) symmetric_step(t, low, high, right);
      else if (clear_noise(t.diagonal + low, high - low + 1, noise))
        unshifted_step(t, low, high, left, right);
      else singular_step(t, low, high, left, right);
    }
    if (high == 0 || right->count + t.size > right->capacity) {
      apply_waiting(right);
      if (left) apply_waiting(left);
    }
  }
  return 1;
}

/* Starts the vectors as the product of the reflections, of which the first starts at `offset`. */
static void start(basis *b, int64_t rows, ig_dense reflections, int64_t offset, ig_real *room) {
  __builtin_memset(b->vectors.at, 0, rows * b->vectors.stride * sizeof(ig_real));
  for (int64_t i = 0; i < rows; i++) b->vectors.at[i * b->vectors.stride + i] = 1;
  b->count = 0;
  for (int64_t stop = rows - offset, count; stop > 0; stop -= count) {
    count = b->columns - stop < MAX_UNBLOCKED ? 1 : ig_smaller(stop, IG_REFLECTIONS);
    int64_t corner = stop - count + offset, length = b->columns - corner;
    ig_dense tails = ig_dense_from(reflections, stop - count, corner);
    ig_dense changed = ig_dense_from(b->vectors, corner, corner);
    ig_real weights[IG_REFLECTIONS];
    for (int64_t i = 0; i < count; i++) weights[i] = tails.at[i * tails.stride + i];
    ig_reflections block = {ig_as_read(tails), weights, count, length};
    if (count == 1) ig_reflect_rows(changed, rows - corner, tails.at, weights[0], length);
    else ig_apply_reflections(&block, 1, changed, rows - corner, room);
  }
}

/* A strip may start at any column, since a block of reflections does. */
IG_INLINE int64_t basis_stride(int64_t columns) { return ig_dense_stride(columns + STRIP); }

IG_INLINE int64_t basis_reals(int64_t rows, int64_t columns) {
  int64_t waiting = WAITING_PER_ROW * rows * (int64_t)(sizeof(rotation) / sizeof(ig_real));
  return rows * basis_stride(columns) + waiting;
}

IG_INLINE basis basis_at(ig_real *room, int64_t rows, int64_t columns) {
  ig_dense vectors = {room, basis_stride(columns)};
  rotation *waiting = (rotation *)(room + rows * vectors.stride);
  return (basis){vectors, columns, waiting, 0, WAITING_PER_ROW * rows};
}

void ig_diagonalize_divide(const ig_diagonalize_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t rows = shape->batch ? shape->rows : 0, columns = shape->columns;
  int64_t own = rows * ig_dense_stride(columns) + basis_reals(rows, columns);
  int64_t reals = (2 - shape->symmetric) * own + ig_reflections_scratch(columns) + 2 * rows;
  *work = ig_dense_work(rows ? shape->batch : 0, rows * rows * (16 * columns + 1024), reals);
}

void ig_diagonalize(const ig_diagonalize_shape *shape, const ig_real *matrix,
                    ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                    void *scratch) {
  int64_t rows = shape->rows, columns = shape->columns, other_rows = shape->symmetric ? 0 : rows;
  ig_dense a = {scratch, ig_dense_stride(columns)};
  ig_dense mirror = {a.at + rows * a.stride, ig_dense_stride(other_rows)};
  basis right = basis_at(mirror.at + other_rows * mirror.stride, rows, columns);
  basis left = basis_at(right.vectors.at + basis_reals(rows, columns), other_rows, other_rows);
  ig_real *room = left.vectors.at + basis_reals(other_rows, other_rows);
  ig_real *values = room + ig_reflections_scratch(columns);
  ig_bands bands = {values, values + rows, rows};
  for (int64_t number = begin; number < end; number++) {
    ig_copy_dense(a, ig_in_stack(matrix, &shape->matrix, number), rows, columns);
    if (shape->symmetric) ig_tridiagonalize(a, bands, room);
    else ig_bidiagonalize(a, columns, mirror, bands, room);
    start(&right, rows, a, shape->symmetric, room);
    start(&left, other_rows, mirror, 1, room);
    if (!converges(bands, shape->symmetric ? NULL : &left, &right))
      for (int64_t i = 0; i < rows; i++) values[i] = __builtin_nanf("");
    int64_t top = number * rows;
    epilogue(call, right.vectors.at, right.vectors.stride, top, rows, 0, columns);
    if (other_rows) epilogue(call, left.vectors.at, left.vectors.stride, top, rows, columns, rows);
    epilogue(call, values, 1, top, rows, columns + other_rows, 1);
  }
}
