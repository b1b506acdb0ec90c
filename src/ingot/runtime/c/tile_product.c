/* Cache blocking and division of work for matmul and convolution.

   A unit is a block of rows by a block of columns. It takes the right operand one strip and one
   block of the depth at a time, keeps that in the second cache while the rows pass over it, and
   meanwhile prefetches the block that comes next. */
#include "tile_product.h"

enum { ROW_BLOCK, COLUMN_BLOCK, DEPTH_BLOCK, COPIES, SUMS_SIZE };

/* Which strips of the right operand are copied rather than read in place. */
enum { COPY_NONE, COPY_LAST, COPY_ALL };

/* In floats. The sums, and then the copy, use the stack if they fit, and scratch if not. */
#define STACK_SIZE 6144
/* Up to this many rows, a product is bound by reading the right operand once. */
#define FEW_ROWS 12
/* In elements: what stays in the second cache beside the other operands. */
#define CACHED_SIZE 65536
#define STRIP_PANELS (IG_STRIP / IG_PANEL)

static int64_t magnitude(int64_t stride) { return stride < 0 ? -stride : stride; }

static int choose_copies(const ig_product *product) {
  const ig_matrix *right = product->right;
  if (right->packed && right->dtype == IG_FLOAT32) return COPY_NONE;
  int dense = right->packed || (right->column_stride == 1 && right->row_stride != 0);
  if (!dense) return COPY_ALL;
  if (right->dtype != IG_FLOAT32) {
    if (product->rows > 2) return COPY_ALL;
    return product->columns % IG_STRIP ? COPY_LAST : COPY_NONE;
  }
  /* Rows that lie far apart crowd into a few sets of the cache, and each needs its own page. */
  int64_t stride = magnitude(right->row_stride);
  int compact = stride <= 2 * IG_STRIP || stride * product->depth <= CACHED_SIZE / 4;
  if (!compact && product->rows > FEW_ROWS) return COPY_ALL;
  return product->columns % IG_LANES ? COPY_LAST : COPY_NONE;
}

/* Cuts the rows finer, as long as that is cheap, until the threads get equal shares. */
static int64_t share_rows(int64_t rows, int64_t limit, int64_t units_per_block, int threads) {
  int64_t block = ig_even_block(rows, limit, IG_TILE_ROWS);
  while (block > 4 * IG_TILE_ROWS || (block > IG_TILE_ROWS && units_per_block < threads)) {
    int64_t units = ig_pieces(rows, block) * units_per_block;
    if (units % threads == 0 || units >= 12 * threads) break;
    block = ig_even_block(rows, block - IG_TILE_ROWS, IG_TILE_ROWS);
  }
  return block;
}

