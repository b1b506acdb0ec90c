/* Solves lower triangular systems. A unit is some columns of one right-hand side. */
#include "dense.h"

#define UNIT_COLUMNS (4 * IG_STRIP)

void ig_substitute_divide(const ig_substitute_shape *shape, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  int64_t rows = shape->rows, width = ig_dense_stride(ig_smaller(shape->columns, UNIT_COLUMNS));
  int64_t units = rows ? shape->batch * ig_ceil_div(shape->columns, UNIT_COLUMNS) : 0;
  *work = ig_dense_work(units, units ? rows * rows / 2 * width : 0, rows * width);
}

void ig_substitute(const ig_substitute_shape *shape, const ig_real *triangle, const ig_real *given,
                   ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                   void *scratch) {
  ig_dense x = {scratch, ig_dense_stride(ig_smaller(shape->columns, UNIT_COLUMNS))};
  for (int64_t unit = begin, rows = shape->rows; unit < end; unit++) {
    int64_t number = unit;
    int64_t first =
        ig_split_digit(&number, ig_ceil_div(shape->columns, UNIT_COLUMNS)) * UNIT_COLUMNS;
    int64_t columns = ig_smaller(UNIT_COLUMNS, shape->columns - first);
    ig_copy_dense(x, ig_strided_from(ig_in_stack(given, &shape->given, number), 0, first), rows,
                  columns);
    ig_solve_lower(ig_in_stack(triangle, &shape->triangle, number), x, rows, columns, shape->unit);
    epilogue(call, x.at, x.stride, number * rows, rows, first, columns);
  }
}
