"""Fourier transforms, as products with small matrices so that they run on the GEMM kernel.

A long transform is factored by the Cooley-Tukey algorithm. One of a large prime or a dynamic length
becomes a convolution by Bluestein's algorithm, which needs only transforms of a fixed power of two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS, Array, DType, storage
from ingot.ir.graph import Value, Weight
from ingot.ir.sizes import Size
from ingot.lower.complex_values import Complex
from ingot.lower.lowering import Context, DeclinedError, Table
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.movement.views import flip, remap, swap
from ingot.lower.ops.rule_helpers import assert_all, aten
from ingot.lower.ops.terms import Term
from ingot.lower.policy.registry import Category

_MAX_DIRECT = 64
_MAX_DIRECT_PRIME = 200
_MAX_DYNAMIC = 1 << 22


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

    def __mul__(self, other: _Signal) -> _Signal:
        assert other.imag
        if not self.imag:
            return _Signal(self.real * other.real, self.real * other.imag)
        return _Signal(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )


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


@functools.lru_cache(maxsize=64)
def _twiddles(rows: int, columns: int, dtype: DType) -> tuple[Weight, ...]:
    roots = _roots(rows, columns, rows * columns)
    return tuple(
        Weight("fourier", dtype, x.astype(storage(dtype))) for x in (roots.real, roots.imag)
    )


def _transform(signal: _Signal, kept: Size) -> _Signal:
    """Transforms the last axis, and returns the first `kept` frequencies."""
    length = signal.length
    if not isinstance(length, int) or not isinstance(kept, int):
        return _bluestein(signal).first(kept)
    factor = max(x for x in range(1, math.isqrt(length) + 1) if length % x == 0)
    if length <= (_MAX_DIRECT_PRIME if factor == 1 else _MAX_DIRECT):
        return _direct(signal, length, kept)
    whole = _bluestein(signal) if factor == 1 else _cooley_tukey(signal, length // factor, factor)
    return whole.first(kept)


def _direct(signal: _Signal, length: int, kept: int) -> _Signal:
    builder, batch, parts = signal.builder, signal.real.shape[:-1], signal.parts
    rows = Term(builder, builder.concat(parts, signal.last))
    matrix = builder.constant(_matrix(length, kept, len(parts), rows.dtype))
    product = matmul(rows.reshape((sizes.product(batch), rows.shape[-1])), matrix).value
    halves = (Term(builder, builder.slice(product, 1, start, kept)) for start in (0, kept))
    return _Signal(*halves).reshape(*batch, kept)


def _cooley_tukey(signal: _Signal, outer: int, inner: int) -> _Signal:
    builder, batch = signal.builder, signal.real.shape[:-1]
    weights = _twiddles(inner, outer, signal.real.dtype)
    twiddles = _Signal(*(Term(builder, builder.constant(weight)) for weight in weights))
    columns = _transform(signal.reshape(*batch, outer, inner).swap(), outer) * twiddles
    return _transform(columns.swap(), inner).swap().reshape(*batch, outer * inner)


def _bluestein(signal: _Signal) -> _Signal:
    builder, length, dtype = signal.builder, signal.length, signal.real.dtype
    longest = sizes.bounds(length)[1]
    if longest > _MAX_DYNAMIC and not isinstance(length, int):
        raise DeclinedError(
            f"a Fourier transform's dynamic length, here {length}, may be at most "
            f"{_MAX_DYNAMIC:,}; give its Dim a max that keeps it so, or make it static"
        )
    size = 1 << int(2 * longest - 1).bit_length()
    (at,) = indexing.axes((size,))
    distance = Term(builder, builder.iota((size,), sizes.minimum(at, size - at)))
    turns = (distance * distance).map("remainder", 2 * length).cast(DType.float64)
    angle = turns * math.pi / length
    chirp = _Signal(angle.map("cos").cast(dtype), angle.map("sin").cast(dtype))
    unchirp = chirp.first(length).conjugate()
    padded = (signal * unchirp).map(lambda x: builder.pad(x, signal.last, 0, size - length, 0))
    spectrum = _transform(padded, size) * _transform(chirp, size)
    convolved = _transform(spectrum.conjugate(), size).conjugate().first(length)
    return (convolved * unchirp).map(lambda x: builder.pointwise("mul", x, 1 / size))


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
    builder, axis = context.builder, dims[-1]
    half = _transform_axes(_signal(context, source), dims[:-1], False, None).swap(axis)
    half = half.first(length // 2 + 1)

    def mirror(x: Value) -> Value:
        inner = remap(builder, x, half.last, (length - 1) // 2, lambda at: at + 1)
        return flip(builder, inner, [half.last])

    mirrored = half.conjugate().map(mirror)
    pairs = zip(half.parts, mirrored.parts, strict=True)
    whole = _Signal(*(Term(builder, builder.concat(pair, half.last)) for pair in pairs))
    signal = _transform_axes(whole, [-1], False, None).swap(axis)
    count = sizes.product(context.result.shape[dim] for dim in dims)
    return _normalized(signal, count, normalization)[0]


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
