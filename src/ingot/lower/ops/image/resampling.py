"""Nearest and linear interpolation. Positions are computed in floating point, as eager does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ingot.ir import sizes
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.graph import Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Lowering, Number
from ingot.lower.ops.common import along, counting, demand_at_most, finish, operand, table
from ingot.lower.ops.indexing.gathering import slices
from ingot.lower.ops.movement.views import repeat_each
from ingot.lower.ops.reduction.reductions import position_dtype
from ingot.lower.ops.terms import Term, where

_SMALL_IMAGE = 128
"""Up to this height plus width, eager resizes an image with its kernel for channels-last."""


@dataclass(frozen=True)
class _Resize:
    """The change of one axis. `factor`, if the user gave one, need not be `length / size`."""

    axis: int
    size: Size
    length: Size
    factor: Number | None

    def step(self, context: Context, dtype: DType) -> Term:
        """The distance in the input between neighbours of the result."""
        ratio = operand(context, self.size, dtype) / self.length
        if self.factor is None or (isinstance(self.factor, float) and self.factor <= 0):
            return ratio
        return (1 / operand(context, self.factor, DType.float64)).cast(dtype)

    def stretches_by(self, context: Context, times: int) -> Term:
        return operand(context, self.length - times * self.size, DType.int64).equals(0)


def _resizes(context: Context, source: Value, factors: Sequence[Any]) -> list[_Resize]:
    """The spatial axes, innermost first. The `vec` overloads give the factors as one list."""
    if len(factors) == 1 and (factors[0] is None or isinstance(factors[0], tuple)):
        factors = factors[0] or (None,) * (source.rank - 2)
    resizes = []
    for axis, factor in enumerate(factors, 2):
        size, length = source.shape[axis], context.result.shape[axis]
        demand_at_most(context.builder, 1, sizes.minimum(size, length), "interpolation's sizes")
        resizes.append(_Resize(axis, size, length, factor))
    return resizes[::-1]


def _pick(x: Term, resize: _Resize, position: Term) -> Term:
    index = position.cast(position_dtype(resize.size)).clamp(high=resize.size - 1).value
    selection = slices(x.builder, x.value, resize.axis, index, wraps=False)
    return Term(x.builder, selection.read(x.builder, x.value))


def _takes_shortcuts(context: Context, source: Value) -> Term:
    """Whether eager ignores the factor of an axis that keeps or doubles its size.

    Only its kernel for channels-last does, which also serves all small images.
    """
    strides = context.layout(0).strides
    is_channels_last = source.rank > 3 and strides[1] == 1 and strides[-1] != 1
    margin: Size = source.shape[1] - 4 if is_channels_last else -1
    if source.rank == 4:
        margin = sizes.maximum(margin, _SMALL_IMAGE - sizes.total(context.result.shape[2:]))
    return operand(context, margin, DType.int64) >= 0


def _nearest(centred: bool) -> Lowering:
    def lower(context: Context, source: Value, _: object, *factors: Any) -> Value:
        builder, x = context.builder, Term(context.builder, source)
        for resize in _resizes(context, source, factors):
            times = resize.length // resize.size
            is_whole = resize.length == times * resize.size and resize.factor in (None, times)
            # The reciprocal of a power of two is exact, so rounding plays no part.
            if is_whole and isinstance(times, int) and times.bit_count() == 1:
                x = Term(builder, repeat_each(builder, x.value, resize.axis, times))
                continue
            shortcuts = _takes_shortcuts(context, source)
            at = counting(builder, resize.length, DType.float32) + 0.5 * centred
            position = at * resize.step(context, DType.float32)
            if source.dtype is DType.float64:
                wide = at.cast(source.dtype) * resize.step(context, source.dtype)
                position = where(shortcuts, position, wide.cast(DType.float32))
            for times in () if centred else (1, 2):
                applies = shortcuts & resize.stretches_by(context, times)
                position = where(applies, at / times, position)
            x = _pick(x, resize, position)
        return x.value

    return lower


def _linear(context: Context, source: Value, _: object, aligned: bool, *factors: Any) -> Value:
    builder, x = context.builder, operand(context, source)
    if x.dtype not in FLOATS:
        raise DeclinedError("eager interpolates integers in fixed point; cast them to float first")
    for resize in _resizes(context, source, factors):
        if resize.length == resize.size:
            continue
        at = counting(builder, resize.length, x.dtype)
        if aligned:
            position = at * (x.lift(resize.size - 1) / sizes.maximum(resize.length - 1, 1))
        else:
            position = ((at + 0.5) * resize.step(context, x.dtype) - 0.5).clamp(low=0)
        position = where(resize.stretches_by(context, 1), at, position)
        first = position.map("floor").clamp(high=resize.size - 1)
        near, far = _pick(x, resize, first), _pick(x, resize, first + 1)
        share = (position - first).clamp(0, 1)
        weights = (along(builder, w.value, resize.axis, near.shape) for w in (1 - share, share))
        near_weight, far_weight = (Term(builder, weight) for weight in weights)
        x = near * near_weight + far * far_weight
    return finish(context, x)


def _overloads(packets: str) -> str:
    return " ".join(f"{packet} {packet}.vec" for packet in packets.split())


TABLE = table(
    {
        **{_overloads(f"upsample_nearest{n}d"): _nearest(centred=False) for n in (1, 2, 3)},
        **{_overloads(f"_upsample_nearest_exact{n}d"): _nearest(centred=True) for n in (1, 2, 3)},
        _overloads("upsample_linear1d upsample_bilinear2d upsample_trilinear3d"): _linear,
    }
)
