/* Operations across the lanes of vectors: shuffles, reductions and the transpose. A template. */

IG_INLINE ig_mask ig_lane_numbers(void) { return (ig_mask){IG_EACH_LANE(+)}; }

IG_INLINE ig_mask ig_first_lanes(int count) { return ig_lane_numbers() < count; }

/* Lane i is `table[index[i] % IG_LANES]`, for any index. */
IG_INLINE ig_vec ig_permute(ig_vec table, ig_mask index) {
#if !defined(__clang__)
  return __builtin_shuffle(table, index);
#elif defined(IG_AVX512)
  return IG_FOR_REAL(__builtin_ia32_permvarsf512, __builtin_ia32_permvardf512)(
      table, (ig_builtin_mask)index);
#elif defined(IG_AVX2) && IG_REAL_BITS == 32
  return __builtin_ia32_permvarsf256(table, index);
#else
  return __builtin_shufflevector(table, index);
#endif
}

/* Like `ig_permute`, from the lanes of `a` and then `b`. Fast only for constant indices. */
IG_INLINE ig_vec ig_permute_pair(ig_vec a, ig_vec b, ig_mask index) {
#if !defined(__clang__)
  return __builtin_shuffle(a, b, index);
#elif defined(IG_AVX512)
  return IG_X86(vpermi2var, 512)(a, (ig_builtin_mask)index, b);
#else
#define IG_PICK(lane) (index[lane] & IG_LANES ? b : a)[index[lane] & (IG_LANES - 1)]
  return (ig_vec){IG_EACH_LANE(IG_PICK)};
#undef IG_PICK
#endif
}

IG_INLINE int ig_any(ig_mask mask) {
#if defined(IG_AVX512)
  enum { NOT_EQUAL = 4 };
  typedef int words __attribute__((vector_size(64)));
  return __builtin_ia32_cmpd512_mask((words)mask, (words){0}, NOT_EQUAL, 0xffff) != 0;
#elif defined(IG_AVX2)
  return IG_X86(movmsk, 256)((ig_vec)mask) != 0;
#elif defined(IG_SSE2)
  return IG_X86(movmsk, )((ig_vec)mask) != 0;
#elif defined(IG_NEON)
  typedef uint64_t halves __attribute__((vector_size(16)));
  __asm__("umaxp %0.4s, %1.4s, %1.4s" : "=w"(mask) : "w"(mask));
  return ((halves)mask)[0] != 0;
#else
  return (mask[0] | mask[1] | mask[IG_LANES - 2] | mask[IG_LANES - 1]) != 0;
#endif
}

IG_INLINE int ig_all(ig_mask mask) { return !ig_any(~mask); }

/* Exchanges the lanes that are `distance` apart, a power of two. */
IG_INLINE ig_vec ig_swap_lanes(ig_vec v, int distance) {
  return ig_permute(v, ig_lane_numbers() ^ distance);
}

/* The steps of a butterfly reduction, each of which combines lanes that are `distance` apart. */
#define IG_BUTTERFLY IG_UNROLL_FULLY for (int distance = IG_LANES / 2; distance > 0; distance /= 2)

IG_INLINE ig_real ig_sum_lanes(ig_vec v) {
  IG_BUTTERFLY v += ig_swap_lanes(v, distance);
  return v[0];
}

IG_INLINE ig_real ig_product_lanes(ig_vec v) {
  IG_BUTTERFLY v *= ig_swap_lanes(v, distance);
  return v[0];
}

/* The maximum, or NaN if any lane is NaN. One test up front is faster than one in each step. */
IG_INLINE ig_real ig_max_lanes(ig_vec v) {
  if (__builtin_expect(ig_any(v != v), 0)) return __builtin_nanf("");
  IG_BUTTERFLY v = ig_max_raw(v, ig_swap_lanes(v, distance));
  return v[0];
}

IG_INLINE ig_real ig_min_lanes(ig_vec v) {
  if (__builtin_expect(ig_any(v != v), 0)) return __builtin_nanf("");
  IG_BUTTERFLY v = ig_min_raw(v, ig_swap_lanes(v, distance));
  return v[0];
}

/* Shuffles two rows together: `a` gets their lanes at `index`, and `b` those at `index + step`. */
IG_INLINE void ig_shuffle_rows(ig_vec *a, ig_vec *b, ig_mask index, int step) {
  ig_vec first = ig_permute_pair(*a, *b, index);
  *b = ig_permute_pair(*a, *b, index + step);
  *a = first;
}

/* Transposes each square of 16 bytes a side, then moves whole squares: every step is one cheap
   instruction. */
IG_INLINE void ig_transpose(ig_vec rows[IG_LANES]) {
  enum { SIDE = 16 / sizeof(ig_real) };
  ig_mask lane = ig_lane_numbers(), within = lane & (SIDE - 1), block = lane - within;
  ig_mask zip = block + (within >> 1) + (lane & 1) * IG_LANES, even_blocks = 2 * block + within;
  IG_UNROLL_FULLY
  for (int row = 0; row < IG_LANES; row += SIDE) {
#if IG_REAL_BITS == 32
    ig_shuffle_rows(&rows[row], &rows[row + 2], zip, 2);
    ig_shuffle_rows(&rows[row + 1], &rows[row + 3], zip, 2);
    ig_shuffle_rows(&rows[row + 2], &rows[row + 3], zip, 2);
#endif
    ig_shuffle_rows(&rows[row], &rows[row + 1], zip, SIDE / 2);
  }
  IG_UNROLL_FULLY
  for (int distance = SIDE; distance < IG_LANES; distance *= 2) {
    IG_UNROLL_FULLY
    for (int pair = 0; pair < IG_LANES / 2; pair++) {
      int row = pair + (pair & -distance);
      ig_shuffle_rows(&rows[row], &rows[row + distance], even_blocks, SIDE);
    }
  }
}
