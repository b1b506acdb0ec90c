/* The blocked GEMM driver: cache blocking, packing, prefetching, and the division of work.

   A unit of work is an MC by NC block of C. It takes B one strip and KC rows at a time, keeps that
   block in L2 while the rows of A pass over it, and meanwhile prefetches the next block. Unlike
   BLIS it never packs A, and it packs B only if B cannot be read well in place. */
#include "gemm.h"

/* Which strips of B are packed, and not read in place. */
enum { PACK_NONE, PACK_LAST, PACK_ALL };

/* How the next block of B is prefetched. */
enum {
  PREFETCH_NONE,
  PREFETCH_NEXT,
  PREFETCH_ONCE,    /* Panels, of a B that then stays in L2. */
  PREFETCH_COLUMNS, /* A dense transposed strip, which is one stretch of memory. */
  PREFETCH_WIDE /* Row-major, in units many strips wide and blocks a few rows deep. */
};

/* In reals. The sums, and then the packed strip, use the stack if they fit, or else scratch. */
#define STACK_SIZE IG_REALS(IG_NO_VECTORS && !IG_PLAIN_WEIGHTS ? 512 : 6144)
/* A plain B of this many elements is small. This decides KC, so it cannot follow the cache. */
#define SMALL_MATRIX 65536
#define MAX_KC 1024
#define MIN_MC 48
/* Up to this many rows, a GEMM is bound by the memory traffic of reading B once. */
#define FEW_ROWS 12
#define ROWS_PER_THREAD 40 /* With this many rows for each thread, threads divide the rows. */
#define PACKED_KC 384      /* KC if B is packed into scratch. */
#define STACK_KC 64        /* KC if B is packed onto the stack. */
#define WIDE_KC 32         /* KC with PREFETCH_WIDE. */
/* So few rows at the end of a unit join the rows before them, to be shared among their tiles. */
#define STUB_ROWS 3

/* The rows that the microkernel, and then the epilogue, take at once. */
IG_INLINE int64_t rows_at_once(int64_t strip) {
  return strip > 2 * IG_STRIP ? IG_MR : strip > IG_STRIP / 2 ? 2 * IG_MR : 4 * IG_MR;
}

/* The sizes, in reals, of the partial sums of C and of the packed strip of B. */
typedef struct {
  int64_t sums, packed;
  int sums_on_stack, packed_on_stack;
} buffers;

static buffers size_buffers(const ig_gemm *gemm, const int64_t *blocking) {
  int64_t rows = ig_smaller(blocking[MC], gemm->rows), strip = blocking[STRIP];
  buffers sizes = {.sums = (rows_at_once(strip) + STUB_ROWS) * strip};
  if (blocking[KC] < gemm->depth) sizes.sums = rows * blocking[NC];
  if (IG_PLAIN_WEIGHTS && blocking[PACKING] != PACK_NONE) sizes.packed = blocking[KC] * IG_STRIP;
  sizes.sums_on_stack = sizes.sums <= STACK_SIZE;
  sizes.packed_on_stack = sizes.sums_on_stack * sizes.sums + sizes.packed <= STACK_SIZE;
  return sizes;
}

static int choose_packing(const ig_gemm *gemm) {
  const ig_matrix *right = gemm->right;
  if (right->column_stride != 1) return PACK_ALL;
  /* Rows that lie far apart conflict in a few cache sets, and each takes a TLB entry. */
  int64_t stride = ig_larger(right->row_stride, -right->row_stride);
  int compact = stride <= 2 * IG_STRIP || stride * gemm->depth <= SMALL_MATRIX / 4;
  if (!compact && gemm->rows > FEW_ROWS) return PACK_ALL;
  return gemm->columns % IG_LANES ? PACK_LAST : PACK_NONE;
}

static int choose_prefetch(const ig_gemm *gemm, int packing) {
  const ig_matrix *right = gemm->right;
  int large = gemm->depth * gemm->columns > SMALL_MATRIX;
  if (packing != PACK_ALL && gemm->rows <= FEW_ROWS && large) return PREFETCH_WIDE;
  if (gemm->rows <= IG_MR) return PREFETCH_NONE;
  if (right->column_stride == 1) return PREFETCH_NEXT;
  int dense = right->row_stride == 1 && right->column_stride == gemm->depth;
  return dense ? PREFETCH_COLUMNS : PREFETCH_NONE;
}

