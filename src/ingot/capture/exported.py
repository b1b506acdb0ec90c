"""An entry point as a functional ATen graph, with all else that importing it takes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node

from ingot.capture import structure
from ingot.capture.interface import Arguments
from ingot.capture.sizes.dynamic import Axis, Dims
from ingot.capture.structure import Structure
from ingot.lower.diagnostics import Problem
from ingot.lower.objects import custom_object
from ingot.lower.tensors import tensors_of

FixedSizes: TypeAlias = frozenset[tuple[Axis, int]]
"""Dynamic axes, each with the one size that a specialization has for it."""


@dataclass(frozen=True, eq=False)
class Storage:
    """Where a compiled model keeps a variable of the Python's state, with its first value."""

    name: str
    tensor: Tensor


@dataclass(frozen=True)
class Transition:
    """What a call does to the Python's state, in one of the phases that this goes through."""

    reads: Mapping[str, Storage] = field(default_factory=dict)
    """By their names among the program's buffers."""
    writes: tuple[Storage | None, ...] = ()
    """Where each of the program's last outputs goes; None if it is there already."""
    phase: Storage | None = None
    """Holds the number of the current phase, if there are several."""
    next_phase: int = 0


@dataclass(frozen=True, eq=False)
class Exported:
    program: ExportedProgram
    """It mutates nothing: new values of inputs and buffers are among its results."""
    arguments: Arguments
    result: Structure
    is_port: tuple[bool, ...]
    """For each of the program's own outputs, whether it is a leaf of `result`."""
    dims: Dims
    guards: tuple[str, ...]
    guard_paths: tuple[structure.Path, ...]
    """What the guards call each input port."""
    ranges: Mapping[Any, Any]
    """The range of each sympy symbol."""
    answers: tuple[Any, ...] = ()
    """What the model was told of its sizes, in sympy. PyTorch guards none that hold from 2 up."""
    transition: Transition = Transition()
    phases: Callable[[FixedSizes], list["Exported"]] | None = None
    """Traces the source for these sizes, in each phase of its state."""
    is_adopted: bool = False
    """Whether the user exported it, so that `dims` can only narrow its ranges."""
    examples: tuple[Any, ...] | None = None
    """One for each input port. A saved program may have none."""
    call: Callable[..., tuple[Any, ...]] | None = None
    """The source itself, from flat inputs to flat outputs, unless that was a program."""
    training: frozenset[str] = frozenset()
    """What it does only because it was left in training mode."""
    omissions: tuple[str, ...] = ()
    """What the user may expect of the source and does not get, each with its reason."""
    lost_gradients: Mapping[str, Problem] = field(default_factory=dict)
    """By the name of a placeholder, why `program` would give it another gradient than eager."""


def placeholders(program: ExportedProgram) -> list[tuple[InputSpec, Node]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(program.graph_signature.input_specs, nodes, strict=True))


def user_inputs(program: ExportedProgram) -> list[Node]:
    return [node for spec, node in placeholders(program) if spec.kind is InputKind.USER_INPUT]


def input_tensors(program: ExportedProgram) -> list[Tensor]:
    """A fake tensor for each input port."""
    return list(map(example_of, input_nodes(program)))


def input_nodes(program: ExportedProgram) -> list[Node]:
    return [x for x in user_inputs(program) if isinstance(example_of(x), Tensor)]


def example_of(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def program_arguments(exported: Exported, inputs: Sequence[Tensor]) -> list[Any]:
    """What its graph takes. Objects are copies, since a run changes them."""
    tensors, remaining = tensors_of(exported.program), iter(inputs)

    def argument(spec: InputSpec, node: Node) -> Any:
        if spec.kind is InputKind.TOKEN:
            return torch.empty(0)
        if spec.kind is not InputKind.USER_INPUT and spec.target:
            held = tensors[spec.target]
            return copy.deepcopy(custom) if (custom := custom_object(held)) else held
        example = node.meta.get("val")
        return next(remaining) if isinstance(example, Tensor) else example

    return [argument(*x) for x in placeholders(exported.program)]
