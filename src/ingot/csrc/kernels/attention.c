/* Attention with an online softmax over blocks of keys, as in FlashAttention.

   A unit is some queries of one head. It packs a block of keys and values into panels, and passes
   its queries over them a few at a time, so that their scores never leave L1. If there are too few
   queries to repay the packing, as in decoding, each reads the keys and values in place. A
   single query takes along the same query of other heads that share its keys. */
#include "microkernel.h"
#include "vmath.h"

/* The slots of `ig_work.block`. */
enum { QUERY_BLOCK, KEY_BLOCK };

#define TILE_QUERIES (2 * IG_MR)
#define MIN_QUERY_BLOCK (4 * TILE_QUERIES)
#define MAX_QUERY_BLOCK (64 * TILE_QUERIES)
#define MAX_KEY_BLOCK IG_REALS(256)
#define FEW_QUERIES 4
#define MAX_SHARING_HEADS 8
/* A shorter run of masked keys is not worth skipping. */
#define MIN_SKIPPED 64
#define EXP_BATCH 4 /* How many exponentials are interleaved. */
#define MASKED (-__builtin_inff())
/* Many models mask with the lowest finite number, in place of minus infinity. */
#define MASKED_THRESHOLD (-1e30f)

/* The running softmax of one query. Its weighted sum of values follows it in memory. */
typedef struct {
  _Alignas(IG_CACHE_LINE) ig_real totals[IG_LANES]; /* Of the weights so far, lane by lane. */
  ig_real maximum;
} softmax;

#define SOFTMAX_REALS (int64_t)(sizeof(softmax) / sizeof(ig_real))

/* One unit. The pointers are to its first query and first key. */
typedef struct {
  const ig_attention_shape *shape;
  const ig_real *query, *key, *value;
  const char *mask;
  int64_t first_query, queries, key_block;
  int is_packed, is_across_heads;
  ig_real *scores;  /* A row of `key_block` for each query of a tile. */
  ig_real *running; /* A `softmax` and its sums for each query, `stride` reals apart. */
  int64_t stride;
  ig_real *keys, *values;               /* In panels. */
  const ig_real *packed_key, *packed_value; /* What those were packed from. */
  ig_epilogue *epilogue;
  const ig_call *call;
  int64_t row, column;
} unit;

/* Some queries of a unit, and the keys of a block that any of them sees. */
typedef struct {
  int64_t query, queries, key, keys;
  ig_real *running;
} tile;

/* Weights up to 2^-CUT_OFF are 0. Their products with the values could be subnormal, which would
   make the time depend on the data. */
#define CUT_OFF IG_FOR_REAL(100, 990)

/* Replaces up to EXP_BATCH vectors, none above 0, by their exponentials. The vectors are
   interleaved, because one dependency chain is too long for the CPU to overlap with the next. */
IG_INLINE void exp_batch(ig_vec *x, int count) {
#define EACH IG_UNROLLED(i, count, EXP_BATCH)
  static const ig_real terms[] = {IG_TYPED(IG_FIT_EXP2)};
  enum { DEGREE = sizeof terms / sizeof *terms - 1 };
  /* With this bias the power of two has no bits at the cut-off. The terms make up for it. */
  const ig_real shift = IG_SHIFT - IG_BIAS + CUT_OFF, scale = (int64_t)1 << (IG_BIAS - CUT_OFF);
  ig_vec shifted[EXP_BATCH], sum[EXP_BATCH];
  EACH x[i] = ig_max(x[i], ig_splat(-CUT_OFF * IG_LN2));
  EACH shifted[i] = ig_add_scaled(ig_splat(shift), x[i], IG_LOG2E);
  EACH x[i] = ig_add_scaled(shift - shifted[i], x[i], IG_LOG2E);
  EACH sum[i] = ig_splat(terms[DEGREE] * scale);
  IG_UNROLLED(step, DEGREE, DEGREE) {
    ig_vec term = ig_splat(terms[DEGREE - 1 - step] * scale);
    EACH sum[i] = ig_in_register(ig_fma(sum[i], x[i], term));
  }
  EACH x[i] = sum[i] * ig_power_of_two(shifted[i]);
}

