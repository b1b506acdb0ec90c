"""Keeps sizes dynamic through the PyTorch functions that would fix them.

Their schemas take a plain `int`, so a trace cannot hold a call with a symbolic one. Such a call is
decomposed as it is made. The decompositions must not branch on that size, which may be 0 or 1.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot.lower.ops.creation import factories
from ingot.lower.ops.linalg import fourier


def _spaced(
    profile: Callable[[Tensor], Tensor], ends: tuple[Any, Any], steps: int, options: dict[str, Any]
) -> Tensor:
    """Samples `profile` evenly. Each half is measured from its own end, so that both are exact."""
    at = torch.arange(steps, dtype=torch.float64, device=options.get("device"))
    first, last = (at.new_zeros(()) + x for x in ends)
    default, is_complex = torch.get_default_dtype(), first.is_complex() or last.is_complex()
    dtype = options.get("dtype") or (default.to_complex() if is_complex else default)
    # As in eager, the ends are rounded to the result's dtype first.
    first, last = (x.to(dtype).to(torch.promote_types(dtype, at.dtype)) for x in (first, last))
    intervals = at.new_full((), steps - 1).clamp(min=1)
    step, from_first = (last - first) / intervals, (at < steps // 2) | (at == 0)
    values = torch.where(from_first, first + step * at, last - step * (intervals - at))
    return profile(values).to(dtype)


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    return _spaced(lambda x: x, (start, end), steps, options)


def _logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    return _spaced(lambda x: torch.pow(base, x), (start, end), steps, options)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    settings = window, center, normalized, onesided, length, return_complex
    return fourier.istft(input, n_fft, hop_length, win_length, *settings)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    """PyTorch would choose a method by the number of points. Ingot has only this one."""
    result: Tensor = torch.cdist(x1, x2, p, "donot_use_mm_for_euclid_dist")
    return result


_TAKE_SIZES: dict[Any, Callable[..., Tensor]] = {
    torch.linspace: _linspace,
    torch.logspace: _logspace,
    torch.istft: _istft,
    torch.bartlett_window: factories.bartlett_window,
    torch.blackman_window: factories.blackman_window,
    torch.hamming_window: factories.hamming_window,
    torch.hann_window: factories.hann_window,
    torch.kaiser_window: factories.kaiser_window,
}


class KeepingSizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        if func is torch.cdist and _has_symbols(
            size for x in given if isinstance(x, Tensor) for size in x.shape
        ):
            return _cdist(*args, **kwargs)
        is_plain = kwargs.get("out") is None and not kwargs.get("requires_grad")
        if func in _TAKE_SIZES and is_plain and _has_symbols(given):
            return _TAKE_SIZES[func](*args, **kwargs)
        return func(*args, **kwargs)


def _has_symbols(values: Iterable[object]) -> bool:
    return any(isinstance(x, torch.SymInt) for x in values)
