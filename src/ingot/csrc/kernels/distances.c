/* Squared Euclidean distances from some points to others. A unit is a block of the result.

   Most come from a product, as |x|^2 + |y|^2 - 2 x.y, with the origin amid the unit's rows. That
   cancels for nearby points, so those pairs are measured again from their differences. */
#include "dense.h"

#define UNIT_ROWS 384
#define UNIT_COLUMNS 2048
#define TILE_ROWS 24
#define DEPTH_BLOCK 128
/* A smaller share of |x|^2 + |y|^2 has lost more than three bits. */
#define LEAST_SHARE 0.125f

/* Points as they were given, and measured from the origin with their squared lengths. */
typedef struct {
  const ig_real *given;
  int64_t stride, count;
  ig_dense centered;
  ig_real *squares;
} points;

static void find_mean(const points *x, int64_t depth, ig_real *mean) {
  __builtin_memset(mean, 0, depth * sizeof *mean);
  for (int64_t i = 0; i < x->count; i++)
    ig_add_multiple(mean, x->given + i * x->stride, (ig_real)1 / x->count, depth);
}

static void center_as_rows(points *x, int64_t depth, const ig_real *origin) {
  for (int64_t i = 0; i < x->count; i++) {
    ig_real *row = x->centered.at + i * x->centered.stride;
    __builtin_memcpy(row, x->given + i * x->stride, depth * sizeof *row);
    ig_add_multiple(row, origin, -1, depth);
    x->squares[i] = ig_dot(row, row, depth);
  }
}

static void center_as_columns(points *y, int64_t depth, const ig_real *origin) {
  ig_copy_dense(y->centered, (ig_strided){y->given, 1, y->stride}, depth, y->count);
  for (int64_t at = 0; at < y->count; at += IG_LANES) {
    ig_vec total = {0};
    for (int64_t from = 0; from < depth; from += 16) {
      ig_vec part = {0};
      for (int64_t k = from; k < ig_smaller(from + 16, depth); k++) {
        ig_vec moved = ig_load(y->centered.at + k * IG_STRIP + at) - origin[k];
        ig_store(y->centered.at + k * IG_STRIP + at, moved);
        part = ig_fma(moved, moved, part);
      }
      total += part;
    }
    ig_store(y->squares + at, total);
  }
}

static ig_real from_differences(const ig_real *x, const ig_real *y, int64_t depth) {
  ig_vec sum = {0};
  IG_IN_VECTORS(0, depth) {
    ig_vec difference = ig_load_first(x + at, count) - ig_load_first(y + at, count);
    sum = ig_fma(difference, difference, sum);
  }
  return ig_sum_lanes(sum);
}

/* Fills `result`, whose rows are IG_STRIP apart, for so many of the points `x` from `top` on. */
static void measure(const points *x, int64_t top, int64_t rows, const points *y, int64_t depth,
                    ig_real *result) {
  ig_tile tile = {.rows = rows,
                  .columns = y->count,
                  .left_step = 1,
                  .format = IG_REAL,
                  .row_bytes = IG_STRIP * sizeof(ig_real),
                  .panel_bytes = IG_PANEL_ROW_BYTES,
                  .sums = result,
                  .stride = IG_STRIP};
  for (int64_t from = 0; from < depth; from += DEPTH_BLOCK, tile.accumulate = 1) {
    tile.right = (const char *)(y->centered.at + from * IG_STRIP);
    ig_microkernel_strided(&tile, ig_dense_from(x->centered, top, from).at, x->centered.stride,
                           ig_smaller(DEPTH_BLOCK, depth - from));
  }
  for (int64_t i = top; i < top + rows; i++, result += IG_STRIP)
    IG_IN_VECTORS(0, y->count) {
      ig_vec both = ig_load(y->squares + at) + x->squares[i];
      ig_vec square = ig_fma(ig_splat(-2), ig_load(result + at), both);
      ig_mask is_exact = square > both * LEAST_SHARE;
      ig_store(result + at, square);
      if (ig_all(is_exact)) continue;
      for (int64_t j = at; j < at + count; j++)
        if (!is_exact[j - at])
          result[j] = from_differences(x->given + i * x->stride, y->given + j * y->stride, depth);
    }
}

void ig_distances_divide(const ig_distances_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t rows = ig_smaller(shape->rows, UNIT_ROWS), stride = ig_dense_stride(shape->depth);
  int64_t blocks = ig_ceil_div(shape->rows, UNIT_ROWS) * ig_ceil_div(shape->columns, UNIT_COLUMNS);
  *work = ig_dense_work(shape->batch * blocks,
                        rows * ig_smaller(shape->columns, UNIT_COLUMNS) * shape->depth,
                        (IG_STRIP + rows + 1) * stride + (TILE_ROWS + 1) * IG_STRIP + rows);
}

void ig_distances(const ig_distances_shape *shape, const ig_real *left, const ig_real *right,
                  ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                  void *scratch) {
  int64_t depth = shape->depth, stride = ig_dense_stride(depth);
  ig_real *result = scratch;
  points y = {.stride = shape->right_row, .squares = result + TILE_ROWS * IG_STRIP};
  y.centered = (ig_dense){y.squares + IG_STRIP, IG_STRIP};
  ig_real *origin = y.centered.at + IG_STRIP * stride;
  points x = {.stride = shape->left_row, .centered = {origin + stride, stride}};
  x.squares = x.centered.at + ig_smaller(shape->rows, UNIT_ROWS) * stride;
  for (int64_t unit = begin; unit < end; unit++) {
    int64_t number = unit;
    int64_t first =
        ig_split_digit(&number, ig_ceil_div(shape->columns, UNIT_COLUMNS)) * UNIT_COLUMNS;
    int64_t top = ig_split_digit(&number, ig_ceil_div(shape->rows, UNIT_ROWS)) * UNIT_ROWS;
    int64_t stop = ig_smaller(first + UNIT_COLUMNS, shape->columns);
    x.given = left + number * shape->left_batch + top * x.stride;
    x.count = ig_smaller(UNIT_ROWS, shape->rows - top);
    find_mean(&x, depth, origin);
    center_as_rows(&x, depth, origin);
    for (int64_t column = first; column < stop; column += IG_STRIP) {
      y.given = right + number * shape->right_batch + column * y.stride;
      y.count = ig_smaller(IG_STRIP, stop - column);
      center_as_columns(&y, depth, origin);
      for (int64_t row = 0; row < x.count; row += TILE_ROWS) {
        int64_t rows = ig_smaller(TILE_ROWS, x.count - row);
        measure(&x, row, rows, &y, depth, result);
        epilogue(call, result, IG_STRIP, number * shape->rows + top + row, rows, column, y.count);
      }
    }
  }
}