/* Replaces `count` vectors of scores by their weights, and returns the sum of those. */
IG_INLINE ig_vec weigh(ig_real *scores, ig_vec shift, int count) {
  ig_vec weights[EXP_BATCH];
  EACH weights[i] = ig_load(scores + i * IG_LANES) - shift;
  exp_batch(weights, count);
  EACH ig_store(scores + i * IG_LANES, weights[i]);
  EACH if (i > 0) weights[0] += weights[i];
  return weights[0];
}

/* What the mask adds to the scores of `count` keys of one query. */
IG_INLINE ig_vec load_mask(const unit *u, int kind, int64_t query, int64_t key, int count) {
  int64_t at = query * u->shape->mask.row + key;
  if (kind == IG_MASK_ADDED) return ig_load_first((const ig_real *)u->mask + at, count);
#if IG_REAL_BITS == 32
  ig_mask visible = ig_load_bools((const uint8_t *)u->mask + at, count);
#else
  ig_mask visible = {0};
  for (int lane = 0; lane < count; lane++) visible[lane] = -(u->mask[at + lane] != 0);
#endif
  return (ig_vec)(~visible & (ig_mask)ig_splat(MASKED));
}

/* Masks the scores of row `r` of a tile, up to a whole vector past its keys. Returns the largest
   in each lane. That may drop a NaN, but the score's own weight keeps it. */
IG_INLINE ig_vec mask_row(const unit *u, const tile *t, int64_t r, int kind) {
  ig_real *scores = u->scores + r * u->key_block;
  int64_t query = t->query + r, visible = t->keys, at = 0;
  if (u->shape->causal) visible = ig_within(u->first_query + query + 1 - t->key, 0, visible);
  ig_vec largest[2] = {ig_splat(MASKED), ig_splat(MASKED)};
  for (; at + 2 * IG_LANES <= visible; at += 2 * IG_LANES) {
    IG_UNROLLED(i, 2, 2) {
      ig_vec score = ig_load(scores + at + i * IG_LANES);
      if (kind != IG_MASK_NONE) {
        score += load_mask(u, kind, query, t->key + at + i * IG_LANES, IG_LANES);
        ig_store(scores + at + i * IG_LANES, score);
      }
      largest[i] = ig_max_raw(largest[i], score);
    }
  }
  for (; at < t->keys; at += IG_LANES) {
    int count = ig_within(visible - at, 0, IG_LANES);
    ig_vec score = ig_load(scores + at);
    if (kind != IG_MASK_NONE && count) score += load_mask(u, kind, query, t->key + at, count);
    score = ig_select(ig_first_lanes(count), score, ig_splat(MASKED));
    ig_store(scores + at, score);
    largest[0] = ig_max_raw(largest[0], score);
  }
  return ig_max_raw(largest[0], largest[1]);
}

static softmax *softmax_of(const unit *u, const tile *t, int64_t r) {
  return (softmax *)(t->running + r * u->stride);
}

static void scale_row(ig_real *row, int64_t length, ig_vec factor) {
  for (int64_t at = 0; at < length; at += IG_LANES) ig_store(row + at, ig_load(row + at) * factor);
}

/* One step of the online softmax: replaces a tile's scores by their weights, and updates each
   query's maximum and total. Where the maximum grows, earlier blocks' sums are scaled down. */
