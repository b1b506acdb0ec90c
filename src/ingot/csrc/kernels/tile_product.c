/* Cache blocking and division of work for matmul and convolution.

   A unit is a block of rows by a block of columns. It takes the right operand one strip and one
   block of the depth at a time, keeps that in the second cache while the rows pass over it, and
   meanwhile prefetches the block that comes next. */
#include "tile_product.h"

/* The notes in `ig_work`. */
enum { ROW_BLOCK, COLUMN_BLOCK, DEPTH_BLOCK, COPIES, PREFETCH };

/* Which strips of the right operand are copied rather than read in place. */
enum { COPY_NONE, COPY_LAST, COPY_ALL };

enum {
  PREFETCH_NONE,
  PREFETCH_PANELS,
  PREFETCH_COLUMNS, /* A dense transposed strip fills the same memory as its panels would. */
  PREFETCH_ROWS,
  PREFETCH_BAND, /* Row-major, in units many strips wide and blocks a few rows deep. */
  PREFETCH_LEFT
};

/* In floats. The sums, and then the copy, use the stack if they fit, and scratch if not. */
#define STACK_SIZE 6144
/* In elements: what stays in the second cache beside the other operands. */
#define CACHED_SIZE 65536
#define MOST_ROWS 264
/* Up to this many rows, a product is bound by reading the right operand once. */
#define FEW_ROWS 12
#define OWN_ROWS 40
#define COPY_DEPTH 384
#define STACKED_COPY_DEPTH 64
#define BAND_DEPTH 32

#define STRIP_PANELS (IG_STRIP / IG_PANEL)
/* How many times a tile goes over the depth to cover a strip. */
#define PASSES (IG_STRIP / (IG_TILE_VECTORS * IG_LANES))

IG_INLINE int64_t sum_rows(int64_t rows) { return rows == 1 ? 1 : ig_round_up(rows, IG_TILE_ROWS); }

/* In floats; a buffer that is not on the stack is in scratch. */
typedef struct {
  int64_t sums, copy;
  int sums_stacked, copy_stacked;
} buffers;

static __attribute__((noinline)) buffers size_buffers(const ig_product *product,
                                                      const int64_t *notes) {
  /* With one block of depth a tile is finished at once, and the next can take its place. */
  buffers sizes = {.sums = IG_TILE_ROWS * IG_STRIP};
  if (product->depth > notes[DEPTH_BLOCK])
    sizes.sums = sum_rows(ig_least(product->rows, notes[ROW_BLOCK])) * notes[COLUMN_BLOCK];
  if (notes[COPIES] != COPY_NONE) sizes.copy = notes[DEPTH_BLOCK] * IG_STRIP;
  sizes.sums_stacked = sizes.sums <= STACK_SIZE;
  sizes.copy_stacked = sizes.sums_stacked * sizes.sums + sizes.copy <= STACK_SIZE;
  return sizes;
}

static int choose_copies(const ig_product *product) {
  const ig_matrix *right = product->right;
  if (!ig_is_plain(right)) return COPY_NONE;
  if (right->column_stride != 1 || right->row_stride == 0) return COPY_ALL;
  /* Rows that lie far apart crowd into a few sets of the cache, and each needs its own page. */
  int64_t stride = ig_greatest(right->row_stride, -right->row_stride);
  int compact = stride <= 2 * IG_STRIP || stride * product->depth <= CACHED_SIZE / 4;
  if (!compact && product->rows > FEW_ROWS) return COPY_ALL;
  return product->columns % IG_LANES ? COPY_LAST : COPY_NONE;
}

static int choose_prefetch(const ig_product *product, int copies) {
  const ig_matrix *right = product->right;
  int large = product->depth * product->columns > CACHED_SIZE;
  if (ig_is_plain(right) && copies != COPY_ALL && product->rows <= FEW_ROWS && large)
    return PREFETCH_BAND;
  if (product->rows <= IG_TILE_ROWS) return PREFETCH_NONE;
  if (!ig_is_plain(right)) return PREFETCH_PANELS;
  if (right->column_stride == 1) return PREFETCH_ROWS;
  int dense = right->row_stride == 1 && right->column_stride == product->depth;
  return dense ? PREFETCH_COLUMNS : PREFETCH_NONE;
}

/* Cuts the rows finer, as long as that is cheap, until the threads get equal shares. */
static int64_t share_rows(int64_t rows, int64_t limit, int64_t units_per_block, int threads) {
  for (;;) {
    int64_t block = ig_even_block(rows, limit, IG_TILE_ROWS);
    int64_t units = ig_pieces(rows, block) * units_per_block;
    int64_t finest = units < threads ? IG_TILE_ROWS : 2 * FEW_ROWS;
    if (units % threads == 0 || units >= 12 * threads || block <= finest) return block;
    limit = block - IG_TILE_ROWS;
  }
}

