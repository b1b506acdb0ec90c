"""Turns recorded edges into the text of the table."""

import functools
import textwrap
from collections import defaultdict

import torch

from ingot import torch_compat
from ingot.artifacts.folder.size_report import BASE
from ingot.artifacts.operators.dependencies import (
    DTYPE,
    EVERYTHING,
    LOWERINGS,
    PRIMITIVE,
    TRAINING,
    DependencyRow,
)
from ingot.ir.dtypes import DType
from ingot.ir.functions import FUNCTIONS
from ingot.lower.policy.forms import functional_forms

from .base import BASE_NODES, WITH_DATA_SIZES
from .recorder import is_supported, packet_name

HEADER = f"""\
# What each operator depends on. Do not edit it: `make dependencies` records it.
# PyTorch {torch.__version__.partition("+")[0]}
#
#   NAME(OVERLOAD,...) ... -> what their lowerings and rules emit | what autograd calls besides
#
# A name without a namespace is ATen's, and one without overloads has only the default one. Edges to
# what {BASE} depends on are left out. {EVERYTHING} is for operators that no sample could call.
"""
_NAMES_WIDTH = 400
"""A larger group takes several lines, so that a change to it shows in a diff."""
_OTHER_PRIMITIVES = """
    cast bitcast reduce scan scatter argselect argsort measure matmul conv depthwise attention
    fourier cholesky lu ldl substitute qr reflect spectrum diagonalize distances
"""
_SPECIAL_ROWS = {
    BASE: (BASE_NODES - WITH_DATA_SIZES) | {f"{DTYPE}float64"},
    TRAINING: {f"{PRIMITIVE}{x}" for x in ("cast", "mul", "sub")},
    EVERYTHING: {
        *(f"{PRIMITIVE}{x}" for x in (*FUNCTIONS, *_OTHER_PRIMITIVES.split())),
        *(f"{DTYPE}{x}" for x in DType),
    },
}


@functools.cache
def _overloads(packet):
    return torch_compat.overloads(*packet.split("::"))


def _is_shown(node):
    if node.startswith(DTYPE):
        return node.removeprefix(DTYPE) in DType.__members__
    if node in BASE_NODES or node.startswith(PRIMITIVE) or node == EVERYTHING:
        return node not in BASE_NODES
    return any(map(torch_compat.returns_tensors, _overloads(node)))


def shown(name, edges):
    """The edges that the table holds."""
    return frozenset(filter(_is_shown, edges)) - {name}


def rows_of(forward, backward, packets):
    """A row for each of the supported packets, and for their in-place forms."""
    rows = {name: DependencyRow(frozenset(edges)) for name, edges in _SPECIAL_ROWS.items()}
    rows[LOWERINGS] = DependencyRow(shown(LOWERINGS, forward[LOWERINGS]))
    for name in sorted({*packets, *map(packet_name, torch_compat.aten_operators())}):
        forms = {x: list(filter(is_supported, functional_forms(x))) for x in _overloads(name)}
        sources = {packet_name(form) for each in forms.values() for form in each}
        if not sources:
            continue
        ahead = set().union(*(shown(x, forward.get(x, _unknown(x))) for x in sources)) - {name}
        behind = set().union(*(shown(x, backward.get(x, ())) for x in sources)) - {name}
        overloads = {x.__name__.partition(".")[2] for x in forms if forms[x]}
        rows[name] = DependencyRow(
            frozenset(ahead), frozenset(behind - ahead), frozenset(overloads)
        )
    return rows


def _unknown(packet):
    """The edges of a packet without samples. One that returns no tensor needs no kernel."""
    return {EVERYTHING} if any(map(torch_compat.returns_tensors, _overloads(packet))) else set()


def text_of(rows):
    """Names with equal edges share a line."""

    def words(nodes):
        return sorted(node.removeprefix("aten::") for node in nodes)

    groups = defaultdict(list)
    for name, row in rows.items():
        overloads = ",".join(sorted(row.overloads))
        suffix = "" if overloads in ("", "default") else f"({overloads})"
        edges = words(row.forward) + (["|", *words(row.backward)] if row.backward else [])
        is_special = "::" not in name
        groups[" ".join(edges), is_special and name].append(name.removeprefix("aten::") + suffix)
    lines = (
        f"{some} -> {edges}".rstrip()
        for (edges, _), names in groups.items()
        for some in textwrap.wrap(" ".join(names), _NAMES_WIDTH)
    )
    return HEADER + "".join(f"{line}\n" for line in lines)
