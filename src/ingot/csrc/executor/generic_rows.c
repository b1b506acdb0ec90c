/* The generic kernels that reduce, scan or sort the last axis. The grid has two tensors, the result
   and the operand, and one more size follows it. */
#include "grid.h"
#include "sort.h"

static int read_pair(const int64_t *sizes, int64_t count, ig_grid *grid) {
  return ig_read_grid(sizes, count, grid) == 1 && grid->count == 2;
}

static int touch_pair(ig_checker *checker, const ig_grid *grid, int dtype, int64_t results) {
  return ig_touch_grid(checker, grid, 0, dtype, IG_FILLS, results) &&
         ig_touch_grid(checker, grid, 1, dtype, IG_READS, ig_grid_columns(grid));
}

static ig_rows rows_of(const ig_call *call, const ig_grid *grid, int64_t unit, int width) {
  ig_patch patch;
  ig_find_patch(grid, call->work, unit, &patch);
  return (ig_rows){patch.rows, patch.columns,
                   (char *)call->operands[0] + patch.start[0] * width, ig_row_stride(grid, 0),
                   ig_column_stride(grid, 0),
                   (char *)call->operands[1] + patch.start[1] * width, ig_row_stride(grid, 1),
                   ig_column_stride(grid, 1)};
}

/* The last size is the index in the kernel table of a loop that reduces or scans. */
int IG_LINK_NAME(check_fold)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  ig_grid grid;
  if (!read_pair(sizes, count, &grid)) return 0;
  const ig_table_entry *reduce = ig_loop_at(*grid.rest, IG_REDUCE_LOOP);
  const ig_table_entry *scan = ig_loop_at(*grid.rest, IG_SCAN_LOOP);
  if (reduce) return touch_pair(checker, &grid, reduce->result, 1);
  return scan && touch_pair(checker, &grid, scan->result, ig_grid_columns(&grid));
}

static void divide_fold(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  ig_grid grid = ig_grid_of(sizes);
  const ig_table_entry *loop = &ig_kernel_table[*grid.rest];
  ig_divide_grid(&grid, 1, loop->kind == IG_REDUCE_LOOP && loop->result == IG_FLOAT32 ? 4 : 48,
                 work);
}

static int run_fold(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  (void)scratch;
  const ig_grid grid = ig_grid_of(call->sizes);
  const ig_table_entry *loop = &ig_kernel_table[*grid.rest];
  for (int64_t unit = begin; unit < end; unit++) {
    ig_rows rows = rows_of(call, &grid, unit, ig_width(loop->result));
    loop->rows(&rows);
  }
  return 0;
}

const ig_kernel IG_LINK_NAME(generic_fold) = {divide_fold, run_fold};

/* The last size is how many positions to keep. */
int IG_LINK_NAME(check_argsort)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  ig_grid grid;
  return read_pair(sizes, count, &grid) && *grid.rest <= ig_grid_columns(&grid) &&
         touch_pair(checker, &grid, IG_INT64, *grid.rest);
}

/* The last size is the rank whose position is wanted. */
int IG_LINK_NAME(check_argselect)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  ig_grid grid;
  return read_pair(sizes, count, &grid) && 0 <= *grid.rest &&
         *grid.rest < ig_grid_columns(&grid) && touch_pair(checker, &grid, IG_INT64, 1);
}

static void divide_argsort(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  ig_grid grid = ig_grid_of(sizes);
  ig_divide_grid(&grid, 1, 256, work);
  work->scratch = 4 * ig_grid_columns(&grid) * sizeof(int64_t);
}

static int find_ranks(const ig_call *call, int64_t begin, int64_t end, int64_t *items,
                      int64_t first, int64_t keep) {
  const ig_grid grid = ig_grid_of(call->sizes);
  for (int64_t unit = begin; keep && unit < end; unit++) {
    const ig_rows r = rows_of(call, &grid, unit, sizeof(int64_t));
    for (int64_t row = 0; row < r.rows; row++) {
      for (int64_t i = 0; i < r.columns; i++)
        items[i] = ((const int64_t *)r.from)[row * r.from_row + i * r.from_column];
      ig_sort(items, r.columns, first, keep);
      for (int64_t i = 0; i < keep; i++)
        ((int64_t *)r.to)[row * r.to_row + i * r.to_column] = items[r.columns + first + i];
    }
  }
  return 0;
}

static int run_argsort(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  return find_ranks(call, begin, end, scratch, 0, *ig_grid_of(call->sizes).rest);
}

static int run_argselect(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  return find_ranks(call, begin, end, scratch, *ig_grid_of(call->sizes).rest, 1);
}

const ig_kernel IG_LINK_NAME(generic_argsort) = {divide_argsort, run_argsort};
const ig_kernel IG_LINK_NAME(generic_argselect) = {divide_argsort, run_argselect};
