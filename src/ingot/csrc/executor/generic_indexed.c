/* The generic gather and scatter, which index a flat table by data.

   The grid has three tensors: the elements, int64 offsets, and the table. An element's position in
   the table is its offset plus what the table's strides give. After the grid come the dtype, the
   table's length, and for a scatter 0, or 1 and the kernel table's index of a combining loop. */
#include "grid.h"

enum { ELEMENTS, OFFSETS, TABLE }; /* The grid's tensors. */
enum { DTYPE, LENGTH, COMBINES, COMBINER }; /* The sizes after the grid. */

static int touch_all(ig_checker *checker, const ig_grid *grid, int scatters) {
  int64_t columns = ig_grid_columns(grid);
  return grid->count == 3 && ig_column_stride(grid, TABLE) >= -IG_MAX_EXTENT &&
         ig_column_stride(grid, TABLE) <= IG_MAX_EXTENT &&
         ig_touch_grid(checker, grid, ELEMENTS, grid->rest[DTYPE], scatters ? IG_READS : IG_FILLS,
                       columns) &&
         ig_touch_grid(checker, grid, OFFSETS, IG_INT64, IG_READS, columns) &&
         ig_touch_dense(checker, grid->rest[DTYPE], scatters ? IG_WRITES : IG_READS,
                        grid->rest[LENGTH]);
}

int IG_LINK_NAME(check_gather)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  ig_grid grid;
  return ig_read_grid(sizes, count, &grid) == 2 && touch_all(checker, &grid, 0);
}

int IG_LINK_NAME(check_scatter)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  ig_grid grid;
  int64_t rest = ig_read_grid(sizes, count, &grid);
  if (rest <= COMBINES || rest - COMBINER != grid.rest[COMBINES]) return 0;
  if (rest > COMBINER) {
    const ig_table_entry *loop = ig_loop_at(grid.rest[COMBINER], IG_MAP_LOOP);
    int64_t dtype = grid.rest[DTYPE];
    if (!loop || loop->arity != 2 || loop->result != dtype || loop->first != dtype ||
        loop->others != dtype)
      return 0;
  }
  return touch_all(checker, &grid, 1);
}

static void divide_gather(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  ig_grid grid = ig_grid_of(sizes);
  ig_divide_grid(&grid, 0, ig_column_stride(&grid, OFFSETS) ? 64 : 4, work);
}

/* Updates may collide, so one thread must make them all, in order. A cost of 0 ensures that. */
static void divide_scatter(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  divide_gather(sizes, cpu, work);
  work->cost = 0;
}

static inline void copy_element(void *to, const void *from, int width) {
  if (width == 4) __builtin_memmove(to, from, 4);
  else if (width == 8) __builtin_memmove(to, from, 8);
  else if (width == 2) __builtin_memmove(to, from, 2);
  else __builtin_memmove(to, from, 1);
}

static int run_indexed(const ig_call *call, int64_t begin, int64_t end, int scatters) {
  const ig_grid grid = ig_grid_of(call->sizes);
  const int width = ig_width(grid.rest[DTYPE]);
  const uint64_t length = grid.rest[LENGTH];
  const int64_t element_step = ig_column_stride(&grid, ELEMENTS);
  const int64_t offset_step = ig_column_stride(&grid, OFFSETS);
  const int64_t table_step = ig_column_stride(&grid, TABLE);
  ig_map_loop *combine =
      scatters && grid.rest[COMBINES] ? ig_kernel_table[grid.rest[COMBINER]].map : NULL;
  const int is_contiguous = offset_step == 0 && element_step == 1 && table_step == 1;
  for (int64_t unit = begin; unit < end; unit++) {
    ig_patch patch;
    ig_find_patch(&grid, call->work, unit, &patch);
    const int run = is_contiguous ? patch.columns : 1;
    for (int64_t row = 0; row < patch.rows; row++) {
      int64_t at[3];
      for (int i = 0; i < 3; i++) at[i] = patch.start[i] + row * ig_row_stride(&grid, i);
      /* Volatile, so that each offset is read once, and the value checked is the value used. */
      const volatile int64_t *offsets = (const int64_t *)call->operands[OFFSETS] + at[OFFSETS];
      for (int64_t column = 0; column < patch.columns; column += run) {
        uint64_t place = offsets[column * offset_step] + at[TABLE] + column * table_step;
        if (place >= length || (uint64_t)run > length - place)
          return ig_fail(call, IG_FAULT_INDEX, place, length);
        char *slot = (char *)call->operands[TABLE] + place * width;
        char *element =
            (char *)call->operands[ELEMENTS] + (at[ELEMENTS] + column * element_step) * width;
        char *to = scatters ? slot : element, *from = scatters ? element : slot;
        if (combine) {
          if (combine(call, run, slot, (const void *[]){slot, element})) return 1;
        } else if (run == 1) {
          copy_element(to, from, width);
        } else {
          __builtin_memmove(to, from, run * width);
        }
      }
    }
  }
  return 0;
}

static int run_gather(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  (void)scratch;
  return run_indexed(call, begin, end, 0);
}

static int run_scatter(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  (void)scratch;
  return run_indexed(call, begin, end, 1);
}

const ig_kernel IG_LINK_NAME(generic_gather) = {divide_gather, run_gather};
const ig_kernel IG_LINK_NAME(generic_scatter) = {divide_scatter, run_scatter};
