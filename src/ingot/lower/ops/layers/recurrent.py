"""Recurrent layers, as loops. The inputs of all steps are projected in one GEMM before the loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import Value
from ingot.ir.primitives import Gather, Scan, Scatter
from ingot.ir.sizes import Size, Symbol
from ingot.lower.lowering import Context, DeclinedError, Lowered, Lowering, RefusedError, Table
from ingot.lower.ops.common import along_axis, arange, check, demand_at_most, operand, rounded
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.movement.views import flip, swap
from ingot.lower.ops.terms import Term, compute_dtype

Cell: TypeAlias = Callable[..., Sequence[Term]]
"""Computes the next state from the projected input, the projected hidden value, and the state."""

_ONEDNN_LSTM = 2
"""The `mode` of `mkldnn_rnn_layer` that means an LSTM."""


@dataclass(frozen=True)
class _Weights:
    """The parameters of one direction of one layer."""

    from_input: Value
    from_hidden: Value
    input_bias: Value | None
    hidden_bias: Value | None
    projection: Value | None

    @staticmethod
    def of(params: Sequence[Value], has_biases: bool) -> "_Weights":
        biases = params[2:4] if has_biases else (None, None)
        projection = params[-1] if len(params) % 2 else None
        return _Weights(params[0], params[1], biases[0], biases[1], projection)


_Direction: TypeAlias = Callable[
    [Term, Sequence[Value], _Weights, bool], tuple[Value, Sequence[Value]]
]
"""Runs a sequence from a state, maybe backward. Returns each step's output, and the last state."""


def _linear(x: Term, weight: Value, bias: Value | None = None) -> Term:
    product = matmul(x, swap(x.builder, weight, 0, 1))
    return product + Term(x.builder, bias).cast(x.dtype) if bias else product


def _gates(x: Term, count: int) -> list[Term]:
    width = x.shape[1] // count
    return [Term(x.builder, x.builder.slice(x.value, 1, n * width, width)) for n in range(count)]


def _gru(from_input: Term, from_hidden: Term, hidden: Term) -> Sequence[Term]:
    x, h = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, update = ((x[gate] + h[gate]).map("sigmoid") for gate in (0, 1))
    candidate = (x[2] + reset * h[2]).map("tanh")
    return [(hidden - candidate) * update + candidate]


def _lstm(from_input: Term, from_hidden: Term, hidden: Term, cell: Term) -> Sequence[Term]:
    input_gate, forget, candidate, output_gate = _gates(from_hidden + from_input, 4)
    cell = forget.map("sigmoid") * cell + input_gate.map("sigmoid") * candidate.map("tanh")
    return [output_gate.map("sigmoid") * cell.map("tanh"), cell]


def _tanh(from_input: Term, from_hidden: Term, hidden: Term) -> Sequence[Term]:
    return [(from_hidden + from_input).map("tanh")]


def _relu(from_input: Term, from_hidden: Term, hidden: Term) -> Sequence[Term]:
    return [(from_hidden + from_input).clamp(low=0)]


def _one_step(cell: Cell) -> Lowering:
    def lower(
        context: Context,
        source: Value,
        initial: Value | Sequence[Value],
        from_input: Value,
        from_hidden: Value,
        input_bias: Value | None,
        hidden_bias: Value | None,
    ) -> Lowered:
        state = [operand(context, x) for x in _listed(initial)]
        projected = _linear(operand(context, source), from_input, input_bias)
        recurrent = _linear(state[0], from_hidden, hidden_bias)
        return rounded(context, *cell(projected, recurrent, *state))

    return lower


def _listed(state: Value | Sequence[Value]) -> Sequence[Value]:
    return [state] if isinstance(state, Value) else state


def _advance(
    cell: Cell, from_input: Term, state: Sequence[Value], weights: _Weights
) -> list[Value]:
    """The state after one step. Its first part is the step's output."""
    terms = [Term(from_input.builder, value) for value in state]
    from_hidden = _linear(terms[0], weights.from_hidden, weights.hidden_bias)
    hidden, *rest = cell(from_input, from_hidden, *terms)
    if weights.projection:
        hidden = _linear(hidden, weights.projection)
    return [term.value for term in (hidden, *rest)]


