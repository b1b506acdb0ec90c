"""Every core ATen operator whose result has a static size compiles, and agrees with eager."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.helpers.support import assert_matches_eager

aten = torch.ops.aten
torch.manual_seed(0)


class Input:
    """Stands for a tensor that the compiled function is given, so that no call is folded."""

    def __init__(self, tensor):
        self.tensor = tensor


def floats(*shape):
    return Input(torch.rand(shape) * 0.8 + 0.1)


X, Y, ROW, PAIR, ONE = floats(2, 4), floats(2, 4), floats(4), floats(2), floats(1)
IMAGE, VOLUME, SMALL = floats(1, 2, 4, 4), floats(1, 2, 4, 4, 4), floats(1, 2, 2, 2)
CUBE, FILTER, COLUMN = floats(2, 4, 4), floats(2, 2, 3, 3), floats(2, 1)
WHOLE, PLACES = Input(torch.randint(-9, 9, (2, 4))), Input(torch.tensor([[1, 0, 3], [2, 3, 1]]))
INDEX, MASK = Input(torch.tensor([0, 1, 1])), Input(torch.rand(2, 4) > 0.5)
MAXIMA = Input(torch.tensor([0, 3, 9, 15]).repeat(2).reshape(1, 2, 2, 2))
SPECTRUM, ALL = Input(torch.randn(2, 3, dtype=torch.complex64)), [True] * 3
CONVOLUTION = [1, 1], [0, 0], [1, 1], False, [0, 0], 1


def overloads(names, *suffixes):
    return " ".join(f"{name}.{suffix}" for name in names.split() for suffix in suffixes)


ARITHMETIC = "add sub mul div fmod remainder eq ne lt le gt ge"
BITWISE = "bitwise_and bitwise_or bitwise_xor"
ARGUMENTS = {
    "abs acos alias asin asinh atan atanh ceil clone cos cosh elu erf exp expm1 floor gelu hardtanh"
    " isinf isnan leaky_relu log log10 log1p log2 mean neg prod reciprocal relu round rsqrt sigmoid"
    " sign sin sinh sqrt tan tanh trunc argmax argmin amax amin sort diagonal var.correction"
    " _pdist_forward": (X,),
    "acosh": (Input(torch.rand(3) + 1),),
    "any logical_not bitwise_not": (MASK,),
    f"{overloads(ARITHMETIC, 'Tensor')} atan2 maximum minimum pow.Tensor_Tensor copy clamp.Tensor"
    " logical_and logical_or logical_xor": (X, Y),
    f"{overloads(ARITHMETIC, 'Scalar')} pow.Tensor_Scalar fill.Scalar full_like clamp": (X, 0.5),
    overloads(BITWISE, "Tensor"): (WHOLE, Input(torch.tensor([3, -2, 7, 0]))),
    overloads(BITWISE, "Scalar"): (WHOLE, 6),
    "any.dim cumsum max.dim min.dim prod.dim_int unsqueeze squeeze.dim topk": (X, 1),
    "any.dims flip mean.dim sum.dim_IntList squeeze.dims var.dim": (X, [1]),
    "_softmax _log_softmax": (X, 1, False),
    "pow.Scalar": (2, X),
    "addmm": (ROW, X, floats(4, 4)),
    "mm": (X, floats(4, 3)),
    "bmm": (CUBE, CUBE),
    "_cdist_forward": (X, Y, 2.0, None),
    "where.self": (MASK, X, Y),
    "arange.start_step": (1, 9, 2),
    "full": ([2], 1.5),
    "scalar_tensor": (2.5,),
    "as_strided": (X, [2, 2], [1, 3], 1),
    "view": (X, [4, 2]),
    "permute": (X, [1, 0]),
    "expand repeat": (X, [2, 2, 4]),
    "select.int slice.Tensor": (X, 1, 2),
    "split_with_sizes": (X, [1, 3], 1),
    "select_scatter": (X, ROW, 0, 1),
    "slice_scatter": (X, COLUMN, 1, 1, 2),
    "cat": ([X, Y], 1),
    "embedding": (X, INDEX),
    "embedding_dense_backward": (floats(3, 4), INDEX, 2, -1, False),
    "_embedding_bag": (X, INDEX, Input(torch.tensor([0, 2])), False, 2),
    "index_select": (X, 1, INDEX),
    "index.Tensor": (X, [INDEX]),
    "index_put": (X, [INDEX], ROW, True),
    "gather": (X, 1, PLACES),
    "scatter.src scatter_add": (X, 1, PLACES, Y),
    "scatter.value": (X, 1, PLACES, 2.0),
    "scatter_reduce.two": (X, 1, PLACES, Y, "amax"),
    "masked_scatter": (X, MASK, Y),
    "constant_pad_nd reflection_pad1d": (X, [1, 2]),
    "reflection_pad2d replication_pad2d": (IMAGE, [1, 2, 0, 1]),
    "reflection_pad3d replication_pad3d": (VOLUME, [1, 2, 0, 1, 1, 0]),
    "adaptive_avg_pool1d avg_pool1d": (X, [3]),
    "_adaptive_avg_pool2d avg_pool2d max_pool2d_with_indices": (IMAGE, [3, 2]),
    "_adaptive_avg_pool3d avg_pool3d max_pool3d_with_indices": (VOLUME, [3, 2, 2]),
    "_adaptive_avg_pool2d_backward": (SMALL, IMAGE),
    "avg_pool2d_backward": (SMALL, IMAGE, [3, 3], [1, 1], [0, 0], False, True, None),
    "max_pool2d_with_indices_backward": (SMALL, IMAGE, [2], [2], [0], [1], False, MAXIMA),
    "convolution": (IMAGE, FILTER, PAIR, *CONVOLUTION),
    "convolution_backward": (SMALL, IMAGE, FILTER, [2], *CONVOLUTION, ALL),
    "col2im": (CUBE, [3, 3], [2, 2], [1, 1], [0, 0], [1, 1]),
    "grid_sampler_2d": (IMAGE, SMALL, 0, 0, False),
    "upsample_bilinear2d.vec": (IMAGE, [3, 5], False, None),
    "upsample_nearest2d.vec": (IMAGE, [3, 5], None),
    "_native_batch_norm_legit": (IMAGE, PAIR, PAIR, floats(2), floats(2), True, 0.1, 1e-5),
    "_native_batch_norm_legit.no_stats": (IMAGE, PAIR, PAIR, True, 0.1, 1e-5),
    "_native_batch_norm_legit_no_training": (IMAGE, PAIR, PAIR, PAIR, PAIR, 0.1, 1e-5),
    "native_group_norm": (X, ROW, ROW, 2, 4, 1, 1, 1e-5),
    "native_group_norm_backward": (X, Y, COLUMN, COLUMN, ROW, 2, 4, 1, 1, ALL),
    "native_layer_norm": (X, [4], ROW, ROW, 1e-5),
    "native_layer_norm_backward": (X, Y, [4], COLUMN, COLUMN, ROW, ROW, ALL),
    "_fft_r2c": (X, [1], 0, True),
    "_fft_c2r": (SPECTRUM, [1], 0, 4),
    "_local_scalar_dense sym_numel sym_storage_offset sym_is_contiguous": (ONE,),
    "sym_size.int sym_stride.int": (X, 0),
}
"""For the operators that are called as they are."""

USES = {
    "_to_copy": (lambda op, x: op(x * 9, dtype=torch.int32), X),
    "div.Tensor_mode": (lambda op, x, y: op(x, y, rounding_mode="floor"), X, Y),
    "div.Scalar_mode": (lambda op, x: op(x, 4, rounding_mode="trunc"), WHOLE),
    "atan2.out": (lambda op, x, y: op(x, y, out=torch.zeros(2, 4)), X, Y),
    "resize_": (lambda op, x: op(x.clone(), [3, 2]), X),
    # Of these, only what does not depend on memory or on the generator is compared.
    "empty.memory_format": (lambda op, x: op([2, 4]).copy_(x), X),
    "empty_strided": (lambda op, x: op([2, 4], [1, 2]).copy_(x), X),
    "nonzero": (lambda op, x: op(x > 0), X),
    "rand": (lambda op: op([9]).floor(),),
    "randn": (lambda op: op([9]).isfinite(),),
    "randperm": (lambda op: op(9).sort().values,),
    "native_dropout": (lambda op, x: (kept := op(x, 0.5, True))[0] - kept[1] * x * 2, X),
}


def directly(operator, *arguments):
    return operator(*arguments)


def operator_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet, None), overload or "default", None)


SAMPLES = {
    **{name: (directly, *given) for names, given in ARGUMENTS.items() for name in names.split()},
    **USES,
}


def test_every_core_operator_has_a_sample():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    every = {name.removeprefix("aten::") for name in names}
    core = {name for name in every if torch.Tag.core in getattr(operator_named(name), "tags", ())}
    assert len(core) > 180
    assert core <= set(SAMPLES)


@pytest.mark.slow
def test_core_operators_match_eager():
    samples = {name: sample for name, sample in SAMPLES.items() if operator_named(name)}
    inputs = []
    tree_map_only(Input, lambda x: x in inputs or inputs.append(x), samples)

    def f(tensors):
        given = tree_map_only(Input, lambda x: tensors[inputs.index(x)], samples)
        return {name: use(operator_named(name), *rest) for name, (use, *rest) in given.items()}

    assert_matches_eager(f, ([x.tensor for x in inputs],), rtol=1e-5, atol=1e-5)
