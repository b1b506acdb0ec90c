"""Casts, copies, and factories: tensors made from numbers alone."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import HALVES, INTEGERS, DType
from ingot.ir.functions import Scalar
from ingot.ir.graph import Value
from ingot.ir.sizes import Expr, Shape, Size
from ingot.lower.lowering import Context, Lowering, Number, Table
from ingot.lower.ops.common import Argument, arange, finish, operand
from ingot.lower.ops.rule_helpers import aten
from ingot.lower.ops.terms import Term, compute_dtype, where
from ingot.lower.policy.registry import Category


def _broadcast(context: Context, source: Argument, *_: object, **__: object) -> Value:
    """Casts and broadcasts to the result's type. Values have no memory format or device."""
    result = context.result
    return context.builder.broadcast(context.tensor(source, result.dtype), result.shape)


def _broadcast_argument(position: int) -> Lowering:
    return lambda context, *arguments, **_: _broadcast(context, arguments[position])


def _filled(value: Scalar) -> Lowering:
    return lambda context, *_, **__: _broadcast(context, value)


def _arange(context: Context, start: Number, step: Number) -> Value:
    builder, shape, dtype = context.builder, context.result.shape, context.result.dtype
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return builder.iota(shape, start + step * indexing.axes(shape)[0], dtype)
    wide_float = DType.float32 if dtype in HALVES else DType.float64
    wide = DType.int64 if dtype in INTEGERS else wide_float
    offsets = arange(builder, shape[0], wide) * operand(context, step, wide)
    return finish(context, offsets + operand(context, start, wide))


def _linspace(context: Context, start: Argument, end: Argument, steps: Size, **_: object) -> Value:
    """Measures each half from its own end, so that both ends are exact."""
    dtype = context.result.dtype
    if steps == 1:
        return _broadcast(context, start)
    wide = DType.float64 if dtype in INTEGERS else compute_dtype(dtype)
    first, last = (operand(context, x).cast(wide) for x in (start, end))
    intervals = first.lift(steps - 1).clamp(low=1)
    step, at = (last - first) / intervals, arange(context.builder, steps, wide)
    from_first = (at < steps // 2) | at.equals(0)
    return finish(context, where(from_first, first + step * at, last - step * (intervals - at)))


def diagonal_number(builder: Builder, shape: Shape) -> Term:
    """Numbers each element of a matrix by its diagonal, which is positive above the main one."""
    row, column = indexing.axes(shape[-2:])
    return Term(builder, builder.iota(shape[-2:], column - row))


def _eye(context: Context, *_: Size, **__: object) -> Value:
    return finish(context, diagonal_number(context.builder, context.result.shape).equals(0))


def _triangle(is_lower: bool) -> Lowering:
    def lower(context: Context, source: Value, diagonal: Size) -> Value:
        number = diagonal_number(context.builder, source.shape)
        kept = number <= diagonal if is_lower else number >= diagonal
        return where(kept, Term(context.builder, source), 0).value

    return lower


TABLE: Table = {
    "_to_copy clone alias alias_copy detach detach_copy lift_fresh lift_fresh_copy contiguous"
    " to.dtype to.device to.dtype_layout to.other type_as lift _lazy_clone"
    " scalar_tensor prims::convert_element_type prims::clone prims::view_of"
    " prims::copy_strided prims::device_put prims::scalar_tensor": _broadcast,
    "copy fill.Scalar fill.Tensor full full_like prims::fill prims::full"
    " prims::full_like": _broadcast_argument(1),
    "new_full": _broadcast_argument(2),
    "ones ones_like new_ones": _filled(1),
    "zero zeros zeros_like new_zeros empty.memory_format empty_like empty_strided"
    " empty_permuted new_empty new_empty_strided prims::empty prims::empty_strided"
    " prims::empty_permuted _efficientzerotensor": _filled(0),
    "arange": lambda context, end, **_: _arange(context, 0, 1),
    "arange.start arange.start_step": lambda context, start, end, step=1, **_: _arange(
        context, start, step
    ),
    "prims::iota": lambda context, length, start, step, **_: _arange(context, start, step),
    "linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor": _linspace,
    "eye eye.m": _eye,
    "tril": _triangle(is_lower=True),
    "triu": _triangle(is_lower=False),
}

RULES = Category(
    "creation",
    curated="""
        arange empty_like empty_strided eye fill full linspace logspace new_empty new_empty_strided
        new_full new_ones new_zeros ones ones_like tril_indices triu_indices zero zeros zeros_like
    """,
)


def _frequencies(cycles: Tensor, n: int, d: float, dtype: torch.dtype | None) -> Tensor:
    step = 1 / (cycles.new_full((), n, dtype=torch.float64) * d)
    return cycles.to(dtype or torch.get_default_dtype()) * step


@RULES.rule(aten.fft_fftfreq.default)
def fftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    at = torch.arange(n, device=options.get("device"))
    return _frequencies(torch.where(at < (n + 1) // 2, at, at - n), n, d, options.get("dtype"))


@RULES.rule(aten.fft_rfftfreq.default)
def rfftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    at = torch.arange(n // 2 + 1, device=options.get("device"))
    return _frequencies(at, n, d, options.get("dtype"))


def _window(
    profile: Callable[[Tensor], Tensor], length: int, periodic: bool, options: dict[str, Any]
) -> Tensor:
    """Samples `profile` from -1 to 1. A periodic window is a longer one without its last sample."""
    dtype, device = options.get("dtype") or torch.get_default_dtype(), options.get("device")
    steps = torch.arange(length, dtype=torch.float64, device=device)
    count = steps.new_full((), length)
    intervals = count if periodic else count - 1
    return torch.where(count > 1, profile((2 * steps - intervals) / intervals), 1).to(dtype)


@RULES.rule(aten.hann_window.default, aten.hann_window.periodic)
def hann_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    return hamming_window(length, periodic, 0.5, 0.5, **options)


@RULES.rule(
    aten.hamming_window.default,
    aten.hamming_window.periodic,
    aten.hamming_window.periodic_alpha,
    aten.hamming_window.periodic_alpha_beta,
)
def hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    return _window(lambda at: alpha + beta * (math.pi * at).cos(), length, periodic, options)


@RULES.rule(aten.blackman_window.default, aten.blackman_window.periodic)
def blackman_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    def profile(at: Tensor) -> Tensor:
        return 0.42 + 0.5 * (math.pi * at).cos() + 0.08 * (2 * math.pi * at).cos()

    return _window(profile, length, periodic, options)


@RULES.rule(aten.bartlett_window.default, aten.bartlett_window.periodic)
def bartlett_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _window(lambda at: 1 - at.abs(), length, periodic, options)


@RULES.rule(aten.kaiser_window.default, aten.kaiser_window.periodic, aten.kaiser_window.beta)
def kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Tensor:
    def profile(at: Tensor) -> Tensor:
        return torch.i0(beta * (1 - at * at).sqrt()) / torch.i0(at.new_full((), beta))

    return _window(profile, length, periodic, options)
