/* A matrix of weights, packed once into its nonzero entries, for examples/sparse_linear.py. */
#include <stdlib.h>
#include <string.h>

typedef struct {
  int32_t row, column;
  float weight;
} entry;

struct sparse {
  int32_t rows, columns, count;
  entry entries[]; /* Row by row. */
};

static size_t sparse_bytes(int64_t count) { return sizeof(struct sparse) + count * sizeof(entry); }

int sparse_create(const ingot_tensor *weight, struct sparse **made, ingot_error *error) {
  if (weight->rank != 2 || ingot_count(weight) > INT32_MAX)
    return ingot_fail(error, "the weight must be a matrix of fewer than 2^31 elements");
  const float *dense = weight->data;
  int32_t rows = weight->shape[0], columns = weight->shape[1], count = 0;
  for (int32_t i = 0; i < rows * columns; i++) count += dense[i] != 0;
  struct sparse *self = *made = malloc(sparse_bytes(count));
  if (!self) return ingot_fail(error, "out of memory");
  self->rows = rows, self->columns = columns, self->count = 0;
  for (int32_t i = 0; i < rows * columns; i++)
    if (dense[i] != 0) self->entries[self->count++] = (entry){i / columns, i % columns, dense[i]};
  return 0;
}

void sparse_destroy(struct sparse *self) { free(self); }

size_t sparse_get_state(const struct sparse *self, void *bytes, size_t capacity) {
  size_t size = sparse_bytes(self->count);
  if (size <= capacity) memcpy(bytes, self, size);
  return size;
}

int sparse_set_state(const void *bytes, size_t size, struct sparse **made, ingot_error *error) {
  struct sparse *self = size < sizeof *self ? NULL : malloc(size);
  int valid = self && memcpy(self, bytes, size) && size == sparse_bytes(self->count);
  for (int32_t i = 0; valid && i < self->count; i++) {
    const entry *at = &self->entries[i];
    valid = at->row >= 0 && at->row < self->rows && at->column >= 0 && at->column < self->columns;
  }
  if (valid) *made = self;
  else free(self);
  return valid ? 0 : ingot_fail(error, "these bytes are not a sparse matrix");
}

int sparse_apply(struct sparse *self, const ingot_tensor *x, ingot_tensor *y, ingot_error *error) {
  if (x->rank < 1 || x->shape[x->rank - 1] != self->columns)
    return ingot_fail(error, "the input must have %d features", (int)self->columns);
  /* A runtime takes the result's type from a file, which need not agree with `shape`. */
  if (y->dtype != INGOT_FLOAT32 || y->rank != x->rank || y->shape[y->rank - 1] != self->rows ||
      memcmp(x->shape, y->shape, (x->rank - 1) * sizeof *x->shape))
    return ingot_fail(error, "the result must have %d features for each row", (int)self->rows);
  const float *from = x->data;
  float *to = y->data;
  for (int64_t left = ingot_count(y); left > 0; left -= self->rows) {
    memset(to, 0, self->rows * sizeof *to);
    for (const entry *at = self->entries; at < self->entries + self->count; at++)
      to[at->row] += at->weight * from[at->column];
    from += self->columns, to += self->rows;
  }
  return 0;
}
