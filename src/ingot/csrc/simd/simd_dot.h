/* Dot products within each lane, which is a word of 4 bytes or 2 bfloat16.

   A CPU without such an instruction multiplies a word in two parts: its even elements and its odd
   ones, each widened. Sums of bytes are exact, and so the same on every CPU. */
#pragma once

#include "simd.h"

typedef int16_t ig_shorts __attribute__((vector_size(IG_VECTOR_BYTES)));

#if defined(IG_AVX512) && defined(__AVX512VNNI__)
#define IG_BYTE_DOT(sum, u, s) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s))
#elif defined(IG_AVX2) && defined(__AVXVNNI__)
#define IG_BYTE_DOT(sum, u, s) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(u), "x"(s))
#elif defined(IG_NEON) && defined(__ARM_FEATURE_MATMUL_INT8)
#define IG_BYTE_DOT(sum, u, s) __asm__("usdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(u), "w"(s))
#elif defined(IG_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define IG_BYTE_DOT(sum, u, s) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(u), "w"(s))
#define IG_UNSIGNED_BIAS 128
#endif

/* What `ig_unsigned_part` takes off each byte, where the instruction wants both operands signed. */
#ifndef IG_UNSIGNED_BIAS
#define IG_UNSIGNED_BIAS 0
#endif

#if defined(IG_AVX2) || (defined(IG_AVX512) && defined(__AVX512BW__))
#define IG_X86_BYTES 1
#else
#define IG_X86_BYTES 0
#endif

/* Whether it helps that *pairs fit*: that two adjacent products cannot overflow an int16. And the
   parts of a word of bytes if they do. */
#if defined(IG_BYTE_DOT)
#define IG_GAINS_BY_PAIRS 0
#define IG_BYTE_PARTS 1
#else
#define IG_GAINS_BY_PAIRS IG_X86_BYTES
#define IG_BYTE_PARTS (IG_X86_BYTES ? 1 : 2)
#endif

#if defined(IG_AVX512) && defined(__AVX512BF16__)
#define IG_BFLOAT16_PARTS 1
#else
#define IG_BFLOAT16_PARTS 2
#endif

IG_INLINE ig_mask ig_unsigned_part(ig_mask words, int part, int parts) {
  if (parts == 2) return (ig_mask)((ig_bits)words >> 8 * part & 0x00ff00ff);
  return IG_UNSIGNED_BIAS ? (ig_mask)((ig_bits)words ^ 0x80808080) : words;
}

IG_INLINE ig_mask ig_signed_part(ig_mask words, int part, int parts) {
  if (parts == 1) return words;
  return (ig_mask)((ig_shorts)((ig_bits)words << 8 * (1 - part)) >> 8);
}

/* Adds the products of a part of unsigned bytes and the same part of signed ones. The sum is the
   bits of integers. Were it cast to them and back in a loop, gcc would keep two copies. */
IG_INLINE ig_vec ig_dot_bytes(ig_vec sum, ig_mask u, ig_mask s, int parts) {
  (void)parts;
#if defined(IG_BYTE_DOT)
  IG_BYTE_DOT(sum, u, s);
  return sum;
#elif IG_X86_BYTES
  /* Written whole, so that gcc does not compute many products ahead and spill the sums. */
  static const ig_mask ones = {IG_EACH_LANE(0x10001 + 0 *)};
  ig_mask products;
  if (parts == 1)
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(products)
#if defined(IG_AVX2)
            : "v"(u), "v"(s), "m"(ones));
#else
            : "v"(u), "v"(s), "v"(ones));
#endif
  else
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(products)
            : "v"(u), "v"(s));
  return sum;
#elif defined(IG_SSE2)
  __asm__("paddd %1, %0" : "+x"(sum) : "x"(__builtin_ia32_pmaddwd128((ig_shorts)u, (ig_shorts)s)));
  return sum;
#elif defined(__wasm_simd128__)
  return (ig_vec)((ig_mask)sum + __builtin_wasm_dot_s_i32x4_i16x8((ig_shorts)u, (ig_shorts)s));
#elif defined(IG_NEON)
  __asm__("sadalp %0.4s, %1.8h" : "+w"(sum) : "w"((ig_shorts)u * (ig_shorts)s));
  return sum;
#else
  ig_mask low = (ig_mask)((ig_bits)s << 16) >> 16;
  return (ig_vec)((ig_mask)sum + (u & 0xffff) * low + (u >> 16) * (s >> 16));
#endif
}

/* Stores a signed byte from each lane, such that each word's parts follow one another. */
IG_INLINE void ig_store_signed_parts(char *to, ig_mask x, int parts) {
  ig_mask lane = ig_lane_numbers(), evens_first = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1;
  if (parts == 2) x = (ig_mask)ig_permute((ig_vec)x, evens_first);
  ig_store_small(to, parts, 1, x, IG_LANES);
}

IG_INLINE ig_vec ig_bfloat16_part(ig_mask words, int part) {
  ig_bits bits = (ig_bits)words;
  return (ig_vec)(IG_BFLOAT16_PARTS == 1 ? bits : part ? bits & 0xffff0000 : bits << 16);
}

/* The AVX-512 instruction flushes subnormals to zero. */
IG_INLINE ig_vec ig_dot_bfloat16(ig_vec sum, ig_vec a, ig_vec b) {
#if IG_BFLOAT16_PARTS == 1
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return ig_fma(a, b, sum);
#endif
}

/* Stores each lane, rounded, such that each word's parts follow one another. */
IG_INLINE void ig_store_bfloat16_parts(char *to, ig_vec x) {
#if IG_BFLOAT16_PARTS == 1
  ig_lane_shorts rounded;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
#else
  ig_vec rounded = ig_round_bfloat16(x);
#endif
  __builtin_memcpy(to, &rounded, sizeof rounded);
}
