"""How far a result is from the exact one, and how far it may be."""

import math

import torch
from torch import Tensor

_NOISE_FACTOR = 8
"""An error may be this many times PyTorch's own rounding error on the same graph."""
_FLOORS = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""The error that is always allowed, by the dtype of the result."""
LOW_PRECISION_LIMITS = {"bfloat16": 0.05, "int8": 0.15, "int4": 0.3}


def error_of(actual: Tensor, exact: Tensor) -> float:
    """The larger of the relative L2 error and the largest error over the largest element.

    It is infinite if the tensors differ in shape, or in their infinities and NaNs.
    """
    if actual.shape != exact.shape:
        return math.inf
    if not (exact.is_floating_point() or exact.is_complex()):
        return float((actual != exact).double().mean()) if exact.numel() else 0.0
    wide = torch.complex128 if exact.is_complex() else torch.float64
    finite = actual.isfinite()
    rounded = exact.to(actual.dtype)[~finite]
    if not torch.isclose(actual[~finite], rounded, equal_nan=True).all():
        return math.inf
    wanted = exact.to(wide)[finite]
    difference = (actual.to(wide)[finite] - wanted).abs()
    if not difference.any():
        return 0.0
    error = float(max(difference.norm() / wanted.norm(), difference.max() / wanted.abs().max()))
    return math.inf if math.isnan(error) else error


def limit_for(dtype: torch.dtype, noise: float = 0) -> float:
    """The largest error that passes, given that PyTorch's own error is `noise`."""
    floor = _FLOORS.get(dtype.to_real(), 0)
    return max(floor, _NOISE_FACTOR * noise) if math.isfinite(noise) else floor
