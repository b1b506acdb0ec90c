"""Finds the nodes that must be left to PyTorch, without trying to import them."""

import operator
from collections.abc import Container, Iterator, Mapping

import torch
from torch.fx import GraphModule, Node

from ingot._jit.partition import device_of, tensors_of
from ingot._jit.vendor import BY_PYTORCH
from ingot.backends.gpu.drivers.driver import UnavailableError
from ingot.ir.dtypes import MAX_RANK
from ingot.lower.control_flow import HIGHER_ORDER
from ingot.lower.devices import gpu_of
from ingot.lower.lowering import RefusedError
from ingot.lower.origins import operator_name
from ingot.lower.tensors import dtype_of

_STREAMS = "it uses streams or events, whose order fusing would change; do that outside it"


def unusable_devices(module: GraphModule) -> dict[torch.device, str]:
    """Returns the devices on which Ingot can run nothing of this graph, with the reasons."""
    devices = {x.device for x in tensors_of(module.graph.nodes)}
    unavailable = {device: why for device in devices if (why := _why_unavailable(device))}
    if any(getattr(x.target, "namespace", None) == "streams" for x in module.graph.nodes):
        return dict.fromkeys(devices, _STREAMS) | unavailable
    return unavailable


def excluded_nodes(
    module: GraphModule, unusable: Mapping[torch.device, str], torch_executed: Container[object]
) -> Iterator[tuple[Node, str]]:
    has_gpu = any(not x.is_cpu for x in tensors_of(module.graph.nodes))
    for node in module.graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        tensors = tensors_of([node, *node.all_input_nodes])
        reasons = (unusable.get(x.device) or _why_unsupported(x) for x in tensors)
        if node.target in torch_executed:
            yield node, "it is in torch_executed_ops"
        elif reason := next(filter(None, reasons), None):
            yield node, reason
        elif has_gpu and _is_host_work(node):
            yield node, BY_PYTORCH
        elif _is_control_flow(node) and gpu_of(device_of(node)):
            yield node, "control flow would have to wait for the GPU; use torch.where"


def _why_unavailable(device: torch.device) -> str | None:
    try:
        gpu_of(device)
    except UnavailableError as error:
        return str(error)
    return None


def _is_host_work(node: Node) -> bool:
    """Whether a node copies between devices, or computes a CPU scalar in a GPU's graph."""
    results, device = tensors_of([node]), device_of(node)
    foreign = (x for x in tensors_of(node.all_input_nodes) if x.device != device)
    is_scalar = bool(results) and all(x.is_cpu and not x.ndim for x in results)
    return is_scalar or any(x.ndim or not x.is_cpu for x in foreign)


def _is_control_flow(node: Node) -> bool:
    is_higher_order = getattr(node.target, "namespace", None) == "higher_order"
    return is_higher_order and operator_name(node) in HIGHER_ORDER


def _why_unsupported(example: torch.Tensor) -> str | None:
    if example.layout is not torch.strided or example.is_nested:
        return "only dense tensors are supported; use to_dense() or padding"
    if example.ndim >= MAX_RANK:
        return f"a tensor has {example.ndim} axes, more than the {MAX_RANK - 1} that Ingot takes"
    try:
        dtype_of(example.dtype.to_real())
    except RefusedError as error:
        return str(error)
    return None
