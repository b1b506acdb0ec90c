"""Fourier transforms. A short one is a product with its matrix, which is quicker than an FFT."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS, Array, DType, storage
from ingot.ir.graph import Value, Weight
from ingot.ir.hot.fourier import LONGEST_TRANSFORM, Fourier, Transform
from ingot.ir.sizes import Size
from ingot.lower.complex_values import Complex
from ingot.lower.lowering import Context, DeclinedError, Table
from ingot.lower.ops.common import demand_at_most
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.movement.views import flip, remap, swap
from ingot.lower.ops.rule_helpers import assert_all, aten
from ingot.lower.ops.terms import Term
from ingot.lower.policy.registry import Category

_MAX_DIRECT = 64


@dataclass(frozen=True)
class _Signal:
    """Complex numbers along the last axis, or real ones if `imag` is None."""

    real: Term
    imag: Term | None = None

    @property
    def builder(self) -> Builder:
        return self.real.builder

    @property
    def length(self) -> Size:
        return self.real.shape[-1]

    @property
    def last(self) -> int:
        return len(self.real.shape) - 1

    @property
    def parts(self) -> list[Value]:
        return [part.value for part in (self.real, self.imag) if part]

    def map(self, change: Callable[[Value], Value]) -> _Signal:
        return _Signal(*(Term(self.builder, change(part)) for part in self.parts))

    def swap(self, axis: int = -2) -> _Signal:
        return self.map(lambda x: swap(self.builder, x, axis, -1))

    def reshape(self, *shape: Size) -> _Signal:
        return self.map(lambda x: self.builder.reshape(x, shape))

    def first(self, count: Size) -> _Signal:
        return self.map(lambda x: self.builder.slice(x, self.last, 0, count))

    def conjugate(self) -> _Signal:
        return _Signal(self.real, self.imag and -self.imag)


def _roots(rows: int, columns: int, order: int) -> Array:
    """Tabulates exp(-2 pi i row column / order), with exact values at quarter turns."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % order
    roots = np.exp(-2j * np.pi * turns / order)
    return np.where(4 * turns % order == 0, roots.round(), roots)


# Cached so that equal transforms share their weights.
@functools.lru_cache(maxsize=64)
def _matrix(length: int, kept: int, part_count: int, dtype: DType) -> Weight:
    """The DFT matrix from a signal's concatenated parts to those of its first frequencies."""
    roots = _roots(length, kept, length)
    blocks = [[roots.real, roots.imag], [-roots.imag, roots.real]][:part_count]
    return Weight("fourier", dtype, np.block(blocks).astype(storage(dtype)))


def _is_short(length: Size) -> TypeGuard[int]:
    return isinstance(length, int) and length <= _MAX_DIRECT


def _transform(signal: _Signal, kept: Size) -> _Signal:
    """Transforms the last axis, and returns the first `kept` frequencies."""
    builder, length, batch = signal.builder, signal.length, signal.real.shape[:-1]
    if _is_short(length):
        return _direct(signal, length, sizes.typical(kept))
    op = Fourier(Transform.FROM_REAL, length)
    if signal.imag or kept != op.group_width():
        zeros = Term(builder, builder.full(signal.real.shape, 0, signal.real.dtype))
        op, signal = Fourier(Transform.COMPLEX, length), _Signal(signal.real, signal.imag or zeros)
    both = _on_kernel(op, signal)
    halves = (builder.slice(both, 1, start, kept) for start in (0, op.group_width()))
    return _Signal(*(Term(builder, half) for half in halves)).reshape(*batch, kept)


def _on_kernel(op: Fourier, signal: _Signal) -> Value:
    builder, (*batch, given) = signal.builder, signal.real.shape
    if isinstance(op.length, int) and op.length > LONGEST_TRANSFORM:
        raise DeclinedError(f"a Fourier transform may have {LONGEST_TRANSFORM:,} points at most")
    demand_at_most(builder, 1, op.length, "a Fourier transform needs a point")
    demand_at_most(builder, op.length, LONGEST_TRANSFORM, "the longest Fourier transform")
    return builder.apply(op, *signal.reshape(sizes.product(batch), given).parts)


def _direct(signal: _Signal, length: int, kept: int) -> _Signal:
    builder, batch, parts = signal.builder, signal.real.shape[:-1], signal.parts
    rows = Term(builder, builder.concat(parts, signal.last))
    matrix = builder.constant(_matrix(length, kept, len(parts), rows.dtype))
    product = matmul(rows.reshape((sizes.product(batch), rows.shape[-1])), matrix).value
    halves = (Term(builder, builder.slice(product, 1, start, kept)) for start in (0, kept))
    return _Signal(*halves).reshape(*batch, kept)


def _signal(context: Context, source: Value | Complex) -> _Signal:
    parts = [source] if isinstance(source, Value) else [source.real, source.imag]
    if parts[0].dtype not in FLOATS:
        raise DeclinedError("Fourier transforms take float32 and float64; convert the input")
    return _Signal(*(Term(context.builder, part) for part in parts))


