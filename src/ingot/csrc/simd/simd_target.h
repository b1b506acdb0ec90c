/* What the compiler and the CPU offer. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The kernels round by adding and subtracting, and find NaN by comparing a number with itself. */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "Fast-math flags, such as -Ofast, would make the model's answers wrong; add -fno-fast-math"
#endif

#if defined(__AVX512F__)
#define IG_AVX512 1
#define IG_VECTOR_BYTES 64
#define IG_REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__)
#define IG_AVX2 1
#define IG_VECTOR_BYTES 32
#define IG_REGISTERS 16
#elif defined(__aarch64__)
#define IG_NEON 1
#define IG_VECTOR_BYTES 16
#define IG_REGISTERS 32
#else
#if defined(__SSE2__)
#define IG_SSE2 1
#endif
#define IG_VECTOR_BYTES 16
#define IG_REGISTERS 16
#endif

/* Whether vectors are only arrays, as on a microcontroller. */
#if !defined(IG_NO_VECTORS)
#if defined(__SSE2__) || defined(IG_NEON) || defined(__wasm_simd128__)
#define IG_NO_VECTORS 0
#else
#define IG_NO_VECTORS 1
#endif
#endif

/* Whether `ig_fma` rounds once. */
#if defined(IG_AVX512) || defined(IG_AVX2) || defined(IG_NEON)
#define IG_FUSED 1
#else
#define IG_FUSED 0
#endif

/* The trailing arguments of many AVX-512 builtins: no write mask, and the current rounding mode. */
#define IG_UNMASKED ((IG_FOR_REAL(uint16_t, uint8_t))-1)
#define IG_CURRENT_ROUNDING 4

#define IG_INLINE static inline __attribute__((always_inline, unused))

/* For a short loop whose length is a constant once it is inlined. Given a count, clang would unroll
   by that much before inlining, and leave a loop for the remainder. */
#if defined(__clang__)
#define IG_UNROLL_FULLY _Pragma("clang loop unroll(full)")
#else
#define IG_UNROLL_FULLY _Pragma("GCC unroll 16")
#endif

/* Whether the compiler can see that `condition` holds. */
#define IG_KNOWN(condition) (__builtin_constant_p(condition) && (condition))
