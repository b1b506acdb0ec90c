/* What the generic forms of matmul, convolution and attention share. The first size of each is the
   width of its result, and the first operand is that result, which is dense. */
#ifndef IG_GENERIC_LIBRARY_H
#define IG_GENERIC_LIBRARY_H

#include "conv.h"
#include "offers.h"
#include "tile.h"

#define IG_TOUCH(dtype, rank, ...) /* The extents, and then the strides. */ \
  ig_touch_halves(checker, dtype, rank, (const int64_t[2 * (rank)]){__VA_ARGS__})

IG_INLINE int ig_touch_halves(ig_checker *checker, int64_t dtype, int rank, const int64_t *both) {
  return ig_touch(checker, dtype, IG_READS, rank, both, both + rank);
}

static __attribute__((unused)) void
ig_store_tile(const ig_call *call, const float *tile, int64_t stride, int64_t row, int64_t rows,
              int64_t column, int64_t columns) {
  int64_t width = call->sizes[0];
  float *to = (float *)call->operands[0] + row * width + column;
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < columns; j += IG_LANES) {
      int count = ig_least(columns - j, IG_LANES);
      ig_store_first(to + i * width + j, ig_load_first(tile + i * stride + j, count), count);
    }
}

/* Six sizes. */
IG_INLINE ig_matrix ig_matrix_of(const int64_t *size) {
  return (ig_matrix){size[0], size[1] != 0, {size[2], size[3]}, size[4], size[5]};
}

/* A stack of `outer` by `inner` right operands. */
static __attribute__((unused)) int ig_touch_right(ig_checker *checker, const int64_t *size,
                                                  int64_t outer, int64_t inner, int64_t depth,
                                                  int64_t columns) {
  int is_narrow = size[0] == IG_FLOAT16 || size[0] == IG_BFLOAT16;
  if (size[0] != IG_FLOAT32 && !(IG_NARROW_WEIGHTS && is_narrow)) return 0;
  if (!size[1])
    return IG_TOUCH(size[0], 4, outer, inner, depth, columns, size[2], size[3], size[4], size[5]);
  int64_t packed = IG_POINTS(ig_pieces(columns, IG_PANEL), depth, IG_PANEL);
  return IG_TOUCH(size[0], 3, outer, inner, packed, size[2], size[3], 1);
}

/* After the width: the batch, its stride, and seven sizes for each of three axes. */
#define IG_IMAGE_SIZES 24

IG_INLINE ig_conv_axis ig_axis_of(const int64_t *sizes, int axis) {
  const int64_t *size = sizes + 3 + 7 * axis;
  return (ig_conv_axis){size[0], size[1], size[2], size[3], size[4], size[5], size[6]};
}

#define IG_IMAGE_OF(sizes)                         \
  .batch = (sizes)[1], .batch_stride = (sizes)[2], \
  .axes = {ig_axis_of(sizes, 0), ig_axis_of(sizes, 1), ig_axis_of(sizes, 2)}

/* Checks the result and the input. Each element of the result has `terms` for each tap.
   Gives the number of taps, or 0. */
static __attribute__((unused)) int64_t ig_touch_images(ig_checker *checker, const int64_t *sizes,
                                                       int64_t channels, int64_t terms) {
  const int64_t most = 1 << 20; /* With this, no coordinate overflows. */
  const ig_conv_axis x[3] = {ig_axis_of(sizes, 0), ig_axis_of(sizes, 1), ig_axis_of(sizes, 2)};
  for (int a = 0; a < 3; a++)
    if (ig_least(x[a].taps, ig_least(x[a].step, x[a].dilation)) < 1 ||
        ig_greatest(x[a].taps, ig_greatest(x[a].step, x[a].dilation)) > most ||
        x[a].padding < -IG_LARGEST || x[a].padding > IG_LARGEST)
      return 0;
  int64_t batch = sizes[1], width = sizes[0];
  int fits =
      IG_POINTS(batch, x[0].output, x[1].output, x[2].output, width, x[0].taps, x[1].taps,
                x[2].taps, terms) >= 0 &&
      ig_touch_dense(checker, IG_FLOAT32, IG_FILLS,
                     IG_POINTS(batch, x[0].output, x[1].output, x[2].output, width)) &&
      IG_TOUCH(IG_FLOAT32, 5, batch, x[0].input, x[1].input, x[2].input, channels, sizes[2],
               x[0].input_stride, x[1].input_stride, x[2].input_stride, 1);
  return fits ? x[0].taps * x[1].taps * x[2].taps : 0;
}

/* Defines the kernel of a library call from a function `shape_of`. The rest are its operands. */
#define IG_LIBRARY_KERNEL(name, divide, run, ...)                                             \
  static void divide_##name(const int64_t *sizes, int threads, ig_work *work) {               \
    const ig_##name##_shape shape = shape_of(sizes);                                          \
    divide(&shape, threads, work);                                                            \
  }                                                                                           \
  static int run_##name(const ig_call *call, int64_t begin, int64_t end, void *scratch) {     \
    const ig_##name##_shape shape = shape_of(call->sizes);                                    \
    void *const *operands = call->operands;                                                   \
    run(&shape, __VA_ARGS__, ig_store_tile, call, begin, end, scratch);                       \
    return 0;                                                                                 \
  }                                                                                           \
  const ig_kernel IG_LINK_NAME(generic_##name) = {divide_##name, run_##name}

#endif
