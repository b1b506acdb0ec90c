/* The generic form of a call of the user's C. */
#pragma once

#include "kernel_table.h"

/* An argument or a result of a custom operator, as its schema has it. */
typedef struct {
  enum { IG_TENSOR, IG_NUMBER, IG_STRING, IG_INSTANCE } kind;
  uint32_t dtypes; /* A mask of the dtypes that a tensor may have. A number has just one. */
  uint8_t is_list, is_optional, is_written;
  uint8_t is_like_first; /* Whether it has the dtype and shape of the first tensor. */
  const ig_class *objects;
} ig_slot;

typedef struct {
  ig_function *function;
  int slot_count;
  const ig_slot *slots;
} ig_schema;

#define ig_check_custom IG_LINK_NAME(check_custom)
int ig_check_custom(const ig_schema *schema, const int64_t *sizes, int64_t count,
                    ig_checker *checker);
#define ig_divide_custom IG_LINK_NAME(divide_custom)
void ig_divide_custom(const int64_t *sizes, const ig_cpu *cpu, ig_work *work);
#define ig_run_custom IG_LINK_NAME(run_custom)
int ig_run_custom(const ig_schema *schema, const ig_call *call, void *scratch);
