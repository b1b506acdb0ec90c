"""Chooses the dynamic axes of a model of `transformers`: its batch and length, and the user's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.export import Dim

from ingot import torch_compat
from ingot.capture.exported import Exported, input_tensors
from ingot.capture.hf import inputs
from ingot.capture.sizes.dynamic import AxisRanges

BATCH, LENGTH = "batch", "length"
_Axis: TypeAlias = tuple[str, int]
_Range: TypeAlias = tuple[int, int | None]


@dataclass(frozen=True)
class Axes:
    named: Mapping[_Axis, str]
    """The axes that are the batch or the length, with that name."""
    asked: Mapping[_Axis, _Range]
    has_tokens: bool
    most_tokens: int | None

    @staticmethod
    def of(
        module: Any, examples: Mapping[str, Any], given: AxisRanges | None, most_tokens: int | None
    ) -> "Axes":
        ranks = {name: rank for name, x in examples.items() if (rank := getattr(x, "ndim", 0))}
        named = {(name, 0): BATCH for name in ranks}
        if inputs.has_length(module):
            named |= {(name, 1): LENGTH for name in inputs.SEQUENCES if ranks.get(name, 0) > 1}
        if given and not given.is_shared:
            given.require_among(ranks)
        asked = {
            (name, axis + ranks[name] if -ranks[name] <= axis < 0 else axis): bounds
            for (name, axis), bounds in (given.ranges if given else {}).items()
            if name in ranks
        }
        return Axes(named, asked, module.main_input_name == "input_ids", most_tokens)

    @property
    def chosen(self) -> dict[str, _Range]:
        """The user's ranges for the batch and the length. One input's range holds for all."""
        return {self.named[at]: bounds for at, bounds in self.asked.items() if at in self.named}

    def fitted(self, examples: Mapping[str, Any]) -> Mapping[str, Any]:
        """Repeats or cuts the examples, which the user may never have seen, to fit the ranges."""
        fitted, chosen = dict(examples), self.chosen
        ranges = {**self.asked, **{at: chosen[x] for at, x in self.named.items() if x in chosen}}
        for (name, axis), (low, high) in ranges.items():
            if 0 <= axis < (tensor := fitted[name]).ndim and (size := tensor.shape[axis]):
                kept = torch.arange(min(max(size, low), high or max(size, low))) % size
                fitted[name] = tensor.index_select(axis, kept)
        return fitted

    def choices(self) -> list[dict[str, dict[int, Any]]]:
        """Dynamic shapes, from the most general down to only those that the user asked for."""
        chosen = self.chosen
        least, most = chosen.get(BATCH, (1, None))
        batch = Dim(BATCH, min=least, max=most)
        least, most = chosen.get(LENGTH, (1, None))
        most = most or self.most_tokens
        # A named `Dim` must hold over its whole range, whereas export may narrow `Dim.DYNAMIC`.
        narrowed = Dim.DYNAMIC(min=least, max=most)
        steps = [{BATCH: batch, LENGTH: narrowed}, {BATCH: batch}, {}]
        if self.has_tokens:
            steps.insert(0, {BATCH: batch, LENGTH: Dim(LENGTH, min=least, max=most)})
        present = set(self.named.values())
        return [self._shapes(x) for x in steps if chosen.keys() <= x.keys() <= present]

    def largest(self, exported: Exported) -> dict[str, float]:
        """The largest batch and length that a trace allows."""
        sizes = self._traced(exported).items()
        return {k: x if isinstance(x, int) else torch_compat.size_range(x)[1] for k, x in sizes}

    def unasked_limits(self, exported: Exported) -> list[str]:
        """Describes where a trace limits the batch or length more than the model and user do."""
        limits, largest = [], self.largest(exported)
        for name, size in self._traced(exported).items():
            asked = self.chosen.get(name, (1, None))[1]
            allowed = self.most_tokens if name == LENGTH else None
            if isinstance(size, int):
                limits.append(f"a {name} of {size}")
            elif largest[name] < (asked or allowed or math.inf):
                limits.append(f"a {name} of up to {largest[name]:.0f}")
        return limits

    def _traced(self, exported: Exported) -> dict[str, Any]:
        tensors = dict(zip(exported.arguments.ports, input_tensors(exported.program), strict=True))
        named = ((port, axis, name) for (port, axis), name in self.named.items() if port in tensors)
        return {name: tensors[port].shape[axis] for port, axis, name in named}

    def _shapes(self, sizes: Mapping[str, Any]) -> dict[str, dict[int, Any]]:
        dims = {at: Dim.DYNAMIC(min=low, max=high) for at, (low, high) in self.asked.items()}
        dims |= {at: sizes[name] for at, name in self.named.items() if name in sizes}
        shapes: dict[str, dict[int, Any]] = {}
        for (name, axis), dim in dims.items():
            shapes.setdefault(name, {})[axis] = dim
        return shapes
