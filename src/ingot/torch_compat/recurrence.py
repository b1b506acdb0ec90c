"""The loop of one direction of a recurrent layer as a differentiable operator, and its backward.

Only what depends on the previous step is inside the two operators. The rest, such as the gradients
of the weights, is ordinary operators on all steps at once. The Python loops here are what PyTorch
runs if it is left with them; `lower` has the compiled ones.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from ingot.torch_compat.tensors import is_in_backward

_NAMESPACE = "ingot_layers"
_LIBRARY = torch.library.Library(_NAMESPACE, "DEF")  # type: ignore[no-untyped-call]


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_LIBRARY)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _stacked(steps: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.stack(parts) for parts in zip(*steps, strict=True)]


def _lstm_gates(inputs: Tensor, recurrents: Tensor) -> tuple[Tensor, ...]:
    admit, keep, candidate, emit = (inputs + recurrents).chunk(4, -1)
    return admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()


def _gru_gates(inputs: Tensor, recurrents: Tensor) -> tuple[Tensor, ...]:
    x, h = inputs.chunk(3, -1), recurrents.chunk(3, -1)
    reset = (x[0] + h[0]).sigmoid()
    return reset, (x[1] + h[1]).sigmoid(), (x[2] + reset * h[2]).tanh()


def _lstm(x: Tensor, recurrent: Tensor, _: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    admit, keep, candidate, emit = _lstm_gates(x, recurrent)
    cell = keep * cell + admit * candidate
    return emit * cell.tanh(), cell


def _gru(x: Tensor, recurrent: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    _, keep, candidate = _gru_gates(x, recurrent)
    return ((hidden - candidate) * keep + candidate,)


Cell: TypeAlias = Callable[..., tuple[Tensor, ...]]
"""Computes the next state from the projected input, the projected hidden value, and the state."""
CELLS: Mapping[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, recurrent, _: ((x + recurrent).tanh(),),
    "rnn_relu": lambda x, recurrent, _: ((x + recurrent).relu(),),
}


def _forward_steps(
    kind: str,
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
) -> tuple[Tensor, ...]:
    steps = []
    for x in inputs:
        recurrent = functional.linear(hidden, weight, bias)
        state = (hidden, cell) if kind == "lstm" else (hidden,)
        hidden, *rest = CELLS[kind](x, recurrent, *state)
        cell = rest[0] if rest else cell
        hidden = hidden if projection is None else functional.linear(hidden, projection)
        steps.append((hidden, cell, recurrent))
    return tuple(_stacked(steps))


def _forward_shapes(
    kind: str, inputs: Tensor, hidden: Tensor, cell: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty((*inputs.shape[:2], x.shape[-1])) for x in (hidden, cell, inputs))


RECURRENCE = _define(
    "recurrence(str kind, Tensor inputs, Tensor hidden, Tensor cell, Tensor weight, Tensor? bias,"
    " Tensor? projection) -> (Tensor hiddens, Tensor cells, Tensor recurrents)",
    _forward_steps,
    _forward_shapes,
)
"""`inputs` are already projected, and have the axes step, batch and gate. The results are each
step's state and its product with `weight`. Except in an LSTM, the cell has no columns."""


