/* The support code of generated entry points. */
#pragma once

#include "program.h"
#include "scalar.h"

#define IG_TRY(step)           \
  do {                         \
    int status = (step);       \
    if (status) return status; \
  } while (0)

#define IG_CALL(kernel, origin, ...) \
  IG_TRY(ig_launch(run, kernel, (void *const[]){__VA_ARGS__}, origin))

/* In a table of calls, each is a word for the kernel and then one for each operand. An origin is a
   place, and an operand lies a multiple of 64 bytes after one. */
#define IG_ROW_WORD(kernel, origin, operands, redivides) \
  ((uint32_t)(kernel) << 16 | (origin) << 8 | (operands) << 1 | (redivides))
#define IG_AT(place, offset) ((uint32_t)(offset) << 2 | (place))

#ifdef IG_OBSERVED
#include "observe.h"
#else
#define IG_ROW IG_ROW_WORD
#define IG_OBSERVE_ROW(word, is_done, operands, sizes) ((void)0)
#define IG_EXTRA_WORDS 0
#endif

__attribute__((noinline, unused))
static int ig_call_table(ig_run *run, const uint32_t *word, int calls, const char *const *places,
                         int (*redivide)(ig_run *run, int kernel)) {
  for (void *operands[16]; calls > 0; calls--) {
    int kernel = *word >> 16, count = *word >> 1 & 127;
    const uint32_t *at = word + 1 + IG_EXTRA_WORDS;
    for (int i = 0; i < count; i++)
      operands[i] = (void *)((uintptr_t)places[at[i] & 255] + (at[i] >> 8 << 6));
    if (*word & 1) IG_TRY(redivide(run, kernel));
    IG_OBSERVE_ROW(word, 0, operands, run->sizes);
    IG_TRY(ig_launch(run, kernel, operands, places[*word >> 8 & 255]));
    IG_OBSERVE_ROW(word, 1, operands, run->sizes);
    word = at + count;
  }
  return 0;
}
