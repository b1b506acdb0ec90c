"""Fixes how functionalization propagates a write through a view to its base, in all versions.

For `expand` PyTorch adds the sum of the changes to the base. That rounds, turns an infinity into
NaN, and counts a change once for each repetition. For other views that repeat elements, it lets the
repetitions that were not written overwrite the one that was.
"""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from ingot.torch_compat.operators import aten, mutates, written_arguments
from ingot.torch_compat.refusals import refusal

_REPEATS = "_ingot_repeats"
"""The attribute that marks a view derived from one that repeats elements."""


def faithful_view_writes() -> contextlib.AbstractContextManager[Any]:
    """In this thread, a write through a view is functionalized exactly, or refused."""
    original, thread = vars(FunctionalTensorMode)["__torch_dispatch__"], threading.get_ident()

    def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if threading.get_ident() != thread or not isinstance(func, torch._ops.OpOverload):
            return original(mode, func, types, args, kwargs)
        if any(map(_repeats, _written(func, args, kwargs or {}))):
            raise refusal(
                "writes through a view that repeats elements, as from expand or windows of unfold",
                "write to the tensor beneath it, or to a clone() of the view",
            )
        if func is aten.expand.default and _only_adds_axes(*args[:2]):
            result = original(mode, aten.alias.default, types, args[:1], {})
            for _ in range(len(args[1]) - args[0].ndim):
                result = original(mode, aten.unsqueeze.default, types, (result, 0), {})
            repeats = _repeats(args[0])
        else:
            result = original(mode, func, types, args, kwargs)
            repeats = func is aten.expand.default or (func.is_view and _repeats(args[0]))
            if func in (aten.as_strided.default, aten.unfold.default):
                repeats = repeats or not _is_non_overlapping(result.shape, result.stride())
        if repeats:
            for view in tree_leaves(result):
                setattr(view, _REPEATS, True)
        return result

    return mock.patch.object(FunctionalTensorMode, "__torch_dispatch__", dispatch)


def _repeats(value: object) -> bool:
    """Whether a tensor repeats elements. For an input, its example tells: strides are guarded."""
    if not isinstance(value, FunctionalTensor) or value.layout is not torch.strided:
        return False
    shape, strides = (list(map(_hint, x)) for x in (value.shape, value.stride()))
    return _REPEATS in vars(value) or not (
        -1 in shape + strides or _is_non_overlapping(shape, strides)
    )


def _hint(size: int | torch.SymInt) -> int:
    """The size in the example, or -1 if it depends on data."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return -1 if hint is None else int(hint)


def _is_non_overlapping(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    """Whether each axis provably steps past the extent of the axes with smaller strides."""
    reach = 0
    for size, stride in sorted(zip(shape, strides, strict=True), key=lambda x: _hint(x[1])):
        if not (statically_known_true(size <= 1) or statically_known_true(stride > reach)):
            return any(statically_known_true(x == 0) for x in shape)
        reach += (size - 1) * stride
    return True


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors whose elements a call changes."""
    changes_elements = mutates(func) and torch.Tag.inplace_view not in func.tags
    return written_arguments(func, args, kwargs) if changes_elements else []


def _only_adds_axes(source: torch.Tensor, shape: Any) -> bool:
    padded = (*[1] * (len(shape) - source.ndim), *source.shape)
    return len(padded) == len(shape) and all(
        statically_known_true(new == old) or statically_known_true(new == -1)
        for old, new in zip(padded, shape, strict=True)
    )
