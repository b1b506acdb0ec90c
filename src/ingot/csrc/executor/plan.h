/* A plan as the executor holds it. docs/plan-format.md specifies what each field means. */
#ifndef IG_PLAN_H
#define IG_PLAN_H

#include "runtime.h"

#include <limits.h>

#include "offers.h"

/* An origin is a run of strings, and the plan's text ends in enough empty ones for any site. */
#define IG_MOST_SITES 1024

enum {
  IG_INPUT_SIZE, IG_COUNTER, IG_CONSTANT,
  IG_ADD, IG_MULTIPLY, IG_DIVIDE, IG_MINIMUM, IG_MAXIMUM, IG_SCALE, IG_OPERATIONS
};

/* Formula number i gives value number i. Everything else names its sizes by those numbers. */
typedef struct {
  int64_t left;
  int right;
  uint8_t operation;
  uint8_t varies; /* Whether it depends on a counter. */
} ig_formula;

/* What the `source` of a place counts: in a step, and in an instruction. */
enum { IG_ARENA, IG_WEIGHTS, IG_STATE, IG_FIRST_PORT };
enum { IG_TEMPORARY, IG_VALUES, IG_OBJECT, IG_FIRST_PARAMETER };

typedef struct {
  int source, start;
} ig_place;

typedef struct {
  const ig_offer *offer;
  int site, varies;
  int size_count, operand_count;
  int *sizes;     /* Values; or -1 - i for the number i itself, which is that of an offer. */
  int first_size; /* Where the binding keeps them. */
  int step;
  ig_place *operands;
} ig_instruction;

typedef struct {
  int dtype, is_written, bytes;
} ig_parameter;

/* The compiled kernel of a call if the runtime has it, and otherwise its body. */
typedef struct {
  int parameter_count, instruction_count;
  ig_parameter *parameters;
  ig_instruction *instructions;
  int temporary; /* Its bytes, or -1. */
  int fillers_at; /* Where the binding's sizes say which instruction fills each parameter. */
} ig_routine;

enum { IG_CALL_ROUTINE, IG_COPY, IG_JUMP, IG_JUMP_UNLESS, IG_REWIND, IG_COUNT, IG_ACTIONS };

typedef struct {
  int action, subject, amount, target;
  const char *origin;
  ig_place *places;
} ig_action;

typedef struct {
  int margin;
  const char *text;
} ig_condition;

typedef struct ig_packed_entry {
  int formula_count, varying_count, dim_count, condition_count, routine_count, action_count;
  ig_formula *formulas;
  int *varying, *dims;
  ig_condition *conditions;
  ig_routine *routines;
  ig_action *actions;
  int arena;
  /* Where the binding's sizes have room for the addresses of parameters, and of operands. */
  int parameters_at, operands_at;
  int defined_at; /* Where they say how many bytes of each output this run has defined so far. */
} ig_packed_entry;

#define ig_execute IG_LINK_NAME(execute)
int ig_execute(ig_run *run);

#endif
