/* The blocked GEMM driver: cache blocking, packing, prefetching, and the division of work.

   A unit of work is an MC by NC block of C. It takes B one strip and KC rows at a time, keeps that
   block in L2 while the MR-row tiles of A pass over it, and meanwhile prefetches the next block.
   Unlike BLIS it never packs A, and it packs B only if B cannot be read well in place. */
#include "gemm.h"

/* The slots of `ig_work.block`. */
enum { MC, NC, KC, PACKING, PREFETCH };

/* Which strips of B are packed, and not read in place. */
enum { PACK_NONE, PACK_LAST, PACK_ALL };

/* How the next block of B is prefetched. The last fetches rows of A instead. */
enum {
  PREFETCH_NONE,
  PREFETCH_PANELS,
  PREFETCH_COLUMNS, /* A dense transposed strip fills the same memory as its panels would. */
  PREFETCH_ROWS,
  PREFETCH_BAND, /* Row-major, in units many strips wide and blocks a few rows deep. */
  PREFETCH_LEFT
};

/* In floats. The sums, and then the packed strip, use the stack if they fit, or else scratch. */
#define STACK_SIZE 6144
/* How many elements of B stay in L2 beside the other operands. */
#define L2_ELEMENTS 65536
#define MAX_MC 264
/* Up to this many rows, a GEMM is bound by the memory traffic of reading B once. */
#define FEW_ROWS 12
#define ROWS_PER_THREAD 40 /* With this many rows for each thread, threads divide the rows. */
#define PACKED_KC 384 /* KC if B is packed into scratch. */
#define STACK_KC 64 /* KC if B is packed onto the stack. */
#define BAND_KC 32 /* KC with PREFETCH_BAND. */

#define STRIP_PANELS (IG_STRIP / IG_PANEL)
/* How many NR-wide passes the microkernel takes to cover a strip. */
#define PASSES (IG_STRIP / (IG_NR_VECTORS * IG_LANES))

IG_INLINE int64_t sum_rows(int64_t rows) { return rows == 1 ? 1 : ig_round_up(rows, IG_MR); }

/* The sizes, in floats, of the partial sums of C and of the packed strip of B. */
typedef struct {
  int64_t sums, packed;
  int sums_on_stack, packed_on_stack;
} buffers;

static __attribute__((noinline)) buffers size_buffers(const ig_gemm *gemm,
                                                      const int64_t *blocking) {
  /* If K is a single block, each tile is finished at once, and the next reuses its memory. */
  buffers sizes = {.sums = IG_MR * IG_STRIP};
  if (gemm->depth > blocking[KC])
    sizes.sums = sum_rows(ig_smaller(gemm->rows, blocking[MC])) * blocking[NC];
  if (blocking[PACKING] != PACK_NONE) sizes.packed = blocking[KC] * IG_STRIP;
  sizes.sums_on_stack = sizes.sums <= STACK_SIZE;
  sizes.packed_on_stack = sizes.sums_on_stack * sizes.sums + sizes.packed <= STACK_SIZE;
  return sizes;
}

static int choose_packing(const ig_gemm *gemm) {
  const ig_matrix *right = gemm->right;
  if (!ig_is_plain(right)) return PACK_NONE;
  if (right->column_stride != 1 || right->row_stride == 0) return PACK_ALL;
  /* Rows that lie far apart conflict in a few cache sets, and each takes a TLB entry. */
  int64_t stride = ig_larger(right->row_stride, -right->row_stride);
  int compact = stride <= 2 * IG_STRIP || stride * gemm->depth <= L2_ELEMENTS / 4;
  if (!compact && gemm->rows > FEW_ROWS) return PACK_ALL;
  return gemm->columns % IG_LANES ? PACK_LAST : PACK_NONE;
}

