/* Checks the loads, stores and cross-lane operations of simd.h against plain loops. Each operand
   lies against an unmapped page, at one end and then the other, so a stray access crashes. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "scalar.h"
#include "simd_wide.h"

#define CHECK(condition)                                 \
  do {                                                   \
    if (!(condition)) {                                  \
      printf("line %d: %s\n", __LINE__, #condition);     \
      exit(1);                                           \
    }                                                    \
  } while (0)

typedef struct {
  char *page;
  size_t size;
  int at_end;
} fence;

static void *place(fence where, size_t bytes) {
  memset(where.page, 0, where.size);
  return where.page + (where.at_end ? where.size - bytes : 0);
}

static int count_nonzero_bytes(fence where) {
  int count = 0;
  for (size_t byte = 0; byte < where.size; byte++) count += where.page[byte] != 0;
  return count;
}

/* Inlined, so that constants in the caller reach the paths that depend on them. */
IG_INLINE void check_strided(fence where, int64_t stride, int count) {
  int64_t span = (count - 1) * llabs(stride) + 1;
  float *low = place(where, span * sizeof(float)), *first = stride < 0 ? low + span - 1 : low;
  for (int index = 0; index < span; index++) low[index] = index + 1;
  ig_vec v = ig_load_strided(first, stride, count);
  for (int lane = 0; lane < IG_LANES; lane++)
    CHECK(v[lane] == (lane < count ? first[lane * stride] : 0));
  ig_store_strided(first, stride, -v, count);
  for (int index = 0; index < span; index++)
    CHECK(low[index] == (stride && index % stride ? index + 1 : -index - 1));
}

IG_INLINE void check_wide(fence where, int64_t stride, int count) {
  int64_t span = (count - 1) * llabs(stride) + 1;
  double *low = place(where, span * sizeof(double)), *first = stride < 0 ? low + span - 1 : low;
  for (int index = 0; index < span; index++) low[index] = index + 1;
  ig_vec_f64 v[2] = {ig_load_half(first, stride, count, 0), ig_load_half(first, stride, count, 1)};
  for (int lane = 0; lane < IG_LANES; lane++)
    CHECK(v[lane / IG_HALF_LANES][lane % IG_HALF_LANES] ==
          (lane < count ? first[lane * stride] : 0));
  ig_store_half(first, stride, -v[0], count, 0);
  ig_store_half(first, stride, -v[1], count, 1);
  for (int index = 0; index < span; index++)
    CHECK(low[index] == (stride && index % stride ? index + 1 : -index - 1));
}

IG_INLINE void check_small(fence where, int width, int64_t stride, int count) {
  int64_t span = ((count - 1) * llabs(stride) + 1) * width;
  uint8_t *low = place(where, span), *first = stride < 0 ? low + span - width : low;
  for (int index = 0; index < span; index++) low[index] = 255 - index;
  ig_mask v = ig_load_small(first, width, stride, count);
  for (int lane = 0; lane < IG_LANES; lane++) {
    uint16_t expected = 0;
    if (lane < count) memcpy(&expected, first + lane * stride * width, width);
    CHECK(v[lane] == expected);
  }
  ig_store_small(first, width, stride, ~v, count);
  for (int index = 0; index < span; index++)
    CHECK(low[index] == (stride && index / width % stride ? 255 - index : index));
}

IG_INLINE void check_widths(fence where, int64_t stride, int count) {
  check_small(where, 1, stride, count);
  check_small(where, 2, stride, count);
  check_strided(where, stride, count);
  check_wide(where, stride, count);
}