/* Chooses the blocks for a B that is not prepacked, with the limit of MC in place of MC. */
static void block_plain(const ig_gemm *gemm, int threads, int64_t *blocking) {
  int64_t rows = gemm->rows, depth = gemm->depth, columns = gemm->columns;
  int64_t gemm_count = gemm->batch[0] * gemm->batch[1] * gemm->groups, depth_limit = MAX_KC;
  blocking[PACKING] = choose_packing(gemm);
  blocking[PREFETCH] = choose_prefetch(gemm, blocking[PACKING]);
  blocking[NC] = blocking[STRIP] = IG_STRIP;
  blocking[MC] = IG_MAX_MC;
  if (blocking[PREFETCH] == PREFETCH_WIDE) {
    int64_t room = (STACK_SIZE - WIDE_KC * IG_STRIP) / rows & -IG_STRIP;
    blocking[NC] =
        ig_block_size(columns, ig_smaller(room, ig_ceil_div(columns, threads)), IG_STRIP);
    depth_limit = WIDE_KC;
  } else if (blocking[PACKING] != PACK_NONE) {
    /* Where scratch would be large compared with the operands, blocks must fit the stack. */
    int on_stack = gemm_count * (rows * (depth + columns) + depth * columns) <= SMALL_MATRIX;
    on_stack |= rows <= 2 * FEW_ROWS;
    depth_limit = on_stack ? STACK_KC : PACKED_KC;
    if (on_stack && depth > depth_limit)
      blocking[MC] = (STACK_SIZE / IG_STRIP - depth_limit) / IG_MR * IG_MR;
  }
  blocking[KC] = ig_block_size(depth, depth_limit, IG_PANEL);
}

/* The same for a prepacked B. L2 holds this block of B and the next, and MC by KC of A. */
static void block_prepacked(const ig_gemm *gemm, const ig_cpu *cpu, int divides_rows,
                            int64_t *blocking) {
  int is_words = ig_is_words(gemm->right->dtype);
  int64_t multiple = is_words && gemm->scaling->group_rows ? gemm->scaling->group_rows : IG_PANEL;
  int64_t kc = blocking[KC] = ig_block_size(gemm->depth, MAX_KC, multiple);
  int64_t columns = ig_round_up(gemm->columns, IG_PANEL);
  int64_t narrowest = gemm->rows < IG_MR ? IG_STRIP : ig_larger(IG_NR, 2 * IG_PANEL);
  /* Narrow tiles would read A too often, unless many lie side by side. Wide ones keep B in L1. */
  int64_t room = IG_NR < IG_STRIP ? ig_l2_reals(cpu, 2) : IG_L1_REALS;
  int64_t widest = ig_within(room / kc & -narrowest, narrowest, IG_MAX_NC);
  if (!divides_rows && cpu->threads > 1) widest = ig_smaller(widest, IG_STRIP);
  blocking[NC] = blocking[STRIP] = ig_smaller(ig_block_size(columns, widest, narrowest), columns);
  /* A few rows only stream B, and so threads share it evenly. */
  if (is_words && gemm->rows < IG_MR) {
    int64_t units = ig_round_up(ig_ceil_div(columns, IG_MAX_NC), cpu->threads);
    blocking[NC] = blocking[STRIP] = ig_round_up(ig_ceil_div(columns, units), IG_PANEL);
  }
  /* With several blocks of K, a wider unit reads A less often, but keeps more partial sums. */
  if (kc < gemm->depth) {
    int64_t affordable = ig_smaller((gemm->depth + gemm->columns) / 16, IG_MAX_NC) & -narrowest;
    blocking[STRIP] = ig_smaller(blocking[STRIP], affordable);
    blocking[NC] = blocking[STRIP] * (divides_rows ? affordable / blocking[STRIP] : 1);
  }
  blocking[MC] = ig_within(ig_l2_reals(cpu, 5) / kc, MIN_MC, IG_MAX_MC);
  int stays = gemm->groups * gemm->depth * columns <= ig_l2_reals(cpu, 4);
  blocking[PREFETCH] = gemm->rows <= IG_MR ? PREFETCH_NONE
                       : stays             ? PREFETCH_ONCE
                                           : PREFETCH_NEXT;
}