static int choose_prefetch(const ig_gemm *gemm, int packing) {
  const ig_matrix *right = gemm->right;
  int large = gemm->depth * gemm->columns > L2_ELEMENTS;
  if (ig_is_plain(right) && packing != PACK_ALL && gemm->rows <= FEW_ROWS && large)
    return PREFETCH_BAND;
  if (gemm->rows <= IG_MR) return PREFETCH_NONE;
  if (!ig_is_plain(right)) return PREFETCH_PANELS;
  if (right->column_stride == 1) return PREFETCH_ROWS;
  int dense = right->row_stride == 1 && right->column_stride == gemm->depth;
  return dense ? PREFETCH_COLUMNS : PREFETCH_NONE;
}

/* Chooses MC: shrinks it from `limit`, while that is cheap, until the threads get equal shares. */
static int64_t choose_mc(int64_t rows, int64_t limit, int64_t units_per_block, int threads) {
  for (;;) {
    int64_t block = ig_block_size(rows, limit, IG_MR);
    int64_t units = ig_ceil_div(rows, block) * units_per_block;
    int64_t finest = units < threads ? IG_MR : 2 * FEW_ROWS;
    if (units % threads == 0 || units >= 12 * threads || block <= finest) return block;
    limit = block - IG_MR;
  }
}

__attribute__((cold)) void ig_gemm_divide(const ig_gemm *gemm, int threads, ig_work *work) {
  int64_t rows = gemm->rows, depth = gemm->depth, columns = gemm->columns;
  int64_t gemm_count = gemm->batch[0] * gemm->batch[1] * gemm->groups;
  *work = (ig_work){0};
  if (gemm_count == 0 || rows == 0 || columns == 0) return;

  int64_t *blocking = work->block;
  blocking[PACKING] = choose_packing(gemm);
  blocking[PREFETCH] = choose_prefetch(gemm, blocking[PACKING]);
  blocking[NC] = IG_STRIP;
  int64_t row_limit = MAX_MC, depth_limit = IG_MAX_KC;
  if (blocking[PREFETCH] == PREFETCH_BAND) {
    int64_t room = (STACK_SIZE - BAND_KC * IG_STRIP) / sum_rows(rows) & -IG_STRIP;
    int64_t widest = ig_smaller(room, ig_ceil_div(columns, threads));
    blocking[NC] = ig_block_size(columns, widest, IG_STRIP);
    depth_limit = BAND_KC;
  } else if (blocking[PACKING] != PACK_NONE) {
    /* Where scratch would be large compared with the operands, blocks must fit the stack. */
    int on_stack = gemm_count * (rows * (depth + columns) + depth * columns) <= L2_ELEMENTS;
    on_stack |= rows <= 2 * FEW_ROWS;
    depth_limit = on_stack ? STACK_KC : PACKED_KC;
    if (on_stack && depth > depth_limit)
      row_limit = (STACK_SIZE / IG_STRIP - depth_limit) / IG_MR * IG_MR;
  }
  int64_t column_blocks = ig_ceil_div(columns, blocking[NC]);
  /* If strips are few and the last is narrow, columns do not balance the load; rows must. */
  int ragged = column_blocks < 8 && columns % IG_STRIP != 0 && rows > FEW_ROWS;
  blocking[MC] = choose_mc(rows, row_limit, gemm_count * (ragged ? 1 : column_blocks), threads);
  /* A thread that keeps its rows from layer to layer finds them in its own cache. In return each
     thread reads all of B, so there must be enough rows to hide that. */
  int small = gemm->groups * depth * columns <= L2_ELEMENTS;
  int64_t min_rows = (small ? FEW_ROWS : ROWS_PER_THREAD) * (blocking[PACKING] == PACK_ALL ? 4 : 1);
  if (gemm_count == gemm->groups && threads > 1 && rows >= threads * min_rows) {
    int64_t row_blocks = ig_round_up(ig_ceil_div(rows, row_limit), threads);
    /* The rounding of a gathered row can depend on the others in its tile, so keep tiles whole. */
    blocking[MC] = ig_round_up(ig_ceil_div(rows, row_blocks), gemm->gather ? IG_MR : 2);
  }
  /* KC alone decides the order of additions, so it must not depend on the threads. */
  blocking[KC] = ig_block_size(depth, depth_limit, IG_PANEL);

  buffers sizes = size_buffers(gemm, blocking);
  if (!sizes.sums_on_stack) work->scratch += sizes.sums * sizeof(float);
  if (!sizes.packed_on_stack) work->scratch += sizes.packed * sizeof(float);
  int64_t most = ig_round_up(ig_smaller(rows, MAX_MC), IG_MR) * IG_STRIP +
                 ig_round_up(ig_smaller(depth, PACKED_KC), IG_PANEL) * IG_STRIP;
  if (most > STACK_SIZE) work->most_scratch = most * sizeof(float);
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
  int64_t column_blocks = ig_ceil_div(gemm->columns, blocking[NC]);
  int64_t row_blocks = ig_ceil_div(gemm->rows, blocking[MC]);
  at.column = unit % column_blocks * blocking[NC], unit /= column_blocks;
  at.group = unit % gemm->groups, unit /= gemm->groups;
  at.row = unit % row_blocks * blocking[MC], unit /= row_blocks;
  at.batch[1] = unit % gemm->batch[1];
  at.batch[0] = unit / gemm->batch[1];
  return at;
}

