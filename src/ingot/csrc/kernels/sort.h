/* Sorting and selection in place: a quicksort without branches on the data, which enters only the
   parts that hold a wanted rank. No two items are equal, so any method gives the same order. */
#pragma once

#include <stdint.h>

typedef struct __attribute__((may_alias)) {
  int64_t key;
  uint64_t from; /* The position that it came from, which breaks ties. */
} ig_item;

/* Up to this many items, comparing all pairs is quicker than a branch that cannot be predicted. */
#define IG_FEW_ITEMS 16

static inline int ig_sorts_before(ig_item a, ig_item b) {
#if defined(__SIZEOF_INT128__)
  /* One comparison with a carry. */
  typedef unsigned __int128 wide;
  return (__int128)((wide)a.key << 64 | a.from) < (__int128)((wide)b.key << 64 | b.from);
#else
  return (a.key < b.key) | ((a.key == b.key) & (a.from < b.from));
#endif
}

/* Sorts a few items that are `step` apart, by counting for each the ones before it. */
static void ig_sort_few(ig_item *items, int64_t count, int64_t step) {
  ig_item given[IG_FEW_ITEMS];
  for (int64_t i = 0; i < count; i++) given[i] = items[i * step];
  for (int64_t i = 0; i < count; i++) {
    int64_t rank = 0;
    for (int64_t other = 0; other < count; other++) rank += ig_sorts_before(given[other], given[i]);
    items[rank * step] = given[i];
  }
}

/* Sifts an item down from `hole`. This is a max-heap: the root sorts last. */
static void ig_sift(ig_item *heap, int64_t count, int64_t hole, ig_item item) {
  for (int64_t child; (child = 2 * hole + 1) < count; hole = child) {
    child += child + 1 < count && ig_sorts_before(heap[child], heap[child + 1]);
    if (!ig_sorts_before(item, heap[child])) break;
    heap[hole] = heap[child];
  }
  heap[hole] = item;
}

/* Puts the `keep` smallest items at the start, in order. The others are lost. */
static void ig_heapsort(ig_item *items, int64_t count, int64_t keep) {
  for (int64_t i = keep / 2; i-- > 0;) ig_sift(items, keep, i, items[i]);
  for (int64_t i = keep; i < count; i++)
    if (ig_sorts_before(items[i], items[0])) ig_sift(items, keep, 0, items[i]);
  while (--keep > 0) {
    ig_item last = items[keep];
    items[keep] = items[0];
    ig_sift(items, keep, 0, last);
  }
}

/* The index of a pivot, from a sample. If only some ranks are wanted, it lies just beyond them, so
   that one partition leaves out most of the rest. */
static inline int64_t ig_choose_pivot(ig_item *items, int64_t count, int64_t first, int64_t end) {
  int64_t samples = count > IG_FEW_ITEMS * IG_FEW_ITEMS ? IG_FEW_ITEMS - 1 : 3;
  int64_t step = count / (samples + 1), chosen = samples / 2;
  ig_sort_few(items + step, samples, step);
  if (end < chosen * step) chosen = end / step;
  else if (first > (chosen + 2) * step)
    chosen = first / step > samples ? samples - 1 : first / step - 1;
  return (chosen + 1) * step;
}

/* Lomuto's partition. Returns the rank of the pivot, which is then also its index. */
static inline int64_t ig_partition(ig_item *items, int64_t count, int64_t index) {
  ig_item pivot = items[index], *low = items, *last = items + count - 1;
  items[index] = *last;
  for (ig_item *next = items; next < last; next++) {
    ig_item item = *next;
    *next = *low;
    *low = item;
    low += ig_sorts_before(item, pivot);
  }
  *last = *low;
  *low = pivot;
  return low - items;
}

/* After `budget` partitions in a row, the pivots are bad enough to give way to heapsort. */
static void ig_quicksort(ig_item *items, int64_t count, int64_t first, int64_t end, int budget) {
  for (; count > IG_FEW_ITEMS && budget > 0; budget--) {
    int64_t rank = ig_partition(items, count, ig_choose_pivot(items, count, first, end));
    if (end <= rank + 1) {
      if (first >= rank) return;
      count = rank;
      continue;
    }
    if (first < rank) ig_quicksort(items, rank, first, rank, budget - 1);
    items += rank + 1, count -= rank + 1, first -= rank + 1, end -= rank + 1;
  }
  if (count > IG_FEW_ITEMS) ig_heapsort(items, count, count);
  else ig_sort_few(items, count, 1);
}

/* Puts the items of the `keep` ranks from `first` on at those indices. An item is two elements. */
static __attribute__((unused)) void ig_sort(int64_t *pairs, int64_t count, int64_t first,
                                            int64_t keep) {
  int budget = 2 * (64 - __builtin_clzll(count | 1));
  if (keep == 0) return;
  /* A small heap turns most items away with one comparison, and moves none of them. */
  if (first + keep <= count / 64) ig_heapsort((ig_item *)pairs, count, first + keep);
  else ig_quicksort((ig_item *)pairs, count, first, first + keep, budget);
}
