/* What the runtime's own files share: models, sessions, and the reporting of errors. */
#pragma once

#include "system.h"

#include <stdatomic.h>

#include "program.h"

#define IG_PASTE_PUBLIC(prefix, name) prefix##_##name
#define IG_EXPAND_PUBLIC(prefix, name) IG_PASTE_PUBLIC(prefix, name)
#define IG_PUBLIC(name) IG_EXPAND_PUBLIC(IG_PREFIX, name)

#pragma GCC visibility push(default)
#include "interface.h"
#pragma GCC visibility pop

/* Code off the path of a run is compiled for size. */
#define IG_COLD __attribute__((cold))
#define IG_CACHE_LINE 64
#define IG_MAX_THREADS 1024
/* No tensor or arena is larger. The headroom lets sums of byte counts go unchecked. */
#define IG_MAX_BYTES (sizeof(size_t) > 4 ? INT64_C(1) << 48 : INT64_C(1) << 30)

/* Whether this library holds data_sizes.c. Each call into that tests it, so that even an
   unoptimized build drops the call. */
#ifndef IG_DATA_SIZES
#define IG_DATA_SIZES 0
#endif
#ifndef IG_MOST_DATA_BYTES /* Sizes from data may grow the workspace and the outputs up to this. */
#define IG_MOST_DATA_BYTES (INT64_C(1) << (sizeof(size_t) > 4 ? 34 : 30))
#endif
/* If all bounded sizes from data need no more than this at their bounds, they get that room. */
#define IG_AMPLE_BYTES (1 << 28)
/* Scratch is sized for such sizes at their capacities, and at each of this many halvings. */
#define IG_HALVINGS_SAMPLED 24

#define IG_MAGIC "\x89INGOT\r\n"

/* A whole file in memory. */
typedef struct {
  char *start;
  size_t bytes;
  int is_mapped; /* Or else it was read into memory from ig_allocate. */
} ig_file;

typedef struct IG_PUBLIC(model) {
  const ig_program *program;
  const char *weights;
  const char *initial_state; /* The rest of the state starts as zeros. */
  size_t initial_state_bytes;
  const char *objects; /* The records of the objects' initial states. */
  size_t object_bytes;
  const char *identity; /* A digest that saved state must match. */
  ig_file file; /* Zeros if the memory is the caller's. */
} ig_model;

/* A kernel, with its work divided for the bound sizes. */
typedef struct {
  int (*run)(const ig_call *call, int64_t begin, int64_t end, void *scratch);
  int threads; /* 0 if there is nothing to do. */
  ig_work work;
  int64_t slice_units; /* The units that run between two chances to interrupt. */
  size_t scratch_start, scratch_bytes; /* Its offset in the workspace; its size per thread. */
  uint64_t definitions;                /* The session's count when the work was divided. */
} ig_step;

/* All that follows from the shapes of an entry point's inputs. It is kept until they change. */
typedef struct {
  const ig_entry *entry;
  int bound;
  size_t arena_bytes, workspace_bytes;
  ig_step *steps;
  int64_t *sizes;
  int64_t *dims;       /* The shape of every port, one after another. */
  int64_t *port_bytes;
  void **ports;
  int *by_address;     /* The ports in the order of their data, as of the last run. */
  /* For sizes from data. */
  int64_t *limits;     /* As raised by earlier runs, or 0. */
  int64_t *true_dims;  /* As `dims`, after a run. */
  int is_ample;        /* Whether bounded sizes have room up to their bounds. */
  int first_limit;     /* The room of any other size from data, until a run outgrows it. */
  size_t shared_scratch_bytes; /* Above the arena, for the kernels that use such sizes. */
} ig_binding;

/* The next chunk in one thread's share of a kernel. */
typedef struct {
  _Alignas(IG_CACHE_LINE) atomic_int next;
} ig_share;

