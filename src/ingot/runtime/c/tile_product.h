/* Cache blocking and division of work for a product whose left operand is given span by span. */
#ifndef IG_TILE_PRODUCT_H
#define IG_TILE_PRODUCT_H

#include "tile.h"

/* No block of the depth is longer. */
#define IG_DEPTH_BLOCK 1024

/* Which tile of which product, and which block of its depth. */
typedef struct {
  int64_t batch[2], group, row;
  int64_t from, to;
} ig_place;

typedef struct ig_product ig_product;

/* One product for each batch index and group. Batches are stacked in the result's rows, and groups
   lie side by side in its columns. */
struct ig_product {
  int64_t batch[2], groups, rows, depth, columns;
  const ig_matrix *right;
  int64_t right_batch_stride[2], right_group_stride;
  /* Gives the tile its left operand, and multiplies. The first row of the tile's right operand is
     row `place->from` of the matrix. */
  void (*multiply)(const ig_product *product, const ig_place *place, ig_tile *tile);
  const void *shape; /* For `multiply`, as is `left`. */
  const float *left;
};

/* Leaves `work->block[IG_CALLER_NOTE]` to the caller. */
#define IG_CALLER_NOTE 5
#define ig_product_divide IG_LINK_NAME(product_divide)
void ig_product_divide(const ig_product *product, int threads, ig_work *work);

#define ig_product_run IG_LINK_NAME(product_run)
void ig_product_run(const ig_product *product, const void *right, ig_epilogue *epilogue,
                    const ig_call *call, int64_t begin, int64_t end, void *scratch);

#endif
