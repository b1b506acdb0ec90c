/* The generic form of attention. Its sizes are the result's width, then the fields of its shape. */
#include "attention.h"
#include "generic_hot.h"

enum { QUERY = 8, KEY = 11, VALUE = 14, MASK = 17, MASK_KIND = 20, CAUSAL, SCALE, SIZES };

static ig_head_strides strides_of(const int64_t *size) {
  return (ig_head_strides){size[0], size[1], size[2]};
}

static ig_attention_shape shape_of(const int64_t *sizes) {
  ig_attention_shape shape = {
      sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6], sizes[7],
      strides_of(sizes + QUERY), strides_of(sizes + KEY), strides_of(sizes + VALUE),
      strides_of(sizes + MASK), sizes[MASK_KIND], sizes[CAUSAL] != 0, 0};
  __builtin_memcpy(&shape.scale, sizes + SCALE, sizeof shape.scale);
  return shape;
}

static int touch_heads(ig_checker *checker, int dtype, int64_t batch, int64_t heads, int64_t rows,
                       int64_t columns, const int64_t *strides) {
  return IG_TOUCH(dtype, 4, batch, heads, rows, columns, strides[0], strides[1], strides[2], 1);
}

int IG_LINK_NAME(check_attention)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  if (count != SIZES || (uint64_t)sizes[MASK_KIND] > IG_MASK_ADDED) return 0;
  const ig_attention_shape s = shape_of(sizes);
  if (IG_POINTS(s.batch, s.heads, s.queries, s.keys, ig_larger(s.depth, s.value_depth)) < 0 ||
      (s.heads && (s.key_heads < 1 || s.heads % s.key_heads)))
    return 0;
  int mask = s.mask_kind == IG_MASK_BOOL ? IG_BOOL : IG_FLOAT32;
  return sizes[0] == IG_POINTS(s.heads, s.value_depth) &&
         ig_touch_dense(checker, IG_FLOAT32, IG_FILLS, IG_POINTS(s.batch, s.queries, sizes[0])) &&
         touch_heads(checker, IG_FLOAT32, s.batch, s.heads, s.queries, s.depth, sizes + QUERY) &&
         touch_heads(checker, IG_FLOAT32, s.batch, s.key_heads, s.keys, s.depth, sizes + KEY) &&
         touch_heads(checker, IG_FLOAT32, s.batch, s.key_heads, s.keys, s.value_depth,
                     sizes + VALUE) &&
         (s.mask_kind == IG_MASK_NONE
              ? !(s.mask.batch | s.mask.head | s.mask.row)
              : touch_heads(checker, mask, s.batch, s.heads, s.queries, s.keys, sizes + MASK));
}

IG_HOT_KERNEL(attention, ig_attention_divide, ig_attention, operands[1], operands[2], operands[3],
              shape.mask_kind == IG_MASK_NONE ? NULL : operands[4]);
