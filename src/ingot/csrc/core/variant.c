/* Notes, as data, which instructions the kernels of a variant may hold. */
#include "cpu.h"

#ifdef IG_FEATURES
/* A macro that is defined is 1, and so spelt with one character. */
#define SPELT(macro) #macro
#define OPEN(macro, name, word, bit) (
#define APPEND(macro, name, word, bit) * 2 + (sizeof SPELT(macro) == 2))
const uint32_t IG_LINK_NAME(features) = IG_FEATURES(OPEN) 0u IG_FEATURES(APPEND);
#else
const uint32_t IG_LINK_NAME(features) = 0;
#endif
