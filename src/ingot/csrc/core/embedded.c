/* What the core needs where there is no C library: static memory, and a little text. */
#include "runtime.h"

#ifdef IG_EMBEDDED

/* Models and sessions are made and ended in order, as a rule, so this is a stack of blocks. One
   that is freed out of turn comes back once those above it have. */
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
  /* Volatile, or the compiler would see this for what it is, and call the C library. */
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

/* Writes a number backward from `end`, and gives its start. */
static const char *spell(char *end, char kind, int longs, va_list *values) {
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

/* It knows %s, %d and %u. From any other conversion on, the format is copied as it is. */
int vsnprintf(char *text, size_t room, const char *format, va_list given) {
  va_list values;
  va_copy(values, given);
  size_t length = 0;
  for (int is_plain = 0; *format;) {
    char digits[24];
    const char *piece = format++;
    size_t most = 1;
    if (*piece == '%' && !is_plain) {
      const char *at = format;
      int longs = 0;
      most = *at == '.' ? 0 : SIZE_MAX;
      for (at += *at == '.'; !(most >> 16) && *at >= '0' && *at <= '9'; at++)
        most = 10 * most + *at - '0';
      for (; *at == 'l' || *at == 'z'; at++) longs += 1 + (*at == 'z' && sizeof(size_t) > sizeof(long));
      if (*at == 's') piece = va_arg(values, const char *);
      else if (*at == 'd' || *at == 'u') piece = spell(digits + 23, *at, longs, &values);
      else most = is_plain = 1;
      if (!is_plain) format = at + 1;
    }
    for (; most > 0 && *piece; most--, piece++, length++)
      if (length + 1 < room) text[length] = *piece;
  }
  va_end(values);
  if (room) text[length < room ? length : room - 1] = 0;
  return length;
}

int snprintf(char *text, size_t room, const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(text, room, format, values);
  va_end(values);
  return length;
}

#endif
