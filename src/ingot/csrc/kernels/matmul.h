/* Batched GEMM, on prepacked weights and on plain (strided) operands. */
#pragma once

#include "kernel.h"

/* The columns in a panel of a prepacked matrix. This is part of the file format. */
#define IG_PANEL 16

/* A stack of matrices. Strides count elements, and may be zero or negative. A prepacked matrix is
   [ceil(columns / IG_PANEL)][rows][IG_PANEL], padded with zeros and aligned to a panel's row;
   its row and column strides are not used. */
typedef struct {
  ig_dtype dtype; /* IG_FLOAT32, IG_FLOAT16 or IG_BFLOAT16. */
  int packed;
  int64_t batch_stride[2], row_stride, column_stride;
} ig_matrix;

/* [batch 0][batch 1][rows][depth] times [batch 0][batch 1][depth][columns]. The left operand is
   plain float32. The epilogue's rows run over both batch axes and `rows`. */
typedef struct {
  int64_t batch[2], rows, depth, columns;
  ig_matrix left, right;
} ig_matmul_shape;

#define ig_matmul_divide IG_LINK_NAME(matmul_divide)
void ig_matmul_divide(const ig_matmul_shape *shape, int threads, ig_work *work);

#define ig_matmul IG_LINK_NAME(matmul)
void ig_matmul(const ig_matmul_shape *shape, const float *left, const void *right,
               ig_epilogue *epilogue, const ig_call *call, int64_t begin, int64_t end,
               void *scratch);
