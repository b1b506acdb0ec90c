"""The random generator of a Graph: SplitMix64, which is counter-based.

Each random operator gets a key, and each element of its result hashes that key with its own
position. So elements can be computed in any order, fuse, and do not depend on the thread count.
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


class RandomStream:
    def __init__(self, builder: Builder, make_state: Callable[[], Value]) -> None:
        """`make_state` is called at the first draw, so a Graph without one has no state."""
        self.state: Value | None = None
        self._builder, self._make_state, self._count = builder, make_state, 0

    def key(self) -> Value:
        self._count += 1
        return _mix(self._builder, self.advanced())

    def bits(self, shape: Shape) -> Value:
        """Draws 64 random bits for each element."""
        position = indexing.address(indexing.axes(shape), indexing.dense_strides(shape))
        return _hash(self._builder, self.key(), self._builder.iota(shape, position, DType.uint64))

    def for_iteration(self, body: Builder, counter: Size) -> "RandomStream":
        return RandomStream(
            body, lambda: _hash(body, self.key(), body.iota((), counter, DType.uint64))
        )

    def advanced(self) -> Value:
        """Returns the generator's state after the draws so far."""
        self.state = self.state or self._make_state()
        return self._builder.pointwise("add", self.state, self._count * _INCREMENT)


def _hash(builder: Builder, key: Value, counter: Value) -> Value:
    offset = builder.pointwise("mul", counter, _INCREMENT)
    return _mix(builder, builder.pointwise("add", offset, key))


def _mix(builder: Builder, bits: Value) -> Value:
    def xor_shift(value: Value, shift: int) -> Value:
        return builder.pointwise("xor", value, builder.pointwise("shift_right", value, shift))

    for shift, multiplier in _ROUNDS:
        bits = builder.pointwise("mul", xor_shift(bits, shift), multiplier)
    return xor_shift(bits, 31)