typedef struct IG_PUBLIC(session) {
  ig_run run; /* First, so that a pointer to it can be cast to a pointer to its session. */
  ig_binding *binding; /* The binding of the run in progress. */

  const ig_model *model;
  size_t workspace_bytes; /* The workspace starts at `run.arena`. */
  size_t cleared_bytes;   /* How much of it the executor has zeroed; a plan may read any part. */
  int workspace_is_lent;
  int has_state;
  int unfinished; /* Whether the last run left the state half updated. */

  ig_cpu cpu;
  ingot_parallel_for *parallel_for;
  void *context;
  void *own_pool;
  ig_share *shares;

  int (*should_stop)(void *context);
  void *stop_context;
  uintptr_t caller; /* The thread that started the current kernel, if that is a long one. */
  int64_t unpolled_cost; /* The cost of the kernels run since `should_stop` was last polled. */
  int was_parallel; /* Whether the last kernel ran on several threads. */

  uint64_t definitions;  /* How often a size has been read from data. */
  int64_t outgrown_size; /* If not 0, the run has stopped since this size was above its limit. */
  const char *outgrown_origin;
  void *spare; /* Scratch that did not fit into the workspace. */
  size_t spare_bytes;

  atomic_int failed;
  ig_fault fault;
  int64_t fault_value, fault_limit;
  const char *fault_origin;

  ig_binding bindings[];
} ig_session;

static inline __attribute__((unused)) size_t ig_aligned(size_t bytes) {
  return (bytes + INGOT_ALIGNMENT - 1) / INGOT_ALIGNMENT * INGOT_ALIGNMENT;
}

/* A constant NULL in a library without data_sizes.c, so that the code for it vanishes. */
#define IG_DATA_SIZES_OF(entry) (IG_DATA_SIZES ? (entry)->data_sizes : NULL)

/* The bytes of the arena and the outputs. */
static inline __attribute__((unused)) int64_t ig_bound_bytes(const ig_binding *binding) {
  int64_t bytes = binding->arena_bytes;
  for (int i = 0; i < binding->entry->output_count && bytes <= IG_MAX_BYTES; i++)
    bytes += binding->port_bytes[binding->entry->input_count + i];
  return bytes;
}

/* The bytes of the state's buffers. After them, each object's handle has an aligned slot. */
static inline __attribute__((unused)) uint64_t ig_buffer_bytes(const ig_program *program) {
  return program->state_bytes - program->object_count * INGOT_ALIGNMENT;
}

/* Writes the message if the caller asked for one, and returns `status`. */
#define ig_report IG_LINK_NAME(report)
IG_COLD __attribute__((format(printf, 3, 4)))
ingot_status ig_report(ingot_error *error, ingot_status status, const char *format, ...);

static inline __attribute__((unused)) ingot_status ig_null_argument(ingot_error *error) {
  return ig_report(error, INGOT_ERROR_USAGE, "an argument is NULL");
}

static inline __attribute__((unused)) ingot_status ig_unfinished(ingot_error *error) {
  return ig_report(error, INGOT_ERROR_STATE,
                   "an earlier run stopped with the state half updated; reset or restore it first");
}

static inline __attribute__((unused)) ingot_status
ig_damaged(const char *name, const char *reason, ingot_error *error) {
  return ig_report(error, INGOT_ERROR_FILE, "%s is damaged: %s; build or copy it again", name,
                   reason);
}

/* Returns the best variant that this processor can run, or else -1 and a message. */
#define ig_choose_variant IG_LINK_NAME(choose_variant)
int ig_choose_variant(ingot_error *error);

/* The size of a core's L2 cache, or a usual one if the system does not say. */
#define ig_l2_bytes IG_LINK_NAME(l2_bytes)
int64_t ig_l2_bytes(void);

/* Identifies the calling thread. On a target without threads it is always 0. */
#define ig_this_thread IG_LINK_NAME(this_thread)
uintptr_t ig_this_thread(void);

/* Calls `start`, whose new threads may then run on any processor that `default_threads` counts. */
#define ig_with_all_processors IG_LINK_NAME(with_all_processors)
int ig_with_all_processors(int (*start)(void *argument), void *argument);

/* Reads or maps a file, as `file->is_mapped` says. Reading stops early if it lacks IG_MAGIC.
   Unload it even if this fails. */
#define ig_load_file IG_LINK_NAME(load_file)
ingot_status ig_load_file(const char *path, ig_file *file, ingot_error *error);
#define ig_unload_file IG_LINK_NAME(unload_file)
void ig_unload_file(const ig_file *file);

