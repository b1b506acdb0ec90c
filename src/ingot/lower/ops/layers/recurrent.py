"""Recurrent layers, as loops. The inputs of all steps are projected in one GEMM before the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ingot.ir.builder import Builder
from ingot.ir.graph import Value
from ingot.ir.sizes import Symbol
from ingot.lower.lowering import Context, DeclinedError, Lowered, Lowering, RefusedError, Table
from ingot.lower.ops.common import demand_at_most, operand, rounded
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.movement.views import flip, swap
from ingot.lower.ops.terms import Term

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


def _direction(
    cell: Cell, sequence: Term, time: int, initial: Sequence[Value], weights: _Weights, back: bool
) -> tuple[Value, Sequence[Value]]:
    """Runs one direction. Returns each step's output, along the axis `time`, and the last state."""
    builder, length = sequence.builder, sequence.shape[time]
    projected = _linear(sequence, weights.from_input, weights.input_bias).value

    def step(body: Builder, counter: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        state = [Term(body, value) for value in carried]
        from_input = body.select(projected, time, length - 1 - counter if back else counter)
        from_hidden = _linear(state[0], weights.from_hidden, weights.hidden_bias)
        hidden, *rest = cell(Term(body, from_input), from_hidden, *state)
        if weights.projection:
            hidden = _linear(hidden, weights.projection)
        return [term.value for term in (hidden, *rest, hidden)]

    *last, steps = builder.loop(length, initial, step)
    return swap(builder, flip(builder, steps, [0] if back else []), 0, time), last


def _layers(cell: Cell) -> Lowering:
    def lower(
        context: Context,
        source: Value,
        initial: Value | Sequence[Value],
        params: Sequence[Value],
        has_biases: bool,
        layers: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Lowered:
        if dropout and training and layers > 1:
            # PyTorch's decomposition would leave the dropout out.
            raise RefusedError("its dropout is random; call .eval() on the model")
        builder, time, directions = context.builder, int(batch_first), 2 if bidirectional else 1
        demand_at_most(builder, 1, source.shape[time], "a recurrent layer needs a step")
        batch = source.shape[1 - time]
        states = [
            builder.broadcast(operand(context, x).value, (x.shape[0], batch, x.shape[2]))
            for x in _listed(initial)
        ]
        per_slot = len(params) // (layers * directions)
        sequence, finals = operand(context, source), []
        for layer in range(layers):
            outputs = []
            for direction in range(directions):
                slot = layer * directions + direction
                weights = _Weights.of(params[slot * per_slot : (slot + 1) * per_slot], has_biases)
                first = [builder.select(state, 0, slot) for state in states]
                output, last = _direction(cell, sequence, time, first, weights, direction == 1)
                outputs.append(output)
                finals.append([builder.reshape(x, (1, *x.shape)) for x in last])
            sequence = Term(builder, builder.concat(outputs, 2))
        stacked = (Term(builder, builder.concat(parts, 0)) for parts in zip(*finals, strict=True))
        return rounded(context, sequence, *stacked)

    return lower


def _onednn_layer(context: Context, source: Value, *arguments: Any) -> Lowered:
    """Lowers one direction of an LSTM layer, which PyTorch's decomposition of an LSTM may call."""
    *params, hidden, cell, back, packed_sizes, mode, _, _, has_biases, _, _, _ = arguments
    if mode != _ONEDNN_LSTM or packed_sizes:
        raise DeclinedError("it must be an LSTM on a padded batch; use nn.LSTM, nn.GRU or nn.RNN")
    demand_at_most(context.builder, 1, source.shape[0], "a recurrent layer needs a step")
    initial = [operand(context, x).reshape(x.shape[-2:]).value for x in (hidden, cell)]
    weights = _Weights.of(params, has_biases)
    steps, last = _direction(_lstm, operand(context, source), 0, initial, weights, back)
    finals = (Term(context.builder, x).reshape(hidden.shape) for x in last)
    return *rounded(context, Term(context.builder, steps), *finals), None


_CELLS: dict[str, Cell] = {"gru": _gru, "lstm": _lstm, "rnn_tanh": _tanh, "rnn_relu": _relu}

TABLE: Table = {
    **{f"{name}.input": _layers(cell) for name, cell in _CELLS.items()},
    **{f"{name}_cell": _one_step(cell) for name, cell in _CELLS.items()},
    "mkldnn_rnn_layer": _onednn_layer,
}
