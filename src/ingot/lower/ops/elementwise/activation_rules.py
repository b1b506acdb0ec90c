"""Rules for activation functions."""

import torch
from torch import Tensor
from torch.nn import functional

from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "activation",
    curated="""
        _log_softmax _prelu_kernel _safe_softmax _softmax celu elu gelu glu hardshrink hardsigmoid
        hardswish hardtanh leaky_relu log_sigmoid_forward logit mish relu silu softplus softshrink
        threshold
    """,
)


@RULES.rule(aten.rrelu_with_noise_functional.default)
def rrelu(
    source: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return functional.leaky_relu(source, (lower + upper) / 2), noise.clone()
    drawn = aten.uniform.default(source, lower, upper, generator=generator)
    slopes = torch.where(source <= 0, drawn, 1)
    return source * slopes, slopes
