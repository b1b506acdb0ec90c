/* Scaled dot-product attention that never stores the whole score matrix, as in FlashAttention. */
#pragma once

#include "kernel.h"

/* In elements. The last axis of the query, key and value is dense. */
typedef struct {
  int64_t batch, head, row;
} ig_head_strides;

typedef enum { IG_MASK_NONE, IG_MASK_BOOL, IG_MASK_ADDED } ig_mask_kind;

/* Query [batch][heads][queries][depth], key [batch][key_heads][keys][depth], value
   [batch][key_heads][keys][value_depth], mask [batch][heads][queries][keys]. A mask is bytes (not 0
   means visible) or float32 added to the scores. A query that sees no key gives zeros. The
   epilogue's rows run over batch and queries, and its columns over heads and `value_depth`. */
typedef struct {
  int64_t batch, heads, key_heads, queries, keys, depth, value_depth;
  ig_head_strides query, key, value, mask;
  ig_mask_kind mask_kind; /* The last axis of a mask is dense; its other strides may be 0. */
  int causal;             /* Whether query i sees only the keys up to i. */
  float scale;
} ig_attention_shape;

#define ig_attention_divide IG_LINK_NAME(attention_divide)
void ig_attention_divide(const ig_attention_shape *shape, int threads, ig_work *work);

#define ig_attention IG_LINK_NAME(attention)
void ig_attention(const ig_attention_shape *shape, const float *query, const float *key,
                  const float *value, const void *mask, ig_epilogue *epilogue, const ig_call *call,
                  int64_t begin, int64_t end, void *scratch);
