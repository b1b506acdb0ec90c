/* The blocked GEMM driver, shared by matmul and convolution. */
#pragma once

#include "microkernel.h"

/* The hook for an implicit GEMM. Points the tile's spans at A, from `row` on and for K in [from,
   to), and runs the microkernel. The tile's `right` already points at row `from` of B. */
typedef void ig_gather(void *state, const ig_real *left, int64_t row, int64_t from, int64_t to,
                       ig_tile *tile);

/* One GEMM for each batch index and group. In the result, batches are stacked along the rows, and
   groups lie side by side along the columns. */
typedef struct {
  int64_t batch[2], groups, rows, depth, columns;
  const ig_matrix *left, *right;
  int64_t left_group_stride, right_group_stride;
  ig_gather *gather; /* If not NULL, it finds the rows of A, in place of the row stride. */
  void *state;       /* Passed to `gather`. */
  int64_t line;      /* If not 0, `gather` takes the rows in runs of this many. */
  const ig_scaling *scaling; /* If B has one of formats.h. */
} ig_gemm;

/* The slots of `ig_work.block`. A unit's rows start at a multiple of MC. */
enum { MC, NC, KC, STRIP, PACKING, PREFETCH };
#define IG_MAX_MC 264
#define IG_MAX_NC IG_REALS(IG_NO_VECTORS ? 64 : 256)

/* The GEMM leaves `work->block[IG_ALGORITHM]` at 0. A caller records there another algorithm. */
#define IG_ALGORITHM 6

#define ig_gemm_divide IG_TYPED_LINK_NAME(gemm_divide)
void ig_gemm_divide(const ig_gemm *gemm, const ig_cpu *cpu, ig_work *work);

#define ig_gemm_run IG_TYPED_LINK_NAME(gemm_run)
void ig_gemm_run(const ig_gemm *gemm, const ig_real *left, const void *right, ig_epilogue *epilogue,
                 const ig_call *call, int64_t begin, int64_t end, void *scratch);

/* Computes a range of the result's rows, in the blocks that were chosen for all of it. */
#define ig_gemm_band IG_TYPED_LINK_NAME(gemm_band)
void ig_gemm_band(const ig_gemm *gemm, const ig_real *left, const void *right,
                  ig_epilogue *epilogue, const ig_call *call, int64_t first_row, int64_t end_row,
                  void *scratch);
