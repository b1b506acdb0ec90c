"""Finds whether a model depends on the order of keys, on strides, or on a list being no tuple.

A compiled model sees none. Unless eager gives the same results for another form of the example,
each call is checked to have the example's form.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ingot.capture import rehearsal, structure
from ingot.capture.exported import Exported, input_nodes
from ingot.capture.interface import Arguments
from ingot.capture.invocation import Invocation, Shapes
from ingot.capture.rehearsal import Rehearsal
from ingot.capture.state.phases import eager_observer
from ingot.errors import UnsupportedError
from ingot.ir import convention
from ingot.ir.convention import Fields, Leaf, Tree

_Outcome: TypeAlias = dict[Any, Any]
"""The results of a call and then its inputs, by their paths."""
_Change: TypeAlias = Callable[[Any], Any]
_OTHER_SEQUENCE: Mapping[type, _Change] = {list: tuple, tuple: list}


def _kept(value: Any) -> Any:
    return value


class _Eager:
    """Tries other forms of the example. Where it cannot be rehearsed, any of them may matter."""

    def __init__(self, source: Invocation, trace: Exported) -> None:
        rehearsed = source.rehearse(Shapes(trace).at({}))
        self._source = source
        self._dense = [x.contiguous() for x in rehearsed.inputs] if rehearsed else []
        self._usual = self._outcome(rehearsal.copied(self._dense)) if rehearsed else None

    def may_depend_on(self, change: _Change) -> bool:
        return not self._usual or self._differs(rehearsal.copied(self._dense), change)

    def may_depend_on_strides(self, port: int, axes: tuple[int, ...], in_results: bool) -> bool:
        """Unless the difference may show `in_results`, only the input itself is compared."""
        if not self._usual:
            return True
        for other in (_with_gaps(self._dense[port]), _with_axes(self._dense[port], axes)):
            inputs = [other if at == port else x.clone() for at, x in enumerate(self._dense)]
            if self._differs(inputs, paths=None if in_results else [port]):
                return True
        return False

    def _differs(
        self, inputs: Sequence[Tensor], change: _Change = _kept, paths: Sequence[Any] | None = None
    ) -> bool:
        usual, other = self._usual or {}, self._outcome(inputs, change)
        if other is None:  # Eager has no result for this form, so ours cannot contradict it.
            return False
        return usual.keys() != other.keys() or not all(
            rehearsal.is_close(usual[x], other[x]) for x in paths or usual
        )

    def _outcome(self, inputs: Sequence[Tensor], change: _Change = _kept) -> _Outcome | None:
        """None if the model rejects the inputs, and empty if it is not safe to try them."""
        observer = eager_observer()
        try:
            with Rehearsal(observer).undone():
                result, outputs = self._source.call(observer, inputs, change)
                values: _Outcome = dict(zip(result.paths, outputs, strict=True))
                values |= enumerate(inputs)
                return {k: x.clone() if torch.is_tensor(x) else x for k, x in values.items()}
        except rehearsal.InconclusiveError:
            return {}
        except Exception:  # The model may reject a form with any exception.
            return None


def with_checks(source: Invocation, trace: Exported) -> Arguments:
    """The trace's arguments, marked with what calls must keep."""
    arguments, ports = trace.arguments, _ports_at_risk(trace)
    keywords = [name for x in source.bound.groups.values() if isinstance(x, dict) for name in x]
    parts = [part for value in arguments.values.values() for part in _parts(value)]
    has_order = len(keywords) > 1 or any(type(x) is dict and len(x) > 1 for x in parts)
    has_sequence = any(type(x) in _OTHER_SEQUENCE for x in parts)
    if not (has_order or has_sequence or ports):
        return arguments
    eager = _Eager(source, trace)
    is_ordered = has_order and eager.may_depend_on(_reversed)
    is_exact = has_sequence and eager.may_depend_on(_with_other_sequences)
    examples = {port: torch.as_tensor(arguments.tensors[port]) for port in ports}
    axes = {
        port: _required_axes(example, arguments.ports[port])
        for port, example in examples.items()
        if eager.may_depend_on_strides(port, _axes_of(example), ports[port])
    }
    counter = itertools.count()

    def marked(tree: Tree) -> Tree:
        match tree:
            case Leaf():
                return replace(tree, axes=axes.get(next(counter)))
            case convention.Sequence(items):
                return replace(tree, items=tuple(map(marked, items)), is_exact=is_exact)
            case Fields(items, is_tuple):
                fields = tuple((key, marked(x)) for key, x in items)
                return replace(tree, items=fields, is_ordered=is_ordered and not is_tuple)
        return tree

    structures = tuple(replace(x, tree=marked(x.tree)) for x in arguments.structures)
    return replace(arguments, structures=structures, ordered=tuple(keywords) if is_ordered else ())


def _ports_at_risk(trace: Exported) -> dict[int, bool]:
    """Strides matter to `as_strided`, and to whether a write passes a `reshape`.

    A port has False if only a write could tell, which the trace has lost.
    """
    program = trace.program
    written = {spec.target for spec in program.graph_signature.output_specs}
    uses_strides = any("as_strided" in str(x.target) for x in program.graph.nodes)
    pairs = enumerate(zip(input_nodes(program), trace.arguments.tensors, strict=True))
    found = {at: (x, uses_strides or node.name in written) for at, (node, x) in pairs if x.ndim}
    return {
        at: is_seen
        for at, (x, is_seen) in found.items()
        if is_seen or (at in trace.reshaped_and_written and _is_strided(x))
    }


def _is_strided(example: Any) -> bool:
    return isinstance(example, Tensor) and not example.is_contiguous()


def _parts(value: Any) -> Iterator[Any]:
    yield value
    for _, item in inner[0] if (inner := structure.children(value)) else ():
        yield from _parts(item)


def _with_other_sequences(value: Any) -> Any:
    if not (inner := structure.children(value)):
        return value
    make = _OTHER_SEQUENCE.get(type(value), inner[1])
    return make([_with_other_sequences(item) for _, item in inner[0]])


def _reversed(value: Any) -> Any:
    if type(value) is dict:
        return {key: _reversed(item) for key, item in reversed(value.items())}
    inner = structure.children(value)
    return inner[1]([_reversed(item) for _, item in inner[0]]) if inner else value


def _axes_of(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return tuple(range(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))


def _with_axes(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(tensor.shape, axes, dtype=tensor.dtype).copy_(tensor)


def _with_gaps(tensor: Tensor) -> Tensor:
    """A copy in which no two axes can be merged."""
    larger = tensor.new_zeros([*(size + 1 for size in tensor.shape), 2])
    return larger[..., 0][tuple(map(slice, tensor.shape))].copy_(tensor)


def _required_axes(example: Tensor, name: str) -> tuple[int, ...]:
    if not example.permute(axes := _axes_of(example)).is_contiguous():
        raise UnsupportedError(
            f"the model may depend on the strides of {name}, which is not dense; give its clone()"
        )
    return axes
