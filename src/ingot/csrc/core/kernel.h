/* The interface of a kernel: a function of its operands, the sizes, a range of work and scratch. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "names.h"

/* MinGW's gcc aligns the stack to 16 bytes, yet spills wider vectors with instructions that fault
   unless they are aligned (gcc bug 54412). These make the assembler use those that do not. */
#if defined(_WIN64) && defined(__AVX__) && !defined(__clang__)
#define IG_ASSEMBLE_AS(from, to) ".macro " #from " all:vararg\n" #to " \\all\n.endm\n"
__asm__(IG_ASSEMBLE_AS(vmovaps, vmovups) IG_ASSEMBLE_AS(vmovapd, vmovupd)
        IG_ASSEMBLE_AS(vmovdqa, vmovdqu) IG_ASSEMBLE_AS(vmovdqa32, vmovdqu32)
        IG_ASSEMBLE_AS(vmovdqa64, vmovdqu64));
#endif

typedef enum {
  IG_BOOL, IG_UINT8, IG_INT8, IG_UINT16, IG_INT16, IG_UINT32, IG_INT32, IG_UINT64, IG_INT64,
  IG_FLOAT16, IG_BFLOAT16, IG_FLOAT32, IG_FLOAT64
} ig_dtype;

/* The bytes of an element. */
static inline __attribute__((unused)) int ig_width(ig_dtype dtype) {
  static const int8_t widths[] = {
      [IG_BOOL] = 1, [IG_UINT8] = 1, [IG_INT8] = 1,
      [IG_UINT16] = 2, [IG_INT16] = 2, [IG_FLOAT16] = 2, [IG_BFLOAT16] = 2,
      [IG_UINT32] = 4, [IG_INT32] = 4, [IG_FLOAT32] = 4,
      [IG_UINT64] = 8, [IG_INT64] = 8, [IG_FLOAT64] = 8};
  return widths[dtype];
}

/* What a kernel learns of the CPU at run time. It steers speed, and never a result. */
typedef struct {
  int threads;
  int64_t l2_bytes; /* For each core. */
} ig_cpu;

/* How a kernel divides its work. It is decided when the sizes change, not on each call. */
typedef struct {
  int64_t units;    /* Independent pieces of about equal cost; 0 if there is nothing to do. */
  int64_t cost;     /* The total, roughly in cycles; or 0 if that is not known. */
  int64_t scratch;  /* Bytes for each thread. */
  int64_t block[7]; /* Block sizes and other choices, which only the kernel reads. */
  /* If a smaller shape may need more scratch, an amount that serves them all; or else 0. */
  int64_t most_scratch;
} ig_work;

typedef struct ig_run ig_run;

typedef struct {
  void *const *operands; /* What the kernel reads, then what it writes. */
  const int64_t *sizes;  /* The dynamic sizes and loop counters. */
  const ig_work *work;
  const char *origin; /* The operator and the model's source line, if the kernel can fail. */
  ig_run *run;
  /* Whether this thread has just run the units up to `begin`, with the scratch as they left it. */
  int resumes;
  const void *simple; /* If a hot kernel's epilogue is an `ig_simple`, that; or else NULL. */
} ig_call;

typedef struct {
  void (*divide)(const int64_t *sizes, const ig_cpu *cpu, ig_work *work);
  /* Runs the units in [begin, end), and returns 0 or the status from `ig_fail`. `scratch` is
     aligned to 64 bytes. */
  int (*run)(const ig_call *call, int64_t begin, int64_t end, void *scratch);
} ig_kernel;

typedef enum {
  IG_FAULT_INDEX,    /* The index `value` is out of bounds for an axis of size `limit`. */
  IG_FAULT_DIVISION, /* An integer was divided by zero. */
  IG_FAULT_CHECK,    /* A condition on the data does not hold; the origin says which. */
  IG_FAULT_CUSTOM,   /* The user's C returned the status `value`, and may have said why. */
  IG_FAULT_STOPPED   /* The runtime stopped with the status `value`; the origin says why. */
} ig_fault;

/* Records the run's first fault, from any thread, and returns a status that is not 0. */
#define ig_fail IG_CORE_NAME(fail)
int ig_fail(const ig_call *call, ig_fault fault, int64_t value, int64_t limit);

/* A kernel that costs more than this for each thread can be interrupted while it runs. */
#define IG_SLICE_COST (1 << 27)

#define ig_poll_in_kernel IG_CORE_NAME(poll_in_kernel)
int ig_poll_in_kernel(const ig_call *call);

/* Polls for an interrupt in a loop that may make a unit slow. If true, the kernel returns 1. */
static inline __attribute__((unused)) int ig_is_stopped(const ig_call *call, int64_t round) {
  return round % 16 == 15 && call->work->cost >= IG_SLICE_COST && ig_poll_in_kernel(call);
}
