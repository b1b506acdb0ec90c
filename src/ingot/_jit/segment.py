"""Runs a compiled subgraph as one native call on PyTorch's tensors."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import torch

from ingot import torch_compat
from ingot._jit.layouts import TensorLayout
from ingot._jit.subgraphs import ImportedSubgraph, Subgraph, import_subgraph, run_in_pytorch
from ingot.capture.program import tracing_alone
from ingot.errors import InputError
from ingot.ir import sizes
from ingot.ir.graph import Origin
from ingot.ir.sizes import Symbol
from ingot.lower.diagnostics import Problem, unsupported
from ingot.lower.policy.policy import Policy
from ingot.runtime import operands

_CACHED_SIZES = 256
_MAX_VARIANTS = 8

Run: TypeAlias = Callable[..., list[torch.Tensor]]
RunOnPorts: TypeAlias = Callable[[tuple[Any, ...]], None]


class Executable(Protocol):
    """An imported graph, compiled for one device."""

    def for_sizes(self, known: Mapping[Symbol, int]) -> RunOnPorts: ...

    def allocating(self, known: Mapping[Symbol, int]) -> Callable[..., Sequence[torch.Tensor]]:
        """Like `for_sizes`, but the function takes only the inputs, and returns the outputs."""

    def maker(self, position: int, dense: TensorLayout) -> Callable[[], torch.Tensor]:
        """Returns a function that allocates the tensor for a result."""


@dataclass(frozen=True)
class SegmentVariant:
    """A segment's code, valid for the sizes that satisfy its conditions."""

    imported: ImportedSubgraph
    executable: Executable
    name: str

    def unmet_condition(self, known: Mapping[Symbol, int]) -> str | None:
        assert self.imported.entry is not None
        conditions = self.imported.entry.signature.conditions
        unmet = (x.text for x in conditions if sizes.evaluate(x.margin, known.__getitem__) < 0)
        return next(unmet, None)