def _padded_direction(
    cell: Cell, time: int, sequence: Term, initial: Sequence[Value], weights: _Weights, back: bool
) -> tuple[Value, Sequence[Value]]:
    """A `_Direction` over a batch whose steps lie along the axis `time`."""
    builder, length = sequence.builder, sequence.shape[time]
    projected = _linear(sequence, weights.from_input, weights.input_bias).value

    def step(body: Builder, counter: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        from_input = body.select(projected, time, length - 1 - counter if back else counter)
        state = _advance(cell, Term(body, from_input), carried, weights)
        return [*state, state[0]]

    *last, steps = builder.loop(length, initial, step)
    return swap(builder, flip(builder, steps, [0] if back else []), 0, time), last


@dataclass(frozen=True)
class _Packing:
    """Where the steps of a packed sequence lie among its rows."""

    counts: Value
    """For each step, the number of sequences that have it. Those are the first of the batch."""
    starts: Value
    """For each step, its first row."""
    steps: Term
    """For each row, its step."""
    members: Term
    """For each row, its sequence."""

    @staticmethod
    def of(counts: Term, rows: Size, batch: Size) -> "_Packing":
        builder, (length,) = counts.builder, counts.shape
        every_step, every_row = (arange(builder, x, DType.int64) for x in (length, rows))
        # A PackedSequence may be an input, so none of this can be taken on trust.
        earlier = _rows(counts, (every_step - 1).clamp(low=0))
        check((counts > 0) & (counts <= earlier), "batch_sizes must be in decreasing order")
        check(counts.reduce("max", [0]).equals(batch), "the state has another batch size")
        check(counts.reduce("add", [0]).equals(rows), "batch_sizes must add up to the packed rows")
        starts = Term(builder, builder.apply(Scan(COMBINERS["add"], 0), counts.value)) - counts
        nothing = builder.full((rows,), 0, DType.int64)
        marks = builder.apply(Scatter((None,), False), nothing, every_step.value, starts.value)
        steps = Term(builder, builder.apply(Scan(COMBINERS["max"], 0), marks))
        return _Packing(counts.value, starts.value, steps, every_row - _rows(starts, steps))


def _rows(source: Term, *places: Term) -> Term:
    """Indexes the first axes of `source`, each by a vector."""
    builder, rest = places[0].builder, source.shape[len(places) :]
    shape = (*places[0].shape, *rest)
    indices = (along_axis(builder, x.value, 0, shape) for x in places)
    gather = Gather((*[None] * len(places), *indexing.axes(shape)[1:]), wraps=False)
    return Term(builder, builder.apply(gather, source.value, *indices))


def _packed_direction(
    cell: Cell,
    packing: _Packing,
    sequence: Term,
    initial: Sequence[Value],
    weights: _Weights,
    back: bool,
) -> tuple[Value, Sequence[Value]]:
    """A `_Direction` over a packed sequence. A step computes only the sequences that have it."""
    builder, (length,), batch = sequence.builder, packing.counts.shape, initial[0].shape[0]
    projected = _linear(sequence, weights.from_input, weights.input_bias)

    def step(body: Builder, counter: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        at = length - 1 - counter if back else counter
        count = body.measure(body.select(packing.counts, 0, at), batch)
        rows = arange(body, count, DType.int64) + Term(body, body.select(packing.starts, 0, at))
        active = [body.slice(x, 0, 0, count) for x in carried]
        advanced = _advance(cell, _rows(projected, rows), active, weights)
        state = [
            body.concat([new, body.slice(old, 0, count, batch - count)], 0)
            for new, old in zip(advanced, carried, strict=True)
        ]
        return [*state, state[0]]

    *last, outputs = builder.loop(length, initial, step)
    rounds = packing.steps.lift(length - 1) - packing.steps if back else packing.steps
    return _rows(Term(builder, outputs), rounds, packing.members).value, last


def _stack(
    context: Context,
    direction: _Direction,
    source: Value,
    states: Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> Lowered:
    """Runs each direction of each layer."""
    if dropout and training and layers > 1:
        # PyTorch's decomposition would leave the dropout out.
        raise RefusedError("its dropout is random; call .eval() on the model")
    builder, directions = context.builder, 2 if bidirectional else 1
    per_slot = len(params) // (layers * directions)
    sequence, finals = operand(context, source), []
    for layer in range(layers):
        outputs = []
        for slot in range(layer * directions, (layer + 1) * directions):
            weights = _Weights.of(params[slot * per_slot : (slot + 1) * per_slot], has_biases)
            first = [builder.select(state, 0, slot) for state in states]
            output, last = direction(sequence, first, weights, slot % directions == 1)
            outputs.append(output)
            finals.append([builder.reshape(x, (1, *x.shape)) for x in last])
        sequence = Term(builder, builder.concat(outputs, source.rank - 1))
    stacked = (Term(builder, builder.concat(parts, 0)) for parts in zip(*finals, strict=True))
    return rounded(context, sequence, *stacked)


def _states(context: Context, initial: Value | Sequence[Value], batch: Size) -> list[Value]:
    return [
        context.builder.broadcast(operand(context, x).value, (x.shape[0], batch, x.shape[2]))
        for x in _listed(initial)
    ]


def _padded_layers(cell: Cell) -> Lowering:
    def lower(
        context: Context, source: Value, initial: Value | Sequence[Value], *rest: Any
    ) -> Lowered:
        *settings, batch_first = rest
        builder, time = context.builder, int(batch_first)
        demand_at_most(builder, 1, source.shape[time], "a recurrent layer needs a step")
        states = _states(context, initial, source.shape[1 - time])
        direction = functools.partial(_padded_direction, cell, time)
        return _stack(context, direction, source, states, *settings)

    return lower


def _packed_layers(cell: Cell) -> Lowering:
    def lower(
        context: Context, data: Value, counts: Value, initial: Value | Sequence[Value], *rest: Any
    ) -> Lowered:
        builder, batch = context.builder, _listed(initial)[0].shape[1]
        demand_at_most(builder, 1, counts.shape[0], "a recurrent layer needs a step")
        states = _states(context, initial, batch)
        packing = _Packing.of(Term(builder, counts), data.shape[0], batch)
        direction = functools.partial(_packed_direction, cell, packing)
        return _stack(context, direction, data, states, *rest)

    return lower


def _onednn_layer(context: Context, source: Value, *arguments: Any) -> Lowered:
    """Lowers one direction of an LSTM layer, which PyTorch's decomposition of an LSTM may call."""
    *params, hidden, cell, back, packed_sizes, mode, _, _, has_biases, _, _, _ = arguments
    if mode != _ONEDNN_LSTM or packed_sizes:
        raise DeclinedError("it must be an LSTM on a padded batch; use nn.LSTM, nn.GRU or nn.RNN")
    demand_at_most(context.builder, 1, source.shape[0], "a recurrent layer needs a step")
    initial = [operand(context, x).reshape(x.shape[-2:]).value for x in (hidden, cell)]
    weights = _Weights.of(params, has_biases)
    steps, last = _padded_direction(_lstm, 0, operand(context, source), initial, weights, back)
    finals = (Term(context.builder, x).reshape(hidden.shape) for x in last)
    return *rounded(context, Term(context.builder, steps), *finals), None


_CELLS: dict[str, Cell] = {"gru": _gru, "lstm": _lstm, "rnn_tanh": _tanh, "rnn_relu": _relu}


def _recurrence(
    context: Context,
    kind: str,
    inputs: Value,
    hidden: Value,
    cell: Value,
    weight: Value,
    bias: Value | None,
    projection: Value | None,
) -> Lowered:
    """The loop that autograd sees. It keeps what `_recurrence_backward` needs of each step."""
    builder, projected = context.builder, operand(context, inputs).value
    initial = [operand(context, x).value for x in ((hidden, cell) if kind == "lstm" else (hidden,))]

    def step(body: Builder, counter: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        old = [Term(body, x) for x in carried]
        recurrent = _linear(old[0], weight, bias)
        output, *rest = _CELLS[kind](
            Term(body, body.select(projected, 0, counter)), recurrent, *old
        )
        state = [x.value for x in (_linear(output, projection) if projection else output, *rest)]
        return [*state, *state, recurrent.value]

    hiddens, *cells, recurrents = builder.loop(inputs.shape[0], initial, step)[len(initial) :]
    cells = cells or [builder.full((*inputs.shape[:2], 0), 0, hiddens.dtype)]
    return rounded(context, *(Term(builder, x) for x in (hiddens, *cells, recurrents)))


def _recurrence_backward(
    context: Context,
    to_hiddens: Value,
    to_cells: Value | None,
    leaks: Value | None,
    keeps: Value | None,
    slopes: Value,
    weight: Value,
    projection: Value | None,
) -> Lowered:
    """`torch_compat.recurrence` says what this computes."""
    builder, (length, batch, _) = context.builder, slopes.shape
    dtype, width = compute_dtype(slopes.dtype), (projection or to_hiddens).shape[-1]
    count = slopes.shape[2] // width
    if not isinstance(count, int):
        raise DeclinedError("its width must be static")

    def step(body: Builder, counter: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        def now(steps: Value) -> Term:
            return Term(body, body.select(steps, 0, length - 1 - counter)).cast(dtype)

        total = Term(body, carried[0]) + now(to_hiddens)
        inner = matmul(total, projection) if projection else total
        cell = inner * now(leaks) if leaks else inner
        cell = cell + Term(body, carried[1]) if keeps else cell
        cell = cell + now(to_cells) if to_cells else cell
        sources = [*[cell] * (count - 1), inner if leaks else cell]
        parts = zip(sources, _gates(now(slopes), count), strict=True)
        gates = Term(body, body.concat([(x * slope).value for x, slope in parts], 1))
        kept = [cell * now(keeps)] if keeps else []
        return [x.value for x in (matmul(gates, weight), *kept, gates, total, cell)]

    widths = [to_hiddens.shape[2], width] if keeps else [to_hiddens.shape[2]]
    steps = builder.loop(length, [builder.full((batch, x), 0, dtype) for x in widths], step)
    return rounded(context, *(Term(builder, flip(builder, x, [0])) for x in steps[len(widths) :]))


TABLE: Table = {
    "ingot_layers::recurrence": _recurrence,
    "ingot_layers::recurrence_backward": _recurrence_backward,
    **{f"{name}.input": _padded_layers(cell) for name, cell in _CELLS.items()},
    **{f"{name}.data": _packed_layers(cell) for name, cell in _CELLS.items()},
    **{f"{name}_cell": _one_step(cell) for name, cell in _CELLS.items()},
    "mkldnn_rnn_layer": _onednn_layer,
}
