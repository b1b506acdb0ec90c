"""The samples of `op_db`, as functions of flat tensors.

Importing this freezes the flags of `torch.backends`, so it belongs in a process of its own.
"""

import copy
import dataclasses
import math
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.export import Dim
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils import _pytree as pytree

# OpInfos wrap what may be random in this, which reseeds and so hides whether a sample is.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPINFOS = {info.full_name: info for info in common_methods_invocations.op_db}


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    change: Callable = lambda tensor: tensor
    dynamic: bool = False
    """Whether every axis is dynamic where the operator lets it be."""
    requires_grad: bool = False
    order: int = 1


def _with_extremes(tensor):
    """Puts a zero, an infinity or a NaN in place of about one float in four."""
    if not tensor.is_floating_point():
        return tensor
    extremes = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan], dtype=tensor.dtype)
    picked = extremes[torch.randint(len(extremes), tensor.shape)]
    return torch.where(torch.rand(tensor.shape) < 0.25, picked, tensor)


VARIANTS = {
    "float32": Variant(torch.float32),
    "int64": Variant(torch.int64),
    "bool": Variant(torch.bool),
    "bfloat16": Variant(torch.bfloat16),
    "noncontiguous": Variant(torch.float32, noncontiguous_like),
    "float64": Variant(torch.float64),
    "uint8": Variant(torch.uint8),
    "float16": Variant(torch.float16),
    "dynamic": Variant(torch.float32, dynamic=True),
    "gradients": Variant(torch.float32, requires_grad=True),
    "second_derivatives": Variant(torch.float32, requires_grad=True, order=2),
    "extremes": Variant(torch.float32, _with_extremes),
}
DEFAULT_VARIANTS = ["float32", "int64", "bool", "bfloat16", "noncontiguous", "float64", "uint8"]


@dataclass(frozen=True, eq=False)
class Sample:
    """One call. Every tensor in it, however deeply nested, is an input."""

    number: int
    function: Callable
    leaves: tuple
    nesting: pytree.TreeSpec
    dynamic: bool

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def inputs(self):
        """Copies of the tensors, with their strides, for one run to use and perhaps change."""
        return [copy.deepcopy(tensor) for tensor in self.tensors]

    def arguments(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.nesting)

    def __call__(self, tensors):
        """The results, as a flat list of tensors and numbers."""
        args, kwargs = self.arguments(tensors)
        result = self.function(*args, **kwargs)
        return [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]

    def map(self, change):
        return dataclasses.replace(self, leaves=tuple(map(change, self.leaves)))

    def __str__(self):
        args, kwargs = self.arguments(_Shown(tensor) for tensor in self.tensors)
        return ", ".join([*map(repr, args), *(f"{key}={x!r}" for key, x in kwargs.items())])


@dataclass(frozen=True)
class _Shown:
    tensor: torch.Tensor

    def __repr__(self):
        return f"{str(self.tensor.dtype).removeprefix('torch.')}{list(self.tensor.shape)}"


class Batch(torch.nn.Module):
    """Several samples as one model, since a compile costs far more than one more operator."""

    def __init__(self, samples):
        super().__init__()
        self.calls = tuple(sample.__call__ for sample in samples)

    def forward(self, inputs):
        return [call(tensors) for call, tensors in zip(self.calls, inputs, strict=True)]


def export_arguments(samples):
    """The model, the example inputs and the dynamic shapes of a batch."""

    def axes(tensor):
        return {axis: Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1}

    inputs = [sample.inputs() for sample in samples]
    is_dynamic = any(sample.dynamic and sample.tensors for sample in samples)
    return Batch(samples), (inputs,), (pytree.tree_map(axes, inputs),) if is_dynamic else None


def applies(name, variant):
    info, chosen = OPINFOS[name], VARIANTS[variant]
    if chosen.requires_grad:
        return info.supports_autograd and chosen.dtype in info.supported_backward_dtypes("cpu")
    return chosen.dtype in info.supported_dtypes("cpu")


def samples_of(name, variant, limit=None, seed=0):
    """All samples of an OpInfo, or `limit` of them chosen by `seed`. Their values never vary."""
    info, chosen = OPINFOS[name], VARIANTS[variant]

    def prepared(leaf):
        if not torch.is_tensor(leaf):
            return leaf
        if leaf.layout is not torch.strided:
            return leaf
        return chosen.change(leaf.detach()).requires_grad_(
            chosen.requires_grad and leaf.requires_grad
        )

    torch.manual_seed(zlib.crc32(name.encode()))
    random.seed(name)
    samples = []
    for number, given in enumerate(
        info.sample_inputs_func(info, "cpu", chosen.dtype, chosen.requires_grad)
    ):
        leaves, nesting = pytree.tree_flatten(((given.input, *given.args), dict(given.kwargs)))
        sample = Sample(number, info.op, tuple(leaves), nesting, chosen.dynamic)
        samples.append(sample.map(prepared))
    if limit is not None and limit < len(samples):
        samples = sorted(random.Random(seed).sample(samples, limit), key=lambda x: x.number)
    return samples
