/* Names with linkage carry the model's prefix, so that two models link into one program. */
#ifndef IG_NAMES_H
#define IG_NAMES_H

/* Defines IG_PREFIX, the model's name. */
#include "config.h"

#define IG_PASTE(prefix, name) prefix##_ig_##name
#define IG_EXPAND(prefix, name) IG_PASTE(prefix, name)
#define IG_LINK_NAME(name) IG_EXPAND(IG_PREFIX, name)

#endif
