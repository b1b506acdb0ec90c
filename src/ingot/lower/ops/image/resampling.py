"""Interpolation and its gradients. Positions are computed in floating point, as eager does.

Nearest and linear interpolation are lowered. The other methods are rules, made of `filters`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot.ir import sizes
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.graph import Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Lowering, Number, Table
from ingot.lower.ops.common import along_axis, arange, demand_at_most, finish, operand
from ingot.lower.ops.image import filters
from ingot.lower.ops.image.filters import FilterKernel, Resize, Taps
from ingot.lower.ops.indexing.gathering import take_slices
from ingot.lower.ops.movement.views import repeat_each
from ingot.lower.ops.reduction.reductions import position_dtype
from ingot.lower.ops.rule_helpers import (
    accumulate,
    aten,
    backward_of,
    in_float32,
    scalar,
    statically,
    sym_int,
)
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category

_SMALL_IMAGE = 128
"""Up to this height plus width, eager resizes an image with its channels-last kernel."""
_MIN_CHANNELS = 4
"""From this many channels, eager uses that kernel for any channels-last tensor."""


@dataclass(frozen=True)
class _Resize:
    """The resizing of one axis. `factor`, if the user gave one, need not be `length / size`."""

    axis: int
    size: Size
    length: Size
    factor: Number | None

    def step(self, context: Context, dtype: DType) -> Term:
        """The distance in the input between adjacent elements of the result."""
        ratio = operand(context, self.size, dtype) / self.length
        if self.factor is None or (isinstance(self.factor, float) and self.factor <= 0):
            return ratio
        return (1 / operand(context, self.factor, DType.float64)).cast(dtype)

    def stretches_by(self, context: Context, times: int) -> Term:
        return operand(context, self.length - times * self.size, DType.int64).equals(0)


def _resizes(context: Context, source: Value, factors: Sequence[Any]) -> list[_Resize]:
    """Describes the spatial axes. `vec` overloads pass the factors as a list.

    The innermost costs the most for each element, so it comes when the tensor is smallest.
    """
    if len(factors) == 1 and (factors[0] is None or isinstance(factors[0], tuple)):
        factors = factors[0] or (None,) * (source.rank - 2)
    resizes = []
    for axis, factor in enumerate(factors, 2):
        size, length = source.shape[axis], context.result.shape[axis]
        demand_at_most(context.builder, 1, sizes.minimum(size, length), "interpolation's sizes")
        resizes.append(_Resize(axis, size, length, factor))
    shrinking = [x for x in resizes if sizes.typical(x.length) < sizes.typical(x.size)]
    return [*shrinking, *(x for x in reversed(resizes) if x not in shrinking)]


def _pick(x: Term, resize: _Resize, position: Term) -> Term:
    index = position.cast(position_dtype(resize.size)).clamp(high=resize.size - 1).value
    return Term(x.builder, take_slices(x.builder, x.value, resize.axis, index))


def _takes_shortcuts(context: Context, source: Value) -> Term:
    """Whether eager ignores the factor of an axis that keeps or doubles its size.

    Only its channels-last kernel does. Eager also uses that kernel for all small images.
    """
    strides = context.layout(0).strides
    is_channels_last = source.rank > 3 and strides[1] == 1 and strides[-1] != 1
    margin: Size = source.shape[1] - _MIN_CHANNELS if is_channels_last else -1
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
            at = arange(builder, resize.length, DType.float32) + (0.5 if centred else 0.0)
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
        at = arange(builder, resize.length, x.dtype)
        if aligned:
            position = at * (x.lift(resize.size - 1) / sizes.maximum(resize.length - 1, 1))
        else:
            position = ((at + 0.5) * resize.step(context, x.dtype) - 0.5).clamp(low=0)
        position = where(resize.stretches_by(context, 1), at, position)
        first = position.map("floor").clamp(high=resize.size - 1)
        near, far = _pick(x, resize, first), _pick(x, resize, first + 1)
        share = (position - first).clamp(0, 1)
        weights = (
            along_axis(builder, w.value, resize.axis, near.shape) for w in (1 - share, share)
        )
        near_weight, far_weight = (Term(builder, weight) for weight in weights)
        x = near * near_weight + far * far_weight
    return finish(context, x)


def _overloads(packets: str) -> str:
    return " ".join(f"{packet} {packet}.vec" for packet in packets.split())


TABLE: Table = {
    **{_overloads(f"upsample_nearest{n}d"): _nearest(centred=False) for n in (1, 2, 3)},
    **{_overloads(f"_upsample_nearest_exact{n}d"): _nearest(centred=True) for n in (1, 2, 3)},
    _overloads("upsample_linear1d upsample_bilinear2d upsample_trilinear3d"): _linear,
}

RULES = Category(
    "resampling",
    curated="""
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d
    """,
)


@dataclass(frozen=True)
class _Method:
    kernel: FilterKernel
    antialias: bool = False

    def passes(
        self,
        shape: Sequence[int],
        lengths: Sequence[int],
        aligned: bool,
        factors: Sequence[float | None],
        dtype: torch.dtype,
        backward: bool = False,
    ) -> Iterator[tuple[int, Taps]]:
        """Yields the taps for each axis that changes, innermost first.

        A factor close to 1 may not change an axis's size. Eager's kernels differ on whether they
        then copy it; the backward pass of the plain cubic copies only if neither axis changes.
        """
        wide = dtype if dtype.is_floating_point else torch.float64
        resizes = {
            dim: Resize(shape[dim], lengths[dim], aligned, _factor_of(factors, lengths, dim), wide)
            for dim in range(-1, -len(lengths) - 1, -1)
        }
        is_plain_cubic = self.kernel is filters.CUBIC and dtype.is_floating_point
        copies = not is_plain_cubic and not (self.antialias and backward)
        for dim, resize in resizes.items():
            if statically(resize.size == resize.length) and (copies or resize.factor is None):
                continue
            if is_plain_cubic and backward:
                copied = resizes[-1].keeps_size & resizes[-2].keeps_size
            else:
                copied = resize.keeps_size if copies else scalar(False, torch.bool)
            taps = resize.antialiased if self.antialias else resize.plain
            yield dim, taps(self.kernel, copied)


def _factor_of(factors: Sequence[float | None], lengths: Sequence[int], dim: int) -> float | None:
    """Returns the scale factor of `dim`. Trailing factors that are None may have been omitted."""
    return (*factors, *[None] * len(lengths))[len(lengths) + dim]


_METHODS = {
    name: method
    for name, method in {
        "upsample_linear1d": _Method(filters.LINEAR),
        "upsample_bilinear2d": _Method(filters.LINEAR),
        "upsample_trilinear3d": _Method(filters.LINEAR),
        "upsample_bicubic2d": _Method(filters.CUBIC),
        "_upsample_bilinear2d_aa": _Method(filters.LINEAR, antialias=True),
        "_upsample_bicubic2d_aa": _Method(filters.SMOOTH_CUBIC, antialias=True),
        "_upsample_lanczos2d_aa": _Method(filters.LANCZOS, antialias=True),
    }.items()
    if hasattr(aten, name)
}


def _interpolation(method: _Method) -> Callable[..., Tensor]:
    @in_float32
    def interpolate(source: Tensor, lengths: list[int], aligned: bool, *factors: float) -> Tensor:
        result = source.clone()
        for dim, taps in method.passes(source.shape, lengths, aligned, factors, source.dtype):
            apply = taps.apply if source.is_floating_point() else taps.apply_to_bytes
            result = apply(result, dim)
        return result

    return interpolate


def _with_listed_factors(operator: Any) -> Callable[..., Tensor]:
    def interpolate(
        source: Tensor, lengths: list[int] | None, aligned: bool, factors: list[float] | None
    ) -> Tensor:
        if lengths is None:
            pairs = zip(source.shape[2:], factors or (), strict=True)
            lengths = [sym_int(size * factor) for size, factor in pairs]
        result: Tensor = operator(source, lengths, aligned, *factors or ())
        return result

    return interpolate


for _name, _method in _METHODS.items():
    _packet = getattr(aten, _name)
    RULES.rule(_packet.default)(_interpolation(_method))
    RULES.rule(_packet.vec)(_with_listed_factors(_packet.default))


GRADIENTS = Category("backward")


def _nearest_backward(centred: bool) -> Callable[..., Tensor]:
    @in_float32
    def backward(gradient: Tensor, lengths: list[int], shape: list[int], *factors: Any) -> Tensor:
        for dim in range(-len(lengths), 0):
            size, length = shape[dim], lengths[dim]
            factor = _factor_of(factors, lengths, dim)
            if statically(length == 2 * size) and factor in (None, 2):
                gradient = torch.unflatten(gradient, dim, (size, 2)).sum(dim)
            else:
                places = Resize(size, length, False, factor, torch.float32).nearest(centred)
                gradient = accumulate(gradient, places, dim, size)
        return gradient

    return backward


def _interpolation_backward(method: _Method) -> Callable[..., Tensor]:
    @in_float32
    def backward(
        gradient: Tensor, lengths: list[int], shape: list[int], aligned: bool, *factors: float
    ) -> Tensor:
        passes = method.passes(shape, lengths, aligned, factors, gradient.dtype, backward=True)
        for dim, taps in passes:
            gradient = taps.transpose(gradient, dim, shape[dim])
        return gradient.clone()

    return backward


for _n in (1, 2, 3):
    GRADIENTS.rule(backward_of(f"upsample_nearest{_n}d"))(_nearest_backward(centred=False))
    GRADIENTS.rule(backward_of(f"_upsample_nearest_exact{_n}d"))(_nearest_backward(centred=True))
for _name, _method in _METHODS.items():
    GRADIENTS.rule(backward_of(_name))(_interpolation_backward(_method))
