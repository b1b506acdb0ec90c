/* The generic kernel for pointwise work and copies: a small vectorized interpreter. It takes a
   patch at a time through a chain of loops, so that intermediate results stay in L1.

   A register holds one patch. The first are the grid's tensors, and each loop's result adds one.
   After the grid come each tensor's dtype, the number of loops, and for each loop its index in the
   kernel table and the registers that it reads. The last register is stored. */
#include "grid.h"

enum { MAX_REGISTERS = 128, REGISTER_BYTES = IG_PATCH_SIZE * 8 + 64 };

int IG_LINK_NAME(check_map)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  ig_grid grid;
  if (ig_read_grid(sizes, count, &grid) < 0 || sizes + count - grid.rest <= grid.count) return 0;
  uint8_t dtypes[MAX_REGISTERS];
  for (int i = 0; i < grid.count; i++) {
    int access = i ? IG_READS : IG_FILLS;
    if (!ig_touch_grid(checker, &grid, i, grid.rest[i], access, ig_grid_columns(&grid))) return 0;
    dtypes[i] = grid.rest[i];
  }
  const int64_t *word = grid.rest + grid.count, *end = sizes + count;
  int64_t loops = *word++, filled = grid.count;
  for (; loops > 0; loops--, filled++) {
    const ig_table_entry *loop = word < end ? ig_loop_at(*word++, IG_MAP_LOOP) : NULL;
    if (!loop || filled == MAX_REGISTERS || end - word < loop->arity) return 0;
    for (int i = 0; i < loop->arity; i++, word++)
      if (*word < 1 || *word >= filled || dtypes[*word] != (i ? loop->others : loop->first))
        return 0;
    dtypes[filled] = loop->result;
  }
  return !loops && word == end && filled > 1 && dtypes[filled - 1] == dtypes[0];
}

static void divide_map(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  ig_grid grid = ig_grid_of(sizes);
  int64_t registers = grid.count + grid.rest[grid.count];
  ig_divide_grid(&grid, 0, 3 * registers, work);
  work->scratch = registers * REGISTER_BYTES;
}

static int is_dense(const ig_grid *grid, const ig_patch *patch, int tensor) {
  return (patch->columns == 1 || ig_column_stride(grid, tensor) == 1) &&
         (patch->rows == 1 || ig_row_stride(grid, tensor) == patch->columns);
}

static char *first_element(const ig_call *call, const ig_grid *grid, const ig_patch *patch,
                           int tensor) {
  return (char *)call->operands[tensor] + patch->start[tensor] * ig_width(grid->rest[tensor]);
}

static int run_map(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  const ig_grid grid = ig_grid_of(call->sizes);
  const int loops = grid.rest[grid.count];
  char (*storage)[REGISTER_BYTES] = scratch;
  const void *registers[MAX_REGISTERS], *operands[IG_MAX_TENSORS];
  ig_patch patches[2]; /* The current and the previous one, by turns. */
  patches[~begin & 1].rows = 0;
  for (int64_t unit = begin; unit < end; unit++) {
    ig_patch *patch = &patches[unit & 1], *previous = &patches[~unit & 1];
    ig_find_patch(&grid, call->work, unit, patch);
    ig_rows out = {patch->rows, patch->columns, first_element(call, &grid, patch, 0),
                   ig_row_stride(&grid, 0), ig_column_stride(&grid, 0), NULL, patch->columns, 1};
    int same_shape = patch->rows == previous->rows && patch->columns == previous->columns;
    for (int i = 1; i < grid.count; i++) {
      ig_rows in = {patch->rows, patch->columns, storage[i], patch->columns, 1,
                    first_element(call, &grid, patch, i), ig_row_stride(&grid, i),
                    ig_column_stride(&grid, i)};
      if (!loops) {
        out.from = in.from, out.from_row = in.from_row, out.from_column = in.from_column;
      } else if (is_dense(&grid, patch, i)) {
        registers[i] = in.from;
      } else if (!same_shape || patch->start[i] != previous->start[i]) {
        /* Otherwise the register still holds these elements, from the previous patch. */
        ig_copy_rows(&in, ig_width(grid.rest[i]));
        registers[i] = storage[i];
      }
    }
    const int64_t *word = grid.rest + grid.count + 1;
    for (int i = 0; i < loops; i++) {
      const ig_table_entry *loop = &ig_kernel_table[*word++];
      for (int j = 0; j < loop->arity; j++) operands[j] = registers[*word++];
      void *to = i + 1 == loops && is_dense(&grid, patch, 0) ? out.to : storage[grid.count + i];
      if (loop->map(call, patch->rows * patch->columns, to, operands)) return 1;
      out.from = registers[grid.count + i] = to;
    }
    int is_stored = loops ? out.from == out.to
                          : out.from == out.to && is_dense(&grid, patch, 0) &&
                                is_dense(&grid, patch, grid.count - 1);
    if (!is_stored) ig_copy_rows(&out, ig_width(grid.rest[0]));
  }
  return 0;
}

const ig_kernel IG_LINK_NAME(generic_map) = {divide_map, run_map};

/* Iota: fills its operand with 0, 1, 2 and so on, as int64. Its one size is their number. */
int IG_LINK_NAME(check_iota)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  return count == 1 && ig_touch_dense(checker, IG_INT64, IG_FILLS, sizes[0]);
}

static void divide_iota(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  *work = (ig_work){.units = sizes[0], .cost = sizes[0]};
}

static int run_iota(const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  (void)scratch;
  for (int64_t *to = call->operands[0]; begin < end; begin++) to[begin] = begin;
  return 0;
}

const ig_kernel IG_LINK_NAME(generic_iota) = {divide_iota, run_iota};
