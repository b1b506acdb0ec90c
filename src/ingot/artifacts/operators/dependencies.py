"""The graph of what each operator depends on, from which a list of names gets its kernels.

A node is an operator without its overload (`aten::erf`), a primitive (`ingot::erf`), a dtype that
is computed in (`dtype::float64`), or one of the special names below. The edges are read from
`dependencies.txt`, so none of this needs PyTorch.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path

from ingot.artifacts.folder.size_report import BASE
from ingot.artifacts.operators.operator_list import OperatorUse
from ingot.backends.bytecode.kernel_table import TableEntry
from ingot.ir.dtypes import DType

TABLE_FILE = Path(__file__).with_name("dependencies.txt")
PRIMITIVE, DTYPE = "ingot::", "dtype::"

TRAINING = "__ROOT__"
"""Depends on what only training needs. The name is PyTorch's."""
EVERYTHING = "__ALL__"
"""Depends on every primitive and dtype. An operator whose calls are unknown depends on it."""
LOWERINGS = "__LOWERINGS__"
"""Depends on the dtypes that lowerings compute in."""

_INTERPRETER_NAMESPACES = ("prim::", "executorch_prim::", "dim_order_ops::", "profiler::")
"""Their operators are what other runtimes do with lists, numbers and layouts."""


@dataclass(frozen=True)
class DependencyRow:
    """The direct edges of a node, united over its overloads and over all ways to compile them."""

    forward: frozenset[str] = frozenset()
    backward: frozenset[str] = frozenset()
    """What autograd calls besides, to differentiate it."""
    overloads: frozenset[str] = frozenset()
    """Those that Ingot can compile."""


@functools.cache
def recorded_rows() -> Mapping[str, DependencyRow]:
    """Reads the table. Its header describes its format."""

    def node(word: str) -> str:
        is_special = word in (BASE, TRAINING, EVERYTHING, LOWERINGS)
        return word if is_special or "::" in word else f"aten::{word}"

    rows = {}
    for line in TABLE_FILE.read_text().splitlines():
        names, _, edges = line.partition("#")[0].partition("->")
        forward, _, backward = (frozenset(map(node, x.split())) for x in edges.partition("|"))
        for name in names.split():
            packet, *overloads = re.findall(r"[\w:]+", name)
            rows[node(packet)] = DependencyRow(
                forward, backward, frozenset(overloads or ["default"])
            )
    return rows


def packet_of(name: str) -> str:
    """Turns `aten::add.Tensor` into `aten::add`."""
    return name.partition(".")[0]


def is_for_interpreters(name: str) -> bool:
    return name.startswith(_INTERPRETER_NAMESPACES)


def is_recorded(name: str, use: OperatorUse) -> bool:
    """Whether the table alone says what a listed name stands for."""
    packet, _, overload = name.partition(".")
    if row := recorded_rows().get(packet):
        is_packet = use.include_all_overloads and not overload
        return is_packet or (overload or "default") in row.overloads
    return is_for_interpreters(name)


def primitives_in(nodes: Iterable[str]) -> set[str]:
    return {x.removeprefix(PRIMITIVE) for x in nodes if x.startswith(PRIMITIVE)}


def dtypes_in(nodes: Iterable[str]) -> set[DType]:
    return {DType[x.removeprefix(DTYPE)] for x in nodes if x.startswith(DTYPE)}


class DependencyGraph:
    """The graph as it was recorded. A subclass that has PyTorch adds the user's definitions."""

    custom_operators: Set[str] = frozenset()
    """Those with C of their own."""
    custom_classes: Set[str] = frozenset()

    def custom_entries(self, name: str) -> list[TableEntry]:
        """The kernel table entries of a custom operator or class."""
        raise KeyError(name)

    def operators(self) -> Iterable[str]:
        """The nodes of all operators that can be compiled."""
        return (name for name in recorded_rows() if "::" in name)

    def resolve(self, listed: Mapping[str, OperatorUse]) -> dict[str, set[str]]:
        """The nodes that each name stands for. All the names must be recorded."""
        return {name: {packet_of(name)} & recorded_rows().keys() for name in listed}

    def row(self, node: str) -> DependencyRow:
        return recorded_rows().get(node, DependencyRow())

    def backward(self, operators: Iterable[str]) -> set[str]:
        return {node for operator in operators for node in self.row(operator).backward}

    def closure(self, roots: Set[str], gradients: bool = False) -> set[str]:
        """All nodes that the roots reach, and with `gradients` their backward passes too."""
        reached = set(roots) | (self.backward(roots) if gradients else set())
        pending = list(reached)
        while pending:
            new = self.row(pending.pop()).forward - reached
            reached |= new
            pending += new
        return reached

    def text(self, listed: Mapping[str, OperatorUse], gradients: bool) -> str:
        """What the listed operators reach, or without any all of it, in PyTorch's YAML format."""
        resolved = self.resolve(listed)
        roots = set().union(*resolved.values()) if listed else set(self.operators())
        training = self.row(TRAINING).forward | (self.backward(roots) if gradients else set())
        reached, operators = self.closure({BASE, *roots, *training}), set(self.operators())
        depends = {BASE: set(self.row(BASE).forward), TRAINING: set(training)}
        for node in sorted(reached & {EVERYTHING, *operators}):
            depends.setdefault(packet_of(node), set()).update(self.row(node).forward)
        for name, nodes in resolved.items():
            if nodes:  # The name may be an in-place form, which leads to the functional one.
                depends.setdefault(packet_of(name), set()).update(nodes)
        shown = {*depends, *(node for node in reached if node.startswith(PRIMITIVE))}
        lines = []
        for name, nodes in depends.items():
            targets = sorted((set(map(packet_of, nodes)) & shown) - {name})
            lines += [f"- name: {name}", "  depends:" if targets else "  depends: []"]
            lines += (f"  - name: {target}" for target in targets)
        return "\n".join(lines) + "\n"
