"""Writes the dependency graph in PyTorch's format, which has no overloads."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import yaml

from ingot import torch_compat
from ingot.artifacts.folder.size_report import BASE
from ingot.artifacts.operators.dependencies import base
from ingot.artifacts.operators.dependencies.graph import DependencyGraph, Edges
from ingot.artifacts.operators.dependencies.listed import meanings
from ingot.artifacts.operators.dependencies.mentions import Reader
from ingot.artifacts.operators.dependencies.primitives import emitted
from ingot.artifacts.operators.operator_list import OperatorUse
from ingot.capture.gradients import training_entries
from ingot.capture.usage import listed_name
from ingot.lower.lowering import OpOverload
from ingot.lower.policy import names
from ingot.lower.policy.policy import Policy


def graph_text(typed: Sequence[str], policy: Policy, gradients: bool) -> str:
    """The part that some operators reach, or all of it."""
    graph, canonical = DependencyGraph(policy), map(names.canonical, typed)
    named = meanings(
        {
            listed_name(x): OperatorUse(include_all_overloads=not x.endswith(".default"))
            for x in canonical
        }
    )
    graph.warn_of_unsupported(named)
    every = (*torch_compat.aten_operators(), *policy.user_rules, *policy.custom)
    usable = (x for x in every if torch_compat.is_functional(x) or x in policy.custom)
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
    computing = filter(torch_compat.returns_tensors, edges.operators)
    operators = map(_name, filter(graph.is_supported, computing))
    return {*operators, *(f"ingot::{name}" for name in edges.needs.primitives)}


def _items(targets: Iterable[str]) -> list[dict[str, str]]:
    return [{"name": name} for name in sorted(targets)]
