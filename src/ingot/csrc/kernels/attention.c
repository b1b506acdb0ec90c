/* Attention with an online softmax over blocks of keys, as in FlashAttention.

   A block of queries is transposed, one query in each lane. Keys and values are then the
   microkernel's A, and are read in place, and the softmax needs no reductions across lanes. If
   there are too few queries to fill the lanes, as in decoding, they are taken one at a time, with
   the keys in the lanes. */
#include "attention.h"

#include "microkernel.h"
#include "vmath.h"

/* The slots of `ig_work.block`. */
enum { QUERY_BLOCK, KEY_BLOCK, SCORES_SIZE };

/* In floats. The scores always fit; the other buffers follow them if they do too. */
#define STACK_SIZE 6144
#define MAX_KEY_BLOCK 96
#define MAX_DECODE_KEY_BLOCK 256 /* For a single query. */
/* Short blocks along the causal diagonal let queries skip the blocks that they cannot see. */
#define DIAGONAL_KEYS 32
/* A shorter run of masked keys is not worth skipping. */
#define MIN_SKIPPED 64
#define EXP_BATCH (IG_REGISTERS / 8) /* How many exponentials are interleaved. */
#define MASKED (-__builtin_inff())
/* Many models mask with the lowest finite number, in place of minus infinity. */
#define MASKED_THRESHOLD (-1e30f)

/* One unit: some queries of one head. The pointers are to its first query and first key. */
typedef struct {
  const ig_attention_shape *shape;
  const float *query, *key, *value;
  const char *mask;
  int64_t first_query, queries, keys; /* `keys` leaves out those that causality hides from all. */
  int64_t key_block, width;           /* `width` is the stride of the three buffers. */
  float *scores, *sums, *query_t;
  ig_epilogue *epilogue;
  const ig_call *call;
  int64_t row, column;
} unit;

/* Replaces up to EXP_BATCH vectors, none above 0, by their exponentials. A result that would be
   subnormal, and so slow to multiply, is 0. The vectors are interleaved, because one dependency
   chain is too long for the CPU to overlap with the next. */
IG_INLINE void exp_batch(ig_vec *x, int count) {
#define EACH IG_UNROLLED(i, count, EXP_BATCH)
  /* The polynomial of `ig_exp2`. */
  static const float terms[] = {1,            0.693147f,    0.24022247f,
                                0.055507112f, 0.009671294f, 0.0013269406f};
  ig_vec shifted[EXP_BATCH], sum[EXP_BATCH];
  EACH x[i] = ig_max(x[i], ig_splat(-127 * IG_LN2));
  EACH shifted[i] = ig_add_scaled(ig_splat(IG_SHIFT), x[i], IG_LOG2E);
  EACH x[i] = ig_add_scaled(IG_SHIFT - shifted[i], x[i], IG_LOG2E);
  EACH sum[i] = ig_splat(terms[5]);
  IG_UNROLLED(step, 5, 5) {
    EACH sum[i] = ig_in_register(ig_fma(sum[i], x[i], ig_splat(terms[4 - step])));
  }
  EACH x[i] = sum[i] * ig_power_of_two(shifted[i]);
}

IG_INLINE ig_vec exp_vector(ig_vec x) {
  exp_batch(&x, 1);
  return x;
}

/* What the softmax subtracts from the scores: their running maximum, or 0 if all were masked. */
IG_INLINE ig_vec softmax_shift(ig_vec max) { return ig_select(max == MASKED, (ig_vec){0}, max); }

IG_INLINE ig_vec normalize(ig_vec sum, ig_vec total, ig_vec reciprocal) {
  return ig_select(total == 0, (ig_vec){0}, sum * reciprocal);
}

/* What the mask adds to the scores of `count` keys of one query. */
IG_INLINE ig_vec load_mask(const unit *u, int64_t query, int64_t key, int count) {
  int64_t at = query * u->shape->mask.row + key;
  if (u->shape->mask_kind == IG_MASK_ADDED)
    return ig_load_first((const float *)u->mask + at, count);
  ig_mask visible = ig_load_bools((const uint8_t *)u->mask + at, count);
  return ig_select(visible | ~ig_first_lanes(count), (ig_vec){0}, ig_splat(MASKED));
}