IG_INLINE void check_narrow(fence where, int count) {
  uint8_t *bools = place(where, count);
  for (int lane = 0; lane < count; lane++) bools[lane] = lane % 3 == 1 ? 0 : 1 << (7 - lane % 8);
  ig_mask mask = ig_load_bools(bools, count);
  for (int lane = 0; lane < IG_LANES; lane++) CHECK(mask[lane] == -(lane < count && bools[lane]));
  ig_store_small(bools, 1, 1, ~mask & 1, count);
  for (int lane = 0; lane < count; lane++) CHECK(bools[lane] == (lane % 3 == 1));
  CHECK(count_nonzero_bytes(where) == (count + 1) / 3);

  ig_vec v = __builtin_convertvector(ig_lane_numbers(), ig_vec) - 2.5f;
  uint16_t *codes = place(where, count * sizeof *codes);
  ig_store_float16(codes, 1, v, count);
  for (int lane = 0; lane < count; lane++) CHECK(codes[lane] == ig_to_float16(v[lane]));
  ig_vec back = ig_load_float16(codes, count);
  for (int lane = 0; lane < IG_LANES; lane++) CHECK(back[lane] == (lane < count ? v[lane] : 0));
  ig_store_bfloat16(codes, 1, v, count);
  for (int lane = 0; lane < count; lane++) CHECK(codes[lane] == ig_to_bfloat16(v[lane]));
  back = ig_load_bfloat16(codes, count);
  for (int lane = 0; lane < IG_LANES; lane++) CHECK(back[lane] == (lane < count ? v[lane] : 0));
}

IG_INLINE void check_memory(fence where, int count) {
  check_widths(where, 1, count);
  check_widths(where, 2, count);
  check_widths(where, 3, count);
  check_widths(where, 4, count);
  check_widths(where, -1, count);
  for (volatile int stride = -3; stride <= 5; stride++) check_widths(where, stride, count);
  check_narrow(where, count);
}

static void check_reductions(int chosen) {
  ig_mask one = ig_lane_numbers() == chosen;
  ig_vec v = ig_select(one, ig_splat(7), ig_splat(-2));
  CHECK(ig_sum_lanes(v) == 7 - 2 * (IG_LANES - 1));
  CHECK(ig_product_lanes(v) == -7 * (1 << (IG_LANES - 1)));
  CHECK(ig_max_lanes(v) == 7 && ig_min_lanes(-v) == -7);
  v[chosen] = NAN;
  CHECK(isnan(ig_max_lanes(v)) && isnan(ig_min_lanes(v)));
  CHECK(ig_any(one) && !ig_all(~one));
  CHECK(ig_all(ig_splat_mask(chosen + 1)) && !ig_any(ig_splat_mask(0)));
  for (int lane = 0; lane < IG_LANES; lane++)
    CHECK(ig_first_lanes(chosen + 1)[lane] == -(lane <= chosen));
}

static void check_transpose(float *matrix) {
  for (int index = 0; index < IG_LANES * IG_LANES; index++)
    ((volatile float *)matrix)[index] = index;
  ig_vec rows[IG_LANES];
  for (int row = 0; row < IG_LANES; row++) rows[row] = ig_load(matrix + row * IG_LANES);
  ig_transpose(rows);
  for (int row = 0; row < IG_LANES; row++)
    for (int lane = 0; lane < IG_LANES; lane++) CHECK(rows[row][lane] == lane * IG_LANES + row);
}

/* The product needs 25 bits, so its last one survives only a fused multiply-add. */
static void check_fma(void) {
  volatile float x = 1 + 0x1p-12f;
  float rest = ig_fma(ig_splat(x), ig_splat(x), ig_splat(-1))[0];
  CHECK(rest == 0x1p-11f + (IG_FUSED ? 0x1p-24f : 0));
}

int main(void) {
  size_t size = sysconf(_SC_PAGESIZE);
  char *pages = mmap(NULL, 3 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pages != MAP_FAILED && !mprotect(pages + size, size, PROT_READ | PROT_WRITE));
  for (int at_end = 0; at_end < 2; at_end++) {
    fence where = {pages + size, size, at_end};
    check_memory(where, IG_LANES);
    check_memory(where, 3);
    for (volatile int count = 1; count <= IG_LANES; count++) check_memory(where, count);
  }
  for (volatile int lane = 0; lane < IG_LANES; lane++) check_reductions(lane);
  check_transpose((float *)(pages + size));
  check_fma();
  puts("passed");
  return 0;
}