def _transform_axes(
    signal: _Signal, dims: Sequence[int], forward: bool, kept: Size | None
) -> _Signal:
    """Transforms each of `dims`. `kept` limits the frequencies of the last one."""
    signal = signal if forward else signal.conjugate()
    for dim in reversed(dims):
        moved = signal.swap(dim)
        signal, kept = _transform(moved, moved.length if kept is None else kept).swap(dim), None
    return signal if forward else signal.conjugate()


def _normalized(signal: _Signal, count: Size, normalization: int) -> list[Value]:
    """Scales by `normalization`: 0 not at all, 1 by 1 / sqrt(count), and 2 by 1 / count."""
    divisor = Term(signal.builder, signal.builder.iota((), count, DType.float64))
    if normalization:
        factor = (divisor.rsqrt() if normalization == 1 else 1 / divisor).cast(signal.real.dtype)
        signal = signal.map(lambda part: (Term(signal.builder, part) * factor).value)
    return signal.parts


def _to_complex(
    context: Context,
    source: Value | Complex,
    dims: Sequence[int],
    normalization: int,
    forward: bool,
) -> Complex:
    signal, shape = _signal(context, source), context.result.shape
    count = sizes.product(signal.real.shape[dim] for dim in dims)
    spectrum = _transform_axes(signal, dims, forward, shape[dims[-1]] if dims else None)
    return Complex(*_normalized(spectrum, count, normalization))


def _to_real(
    context: Context, source: Complex, dims: Sequence[int], normalization: int, length: Size
) -> Value:
    axis = dims[-1]
    half = _transform_axes(_signal(context, source), dims[:-1], False, None).swap(axis)
    signal = _inverted(half.first(length // 2 + 1), length).swap(axis)
    count = sizes.product(context.result.shape[dim] for dim in dims)
    return _normalized(signal, count, normalization)[0]


def _inverted(half: _Signal, length: Size) -> _Signal:
    """The real signal that has `half` of a spectrum, times its length."""
    builder = half.builder
    if not _is_short(length):
        samples = Term(builder, _on_kernel(Fourier(Transform.TO_REAL, length), half))
        return _Signal(samples).reshape(*half.real.shape[:-1], length)

    def mirror(x: Value) -> Value:
        inner = remap(builder, x, half.last, (length - 1) // 2, lambda at: at + 1)
        return flip(builder, inner, [half.last])

    mirrored = half.conjugate().map(mirror)
    pairs = zip(half.parts, mirrored.parts, strict=True)
    whole = _Signal(*(Term(builder, builder.concat(pair, half.last)) for pair in pairs))
    return _Signal(_transform_axes(whole, [-1], False, None).real)


TABLE: Table = {
    "_fft_c2c": _to_complex,
    "_fft_r2c": lambda context, x, dims, norm, _: _to_complex(context, x, dims, norm, True),
    "_fft_c2r": _to_real,
}

RULES = Category("fourier")


def _padded_window(window: Tensor | None, length: int | None, size: int, like: Tensor) -> Tensor:
    length = size if length is None else length
    window = like.real.new_ones(length) if window is None else window
    return functional.pad(window, ((size - length) // 2, (size - length + 1) // 2))


@RULES.rule(aten.stft.default)
def stft(
    signal: Tensor,
    size: int,
    hop: int | None,
    length: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Tensor:
    if align_to_window:
        raise DeclinedError("align_to_window is not supported; pad the signal instead")
    frames = signal.unfold(-1, size, hop or size // 4)
    frames = frames * _padded_window(window, length, size, signal)
    transform = torch.fft.fft if frames.is_complex() or onesided is False else torch.fft.rfft
    spectra: Tensor = transform(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    as_complex = frames.is_complex() if return_complex is None else return_complex
    return spectra if as_complex else torch.view_as_real(spectra)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Overlap-adds [..., frames, size] at intervals of `hop`, as a sum of a few shifted copies."""
    count, size = frames.shape[-2:]
    pieces = torch.split(functional.pad(frames, (0, -size % hop)), hop, -1)
    shifted = [functional.pad(x, (0, 0, at, len(pieces) - 1 - at)) for at, x in enumerate(pieces)]
    return torch.stack(shifted).sum(0).flatten(-2)[..., : size + hop * (count - 1)]


@RULES.rule(aten.istft.default)
def istft(
    spectra: Tensor,
    size: int,
    hop: int | None,
    window_length: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Tensor:
    hop, window = hop or size // 4, _padded_window(window, window_length, size, spectra)
    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(spectra.transpose(-1, -2), size, norm="ortho" if normalized else None) * window
    signal = _overlap_add(frames, hop)
    envelope = _overlap_add((window * window).expand(frames.shape[-2:]), hop)
    start = size // 2 if center else 0
    end = signal.shape[-1] - start if length is None else start + length
    signal, envelope = signal[..., start:end], envelope[start:end]
    assert_all(envelope.abs() >= 1e-11, "the windows of istft leave a gap")
    return functional.pad(signal / envelope, (0, end - start - signal.shape[-1]))
