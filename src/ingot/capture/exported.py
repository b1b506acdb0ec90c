"""An entry point as a functional ATen graph, with the metadata that the importer needs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from ingot.capture import structure
from ingot.capture.interface import Arguments
from ingot.capture.sizes.dynamic import Axis, Dims
from ingot.capture.structure import Structure
from ingot.lower.objects import custom_object
from ingot.lower.tensors import tensors_of

if TYPE_CHECKING:
    from ingot.capture.products import VectorJacobian

FixedSizes: TypeAlias = frozenset[tuple[Axis, int]]
"""The dynamic axes that a specialization fixes, each with its size."""


@dataclass(frozen=True, eq=False)
class Storage:
    """The tensor that holds one variable of the model's Python state, with its initial value."""

    name: str
    tensor: Tensor


@dataclass(frozen=True)
class Transition:
    """What a call does to the model's Python state in one phase."""

    reads: Mapping[str, Storage] = field(default_factory=dict)
    """The variables that the call reads, by their names among the program's buffers."""
    writes: tuple[Storage | None, ...] = ()
    """Where each of the program's trailing outputs is stored; None if it is unchanged."""
    phase: Storage | None = None
    """Holds the number of the current phase, if there are several."""
    next_phase: int = 0


@dataclass(frozen=True, eq=False)
class Exported:
    program: ExportedProgram
    """Functional: the new values of mutated inputs and buffers are among its outputs."""
    arguments: Arguments
    result: Structure
    is_port: tuple[bool, ...]
    """For each user output of the program, whether it is a leaf of `result`."""
    dims: Dims
    guards: tuple[str, ...]
    guard_paths: tuple[structure.Path, ...]
    """The path by which `guards` refer to each input port."""
    ranges: Mapping[Any, Any]
    """The range of each sympy symbol."""
    answers: tuple[Any, ...] = ()
    """The sympy conditions on sizes that the model saw as true. See `answers_about_sizes`."""
    transition: Transition = Transition()
    phases: Callable[[FixedSizes], list["Exported"]] | None = None
    """Traces the source with these sizes fixed, once for each phase of its state."""
    is_adopted: bool = False
    """Whether the user exported the program, so that `dims` can only narrow its ranges."""
    examples: tuple[Any, ...] | None = None
    """One for each input port. A saved program may have none."""
    call: Callable[..., tuple[Any, ...]] | None = None
    """Runs the source eagerly, from flat inputs to flat outputs. None for an adopted program."""
    training: frozenset[str] = frozenset()
    """What the model does only because it was left in training mode, in words."""
    reshaped_and_written: frozenset[int] = frozenset()
    """The input ports whose copies were written, where other strides might have given views."""
    omissions: tuple[str, ...] = ()
    """Warnings about what the user may expect of the source and does not get."""
    with_product: Callable[["VectorJacobian"], "Exported"] | None = None
    """Traces the same call again. Its last outputs are then the cotangents and the gradients."""


def placeholders(program: ExportedProgram) -> list[tuple[InputSpec, Node]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(program.graph_signature.input_specs, nodes, strict=True))


def user_inputs(program: ExportedProgram) -> list[Node]:
    return [node for spec, node in placeholders(program) if spec.kind is InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    pairs = zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    )
    return [output for spec, output in pairs if spec.kind is OutputKind.USER_OUTPUT]


def input_tensors(program: ExportedProgram) -> list[Tensor]:
    """A fake tensor for each input port."""
    return list(map(example_of, input_nodes(program)))


def input_nodes(program: ExportedProgram) -> list[Node]:
    return [x for x in user_inputs(program) if isinstance(example_of(x), Tensor)]


def example_of(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def program_arguments(exported: Exported, inputs: Sequence[Tensor]) -> list[Any]:
    """The arguments of the program's graph. Custom objects are copied, since a run mutates them."""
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
