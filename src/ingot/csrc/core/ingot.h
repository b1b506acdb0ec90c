/* What the C of an ingot.Library can use. It is included before the library's first line. */
#ifndef IG_INGOT_H
#define IG_INGOT_H

#include <stdarg.h>
#include <stdbool.h>

#include "types.h"

#ifdef IG_EMBEDDED
int IG_CORE_NAME(vsnprintf)(char *text, size_t room, const char *format, va_list values);
#define IG_FORMAT IG_CORE_NAME(vsnprintf)
#else
#include <stdio.h>
#define IG_FORMAT vsnprintf
#endif

/* The number of a tensor's elements. */
static inline __attribute__((unused)) int64_t ingot_count(const ingot_tensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
  return count;
}

/* Writes a message as printf would, and gives a status to return. */
static inline __attribute__((unused, format(printf, 2, 3))) int
ingot_fail(ingot_error *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  IG_FORMAT(error->message, sizeof error->message, format, values);
  va_end(values);
  return 1;
}

#endif
