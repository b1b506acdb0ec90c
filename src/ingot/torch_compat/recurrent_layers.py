"""Traces recurrent layers under autograd as loops. In all versions, PyTorch would unroll them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from ingot.torch_compat.operators import AUTOGRAD, COMPOSITE, aten
from ingot.torch_compat.patches import Patches
from ingot.torch_compat.recurrence import RECURRENCE
from ingot.torch_compat.tensors import is_fake
from ingot.torch_compat.tracers import is_traced_below_autograd

RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)

_check: Callable[..., None] = torch._check


@contextlib.contextmanager
def differentiable_loops() -> Iterator[None]:
    with Patches() as patch:
        for operator in RECURRENT:
            for key in {AUTOGRAD, COMPOSITE} & operator.py_kernels.keys():
                kernel = functools.partial(_choose, operator, operator.py_kernels[key])
                patch.kernel(operator, key, kernel)
        yield


def needs_more_than_shapes(arguments: Sequence[Any]) -> bool:
    """Whether autograd or a tracer records what a layer's kernel calls, and not the layer."""
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor))
    has_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return has_gradients or is_traced_below_autograd() or _is_transformed()


def _is_transformed() -> bool:
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or torch._C._are_functorch_transforms_active()


def _choose(operator: OpOverload, original: Callable[..., Any], *arguments: Any) -> Any:
    sequence = arguments[0]
    # The operator has no rules for transforms or autocast, and on a GPU it would not be compiled.
    is_plain = sequence.is_cpu and sequence.is_floating_point() and not _is_transformed()
    is_plain = is_plain and is_fake(sequence) and not torch.is_autocast_enabled("cpu")
    if not is_plain or not needs_more_than_shapes(arguments):
        return original(*arguments)
    return _layers(operator.overloadpacket.__name__, *arguments)


def _layers(
    kind: str,
    sequence: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [initial] if isinstance(initial, Tensor) else initial
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    directions, finals = 2 if bidirectional else 1, []
    _check(sequence.shape[0] > 0, lambda: "a recurrent layer needs a step")
    for state in states:
        _check(state.shape[0] == layers * directions, lambda: "the state has wrong layers")
        _check(state.shape[1] == sequence.shape[1], lambda: "the state has another batch size")
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        if layer and training and dropout:
            sequence = torch.dropout(sequence, dropout, True)
        outputs = []
        for slot in range(layer * directions, (layer + 1) * directions):
            own, is_reversed = weights[slot * count : (slot + 1) * count], slot % directions == 1
            source = sequence.flip(0) if is_reversed else sequence
            steps = _direction(kind, source, [x[slot] for x in states], own, has_biases)
            outputs.append(steps[0].flip(0) if is_reversed else steps[0])
            finals.append([x[-1] for x in steps])
        sequence = torch.cat(outputs, 2)
    last = (torch.stack(parts) for parts in zip(*finals, strict=True))
    return sequence.transpose(0, 1) if batch_first else sequence, *last


def _direction(
    kind: str, source: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> Sequence[Tensor]:
    """Returns each part of the state, at every step."""
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    # A dense copy spares `linear` its tests of strides, which would guard the sizes.
    source = source.clone(memory_format=torch.contiguous_format)
    inputs = functional.linear(source, weights[0], input_bias)
    cell = state[1] if kind == "lstm" else inputs.new_empty((inputs.shape[1], 0))
    steps: Sequence[Tensor] = RECURRENCE(
        kind, inputs, state[0], cell, weights[1], hidden_bias, projection
    )
    return steps[: len(state)]
