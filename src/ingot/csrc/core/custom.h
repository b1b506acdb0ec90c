/* How generated code and the runtime reach the functions and classes of an ingot.Library. */
#pragma once

#include "names.h"
#include "types.h"

/* The tensors, numbers or characters of one argument or result. For None, `items` is NULL. */
typedef struct {
  void *items;
  int64_t count;
} ig_argument;

/* A generated wrapper: unpacks the arguments by the schema, and calls the user's function. */
typedef int ig_function(const ig_argument *arguments, ingot_error *error);

typedef struct ig_class {
  const char *name;
  void (*destroy)(void *object);
  size_t (*get_state)(const void *object, void *bytes, size_t capacity);
  int (*set_state)(const void *bytes, size_t size, void **object, ingot_error *error);
  /* If set, an object is no part of the state, and may point into the bytes that it is made of. */
  int is_constant;
} ig_class;