/* Transposes `rows` by `columns` floats. */
static void transpose(const float *from, int64_t from_stride, int64_t rows, int64_t columns,
                      float *to, int64_t to_stride) {
  ig_block block = {.start = (const char *)from,
                    .dtype = IG_FLOAT32,
                    .rows = columns,
                    .columns = rows,
                    .row_bytes = sizeof(float),
                    .column_bytes = from_stride * sizeof(float),
                    .panel_bytes = from_stride * sizeof(float) * IG_PANEL};
  ig_pack_block(&block, to, to_stride);
}

/* Some rows of the keys or the values, or their transpose. Strides count elements. */
typedef struct {
  const float *start;
  int64_t rows, columns, row_stride, column_stride;
} view;

/* sums = left * right, from column `skip` on, where the last two are buffers of the unit. Meanwhile
   each tile prefetches a cache line or two of some rows of `ahead`, which may be pages apart. */
static void multiply(const unit *u, const view *left, const float *right, float *sums,
                     int64_t skip, int accumulate, const view *ahead) {
  ig_tile tile = {.columns = u->queries - skip,
                  .left_step = left->column_stride,
                  .right = (const char *)(right + skip),
                  .dtype = IG_FLOAT32,
                  .row_bytes = u->width * sizeof(float),
                  .panel_bytes = IG_PANEL * sizeof(float),
                  .stride = u->width,
                  .accumulate = accumulate};
  int64_t steps = left->columns * ig_ceil_div(tile.columns, IG_NR_VECTORS * IG_LANES);
  int64_t ahead_row = 0, ahead_column = 0;
  for (int64_t row = 0; row < left->rows; row += IG_MR) {
    tile.ahead = (uintptr_t)right;
    tile.ahead_step = 0;
    if (ahead_row < ahead->rows) {
      int64_t first = ig_larger(0, ig_smaller(ahead_row, ahead->rows - steps));
      tile.ahead = (uintptr_t)(ahead->start + (first * ahead->row_stride + ahead_column));
      tile.ahead_step = ahead->row_stride * sizeof(float);
      ahead_column += IG_TILE_PREFETCHES * IG_PANEL;
      if (ahead_column >= ahead->columns) ahead_row += steps, ahead_column = 0;
    }
    tile.rows = ig_smaller(IG_MR, left->rows - row);
    tile.sums = sums + row * u->width + skip;
    ig_microkernel_strided(&tile, left->start + row * left->row_stride, left->row_stride,
                           left->columns);
  }
}

/* Adds the mask to the scores of the vector of queries that starts at `query`. */
static void add_mask(const unit *u, int64_t query, int64_t first_key, int64_t keys) {
  int shared = u->shape->mask.row == 0;
  int64_t queries = shared ? 1 : ig_smaller(IG_LANES, u->queries - query);
  for (int64_t key = 0; key < keys; key += IG_LANES) {
    int count = ig_smaller(IG_LANES, keys - key);
    _Alignas(ig_vec) float square[IG_LANES][IG_LANES];
    ig_mask changes = {0};
    for (int64_t i = 0; i < queries; i++) {
      ig_vec added = load_mask(u, query + i, first_key + key, count);
      changes |= (ig_mask)added;
      ig_store(square[i], added);
    }
    if (!ig_any(changes != 0)) continue;
    if (!shared) transpose(*square, IG_LANES, queries, IG_LANES, *square, IG_LANES);
    for (int i = 0; i < count; i++) {
      float *scores = u->scores + (key + i) * u->width + query;
      ig_store(scores, ig_load(scores) + (shared ? ig_splat(square[0][i]) : ig_load(square[i])));
    }
  }
}

static void apply_causal_mask(const unit *u, int64_t query, int64_t first_key, int64_t keys) {
  int64_t diagonal = u->first_query + query - first_key;
  for (int64_t key = ig_larger(diagonal + 1, 0); key < keys; key++) {
    float *scores = u->scores + key * u->width + query;
    ig_store(scores, ig_select(ig_first_lanes(key - diagonal), ig_splat(MASKED), ig_load(scores)));
  }
}

/* One step of the online softmax, for one vector of queries: replaces the scores by their
   exponentials, updates the running maximum and total, and rescales the sums of earlier blocks. */
