/* The C of the operators and classes in kit.py. */
#include <stdlib.h>
#include <string.h>

#include "kit.h"

int running_sum(const ingot_tensor *x, double scale, ingot_tensor *y, ingot_error *error) {
  if (scale < 0) return ingot_fail(error, "a scale of %g is 100%% wrong", scale) + 6;
  float total = 0;
  for (int64_t i = 0; i < ingot_count(x); i++) FLOATS(y)[i] = scale * (total += FLOATS(x)[i]);
  return 0;
}

int everything(const ingot_tensor *xs, int64_t count, const ingot_tensor *picks,
               const int64_t *sizes, int64_t rank, const double *bias, const char *text, bool flip,
               ingot_tensor *total, ingot_tensor *facts, ingot_error *error) {
  (void)error;
  *FLOATS(total) = bias ? *bias : -1;
  for (int64_t i = 0; i < count; i++) *FLOATS(total) += FLOATS(&xs[i])[ingot_count(&xs[i]) - 1];
  int64_t *to = facts->data;
  to[0] = picks ? *(const int64_t *)picks->data : -1;
  to[1] = rank ? sizes[rank - 1] : -1;
  to[2] = flip ? -(int64_t)strlen(text) : text[1];
  return 0;
}

int accumulate(ingot_tensor *total, const ingot_tensor *x, ingot_error *error) {
  (void)error;
  for (int64_t i = 0; i < ingot_count(x); i++) FLOATS(total)[i] += FLOATS(x)[i];
  return 0;
}

int twice(const ingot_tensor *x, ingot_tensor *y, ingot_error *error) {
  (void)error;
  for (int64_t i = 0; i < ingot_count(x); i++) FLOATS(y)[i] = 2 * FLOATS(x)[i];
  return 0;
}

/* A stack of numbers. It grows, and so does its state. */
struct stack {
  size_t count;
  float *items;
};

int stack_set_state(const void *bytes, size_t size, struct stack **made, ingot_error *error) {
  if (size % sizeof(float)) return ingot_fail(error, "half a number");
  *made = malloc(sizeof **made);
  **made = (struct stack){size / sizeof(float), malloc(size + 1)};
  memcpy((*made)->items, bytes, size);
  return 0;
}

int stack_create(double first, struct stack **made, ingot_error *error) {
  if (first != first) return ingot_fail(error, "not a number");
  return stack_set_state(&(float){first}, sizeof(float), made, error);
}

void stack_destroy(struct stack *self) {
  free(self->items);
  free(self);
}

size_t stack_get_state(const struct stack *self, void *bytes, size_t capacity) {
  size_t size = self->count * sizeof(float);
  if (bytes && size <= capacity) memcpy(bytes, self->items, size);
  return size;
}

int stack_push(struct stack *self, const ingot_tensor *x, ingot_error *error) {
  (void)error;
  self->items = realloc(self->items, ++self->count * sizeof(float));
  self->items[self->count - 1] = *FLOATS(x);
  return 0;
}

int stack_pop(struct stack *self, ingot_tensor *top, ingot_error *error) {
  if (!self->count) return ingot_fail(error, "the stack is empty");
  *FLOATS(top) = self->items[--self->count];
  return 0;
}

int stack_depth(struct stack *self, int64_t *depth, ingot_error *error) {
  (void)error;
  *depth = self->count;
  return 0;
}
