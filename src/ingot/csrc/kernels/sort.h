/* Heapsort: it needs no extra memory, and finds the top k without sorting the rest. */
#pragma once

#include <stdint.h>

/* An item is two elements: a key, and the position that it came from, which breaks ties. */
static inline int ig_sorts_before(const int64_t *a, const int64_t *b) {
  return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]));
}

/* Sifts the item (key, from) down from `hole`. This is a max-heap: the root sorts last. */
static inline void ig_sift(int64_t *heap, int64_t count, int64_t hole, int64_t key, int64_t from) {
  const int64_t item[2] = {key, from};
  for (int64_t child; (child = 2 * hole + 1) < count; hole = child) {
    child += child + 1 < count && ig_sorts_before(heap + 2 * child, heap + 2 * child + 2);
    if (!ig_sorts_before(item, heap + 2 * child)) break;
    heap[2 * hole] = heap[2 * child], heap[2 * hole + 1] = heap[2 * child + 1];
  }
  heap[2 * hole] = key, heap[2 * hole + 1] = from;
}

/* Moves the `keep` smallest of `count` items to the start, in order. */
static __attribute__((unused)) void ig_sort(int64_t *items, int64_t count, int64_t keep) {
  for (int64_t i = keep / 2; i-- > 0;) ig_sift(items, keep, i, items[2 * i], items[2 * i + 1]);
  for (int64_t i = keep; i < count && keep > 0; i++)
    if (ig_sorts_before(items + 2 * i, items))
      ig_sift(items, keep, 0, items[2 * i], items[2 * i + 1]);
  for (int64_t last = keep - 1; last > 0; last--) {
    const int64_t key = items[2 * last], from = items[2 * last + 1];
    items[2 * last] = items[0], items[2 * last + 1] = items[1];
    ig_sift(items, last, 0, key, from);
  }
}
