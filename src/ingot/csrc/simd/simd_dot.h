/* Dot-product instructions (VNNI, SDOT, BF16). Each lane is a word of 4 int8 or 2 bfloat16.

   Without such an instruction, a word is multiplied in two parts, and inputs are stored as those
   parts: two int16 or one float32 each. Sums of int8 are exact, and so the same on every CPU. */
#pragma once

#include "simd.h"

#if defined(IG_AVX512) && defined(__AVX512VNNI__)
#define IG_INT8_DOT(sum, w, x) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x))
#elif defined(IG_AVX2) && defined(__AVXVNNI__)
#define IG_INT8_DOT(sum, w, x) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x))
#elif defined(IG_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define IG_INT8_DOT(sum, w, x) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x))
#define IG_INT8_BIAS 0
#endif

/* The bias that `ig_int8_weights` leaves in each weight: x86 wants one operand unsigned. */
#ifndef IG_INT8_BIAS
#define IG_INT8_BIAS 128
#endif

#ifdef IG_INT8_DOT
#define IG_INT8_PARTS 1
#else
#define IG_INT8_PARTS 2
#endif

#if defined(IG_AVX512) && defined(__AVX512BF16__)
#define IG_BFLOAT16_PARTS 1
#else
#define IG_BFLOAT16_PARTS 2
#endif

IG_INLINE ig_mask ig_int8_weights(ig_bits words, int part) {
  if (IG_INT8_PARTS == 2) return (ig_mask)(words >> 8 * part & 0x00ff00ff);
  return (ig_mask)(IG_INT8_BIAS ? words : words ^ 0x80808080);
}

/* Stores one small integer from each lane, as IG_INT8_PARTS bytes. */
IG_INLINE void ig_store_int8_inputs(char *to, ig_mask x) {
  if (IG_INT8_PARTS == 2) {
    ig_mask lane = ig_lane_numbers(), order = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1;
    ig_lane_shorts pairs = ig_narrow_to_shorts((ig_bits)ig_permute((ig_vec)x, order));
    __builtin_memcpy(to, &pairs, sizeof pairs);
    return;
  }
#if defined(IG_AVX512)
  ig_lane_bytes bytes = __builtin_ia32_pmovdb512_mask(x, (ig_lane_bytes){0}, IG_UNMASKED);
#else
  ig_lane_bytes bytes = __builtin_convertvector(ig_narrow_to_shorts((ig_bits)x), ig_lane_bytes);
#endif
  __builtin_memcpy(to, &bytes, sizeof bytes);
}

IG_INLINE ig_mask ig_int8_dot(ig_mask sum, ig_mask weights, ig_mask inputs) {
#if defined(IG_INT8_DOT)
  IG_INT8_DOT(sum, weights, inputs);
  return sum;
#elif (defined(IG_AVX512) && defined(__AVX512BW__)) || defined(IG_AVX2)
  ig_mask products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(products)
          : "v"(weights), "v"(inputs));
  return sum;
#elif defined(IG_SSE2)
  typedef short shorts __attribute__((vector_size(16)));
  return sum + (ig_mask)__builtin_ia32_pmaddwd128((shorts)weights, (shorts)inputs);
#else
  ig_mask low = (ig_mask)((ig_bits)inputs << 16) >> 16;
  return sum + (weights & 0xffff) * low + (weights >> 16) * (inputs >> 16);
#endif
}

IG_INLINE ig_mask ig_bfloat16_weights(ig_bits words, int part) {
  return (ig_mask)(IG_BFLOAT16_PARTS == 1 ? words : part ? words & 0xffff0000 : words << 16);
}

/* Stores each lane, rounded, as 2 * IG_BFLOAT16_PARTS bytes. */
IG_INLINE void ig_store_bfloat16_inputs(char *to, ig_vec x) {
#if IG_BFLOAT16_PARTS == 1
  ig_lane_shorts rounded;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
#else
  ig_vec rounded = ig_round_bfloat16(x);
#endif
  __builtin_memcpy(to, &rounded, sizeof rounded);
}

/* `sum` holds float32, as bits. The AVX-512 instruction flushes subnormals to zero. */
IG_INLINE ig_mask ig_bfloat16_dot(ig_mask sum, ig_mask weights, ig_mask inputs) {
#if IG_BFLOAT16_PARTS == 1
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
#else
  return (ig_mask)ig_fma((ig_vec)weights, (ig_vec)inputs, (ig_vec)sum);
#endif
}
