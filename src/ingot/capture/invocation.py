"""Calls a source on flat tensors under an observer: fake ones for a trace, or real ones."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture import rehearsal, structure
from ingot.capture.exported import Exported, input_tensors
from ingot.capture.interface import BoundExamples
from ingot.capture.python.observer import Observer
from ingot.capture.rehearsal import Rehearsal
from ingot.capture.state.phases import eager_observer
from ingot.capture.structure import Path, Structure
from ingot.errors import UnsupportedError
from ingot.ir.convention import Leaf
from ingot.lower.arguments import leaves
from ingot.runtime import trees

_MAX_DEPTH = 32
_LARGEST_SIZE = 4096
_ELEMENT_BUDGET = 1 << 16
"""Sample inputs may have this many elements, or twice as many as the example if that is more."""


@dataclass(frozen=True)
class Rehearsed:
    """The record of eager calls on equal inputs, whose effects have been undone."""

    inputs: list[Tensor]
    results: list[list[Any]]
    """The leaves of each call's result."""
    observer: Observer
    rehearsal: Rehearsal


@dataclass(frozen=True)
class Invocation:
    source: Callable[..., Any]
    bound: BoundExamples
    differentiates: bool = False
    """Whether the source needs autograd. Its inputs then need gradients if their examples do."""

    def call(
        self, observer: Observer, inputs: Sequence[Any], change: Callable[[Any], Any] = lambda x: x
    ) -> tuple[Structure, list[Any]]:
        """`change` gets the list of the positional arguments, and the dict of the others."""
        if not self.differentiates:
            return self._call(observer, inputs, change)
        with torch.inference_mode(False), torch.enable_grad():
            pairs = zip(inputs, self.bound.arguments.tensors, strict=True)
            leaves = {id(x): _as_given(x, example) for x, example in pairs}
            return self._call(observer, [leaves[id(x)] for x in inputs], change)

    def _call(
        self, observer: Observer, inputs: Sequence[Any], change: Callable[[Any], Any]
    ) -> tuple[Structure, list[Any]]:
        arguments, unnamed = self.bound.arguments, self.bound.unnamed
        values = arguments.rebuild(inputs)
        keywords = dict(zip(list(arguments.values)[unnamed:], values[unnamed:], strict=True))
        observer.take(self.source, "self")
        returned = observer.run(self.source, *change(values[:unnamed]), **change(keywords))
        result, outputs = structure.flatten(returned, "output", is_result=True)
        known = set(map(id, (*inputs, *outputs)))
        for name, value in zip(arguments.values, values, strict=True):
            if path := _new_tensor_in(value, (name,), known):
                raise UnsupportedError(
                    f"the model stores a tensor in its argument {structure.format_path(path)}, "
                    f"where no caller would find it; return it too, or work on a copy of {name}"
                )
        return result, outputs

    def leaves(self, observer: Observer, inputs: Sequence[Tensor]) -> list[Any]:
        result, outputs = self.call(observer, inputs)
        return result.with_constants(x.detach() if torch.is_tensor(x) else x for x in outputs)

    def eager_outputs(self, traced: Structure, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        """Runs eagerly, and returns a value for each port of `traced`. Python state is restored."""
        observer = eager_observer()
        with observer.undoing():
            found = self.leaves(observer, inputs)
        ports = [isinstance(x, Leaf) for x in trees.leaves(traced.tree)]
        return tuple(itertools.compress(found, ports) if len(ports) == len(found) else found)

    def rehearse(
        self,
        shapes: Sequence[Sequence[int]],
        calls: int = 1,
        aliased: Sequence[int] = (),
        reuses_inputs: bool = False,
    ) -> Rehearsed | None:
        """Runs eagerly on made-up inputs of these shapes. Returns None if the model rejects them.

        The inputs at the positions `aliased` are one tensor. Each call gets fresh copies, unless
        `reuses_inputs` is set.
        """
        arguments = self.bound.arguments
        candidates = zip(*map(rehearsal.samples_like, arguments.tensors, shapes), strict=False)
        for samples in itertools.islice(candidates, 2) if shapes else [()]:
            inputs = [samples[aliased[0]] if at in aliased else x for at, x in enumerate(samples)]
            observer = eager_observer()
            done = Rehearsed(inputs, [], observer, Rehearsal(observer))
            try:
                with done.rehearsal.undone():
                    for call in range(calls):
                        if not (call and reuses_inputs):
                            copies = rehearsal.copied(inputs)
                        done.results.append(rehearsal.copied(self.leaves(done.observer, copies)))
            except rehearsal.InconclusiveError:
                break
            except Exception:  # The model may reject made-up values with any exception.
                continue
            return done
        return None


def _new_tensor_in(value: Any, path: Path, known: Collection[int]) -> Path | None:
    if isinstance(value, Tensor):
        return None if id(value) in known else path
    items = inner[0] if (inner := structure.children(value)) and len(path) < _MAX_DEPTH else []
    return next(filter(None, (_new_tensor_in(x, (*path, key), known) for key, x in items)), None)


def _as_given(tensor: Tensor, example: Any) -> Tensor:
    if tensor.requires_grad:
        return tensor
    return tensor.detach().requires_grad_(getattr(example, "requires_grad", False))


class Shapes:
    """The shapes of a trace's inputs, as a function of its symbols."""

    def __init__(self, exported: Exported) -> None:
        self._shapes = [tensor.shape for tensor in input_tensors(exported.program)]
        self._ranges, sizes = exported.ranges, leaves(self._shapes)
        symbols = dict.fromkeys(x for size in sizes for x in torch_compat.symbols_in(size))
        self.traced: Mapping[Any, int] = {x: torch_compat.example_value(sizes, x) for x in symbols}

    def at(self, changes: Mapping[Any, int]) -> list[list[int]]:
        values = {**self.traced, **changes}
        formulas = (map(torch_compat.expression, shape) for shape in self._shapes)
        return [[int(formula.xreplace(values)) for formula in shape] for shape in formulas]

    def lowest(self, symbol: Any) -> int:
        """The least nonzero value of a symbol. Export reports 2 for a size that may be 1."""
        bounds = self._ranges.get(symbol)
        return 1 if bounds is None or bounds.lower <= 2 else int(bounds.lower)

    def spread(self) -> Iterator[list[list[int]]]:
        """Yields the traced shapes, then each symbol at its extremes, within the element budget."""
        yield self.at({})
        budget = max(_ELEMENT_BUDGET, 2 * self._elements({}))
        for symbol, value in self.traced.items():
            bounds = self._ranges.get(symbol)
            highest = int(
                min(bounds.upper if bounds else _LARGEST_SIZE, max(_LARGEST_SIZE, 2 * value))
            )
            while highest > value and self._elements({symbol: highest}) > budget:
                highest = max(highest // 2, value)
            for other in dict.fromkeys((highest, min(2 * value, highest), self.lowest(symbol))):
                if other != value:
                    yield self.at({symbol: other})

    def _elements(self, changes: Mapping[Any, int]) -> int:
        return sum(math.prod(shape) for shape in self.at(changes))
