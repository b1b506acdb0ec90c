/* Records which CPU features a variant was compiled with. This file gets the variant's flags. */
#include "cpu.h"

#ifdef IG_FEATURES
/* Builds the mask as ((0 * 2 + a) * 2 + b) and so on. A feature's macro expands to "1" if it is
   defined, and otherwise stays its own, longer, name. */
#define STRINGIFY(macro) #macro
#define OPEN_PARENTHESIS(macro, name, word, bit) (
#define APPEND_BIT(macro, name, word, bit) * 2 + (sizeof STRINGIFY(macro) == 2))
const uint32_t IG_LINK_NAME(features) = IG_FEATURES(OPEN_PARENTHESIS) 0u IG_FEATURES(APPEND_BIT);
#else
const uint32_t IG_LINK_NAME(features) = 0;
#endif
