"""Compiles ATen graphs for one function, and keeps account of what is left to PyTorch."""

import itertools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot.decompose import names
from ingot.decompose.public import policy_of
from ingot.errors import ToolchainError
from ingot.frontend.arguments import leaves
from ingot.frontend.capture import tracing_alone
from ingot.frontend.diagnostics import Problem, unsupported
from ingot.frontend.lowering import RefusedError
from ingot.frontend.origins import origin_of
from ingot.frontend.tensors import dtype_of
from ingot.just_in_time.partition import Partition, is_free
from ingot.just_in_time.recycling import Recycler
from ingot.just_in_time.segment import Imported, Native, Segment, Subgraph, import_subgraph
from ingot.options import JitOptions
from ingot.runtime.library import MAX_RANK
from ingot.runtime.sessions import requested_threads

_LOG = logging.getLogger("ingot")


@dataclass(frozen=True)
class CompiledGraph:
    run: Callable[..., Any]
    left: tuple[Problem, ...]
    """What runs in PyTorch, and why."""


@dataclass(frozen=True)
class Cut:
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
        self._recycler = Recycler()

    def cut(self, module: GraphModule) -> Cut:
        """What fails to import is left out, and the rest is cut again."""
        left = {node: Problem(origin_of(node), why) for node, why in self._barred(module)}
        while True:
            partition, count = Partition(module, left), len(left)
            subgraphs = partition.subgraphs()
            imports = {k: import_subgraph(x, x.examples, self.policy) for k, x in subgraphs.items()}
            for level, imported in imports.items():
                originals = partition.parts[level].originals
                left.update((originals[x], why) for x, why in imported.problems.items())
            if len(left) == count:
                left.update(self._too_small(partition))
            if len(left) == count:
                problems = tuple(left[node] for node in module.graph.nodes if node in left)
                return Cut(partition, subgraphs, imports, problems)

    def compile(self, module: GraphModule, role: str) -> CompiledGraph:
        with tracing_alone():
            cut = self.cut(module)
            self._report(cut.left)

            def load(imported: Imported) -> Native:
                threads = requested_threads(self.options.threads)
                dump = self._dump_folder(role, module)
                # In inference, results that were kept would outweigh all that is alive at once.
                recycler = None if role == "inference" else self._recycler
                return Native(imported, f"ingot::{role}", threads, dump, recycler)

            guarded = self._guards_arguments and role != "backward"
            calls = {
                level: Segment(cut.subgraphs[level], load(x), self.policy, load, guarded).call_for
                for level, x in sorted(cut.imports.items())
            }
            return CompiledGraph(cut.partition.stitched(calls), cut.left)

    def _barred(self, module: GraphModule) -> Iterator[tuple[Node, str]]:
        for node in module.graph.nodes:
            if node.op != "call_function" or node.target is operator.getitem:
                continue
            examples = leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
            flaws = (_flaw(x) for x in examples if isinstance(x, torch.Tensor))
            if node.target in self.torch_executed:
                yield node, "it is in torch_executed_ops"
            elif flaw := next(filter(None, flaws), None):
                yield node, flaw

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
        new = [x for x in problems if (x.origin.operator, x.reason) not in self._logged]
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


def _flaw(example: torch.Tensor) -> str | None:
    if example.device.type != "cpu":
        return f"it works on the device {example.device.type}, and Ingot compiles for the CPU"
    if example.layout is not torch.strided or example.is_nested:
        return "only dense tensors are supported; use to_dense() or padding"
    if example.ndim >= MAX_RANK:
        return f"a tensor has {example.ndim} axes, more than the {MAX_RANK - 1} that Ingot takes"
    try:
        dtype_of(example.dtype.to_real())
    except RefusedError as error:
        return str(error)
    return None
