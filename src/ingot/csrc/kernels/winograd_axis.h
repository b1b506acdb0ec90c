/* Along one axis, 4 outputs of a filter with 3 taps are the coefficients of a product of
   polynomials. Both factors are evaluated at some points, multiplied there, and interpolated back.

   With a step of 1 that is F(4, 3): 6 multiplications in place of 12. With a step of 2, the outer
   taps meet only even inputs, as F(4, 2) in 5 multiplications, and the middle tap takes 4 more. */
#pragma once

#include "vmath.h"
#include "winograd_transforms.h"

#define EACH(index, count) IG_UNROLLED(index, count, IG_MOST_POINTS_ON_AXIS)
#define POINTS(step) (step == 1 ? 6 : 9)

/* F(4, 3) has the points 0, infinity, NEAR, -NEAR, FAR and -FAR. These round better than 1 and 2.
   F(4, 2) has 0, infinity, 1, -1 and HALF. */
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define HALF 0.5f

/* The input transform, B^T d. */
IG_INLINE void transform_input(int step, const ig_vec *in, ig_vec *out) {
  if (step == 2) {
    ig_vec low = in[4] - in[0], middle = in[6] - in[2], high = in[8] - in[4];
    out[0] = ig_add_scaled(middle, low, -HALF);
    out[1] = ig_add_scaled(high, middle, -HALF);
    out[2] = ig_add_scaled(ig_add_scaled(in[6], in[4], 1 - HALF), in[2], -HALF);
    out[3] = ig_add_scaled(ig_add_scaled(in[6], in[4], -1 - HALF), in[2], HALF);
    out[4] = middle;
    EACH(i, 4) out[5 + i] = in[2 * i + 1];
    return;
  }
  EACH(i, 2) {
    out[i] = ig_add_scaled(ig_add_scaled(in[4 + i], in[2 + i], -NEAR2 - FAR2), in[i], NEAR2 * FAR2);
    ig_vec even = ig_add_scaled(in[4], in[2], i ? -NEAR2 : -FAR2);
    ig_vec odd = ig_add_scaled(in[3], in[1], i ? -NEAR2 : -FAR2);
    out[2 + 2 * i] = ig_add_scaled(even, odd, i ? FAR : NEAR);
    out[3 + 2 * i] = ig_add_scaled(even, odd, i ? -FAR : -NEAR);
  }
}

/* The filter transform, G g, at one of the three pairs of points. */
IG_INLINE void transform_taps(int step, int pair, const ig_vec taps[3], ig_vec out[2]) {
  if (pair == 0) {
    out[0] = taps[0], out[1] = taps[2];
  } else if (step == 2) {
    out[0] = pair == 1 ? taps[0] + taps[2] : ig_add_scaled(taps[0], taps[2], HALF);
    out[1] = pair == 1 ? taps[0] - taps[2] : taps[1];
  } else {
    float point = pair == 1 ? NEAR : FAR;
    ig_vec even = ig_add_scaled(taps[0], taps[2], point * point);
    out[0] = ig_add_scaled(even, taps[1], point);
    out[1] = ig_add_scaled(even, taps[1], -point);
  }
}

/* The output transform, A^T m. It also divides by the constants of Lagrange's formula. */
IG_INLINE void transform_output(int step, const ig_vec *in, ig_vec out[IG_PATCH_SIDE]) {
  if (step == 2) {
    const float half = 1 / (HALF * (HALF * HALF - 1)), minus = -1 / (2 * (1 + HALF));
    ig_vec plus = in[2] * (1 / (2 * (1 - HALF)));
    ig_vec even = ig_add_scaled(plus, in[3], minus), odd = ig_add_scaled(plus, in[3], -minus);
    out[0] = ig_add_scaled(ig_add_scaled(in[5], in[0], 1 / HALF), in[4], half) + even;
    out[1] = ig_add_scaled(in[6], in[4], half * HALF) + odd;
    out[2] = ig_add_scaled(in[7], in[4], half * HALF * HALF) + even;
    out[3] = ig_add_scaled(in[8] + in[1], in[4], half * HALF * HALF * HALF) + odd;
    return;
  }
  const float near = 1 / (2 * NEAR2 * (NEAR2 - FAR2)), far = 1 / (2 * FAR2 * (FAR2 - NEAR2));
  ig_vec near_sum = in[2] + in[3], near_difference = in[2] - in[3];
  ig_vec far_sum = in[4] + in[5], far_difference = in[4] - in[5];
  out[0] = ig_add_scaled(ig_add_scaled(in[0] * (1 / (NEAR2 * FAR2)), near_sum, near), far_sum, far);
  out[1] = ig_add_scaled(near_difference * (near * NEAR), far_difference, far * FAR);
  out[2] = ig_add_scaled(near_sum * (near * NEAR2), far_sum, far * FAR2);
  out[3] = ig_add_scaled(ig_add_scaled(in[1], near_difference, near * NEAR * NEAR2), far_difference,
                         far * FAR * FAR2);
}
