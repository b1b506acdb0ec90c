/* The tables that the compiler generates for a model, and the runtime's services to that code. */
#pragma once

#include "kernel.h"
#include "types.h"

#define IG_DIGEST_BYTES 32 /* A SHA-256. */

/* An input or an output: a dense, row-major tensor. */
typedef struct {
  const char *name;
  ig_dtype dtype;
  int rank;
  int mutated; /* Whether a run writes to this input. */
} ig_port;

/* A dynamic size. Axis `axis` of input `input` is `scale * size + offset` long. */
typedef struct {
  const char *name;
  int slot; /* Its place in the array of sizes. */
  int input, axis;
  int64_t scale, offset;
  int64_t min, max;
} ig_symbol;

/* The part of a run that generated code sees. */
struct ig_run {
  void *const *ports; /* The data of the inputs, then of the outputs. */
  char *weights;      /* Read only. Like `state` and `arena`, it is aligned to 64 bytes. */
  char *state;
  char *arena;
  int64_t *sizes;
  ingot_error failure; /* The message from the user's C, if that fails. */
};

/* The most that a size from data may be before a run has to start again with more room. */
typedef struct {
  int slot; /* Its place in the array of sizes. */
  int is_bounded; /* Whether the inputs' shapes bound that size. */
} ig_limit;

/* The sizes that an entry point reads from data. A runtime has no use for the functions. */
typedef struct {
  int limit_count;
  const ig_limit *limits;
  const char *is_used_by; /* A flag for each kernel. */
  /* Sets each of the sizes to its capacity, halved so many times. */
  void (*assume)(int64_t *sizes, int halvings);
  int shapes_outputs; /* Whether the shape of an output depends on them. */
  /* After a run, writes the true shape of every port. `ig_entry.shapes` gives their capacity. */
  void (*true_shapes)(const int64_t *sizes, int64_t *dims);
} ig_data_sizes;

typedef struct {
  const char *name;
  int input_count, output_count, symbol_count, kernel_count;
  const ig_port *ports; /* Inputs, then outputs. */
  const ig_symbol *symbols;
  const ig_kernel *const *kernels;
  /* Returns the text of a condition between the sizes that does not hold, or NULL. */
  const char *(*violated)(const int64_t *sizes);
  /* Writes the shape of every port, one after another. */
  void (*shapes)(const int64_t *sizes, int64_t *dims);
  /* The bytes of the arena that are live while that kernel runs; for -1, the whole arena. */
  int64_t (*arena_bytes)(const int64_t *sizes, int kernel);
  int (*run)(ig_run *run);
  /* In a runtime, this replaces `kernels`, `violated`, `shapes` and `arena_bytes`. */
  const struct ig_bytecode_entry *bytecode;
  const ig_data_sizes *data_sizes; /* Or NULL. */
} ig_entry;

typedef struct {
  unsigned char plan_hash[IG_DIGEST_BYTES];
  int64_t weight_bytes, state_bytes;
  int64_t generator; /* Where in the state the random generator lies, or -1. */
  int size_count; /* The length of the array of sizes, which all entry points share. */
  int entry_count;
  const ig_entry *entries;
  int object_count;
  const struct ig_class *const *classes; /* One for each object. */
} ig_program;

#define ig_compiled IG_LINK_NAME(compiled)
extern const ig_program ig_compiled;

/* Runs all the units of the entry point's kernel number `kernel`, and returns its status. */
#define ig_launch IG_CORE_NAME(launch)
int ig_launch(ig_run *run, int kernel, void *const *operands, const char *origin);

/* Gives the caller a chance to interrupt the run, and returns a status that is not 0 if it does. */
#define ig_poll IG_CORE_NAME(poll)
int ig_poll(ig_run *run);

/* Sets a size from the int64 at `source`. `limit` is the number of its ig_limit, or -1. */
#define ig_define IG_CORE_NAME(define)
int ig_define(ig_run *run, int slot, const void *source, int64_t bound, int limit,
              const char *origin);

/* Fails the run, for a condition on sizes from data. */
#define ig_unmet IG_CORE_NAME(unmet)
int ig_unmet(ig_run *run, const char *condition);

/* Divides a kernel's work for the present sizes from data, just before its launch. */
#define ig_redivide IG_CORE_NAME(redivide)
int ig_redivide(ig_run *run, int kernel);

/* The data of an empty tensor may be NULL, which memcpy does not take. */
static inline __attribute__((unused)) void ig_copy(void *to, const void *from, int64_t bytes) {
  if (bytes > 0) __builtin_memcpy(to, from, (size_t)bytes);
}
