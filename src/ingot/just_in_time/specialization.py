"""Traces and compiles a function for the call that was just profiled."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ingot.errors import IngotError, UnsupportedError, warn_user
from ingot.frontend import torch_private
from ingot.frontend.diagnostics import explain_trace
from ingot.ir.convention import Leaf
from ingot.just_in_time import places
from ingot.just_in_time.autograd import Compiled, compile_function
from ingot.just_in_time.graphs import GraphCompiler
from ingot.just_in_time.guards import Guard, Sizes
from ingot.just_in_time.hazards import Hazards
from ingot.just_in_time.inputs import Inputs
from ingot.just_in_time.profiling import Profile
from ingot.just_in_time.tracing import Traced


@dataclass
class Specialization:
    """One compiled form of a jitted function."""

    kind: str
    """'static', or 'dynamic' if the sizes of its arguments are symbolic."""
    signature: str
    hits: int = 0
    failures: dict[str, int] = field(default_factory=dict)
    """Why its guards failed on the calls that no specialization could serve, and how often."""
    _guard: Guard = field(init=False, repr=False)
    _compiled: Compiled = field(init=False, repr=False)
    _hazards: Hazards | None = field(init=False, repr=False)
    _result: Callable[[Sequence[Any]], Any] = field(init=False, repr=False)

    @property
    def graphs(self) -> tuple[str, ...]:
        """'inference'; or 'forward' and, once it has run, 'backward'."""
        return tuple(self._compiled.graphs)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """Each call that is left to PyTorch, with the reason."""
        graphs = self._compiled.graphs.values()
        return tuple(f"{x.origin}: {x.reason}" for graph in graphs for x in graph.left)


def specialize(
    kind: str,
    function: Callable[..., Any],
    call: tuple[Sequence[Any], Mapping[str, Any]],
    given: Inputs,
    guard: Guard,
    profile: Profile,
    compiler: GraphCompiler,
) -> Specialization:
    def search() -> places.Reach:
        return places.reach({"self": function, **given.objects}, profile)

    reach = search()
    tensors = guard.watch(given, reach, profile)
    if odd := [x for x in tensors if not torch_private.is_ordinary(x) or x.layout != torch.strided]:
        raise UnsupportedError(f"it uses a {type(odd[0]).__name__} of layout {odd[0].layout}")
    tracer = torch_private.Tracer()
    stand_ins = [
        _stand_in(tracer, tensor, f"size{at}" if kind == "dynamic" and at < guard.arity else None)
        for at, tensor in zip(guard.distinct, tensors, strict=True)
    ]
    shapes = [list(map(_formula, x.shape)) for x in stand_ins]
    strides = [list(map(_formula, x.stride())) for x in stand_ins]
    traced, is_traced = Traced(function, call, tensors, search), []
    try:
        with tracer.context():
            compiled = compile_function(traced, stand_ins, compiler, lambda: is_traced.append(True))
    except Exception as error:
        if is_traced or isinstance(error, IngotError):
            raise
        raise explain_trace(error) from error
    finally:
        side_effects = traced.undo(reach)
    if side_effects:
        warn_user(
            f"a jitted function changes {', '.join(side_effects)}, "
            "which its compiled calls will not do"
        )
    guard.ignore(side_effects)
    guard.set_sizes(Sizes(shapes, strides, tracer.assumptions()))

    described = zip(guard.distinct, stand_ins, strict=True)
    made = Specialization(
        kind, ", ".join(_describe(guard.names[at], x) for at, x in described if at < guard.arity)
    )
    addresses = not profile.user_names.isdisjoint({"as_strided", "storage_offset"})
    offsets = dict.fromkeys(range(len(tensors)), 0) if addresses else {}
    made._guard, made._compiled = guard, compiled
    made._hazards = Hazards(compiled.mutated, offsets) or None
    made._result = operator.itemgetter(0) if traced.result.tree == Leaf() else traced.result.rebuild
    return made


def _stand_in(tracer: torch_private.Tracer, tensor: Tensor, name: str | None) -> Tensor:
    """With a name, its sizes are symbols. Those of 0 and 1 stay, since PyTorch branches on them."""
    strides = list[Any](tensor.stride())
    if name is None:
        return tracer.like(tensor, list(tensor.shape), strides)
    shape: list[Any] = [
        tracer.size(f"{name}_size{axis}", size) if size > 1 else size
        for axis, size in enumerate(tensor.shape)
    ]
    order = sorted(range(tensor.ndim), key=lambda axis: (strides[axis], tensor.shape[axis] != 1))
    # The stride that the next axis has if the tensor is dense, as a number and as a formula.
    dense, formula = 1, 1
    for axis in order:
        if tensor.stride(axis) == dense:
            strides[axis] = formula
            dense, formula = dense * tensor.shape[axis], formula * shape[axis]
        elif tensor.stride(axis) > 1 and tensor.shape[axis] > 1:
            strides[axis] = tracer.size(f"{name}_stride{axis}", tensor.stride(axis))
    return tracer.like(tensor, shape, strides)


def _formula(size: Any) -> Any:
    return size if isinstance(size, int) else torch_private.expression(size)


def _describe(name: str, tensor: Tensor) -> str:
    return f"{name}: {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
