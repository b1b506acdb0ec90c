/* The CPU features beyond the baseline, and where a processor reports each. */
#pragma once

#include <stdint.h>

#include "names.h"

#if defined(__x86_64__) && !defined(IG_EMBEDDED)

/* Registers of CPUID's leaves 1, 7, 7.1 and 0x80000001. */
enum { IG_1_ECX, IG_7_EBX, IG_7_ECX, IG_7_EDX, IG_71_EAX, IG_71_EDX, IG_81_ECX, IG_CPU_WORDS };

/* The macro that the compiler defines, the name, the word and the bit. */
#define IG_FEATURES(X)                                                                          \
  X(__SSE3__, SSE3, IG_1_ECX, 0) X(__SSSE3__, SSSE3, IG_1_ECX, 9)                               \
  X(__SSE4_1__, SSE4.1, IG_1_ECX, 19) X(__SSE4_2__, SSE4.2, IG_1_ECX, 20)                       \
  X(__POPCNT__, POPCNT, IG_1_ECX, 23) X(__AVX__, AVX, IG_1_ECX, 28)                             \
  X(__AVX2__, AVX2, IG_7_EBX, 5) X(__FMA__, FMA, IG_1_ECX, 12) X(__F16C__, F16C, IG_1_ECX, 29)  \
  X(__MOVBE__, MOVBE, IG_1_ECX, 22) X(__BMI__, BMI, IG_7_EBX, 3) X(__BMI2__, BMI2, IG_7_EBX, 8) \
  X(__LZCNT__, LZCNT, IG_81_ECX, 5) X(__AVX512F__, AVX-512, IG_7_EBX, 16)                       \
  X(__AVX512DQ__, DQ, IG_7_EBX, 17) X(__AVX512CD__, CD, IG_7_EBX, 28)                           \
  X(__AVX512BW__, BW, IG_7_EBX, 30) X(__AVX512VL__, VL, IG_7_EBX, 31)                           \
  X(__AVX512IFMA__, IFMA, IG_7_EBX, 21) X(__AVX512VBMI__, VBMI, IG_7_ECX, 1)                    \
  X(__AVX512VBMI2__, VBMI2, IG_7_ECX, 6) X(__AVX512VNNI__, VNNI, IG_7_ECX, 11)                  \
  X(__AVX512BITALG__, BITALG, IG_7_ECX, 12) X(__AVX512VPOPCNTDQ__, VPOPCNT, IG_7_ECX, 14)       \
  X(__AVX512BF16__, BF16, IG_71_EAX, 5) X(__AVX512FP16__, FP16, IG_7_EDX, 23)                   \
  X(__AVXVNNI__, AVX-VNNI, IG_71_EAX, 4) X(__GFNI__, GFNI, IG_7_ECX, 8)                         \
  X(__SSE4A__, SSE4A, IG_81_ECX, 6) X(__FMA4__, FMA4, IG_81_ECX, 16)                            \
  X(__AVX10_1__, AVX10, IG_71_EDX, 19) X(__APX_F__, APX, IG_71_EDX, 21)

#elif defined(__aarch64__) && defined(__linux__) && !defined(IG_EMBEDDED)

enum { IG_HWCAP, IG_HWCAP2, IG_CPU_WORDS };

#define IG_FEATURES(X)                                                                    \
  X(__ARM_FEATURE_ATOMICS, LSE, IG_HWCAP, 8) X(__ARM_FEATURE_QRDMX, RDM, IG_HWCAP, 12)    \
  X(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC, FP16, IG_HWCAP, 10)                             \
  X(__ARM_FEATURE_SHA3, SHA3, IG_HWCAP, 17) X(__ARM_FEATURE_DOTPROD, DotProd, IG_HWCAP, 20) \
  X(__ARM_FEATURE_SVE, SVE, IG_HWCAP, 22) X(__ARM_FEATURE_SVE2, SVE2, IG_HWCAP2, 1)       \
  X(__ARM_FEATURE_MATMUL_INT8, I8MM, IG_HWCAP2, 13)                                       \
  X(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC, BF16, IG_HWCAP2, 14)

#endif

/* For each variant, a mask of the features that it was compiled with. The last listed is bit 0. */
extern const uint32_t IG_IN_EACH_VARIANT(, features);
