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

#ifdef IG_OBSERVED
#include "observe.h"
#endif