/* The CRC-32 of the sums of each block's 64-bit words. */
#define ig_checksum IG_LINK_NAME(checksum)
uint32_t ig_checksum(const char *data, size_t bytes);

#define ig_destroy_objects IG_LINK_NAME(destroy_objects)
void ig_destroy_objects(ig_session *session);

/* Allocates a binding's tables as one block, which starts at `steps`. Returns 0 if it cannot. */
#define ig_binding_init IG_LINK_NAME(binding_init)
int ig_binding_init(ig_binding *binding, const ig_entry *entry, int size_count);

/* A specialization is named like "@n=1 forward", and takes calls that "forward" refuses.
   Specializations come last, and callers do not see them. */
static inline __attribute__((unused)) int ig_is_specialization(const ig_entry *entry) {
  return entry->name[0] == '@';
}

/* Checks the types and shapes of the inputs, and gives the binding that serves them. */
#define ig_bind IG_LINK_NAME(bind)
ingot_status ig_bind(ig_session *session, int entry, const ingot_tensor *inputs, int input_count,
                     ig_binding **binding, ingot_error *error);

/* Checks the shapes of the outputs and the data of every port, and fills `ports`. */
#define ig_attach IG_LINK_NAME(attach)
ingot_status ig_attach(ig_binding *binding, const ingot_tensor *inputs,
                       const ingot_tensor *outputs, ingot_error *error);

/* Fails the run with a status and a message of the runtime's own. */
static inline __attribute__((unused)) int ig_stop(ig_run *run, int status, const char *why) {
  return ig_fail(&(ig_call){.origin = why, .run = run}, IG_FAULT_STOPPED, status, 0);
}

/* Divides a kernel's work for these sizes. */
#define ig_divide IG_LINK_NAME(divide)
void ig_divide(ig_step *step, const ig_kernel *kernel, const int64_t *sizes, ig_cpu cpu);

/* Sets the limits in the array of sizes, but to at most `cap`. Returns whether any was capped. */
#define ig_apply_limits IG_LINK_NAME(apply_limits)
int ig_apply_limits(ig_binding *binding, int64_t cap);

/* Makes the shared scratch large enough for a step, as divided for some sizes from data. */
#define ig_note_scratch IG_LINK_NAME(note_scratch)
void ig_note_scratch(const ig_session *session, ig_binding *binding, const ig_step *step);
/* Finds scratch for a step that has just been divided, or fails the run. */
#define ig_place_scratch IG_LINK_NAME(place_scratch)
int ig_place_scratch(ig_session *session, ig_step *step);

/* After a run has outgrown a limit, binds its inputs again, and enlarges the workspace. */
#define ig_grow IG_LINK_NAME(grow)
ingot_status ig_grow(ig_session *session, int entry, const ingot_tensor *inputs,
                     ig_binding **binding, ingot_error *error);

/* The rest has two implementations: compiled.c in a static build, and plan.c with executor.c in a
   runtime, which reads the program from the file. */

typedef struct {
  const char *start; /* NULL if the file has no such section. */
  size_t bytes;
} ig_section;

#define ig_open_program IG_LINK_NAME(open_program)
ingot_status ig_open_program(int variant, ig_section hash, ig_section plan, size_t weight_bytes,
                             const char *name, const ig_program **program, ingot_error *error);
#define ig_close_program IG_LINK_NAME(close_program)
void ig_close_program(const ig_program *program);

/* Returns the text of a condition between the sizes that does not hold, or NULL. */
#define ig_violated IG_LINK_NAME(violated)
const char *ig_violated(ig_binding *binding);

/* Fills `dims`, and gives the bytes of the arena. */
#define ig_measure IG_LINK_NAME(measure)
int64_t ig_measure(ig_binding *binding);

/* After a run, fills `true_dims`. */
#define ig_measure_results IG_LINK_NAME(measure_results)
void ig_measure_results(ig_binding *binding);

/* Fills `steps`, with each `scratch_start` above the tensors that are alive meanwhile. */
#define ig_prepare IG_LINK_NAME(prepare)
ingot_status ig_prepare(ig_session *session, ig_binding *binding, ingot_error *error);
