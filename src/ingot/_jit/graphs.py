"""Compiles the ATen graphs of one function, and reports what is left to PyTorch."""

import contextlib
import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot._jit.exclusions import excluded_nodes, unusable_devices
from ingot._jit.on_cpu import CpuExecutable
from ingot._jit.on_gpu import GpuExecutable
from ingot._jit.partition import Partition, is_free, tensors_of
from ingot._jit.programs import in_one_node, is_program
from ingot._jit.recycling import Recycler
from ingot._jit.segment import Segment, SegmentVariant
from ingot._jit.slower import SLOWER, slower_nodes
from ingot._jit.subgraphs import ImportedSubgraph, Subgraph, import_subgraph
from ingot._jit.vendor import BY_PYTORCH
from ingot.capture.program import tracing_alone
from ingot.errors import IngotError, ToolchainError, UnsupportedError
from ingot.ir.graph import Origin
from ingot.lower.devices import gpu_of
from ingot.lower.diagnostics import Problem, unsupported
from ingot.lower.origins import origin_of
from ingot.lower.policy import names
from ingot.lower.policy.public import policy_of
from ingot.lower.staged import STAGED
from ingot.options import JitOptions
from ingot.runtime.sessions import requested_threads

_LOG = logging.getLogger("ingot")
_NOT_WHOLE = (
    "a branch or loop on data is only compiled on the CPU, with all of its function; "
    "`ingot.compile` names what prevents that"
)


@dataclass(frozen=True)
class CompiledGraph:
    run: Callable[..., Any]
    fallbacks: tuple[Problem, ...]
    """What falls back to PyTorch, and why."""
    is_whole: bool
    """Whether Ingot runs all of it, without even a call to a vendor's library."""
    updates: int = 0
    """How many of its inputs it writes in place."""


@dataclass(frozen=True)
class PartitionedGraph:
    partition: Partition
    subgraphs: Mapping[int, Subgraph]
    imports: Mapping[int, ImportedSubgraph]
    """These two are keyed by the level of the segment."""
    left: tuple[Problem, ...]