void ig_product_divide(const ig_product *product, int threads, ig_work *work) {
  int64_t rows = product->rows, depth = product->depth, columns = product->columns;
  int64_t products = product->batch[0] * product->batch[1] * product->groups;
  *work = (ig_work){0};
  if (products == 0 || rows == 0 || columns == 0) return;

  int copies = choose_copies(product);
  int cached = product->groups * depth * columns <= CACHED_SIZE;
  int small = products * (rows * (depth + columns) + depth * columns) <= CACHED_SIZE;
  int64_t row_limit = cached && copies == COPY_NONE ? 48 : 264;
  int64_t column_block = IG_STRIP, depth_limit = IG_DEPTH_BLOCK;
  if (copies != COPY_NONE) depth_limit = small || rows <= 2 * FEW_ROWS ? 64 : 256;
  if (small && depth > depth_limit) row_limit = 30;
  if (rows <= FEW_ROWS && !cached && !product->right->packed && copies != COPY_ALL) {
    /* Memory is fastest when read along the rows: take a few of them at a time, and far. */
    int64_t widest = ig_least(4096 / ig_round_up(rows, 2), ig_pieces(columns, threads));
    column_block = ig_even_block(columns, widest, IG_STRIP);
    depth_limit = 8;
  }
  int64_t across = products * ig_pieces(columns, column_block);
  int64_t row_block = share_rows(rows, row_limit, across, threads);
  int64_t depth_block = ig_even_block(depth, depth_limit, ig_least(depth_limit, IG_PANEL));

  int64_t sums = IG_TILE_ROWS * IG_STRIP;
  if (depth > depth_block) sums = ig_round_up(ig_least(rows, row_block), 2) * column_block;
  int64_t copy = copies == COPY_NONE ? 0 : depth_block * IG_STRIP;
  int64_t stacked = sums <= STACK_SIZE ? sums : 0;
  work->scratch = sizeof(float) * (sums - stacked + (stacked + copy <= STACK_SIZE ? 0 : copy));
  work->units = across * ig_pieces(rows, row_block);
  work->cost = products * ig_pieces(columns, IG_LANES) * (rows + 3) * (depth + 4) / 2;
  work->block[ROW_BLOCK] = row_block;
  work->block[COLUMN_BLOCK] = column_block;
  work->block[DEPTH_BLOCK] = depth_block;
  work->block[COPIES] = copies;
  work->block[SUMS_SIZE] = sums;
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

/* The strip of the right operand that starts `column` columns into a unit, at depth `from`. */
static ig_block right_block(const ig_product *product, const int64_t *notes, const char *right,
                            const corner *at, int64_t column, int64_t from) {
  const ig_matrix *matrix = product->right;
  int64_t size = ig_element_bytes(matrix->dtype);
  column += at->column;
  ig_block block = {.dtype = matrix->dtype,
                    .rows = ig_least(notes[DEPTH_BLOCK], product->depth - from),
                    .columns = ig_least(IG_STRIP, product->columns - column)};
  block.row_bytes = size * (matrix->packed ? IG_PANEL : matrix->row_stride);
  block.column_bytes = size * (matrix->packed ? 1 : matrix->column_stride);
  block.panel_bytes = size * IG_PANEL * (matrix->packed ? product->depth : matrix->column_stride);
  int64_t offset = at->batch[0] * product->right_batch_stride[0] +
                   at->batch[1] * product->right_batch_stride[1] +
                   at->group * product->right_group_stride;
  block.start = right + size * offset + from * block.row_bytes;
  block.start += column / IG_PANEL * block.panel_bytes;
  return block;
}

/* Has tile `index` of `count` fetch its share of a packed block as it multiplies. The panels take
   turns, and each is cut into as many parts as it gets turns, so that the traffic is even. */
static void prefetch_packed(const ig_block *block, unsigned index, unsigned count, ig_tile *tile) {
  enum { PASSES = IG_STRIP / (IG_TILE_VECTORS * IG_LANES) };
  unsigned panel = index % STRIP_PANELS, part = index / STRIP_PANELS;
  unsigned parts = (count - panel + STRIP_PANELS - 1) / STRIP_PANELS;
  unsigned step = ((unsigned)block->row_bytes + parts * PASSES - 1) / (parts * PASSES);
  tile->ahead = (uintptr_t)block->start;
  tile->ahead_step = 0;
  if (panel * IG_PANEL >= block->columns) return;
  tile->ahead += panel * block->panel_bytes + part * step * PASSES * block->rows;
  tile->ahead_step = step;
}

/* Fetches share `index` of `count` of a plain block at once: no one step walks over its lines. */
static void prefetch_plain(const ig_block *block, unsigned index, unsigned count) {
  int64_t size = ig_element_bytes(block->dtype);
  int by_rows = block->column_bytes == size;
  if (!by_rows && block->row_bytes != size) return;
  unsigned runs = by_rows ? block->rows : block->columns;
  int64_t bytes = size * (by_rows ? block->columns : block->rows);
  int64_t stride = by_rows ? block->row_bytes : block->column_bytes;
  for (unsigned run = runs * index / count; run < runs * (index + 1) / count; run++) {
    uintptr_t start = (uintptr_t)(block->start + run * stride);
    for (uintptr_t line = start & -IG_CACHE_LINE; line < start + bytes; line += IG_CACHE_LINE)
      __builtin_prefetch((const void *)line, 0, 2);
  }
}

static void set_right(ig_tile *tile, ig_block block, int copies, float *copy) {
  int64_t grain = block.dtype == IG_FLOAT32 ? IG_LANES : IG_STRIP;
  if (copies == COPY_ALL || (copies == COPY_LAST && (block.columns & (grain - 1)))) {
    ig_tile_copy(&block, copy, IG_STRIP);
    block.start = (const char *)copy;
    block.dtype = IG_FLOAT32;
    block.row_bytes = IG_STRIP * sizeof(float);
    block.panel_bytes = IG_PANEL * sizeof(float);
  }
  tile->columns = block.columns;
  tile->right = block.start;
  tile->dtype = block.dtype;
  tile->row_bytes = block.row_bytes;
  tile->panel_bytes = block.panel_bytes;
  tile->ahead = (uintptr_t)block.start;
  tile->ahead_step = 0;
}

void ig_product_run(const ig_product *product, const void *right, ig_epilogue *epilogue,
                    const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  if (begin >= end) return;
  const int64_t *notes = call->work->block;
  _Alignas(IG_CACHE_LINE) float stack[STACK_SIZE];
  int64_t stacked = notes[SUMS_SIZE] <= STACK_SIZE ? notes[SUMS_SIZE] : 0;
  float *sums = stacked ? stack : scratch, *copy = stack + stacked;
  if (stacked + notes[DEPTH_BLOCK] * IG_STRIP > STACK_SIZE && notes[COPIES] != COPY_NONE)
    copy = (float *)scratch + (notes[SUMS_SIZE] - stacked);
  /* With one block of depth a tile is finished at once, and the next can take its place. */
  int keeps_sums = product->depth > notes[DEPTH_BLOCK];
  ig_tile tile = {.stride = keeps_sums ? notes[COLUMN_BLOCK] : IG_STRIP};

  corner at = unit_corner(product, notes, begin);
  for (int64_t unit = begin; unit < end; unit++) {
    corner next = next_corner(product, notes, at);
    int64_t rows = ig_least(notes[ROW_BLOCK], product->rows - at.row);
    int64_t columns = ig_least(notes[COLUMN_BLOCK], product->columns - at.column);
    int64_t stack_row = (at.batch[0] * product->batch[1] + at.batch[1]) * product->rows;
    unsigned tiles = ig_pieces(rows, IG_TILE_ROWS);
    ig_place place = {.batch = {at.batch[0], at.batch[1]}, .group = at.group};
    do {
      place.from = place.to;
      place.to = ig_least(place.from + notes[DEPTH_BLOCK], product->depth);
      int last = place.to == product->depth;
      ig_block ahead = right_block(product, notes, right, last ? &next : &at, 0, last ? 0 : place.to);
      for (int64_t strip = 0; strip < columns; strip += IG_STRIP) {
        set_right(&tile, right_block(product, notes, right, &at, strip, place.from), notes[COPIES],
                  copy);
        for (unsigned index = 0; index < tiles; index++) {
          int64_t row = index * IG_TILE_ROWS;
          if (product->right->packed) prefetch_packed(&ahead, index, tiles, &tile);
          else if (notes[COPIES] == COPY_ALL && rows > FEW_ROWS) prefetch_plain(&ahead, index, tiles);
          place.row = at.row + row;
          tile.rows = ig_least(IG_TILE_ROWS, rows - row);
          tile.sums = keeps_sums ? sums + row * tile.stride + strip : sums;
          tile.resume = place.from > 0;
          product->multiply(product, &place, &tile);
          if (last)
            epilogue(call, tile.sums, tile.stride, stack_row + place.row, tile.rows,
                     at.group * product->columns + at.column + strip, tile.columns);
        }
      }
    } while (place.to < product->depth);
    at = next;
  }
}
