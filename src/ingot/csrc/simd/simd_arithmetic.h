/* The vector types, and the lane-wise operations. A template: see simd_names.h. */

typedef IG_FOR_REAL(int32_t, int64_t) ig_integer;

typedef ig_real ig_vec __attribute__((vector_size(IG_VECTOR_BYTES)));
/* What comparing two vectors gives: each lane is 0 or -1. Also holds other integers. */
typedef ig_integer ig_mask __attribute__((vector_size(IG_VECTOR_BYTES)));
/* The bit patterns of a vector, for arithmetic that may wrap. */
typedef IG_FOR_REAL(uint32_t, uint64_t) ig_bits __attribute__((vector_size(IG_VECTOR_BYTES)));
/* `ig_mask` as the builtins of x86 take it. */
typedef IG_FOR_REAL(int, long long) ig_builtin_mask __attribute__((vector_size(IG_VECTOR_BYTES)));

IG_INLINE ig_vec ig_splat(ig_real x) { return x - (ig_vec){0}; }

IG_INLINE ig_mask ig_splat_mask(int truth) { return (ig_mask){0} - (ig_integer)(truth != 0); }

IG_INLINE ig_mask ig_select_integers(ig_mask mask, ig_mask yes, ig_mask no) {
#if defined(IG_AVX512) && !defined(__clang__)
  /* gcc 12 makes one blend of a sum, and two masked operations of the usual form. */
  return (mask & yes) + (~mask & no);
#else
  return (mask & yes) | (~mask & no);
#endif
}

IG_INLINE ig_vec ig_select(ig_mask mask, ig_vec yes, ig_vec no) {
  return (ig_vec)ig_select_integers(mask, (ig_mask)yes, (ig_mask)no);
}

/* a * b + c, rounded once where the CPU can. Builds turn the compiler's own contraction off. */
IG_INLINE ig_vec ig_fma(ig_vec a, ig_vec b, ig_vec c) {
#if !IG_FUSED
  return a * b + c;
#elif __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif defined(IG_AVX512)
  return IG_X86(vfmadd, 512_mask)(a, b, c, IG_UNMASKED, IG_CURRENT_ROUNDING);
#elif defined(IG_AVX2)
  return IG_X86(vfmadd, 256)(a, b, c);
#elif __has_builtin(__builtin_aarch64_fmav4sf)
  return IG_FOR_REAL(__builtin_aarch64_fmav4sf, __builtin_aarch64_fmav2df)(a, b, c);
#elif __has_builtin(__builtin_neon_vfmaq_v)
  typedef int8_t untyped __attribute__((vector_size(16)));
  enum { TYPE_CODE = IG_FOR_REAL(41, 42) };
  return (ig_vec)__builtin_neon_vfmaq_v((untyped)c, (untyped)a, (untyped)b, TYPE_CODE);
#else
  __asm__("fmla" IG_NEON_BINARY : "+w"(c) : "w"(a), "w"(b));
  return c;
#endif
}

IG_INLINE ig_vec ig_abs(ig_vec x) { return (ig_vec)((ig_mask)x & ~IG_SIGN_BIT); }

IG_INLINE ig_vec ig_copysign(ig_vec magnitude, ig_vec sign) {
  return (ig_vec)(((ig_mask)magnitude & ~IG_SIGN_BIT) | ((ig_mask)sign & IG_SIGN_BIT));
}

/* Sets `a` to the max or the min (`op`) of `a` and `b`. `order` is the matching comparison. */
#if defined(IG_AVX512) && defined(__clang__)
#define IG_EXTREME(op, order) a = IG_X86(op, 512)(a, b, IG_CURRENT_ROUNDING)
#elif defined(IG_AVX512)
#define IG_EXTREME(op, order) a = IG_X86(op, 512_mask)(a, b, a, IG_UNMASKED, IG_CURRENT_ROUNDING)
#elif defined(IG_AVX2)
#define IG_EXTREME(op, order) a = IG_X86(op, 256)(a, b)
#elif defined(IG_SSE2)
#define IG_EXTREME(op, order) a = IG_X86(op, )(a, b)
#elif defined(IG_NEON)
#define IG_EXTREME(op, order) __asm__("f" #op IG_NEON_BINARY : "=w"(a) : "w"(a), "w"(b))
#else
#define IG_EXTREME(op, order) a = ig_select(a order b, a, b)
#endif