static void online_softmax(const unit *u, const tile *t) {
  ig_real maxima[TILE_QUERIES];
  for (int64_t r = 0; r < t->queries; r++) {
    int kind = u->shape->mask_kind;
    ig_vec largest = kind == IG_MASK_NONE   ? mask_row(u, t, r, IG_MASK_NONE)
                     : kind == IG_MASK_BOOL ? mask_row(u, t, r, IG_MASK_BOOL)
                                            : mask_row(u, t, r, IG_MASK_ADDED);
    IG_BUTTERFLY largest = ig_max_raw(largest, ig_swap_lanes(largest, distance));
    maxima[r] = largest[0];
  }
  for (int64_t r = 0; r < t->queries; r++) {
    softmax *state = softmax_of(u, t, r);
    ig_vec total = {0};
    if (t->key > 0) {
      total = ig_load(state->totals);
      if (maxima[r] > state->maximum) {
        ig_vec factor = ig_splat(state->maximum - maxima[r]);
        exp_batch(&factor, 1);
        total *= factor;
        scale_row((ig_real *)(state + 1), u->shape->value_depth, factor);
      } else {
        maxima[r] = state->maximum;
      }
    }
    state->maximum = maxima[r];
    ig_vec shift = ig_splat(maxima[r] == MASKED ? 0 : maxima[r]);
    ig_real *scores = u->scores + r * u->key_block;
    int64_t at = 0;
    for (; at + (EXP_BATCH - 1) * IG_LANES < t->keys; at += EXP_BATCH * IG_LANES)
      total += weigh(scores + at, shift, EXP_BATCH);
    for (; at < t->keys; at += IG_LANES) total += weigh(scores + at, shift, 1);
    ig_store(state->totals, total);
  }
}

/* Packs `rows` by `columns` reals into panels that are `depth` rows long. */
static void pack_panels(const ig_real *from, int64_t rows, int64_t columns, int64_t row_stride,
                        int64_t column_stride, int64_t depth, ig_real *to) {
  for (int64_t column = 0; column < columns; column += IG_PANEL) {
    ig_block block =
        ig_real_block(from + column * column_stride, rows, ig_smaller(IG_PANEL, columns - column),
                       row_stride, column_stride);
    ig_pack_block(&block, to + column * depth, IG_PANEL);
  }
}

/* Packs the block that starts at `key`, unless it is there. The keys are transposed and scaled. */
static void pack_block(unit *u, int64_t key) {
  const ig_attention_shape *shape = u->shape;
  const ig_real *keys = u->key + key * shape->key.row, *values = u->value + key * shape->value.row;
  int64_t count = ig_smaller(u->key_block, shape->keys - key), depth = shape->depth;
  if (keys == u->packed_key && values == u->packed_value && shape->keys <= u->key_block) return;
  u->packed_key = keys, u->packed_value = values;
  /* The last panel may be packed only in part. */
  for (int64_t at = 0; count % IG_PANEL && at < depth * IG_PANEL; at += IG_LANES)
    ig_store(u->keys + (count & -IG_PANEL) * depth + at, ig_in_register((ig_vec){0}));
  pack_panels(keys, depth, count, 1, shape->key.row, depth, u->keys);
  scale_row(u->keys, ig_round_up(count, IG_PANEL) * depth, ig_splat(shape->scale));
  pack_panels(values, count, shape->value_depth, shape->value.row, 1, u->key_block, u->values);
}

/* Multiplies a tile's rows of `left` by panels that are `panel_rows` long. */
static void multiply_packed(const tile *t, const ig_real *left, int64_t left_stride, int64_t depth,
                            const ig_real *panels, int64_t panel_rows, ig_tile product) {
  product.rows = t->queries;
  product.left_step = 1;
  product.right = (const char *)panels;
  product.format = IG_REAL;
  product.row_bytes = IG_PANEL_ROW_BYTES;
  product.panel_bytes = panel_rows * IG_PANEL_ROW_BYTES;
  ig_microkernel_strided(&product, left, left_stride, depth);
}

static void attend_packed(const unit *u, const tile *t) {
  const ig_attention_shape *shape = u->shape;
  multiply_packed(t, u->query + t->query * shape->query.row, shape->query.row, shape->depth,
                  u->keys, shape->depth,
                  (ig_tile){.columns = t->keys, .sums = u->scores, .stride = u->key_block});
  online_softmax(u, t);
  multiply_packed(t, u->scores, u->key_block, t->keys, u->values, u->key_block,
                  (ig_tile){.columns = shape->value_depth,
                            .sums = t->running + SOFTMAX_REALS,
                            .stride = u->stride,
                            .accumulate = t->key > 0});
}

