/* Instruments each call of a kernel, for `verify` and `profile`. Ordinary builds leave this out. */
#pragma once

#include <time.h>

typedef struct {
  /* A callback before and after each call, or NULL. */
  void (*watch)(int call, int is_done, void *const *operands, const int64_t *sizes);
  /* Pairs of a call's number and the time in nanoseconds: one as it starts, one as it ends. */
  int64_t (*events)[2];
  int64_t count, capacity;
} ig_observer;

__attribute__((visibility("default"))) ig_observer IG_LINK_NAME(observer);

__attribute__((unused))
static void ig_observe(int call, int is_done, void *const *operands, const int64_t *sizes) {
  ig_observer *observer = &IG_LINK_NAME(observer);
  if (observer->watch) observer->watch(call, is_done, operands, sizes);
  if (observer->count < observer->capacity) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    observer->events[observer->count][0] = call;
    observer->events[observer->count][1] = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
  }
  observer->count++;
}

/* Calls are numbered in source order. */
#define IG_ROW(...) IG_ROW_WORD(__VA_ARGS__), __COUNTER__
#define IG_EXTRA_WORDS 1
#define IG_OBSERVE_ROW(word, ...) ig_observe((word)[1], __VA_ARGS__)
#undef IG_CALL
#define IG_CALL(kernel, origin, ...)                      \
  do {                                                    \
    enum { call = __COUNTER__ };                          \
    void *const operands[] = {__VA_ARGS__};               \
    ig_observe(call, 0, operands, run->sizes);            \
    IG_TRY(ig_launch(run, kernel, operands, origin));     \
    ig_observe(call, 1, operands, run->sizes);            \
  } while (0)
