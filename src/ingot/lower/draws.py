"""The random generator of a Graph. It is SplitMix64, in which any draw is a formula of its number.

Each random operator gets a key, and each element of its result hashes that key with its own
position. So elements need no order, fuse like any others, and do not depend on the threads.
"""

from collections.abc import Callable

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import TensorType, Value
from ingot.ir.sizes import Shape, Size

STATE = TensorType(DType.uint64, ())

_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class Draws:
    def __init__(self, builder: Builder, make_state: Callable[[], Value]) -> None:
        """`make_state` is called at the first draw, so a Graph without one has no state."""
        self.state: Value | None = None
        self._builder, self._make_state, self._count = builder, make_state, 0

    def key(self) -> Value:
        self._count += 1
        return _mixed(self._builder, self.advanced())

    def bits(self, shape: Shape) -> Value:
        """64 random bits for each element."""
        position = indexing.address(indexing.axes(shape), indexing.dense_strides(shape))
        return _draw(self._builder, self.key(), self._builder.iota(shape, position, DType.uint64))

    def for_iteration(self, body: Builder, counter: Size) -> "Draws":
        return Draws(body, lambda: _draw(body, self.key(), body.iota((), counter, DType.uint64)))

    def advanced(self) -> Value:
        """The state after the draws so far."""
        self.state = self.state or self._make_state()
        return self._builder.pointwise("add", self.state, self._count * _INCREMENT)


def _draw(builder: Builder, key: Value, number: Value) -> Value:
    offset = builder.pointwise("mul", number, _INCREMENT)
    return _mixed(builder, builder.pointwise("add", offset, key))


def _mixed(builder: Builder, bits: Value) -> Value:
    def folded(value: Value, shift: int) -> Value:
        return builder.pointwise("xor", value, builder.pointwise("shift_right", value, shift))

    for shift, multiplier in _ROUNDS:
        bits = builder.pointwise("mul", folded(bits, shift), multiplier)
    return folded(bits, 31)
