"""Rules for tensors made from numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "creation",
    curated="""
        arange empty_like empty_strided eye fill full linspace logspace new_empty new_empty_strided
        new_full new_ones new_zeros ones ones_like tril_indices triu_indices zero zeros zeros_like
    """,
)


def _window(
    shape: Callable[[Tensor], Tensor], length: int, periodic: bool, options: dict[str, Any]
) -> Tensor:
    """Samples `shape` from -1 to 1. A periodic window is a longer one without its last sample."""
    dtype, device = options.get("dtype") or torch.get_default_dtype(), options.get("device")
    if length <= 1:
        return torch.ones(length, dtype=dtype, device=device)
    intervals = length if periodic else length - 1
    steps = torch.arange(length, dtype=torch.float64, device=device)
    return shape((2 * steps - intervals) / intervals).to(dtype)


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
    def shape(at: Tensor) -> Tensor:
        return 0.42 + 0.5 * (math.pi * at).cos() + 0.08 * (2 * math.pi * at).cos()

    return _window(shape, length, periodic, options)


@RULES.rule(aten.bartlett_window.default, aten.bartlett_window.periodic)
def bartlett_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _window(lambda at: 1 - at.abs(), length, periodic, options)


@RULES.rule(aten.kaiser_window.default, aten.kaiser_window.periodic, aten.kaiser_window.beta)
def kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Tensor:
    def shape(at: Tensor) -> Tensor:
        return torch.i0(beta * (1 - at * at).sqrt()) / torch.i0(at.new_full((), beta))

    return _window(shape, length, periodic, options)