static void online_softmax(const unit *u, int64_t query, int64_t keys, int accumulate,
                           ig_vec *maximum, ig_vec *total) {
  float *scores = u->scores + query;
  int64_t width = u->width;
  ig_vec even = *maximum, odd = ig_load(scores + (keys - 1) * width);
  for (int64_t key = 0; key + 1 < keys; key += 2) {
    even = ig_max_raw(even, ig_load(scores + key * width));
    odd = ig_max_raw(odd, ig_load(scores + (key + 1) * width));
  }
  /* The maximum may drop a NaN, but the score's own weight keeps it. */
  ig_vec new_max = ig_max_raw(even, odd), shift = softmax_shift(new_max);
  ig_vec rescale = exp_vector(*maximum - shift), sum = {0};
  int64_t key = 0;
  for (; key + EXP_BATCH <= keys; key += EXP_BATCH) {
    ig_vec weights[EXP_BATCH];
    IG_UNROLLED(i, EXP_BATCH, EXP_BATCH) weights[i] = ig_load(scores + (key + i) * width) - shift;
    exp_batch(weights, EXP_BATCH);
    IG_UNROLLED(i, EXP_BATCH, EXP_BATCH) {
      ig_store(scores + (key + i) * width, weights[i]);
      sum += weights[i];
    }
  }
  for (; key < keys; key++) {
    ig_vec weight = exp_vector(ig_load(scores + key * width) - shift);
    ig_store(scores + key * width, weight);
    sum += weight;
  }
  *maximum = new_max;
  *total = ig_fma(*total, rescale, sum);
  if (!accumulate || ig_all(rescale == 1)) return;
  float *sums = u->sums + query;
  for (int64_t i = 0, count = u->shape->value_depth; i < count; i++)
    ig_store(sums + i * width, ig_load(sums + i * width) * rescale);
}

static void finish_block(const unit *u, const ig_vec *totals) {
  int64_t value_depth = u->shape->value_depth, width = u->width;
  for (int64_t query = 0; query < u->queries; query += IG_LANES) {
    ig_vec total = totals[query / IG_LANES], reciprocal = 1 / total;
    float *sums = u->sums + query;
    for (int64_t i = 0; i < value_depth; i++)
      ig_store(sums + i * width, normalize(ig_load(sums + i * width), total, reciprocal));
    for (int64_t first = 0; first < value_depth; first += IG_STRIP) {
      int64_t columns = ig_smaller(IG_STRIP, value_depth - first);
      transpose(sums + first * width, width, columns, IG_LANES, u->scores, IG_STRIP);
      u->epilogue(u->call, u->scores, IG_STRIP, u->row + query,
                  ig_smaller(IG_LANES, u->queries - query), u->column + first, columns);
    }
  }
}

static void attend_block(const unit *u) {
  const ig_attention_shape *shape = u->shape;
  ig_vec maxima[IG_STRIP / IG_LANES], totals[IG_STRIP / IG_LANES];
  transpose(u->query, shape->query.row, u->queries, shape->depth, u->query_t, u->width);
  for (int64_t query = 0; query < u->queries; query += IG_LANES) {
    maxima[query / IG_LANES] = ig_splat(MASKED);
    totals[query / IG_LANES] = (ig_vec){0};
    ig_vec scale = ig_splat(shape->scale);
    for (float *at = u->query_t + query, *end = at + shape->depth * u->width; at != end;
         at += u->width)
      ig_store(at, ig_load(at) * scale);
  }

  for (int64_t first = 0, keys; first < u->keys; first += keys) {
    keys = ig_smaller(u->key_block, u->keys - first);
    int64_t skip = 0;
    if (shape->causal) {
      int64_t past = first - u->first_query;
      keys = ig_smaller(keys, DIAGONAL_KEYS + ig_larger(-past, 0));
      skip = ig_larger(past, 0) / IG_LANES * IG_LANES;
    }
    view key = {u->key + first * shape->key.row, keys, shape->depth, shape->key.row, 1};
    view value = {u->value + first * shape->value.row, keys, shape->value_depth,
                  shape->value.row, 1};
    multiply(u, &key, u->query_t, u->scores, skip, 0, &value);
    for (int64_t query = skip; query < u->queries; query += IG_LANES) {
      if (shape->mask_kind != IG_MASK_NONE) add_mask(u, query, first, keys);
      if (shape->causal) apply_causal_mask(u, query, first, keys);
      online_softmax(u, query, keys, first > 0, &maxima[query / IG_LANES],
                     &totals[query / IG_LANES]);
    }
    key.rows = ig_smaller(u->key_block, u->keys - first - keys);
    if (key.rows > 0) key.start += keys * key.row_stride;
    view value_t = {value.start, value.columns, value.rows, 1, value.row_stride};
    multiply(u, &value_t, u->scores, u->sums, skip, first > 0, &key);
  }
  finish_block(u, totals);
}

