"""Custom operators for programs to call: one of each kind."""

import torch

import ingot

_CODE = """
#define AT(tensor, i) ((tensor)->dtype == INGOT_FLOAT32 ? ((float *)(tensor)->data)[i] \\
                                                        : ((double *)(tensor)->data)[i])

static void put(ingot_tensor *x, int64_t i, double value) {
  if (x->dtype == INGOT_FLOAT32) ((float *)x->data)[i] = value;
  else ((double *)x->data)[i] = value;
}

int backwards(const ingot_tensor *x, double scale, ingot_tensor *y, ingot_error *error) {
  for (int64_t i = 0, count = ingot_count(x); i < count; i++)
    put(y, i, scale * AT(x, count - 1 - i));
  return !error;
}

int stagger(ingot_tensor *x, int64_t period, ingot_error *error) {
  for (int64_t i = 0; i < ingot_count(x); i++) put(x, i, AT(x, i) + i % period);
  return !error;
}
"""
_FLOATS = [torch.float32, torch.float64]
_LIBRARY = ingot.Library("fuzz", code=_CODE)
OWN = torch.ops.fuzz

_LIBRARY.define(
    "backwards(Tensor x, float scale) -> Tensor",
    c="backwards",
    dtypes=_FLOATS,
    backward=lambda gradient, x, scale: OWN.backwards(gradient, scale),
)
_LIBRARY.define("stagger(Tensor(a!) x, int period) -> ()", c="stagger", dtypes=_FLOATS)
_LIBRARY.define(
    "blend(Tensor x, Tensor y, float share) -> Tensor",
    expression="x + share * y",
    dtypes=_FLOATS,
    backward=lambda g, x, y, share: (g.sum_to_size(x.shape), (g * share).sum_to_size(y.shape)),
)
_LIBRARY.define("lift(Tensor x) -> Tensor", decomposition=lambda x: x * 2 - 1)
