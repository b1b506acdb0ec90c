/* What the generic kernels over strided tensors share. A grid is their iteration space. */
#pragma once

#include "kernel_table.h"
#include "scalar.h"

#define IG_MAX_AXES 64
#define IG_MAX_TENSORS 32

/* The start of such a kernel's sizes: the rank (2 or more), the number of tensors, the extents, and
   the strides of each tensor. The first tensor is the result. */
typedef struct {
  int rank, count;
  const int64_t *extents, *strides;
  const int64_t *rest; /* The kernel's own sizes. */
} ig_grid;

/* One unit of work: a tile of the last two axes. */
typedef struct {
  int64_t rows, columns;
  int64_t start[IG_MAX_TENSORS]; /* Its offset in each tensor, in elements. */
} ig_patch;

IG_SCALAR ig_grid ig_grid_of(const int64_t *sizes) {
  int rank = sizes[0], count = sizes[1];
  return (ig_grid){rank, count, sizes + 2, sizes + 2 + rank, sizes + 2 + rank * (count + 1)};
}

IG_SCALAR int64_t ig_row_stride(const ig_grid *grid, int tensor) {
  return grid->strides[(tensor + 1) * grid->rank - 2];
}

IG_SCALAR int64_t ig_column_stride(const ig_grid *grid, int tensor) {
  return grid->strides[(tensor + 1) * grid->rank - 1];
}

IG_SCALAR int64_t ig_grid_columns(const ig_grid *grid) { return grid->extents[grid->rank - 1]; }

/* Gives how many sizes follow the grid, or -1 if the sizes do not begin with one. */
#define ig_read_grid IG_LINK_NAME(read_grid)
int64_t ig_read_grid(const int64_t *sizes, int64_t count, ig_grid *grid);

/* As `ig_touch`, for a tensor of the grid whose last axis is `columns` long. */
#define ig_touch_grid IG_LINK_NAME(touch_grid)
int ig_touch_grid(ig_checker *checker, const ig_grid *grid, int tensor, int64_t dtype, int access,
                  int64_t columns);

/* Entry `number` of the kernel table if it exists and has that kind, or else NULL. */
#define ig_loop_at IG_LINK_NAME(loop_at)
const ig_table_entry *ig_loop_at(int64_t number, ig_table_entry_kind kind);

/* The most elements in a patch, unless rows must stay whole. A few dozen patches fit in L1. */
#define IG_PATCH_SIZE 512

/* Cuts the grid into patches, in row-major order. `cost` is the cycles for 16 elements. With
   `whole_rows` the last axis is not cut, and may be empty. */
#define ig_divide_grid IG_LINK_NAME(divide_grid)
void ig_divide_grid(const ig_grid *grid, int whole_rows, int64_t cost, ig_work *work);

#define ig_find_patch IG_LINK_NAME(find_patch)
void ig_find_patch(const ig_grid *grid, const ig_work *work, int64_t unit, ig_patch *patch);

/* Copies a strided matrix whose elements have `width` bytes. */
#define ig_copy_rows IG_LINK_NAME(copy_rows)
void ig_copy_rows(const ig_rows *rows, int width);
