/* A stable sort that enters only the parts which hold a wanted rank: a radix sort from the most
   significant digit, whose digits are cut from the range that the keys really have. */
#pragma once

#include "scalar.h"
#include "simd_wide.h"

/* Up to this many keys, comparing all pairs is quicker than branches that cannot be predicted. */
#define IG_FEW_KEYS 32
/* A run of up to this many equal digits is left to an insertion sort. */
#define IG_SHORT_RUN 12
#define IG_MOST_DIGIT_BITS 10
#define IG_CACHED_ITEMS 16384

typedef struct {
  int64_t *keys, *positions;
} ig_items;

IG_INLINE ig_mask_f64 ig_load_keys(const int64_t *keys) {
  return (ig_mask_f64)ig_load_f64((const void *)keys);
}

IG_INLINE void ig_rank_few(ig_items items, int64_t count) {
  for (int64_t first = 0; first < count; first += IG_HALF_LANES) {
    int lanes = ig_smaller(count - first, IG_HALF_LANES);
    ig_mask_f64 keys = (ig_mask_f64)ig_load_first_f64((const void *)(items.keys + first), lanes);
    ig_mask_f64 positions = ig_lane_numbers_f64() + first, ranks = {0};
    for (int64_t other = 0; other < count; other++)
      ranks -= (items.keys[other] < keys) | ((items.keys[other] == keys) & (other < positions));
    int64_t stored[IG_HALF_LANES];
    ig_store_f64((void *)stored, (ig_vec_f64)ranks);
    for (int lane = 0; lane < lanes; lane++) items.positions[stored[lane]] = first + lane;
  }
}

/* Drops most of the keys that cannot be among the `wanted` smallest, and returns how many are left.
   Taken as a matrix of that many columns, they have a minimum in each, which bounds those. */
IG_INLINE int64_t ig_drop_large(ig_items items, int64_t count, int64_t wanted, int64_t *minima) {
  int64_t width = ig_ceil_div(wanted, 4 * IG_HALF_LANES) * 4 * IG_HALF_LANES, kept = 0;
  int64_t bound = INT64_MIN;
  for (int64_t row = 0; row + width <= count; row += width) {
    for (int64_t at = 0; at < width; at += IG_HALF_LANES) {
      ig_mask_f64 keys = ig_load_keys(items.keys + row + at);
      ig_mask_f64 least = row ? ig_load_keys(minima + at) : keys;
      ig_store_f64((void *)(minima + at), (ig_vec_f64)IG_SELECT(f64, keys < least, keys, least));
    }
  }
  for (int64_t at = 0; at < width; at++) bound = ig_larger(bound, minima[at]);
  for (int64_t first = 0; first < count; first += IG_HALF_LANES) {
    if (!ig_any_f64((ig_mask_f64)(ig_load_keys(items.keys + first) <= bound))) continue;
    for (int64_t at = first; at < ig_smaller(first + IG_HALF_LANES, count); at++) {
      items.keys[kept] = items.keys[at], items.positions[kept] = at;
      kept += items.keys[kept] <= bound;
    }
  }
  return kept;
}

typedef struct {
  int64_t least;
  int shift;
  int64_t from, to; /* The items that are now in the order of their digits. */
} ig_digits;

IG_INLINE uint64_t ig_digit(const ig_digits *digits, int64_t key) {
  return ((uint64_t)key - (uint64_t)digits->least) >> digits->shift;
}

/* A counting sort by one digit, of the items from `from` up to `to`. It moves only those whose
   digit has a rank from `first` up to `end`. If all keys are equal, it leaves an empty range. */
