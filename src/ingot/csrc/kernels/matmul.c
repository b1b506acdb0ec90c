/* Matmul: the blocked GEMM in general, and two GEMV paths for thin operands. */
#include "gemm.h"

typedef enum {
  BLOCKED,
  ONE_ROW, /* One row times prepacked reals, without the cost of setting up blocks. */
  DOTS     /* Both operands are dense along K, and one is too thin to repay packing. */
} method;

#define ROW_UNIT 128 /* The most columns in a unit of ONE_ROW. */
/* With more weights than this, ONE_ROW is memory-bound, and smaller units balance better. */
#define STREAMED_SIZE 65536
#define DOTS_THIN 4 /* The most rows or columns that count as thin. */
#define DOTS_UNIT 32

static ig_gemm as_gemm(const ig_matmul_shape *shape) {
  ig_gemm gemm = {.batch = {shape->batch[0], shape->batch[1]},
                  .groups = 1,
                  .rows = shape->rows,
                  .depth = shape->depth,
                  .columns = shape->columns,
                  .left = &shape->left,
                  .right = &shape->right};
  /* Batches that share B, and are contiguous in A, are just more rows. */
  for (int axis = 1; axis >= 0; axis--) {
    int contiguous = shape->left.batch_stride[axis] == gemm.rows * shape->left.row_stride;
    if (shape->batch[axis] != 1 && !(contiguous && shape->right.batch_stride[axis] == 0)) break;
    gemm.rows *= shape->batch[axis];
    gemm.batch[axis] = 1;
  }
  return gemm;
}

static int64_t row_unit(const ig_matmul_shape *shape) {
  return shape->depth * shape->columns > STREAMED_SIZE ? ROW_UNIT / 2 : ROW_UNIT;
}

static void run_one_row(const ig_matmul_shape *shape, const ig_real *left, const ig_real *right,
                        ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end) {
  _Alignas(IG_CACHE_LINE) ig_real sums[ROW_UNIT];
  ig_tile tile = {.rows = 1,
                  .left_step = shape->left.column_stride,
                  .format = IG_REAL,
                  .row_bytes = IG_PANEL_ROW_BYTES,
                  .panel_bytes = shape->depth * IG_PANEL_ROW_BYTES,
                  .sums = sums};
  int64_t unit = row_unit(shape);
  for (int64_t column = begin * unit; column < end * unit; column += unit) {
    tile.columns = ig_smaller(unit, shape->columns - column);
    tile.right = (const char *)(right + column * shape->depth);
    ig_microkernel_strided(&tile, left, 0, shape->depth);
    epilogue(call, sums, ROW_UNIT, 0, 1, column, tile.columns);
  }
}

/* A unit is all of the thin side by DOTS_UNIT of the other. */
static void run_dots(const ig_matmul_shape *shape, const ig_real *left, const ig_real *right,
                     ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end) {
  int few_rows = shape->rows <= shape->columns;
  int64_t thin = few_rows ? shape->rows : shape->columns;
  int64_t wide = few_rows ? shape->columns : shape->rows;
  int64_t thin_stride = few_rows ? shape->left.row_stride : shape->right.column_stride;
  int64_t wide_stride = few_rows ? shape->right.column_stride : shape->left.row_stride;
  int64_t pieces = ig_ceil_div(wide, DOTS_UNIT);
  for (int64_t unit = begin; unit < end; unit++) {
    int64_t batch = unit / pieces, first = unit % pieces * DOTS_UNIT;
    int64_t outer = batch / shape->batch[1], inner = batch % shape->batch[1];
    const ig_real *a = left + outer * shape->left.batch_stride[0] +
                     inner * shape->left.batch_stride[1];
    const ig_real *b = right + outer * shape->right.batch_stride[0] +
                     inner * shape->right.batch_stride[1];
    int64_t count = ig_smaller(DOTS_UNIT, wide - first), row = batch * shape->rows;
    _Alignas(IG_CACHE_LINE) ig_real sums[DOTS_UNIT];
    for (int64_t i = 0; i < thin; i++) {
      ig_gemv((few_rows ? a : b) + i * thin_stride, (few_rows ? b : a) + first * wide_stride,
              wide_stride, count, shape->depth, sums);
      if (few_rows) epilogue(call, sums, DOTS_UNIT, row + i, 1, first, count);
      else epilogue(call, sums, 1, row + first, count, i, 1);
    }
  }
}

__attribute__((cold)) void ig_matmul_divide(const ig_matmul_shape *shape, const ig_cpu *cpu,
                                            ig_work *work) {
  int64_t batches = shape->batch[0] * shape->batch[1];
  int is_plain = ig_is_plain(&shape->right), is_wide = shape->right.dtype == IG_REAL;
  if (!IG_MANY_ROWS || (batches * shape->rows == 1 && is_wide && !is_plain)) {
    *work = (ig_work){.units = ig_ceil_div(shape->columns, row_unit(shape)),
                      .cost = 2 * ig_ceil_div(shape->columns, IG_LANES) * (shape->depth + 4),
                      .block = {[IG_ALGORITHM] = ONE_ROW}};
    return;
  }
  ig_gemm gemm = as_gemm(shape);
  ig_gemm_divide(&gemm, cpu, work);
  int are_dense = shape->left.column_stride == 1 && shape->right.row_stride == 1;
  int is_thin = ig_smaller(gemm.rows, shape->columns) <= DOTS_THIN;
  if (work->units && is_plain && is_wide && are_dense && is_thin && shape->depth >= IG_LANES) {
    work->block[IG_ALGORITHM] = DOTS;
    work->units = batches * ig_ceil_div(ig_larger(shape->rows, shape->columns), DOTS_UNIT);
    work->scratch = 0;
  }
}

void ig_matmul(const ig_matmul_shape *shape, const ig_real *left, const void *right,
               ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
               void *scratch) {
  method chosen = call->work->block[IG_ALGORITHM];
  if (!IG_MANY_ROWS || chosen == ONE_ROW) {
    run_one_row(shape, left, right, epilogue, call, begin, end);
  } else if (IG_PLAIN_WEIGHTS && chosen == DOTS) {
    run_dots(shape, left, right, epilogue, call, begin, end);
  } else {
    ig_gemm gemm = as_gemm(shape);
    ig_gemm_run(&gemm, left, right, epilogue, call, begin, end, scratch);
  }
}

void ig_matmul_band(const ig_matmul_shape *shape, const ig_real *left, const void *right,
                    ig_epilogue *epilogue, const ig_call *call, int64_t first_row, int64_t end_row,
                    void *scratch) {
  if (!IG_MANY_ROWS || call->work->block[IG_ALGORITHM] == ONE_ROW) {
    run_one_row(shape, left, right, epilogue, call, 0, call->work->units);
  } else {
    ig_gemm gemm = as_gemm(shape);
    ig_gemm_band(&gemm, left, right, epilogue, call, first_row, end_row, scratch);
  }
}
