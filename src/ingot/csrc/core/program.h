/* What the compiler generates for a model, and what the runtime offers to that code. */
#ifndef IG_PROGRAM_H
#define IG_PROGRAM_H

#include "kernel.h"
#include "types.h"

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
  ingot_error failure; /* What the user's C says when it fails. */
};

typedef struct {
  const char *name;
  int input_count, output_count, symbol_count, kernel_count;
  const ig_port *ports; /* Inputs, then outputs. */
  const ig_symbol *symbols;
  const ig_kernel *const *kernels;
  /* The text of a condition that the sizes break although each is in its range, or NULL. */
  const char *(*violated)(const int64_t *sizes);
  /* Writes the shape of every port, one after another. */
  void (*shapes)(const int64_t *sizes, int64_t *dims);
  /* As much of the arena as is in use while that kernel runs; for -1, all of it. */
  int64_t (*arena_bytes)(const int64_t *sizes, int kernel);
  int (*run)(ig_run *run);
  /* If it came from a file, this stands in for `kernels` and the functions of the sizes. */
  const struct ig_packed_entry *packed;
} ig_entry;

typedef struct {
  unsigned char plan_hash[32];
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

/* The data of an empty tensor may be NULL, which memcpy does not take. */
static inline __attribute__((unused)) void ig_copy(void *to, const void *from, int64_t bytes) {
  if (bytes > 0) __builtin_memcpy(to, from, (size_t)bytes);
}

#endif
