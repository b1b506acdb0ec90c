/* Loads and stores of vectors; a template. `count` is from 1 to IG_LANES: no memory outside the
   span of that many elements is touched, and loads leave the other lanes zero. Nothing needs
   alignment. */

/* Integers of the same width are moved by these functions too. */
typedef ig_real ig_aliasing_real __attribute__((may_alias));

#if defined(IG_AVX512)
/* `ig_first_lanes` as a mask register. */
IG_INLINE uint16_t ig_first_bits(int count) { return (uint16_t)((1u << count) - 1); }
#endif

IG_INLINE ig_vec ig_load(const ig_aliasing_real *from) {
  ig_vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

IG_INLINE void ig_store(ig_aliasing_real *to, ig_vec v) { __builtin_memcpy(to, &v, sizeof v); }

IG_INLINE ig_vec ig_load_first(const ig_aliasing_real *from, int count) {
  if (IG_KNOWN(count == IG_LANES)) return ig_load(from);
#if defined(IG_AVX512)
  return IG_X86(loadu, 512_mask)((const void *)from, (ig_vec){0}, ig_first_bits(count));
#elif defined(IG_AVX2)
  return IG_X86(maskload, 256)((const void *)from, (ig_builtin_mask)ig_first_lanes(count));
#else
  if (count == IG_LANES) return ig_load(from);
#define IG_ELEMENT(lane) lane < count && lane < IG_LANES - 1 ? from[lane] : 0
  return (ig_vec){IG_EACH_LANE(IG_ELEMENT)};
#undef IG_ELEMENT
#endif
}

IG_INLINE void ig_store_first(ig_aliasing_real *to, ig_vec v, int count) {
#if defined(IG_AVX512)
  if (IG_KNOWN(count == IG_LANES)) ig_store(to, v);
  else IG_X86(storeu, 512_mask)((void *)to, v, ig_first_bits(count));
#elif defined(IG_AVX2)
  /* This masked store is slow enough on AMD to be worth a branch. */
  if (count == IG_LANES) ig_store(to, v);
  else if (IG_KNOWN(count == IG_LANES / 2)) __builtin_memcpy(to, &v, sizeof v / 2);
  else IG_X86(maskstore, 256)((void *)to, (ig_builtin_mask)ig_first_lanes(count), v);
#else
  if (count == IG_LANES) {
    ig_store(to, v);
    return;
  }
  to[0] = v[0];
#if IG_LANES == 4
  if (count > 1) to[1] = v[1];
  if (count > 2) to[2] = v[2];
#endif
#endif
}

/* For a small constant stride: loads the span one vector at a time, and shuffles each one in. */
IG_INLINE ig_vec ig_load_spaced(const ig_aliasing_real *from, int stride, int count) {
  int span = (count - 1) * stride + 1;
  ig_mask lane = ig_lane_numbers(), wanted = lane * (ig_integer)stride;
  ig_vec v = ig_load_first(from, span < IG_LANES ? span : IG_LANES);
  IG_UNROLL_FULLY
  for (int part = 1; part < stride; part++) {
    int start = part * IG_LANES, left = span - start;
    if (IG_KNOWN(count == IG_LANES) && left < IG_LANES) {
      /* Overlapping the previous part avoids a masked load. */
      start = span - IG_LANES;
      left = IG_LANES;
    }
    ig_vec next = {0};
    if (left > 0) next = ig_load_first(from + start, left < IG_LANES ? left : IG_LANES);
    ig_mask kept = part == 1 ? wanted : lane;
    v = ig_permute_pair(
        v, next, ig_select_integers(wanted < part * IG_LANES, kept, wanted - start + IG_LANES));
  }
  return v;
}

/* Lane i is `from[i * stride]`. The elements between those may be read too. */
IG_INLINE ig_vec ig_load_strided(const ig_aliasing_real *from, int64_t stride, int count) {
  if (IG_KNOWN(stride == 1)) return ig_load_first(from, count);
  if (IG_KNOWN(stride == -1))
    return ig_permute(ig_load_first(from - (count - 1), count), count - 1 - ig_lane_numbers());
  if (IG_KNOWN(stride >= 2 && stride <= 4) && __builtin_constant_p(stride))
    return ig_load_spaced(from, (int)stride, count);
  /* Scalar loads beat the gather instructions on AMD, and on Intel with current microcode. */
#define IG_ELEMENT(lane) from[lane < count ? lane * stride : 0]
  ig_vec v = {IG_EACH_LANE(IG_ELEMENT)};
#undef IG_ELEMENT
  return ig_select(ig_first_lanes(count), v, (ig_vec){0});
}

/* Writes lane i to `to[i * stride]`, and never the elements between. */
IG_INLINE void ig_store_strided(ig_aliasing_real *to, int64_t stride, ig_vec v, int count) {
  if (IG_KNOWN(stride == 1)) {
    ig_store_first(to, v, count);
  } else if (IG_KNOWN(stride == -1)) {
    ig_store_first(to - (count - 1), ig_permute(v, count - 1 - ig_lane_numbers()), count);
#if defined(IG_AVX512)
  } else if (IG_KNOWN(stride >= 2 && stride <= 4) && __builtin_constant_p(stride)) {
    /* A bit for every second, third or fourth element. */
    uint64_t pattern = stride == 2 ? 0x55555555 : stride == 3 ? 0x249249249249 : 0x1111111111111111;
    uint64_t written = pattern & (UINT64_MAX >> (63 - (count - 1) * stride));
    IG_UNROLL_FULLY
    for (int part = 0; part < stride; part++) {
      uint16_t bits = written >> part * IG_LANES & IG_UNMASKED;
      ig_vec spread = ig_permute(v, (ig_lane_numbers() + part * IG_LANES) / (int)stride);
      if (bits) IG_X86(storeu, 512_mask)((void *)(to + part * IG_LANES), spread, bits);
    }
#endif
  } else {
    ig_real lanes[IG_LANES];
    ig_store(lanes, v);
    for (int lane = 0; lane < count; lane++) to[lane * stride] = lanes[lane];
  }
}
