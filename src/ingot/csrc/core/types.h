/* Every Ingot library has the same definitions of these types. */
#ifndef INGOT_TYPES_1
#define INGOT_TYPES_1

#include <stddef.h>
#include <stdint.h>

#define INGOT_MAX_RANK 16
#define INGOT_ALIGNMENT 64

typedef enum {
  INGOT_OK,
  INGOT_ERROR_USAGE,  /* An argument other than a tensor is wrong. */
  INGOT_ERROR_INPUT,  /* The tensors are not what the entry point accepts. Nothing has run. */
  INGOT_ERROR_RUN,    /* The run stopped, as on an index out of bounds or in custom code. */
  INGOT_ERROR_STATE,  /* An earlier run stopped half way, so reset or restore the session. */
  INGOT_ERROR_FILE,   /* The file or saved state is missing, damaged, too new, or not its own. */
  INGOT_ERROR_MEMORY, /* Memory or threads ran out, or the caller's workspace is too small. */
  INGOT_ERROR_CPU     /* This processor lacks instructions that the library was compiled for. */
} ingot_status;

typedef enum {
  INGOT_BOOL, INGOT_UINT8, INGOT_INT8, INGOT_UINT16, INGOT_INT16, INGOT_UINT32, INGOT_INT32,
  INGOT_UINT64, INGOT_INT64, INGOT_FLOAT16, INGOT_BFLOAT16, INGOT_FLOAT32, INGOT_FLOAT64
} ingot_dtype;

/* A call that fails says why here. Pass NULL for the status alone. */
typedef struct {
  char message[512];
} ingot_error;

/* Dense and row-major. The caller owns `data`, which is aligned to one element. */
typedef struct {
  void *data;
  int32_t dtype; /* An ingot_dtype. */
  int32_t rank;
  int64_t shape[INGOT_MAX_RANK];
} ingot_tensor;

typedef struct {
  const char *name;
  int32_t input_count, output_count;
} ingot_entry;

typedef struct {
  const char *name;
  int32_t dtype, rank;
  int32_t mutated; /* Whether a run writes to this input. */
} ingot_port;

/* Calls task(argument, i) once for each i from 0 to count - 1, in any order and on any threads,
   and returns when all have returned. */
typedef void ingot_task(void *argument, int index);
typedef void ingot_parallel_for(void *context, int count, ingot_task *task, void *argument);

#endif