__attribute__((cold)) void ig_product_divide(const ig_product *product, int threads,
                                             ig_work *work) {
  int64_t rows = product->rows, depth = product->depth, columns = product->columns;
  int64_t products = product->batch[0] * product->batch[1] * product->groups;
  *work = (ig_work){0};
  if (products == 0 || rows == 0 || columns == 0) return;

  int64_t *notes = work->block;
  notes[COPIES] = choose_copies(product);
  notes[PREFETCH] = choose_prefetch(product, notes[COPIES]);
  notes[COLUMN_BLOCK] = IG_STRIP;
  int64_t row_limit = MOST_ROWS, depth_limit = IG_DEPTH_BLOCK;
  if (notes[PREFETCH] == PREFETCH_BAND) {
    int64_t room = (STACK_SIZE - BAND_DEPTH * IG_STRIP) / sum_rows(rows) & -IG_STRIP;
    int64_t widest = ig_least(room, ig_pieces(columns, threads));
    notes[COLUMN_BLOCK] = ig_even_block(columns, widest, IG_STRIP);
    depth_limit = BAND_DEPTH;
  } else if (notes[COPIES] != COPY_NONE) {
    /* Where scratch would be large beside the operands, the blocks have to fit the stack. */
    int stacked = products * (rows * (depth + columns) + depth * columns) <= CACHED_SIZE;
    stacked |= rows <= 2 * FEW_ROWS;
    depth_limit = stacked ? STACKED_COPY_DEPTH : COPY_DEPTH;
    if (stacked && depth > depth_limit)
      row_limit = (STACK_SIZE / IG_STRIP - depth_limit) / IG_TILE_ROWS * IG_TILE_ROWS;
  }
  int64_t across = ig_pieces(columns, notes[COLUMN_BLOCK]);
  /* Among a few strips, a narrow last one is no fair share. */
  int ragged = across < 8 && columns % IG_STRIP != 0 && rows > FEW_ROWS;
  notes[ROW_BLOCK] = share_rows(rows, row_limit, products * (ragged ? 1 : across), threads);
  /* A thread that keeps its rows from layer to layer finds them in its own cache. In return each
     thread reads all of the right operand, so there must be rows enough to hide that. */
  int small = product->groups * depth * columns <= CACHED_SIZE;
  int64_t least = (small ? FEW_ROWS : OWN_ROWS) * (notes[COPIES] == COPY_ALL ? 4 : 1);
  if (products == product->groups && threads > 1 && rows >= threads * least) {
    int64_t blocks = ig_round_up(ig_pieces(rows, row_limit), threads);
    /* How a gathered row rounds can depend on the others in its tile. */
    notes[ROW_BLOCK] = ig_round_up(ig_pieces(rows, blocks), product->gather ? IG_TILE_ROWS : 2);
  }
  /* Rounding depends on this alone, so it must not depend on the threads. */
  notes[DEPTH_BLOCK] = ig_even_block(depth, depth_limit, IG_PANEL);

  buffers sizes = size_buffers(product, notes);
  if (!sizes.sums_stacked) work->scratch += sizes.sums * sizeof(float);
  if (!sizes.copy_stacked) work->scratch += sizes.copy * sizeof(float);
  work->units = products * across * ig_pieces(rows, notes[ROW_BLOCK]);
  work->cost = products * ig_pieces(columns, IG_LANES) * (rows + 3) * (depth + 4) / 2;
}

/* Where a unit starts. Columns vary fastest, so that neighbouring units share their rows. */
typedef struct {
  int64_t batch[2], row, group, column;
} corner;

static corner unit_corner(const ig_product *product, const int64_t *notes, int64_t unit) {
  corner at = {0};
  if (unit == 0) return at;
  int64_t across = ig_pieces(product->columns, notes[COLUMN_BLOCK]);
  int64_t down = ig_pieces(product->rows, notes[ROW_BLOCK]);
  at.column = unit % across * notes[COLUMN_BLOCK], unit /= across;
  at.group = unit % product->groups, unit /= product->groups;
  at.row = unit % down * notes[ROW_BLOCK], unit /= down;
  at.batch[1] = unit % product->batch[1];
  at.batch[0] = unit / product->batch[1];
  return at;
}

