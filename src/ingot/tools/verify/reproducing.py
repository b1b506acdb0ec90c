"""Writes a reproducer for a mismatch: a script, and part of the model with its inputs."""

import itertools
import operator
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ingot import api
from ingot.custom_ops.definitions import SITES
from ingot.errors import IngotError
from ingot.lower.arguments import leaves
from ingot.lower.diagnostics import quiet
from ingot.tools.subject import Subject
from ingot.tools.verify.reference import ReferenceRun
from ingot.tools.verify.tolerances import error_of, limit_for

_SCRIPT = '''\
"""Compiles the part of a model in which `ingot verify` found a mismatch, and compares it again."""

import runpy
import sys
from pathlib import Path

import torch

import ingot

for file in {rules!r}:  # These define decompositions and custom operators.
    runpy.run_path(file, run_name="rules")
program = torch.export.load(Path(__file__).with_suffix(".pt2"))
report = ingot.verify(program, decompositions=ingot.{policy!r})
print(report)
sys.exit(not report.passed)
'''


def write_script(
    subject: Subject, run: ReferenceRun, names: Collection[str], out: Path | None
) -> Path:
    """Saves just the named nodes if they go wrong in isolation, and otherwise the whole model."""
    computing = [node for node in run.graph.nodes if node.op == "call_function"]
    varying = run.varying()
    chosen = [
        x
        for x in computing
        if x.name in names or (x.target is operator.getitem and x.all_input_nodes[0].name in names)
    ]
    part, inputs = _extract(run, chosen, varying)
    if not chosen or not _goes_wrong(part, inputs, subject):
        part, inputs = _extract(run, computing, varying)
    files = {rule.place.rpartition(":")[0] for rule in subject.policy.user_rules.values()}
    files |= {SITES[node.target].file for node in part.graph.nodes if node.target in SITES}
    text = _SCRIPT.format(
        rules=sorted(str(Path(x).resolve()) for x in files if Path(x).is_file()),
        policy=subject.options.decompositions,
    )
    try:
        out = out or Path(tempfile.mkdtemp(prefix="ingot-mismatch-"))
        out.mkdir(parents=True, exist_ok=True)
        script = _free_name(out)
        with quiet():
            torch.export.save(torch.export.export(part, inputs), script.with_suffix(".pt2"))
        script.write_text(text, encoding="utf-8")
    except OSError as error:
        raise IngotError(f"cannot write to {out}: {error.strerror}") from None
    return script


def _free_name(folder: Path) -> Path:
    scripts = (folder / f"mismatch{number or ''}.py" for number in itertools.count())
    return next(x for x in scripts if not x.exists() and not x.with_suffix(".pt2").exists())


def _extract(
    run: ReferenceRun, nodes: Collection[Node], varying: set[Node]
) -> tuple[GraphModule, tuple[Tensor, ...]]:
    """Copies `nodes` into a module. Outside operands become inputs, or weights if constant."""
    root, graph, inside = torch.nn.Module(), Graph(), set(nodes)
    copies: dict[Node, Any] = {}
    inputs: list[Tensor] = []
    operands = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    for operand in sorted(operands, key=lambda x: x not in varying):
        copies[operand] = value = run.env[operand]
        if isinstance(value, Tensor) and operand in varying:
            copies[operand] = graph.placeholder(operand.name)
            inputs.append(value.detach().clone())
        elif isinstance(value, Tensor):
            root.register_buffer(f"fixed_{operand.name}", value.detach().clone())
            copies[operand] = graph.get_attr(f"fixed_{operand.name}")
        elif isinstance(value, torch.nn.Module):
            root.add_module(f"fixed_{operand.name}", value)
            copies[operand] = graph.get_attr(f"fixed_{operand.name}")
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    results = [
        x for x in nodes if isinstance(run.env[x], Tensor) and not inside.issuperset(x.users)
    ]
    graph.output([copies[node] for node in results])
    return GraphModule(root, graph), tuple(inputs)


def _goes_wrong(part: GraphModule, inputs: tuple[Tensor, ...], subject: Subject) -> bool:
    try:
        model = api.compile(part, inputs, decompositions=subject.options.decompositions)
        pairs = list(zip(leaves(model(*inputs)), leaves(part(*inputs)), strict=True))
    except IngotError:
        return False
    return any(error_of(ours, eager) > limit_for(eager.dtype) for ours, eager in pairs)