/* Shrinks MC from `limit`, while that is cheap, until the threads get equal shares. */
static int64_t balanced_mc(int64_t rows, int64_t limit, int64_t units_per_block, int threads) {
  for (;;) {
    int64_t block = ig_block_size(rows, limit, 1);
    int64_t units = ig_ceil_div(rows, block) * units_per_block;
    int64_t finest = units < threads ? IG_MR : 2 * FEW_ROWS;
    if (units % threads == 0 || units >= 12 * threads || block <= finest) return block;
    limit = block - 1;
  }
}

/* A thread that keeps its rows from layer to layer finds them in its own cache. In return each
   thread reads all of B, so there must be enough rows to hide that. */
static int prefers_rows(const ig_gemm *gemm, int threads) {
  int small = gemm->groups * gemm->depth * gemm->columns <= SMALL_MATRIX;
  int packs = ig_is_plain(gemm->right) && choose_packing(gemm) == PACK_ALL;
  int64_t fewest = (small ? FEW_ROWS : ROWS_PER_THREAD) * (packs ? 4 : 1);
  return gemm->batch[0] * gemm->batch[1] == 1 && gemm->rows >= threads * fewest;
}

/* KC alone decides the order of additions, so it depends on neither the threads nor the cache. */
__attribute__((cold)) void ig_gemm_divide(const ig_gemm *gemm, const ig_cpu *cpu, ig_work *work) {
  int64_t rows = gemm->rows, depth = gemm->depth, columns = gemm->columns;
  int64_t gemm_count = gemm->batch[0] * gemm->batch[1] * gemm->groups;
  *work = (ig_work){0};
  if (gemm_count == 0 || rows == 0 || columns == 0) return;

  int64_t *blocking = work->block;
  int divides_rows = prefers_rows(gemm, cpu->threads);
  if (ig_is_plain(gemm->right)) block_plain(gemm, cpu->threads, blocking);
  else block_prepacked(gemm, cpu, divides_rows, blocking);
  int64_t column_blocks = ig_ceil_div(columns, blocking[NC]);
  if (divides_rows) {
    blocking[MC] = ig_ceil_div(rows, ig_round_up(ig_ceil_div(rows, blocking[MC]), cpu->threads));
  } else {
    /* If strips are few and the last is narrow, columns do not balance the load; rows must. */
    int ragged = column_blocks < 8 && columns % blocking[NC] != 0 && rows > FEW_ROWS;
    int64_t units_per_block = gemm_count * (ragged ? 1 : column_blocks);
    blocking[MC] = balanced_mc(rows, blocking[MC], units_per_block, cpu->threads);
  }
  if (gemm->gather) blocking[MC] = ig_round_up(blocking[MC], IG_MR);

  buffers sizes = size_buffers(gemm, blocking);
  if (!sizes.sums_on_stack) work->scratch += sizes.sums * sizeof(ig_real);
  if (!sizes.packed_on_stack) work->scratch += sizes.packed * sizeof(ig_real);
  int64_t most = ig_smaller(rows, IG_MAX_MC + IG_MR) * (depth > MAX_KC ? IG_MAX_NC : IG_STRIP);
  if (ig_is_plain(gemm->right))
    most += ig_round_up(ig_smaller(depth, PACKED_KC), IG_PANEL) * IG_STRIP;
  /* The sums of even a few rows outgrow a microcontroller's stack. */
  if (IG_NO_VECTORS) most = ig_larger(most, (2 * IG_MR + STUB_ROWS) * IG_STRIP);
  if (most > STACK_SIZE) work->most_scratch = most * sizeof(ig_real);
  work->units = gemm_count * column_blocks * ig_ceil_div(rows, blocking[MC]);
  work->cost = gemm_count * ig_ceil_div(columns, IG_LANES) * (rows + 3) * (depth + 4) / 2;
}

