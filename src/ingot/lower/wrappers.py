"""Unwraps the calls that functionalization has wrapped: those with effects or that mutate."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ingot import torch_compat
from ingot.lower.arguments import BoundCall
from ingot.lower.lowering import OpOverload, RefusedError


@dataclass(frozen=True)
class Wrapped:
    """A wrapped call. Its node returns the tokens, the results, and then the mutated tensors."""

    call: BoundCall
    tokens: tuple[Any, ...] = ()


def wrapped_call(node: Node) -> Wrapped | None:
    match getattr(node.target, "__name__", ""), node.args:
        case "with_effects", (token, OpOverload() as operator, *arguments):
            return Wrapped(BoundCall.bind(operator, arguments, node.kwargs), (token,))
        case "auto_functionalized", (OpOverload() as operator,):
            return Wrapped(BoundCall.bind(operator, (), node.kwargs))
        case "auto_functionalized_v2", (OpOverload() as operator,):
            return Wrapped(BoundCall.bind(operator, (), _with_whole_bases(dict(node.kwargs))))
    return None


def _with_whole_bases(keywords: dict[str, Any]) -> dict[str, Any]:
    """Passes the base of each mutated argument directly. Version 2 lists bases and views apart."""
    bases, positions = torch_compat.mutated_bases(keywords)
    if list(positions.values()) != list(range(len(bases))):
        raise RefusedError(
            "it writes to a view or a list, in a program that was decomposed before Ingot saw it; "
            "pass the program as torch.export made it"
        )
    return keywords | {name: bases[position] for name, position in positions.items()}