def _backward_steps(
    to_hiddens: Tensor,
    to_cells: Tensor | None,
    leaks: Tensor | None,
    keeps: Tensor | None,
    slopes: Tensor,
    weight: Tensor,
    projection: Tensor | None,
) -> tuple[Tensor, ...]:
    hidden: Any = 0
    cell: Any = 0
    steps = []
    for at in reversed(range(len(slopes))):
        total = hidden + to_hiddens[at]
        inner = total if projection is None else total @ projection
        cell = cell + (inner if leaks is None else inner * leaks[at])
        cell = cell if to_cells is None else cell + to_cells[at]
        sources = [cell] * (slopes.shape[2] // cell.shape[1])
        gates = torch.cat(sources if leaks is None else [*sources[1:], inner], 1) * slopes[at]
        steps.append((gates, total, cell))
        hidden, cell = gates @ weight, 0 if keeps is None else cell * keeps[at]
    return tuple(_stacked(steps[::-1]))


def _backward_shapes(to_hiddens: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, slopes, _, projection = rest
    widths = (
        slopes.shape,
        to_hiddens.shape,
        (to_hiddens if projection is None else projection).shape,
    )
    return tuple(slopes.new_empty((*slopes.shape[:2], each[-1])) for each in widths)


RECURRENCE_BACKWARD = _define(
    "recurrence_backward(Tensor to_hiddens, Tensor? to_cells, Tensor? leaks, Tensor? keeps,"
    " Tensor slopes, Tensor weight, Tensor? projection)"
    " -> (Tensor gates, Tensor hiddens, Tensor cells)",
    _backward_steps,
    _backward_shapes,
)
"""Gives each step's whole gradient of its recurrent product, its output and its cell.

That is one linear recurrence for all kinds. The output's gradient `leaks` into the cell's, a part
of which the previous step `keeps`, and which times `slopes` is that of the gates. Without `leaks`
all of it goes there, as if the output were the cell. With them, the last gate bypasses the cell.
"""


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.kind = inputs[0]
    ctx.save_for_backward(*inputs[1:], *output)
    ctx.mark_non_differentiable(output[2])


def _previous(first: Tensor, steps: Tensor) -> Tensor:
    """Slicing `steps` first would make a size one less than the length, and so a guard on that."""
    return torch.cat([first[None], steps])[:-1]


def _summed_products(left: Tensor, right: Tensor) -> Tensor:
    return left.flatten(0, 1).t() @ right.flatten(0, 1)


def _differentiate(ctx: Any, to_hiddens: Tensor, to_cells: Tensor, _: Tensor) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():  # Unpacking a fake result would show a mode its storage.
        saved = ctx.saved_tensors
    inputs, hidden, cell, weight, bias, projection, hiddens, cells, recurrents = saved
    before, loop = _previous(hidden, hiddens), RECURRENCE_BACKWARD
    if torch.is_grad_enabled() and is_in_backward():
        # This will be differentiated in its turn, which takes unrolled steps and a fixed length.
        recurrents, loop = functional.linear(before, weight, bias), _backward_steps
    to_cell = to_projection = None
    if ctx.kind == "lstm":
        admit, keep, candidate, emit = _lstm_gates(inputs, recurrents)
        squashed = cells.tanh()
        slopes = [
            candidate * admit * (1 - admit),
            _previous(cell, cells) * keep * (1 - keep),
            admit * (1 - candidate * candidate),
            squashed * emit * (1 - emit),
        ]
        factors = emit * (1 - squashed * squashed), keep, torch.cat(slopes, 2)
        gates, outputs, through = loop(to_hiddens, to_cells, *factors, weight, projection)
        to_inputs, to_hidden, to_cell = gates, gates[0] @ weight, through[0] * keep[0]
        if projection is not None:
            to_projection = _summed_products(outputs, emit * squashed)
    elif ctx.kind == "gru":
        reset, keep, candidate = _gru_gates(inputs, recurrents)
        fresh = (1 - keep) * (1 - candidate * candidate)
        slopes = [
            fresh * recurrents.chunk(3, 2)[2] * reset * (1 - reset),
            (before - candidate) * keep * (1 - keep),
            fresh * reset,
        ]
        gates, _, through = loop(to_hiddens, None, None, keep, torch.cat(slopes, 2), weight, None)
        to_inputs = torch.cat([*gates.chunk(3, 2)[:2], through * fresh], 2)
        to_hidden = gates[0] @ weight + through[0] * keep[0]
    else:
        is_tanh = ctx.kind == "rnn_tanh"
        slope = 1 - hiddens * hiddens if is_tanh else (~(hiddens <= 0)).to(hiddens.dtype)
        gates, _, _ = loop(to_hiddens, None, None, None, slope, weight, None)
        to_inputs, to_hidden = gates, gates[0] @ weight
    to_bias = None if bias is None else gates.sum((0, 1))
    to_weight = _summed_products(gates, before)
    return None, to_inputs, to_hidden, to_cell, to_weight, to_bias, to_projection


torch.library.register_autograd(RECURRENCE, _differentiate, setup_context=_save, lib=_LIBRARY)
