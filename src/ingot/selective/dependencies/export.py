"""Writes the dependency graph in PyTorch's format, which has no overloads."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import yaml

from ingot.capture.gradients import training_entries
from ingot.decompose import names
from ingot.decompose.policy import Policy
from ingot.frontend import torch_private
from ingot.frontend.lowering import OpOverload
from ingot.selective.dependencies import base
from ingot.selective.dependencies.graph import DependencyGraph, Edges
from ingot.selective.dependencies.listed import meanings
from ingot.selective.dependencies.mentions import Reader
from ingot.selective.dependencies.primitives import emitted
from ingot.selective.operator_list import Use
from ingot.selective.usage import listed_name
from ingot.toolchain.size_report import BASE


def graph_text(typed: Sequence[str], policy: Policy, gradients: bool) -> str:
    """The part that some operators reach, or all of it."""
    graph, canonical = DependencyGraph(policy), map(names.canonical, typed)
    named = meanings(
        {listed_name(x): Use(include_all_overloads=not x.endswith(".default")) for x in canonical}
    )
    graph.warn_of_unsupported(named)
    every = (*torch_private.aten_operators(), *policy.user_rules, *policy.custom)
    usable = (x for x in every if torch_private.is_functional(x) or x in policy.custom)
    wanted = (x for operators in named.values() for x in operators) if typed else usable
    roots = list(filter(graph.is_supported, wanted))
    depends = defaultdict[str, set[str]](set)
    with contextlib.closing(graph):
        forward = graph.reachable(roots)
        training = graph.training(roots if gradients else ())
        for operator in filter(graph.is_supported, forward | graph.reachable(training.operators)):
            depends[_name(operator)] |= _targets(graph, graph.forward(operator))
    # An in-place name leads to its functional form.
    for name, operators in named.items():
        if forms := {_name(x) for x in operators if graph.is_supported(x)}:
            depends[name.partition(".")[0]] |= forms
    training |= Edges(emitted(Reader(), [training_entries]))
    rows = [
        (BASE, _targets(graph, Edges(base()))),
        ("__ROOT__", _targets(graph, training)),
        *sorted(depends.items()),
    ]
    data = [{"name": name, "depends": _items(targets - {name})} for name, targets in rows]
    return yaml.safe_dump(data, sort_keys=False)


def _name(operator: OpOverload) -> str:
    return listed_name(str(operator.overloadpacket))


def _targets(graph: DependencyGraph, edges: Edges) -> set[str]:
    computing = filter(torch_private.returns_tensors, edges.operators)
    operators = map(_name, filter(graph.is_supported, computing))
    return {*operators, *(f"ingot::{name}" for name in edges.needs.primitives)}


def _items(targets: Iterable[str]) -> list[dict[str, str]]:
    return [{"name": name} for name in sorted(targets)]