static void attend_in_place(const unit *u, const tile *t) {
  const ig_attention_shape *shape = u->shape;
  for (int64_t r = 0; r < t->queries; r++) {
    ig_real *scores = u->scores + r * u->key_block;
    if (t->keys % IG_LANES) ig_store(scores + (t->keys & -IG_LANES), (ig_vec){0});
    ig_gemv(u->query + (t->query + r) * shape->query.row, u->key + t->key * shape->key.row,
            shape->key.row, t->keys, shape->depth, scores);
    scale_row(scores, t->keys, ig_splat(shape->scale));
  }
  online_softmax(u, t);
  const ig_real *values = u->value + t->key * shape->value.row;
  ig_tile product = {.rows = t->queries,
                     .columns = shape->value_depth & -IG_LANES,
                     .left_step = 1,
                     .right = (const char *)values,
                     .format = IG_REAL,
                     .row_bytes = shape->value.row * (int64_t)sizeof(ig_real),
                     .panel_bytes = IG_PANEL_ROW_BYTES,
                     .sums = t->running + SOFTMAX_REALS,
                     .stride = u->stride,
                     .accumulate = t->key > 0};
  ig_microkernel_strided(&product, u->scores, u->key_block, t->keys);
  /* The microkernel reads whole vectors, so the last columns are summed here. */
  int rest = shape->value_depth - product.columns;
  for (int64_t r = 0; rest && r < t->queries; r++) {
    ig_real *sums = product.sums + r * u->stride + product.columns;
    ig_vec sum = {0};
    for (int64_t key = 0; key < t->keys; key++) {
      ig_vec value = ig_load_first(values + key * shape->value.row + product.columns, rest);
      sum = ig_add_scaled(sum, value, u->scores[r * u->key_block + key]);
    }
    ig_store(sums, product.accumulate ? ig_load(sums) + sum : sum);
  }
}

static void finish(const unit *u, const tile *t) {
  int64_t value_depth = u->shape->value_depth;
  for (int64_t r = 0; r < t->queries; r++) {
    softmax *state = softmax_of(u, t, r);
    ig_real total = ig_sum_lanes(ig_load(state->totals)), *sums = (ig_real *)(state + 1);
    if (total != 0) scale_row(sums, value_depth, ig_splat(1 / total));
    else __builtin_memset(sums, 0, value_depth * sizeof(ig_real));
    if (u->is_across_heads)
      u->epilogue(u->call, sums, u->stride, u->row, 1, u->column + r * value_depth, value_depth);
  }
  if (u->is_across_heads) return;
  u->epilogue(u->call, t->running + SOFTMAX_REALS, u->stride, u->row + t->query, t->queries,
              u->column, value_depth);
}

/* One past the last of `end` keys that the mask lets a query see, rounded up; 0 if it sees none. */
static int64_t last_visible(const unit *u, int64_t query, int64_t end) {
  if (u->shape->mask_kind == IG_MASK_BOOL) {
    const char *row = u->mask + query * u->shape->mask.row;
    for (ig_mask bytes; end >= (int64_t)sizeof bytes; end -= sizeof bytes) {
      __builtin_memcpy(&bytes, row + end - sizeof bytes, sizeof bytes);
      if (ig_any(bytes != 0)) break;
    }
  }
  for (; end > 0; end = (end - 1) & -IG_LANES) {
    int64_t first = (end - 1) & -IG_LANES;
    ig_vec added = load_mask(u, u->shape->mask_kind, query, first, end - first);
    if (ig_any(~(added <= MASKED_THRESHOLD) & ig_first_lanes(end - first))) break;
  }
  return end;
}

/* The keys that some queries need. The last are left out if all hide them, as in a partly filled
   KV cache or a padded batch. */
