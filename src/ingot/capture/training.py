"""Notices a model that was left in training mode, where that changes its results."""

from collections.abc import Iterable

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot.errors import warn_user
from ingot.lower.arguments import BoundCall
from ingot.lower.lowering import OpOverload

TRAINING_FLAGS = ("train", "training", "use_input_stats")
_NEEDED = ("p", "dropout", "dropout_p", "running_mean")
"""Training mode has no effect on an operator if one of these arguments is 0 or None."""


def training_effects(program: ExportedProgram) -> frozenset[str]:
    """What the program does only because it is in training mode, in words."""
    graphs = (x.graph for x in program.graph_module.modules() if isinstance(x, GraphModule))
    return frozenset(filter(None, (_effect(node) for graph in graphs for node in graph.nodes)))


def _effect(node: Node) -> str | None:
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return None
    names = (parameter.name for parameter in torch_compat.parameters(target))
    given = dict(zip(names, BoundCall.bind(target, node.args, node.kwargs).arguments, strict=True))
    trains = "dropout_p" in given or any(given.get(flag) for flag in TRAINING_FLAGS)
    if not trains or "no_stats" in str(target) or not all(given.get(x, True) for x in _NEEDED):
        return None
    return "normalize by each input's statistics" if "running_mean" in given else "add random noise"


def warn_of_training(effects: Iterable[str]) -> None:
    if found := sorted(set(effects)):
        warn_user(
            f"the model is in training mode, so the compiled model will {' and '.join(found)}; "
            "for inference, call eval() before you compile, trace or export it"
        )
