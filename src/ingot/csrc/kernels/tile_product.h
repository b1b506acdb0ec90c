/* Cache blocking and division of work, shared by matmul and convolution. */
#ifndef IG_TILE_PRODUCT_H
#define IG_TILE_PRODUCT_H

#include "tile.h"

/* No block of the depth is longer. */
#define IG_DEPTH_BLOCK 1024

/* Gives a tile its left operand, from `row` on and for the depth from `from` up to `to`, and
   multiplies. The first row of the tile's right operand is row `from` of the matrix. */
typedef void ig_gather(void *state, const float *left, int64_t row, int64_t from, int64_t to,
                       ig_tile *tile);

/* One product for each batch index and group. Batches are stacked in the result's rows, and groups
   lie side by side in its columns. */
typedef struct {
  int64_t batch[2], groups, rows, depth, columns;
  const ig_matrix *left, *right;
  int64_t left_group_stride, right_group_stride;
  ig_gather *gather; /* If not null, it stands in for the left operand's row stride. */
  void *state;       /* For `gather`. */
} ig_product;

/* Leaves `work->block[IG_CALLER_NOTE]` at 0, for the caller to note another method in. */
#define IG_CALLER_NOTE 5
#define ig_product_divide IG_LINK_NAME(product_divide)
void ig_product_divide(const ig_product *product, int threads, ig_work *work);

#define ig_product_run IG_LINK_NAME(product_run)
void ig_product_run(const ig_product *product, const float *left, const void *right,
                    ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
                    void *scratch);

#endif