static int64_t keys_in_use(const unit *u, int64_t first, int64_t count) {
  const ig_attention_shape *shape = u->shape;
  int64_t keys =
      shape->causal ? ig_smaller(shape->keys, u->first_query + first + count) : shape->keys;
  if (shape->mask_kind == IG_MASK_NONE) return keys;
  int64_t used = 0, last = shape->mask.row == 0 && !shape->causal ? first : first + count - 1;
  for (int64_t query = last; query >= first && keys - used >= MIN_SKIPPED; query--) {
    int64_t own = shape->causal ? ig_smaller(keys, u->first_query + query + 1) : keys;
    int64_t end = last_visible(u, query, own);
    /* If every key has the same huge but finite penalty, they all count alike. */
    if (end == 0) return keys;
    used = ig_larger(used, end);
  }
  return keys - used < MIN_SKIPPED ? keys : used;
}

static void attend(unit *u) {
  int64_t ends[MAX_QUERY_BLOCK / TILE_QUERIES], tiles = 0, end = 0, key = 0;
  for (int64_t query = 0; query < u->queries; query += TILE_QUERIES, tiles++) {
    ends[tiles] = keys_in_use(u, query, ig_smaller(TILE_QUERIES, u->queries - query));
    end = ig_larger(end, ends[tiles]);
  }
  int keeps_sums = u->shape->keys > u->key_block;
  /* Without keys there is still one block, which gives zeros. */
  do {
    if (u->is_packed) pack_block(u, key);
    for (int64_t i = 0; i < tiles; i++) {
      if (key > 0 && key >= ends[i]) continue;
      tile t = {
          .query = i * TILE_QUERIES, .key = key, .keys = ig_smaller(u->key_block, ends[i] - key)};
      t.queries = ig_smaller(TILE_QUERIES, u->queries - t.query);
      t.running = u->running + (keeps_sums ? t.query * u->stride : 0);
      if (u->is_packed) attend_packed(u, &t);
      else attend_in_place(u, &t);
      if (key + t.keys == ends[i]) finish(u, &t);
    }
  } while ((key += u->key_block) < end);
}

/* The reals of each buffer in scratch. */
typedef struct {
  int64_t stride, running, keys, values;
} buffers;

static buffers size_buffers(const ig_attention_shape *shape, int64_t queries, int64_t keys) {
  int64_t width = ig_round_up(shape->value_depth, IG_PANEL), packs = shape->queries > FEW_QUERIES;
  buffers sizes = {.stride = SOFTMAX_REALS + width};
  sizes.running = sizes.stride * (shape->keys > keys ? queries : ig_smaller(queries, TILE_QUERIES));
  sizes.keys = packs * keys * shape->depth;
  sizes.values = packs * keys * width;
  return sizes;
}

static int64_t scratch_bytes(const ig_attention_shape *shape, int64_t queries, int64_t keys) {
  buffers sizes = size_buffers(shape, queries, keys);
  return (sizes.running + sizes.keys + sizes.values) * sizeof(ig_real);
}

/* How many heads a unit takes, as if their queries were those of one. Two units are left, for two
   threads. */
static int64_t sharing_heads(const ig_attention_shape *shape) {
  if (shape->queries > 1 || shape->causal) return 1;
  int64_t count = ig_within(shape->batch * shape->heads / 2, 1, MAX_SHARING_HEADS);
  while (shape->heads / shape->key_heads % count) count--;
  return count;
}

