/* A plan's bytecode, decoded. docs/plan-format.md specifies what each field means.

   A field that ends in `_at` is an index into the binding's array of sizes, which holds the values
   of the formulas and then all the executor's working storage. */
#pragma once

#include "runtime.h"

#include <limits.h>

#include "kernel_table.h"

/* An origin is a run of strings, one for each site. The plan's text is padded with this many empty
   strings, so that no site can lead outside it. */
#define IG_MAX_SITES 1024

enum {
  IG_INPUT_SIZE, IG_COUNTER, IG_CONSTANT,
  IG_ADD, IG_MULTIPLY, IG_DIVIDE, IG_MINIMUM, IG_MAXIMUM, IG_SCALE,
  IG_LIMIT, IG_DATA_SIZE, IG_OPERATIONS
};

/* What a value can change with in the course of a run. */
enum { IG_WITH_COUNTER = 1, IG_WITH_DATA = 2 };

/* Formula i computes value i. All other records refer to a size by the number of its value. */
typedef struct {
  int64_t left;
  int right;
  uint8_t operation;
  uint8_t varies; /* Those flags. */
} ig_formula;

/* The meanings of a place's `source`: in a step, and in an instruction. */
enum { IG_ARENA, IG_WEIGHTS, IG_STATE, IG_FIRST_PORT };
enum { IG_TEMPORARY, IG_VALUES, IG_OBJECT, IG_FIRST_PARAMETER };

typedef struct {
  int source, start;
} ig_place;

typedef struct {
  const ig_table_entry *entry; /* Its kernel. */
  int site, varies;
  int size_count, operand_count;
  int *sizes;     /* Numbers of values; or -1 - i for entry i of the kernel table. */
  int first_size; /* Where the binding's array keeps the evaluated sizes. */
  int step;
  ig_place *operands;
} ig_instruction;

typedef struct {
  int dtype, is_written, bytes;
} ig_parameter;

/* What a call runs: its compiled kernel if the runtime has that, or else its generic body. */
typedef struct {
  int parameter_count, instruction_count;
  ig_parameter *parameters;
  ig_instruction *instructions;
  int temporary; /* The value that gives the bytes of its temporaries, or -1. */
  int has_data_sizes; /* If so, it is checked and divided at each call. */
  int fillers_at; /* For each parameter, the instruction that fills it. */
} ig_routine;

enum {
  IG_CALL_ROUTINE, IG_COPY, IG_JUMP, IG_JUMP_UNLESS, IG_REWIND, IG_COUNT, IG_DEFINE, IG_REQUIRE,
  IG_ACTIONS
};

typedef struct {
  int action, subject, amount, target;
  const char *origin;
  ig_place *places;
} ig_action;

typedef struct {
  int margin;
  const char *text;
} ig_condition;

typedef struct ig_bytecode_entry {
  int formula_count, varying_count, dim_count, condition_count, routine_count, action_count;
  ig_formula *formulas;
  int *varying;
  int *dims; /* `dim_count` for the ports' capacities, and perhaps as many for their true shapes. */
  ig_data_sizes data_sizes;
  ig_condition *conditions;
  ig_routine *routines;
  ig_action *actions;
  int arena;
  /* Room for the addresses of a routine's parameters, and of an instruction's operands. */
  int parameters_at, operands_at;
  int defined_at; /* For each output, how many of its bytes this run has initialized. */
} ig_bytecode_entry;

#define ig_execute IG_LINK_NAME(execute)
int ig_execute(ig_run *run);