/* Adds the values of some keys to the sums of one query, by the weights in `u->scores`. */
static void add_values(const unit *u, int64_t first, int64_t keys) {
  int64_t value_depth = u->shape->value_depth, stride = u->shape->value.row;
  const float *value = u->value + first * stride;
  ig_span span = {.rows = {u->scores}, .length = keys};
  ig_tile tile = {.rows = 1,
                  .columns = stride == 0 ? 0 : value_depth - value_depth % IG_LANES,
                  .spans = &span,
                  .spans_end = &span + 1,
                  .left_step = 1,
                  .right = (const char *)value,
                  .dtype = IG_FLOAT32,
                  .row_bytes = stride * sizeof(float),
                  .panel_bytes = IG_PANEL * sizeof(float),
                  .sums = u->sums,
                  .accumulate = 1};
  ig_microkernel(&tile);
  for (int64_t column = tile.columns; column < value_depth; column += IG_LANES) {
    int count = ig_smaller(IG_LANES, value_depth - column);
    ig_vec sum = {0};
    for (int64_t key = 0; key < keys; key++) {
      ig_vec part = ig_load_first(value + key * stride + column, count);
      sum = ig_fma(ig_splat(u->scores[key]), part, sum);
    }
    ig_store(u->sums + column, ig_load(u->sums + column) + sum);
  }
}

static void attend_one(const unit *u) {
  const ig_attention_shape *shape = u->shape;
  float *scores = u->scores, *sums = u->sums;
  ig_vec maximum = ig_splat(MASKED), total = {0};
  for (int64_t i = 0; i < shape->value_depth; i += IG_LANES) ig_store(sums + i, (ig_vec){0});
  for (int64_t first = 0; first < u->keys; first += u->key_block) {
    int64_t keys = ig_smaller(u->key_block, u->keys - first);
    ig_gemv(u->query, u->key + first * shape->key.row, shape->key.row, keys, shape->depth, scores);
    ig_vec new_max = maximum;
    for (int64_t key = 0; key < keys; key += IG_LANES) {
      int count = ig_smaller(IG_LANES, keys - key);
      ig_vec score = ig_load_first(scores + key, count) * shape->scale;
      if (shape->mask_kind != IG_MASK_NONE) score += load_mask(u, 0, first + key, count);
      score = ig_select(ig_first_lanes(count), score, ig_splat(MASKED));
      ig_store(scores + key, score);
      new_max = ig_max_raw(new_max, score);
    }
    new_max = ig_splat(ig_max_lanes(new_max));
    ig_vec shift = softmax_shift(new_max), rescale = exp_vector(maximum - shift);
    maximum = new_max;
    total *= rescale;
    for (int64_t key = 0; key < keys; key += IG_LANES) {
      ig_vec weight = exp_vector(ig_load(scores + key) - shift);
      ig_store(scores + key, weight);
      total += weight;
    }
    for (int64_t i = 0; i < shape->value_depth; i += IG_LANES)
      ig_store(sums + i, ig_load(sums + i) * rescale);
    add_values(u, first, keys);
  }
  total = ig_splat(ig_sum_lanes(total));
  for (int64_t i = 0; i < shape->value_depth; i += IG_LANES)
    ig_store(sums + i, normalize(ig_load(sums + i), total, 1 / total));
  u->epilogue(u->call, sums, shape->value_depth, u->row, 1, u->column, shape->value_depth);
}

/* One past the last key that the mask lets a query see, rounded up; 0 if it sees none. */
static int64_t last_visible(const unit *u, int64_t query) {
  int64_t end = u->keys;
  if (u->shape->mask_kind == IG_MASK_BOOL) {
    const char *row = u->mask + query * u->shape->mask.row;
    for (ig_mask bytes; end >= (int64_t)sizeof bytes; end -= sizeof bytes) {
      __builtin_memcpy(&bytes, row + end - sizeof bytes, sizeof bytes);
      if (ig_any(bytes != 0)) break;
    }
  }
  for (; end > 0; end = (end - 1) & -IG_LANES) {
    int64_t first = (end - 1) & -IG_LANES;
    ig_mask masked = load_mask(u, query, first, end - first) <= MASKED_THRESHOLD;
    if (ig_any(~masked & ig_first_lanes(end - first))) break;
  }
  return end;
}

