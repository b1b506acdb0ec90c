/* What the generic forms of the hot kernels share. The first size of each is the width of its
   result, and the first operand is that result, which is dense. */
#pragma once

#include "conv.h"
#include "kernel_table.h"
#include "microkernel.h"

#define IG_TOUCH(dtype, rank, ...) /* Declares a read: extents, then strides. */ \
  ig_touch_read(checker, dtype, rank, (const int64_t[2 * (rank)]){__VA_ARGS__})

IG_INLINE int ig_touch_read(ig_checker *checker, int64_t dtype, int rank, const int64_t *both) {
  return ig_touch(checker, dtype, IG_READS, rank, both, both + rank);
}

/* The epilogue: stores the tile as it is. */
static __attribute__((unused)) void
ig_store_tile(const ig_call *call, const float *tile, int64_t stride, int64_t row, int64_t rows,
              int64_t column, int64_t columns) {
  int64_t width = call->sizes[0];
  float *to = (float *)call->operands[0] + row * width + column;
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = 0; j < columns; j += IG_LANES) {
      int count = ig_smaller(columns - j, IG_LANES);
      ig_store_first(to + i * width + j, ig_load_first(tile + i * stride + j, count), count);
    }
}

#define IG_MATRIX_SIZES 6

IG_INLINE ig_matrix ig_matrix_of(const int64_t *size) {
  return (ig_matrix){size[0], size[1] != 0, {size[2], size[3]}, size[4], size[5]};
}

/* Declares the read of B, `outer` by `inner` matrices. `size` points at its ig_matrix. */
static __attribute__((unused)) int ig_touch_right(ig_checker *checker, const int64_t *size,
                                                  int64_t outer, int64_t inner, int64_t depth,
                                                  int64_t columns) {
  int64_t dtype = size[0];
  int is_narrow = dtype == IG_FLOAT16 || dtype == IG_BFLOAT16;
  if (dtype != IG_FLOAT32 && !(IG_NARROW_WEIGHTS && is_narrow)) return 0;
  if (!size[1]) /* It is not prepacked. */
    return IG_TOUCH(dtype, 4, outer, inner, depth, columns, size[2], size[3], size[4], size[5]);
  int64_t elements = IG_POINTS(ig_ceil_div(columns, IG_PANEL), depth, IG_PANEL);
  return IG_TOUCH(dtype, 3, outer, inner, elements, size[2], size[3], 1);
}

/* A convolution's sizes start with the width, the batch, its stride, and three ig_conv_axis. */
#define IG_IMAGE_SIZES 24

IG_INLINE ig_conv_axis ig_axis_of(const int64_t *sizes, int axis) {
  const int64_t *size = sizes + 3 + 7 * axis;
  return (ig_conv_axis){size[0], size[1], size[2], size[3], size[4], size[5], size[6]};
}

#define IG_IMAGE_OF(sizes)                         \
  .batch = (sizes)[1], .batch_stride = (sizes)[2], \
  .axes = {ig_axis_of(sizes, 0), ig_axis_of(sizes, 1), ig_axis_of(sizes, 2)}

/* Declares a convolution's accesses to its result and its input. An element of the result has
   `terms` for each tap. Returns the number of taps, or 0 if the check fails. */
static __attribute__((unused)) int64_t ig_touch_images(ig_checker *checker, const int64_t *sizes,
                                                       int64_t channels, int64_t terms) {
  const int64_t limit = 1 << 20; /* Keeps coordinates from overflowing. */
  const ig_conv_axis x[3] = {ig_axis_of(sizes, 0), ig_axis_of(sizes, 1), ig_axis_of(sizes, 2)};
  for (int a = 0; a < 3; a++)
    if (ig_smaller(x[a].taps, ig_smaller(x[a].step, x[a].dilation)) < 1 ||
        ig_larger(x[a].taps, ig_larger(x[a].step, x[a].dilation)) > limit ||
        x[a].padding < -IG_MAX_EXTENT || x[a].padding > IG_MAX_EXTENT)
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

/* Defines the generic form of a hot kernel. The file must define `shape_of`, which decodes the
   sizes. The last arguments are the operands to pass. */
#define IG_HOT_KERNEL(name, divide, run, ...)                                             \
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
