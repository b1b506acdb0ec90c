/* Names with linkage carry the model's prefix, so that two models link into one program. */
#pragma once

/* Defines IG_PREFIX, the model's name. */
#include "config.h"

/* A library may hold up to six variants of its kernels, each for a newer CPU. IG_VARIANT is empty
   for the first, then 1, 2 and so on. The core is compiled once; IG_VARIANTS is their count. */
#ifndef IG_VARIANT
#define IG_VARIANT
#endif
#ifndef IG_VARIANTS
#define IG_VARIANTS 1
#endif

#define IG_PASTE(prefix, variant, name) prefix##_ig##variant##_##name
#define IG_EXPAND(prefix, variant, name) IG_PASTE(prefix, variant, name)
#define IG_LINK_NAME(name) IG_EXPAND(IG_PREFIX, IG_VARIANT, name)
/* Names a symbol of the core, or of the user's C, which all variants share. */
#define IG_CORE_NAME(name) IG_EXPAND(IG_PREFIX, , name)

/* IG_IN_EACH_VARIANT(&, x) lists `&` and the symbol x of each variant, separated by commas. */
#define IG_IN_1(before, name) before IG_EXPAND(IG_PREFIX, , name)
#define IG_IN_2(before, name) IG_IN_1(before, name), before IG_EXPAND(IG_PREFIX, 1, name)
#define IG_IN_3(before, name) IG_IN_2(before, name), before IG_EXPAND(IG_PREFIX, 2, name)
#define IG_IN_4(before, name) IG_IN_3(before, name), before IG_EXPAND(IG_PREFIX, 3, name)
#define IG_IN_5(before, name) IG_IN_4(before, name), before IG_EXPAND(IG_PREFIX, 4, name)
#define IG_IN_6(before, name) IG_IN_5(before, name), before IG_EXPAND(IG_PREFIX, 5, name)
#define IG_IN_N(count, before, name) IG_IN_##count(before, name)
#define IG_IN_EXPANDED(count, before, name) IG_IN_N(count, before, name)
#define IG_IN_EACH_VARIANT(before, name) IG_IN_EXPANDED(IG_VARIANTS, before, name)