/* After the last unit comes the first. */
static corner next_corner(const ig_product *product, const int64_t *notes, corner at) {
  if ((at.column += notes[COLUMN_BLOCK]) < product->columns) return at;
  at.column = 0;
  if (++at.group < product->groups) return at;
  at.group = 0;
  if ((at.row += notes[ROW_BLOCK]) < product->rows) return at;
  at.row = 0;
  if (++at.batch[1] < product->batch[1]) return at;
  at.batch[1] = 0;
  if (++at.batch[0] == product->batch[0]) at.batch[0] = 0;
  return at;
}

static int64_t matrix_offset(const ig_matrix *matrix, int64_t group_stride, const corner *at) {
  return at->batch[0] * matrix->batch_stride[0] + at->batch[1] * matrix->batch_stride[1] +
         at->group * group_stride;
}

/* What one call keeps for all its units. */
typedef struct {
  const ig_product *product;
  const int64_t *notes;
  const float *left;
  const char *right;
  float *sums, *copy;
  ig_epilogue *epilogue;
  const ig_call *call;
  int64_t first_row;
} job;

/* A unit's part of the right operand, for the block of depth that starts at `from`. */
static ig_block right_block(const job *j, const corner *at, int64_t from) {
  const ig_product *product = j->product;
  const ig_matrix *matrix = product->right;
  int64_t size = ig_element_bytes(matrix->dtype);
  ig_block block = {.dtype = matrix->dtype,
                    .rows = ig_least(j->notes[DEPTH_BLOCK], product->depth - from),
                    .columns = ig_least(j->notes[COLUMN_BLOCK], product->columns - at->column)};
  int plain = ig_is_plain(matrix);
  block.row_bytes = size * (plain ? matrix->row_stride : IG_PANEL);
  block.column_bytes = size * (plain ? matrix->column_stride : 1);
  block.panel_bytes = size * IG_PANEL * (plain ? matrix->column_stride : product->depth);
  block.start = j->right + (size * matrix_offset(matrix, product->right_group_stride, at) +
                            from * block.row_bytes + at->column / IG_PANEL * block.panel_bytes);
  return block;
}

/* What to prefetch during the block of depth from `from` up to `to`. */
static ig_block block_ahead(const job *j, const corner *at, const corner *next, int64_t from,
                            int64_t to) {
  int whole_strip = IG_PLAIN_WEIGHTS && j->notes[PREFETCH] == PREFETCH_COLUMNS;
  int moves_on = whole_strip || to == j->product->depth;
  ig_block block = right_block(j, moves_on ? next : at, moves_on ? 0 : to);
  if (whole_strip) {
    block.row_bytes *= IG_PANEL;
    block.start = (const char *)((uintptr_t)block.start + from * block.row_bytes);
  }
  return block;
}

/* Has tile `index` of `count` fetch its share of a packed block as it multiplies. The panels take
   turns, and each is cut into as many parts as it gets turns, so that the traffic is even. */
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

/* Has the first tiles each fetch a line or two of every row of a row-major block. */
IG_INLINE void prefetch_rows(const ig_block *block, unsigned index, ig_tile *tile) {
  uintptr_t start = (uintptr_t)block->start;
  uintptr_t line = (start & -IG_CACHE_LINE) + index * IG_TILE_PREFETCHES * IG_CACHE_LINE;
  if (line >= start + block->columns * block->column_bytes) return;
  tile->ahead = line;
  tile->ahead_step = block->row_bytes / PASSES;
}

/* Has the tile fetch the dense rows of the tile after the next. */
IG_INLINE void prefetch_left(const float *start, int64_t stride, ig_tile *tile) {
  tile->ahead = (uintptr_t)start + 2 * IG_TILE_ROWS * stride * sizeof(float);
  tile->ahead_step = IG_TILE_ROWS * sizeof(float) / PASSES;
}

/* Fetches one strip's worth of a band, in the order of memory, which is the fastest. */
IG_INLINE void prefetch_band(const ig_block *band, int64_t *row, int64_t *offset) {
  int64_t bytes = band->columns * band->column_bytes;
  for (int i = 0; i < BAND_DEPTH && *row < band->rows; i++) {
    uintptr_t start = (uintptr_t)band->start + *row * band->row_bytes + *offset;
    IG_UNROLLED(line, STRIP_PANELS, STRIP_PANELS) ig_prefetch(start + line * IG_CACHE_LINE);
    *offset += IG_STRIP * band->column_bytes;
    if (*offset >= bytes) ++*row, *offset = 0;
  }
}

