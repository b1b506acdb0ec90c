/* A runtime's kernel table, and the checks by which each kernel validates an untrusted call. */
#pragma once

#include "custom.h"
#include "kernel.h"

/* The limits on a plan. A build may set others, as with -DIG_MOST_ITERATIONS=1000. */
#ifndef IG_MOST_PLAN_BYTES
#define IG_MOST_PLAN_BYTES (1 << 26)
#endif
#ifndef IG_MOST_STATE_BYTES
#define IG_MOST_STATE_BYTES (INT64_C(1) << (sizeof(size_t) > 4 ? 32 : 30))
#endif
#ifndef IG_MOST_WORKSPACE_BYTES
#define IG_MOST_WORKSPACE_BYTES (INT64_C(1) << (sizeof(size_t) > 4 ? 34 : 30))
#endif
#ifndef IG_MOST_ITERATIONS /* The total for all the loops in one run. */
#define IG_MOST_ITERATIONS (1 << 26)
#endif
#ifndef IG_MOST_POINTS /* The elements or multiply-adds of one instruction. */
#define IG_MOST_POINTS (INT64_C(1) << 48)
#endif
/* Bounds an extent, a stride, and their product, so that sums of a few cannot overflow. */
#define IG_MAX_EXTENT (INT64_C(1) << 40)

/* Iterates over an instruction's operands, as its kernel's check declares an access to each. */
typedef struct ig_checker ig_checker;

/* Returns whether the kernel is safe to run on these untrusted sizes and operands. */
typedef int ig_check(const int64_t *sizes, int64_t count, ig_checker *checker);

/* IG_FILLS promises to write every element, and to read none before that. IG_WRITES does not. */
enum { IG_READS, IG_WRITES, IG_FILLS };

/* Declares a strided access to the next operand. Returns whether its dtype and size allow it. */
#define ig_touch IG_CORE_NAME(touch)
int ig_touch(ig_checker *checker, int64_t dtype, int access, int rank, const int64_t *extents,
             const int64_t *strides);

#define ig_touch_dense IG_CORE_NAME(touch_dense)
int ig_touch_dense(ig_checker *checker, int64_t dtype, int access, int64_t elements);

#define ig_touch_object IG_CORE_NAME(touch_object)
int ig_touch_object(ig_checker *checker, const ig_class *kind);

/* The points of an iteration space: the product of its extents. Returns -1 if an extent is out of
   range, or if those that are not 0 multiply to more than IG_MOST_POINTS. */
#define ig_points IG_CORE_NAME(points)
int64_t ig_points(int rank, const int64_t *extents);
#define IG_POINTS(...) \
  ig_points(sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t), (int64_t[]){__VA_ARGS__})

/* A check runs when the sizes are bound, and before each launch if loop counters affect the kernel
   or an operand's offset. In the second case this is true, and only what varies needs checking. */
#define ig_is_launch IG_CORE_NAME(is_launch)
int ig_is_launch(const ig_checker *checker);

/* Applies a function to `length` adjacent elements of each operand. `to` may be one of them. */
typedef int ig_map_loop(const ig_call *call, int length, void *to, const void *const *from);

/* A destination and a source matrix. `*_row` and `*_column` are strides, in elements. */
typedef struct {
  int64_t rows, columns;
  void *to;
  int64_t to_row, to_column;
  const void *from;
  int64_t from_row, from_column;
} ig_rows;

/* Reduces or scans each row. */
typedef void ig_row_loop(const ig_rows *rows);

typedef enum {
  IG_KERNEL, IG_CLASS, IG_MAP_LOOP, IG_REDUCE_LOOP, IG_SCAN_LOOP, IG_FEATURE
} ig_table_entry_kind;

typedef struct {
  const char *name;
  uint8_t kind;
  uint8_t counters; /* For a compiled kernel: how many of its last sizes are loop counters. */
  uint8_t arity, result, first, others; /* For a loop. The last three are dtypes. */
  union {
    ig_check *check;
    ig_map_loop *map;
    ig_row_loop *rows;
    const ig_class *objects;
  };
  const ig_kernel *kernel;
} ig_table_entry;

/* Generated for each runtime. All its variants have the same names in the same order. */
#define ig_kernel_table IG_LINK_NAME(kernel_table)
extern const ig_table_entry ig_kernel_table[];
#define ig_kernel_table_size IG_LINK_NAME(kernel_table_size)
extern const int ig_kernel_table_size;