/* Where a unit starts. Columns vary fastest, so that neighbouring units share their rows. */
typedef struct {
  int64_t batch[2], row, group, column;
} unit_start;

static unit_start find_unit(const ig_gemm *gemm, const int64_t *blocking, int64_t unit) {
  unit_start at = {0};
  if (unit == 0) return at;
  at.column = ig_split_digit(&unit, ig_ceil_div(gemm->columns, blocking[NC])) * blocking[NC];
  at.group = ig_split_digit(&unit, gemm->groups);
  at.row = ig_split_digit(&unit, ig_ceil_div(gemm->rows, blocking[MC])) * blocking[MC];
  at.batch[1] = ig_split_digit(&unit, gemm->batch[1]);
  at.batch[0] = unit;
  return at;
}

/* Steps past a unit of so many rows, without dividing. After the last unit comes the first. */
static unit_start next_unit(const ig_gemm *gemm, int64_t nc, int64_t rows, unit_start at) {
  if ((at.column += nc) < gemm->columns) return at;
  at.column = 0;
  if (++at.group < gemm->groups) return at;
  at.group = 0;
  if ((at.row += rows) < gemm->rows) return at;
  at.row = 0;
  if (++at.batch[1] < gemm->batch[1]) return at;
  at.batch[1] = 0;
  if (++at.batch[0] == gemm->batch[0]) at.batch[0] = 0;
  return at;
}

static int64_t matrix_offset(const ig_matrix *matrix, int64_t group_stride, const unit_start *at) {
  return at->batch[0] * matrix->batch_stride[0] + at->batch[1] * matrix->batch_stride[1] +
         at->group * group_stride;
}

/* One call, and the unit that it has reached. */
typedef struct {
  const ig_gemm *gemm;
  const int64_t *blocking;
  const ig_real *left;
  const char *right;
  ig_epilogue *epilogue;
  const ig_call *call;
  ig_real *sums, *packed;
  unit_start at, next;
  int64_t rows;
  int has_read_right; /* Whether earlier units have passed over all of B. */
} job;

/* A unit's block of B that starts at row `from` and at its column `column`. */
static ig_block right_block(const job *j, const unit_start *at, int64_t from, int64_t column,
                            int64_t width) {
  const ig_gemm *gemm = j->gemm;
  const ig_matrix *matrix = gemm->right;
  int64_t size = ig_element_bytes(matrix->dtype);
  column += at->column;
  ig_block block = {.format = matrix->dtype,
                    .rows = ig_smaller(j->blocking[KC], gemm->depth - from),
                    .columns = ig_smaller(width, gemm->columns - column)};
  int plain = ig_is_plain(matrix);
  block.row_bytes = size * (plain ? matrix->row_stride : IG_PANEL);
  block.column_bytes = size * (plain ? matrix->column_stride : 1);
  block.panel_bytes = size * IG_PANEL * (plain ? matrix->column_stride : gemm->depth);
  block.start = j->right + (size * matrix_offset(matrix, gemm->right_group_stride, at) +
                            from * block.row_bytes + column / IG_PANEL * block.panel_bytes);
  return block;
}

/* The block of B, as wide as `width`, that comes after the one at `from` and `column`. */
static ig_block block_ahead(const job *j, int64_t from, int64_t column, int64_t width) {
  int64_t columns = ig_smaller(j->blocking[NC], j->gemm->columns - j->at.column);
  if (column + width < columns) return right_block(j, &j->at, from, column + width, width);
  from += j->blocking[KC];
  int stays = from < j->gemm->depth;
  return right_block(j, stays ? &j->at : &j->next, stays ? from : 0, 0, width);
}