class GraphCompiler:
    def __init__(self, options: JitOptions, guards_arguments: bool = False) -> None:
        """`guards_arguments` says that the caller has checked the metadata of the arguments."""
        self._guards_arguments = guards_arguments
        self.options, self.policy = options, policy_of(options.decompositions)
        listed = (names.canonical(name) for name in options.torch_executed_ops)
        self.torch_executed = {overload for name in listed for overload in names.overloads(name)}
        self._logged: set[tuple[str, str]] = set()
        self._device_reasons: set[str] = set()
        """Why whole devices are unusable. Each is logged once, not for every operator."""
        self._recycler = Recycler()

    def cut(self, module: GraphModule) -> PartitionedGraph:
        """Partitions a graph. Nodes that fail to import are excluded, and it is done again."""
        if is_program(module) and (whole := self._whole(module)):
            return whole
        unusable = unusable_devices(module)
        self._device_reasons.update(unusable.values())
        excluded = excluded_nodes(module, unusable, self.torch_executed)
        left = {node: Problem(origin_of(node), why) for node, why in excluded}
        if self.options.fallback:
            slower = (node for node in slower_nodes(module, self.policy) if node not in left)
            left.update((node, Problem(origin_of(node), SLOWER)) for node in slower)
        staged = (node for node in module.graph.nodes if node.target in STAGED)
        left.update((node, Problem(origin_of(node), _NOT_WHOLE)) for node in staged)
        while True:
            partition, count = Partition(module, left), len(left)
            left.update((x, Problem(origin_of(x), why)) for x, why in partition.unsized.items())
            subgraphs = partition.subgraphs()
            imports = {k: import_subgraph(x, x.examples, self.policy) for k, x in subgraphs.items()}
            for level, imported in imports.items():
                originals = partition.parts[level].originals
                left.update((originals[x], why) for x, why in imported.problems.items())
            if len(left) == count:
                left.update(self._too_small(partition))
            if len(left) == count:
                problems = tuple(left[node] for node in module.graph.nodes if node in left)
                return PartitionedGraph(partition, subgraphs, imports, problems)

    def _whole(self, module: GraphModule) -> PartitionedGraph | None:
        """A graph as one segment, if Ingot can run all of it on the CPU."""
        parts = [x for x in module.modules() if isinstance(x, GraphModule)]
        is_on_cpu = all(x.is_cpu for part in parts for x in tensors_of(part.graph.nodes))
        if not is_on_cpu or any(any(excluded_nodes(x, {}, self.torch_executed)) for x in parts):
            return None
        if (wrapped := in_one_node(module)) is None:
            return None
        partition = Partition(wrapped, ())
        subgraphs = {k: replace(x, measures=True) for k, x in partition.subgraphs().items()}
        imports = {k: import_subgraph(x, x.examples, self.policy) for k, x in subgraphs.items()}
        if partition.unsized or any(x.problems for x in imports.values()):
            return None
        return PartitionedGraph(partition, subgraphs, imports, ())

    def compile(self, module: GraphModule, role: str, trains: bool = False) -> CompiledGraph:
        """Compiles a graph. A backward graph that fails runs in PyTorch, if fallback is on."""
        try:
            return self._compile(module, role, trains or role != "inference")
        except Exception as error:  # In mid-backward, no caller can run the function eagerly.
            is_usage = isinstance(error, IngotError) and not isinstance(error, UnsupportedError)
            if role != "backward" or is_usage or not self.options.fallback:
                raise
            problem = Problem(Origin("the backward pass"), f"compiling it failed: {error}")
            self._report((problem,))
            return CompiledGraph(module.forward, (problem,), is_whole=False)

    def _compile(self, module: GraphModule, role: str, trains: bool) -> CompiledGraph:
        with tracing_alone():
            cut, calls = self.cut(module), {}
            fallbacks = tuple(x for x in cut.left if x.reason != BY_PYTORCH)
            self._report(tuple(x for x in fallbacks if x.reason != SLOWER))
            guarded = self._guards_arguments and role != "backward"
            report = self._report if self.options.fallback else None
            for level, imported in sorted(cut.imports.items()):
                subgraph = cut.subgraphs[level]
                load = functools.partial(self._load, role, trains, module, subgraph.device)
                segment = Segment(subgraph, load(imported), self.policy, load, guarded, report)
                calls[level] = segment.call_for
            updates = sum(len(x.updates) for x in cut.imports.values())
            return CompiledGraph(cut.partition.stitched(calls), fallbacks, not cut.left, updates)

    def _load(
        self,
        role: str,
        trains: bool,
        module: GraphModule,
        device: torch.device,
        imported: ImportedSubgraph,
    ) -> SegmentVariant:
        assert imported.entry is not None
        dump, name = self._dump_folder(role, module), f"ingot::{role}"
        if gpu := gpu_of(device):
            return SegmentVariant(imported, GpuExecutable(imported.entry, gpu, device, dump), name)
        # In inference, keeping every segment's results would take more than the peak memory.
        recycler = self._recycler if trains else None
        threads = requested_threads(self.options.threads)
        executable = CpuExecutable(imported.entry, threads, dump, recycler)
        return SegmentVariant(imported, executable, name)

    def _too_small(self, partition: Partition) -> Iterator[tuple[Node, Problem]]:
        minimum = self.options.min_block_size
        for part in partition.parts.values():
            calls = [x for x in part.nodes if x.target is not operator.getitem and not is_free(x)]
            if len(calls) < minimum:
                why = f"its segment has {len(calls)} operators, fewer than min_block_size={minimum}"
                yield from ((node, Problem(origin_of(node), why)) for node in calls)

    def _report(self, problems: tuple[Problem, ...]) -> None:
        if problems and not self.options.fallback:
            raise unsupported(
                problems, "With fallback=False, Ingot may not leave these to PyTorch:"
            )
        for reason in sorted({x.reason for x in problems} & self._device_reasons):
            if ("", reason) not in self._logged:
                self._logged.add(("", reason))
                _LOG.warning("Ingot leaves a graph to PyTorch: %s", reason)
        own = (x for x in problems if x.reason not in self._device_reasons)
        new = [x for x in own if (x.origin.operator, x.reason) not in self._logged]
        self._logged.update((x.origin.operator, x.reason) for x in new)
        if new:
            _LOG.warning("%s", unsupported(new, "Ingot leaves these operators to PyTorch:"))

    def _dump_folder(self, role: str, module: GraphModule) -> Path | None:
        """Makes a new numbered folder. Many functions and processes may share one `dump`."""
        if self.options.dump is None:
            return None
        try:
            self.options.dump.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(len(list(self.options.dump.iterdir()))):
                folder = self.options.dump / f"{number:03}-{role}"
                with contextlib.suppress(FileExistsError):
                    folder.mkdir()
                    break
            (folder / "00-aten.txt").write_text(module.print_readable(False), encoding="utf-8")
        except OSError as error:
            raise ToolchainError(f"cannot write the dump to {self.options.dump}: {error}") from None
        return folder
