/* The generic form of matmul. Its sizes are the result's width, then the fields of its shape. */
#include "generic_hot.h"

enum { LEFT = 6, RIGHT = LEFT + IG_MATRIX_SIZES, SIZES = RIGHT + IG_MATRIX_SIZES };

static ig_matmul_shape shape_of(const int64_t *sizes) {
  return (ig_matmul_shape){{sizes[1], sizes[2]}, sizes[3], sizes[4], sizes[5],
                           ig_matrix_of(sizes + LEFT), ig_matrix_of(sizes + RIGHT)};
}

int IG_LINK_NAME(check_matmul)(const int64_t *sizes, int64_t count, ig_checker *checker) {
  if (count != SIZES || sizes[LEFT] != IG_FLOAT32 || sizes[LEFT + 1]) return 0;
  const ig_matmul_shape s = shape_of(sizes);
  return sizes[0] == s.columns &&
         IG_POINTS(s.batch[0], s.batch[1], s.rows, s.depth, s.columns) >= 0 &&
         ig_touch_dense(checker, IG_FLOAT32, IG_FILLS,
                        IG_POINTS(s.batch[0], s.batch[1], s.rows, s.columns)) &&
         IG_TOUCH(IG_FLOAT32, 4, s.batch[0], s.batch[1], s.rows, s.depth, s.left.batch_stride[0],
                  s.left.batch_stride[1], s.left.row_stride, s.left.column_stride) &&
         ig_touch_right(checker, sizes + RIGHT, s.batch[0], s.batch[1], s.depth, s.columns);
}

IG_HOT_KERNEL(matmul, ig_matmul_divide, ig_matmul, operands[1], operands[2]);