/* Has the microkernel spread the next block of B evenly over its work on this one. */
static void aim_prefetch(const job *j, int64_t from, int64_t column, ig_tile *tile) {
  int prefetch = j->blocking[PREFETCH];
  tile->ahead = tile->period = 0;
  if (prefetch == PREFETCH_NEXT || (prefetch == PREFETCH_ONCE && !j->has_read_right)) {
    ig_block next = block_ahead(j, from, column, j->blocking[STRIP]);
    ig_aim_prefetch(tile, (uintptr_t)next.start, next.row_bytes, j->rows);
  } else if (IG_PLAIN_WEIGHTS && prefetch == PREFETCH_COLUMNS) {
    ig_block next = right_block(j, &j->next, 0, 0, IG_STRIP);
    int64_t row_bytes = IG_STRIP * next.row_bytes;
    ig_aim_prefetch(tile, (uintptr_t)next.start + from * row_bytes, row_bytes, j->rows);
  }
}

/* Prefetches one strip's worth of a wide block, in address order, which is the fastest. */
IG_INLINE void prefetch_wide(const ig_block *block, int64_t *row, int64_t *offset) {
  int64_t bytes = block->columns * block->column_bytes;
  for (int i = 0; i < WIDE_KC && *row < block->rows; i++) {
    uintptr_t start = (uintptr_t)block->start + *row * block->row_bytes + *offset;
    IG_UNROLLED(line, 4, IG_STRIP / IG_PANEL) ig_prefetch(start + line * IG_CACHE_LINE);
    *offset += IG_STRIP * block->column_bytes;
    if (*offset >= bytes) ++*row, *offset = 0;
  }
}

/* Points the tile at a strip of B, packing it if needed. */
static void select_strip(const job *j, ig_block strip, ig_tile *tile) {
  int packing = IG_PLAIN_WEIGHTS ? j->blocking[PACKING] : PACK_NONE;
  if (packing == PACK_ALL || (packing == PACK_LAST && strip.columns % IG_LANES)) {
    ig_pack_block(&strip, j->packed, IG_STRIP);
    strip = ig_real_block(j->packed, strip.rows, strip.columns, IG_STRIP, 1);
  }
  tile->columns = strip.columns;
  tile->right = strip.start;
  tile->format = strip.format;
  tile->row_bytes = strip.row_bytes;
  tile->panel_bytes = strip.panel_bytes;
}

/* How many of the unit's rows, from `row` on, go to the microkernel together. */
IG_INLINE int64_t next_rows(const job *j, int64_t row, int64_t at_once) {
  int64_t rest = j->rows - row, most = at_once + STUB_ROWS, line = j->gemm->line;
  if (rest <= most) return rest;
  if (!j->gemm->gather || !line) return at_once;
  int64_t past_a_line = (j->at.row + row + most) % line;
  return past_a_line < most ? most - past_a_line : at_once;
}

/* The macrokernel: passes the unit's rows over one block of B. The last has the epilogue. */
static void macrokernel(const job *j, int64_t from, int64_t column) {
  const ig_gemm *gemm = j->gemm;
  const unit_start *at = &j->at;
  int64_t strip = j->blocking[STRIP], at_once = rows_at_once(strip);
  /* Tiles that are finished in registers need not wait in L1, so they may fill the stack. */
  if (ig_in_registers(j->call) && !ig_is_plain(gemm->right))
    at_once = (STACK_SIZE / (uint32_t)strip - STUB_ROWS) / (2 * IG_MR) * (2 * IG_MR);
  ig_block block = right_block(j, at, from, column, strip);
  int64_t to = from + block.rows, left_stride = gemm->left->row_stride;
  int64_t first_row = (at->batch[0] * gemm->batch[1] + at->batch[1]) * gemm->rows + at->row;
  const ig_real *left = ig_moved(j->left, matrix_offset(gemm->left, gemm->left_group_stride, at));
  int keeps_sums = block.rows < gemm->depth;
  ig_tile tile;
  tile.left_step = gemm->left->column_stride;
  if (IG_HAS_WORDS) tile.scaling = gemm->scaling;
  tile.stride = keeps_sums ? j->blocking[NC] : strip;
  tile.accumulate = from > 0;
  tile.finishes = to == gemm->depth && ig_in_registers(j->call) ? j->call : NULL;
  tile.column = at->group * gemm->columns + at->column + column;
  select_strip(j, block, &tile);
  aim_prefetch(j, from, column, &tile);
  for (int64_t row = 0; row < j->rows; row += tile.rows) {
    tile.rows = next_rows(j, row, at_once);
    tile.sums = keeps_sums ? j->sums + row * tile.stride + column : j->sums;
    tile.row = first_row + row;
    if (gemm->gather) {
      gemm->gather(gemm->state, left, at->row + row, from, to, &tile);
    } else {
      const ig_real *start = ig_moved(left, (at->row + row) * left_stride + from * tile.left_step);
      ig_microkernel_strided(&tile, start, left_stride, block.rows);
    }
    if (to == gemm->depth && !tile.finishes)
      j->epilogue(j->call, tile.sums, tile.stride, tile.row, tile.rows, tile.column, tile.columns);
  }
}

