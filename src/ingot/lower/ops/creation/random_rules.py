"""Rules that make each distribution of uniform and normal numbers.

Sampling by rejection makes a fixed number of proposals side by side, so that its time is bounded.
There are enough that all fail for less than one element in a billion.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from ingot.lower.lowering import DeclinedError
from ingot.lower.ops.rule_helpers import check
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("random")

_GAMMA_PROPOSALS = 8
_POISSON_PROPOSALS = 16
_POISSON_BY_INVERSION = 10
_POISSON_TERMS = 48


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def _check_own(generator: Generator | None) -> None:
    if generator is not None:
        raise DeclinedError("a compiled model has a generator of its own; leave `generator` out")


def _uniform(like: Tensor, generator: Generator | None, *more: int) -> Tensor:
    _check_own(generator)
    return torch.rand((*like.shape, *more), dtype=_wide(like.dtype))


def _normal(shape: Sequence[int], dtype: torch.dtype, generator: Generator | None) -> Tensor:
    _check_own(generator)
    return torch.randn(shape, dtype=dtype if dtype.is_complex else _wide(dtype))


def _exponential(like: Tensor, generator: Generator | None) -> Tensor:
    """Never 0 or infinite, so that its logarithm and its reciprocal are finite."""
    uniform = _uniform(like, generator)
    return -torch.log1p(-uniform.clamp(min=torch.finfo(uniform.dtype).eps / 4))


@RULES.rule(aten.uniform.default)
def uniform(
    like: Tensor, low: float = 0, high: float = 1, *, generator: Generator | None = None
) -> Tensor:
    drawn = (_uniform(like, generator) * (high - low) + low).to(like.dtype)
    return torch.where(drawn == high, low, drawn)


@RULES.rule(aten.normal_functional.default)
def normal_like(
    like: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    return (_normal(like.shape, like.dtype, generator) * std + mean).to(like.dtype)


@RULES.rule(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Any, std: Any = 1, *, generator: Generator | None = None) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if isinstance(std, Tensor):
        check(std >= 0, "a standard deviation is negative")
    shape = aten.broadcast_tensors(tensors)[0].shape
    drawn: Tensor = _normal(shape, tensors[0].dtype, generator) * std + mean
    return drawn.to(tensors[0].dtype)


@RULES.rule(aten.normal.float_float)
def normal_of_size(
    mean: float,
    std: float,
    size: Sequence[int],
    *,
    generator: Generator | None = None,
    dtype: torch.dtype | None = None,
    **_: Any,
) -> Tensor:
    return normal_like(torch.empty(size, dtype=dtype), mean, std, generator=generator)


@RULES.rule(aten.log_normal.default)
def log_normal(
    like: Tensor, mean: float = 1, std: float = 2, *, generator: Generator | None = None
) -> Tensor:
    return (_normal(like.shape, like.dtype, generator) * std + mean).exp().to(like.dtype)


@RULES.rule(aten.exponential.default)
def exponential(like: Tensor, rate: float = 1, *, generator: Generator | None = None) -> Tensor:
    return (_exponential(like, generator) / rate).to(like.dtype)


@RULES.rule(aten.geometric.default)
def geometric(like: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    return (_exponential(like, generator) / -math.log1p(-p)).ceil().to(like.dtype)


@RULES.rule(aten.cauchy.default)
def cauchy(
    like: Tensor, median: float = 0, sigma: float = 1, *, generator: Generator | None = None
) -> Tensor:
    return (median + sigma * ((_uniform(like, generator) - 0.5) * math.pi).tan()).to(like.dtype)


@RULES.rule(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli_like(like: Tensor, p: Any, *, generator: Generator | None = None) -> Tensor:
    if isinstance(p, Tensor):
        check((p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    hits: Tensor = _uniform(like, generator) < p
    return hits.to(like.dtype)


@RULES.rule(aten.bernoulli.default)
def bernoulli(p: Tensor, *, generator: Generator | None = None) -> Tensor:
    return bernoulli_like(p, p, generator=generator)


@RULES.rule(aten.native_dropout.default)
def dropout(source: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return source.clone(), torch.ones_like(source, dtype=torch.bool)
    kept = _uniform(source, None) >= p
    return source * kept * (1 / (1 - p) if p < 1 else 0), kept


@RULES.rule(getattr(aten.random, "from"))
def integers_between(
    like: Tensor, low: int, high: int | None, *, generator: Generator | None = None
) -> Tensor:
    _check_own(generator)
    if high is None and like.dtype.is_floating_point:
        high = int(2 / torch.finfo(like.dtype).eps) + 1
    elif high is None:
        high = 2 if like.dtype is torch.bool else min(torch.iinfo(like.dtype).max + 1, 2**63 - 1)
    return torch.randint(low, high, like.shape).to(like.dtype)


@RULES.rule(aten.random.default, aten.random.to)
def integers(
    like: Tensor, high: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    return integers_between(like, 0, high, generator=generator)


@RULES.rule(aten.randperm.default)
def randperm(count: int, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.randint(2**62, (count,)).argsort().to(dtype or torch.int64)


@RULES.rule(aten.multinomial.default)
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    check((weights >= 0) & (weights < math.inf), "a probability is negative, infinite or NaN")
    check(weights.sum(-1) > 0, "the probabilities add up to 0")
    if replacement and count > 1:
        totals = weights.double().cumsum(-1)
        points = _uniform(totals[..., 0], generator, count) * totals[..., -1:]
        return torch.searchsorted(totals, points, right=True).clamp(max=weights.shape[-1] - 1)
    # The first to arrive in a race of exponential times is chosen in proportion to its rate.
    speeds = weights / _exponential(weights, generator)
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def _first_accepted(proposals: Tensor, accepted: Tensor) -> Tensor:
    return proposals.gather(-1, accepted.int().argmax(-1, keepdim=True)).squeeze(-1)


@RULES.rule(aten._standard_gamma.default)
def standard_gamma(shape: Tensor, generator: Generator | None = None) -> Tensor:
    """By Marsaglia and Tsang. A shape under 1 is raised by 1, and the sample scaled back."""
    alpha = shape.double()
    d = (torch.where(alpha < 1, alpha + 1, alpha) - 1 / 3).unsqueeze(-1)
    x = _normal((*alpha.shape, _GAMMA_PROPOSALS), alpha.dtype, generator)
    v = (1 + x / (9 * d).sqrt()) ** 3
    accepted = _uniform(x, generator).log() < x * x / 2 + d * (1 - v + v.log())
    scale = torch.where(alpha < 1, (-_exponential(alpha, generator) / alpha).exp(), 1)
    drawn = (_first_accepted(d * v, accepted) * scale).to(shape.dtype)
    return drawn.clamp(min=torch.finfo(shape.dtype).tiny)


@RULES.rule(aten._sample_dirichlet.default)
def dirichlet(concentration: Tensor, generator: Generator | None = None) -> Tensor:
    gammas = standard_gamma(concentration.double(), generator)
    limits = torch.finfo(concentration.dtype)
    shares = (gammas / gammas.sum(-1, keepdim=True)).to(concentration.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)


@RULES.rule(aten.poisson.default)
def poisson(rates: Tensor, generator: Generator | None = None) -> Tensor:
    """Inverts the distribution for small rates, and uses Hoermann's rejection for large ones."""
    check(rates >= 0, "a rate is negative")
    rate = rates.double().unsqueeze(-1)

    def log_mass(count: Tensor) -> Tensor:
        return torch.xlogy(count, rate) - rate - (count + 1).lgamma()

    masses = log_mass(torch.arange(_POISSON_TERMS, dtype=rate.dtype)).exp()
    inverted = (masses.cumsum(-1) <= _uniform(rate, generator)).sum(-1)
    u, v = (_uniform(rate[..., 0], generator, _POISSON_PROPOSALS) for _ in range(2))
    edge, b = 0.5 - (u - 0.5).abs(), 0.931 + 2.53 * rate.sqrt()
    a = 0.02483 * b - 0.059
    counts = ((2 * a / edge + b) * (u - 0.5) + rate + 0.43).floor()
    height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    rejected = _first_accepted(counts, (counts >= 0) & (height.log() <= log_mass(counts)))
    return torch.where(rates < _POISSON_BY_INVERSION, inverted, rejected).to(rates.dtype)
