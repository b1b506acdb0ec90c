"""Rules for short-time Fourier transforms."""

import torch
from torch import Tensor
from torch.nn import functional

from ingot.lower.lowering import DeclinedError
from ingot.lower.ops.rule_helpers import check
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("fourier")


def _centred(window: Tensor | None, length: int | None, size: int, like: Tensor) -> Tensor:
    length = size if length is None else length
    window = like.real.new_ones(length) if window is None else window
    return functional.pad(window, ((size - length) // 2, (size - length + 1) // 2))


@RULES.rule(aten.stft.default)
def stft(
    signal: Tensor,
    size: int,
    hop: int | None = None,
    length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if align_to_window:
        raise DeclinedError("align_to_window is not supported; pad the signal instead")
    frames = signal.unfold(-1, size, hop or size // 4) * _centred(window, length, size, signal)
    transform = torch.fft.fft if frames.is_complex() or onesided is False else torch.fft.rfft
    spectra: Tensor = transform(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    as_complex = frames.is_complex() if return_complex is None else return_complex
    return spectra if as_complex else torch.view_as_real(spectra)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Sums [..., frames, size], each a hop after the last, as a few shifted copies."""
    count, size = frames.shape[-2:]
    pieces = torch.split(functional.pad(frames, (0, -size % hop)), hop, -1)
    shifted = [functional.pad(x, (0, 0, at, len(pieces) - 1 - at)) for at, x in enumerate(pieces)]
    return torch.stack(shifted).sum(0).flatten(-2)[..., : size + hop * (count - 1)]


@RULES.rule(aten.istft.default)
def istft(
    spectra: Tensor,
    size: int,
    hop: int | None = None,
    window_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    hop, window = hop or size // 4, _centred(window, window_length, size, spectra)
    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(spectra.transpose(-1, -2), size, norm="ortho" if normalized else None) * window
    signal = _overlap_add(frames, hop)
    envelope = _overlap_add((window * window).expand(frames.shape[-2:]), hop)
    start = size // 2 if center else 0
    end = signal.shape[-1] - start if length is None else start + length
    signal, envelope = signal[..., start:end], envelope[start:end]
    check(envelope.abs() >= 1e-11, "the windows of istft leave a gap")
    return functional.pad(signal / envelope, (0, end - start - signal.shape[-1]))
