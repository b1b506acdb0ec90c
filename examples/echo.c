/* A ring buffer of samples, for examples/echo.py. */
#include <stdlib.h>
#include <string.h>

struct ring {
  int64_t capacity, next;
  float samples[];
};

static size_t ring_bytes(int64_t capacity) {
  return sizeof(struct ring) + (size_t)capacity * sizeof(float);
}

int ring_create(int64_t capacity, struct ring **made, ingot_error *error) {
  if (capacity < 1 || capacity > 1 << 28) return ingot_fail(error, "the capacity is out of range");
  if (!(*made = calloc(1, ring_bytes(capacity)))) return ingot_fail(error, "out of memory");
  (*made)->capacity = capacity;
  return 0;
}

void ring_destroy(struct ring *self) { free(self); }

size_t ring_get_state(const struct ring *self, void *bytes, size_t capacity) {
  size_t size = ring_bytes(self->capacity);
  if (size <= capacity) memcpy(bytes, self, size);
  return size;
}

int ring_set_state(const void *bytes, size_t size, struct ring **made, ingot_error *error) {
  struct ring head = {0};
  if (size >= sizeof head) memcpy(&head, bytes, sizeof head);
  if (head.next < 0 || head.next >= head.capacity || size != ring_bytes(head.capacity))
    return ingot_fail(error, "these bytes are not a ring's");
  int status = ring_create(head.capacity, made, error);
  if (!status) memcpy(*made, bytes, size);
  return status;
}

int ring_push(struct ring *self, const ingot_tensor *block, ingot_error *error) {
  (void)error;
  const float *samples = block->data;
  for (int64_t i = 0; i < ingot_count(block); i++) {
    self->samples[self->next] = samples[i];
    self->next = (self->next + 1) % self->capacity;
  }
  return 0;
}

/* Gives `count` samples, the first of which was pushed `delay` samples ago. */
int ring_read(struct ring *self, int64_t delay, int64_t count, ingot_tensor *result,
              ingot_error *error) {
  /* A runtime takes the result's type from a file, which need not agree with `shape`. */
  if (result->dtype != INGOT_FLOAT32 || ingot_count(result) != count)
    return ingot_fail(error, "the result must have %lld samples", (long long)count);
  if (count > delay || delay > self->capacity)
    return ingot_fail(error, "cannot read %lld samples from %lld ago in a ring of %lld",
                      (long long)count, (long long)delay, (long long)self->capacity);
  float *samples = result->data;
  for (int64_t i = 0; i < count; i++)
    samples[i] = self->samples[(self->next + self->capacity - delay + i) % self->capacity];
  return 0;
}