/* Leaves out the last keys if all the queries mask them, as in a partly filled KV cache. */
static int64_t keys_in_use(const unit *u) {
  int64_t used = 0, queries = u->shape->mask.row == 0 ? 1 : u->queries;
  for (int64_t query = queries - 1; query >= 0 && u->keys - used >= MIN_SKIPPED; query--) {
    int64_t end = last_visible(u, query);
    /* If every key has the same huge but finite penalty, they all count alike. */
    if (end == 0) return u->keys;
    used = ig_larger(used, end);
  }
  return u->keys - used < MIN_SKIPPED ? u->keys : used;
}

/* The floats of the output's accumulators, for a block of `width` queries. */
static int64_t sums_size(const ig_attention_shape *shape, int64_t width) {
  return ig_round_up(shape->value_depth, width == 1 ? IG_LANES : IG_MR) * width;
}

/* Block sizes decide how the online softmax rounds, so they must not depend on the threads. */
void ig_attention_divide(const ig_attention_shape *shape, int threads, ig_work *work) {
  (void)threads;
  int64_t heads = shape->batch * shape->heads, depths = shape->depth + shape->value_depth;
  *work = (ig_work){0};
  if (heads == 0 || shape->queries == 0 || shape->value_depth == 0) return;

  int one_query = shape->queries <= IG_LANES / 3;
  int64_t width = one_query ? 1 : ig_block_size(shape->queries, IG_STRIP, IG_LANES);
  int64_t key_block =
      one_query ? MAX_DECODE_KEY_BLOCK : ig_block_size(shape->keys, MAX_KEY_BLOCK, IG_MR);
  int64_t operands = heads * (shape->queries + shape->keys) * depths, scores, others;
  for (;; width -= IG_LANES) {
    /* The buffer of scores is reused for a finished tile. */
    scores = ig_larger(key_block * width, IG_LANES * IG_STRIP);
    others = sums_size(shape, width) + (one_query ? 0 : shape->depth * width);
    if (scores + others <= STACK_SIZE) others = 0;
    if (others <= operands / 20 || width <= IG_LANES) break;
  }
  int64_t keys = shape->causal ? ig_smaller(shape->keys, shape->queries / 2 + 1) : shape->keys;
  work->units = heads * ig_ceil_div(shape->queries, width);
  work->cost = work->units * (keys + 8) * (depths + 16) * ig_larger(width, 4) / IG_LANES / 2;
  work->scratch = others * sizeof(float);
  work->most_scratch = (sums_size(shape, IG_STRIP) + shape->depth * IG_STRIP) * sizeof(float);
  work->block[QUERY_BLOCK] = width;
  work->block[KEY_BLOCK] = key_block;
  work->block[SCORES_SIZE] = scores;
}

void ig_attention(const ig_attention_shape *shape, const float *query, const float *key,
                  const float *value, const void *mask, ig_epilogue *epilogue, const ig_call *call,
                  int64_t begin, int64_t end, void *scratch) {
  if (begin >= end) return;
  const int64_t *blocking = call->work->block;
  _Alignas(IG_CACHE_LINE) float stack[STACK_SIZE];
  unit u = {.shape = shape,
            .key_block = blocking[KEY_BLOCK],
            .width = blocking[QUERY_BLOCK],
            .scores = stack,
            .sums = call->work->scratch ? scratch : stack + blocking[SCORES_SIZE],
            .epilogue = epilogue,
            .call = call};
  u.query_t = u.sums + sums_size(shape, u.width);
  int64_t blocks = ig_ceil_div(shape->queries, u.width), group = shape->heads / shape->key_heads;
  for (int64_t index = begin; index < end; index++) {
    int64_t batch = index / blocks / shape->heads, head = index / blocks % shape->heads;
    u.first_query = index % blocks * u.width;
    u.queries = ig_smaller(u.width, shape->queries - u.first_query);
    u.keys = shape->causal ? ig_smaller(shape->keys, u.first_query + u.queries) : shape->keys;
    u.query = query + batch * shape->query.batch + head * shape->query.head +
              u.first_query * shape->query.row;
    u.key = key + batch * shape->key.batch + head / group * shape->key.head;
    u.value = value + batch * shape->value.batch + head / group * shape->value.head;
    if (shape->mask_kind != IG_MASK_NONE) {
      int64_t offset =
          batch * shape->mask.batch + head * shape->mask.head + u.first_query * shape->mask.row;
      u.mask = (const char *)mask + offset * (shape->mask_kind == IG_MASK_ADDED ? 4 : 1);
      u.keys = keys_in_use(&u);
    }
    u.row = batch * shape->queries + u.first_query;
    u.column = head * shape->value_depth;
    if (u.width == 1) attend_one(&u);
    else attend_block(&u);
  }
}
