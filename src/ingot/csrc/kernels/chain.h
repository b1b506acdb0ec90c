/* Runs a chain of hot kernels a band at a time, so that what lies between them stays in L2. */
#pragma once

#include "kernel.h"

/* These are also the limits of ir/chains.py. */
#define IG_MOST_STAGES 6
#define IG_MOST_STAGE_OPERANDS 16

/* A stage's result and its input are each a run of images, which are runs of lines. Line i of an
   image needs `reach` lines of the input's image, from `i * step - padding` on. */
typedef struct {
  int64_t rows, width; /* Of the result, as a matrix. */
  int64_t line_rows, in_image;
  int64_t input_line; /* In elements. */
  int64_t input_in_image;
  int64_t step, reach, padding;
  int64_t element_bytes; /* Of the result. */
} ig_lines;

enum { IG_OWN_WINDOW = -1, IG_EARLIER_WINDOW = -2 };

typedef struct {
  ig_kernel kernel; /* Its `run` takes a range of rows, not of units. */
  int operand_count;
  int16_t operands[IG_MOST_STAGE_OPERANDS]; /* Each is one of the chain's, or a window. */
  ig_lines lines;
} ig_stage;

#define ig_chain_divide IG_LINK_NAME(chain_divide)
void ig_chain_divide(const ig_stage *stages, int count, const int64_t *sizes, const ig_cpu *cpu,
                     ig_work *work);

#define ig_chain IG_LINK_NAME(chain)
void ig_chain(const ig_stage *stages, int count, const ig_call *call, int64_t begin, int64_t end,
              void *scratch);