static __attribute__((noinline)) ig_digits ig_sort_by_digit(ig_items items, ig_items spare,
                                                            int64_t from, int64_t to, int64_t first,
                                                            int64_t end) {
  ig_mask_f64 low = ig_load_keys(items.keys + to - IG_HALF_LANES), high = low;
  for (int64_t at = from; at < to - IG_HALF_LANES; at += IG_HALF_LANES) {
    ig_mask_f64 keys = ig_load_keys(items.keys + at);
    low = IG_SELECT(f64, keys < low, keys, low), high = IG_SELECT(f64, keys > high, keys, high);
  }
  int64_t least = low[0], most = high[0];
  for (int lane = 1; lane < IG_HALF_LANES; lane++)
    least = ig_smaller(least, low[lane]), most = ig_larger(most, high[lane]);
  if (least == most) return (ig_digits){0};
  int bits = ig_smaller(64 - __builtin_clzll(to - from), IG_MOST_DIGIT_BITS);
  /* Items that exceed the cache are moved to few enough places for L1 to hold a line of each. */
  if (ig_smaller(end, to) - ig_larger(first, from) > IG_CACHED_ITEMS) bits = IG_MOST_DIGIT_BITS - 1;
  int shift = ig_larger(64 - __builtin_clzll((uint64_t)most - least) - bits, 0);
  ig_digits digits = {least, shift, from, from};

  int64_t starts[1 << IG_MOST_DIGIT_BITS], count = ig_digit(&digits, most) + 1, next = from;
  uint64_t lowest = 0, highest = 0;
  __builtin_memset(starts, 0, count * sizeof *starts);
  for (int64_t at = from; at < to; at++) starts[ig_digit(&digits, items.keys[at])]++;
  for (int64_t digit = 0; digit < count && next < end; digit++) {
    int64_t size = starts[digit];
    if (next <= ig_larger(first, from)) lowest = digit, digits.from = next;
    starts[digit] = next, highest = digit, digits.to = next += size;
  }
  for (int64_t at = from; at < to; at++) {
    int64_t key = items.keys[at];
    uint64_t digit = ig_digit(&digits, key);
    if (digit - lowest > highest - lowest) continue;
    int64_t place = starts[digit]++;
    spare.keys[place] = key, spare.positions[place] = items.positions[at];
  }
  size_t bytes = (digits.to - digits.from) * sizeof(int64_t);
  __builtin_memcpy(items.keys + digits.from, spare.keys + digits.from, bytes);
  __builtin_memcpy(items.positions + digits.from, spare.positions + digits.from, bytes);
  return digits;
}

static void ig_insertion_sort(ig_items items, int64_t from, int64_t to) {
  for (int64_t next = from + 1; next < to; next++) {
    int64_t key = items.keys[next], position = items.positions[next], at = next;
    for (; at > from && items.keys[at - 1] > key; at--)
      items.keys[at] = items.keys[at - 1], items.positions[at] = items.positions[at - 1];
    items.keys[at] = key, items.positions[at] = position;
  }
}

/* There are more than IG_SHORT_RUN items. Each level takes at least 4 bits off their range. */
static void ig_radix_sort(ig_items items, ig_items spare, int64_t from, int64_t to, int64_t first,
                          int64_t end) {
  ig_digits digits = ig_sort_by_digit(items, spare, from, to, first, end);
  int64_t done = digits.from;
  for (int64_t at = done; at + IG_SHORT_RUN < digits.to; at++) {
    uint64_t digit = ig_digit(&digits, items.keys[at]);
    if (ig_digit(&digits, items.keys[at + IG_SHORT_RUN]) != digit) continue;
    ig_insertion_sort(items, done, at);
    for (done = at + IG_SHORT_RUN;
         done < digits.to && ig_digit(&digits, items.keys[done]) == digit;)
      done++;
    ig_radix_sort(items, spare, at, done, first, end);
    at = done - 1;
  }
  ig_insertion_sort(items, done, digits.to);
}

/* `room` has four parts of `count` elements, of which the first holds the keys. Afterwards the
   second holds, from `first` on, the positions that `keep` ranks had. */
static __attribute__((unused)) void ig_sort(int64_t *room, int64_t count, int64_t first,
                                            int64_t keep) {
  ig_items items = {room, room + count}, spare = {room + 2 * count, room + 3 * count};
  int64_t end = first + keep;
  if (keep == 0) return;
  if (count <= IG_FEW_KEYS) {
    ig_rank_few(items, count);
    return;
  }
  int wants_few = end <= count / 32 && count >= 16 * IG_FEW_KEYS;
  if (wants_few) count = ig_drop_large(items, count, end, spare.keys);
  else for (int64_t at = 0; at < count; at++) items.positions[at] = at;
  if (count > IG_SHORT_RUN) ig_radix_sort(items, spare, 0, count, first, end);
  else ig_insertion_sort(items, 0, count);
}
