"""Rules for elementwise functions."""

import torch
from torch import Tensor

from ingot.lower.lowering import DeclinedError
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "pointwise",
    curated="""
        addcdiv addcmul clamp clamp_max clamp_min deg2rad fmax fmin frac heaviside isinf isnan
        isneginf isposinf lerp logaddexp logaddexp2 logical_and logical_not logical_or logical_xor
        nan_to_num rad2deg reciprocal rsub sgn sinc special_entr special_xlog1py xlogy
    """,
)


def _fake_quantize(
    source: Tensor, scale: Tensor, zero_point: Tensor | int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    """Eager multiplies by a float32 reciprocal, which decides how halves round."""
    level = (source * scale.reciprocal()).round() + zero_point
    kept = level.nan_to_num(low).clamp(low, high)
    return ((kept - zero_point) * scale).to(source.dtype), kept == level


@RULES.rule(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize_tensor(
    source: Tensor, scale: float, zero_point: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    scales = source.new_full((1,) * source.ndim, scale, dtype=torch.float32)
    return _fake_quantize(source, scales, zero_point, low, high)


@RULES.rule(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels(
    source: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    if zero_point.is_floating_point():
        raise DeclinedError("its zero points are floats; use int32")
    shape = [-1 if other == axis else 1 for other in range(source.ndim)]
    return _fake_quantize(source, scale.reshape(shape), zero_point.reshape(shape), low, high)
