"""Extends the trace of a call by its vector-Jacobian product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ingot.capture.exported import placeholders
from ingot.capture.flow import markers
from ingot.errors import UnsupportedError
from ingot.lower.origins import origin_of, user_path


@dataclass(frozen=True)
class VectorJacobian:
    """What to differentiate by: input ports, and then parameters by their paths in the model."""

    ports: tuple[int, ...]
    parameters: tuple[str, ...]

    def leaves(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [
            x.detach().requires_grad_() if at in self.ports else x for at, x in enumerate(inputs)
        ]

    def writable(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Copies the leaves, since a model may write to its input."""
        return [x.clone() if at in self.ports else x for at, x in enumerate(leaves)]

    def gradients(
        self, outputs: Sequence[Any], vectors: Sequence[Tensor], wanted: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """`vectors` has a cotangent for each floating-point output."""
        pairs = zip(filter(has_cotangent, outputs), vectors, strict=True)
        live = [(x, vector) for x, vector in pairs if x.requires_grad]
        if not (live and wanted):
            return list(map(torch.zeros_like, wanted))
        roots, given = zip(*live, strict=True)
        with torch.autograd.set_detect_anomaly(False):  # Anomaly detection reads tensor data.
            return torch.autograd.grad(roots, wanted, given, materialize_grads=True)


def marked_cotangents(outputs: Sequence[Any]) -> list[Tensor]:
    return [markers.COTANGENT(x.detach()) for x in outputs if has_cotangent(x)]


def cotangent_nodes(graph: torch.fx.Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=markers.COTANGENT))


def has_cotangent(output: object) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point()


def with_cotangents_as_inputs(module: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """Copies a trace, with a last placeholder for each cotangent. Also returns their examples."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    examples = []
    first = next(x for x in graph.nodes if x.op != "placeholder")
    marked = cotangent_nodes(graph)
    for node in marked:
        with graph.inserting_before(first):
            parameter = graph.placeholder(f"{node.name}_given")
        examples.append(parameter.meta.setdefault("val", node.meta["val"]))
        node.replace_all_uses_with(parameter)
    for node in marked:
        graph.erase_node(node)
    return GraphModule(module, graph), examples


def require_no_custom_function(
    program: ExportedProgram, product: VectorJacobian, inputs: Sequence[Node]
) -> None:
    """A program that the user exported has lost the `backward` of each `autograd.Function`."""
    reached = {inputs[port] for port in product.ports}
    reached.update(
        x for spec, x in placeholders(program) if user_path(spec.target or "") in product.parameters
    )
    for node in program.graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
            if _seems_custom_function(node):
                raise UnsupportedError(
                    f"export has dropped the backward of the autograd.Function at "
                    f"{origin_of(node).line}; pass the module itself"
                )


def _seems_custom_function(node: Node) -> bool:
    """Its `forward` is a frame that no module accounts for. If that returns an input, PyTorch
    inserts `x.view_as(x)`.
    """
    frames = node.meta.get("stack_trace") or ""
    is_deeper = frames.count(", in forward\n") > len(node.meta.get("nn_module_stack", {}))
    is_returned = node.target is torch.ops.aten.view_as.default and node.args[0] is node.args[1]
    return ".apply(" in frames and (is_deeper or is_returned)
