/* UTF-8, and the buffers that hold it. */
#pragma once

#include <stdlib.h>
#include <string.h>

typedef struct {
  const uint8_t *start, *end;
} span;

static size_t size_of(span text) { return text.end - text.start; }

/* Reads a character of text that was checked. Any other bytes give nonsense, but stay in bounds. */
static inline uint32_t next_char(const uint8_t **at, const uint8_t *end) {
  uint32_t code = *(*at)++;
  if (code < 0x80) return code;
  int more = code < 0xe0 ? 1 : code < 0xf0 ? 2 : 3;
  for (code &= 0x3f >> more; more && *at < end; more--) code = code << 6 | (*(*at)++ & 0x3f);
  return code;
}

static uint32_t previous_char(const uint8_t **at, const uint8_t *start) {
  const uint8_t *end = *at;
  while (--*at > start && (**at & 0xc0) == 0x80) {}
  const uint8_t *first = *at;
  return next_char(&first, end);
}

/* Returns the number of bytes. */
static int write_char(uint32_t code, uint8_t to[4]) {
  int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  for (int i = more; i > 0; i--, code >>= 6) to[i] = 0x80 | (code & 0x3f);
  to[0] = more ? 0xff80 >> more | code : code;
  return more + 1;
}

typedef enum { VALID, INVALID, CUT_SHORT } validity;

/* Passes a character, or else the longest start of one, as Unicode's table 3-7 has them. */
static validity check_char(const uint8_t **at, const uint8_t *end) {
  uint8_t lead = *(*at)++;
  if (lead < 0x80) return VALID;
  if (lead < 0xc2 || lead > 0xf4) return INVALID;
  uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  for (int more = lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3; more; more--, low = 0x80, high = 0xbf) {
    if (*at == end) return CUT_SHORT;
    if (**at < low || **at > high) return INVALID;
    ++*at;
  }
  return VALID;
}

/* The first character that is not valid, or NULL. */
static const uint8_t *find_invalid(span text) {
  for (const uint8_t *at = text.start; at < text.end;) {
    const uint8_t *first = at;
    if (check_char(&at, text.end) != VALID) return first;
  }
  return NULL;
}

/* It grows as needed. Once that has failed, it stays as it is. */
typedef struct {
  uint8_t *bytes;
  size_t size, capacity;
  int has_failed;
} buffer;

/* Adds room for `count` items, and returns it, or NULL. */
static void *extend(buffer *self, size_t count, size_t item) {
  if (self->has_failed |= count > (SIZE_MAX / 4 - self->size) / item) return NULL;
  size_t size = self->size + count * item;
  if (size >= self->capacity) {
    uint8_t *larger = realloc(self->bytes, 2 * size + 256);
    if (self->has_failed |= !larger) return NULL;
    self->bytes = larger, self->capacity = 2 * size + 256;
  }
  self->size = size;
  return self->bytes + size - count * item;
}

static void append(buffer *self, span text) {
  uint8_t *to = extend(self, size_of(text), 1);
  if (to) memcpy(to, text.start, size_of(text));
}

static void append_char(buffer *self, uint32_t code) {
  uint8_t bytes[4];
  append(self, (span){bytes, bytes + write_char(code, bytes)});
}

static span contents(const buffer *self) {
  return (span){self->bytes, self->size ? self->bytes + self->size : self->bytes};
}