/* Points the tile at the strip that starts `column` columns into a block, or at a copy of it. */
static void take_strip(const job *j, ig_block block, int64_t column, ig_tile *tile) {
  block.start += column / IG_PANEL * block.panel_bytes;
  block.columns = ig_least(IG_STRIP, block.columns - column);
  int copies = IG_PLAIN_WEIGHTS ? j->notes[COPIES] : COPY_NONE;
  if (copies == COPY_ALL || (copies == COPY_LAST && block.columns % IG_LANES)) {
    ig_tile_copy(&block, j->copy, IG_STRIP);
    block.start = (const char *)j->copy;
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

/* Does one block of a unit's depth. */
static void run_block(const job *j, const corner *at, const corner *next, int64_t from) {
  const ig_product *product = j->product;
  ig_block block = right_block(j, at, from);
  int64_t to = from + block.rows, band_row = 0, band_offset = 0;
  ig_block ahead = block_ahead(j, at, next, from, to);
  int prefetch = j->notes[PREFETCH], keeps_sums = block.rows < product->depth;
  int64_t rows = ig_least(j->notes[ROW_BLOCK], product->rows - at->row);
  int64_t first_row = (at->batch[0] * product->batch[1] + at->batch[1]) * product->rows + at->row;
  int64_t first_column = at->group * product->columns + at->column;
  const float *left = j->left + matrix_offset(product->left, product->left_group_stride, at);
  int64_t left_stride = product->left->row_stride, left_step = product->left->column_stride;
  /* Earlier rows have left a small right operand in the cache, but these rows are new. */
  if (at->row > j->first_row && prefetch == PREFETCH_PANELS) {
    int64_t size = product->groups * product->depth * product->columns;
    int dense = !product->gather && left_stride == product->depth;
    if (size <= 2 * CACHED_SIZE && at->column == 0 && dense) prefetch = PREFETCH_LEFT;
    else if (size <= CACHED_SIZE / 2) prefetch = PREFETCH_NONE;
  }
  /* Tiles of one or two rows do not prefetch. */
  unsigned tall_tiles = (unsigned)(rows + IG_TILE_ROWS - 3) / IG_TILE_ROWS;
  ig_tile tile;
  tile.left_step = left_step;
  tile.stride = keeps_sums ? j->notes[COLUMN_BLOCK] : IG_STRIP;
  for (int64_t column = 0; column < block.columns; column += IG_STRIP) {
    if (IG_PLAIN_WEIGHTS && prefetch == PREFETCH_BAND)
      prefetch_band(&ahead, &band_row, &band_offset);
    take_strip(j, block, column, &tile);
    for (int64_t row = 0, index = 0; row < rows; row += IG_TILE_ROWS, index++) {
      tile.rows = ig_least(IG_TILE_ROWS, rows - row);
      tile.sums = keeps_sums ? j->sums + row * tile.stride + column : j->sums;
      tile.resume = from > 0;
      tile.ahead = (uintptr_t)tile.right;
      tile.ahead_step = 0;
      if (prefetch == PREFETCH_PANELS || prefetch == PREFETCH_COLUMNS)
        prefetch_panels(&ahead, index, tall_tiles, &tile);
      if (IG_PLAIN_WEIGHTS && prefetch == PREFETCH_ROWS) prefetch_rows(&ahead, index, &tile);
      if (product->gather) {
        product->gather(product->state, left, at->row + row, from, to, &tile);
      } else {
        const float *start = left + ((at->row + row) * left_stride + from * left_step);
        if (prefetch == PREFETCH_LEFT) prefetch_left(start, left_stride, &tile);
        ig_tile_multiply_strided(&tile, start, left_stride, block.rows);
      }
      if (to == product->depth)
        j->epilogue(j->call, tile.sums, tile.stride, first_row + row, tile.rows,
                    first_column + column, tile.columns);
    }
  }
}

void ig_product_run(const ig_product *product, const float *left, const void *right,
                    ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                    void *scratch) {
  if (begin >= end) return;
  const int64_t *notes = call->work->block;
  _Alignas(IG_CACHE_LINE) float stack[STACK_SIZE];
  buffers sizes = size_buffers(product, notes);
  corner at = unit_corner(product, notes, begin);
  job j = {product, notes, left, right, stack, stack, epilogue, call, at.row};
  if (!sizes.sums_stacked) j.sums = scratch;
  if (!sizes.copy_stacked) j.copy = scratch;
  if (sizes.sums_stacked == sizes.copy_stacked) j.copy += sizes.sums;

  for (int64_t unit = begin; unit < end; unit++) {
    corner next = next_corner(product, notes, at);
    /* A depth of 0 still has a block, which gives zeros. */
    int64_t from = 0;
    do run_block(&j, &at, &next, from);
    while ((from += notes[DEPTH_BLOCK]) < product->depth);
    at = next;
  }
}
