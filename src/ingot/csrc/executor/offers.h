/* What a runtime offers to a plan, and how each of its kernels checks what a plan asks of it. */
#ifndef IG_OFFERS_H
#define IG_OFFERS_H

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
#ifndef IG_MOST_ITERATIONS /* Of all the loops in one run. */
#define IG_MOST_ITERATIONS (1 << 26)
#endif
#ifndef IG_MOST_POINTS /* The elements or multiply-adds of one instruction. */
#define IG_MOST_POINTS (INT64_C(1) << 48)
#endif
/* Of an extent or a stride, and of their product. Sums of a few cannot overflow. */
#define IG_LARGEST (INT64_C(1) << 40)

/* Hands out an instruction's operands in order, as its kernel says what it will do with each. */
typedef struct ig_checker ig_checker;

/* Whether the kernel is safe to run on these sizes and operands. It trusts none of them. */
typedef int ig_check(const int64_t *sizes, int64_t count, ig_checker *checker);

/* IG_FILLS promises to write every element, and to read none before that. IG_WRITES does not. */
enum { IG_READS, IG_WRITES, IG_FILLS };

/* Whether the next operand has that dtype, and room for an array with these strides. */
#define ig_touch IG_CORE_NAME(touch)
int ig_touch(ig_checker *checker, int64_t dtype, int access, int rank, const int64_t *extents,
             const int64_t *strides);

#define ig_touch_dense IG_CORE_NAME(touch_dense)
int ig_touch_dense(ig_checker *checker, int64_t dtype, int access, int64_t elements);

#define ig_touch_object IG_CORE_NAME(touch_object)
int ig_touch_object(ig_checker *checker, const ig_class *kind);

/* The product of the extents, or -1 if one is negative or those that are not 0 are too many. */
#define ig_points IG_CORE_NAME(points)
int64_t ig_points(int rank, const int64_t *extents);
#define IG_POINTS(...) \
  ig_points(sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t), (int64_t[]){__VA_ARGS__})

/* A check is made when the sizes are bound. If its kernel takes counters, or an operand starts where
   they say, it is repeated for each launch, and need then look at only those. */
#define ig_is_launch IG_CORE_NAME(is_launch)
int ig_is_launch(const ig_checker *checker);

/* Applies a function to `length` adjacent elements of each operand. `to` may be one of them. */
typedef int ig_map_loop(const ig_call *call, int length, void *to, const void *const *from);

/* Two matrices. Strides count elements. */
typedef struct {
  int64_t rows, columns;
  void *to;
  int64_t to_row, to_column;
  const void *from;
  int64_t from_row, from_column;
} ig_rows;

/* Reduces or scans each row. */
typedef void ig_row_loop(const ig_rows *rows);

typedef enum { IG_KERNEL, IG_CLASS, IG_MAP_LOOP, IG_REDUCE_LOOP, IG_SCAN_LOOP } ig_offer_kind;

typedef struct {
  const char *name;
  uint8_t kind;
  uint8_t counters; /* Of a compiled kernel: how many of its last sizes count the rounds of loops. */
  uint8_t arity, result, first, others; /* Of a loop; the last three are dtypes. */
  union {
    ig_check *check;
    ig_map_loop *map;
    ig_row_loop *rows;
    const ig_class *objects;
  };
  const ig_kernel *kernel;
} ig_offer;

/* Generated for each runtime. All its variants have the same names in the same order. */
#define ig_offers IG_LINK_NAME(offers)
extern const ig_offer ig_offers[];
#define ig_offer_count IG_LINK_NAME(offer_count)
extern const int ig_offer_count;

#endif