/* One instruction. If either operand is NaN, the result is NaN or `b`, depending on the CPU. */
IG_INLINE ig_vec ig_max_raw(ig_vec a, ig_vec b) { IG_EXTREME(max, >); return a; }
IG_INLINE ig_vec ig_min_raw(ig_vec a, ig_vec b) { IG_EXTREME(min, <); return a; }
#undef IG_EXTREME

/* Makes a raw maximum or minimum NaN where its first operand is. Folds away for a constant. */
IG_INLINE ig_vec ig_keep_nan(ig_vec first, ig_vec raw) {
#if defined(IG_NEON)
  (void)first;
  return raw;
#elif defined(IG_AVX512)
  return ig_select(first == first, raw, first);
#else
  return (ig_vec)((ig_mask)raw | (first != first));
#endif
}

/* NaN in either operand gives NaN. Pass a constant as `b`: then this is one instruction. */
IG_INLINE ig_vec ig_max(ig_vec a, ig_vec b) { return ig_keep_nan(b, ig_max_raw(b, a)); }

IG_INLINE ig_vec ig_min(ig_vec a, ig_vec b) { return ig_keep_nan(b, ig_min_raw(b, a)); }

IG_INLINE ig_vec ig_sqrt(ig_vec x) {
#if __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#elif defined(IG_AVX512) && defined(__clang__)
  return IG_X86(sqrt, 512)(x, IG_CURRENT_ROUNDING);
#elif defined(IG_AVX512)
  return IG_X86(sqrt, 512_mask)(x, x, IG_UNMASKED, IG_CURRENT_ROUNDING);
#elif defined(IG_AVX2)
  return IG_X86(sqrt, 256)(x);
#elif defined(IG_SSE2)
  return IG_X86(sqrt, )(x);
#elif defined(IG_NEON)
  __asm__("fsqrt" IG_NEON_UNARY : "=w"(x) : "w"(x));
  return x;
#else
  for (int lane = 0; lane < IG_LANES; lane++) x[lane] = IG_LIBM(sqrt)(x[lane]);
  return x;
#endif
}

/* Rounds `x` in place. `mode` is x86's immediate for the direction, and `letter` Arm's suffix. */
#if defined(IG_AVX512)
#define IG_ROUND(x, mode, letter) \
  x = IG_X86(rndscale, _mask)(x, mode, x, IG_UNMASKED, IG_CURRENT_ROUNDING)
#elif defined(IG_AVX2)
#define IG_ROUND(x, mode, letter) x = IG_X86(round, 256)(x, mode)
#elif defined(IG_SSE2) && defined(__SSE4_1__)
#define IG_ROUND(x, mode, letter) x = IG_X86(round, )(x, mode)
#elif defined(IG_NEON)
#define IG_ROUND(x, mode, letter) __asm__("frint" letter IG_NEON_UNARY : "=w"(x) : "w"(x))
#endif

/* `ig_round` rounds ties to even. All four keep the sign of a zero result. */
#ifdef IG_ROUND
IG_INLINE ig_vec ig_round(ig_vec x) { IG_ROUND(x, 8, "n"); return x; }
IG_INLINE ig_vec ig_floor(ig_vec x) { IG_ROUND(x, 9, "m"); return x; }
IG_INLINE ig_vec ig_ceil(ig_vec x) { IG_ROUND(x, 10, "p"); return x; }
IG_INLINE ig_vec ig_trunc(ig_vec x) { IG_ROUND(x, 11, "z"); return x; }
#undef IG_ROUND
#else
IG_INLINE ig_vec ig_round(ig_vec x) {
  ig_vec size = ig_abs(x);
  ig_vec shift = ig_select(size < IG_WHOLE, ig_splat(IG_WHOLE), ig_splat(0));
  return ig_copysign(size + shift - shift, x);
}

IG_INLINE ig_vec ig_floor(ig_vec x) {
  ig_vec nearest = ig_round(x);
  return nearest - ig_select(nearest > x, ig_splat(1), ig_splat(0));
}

IG_INLINE ig_vec ig_ceil(ig_vec x) { return -ig_floor(-x); }
IG_INLINE ig_vec ig_trunc(ig_vec x) { return ig_copysign(ig_floor(ig_abs(x)), x); }
#endif
