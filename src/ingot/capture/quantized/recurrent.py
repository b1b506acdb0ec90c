"""Dynamically quantized recurrent layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ingot.capture.quantized.values import REMEDY, PackedCell, PackedWeights
from ingot.errors import UnsupportedError
from ingot.torch_compat.recurrence import Cell


def one_step(
    cell: Cell, x: Tensor, state: Any, from_input: PackedWeights, from_hidden: PackedWeights
) -> Any:
    """The packed weights hold the biases too."""
    parts = [state] if isinstance(state, Tensor) else state
    projected = from_input.dynamic_linear(x, reduce_range=True)
    result = cell(projected, from_hidden.dynamic_linear(parts[0], reduce_range=True), *parts)
    return result[0] if isinstance(state, Tensor) else result


def layers(cell: Cell, x: Tensor, state: Any, *rest: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of `quantized_lstm`. It drops nothing out, since no kernel trains."""
    if not isinstance(rest[0][0], PackedCell):
        raise UnsupportedError(f"a quantized recurrent layer gets a packed sequence; {REMEDY}")
    weights, _, count, dropout, is_training, is_bidirectional, is_batch_first = rest[:7]
    if is_training and dropout and count > 1:
        raise UnsupportedError("a quantized recurrent layer has dropout; call .eval() on the model")
    parts = [state] if isinstance(state, Tensor) else state
    x, directions, last = x.transpose(0, int(is_batch_first)), 1 + is_bidirectional, []
    for first in range(0, count * directions, directions):
        outputs = []
        for at in range(first, first + directions):
            backward = [0] if at > first else []
            initial = tuple(part[at] for part in parts)
            steps, final = _direction(cell, x.flip(backward), initial, weights[at])
            outputs.append(steps.flip(backward))
            last.append(final)
        x = torch.cat(outputs, -1)
    return x.transpose(0, int(is_batch_first)), *map(torch.stack, zip(*last, strict=True))


def _direction(
    cell: Cell, x: Tensor, state: tuple[Tensor, ...], weights: PackedCell
) -> tuple[Tensor, Sequence[Tensor]]:
    """As in PyTorch, the inputs of all steps share one grid."""
    own = weights.from_hidden

    def step(*tensors: Tensor) -> list[Tensor]:
        before, (projected, *captured) = tensors[: len(state)], tensors[len(state) :]
        rounded = own.rounded_input(before[0], weights.reduces_range)
        after = cell(projected, functional.linear(rounded, *captured), *before)
        return [*after, after[0].clone()]

    projected = weights.from_input.dynamic_linear(x, weights.reduces_range)
    initial = [part.clone(memory_format=torch.contiguous_format) for part in state]
    # A scan takes only traced tensors, which these become by being copied.
    captured = tuple(x.clone() for x in (own.weight(), own.bias) if x is not None)
    *last, steps = torch.ops.higher_order.scan(step, initial, [projected], captured)
    return steps, last