/* The blocks of keys decide how the online softmax rounds, so they follow the shape alone. */
__attribute__((cold)) void ig_attention_divide(const ig_attention_shape *shape, const ig_cpu *cpu,
                                               ig_work *work) {
  int64_t heads = shape->batch * shape->heads, depths = shape->depth + shape->value_depth;
  *work = (ig_work){0};
  if (heads == 0 || shape->queries == 0 || shape->value_depth == 0) return;

  int64_t key_block = ig_block_size(shape->keys, MAX_KEY_BLOCK, IG_PANEL);
  /* Each unit packs the keys again, so it takes as many queries as have room in L2. */
  int64_t fitting = ig_l2_reals(cpu, 3) / (depths + SOFTMAX_REALS) / TILE_QUERIES * TILE_QUERIES;
  int64_t most = ig_within(fitting, MIN_QUERY_BLOCK, MAX_QUERY_BLOCK);
  int64_t blocks = ig_ceil_div(shape->queries, most);
  while (heads * blocks % cpu->threads && heads * blocks < 8 * cpu->threads &&
         shape->queries / (blocks + 1) >= MIN_QUERY_BLOCK)
    blocks++;
  int64_t query_block = ig_round_up(ig_ceil_div(shape->queries, blocks), TILE_QUERIES);
  int64_t keys = shape->causal ? ig_smaller(shape->keys, shape->queries / 2 + 1) : shape->keys;
  int64_t sharing = sharing_heads(shape);
  work->units = heads / sharing * ig_ceil_div(shape->queries, query_block);
  work->cost = heads * (shape->queries + 3) * (keys + 8) * (depths + 16) / IG_LANES / 2;
  work->scratch =
      scratch_bytes(shape, ig_smaller(query_block, shape->queries * sharing), key_block);
  work->most_scratch =
      scratch_bytes(shape, ig_within(shape->queries, MAX_SHARING_HEADS, most),
                    ig_smaller(MAX_KEY_BLOCK, ig_round_up(shape->keys + 1, IG_PANEL)));
  work->block[QUERY_BLOCK] = query_block;
  work->block[KEY_BLOCK] = key_block;
}

void ig_attention(const ig_attention_shape *shape, const ig_real *query, const ig_real *key,
                  const ig_real *value, const void *mask, ig_epilogue *epilogue,
                  const ig_call *call, int64_t begin, int64_t end, void *scratch) {
  int64_t query_block = call->work->block[QUERY_BLOCK], key_block = call->work->block[KEY_BLOCK];
  int64_t sharing = sharing_heads(shape), queries = shape->queries * sharing;
  buffers sizes = size_buffers(shape, ig_smaller(query_block, queries), key_block);
  ig_attention_shape own = *shape;
  if (sharing > 1) own.query.row = own.query.head, own.mask.row = own.mask.head;
  _Alignas(IG_CACHE_LINE) ig_real scores[TILE_QUERIES * MAX_KEY_BLOCK];
  unit u = {.shape = &own,
            .key_block = key_block,
            .is_packed = shape->queries > FEW_QUERIES,
            .is_across_heads = sharing > 1,
            .scores = scores,
            .running = scratch,
            .stride = sizes.stride,
            .keys = (ig_real *)scratch + sizes.running,
            .values = (ig_real *)scratch + sizes.running + sizes.keys,
            .epilogue = epilogue,
            .call = call};
  int64_t blocks = ig_ceil_div(shape->queries, query_block);
  int64_t group = shape->heads / shape->key_heads;
  for (int64_t index = begin; index < end; index++) {
    int64_t batch = index, block = ig_split_digit(&batch, blocks);
    int64_t head = ig_split_digit(&batch, shape->heads / sharing) * sharing;
    u.first_query = block * query_block;
    u.queries = ig_smaller(query_block, queries - u.first_query);
    u.query = query + batch * shape->query.batch + head * shape->query.head +
              u.first_query * shape->query.row;
    u.key = key + batch * shape->key.batch + head / group * shape->key.head;
    u.value = value + batch * shape->value.batch + head / group * shape->value.head;
    if (shape->mask_kind != IG_MASK_NONE) {
      int64_t offset =
          batch * shape->mask.batch + head * shape->mask.head + u.first_query * shape->mask.row;
      u.mask = (const char *)mask +
               offset * (shape->mask_kind == IG_MASK_ADDED ? (int)sizeof(ig_real) : 1);
    }
    u.row = batch * shape->queries + u.first_query;
    u.column = head * shape->value_depth;
    attend(&u);
  }
}