/* Computes the unit at `j->at`, of `rows` rows, and moves on to the next. */
static void run_unit(job *j, int64_t rows) {
  const int64_t *blocking = j->blocking;
  int64_t columns = ig_smaller(blocking[NC], j->gemm->columns - j->at.column), from = 0;
  int is_wide = IG_PLAIN_WEIGHTS && blocking[PREFETCH] == PREFETCH_WIDE;
  j->rows = rows;
  j->next = next_unit(j->gemm, blocking[NC], rows, j->at);
  /* A depth of 0 still has a block, which gives zeros. */
  do {
    ig_block ahead = is_wide ? block_ahead(j, from, 0, blocking[NC]) : (ig_block){0};
    for (int64_t column = 0, row = 0, offset = 0; column < columns; column += blocking[STRIP]) {
      if (is_wide) prefetch_wide(&ahead, &row, &offset);
      macrokernel(j, from, column);
    }
  } while ((from += blocking[KC]) < j->gemm->depth);
  j->has_read_right |= j->next.row > j->at.row;
  j->at = j->next;
}

static job start_job(const ig_gemm *gemm, const ig_real *left, const void *right,
                     ig_epilogue *epilogue, const ig_call *call, ig_real *stack, ig_real *scratch) {
  buffers sizes = size_buffers(gemm, call->work->block);
  job j = {.gemm = gemm,
           .blocking = call->work->block,
           .left = left,
           .right = right,
           .epilogue = epilogue,
           .call = call,
           .sums = sizes.sums_on_stack ? stack : scratch,
           .packed = sizes.packed_on_stack ? stack : scratch};
  if (sizes.sums_on_stack == sizes.packed_on_stack) j.packed += sizes.sums;
  return j;
}

void ig_gemm_run(const ig_gemm *gemm, const ig_real *left, const void *right, ig_epilogue *epilogue,
                 const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  _Alignas(IG_CACHE_LINE) ig_real stack[STACK_SIZE];
  job j = start_job(gemm, left, right, epilogue, call, stack, scratch);
  j.at = find_unit(gemm, j.blocking, begin);
  for (int64_t unit = begin; unit < end; unit++)
    run_unit(&j, ig_smaller(j.blocking[MC], gemm->rows - j.at.row));
}

void ig_gemm_band(const ig_gemm *gemm, const ig_real *left, const void *right,
                  ig_epilogue *epilogue, const ig_call *call, int64_t first_row, int64_t end_row,
                  void *scratch) {
  _Alignas(IG_CACHE_LINE) ig_real stack[STACK_SIZE];
  job j = start_job(gemm, left, right, epilogue, call, stack, scratch);
  int64_t batch = first_row;
  j.at.row = ig_split_digit(&batch, gemm->rows);
  j.at.batch[1] = ig_split_digit(&batch, gemm->batch[1]);
  j.at.batch[0] = batch;
  j.has_read_right = call->resumes;
  for (int64_t remaining = end_row - first_row; remaining > 0;) {
    int64_t rows = ig_block_size(ig_smaller(remaining, gemm->rows - j.at.row), j.blocking[MC], 1);
    do run_unit(&j, rows);
    while (j.at.column || j.at.group);
    remaining -= rows;
  }
}
