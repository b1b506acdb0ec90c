/* Replacements for the C library on bare metal: a static heap, and a few string functions. */
#include "runtime.h"

#ifdef IG_EMBEDDED

/* The heap is a stack of blocks, since models and sessions are usually freed in reverse order. A
   block that is freed out of turn is reclaimed once those above it have been. */
typedef struct block {
  _Alignas(INGOT_ALIGNMENT) struct block *below;
  int is_free;
} block;

static block memory[IG_STATIC_BYTES / sizeof(block)], *top;
static size_t used;

void *ig_allocate(size_t bytes) {
  size_t blocks = bytes / sizeof(block) + (bytes % sizeof(block) != 0) + 1;
  if (blocks > sizeof memory / sizeof *memory - used) return NULL;
  memory[used] = (block){.below = top};
  top = &memory[used];
  used += blocks;
  return top + 1;
}

void *calloc(size_t count, size_t size) {
  size_t bytes;
  void *made = __builtin_mul_overflow(count, size, &bytes) ? NULL : ig_allocate(bytes);
  return made ? memset(made, 0, bytes) : NULL;
}

void free(void *given) {
  if (given) ((block *)given - 1)->is_free = 1;
  for (; top && top->is_free; top = top->below) used = top - memory;
}

size_t strlen(const char *text) {
  /* Volatile, or the compiler would recognize the loop and replace it by a call of strlen. */
  const volatile char *end = text;
  while (*end) end++;
  return end - text;
}

int strcmp(const char *left, const char *right) {
  while (*left && *left == *right) left++, right++;
  return (unsigned char)*left - (unsigned char)*right;
}

const char *strstr(const char *text, const char *part) {
  for (size_t length = strlen(part), left = strlen(text); left >= length; left--, text++)
    if (!memcmp(text, part, length)) return text;
  return NULL;
}

/* Formats the next argument as %d or %u, backward from `end`, and returns the text's start. */
static const char *format_integer(char *end, char kind, int longs, va_list *values) {
  long long number = longs > 1 ? va_arg(*values, long long)
                     : longs   ? va_arg(*values, long)
                               : va_arg(*values, int);
  unsigned long long size = kind == 'd' ? (number < 0 ? -(unsigned long long)number : number + 0ull)
                            : longs > 1 ? number + 0ull
                            : longs     ? (unsigned long)number
                                        : (unsigned)number;
  *end = 0;
  do *--end = '0' + size % 10;
  while (size /= 10);
  if (kind == 'd' && number < 0) *--end = '-';
  return end;
}

/* Handles %s, %d and %u, with a precision, `l`, `ll` and `z`. From any other conversion on, the
   format is copied as it is. */
int vsnprintf(char *text, size_t capacity, const char *format, va_list given) {
  va_list values;
  va_copy(values, given);
  size_t length = 0;
  for (int is_verbatim = 0; *format;) {
    char digits[24];
    const char *piece = format++;
    size_t limit = 1;
    if (*piece == '%' && !is_verbatim) {
      const char *at = format;
      int longs = 0;
      limit = *at == '.' ? 0 : SIZE_MAX;
      if (*at == '.') at++;
      for (; limit < 65536 && *at >= '0' && *at <= '9'; at++) limit = 10 * limit + *at - '0';
      for (; *at == 'l' || *at == 'z'; at++)
        longs += *at == 'z' && sizeof(size_t) > sizeof(long) ? 2 : 1;
      if (*at == 's') piece = va_arg(values, const char *);
      else if (*at == 'd' || *at == 'u') piece = format_integer(digits + 23, *at, longs, &values);
      else limit = is_verbatim = 1;
      if (!is_verbatim) format = at + 1;
    }
    for (; limit > 0 && *piece; limit--, piece++, length++)
      if (length + 1 < capacity) text[length] = *piece;
  }
  va_end(values);
  if (capacity) text[length < capacity ? length : capacity - 1] = 0;
  return length;
}

int snprintf(char *text, size_t capacity, const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(text, capacity, format, values);
  va_end(values);
  return length;
}

#endif