class SizedCall:
    """A variant bound to concrete sizes, with all that depends on them computed once."""

    def __init__(
        self,
        native: SegmentVariant,
        device: torch.device,
        known: Mapping[Symbol, int],
        is_guarded: bool,
    ) -> None:
        """`is_guarded` promises that the tensors have the same metadata on every call."""
        imported, executable, self._device = native.imported, native.executable, device
        self._is_guarded, self._skips_checks = is_guarded, False
        self._name, self._outputs = native.name, imported.outputs
        self._is_random, self._updates = imported.is_random, sorted(imported.updates.items())
        self._inputs = [layout.at(known) for layout in imported.inputs]
        self._size_ports = (None,) * len(known)
        self._matches_last_call: Callable[..., bool] = lambda *_: False
        self._makers: list[Callable[[], torch.Tensor]] = []
        self._with_gaps: list[tuple[int, TensorLayout]] = []
        if imported.has_data_sizes:
            self._allocating, self.run = executable.allocating(known), self._run_allocating
            return
        self._run, self.run = executable.for_sizes(known), self._run_into_outputs
        for position, layout in enumerate(imported.outputs):
            made, dense = layout.at(known), layout.dense.at(known)
            if not made.has_strides(dense.strides):
                self._with_gaps.append((position, made))
                made = dense
            self._makers.append(executable.maker(position, made))

    def _run_allocating(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        if not self._skips_checks and not self._matches_last_call(*tensors):
            tensors = self._with_traced_layouts(tensors)
        seed = (operands.seed_from(torch, self._device),) if self._is_random else ()
        ports = self._allocating(*tensors, *self._size_ports, *seed)
        return [layout.from_port(x) for layout, x in zip(self._outputs, ports, strict=True)]

    def _run_into_outputs(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        if not self._skips_checks and not self._matches_last_call(*tensors):
            tensors = self._with_traced_layouts(tensors)
        outputs = list(map(operator.call, self._makers))
        seed = (operands.seed_from(torch, self._device),) if self._is_random else ()
        ports = (*tensors, *self._size_ports, *seed, *outputs)
        if torch_compat.is_profiling():
            with torch.profiler.record_function(self._name):
                self._run(ports)
        else:
            self._run(ports)
        for position, placement in self._with_gaps:
            outputs[position] = placement.copy_of(outputs[position])
        for position, given in self._updates:
            outputs.insert(position, tensors[given])
        return outputs

    def _with_traced_layouts(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Copies any input whose strides differ from the trace's. PyTorch may mispredict them."""
        placed = []
        for given, wanted in zip(tensors, self._inputs, strict=True):
            tensor = torch.empty(0) if given is None else given  # A token that orders effects.
            if not wanted.matches_type(tensor):
                raise InputError(
                    f"got {tensor.dtype}{list(tensor.shape)} on {tensor.device} where the trace "
                    f"had {wanted.dtype}{list(wanted.shape)} on {wanted.device}; "
                    "if a custom operator made it, fix its fake implementation"
                )
            here = replace(wanted, device=self._device)
            placed.append(tensor if here.matches_layout(tensor) else here.copy_of(tensor))
        if all(new is old for new, old in zip(placed, tensors, strict=True)):
            self._matches_last_call = torch_compat.tensor_guard(tensors)
            self._skips_checks = self._is_guarded
        return tuple(placed)


class Segment:
    """Finds the native call for given sizes.

    A decomposition that branches on a size is traced along one branch, so other sizes may need
    another variant.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        first: SegmentVariant,
        policy: Policy,
        load: Callable[[ImportedSubgraph], SegmentVariant],
        arguments_are_guarded: bool,
        report: Callable[[tuple[Problem, ...]], None] | None,
    ) -> None:
        """Sizes that no variant serves run in PyTorch if there is a `report`, and else raise."""
        self._report = report
        self._is_guarded = arguments_are_guarded and subgraph.reads_only_arguments
        self._subgraph, self._policy, self._load = subgraph, policy, load
        self._variants = [first]
        self.call_for = functools.lru_cache(_CACHED_SIZES)(self._call_for)

    def _call_for(self, *values: int) -> Run:
        known = dict(zip(self._subgraph.examples, values, strict=True))
        for variant in self._variants:
            if (unmet := variant.unmet_condition(known)) is None:
                return SizedCall(variant, self._subgraph.device, known, self._is_guarded).run
        if len(self._variants) < _MAX_VARIANTS:
            with tracing_alone():
                imported = import_subgraph(self._subgraph, known, self._policy)
                if problems := tuple(imported.problems.values()):
                    return self._fall_back(known, problems, unsupported(problems))
                variant = self._load(imported)
            if (unmet := variant.unmet_condition(known)) is None:
                self._variants.append(variant)
                return SizedCall(variant, self._subgraph.device, known, self._is_guarded).run
        given = ", ".join(f"{symbol} is {value}" for symbol, value in known.items())
        problem = Problem(Origin("a segment"), f"its code is for sizes that satisfy {unmet}")
        error = InputError(f"the sizes must satisfy {unmet}, but {given}")
        return self._fall_back(known, (problem,), error)

    def _fall_back(
        self, known: Mapping[Symbol, int], problems: tuple[Problem, ...], error: Exception
    ) -> Run:
        if self._report is None:
            raise error
        self._report(problems)
        if self._variants[0].imported.has_data_sizes:
            return lambda *tensors: run_in_pytorch(self._subgraph, known, tensors)
        first = self._variants[0].imported
        placements = [layout.at(known) for layout in first.outputs]
        for position, given in sorted(first.updates.items()):
            placements.insert(position, first.inputs[given].at(known))

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            results = zip(placements, run_in_pytorch(self._subgraph, known, tensors), strict=True)
            return [x if wanted.matches_layout(x) else wanted.copy_of(x) for wanted, x in results]

        return run
