/* Vectors as wide as the target's registers: all that differs between CPUs.

   These headers call the compilers' builtins directly, because parsing immintrin.h takes longer
   than compiling most kernels. A builtin that only some compilers have is behind __has_builtin. */
#pragma once

#include "simd_names.h"

#include "simd_arithmetic.h"
#include "simd_lanes.h"
#include "simd_memory.h"
#if IG_REAL_BITS == 32
#include "simd_narrow.h"
#endif