/* Steps to the next unit without dividing. After the last unit comes the first. */
static unit_start next_unit(const ig_gemm *gemm, const int64_t *blocking, unit_start at) {
  if ((at.column += blocking[NC]) < gemm->columns) return at;
  at.column = 0;
  if (++at.group < gemm->groups) return at;
  at.group = 0;
  if ((at.row += blocking[MC]) < gemm->rows) return at;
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

/* What all the units of one call share. */
typedef struct {
  const ig_gemm *gemm;
  const int64_t *blocking;
  const float *left;
  const char *right;
  float *sums, *packed;
  ig_epilogue *epilogue;
  const ig_call *call;
  int64_t first_row;
} job;

/* A unit's KC by NC block of B that starts at row `from`. */
static ig_block right_block(const job *j, const unit_start *at, int64_t from) {
  const ig_gemm *gemm = j->gemm;
  const ig_matrix *matrix = gemm->right;
  int64_t size = ig_element_bytes(matrix->dtype);
  ig_block block = {.dtype = matrix->dtype,
                    .rows = ig_smaller(j->blocking[KC], gemm->depth - from),
                    .columns = ig_smaller(j->blocking[NC], gemm->columns - at->column)};
  int plain = ig_is_plain(matrix);
  block.row_bytes = size * (plain ? matrix->row_stride : IG_PANEL);
  block.column_bytes = size * (plain ? matrix->column_stride : 1);
  block.panel_bytes = size * IG_PANEL * (plain ? matrix->column_stride : gemm->depth);
  block.start = j->right + (size * matrix_offset(matrix, gemm->right_group_stride, at) +
                            from * block.row_bytes + at->column / IG_PANEL * block.panel_bytes);
  return block;
}

/* The block of B to prefetch while rows [from, to) are being multiplied. */
static ig_block block_ahead(const job *j, const unit_start *at, const unit_start *next,
                            int64_t from, int64_t to) {
  int whole_strip = IG_PLAIN_WEIGHTS && j->blocking[PREFETCH] == PREFETCH_COLUMNS;
  int moves_on = whole_strip || to == j->gemm->depth;
  ig_block block = right_block(j, moves_on ? next : at, moves_on ? 0 : to);
  if (whole_strip) {
    block.row_bytes *= IG_PANEL;
    block.start = (const char *)((uintptr_t)block.start + from * block.row_bytes);
  }
  return block;
}

/* Makes tile `index` of `count` prefetch its share of a prepacked block as it multiplies. The tiles
   take the block's panels round-robin, and each panel is split among the tiles that get it, so that
   the memory traffic is even. */
IG_INLINE void prefetch_panels(const ig_block *block, unsigned index, unsigned count,
                               ig_tile *tile) {
  unsigned paired = IG_TILE_PREFETCHES == 2 && tile->panel_bytes == block->panel_bytes;
  unsigned shift = __builtin_ctz(STRIP_PANELS) - paired, turns = 1 << shift;
  unsigned turn = index & (turns - 1), panel = turn << paired;
  if (index >= count || panel * IG_PANEL >= block->columns) return;
  unsigned passes = PASSES * ((count - turn + turns - 1) >> shift);
  unsigned step = ((unsigned)block->row_bytes + passes - 1) / passes;
  tile->ahead = (uintptr_t)block->start + panel * block->panel_bytes +
                (index >> shift) * step * PASSES * block->rows;
  tile->ahead_step = step;
}

/* Makes each of the first tiles prefetch a cache line or two of every row of a row-major block. */
IG_INLINE void prefetch_rows(const ig_block *block, unsigned index, ig_tile *tile) {
  uintptr_t start = (uintptr_t)block->start;
  uintptr_t line = (start & -IG_CACHE_LINE) + index * IG_TILE_PREFETCHES * IG_CACHE_LINE;
  if (line >= start + block->columns * block->column_bytes) return;
  tile->ahead = line;
  tile->ahead_step = block->row_bytes / PASSES;
}

/* Makes the tile prefetch the dense rows of A that the tile after the next will read. */
IG_INLINE void prefetch_left(const float *start, int64_t stride, ig_tile *tile) {
  tile->ahead = (uintptr_t)start + 2 * IG_MR * stride * sizeof(float);
  tile->ahead_step = IG_MR * sizeof(float) / PASSES;
}

/* Prefetches one strip's worth of a band, in address order, which is the fastest. */
IG_INLINE void prefetch_band(const ig_block *band, int64_t *row, int64_t *offset) {
  int64_t bytes = band->columns * band->column_bytes;
  for (int i = 0; i < BAND_KC && *row < band->rows; i++) {
    uintptr_t start = (uintptr_t)band->start + *row * band->row_bytes + *offset;
    IG_UNROLLED(line, STRIP_PANELS, STRIP_PANELS) ig_prefetch(start + line * IG_CACHE_LINE);
    *offset += IG_STRIP * band->column_bytes;
    if (*offset >= bytes) ++*row, *offset = 0;
  }
}

/* Points the tile at the strip that starts `column` columns into a block, packing it if needed. */
static void select_strip(const job *j, ig_block block, int64_t column, ig_tile *tile) {
  block.start += column / IG_PANEL * block.panel_bytes;
  block.columns = ig_smaller(IG_STRIP, block.columns - column);
  int packing = IG_PLAIN_WEIGHTS ? j->blocking[PACKING] : PACK_NONE;
  if (packing == PACK_ALL || (packing == PACK_LAST && block.columns % IG_LANES)) {
    ig_pack_block(&block, j->packed, IG_STRIP);
    block.start = (const char *)j->packed;
    block.dtype = IG_FLOAT32;
    block.row_bytes = IG_STRIP * sizeof(float);
    block.panel_bytes = IG_PANEL * sizeof(float);
  }
  tile->columns = block.columns;
  tile->right = block.start;
  tile->dtype = block.dtype;
  tile->row_bytes = block.row_bytes;
  tile->panel_bytes = block.panel_bytes;
}

/* The macrokernel: multiplies one KC block of a unit. After the last, it runs the epilogue. */
static void macrokernel(const job *j, const unit_start *at, const unit_start *next, int64_t from) {
  const ig_gemm *gemm = j->gemm;
  ig_block block = right_block(j, at, from);
  int64_t to = from + block.rows, band_row = 0, band_offset = 0;
  ig_block ahead = block_ahead(j, at, next, from, to);
  int prefetch = j->blocking[PREFETCH], keeps_sums = block.rows < gemm->depth;
  int64_t rows = ig_smaller(j->blocking[MC], gemm->rows - at->row);
  int64_t first_row = (at->batch[0] * gemm->batch[1] + at->batch[1]) * gemm->rows + at->row;
  int64_t first_column = at->group * gemm->columns + at->column;
  const float *left = j->left + matrix_offset(gemm->left, gemm->left_group_stride, at);
  int64_t left_stride = gemm->left->row_stride, left_step = gemm->left->column_stride;
  /* Earlier units have left a small B in the cache, while these rows of A are new. */
  if (at->row > j->first_row && prefetch == PREFETCH_PANELS) {
    int64_t size = gemm->groups * gemm->depth * gemm->columns;
    int dense = !gemm->gather && left_stride == gemm->depth;
    if (size <= 2 * L2_ELEMENTS && at->column == 0 && dense) prefetch = PREFETCH_LEFT;
    else if (size <= L2_ELEMENTS / 2) prefetch = PREFETCH_NONE;
  }
  /* Tiles of one or two rows do not prefetch. */
  unsigned tall_tiles = (unsigned)(rows + IG_MR - 3) / IG_MR;
  ig_tile tile;
  tile.left_step = left_step;
  tile.stride = keeps_sums ? j->blocking[NC] : IG_STRIP;
  for (int64_t column = 0; column < block.columns; column += IG_STRIP) {
    if (IG_PLAIN_WEIGHTS && prefetch == PREFETCH_BAND)
      prefetch_band(&ahead, &band_row, &band_offset);
    select_strip(j, block, column, &tile);
    for (int64_t row = 0, index = 0; row < rows; row += IG_MR, index++) {
      tile.rows = ig_smaller(IG_MR, rows - row);
      tile.sums = keeps_sums ? j->sums + row * tile.stride + column : j->sums;
      tile.accumulate = from > 0;
      tile.ahead = (uintptr_t)tile.right;
      tile.ahead_step = 0;
      if (prefetch == PREFETCH_PANELS || prefetch == PREFETCH_COLUMNS)
        prefetch_panels(&ahead, index, tall_tiles, &tile);
      if (IG_PLAIN_WEIGHTS && prefetch == PREFETCH_ROWS) prefetch_rows(&ahead, index, &tile);
      if (gemm->gather) {
        gemm->gather(gemm->state, left, at->row + row, from, to, &tile);
      } else {
        const float *start = left + ((at->row + row) * left_stride + from * left_step);
        if (prefetch == PREFETCH_LEFT) prefetch_left(start, left_stride, &tile);
        ig_microkernel_strided(&tile, start, left_stride, block.rows);
      }
      if (to == gemm->depth)
        j->epilogue(j->call, tile.sums, tile.stride, first_row + row, tile.rows,
                    first_column + column, tile.columns);
    }
  }
}

void ig_gemm_run(const ig_gemm *gemm, const float *left, const void *right, ig_epilogue *epilogue,
                 const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  if (begin >= end) return;
  const int64_t *blocking = call->work->block;
  _Alignas(IG_CACHE_LINE) float stack[STACK_SIZE];
  buffers sizes = size_buffers(gemm, blocking);
  unit_start at = find_unit(gemm, blocking, begin);
  job j = {gemm, blocking, left, right, stack, stack, epilogue, call, at.row};
  if (!sizes.sums_on_stack) j.sums = scratch;
  if (!sizes.packed_on_stack) j.packed = scratch;
  if (sizes.sums_on_stack == sizes.packed_on_stack) j.packed += sizes.sums;

  for (int64_t unit = begin; unit < end; unit++) {
    unit_start next = next_unit(gemm, blocking, at);
    /* A depth of 0 still has a block, which gives zeros. */
    int64_t from = 0;
    do macrokernel(&j, &at, &next, from);
    while ((from += blocking[KC]) < gemm->depth);
    at = next;
  }
}
