/* Checks a grid, parts it into patches, and copies patches. */
#include "grid.h"

#include "simd.h"

/* The slots of `ig_work.block`. */
enum { PATCH_ROWS, PATCH_COLUMNS, ROW_BLOCKS, COLUMN_BLOCKS };

int64_t ig_read_grid(const int64_t *sizes, int64_t count, ig_grid *grid) {
  if (count < 2 || sizes[0] < 2 || sizes[0] > IG_MAX_AXES || sizes[1] < 1 ||
      sizes[1] > IG_MAX_TENSORS || count < 2 + sizes[0] * (sizes[1] + 1))
    return -1;
  *grid = ig_grid_of(sizes);
  return ig_points(grid->rank, grid->extents) < 0 ? -1 : sizes + count - grid->rest;
}

int ig_touch_grid(ig_checker *checker, const ig_grid *grid, int tensor, int64_t dtype, int access,
                  int64_t columns) {
  int64_t extents[IG_MAX_AXES];
  for (int axis = 0; axis < grid->rank; axis++)
    extents[axis] = axis + 1 < grid->rank ? grid->extents[axis] : columns;
  return ig_touch(checker, dtype, access, grid->rank, extents, grid->strides + tensor * grid->rank);
}

const ig_table_entry *ig_loop_at(int64_t number, ig_table_entry_kind kind) {
  int exists = number >= 0 && number < ig_kernel_table_size && ig_kernel_table[number].kind == kind;
  return exists ? &ig_kernel_table[number] : NULL;
}

__attribute__((cold)) void ig_divide_grid(const ig_grid *grid, int whole_rows, int64_t cost,
                                          ig_work *work) {
  int64_t rows = grid->extents[grid->rank - 2], columns = ig_grid_columns(grid);
  int64_t lines = ig_points(grid->rank - 1, grid->extents);
  int64_t *blocking = work->block;
  *work = (ig_work){0};
  if (!lines || !(columns || whole_rows)) return;
  int64_t parts = blocking[COLUMN_BLOCKS] = whole_rows ? 1 : ig_ceil_div(columns, IG_PATCH_SIZE);
  blocking[PATCH_COLUMNS] =
      parts == 1 ? columns : ig_ceil_div(ig_ceil_div(columns, parts), 16) * 16;
  if (!whole_rows) blocking[COLUMN_BLOCKS] = ig_ceil_div(columns, blocking[PATCH_COLUMNS]);
  int64_t fitting = blocking[COLUMN_BLOCKS] > 1 ? 1 : IG_PATCH_SIZE / ig_larger(columns, 1);
  /* A reduction may take neighbouring rows in the lanes of a vector. */
  blocking[PATCH_ROWS] = ig_smaller(rows, whole_rows ? 16 * ig_larger(fitting / 4, 1) : fitting);
  blocking[ROW_BLOCKS] = ig_ceil_div(rows, blocking[PATCH_ROWS]);
  work->units = lines / rows * blocking[ROW_BLOCKS] * blocking[COLUMN_BLOCKS];
  /* Finding a patch costs about 64 cycles. */
  work->cost = ig_ceil_div(lines * columns, 16) * cost + work->units * 64;
}

void ig_find_patch(const ig_grid *grid, const ig_work *work, int64_t unit, ig_patch *patch) {
  const int64_t *blocking = work->block;
  int64_t column = ig_split_digit(&unit, blocking[COLUMN_BLOCKS]) * blocking[PATCH_COLUMNS];
  int64_t row = ig_split_digit(&unit, blocking[ROW_BLOCKS]) * blocking[PATCH_ROWS];
  patch->columns = ig_smaller(blocking[PATCH_COLUMNS], ig_grid_columns(grid) - column);
  patch->rows = ig_smaller(blocking[PATCH_ROWS], grid->extents[grid->rank - 2] - row);
  for (int i = 0; i < grid->count; i++)
    patch->start[i] = row * ig_row_stride(grid, i) + column * ig_column_stride(grid, i);
  for (int axis = grid->rank - 3; unit > 0; axis--) {
    int64_t at = ig_split_digit(&unit, grid->extents[axis]);
    for (int i = 0; i < grid->count; i++)
      patch->start[i] += at * grid->strides[i * grid->rank + axis];
  }
}

IG_INLINE void copy_elements(const ig_rows *job, int width) {
  const ig_rows r = *job;
  for (int64_t row = 0; row < r.rows; row++)
    for (int64_t column = 0; column < r.columns; column++)
      __builtin_memmove((char *)r.to + (row * r.to_row + column * r.to_column) * width,
              (const char *)r.from + (row * r.from_row + column * r.from_column) * width, width);
}

void ig_copy_rows(const ig_rows *job, int width) {
  int is_long = job->to_column == 1 && job->columns >= 8;
  if (is_long && job->from_column == 1) {
    for (int64_t row = 0; row < job->rows; row++)
      __builtin_memmove((char *)job->to + row * job->to_row * width,
              (const char *)job->from + row * job->from_row * width, job->columns * width);
  } else if (is_long && job->from_column == 0 && width == sizeof(float)) {
    for (int64_t row = 0; row < job->rows; row++) {
      float *to = (float *)job->to + row * job->to_row;
      uint32_t bits; /* These may be an integer's, so they must not pass through float math. */
      __builtin_memcpy(&bits, (const float *)job->from + row * job->from_row, sizeof bits);
      ig_vec copies = (ig_vec)((ig_bits){0} | bits);
      for (int64_t at = 0; at < job->columns; at += IG_LANES)
        ig_store_first(to + at, copies, ig_smaller(job->columns - at, IG_LANES));
    }
  } else if (width == 1) copy_elements(job, 1);
  else if (width == 2) copy_elements(job, 2);
  else if (width == 4) copy_elements(job, 4);
  else copy_elements(job, 8);
}
