"""Compiles ATen graphs for one function, and keeps account of what is left to PyTorch."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot._jit.barring import barred_nodes, unusable_devices
from ingot._jit.on_cpu import OnCpu
from ingot._jit.on_gpu import OnGpu
from ingot._jit.partition import Partition, is_free
from ingot._jit.recycling import Recycler
from ingot._jit.segment import Native, Segment
from ingot._jit.subgraphs import Imported, Subgraph, import_subgraph
from ingot._jit.vendor import BY_PYTORCH
from ingot.capture.program import tracing_alone
from ingot.errors import IngotError, ToolchainError, UnsupportedError
from ingot.ir.graph import Origin
from ingot.lower.devices import gpu_of
from ingot.lower.diagnostics import Problem, unsupported
from ingot.lower.origins import origin_of
from ingot.lower.policy import names
from ingot.lower.policy.public import policy_of
from ingot.options import JitOptions
from ingot.runtime.sessions import requested_threads

_LOG = logging.getLogger("ingot")


@dataclass(frozen=True)
class CompiledGraph:
    run: Callable[..., Any]
    left: tuple[Problem, ...]
    """What falls back to PyTorch, and why."""
    is_whole: bool
    """Whether PyTorch runs none of it, not even through a vendor's library."""


@dataclass(frozen=True)
class PartitionedGraph:
    partition: Partition
    subgraphs: Mapping[int, Subgraph]
    imports: Mapping[int, Imported]
    left: tuple[Problem, ...]


class GraphCompiler:
    def __init__(self, options: JitOptions, guards_arguments: bool = False) -> None:
        self._guards_arguments = guards_arguments
        self.options, self.policy = options, policy_of(options.decompositions)
        listed = (names.canonical(name) for name in options.torch_executed_ops)
        self.torch_executed = {overload for name in listed for overload in names.overloads(name)}
        self._logged: set[tuple[str, str]] = set()
        self._lacks: set[str] = set()
        """The reasons that hold for every operator of a graph."""
        self._recycler = Recycler()

    def cut(self, module: GraphModule) -> PartitionedGraph:
        """What fails to import is left out, and the rest is cut again."""
        unusable = unusable_devices(module)
        self._lacks.update(unusable.values())
        barred = barred_nodes(module, unusable, self.torch_executed)
        left = {node: Problem(origin_of(node), why) for node, why in barred}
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

    def compile(self, module: GraphModule, role: str) -> CompiledGraph:
        """A backward pass has no caller left that could run the function eagerly instead."""
        try:
            return self._compile(module, role)
        except Exception as error:
            is_the_user_s = isinstance(error, IngotError) and not isinstance(
                error, UnsupportedError
            )
            if role != "backward" or is_the_user_s or not self.options.fallback:
                raise
            left = (Problem(Origin("the backward pass"), f"compiling it failed: {error}"),)
            self._report(left)
            return CompiledGraph(module.forward, left, is_whole=False)

    def _compile(self, module: GraphModule, role: str) -> CompiledGraph:
        with tracing_alone():
            cut, calls = self.cut(module), {}
            fallbacks = tuple(x for x in cut.left if x.reason != BY_PYTORCH)
            self._report(fallbacks)
            guarded = self._guards_arguments and role != "backward"
            report = self._report if self.options.fallback else None
            for level, imported in sorted(cut.imports.items()):
                subgraph = cut.subgraphs[level]
                load = functools.partial(self._load, role, module, subgraph.device)
                calls[level] = Segment(
                    subgraph, load(imported), self.policy, load, guarded, report
                ).call_for
            return CompiledGraph(cut.partition.stitched(calls), fallbacks, not cut.left)

    def _load(
        self, role: str, module: GraphModule, device: torch.device, imported: Imported
    ) -> Native:
        assert imported.entry is not None
        dump, name = self._dump_folder(role, module), f"ingot::{role}"
        if gpu := gpu_of(device):
            return Native(imported, OnGpu(imported.entry, gpu, device, dump), name)
        # In inference, results that were kept would outweigh all that is alive at once.
        recycler = None if role == "inference" else self._recycler
        threads = requested_threads(self.options.threads)
        return Native(imported, OnCpu(imported.entry, threads, dump, recycler), name)

    def _too_small(self, partition: Partition) -> Iterator[tuple[Node, Problem]]:
        least = self.options.min_block_size
        for part in partition.parts.values():
            calls = [x for x in part.nodes if x.target is not operator.getitem and not is_free(x)]
            if len(calls) < least:
                why = f"its segment has {len(calls)} operators, fewer than min_block_size={least}"
                yield from ((node, Problem(origin_of(node), why)) for node in calls)

    def _report(self, problems: tuple[Problem, ...]) -> None:
        if problems and not self.options.fallback:
            raise unsupported(
                problems, "With fallback=False, Ingot may not leave these to PyTorch:"
            )
        for lack in sorted({x.reason for x in problems} & self._lacks):
            if ("", lack) not in self._logged:
                self._logged.add(("", lack))
                _LOG.warning("Ingot leaves a graph to PyTorch: %s", lack)
        own = (x for x in problems if x.reason not in self._lacks)
        new = [x for x in own if (x.origin.operator, x.reason) not in self._logged]
        self._logged.update((x.origin.operator, x.reason) for x in new)
        if new:
            _LOG.warning("%s", unsupported(new, "Ingot leaves these operators to PyTorch:"))

    def _dump_folder(self, role: str, module: GraphModule) -> Path | None:
        """Graphs from any number of functions and processes may go to one place."""
        if self.options.dump is None:
            return None
        try:
            self.options.dump.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(len(list(self.options.dump.iterdir()))):
                folder = self.options.dump / f"{number:03}-{role}"
                try:
                    folder.mkdir()
                except FileExistsError:
                    continue
                break
            (folder / "00-aten.txt").write_text(module.print_readable(False), encoding="utf-8")
        except OSError as error:
            raise ToolchainError(f"cannot write the dump to {self.options.dump}: {error}") from None
        return folder
