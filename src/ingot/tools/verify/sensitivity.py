"""Estimates what each layer would lose in a lower precision, by rounding in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.capture.exported import Exported
from ingot.ir.hot.quantized import Rounding
from ingot.lower.origins import origin_of
from ingot.tools.verify.reference import ReferenceRun
from ingot.tools.verify.report import LayerLoss

aten = torch.ops.aten

# For each operator: the positions of its activations and weights, and the weights' channel axis.
_PRODUCTS: dict[Any, tuple[int | None, int, int]] = {
    **dict.fromkeys(
        (aten.linear, aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution), (0, 1, 0)
    ),
    **dict.fromkeys((aten.mm, aten.matmul), (0, 1, -1)),
    aten.addmm: (1, 2, -1),
    aten.embedding: (None, 0, 0),
}
_ROWWISE = (aten.linear, aten.mm, aten.matmul, aten.addmm)


def layer_losses(exported: Exported, inputs: Sequence[Tensor]) -> Iterator[LayerLoss]:
    try:
        run = ReferenceRun(exported, inputs, keep=True)
    except (RuntimeError, IndexError):  # The comparison has already reported this failure.
        return
    varying = run.varying()
    for node in run.graph.nodes:
        packet = getattr(node.target, "overloadpacket", None)
        if packet not in _PRODUCTS or node not in varying:
            continue
        activations, weights, channel = _PRODUCTS[packet]
        args, kwargs = run.fetch_args_kwargs_from_env(node)
        result = run.env[node]
        if node.args[weights] in varying or result.dtype is not torch.float32 or not result.any():
            continue
        errors = []
        for rounded in (_to_bfloat16, _to_int8):
            changed = list(args)
            changed[weights] = rounded(args[weights], [channel])
            if activations is not None:
                axis = -1 if packet in _ROWWISE else 1
                groups = args[activations].split(Rounding.BYTES_BY_64.group, axis)
                others = [x for x in range(groups[0].ndim) if x != axis % groups[0].ndim]
                changed[activations] = torch.cat([rounded(x, others) for x in groups], axis)
            function: Callable[..., Tensor] = node.target
            with torch.no_grad():
                errors.append(float((function(*changed, **kwargs) - result).norm() / result.norm()))
        origin = origin_of(node)
        yield LayerLoss(origin.module or origin.line, origin.operator, *errors)


def _to_bfloat16(tensor: Tensor, _: Sequence[int]) -> Tensor:
    return tensor.detach().bfloat16().float()


def _to_int8(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Rounds to symmetric int8 and back, with a scale for each index along `axes`."""
    shared = [axis for axis in range(tensor.ndim) if axis not in {x % tensor.ndim for x in axes}]
    scale = tensor.detach().abs().amax(shared, keepdim=True).clamp(min=1e-30) / 127
    return (tensor.detach() / scale).round() * scale
