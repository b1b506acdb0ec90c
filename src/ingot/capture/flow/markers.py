"""The operators that mark the regions of a flat trace. They never run: `nesting` removes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.torch_compat.facts import Facts

NEW_SIZE = -1
"""In the shape that a marker is given, a size that depends on the path taken."""

NAMESPACE = "ingot_flow"

_LIBRARY = torch.library.Library(NAMESPACE, "DEF")  # type: ignore[no-untyped-call]


def _define(schema: str, fake: Any) -> Any:
    """`anchor` is any fake tensor. It stops the tracer from folding a call on constants."""
    name = _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_LIBRARY)
    operator = getattr(torch.ops.ingot_flow, name).default
    return torch.fx.node.has_side_effect(operator)


def _like(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    new_size = torch.library.get_ctx().new_dynamic_size
    sizes = [new_size() if type(x) is int and x == NEW_SIZE else x for x in shape]
    # Not `new_empty`, which the tracer would fold into a constant if `tensor` is one.
    return torch.empty(sizes, dtype=tensor.dtype, device=tensor.device)


ENTER = _define(
    "enter(Tensor anchor, int region, int scope) -> ()",
    lambda anchor, _region, scope: Facts.of(anchor).enter(scope),
)
"""The nodes up to the matching `LEAVE` belong to `region`, and rely on the facts of `scope`."""
LEAVE = _define("leave(Tensor anchor) -> ()", lambda anchor: Facts.of(anchor).leave())
BRANCH = _define(
    "branch(Tensor anchor, int then, int otherwise, Tensor condition, bool by_size) -> ()",
    lambda *_: None,
)
"""Runs one of two regions. A region that no `BRANCH` or `LOOP` names is dropped."""
LOOP = _define("loop(Tensor anchor, int body, SymInt? count, bool stops) -> ()", lambda *_: None)
PARAMETER = _define(
    "parameter(Tensor anchor, int body, Tensor initial, SymInt[] shape) -> Tensor",
    lambda _anchor, _body, initial, shape: _like(initial, shape),
)
"""A value at the start of a round. The first is the round's number, and the rest are carried."""
JOIN = _define(
    "join(Tensor anchor, int region, Tensor first, Tensor second, SymInt[] shape, bool appends) "
    "-> Tensor",
    lambda _anchor, _region, first, _second, shape, _appends: _like(first, shape),
)
"""A result. Of a branch, with its value in each arm; of a loop, with its first and next values."""
COTANGENT = _define("cotangent(Tensor output) -> Tensor", lambda x: _like(x, x.shape))
"""The gradient that a caller gives for an output. It becomes an input of the graph."""
TAG = _define("tag(Tensor anchor, int owner, int argument, Tensor value) -> ()", lambda *_: None)
"""Numbers an older tensor that a branch or a loop reads. `owner` is its first region."""
PULLBACK = _define(
    "pullback(Tensor anchor, int number, int of, int count, int[] results, Tensor[] cotangents, "
    "bool is_batched) -> ()",
    lambda *_: None,
)
"""The backward pass of a branch, a loop or another pullback.

Its arguments are the `count` of that one, and then the cotangents. Its results are the gradients.
If it is batched, it runs once for each row of the cotangents, and stacks the gradients.
"""
GRADIENT = _define(
    "gradient(Tensor anchor, int pullback, int argument, SymInt[] shape, ScalarType dtype) "
    "-> Tensor",
    lambda _anchor, _pullback, _argument, shape, dtype: torch.empty(shape, dtype=dtype),
)
