"""Random numbers. Uniform, normal and integer draws are lowered; rules derive the rest from them.

Rejection sampling makes a fixed number of proposals in parallel, so that its time is bounded. There
are enough that all of them fail for less than one element in a billion.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Lowering, RefusedError, Table
from ingot.lower.ops.common import finish
from ingot.lower.ops.rule_helpers import assert_all, aten
from ingot.lower.ops.terms import Term, compute_dtype
from ingot.lower.policy.registry import Category

OWN_GENERATOR = "a compiled model has a generator of its own; leave `generator` out"
_SIGNIFICAND_BITS = {DType.bfloat16: 8, DType.float16: 11, DType.float32: 24, DType.float64: 53}


def _reject_generator(generator: object) -> None:
    if generator is not None:
        raise DeclinedError(OWN_GENERATOR)


def _bits(context: Context, generator: object) -> Term:
    _reject_generator(generator)
    return Term(context.builder, context.random_bits(context.result.shape))


def _fraction(bits: Term, digits: int, dtype: DType) -> Term:
    """Converts the highest `digits` bits to a number in [0, 1)."""
    whole = bits.map("shift_right", 64 - digits).cast(DType.int32 if digits < 32 else DType.int64)
    return whole.cast(compute_dtype(dtype)) * 2.0**-digits


def _uniform(context: Context, *_: object, generator: object = None, **__: object) -> Value:
    dtype = context.result.dtype
    if dtype not in _SIGNIFICAND_BITS:
        raise RefusedError("eager draws only floats this way; use randint")
    return finish(context, _fraction(_bits(context, generator), _SIGNIFICAND_BITS[dtype], dtype))


def _normal(context: Context, *_: object, generator: object = None, **__: object) -> Value:
    """The Box-Muller transform. In float32, one draw has enough bits for radius and angle."""
    dtype, first = context.result.dtype, _bits(context, generator)
    if dtype is DType.float64:
        tail = _fraction(first, 53, dtype) + 2.0**-54
        turn = _fraction(_bits(context, None), 53, dtype)
    else:
        tail = _fraction(first, 31, dtype) + 2.0**-32
        turn = _fraction(first.map("shift_left", 32), 24, dtype)
    radius = (tail.map("log") * -2).map("sqrt")
    return finish(context, radius * (turn * (2 * math.pi)).map("cos"))


def _integers(context: Context, low: Size, high: Size, generator: object) -> Value:
    span = high - low
    if not isinstance(span, int):
        context.builder.demand(span - 1, f"{low} < {high} (the range of random integers)")
    bits, is_power = _bits(context, generator), isinstance(span, int) and span.bit_count() == 1
    drawn = bits.map("and", span - 1) if is_power else bits.map("remainder", span)
    return finish(context, drawn.cast(DType.int64) + low)


def _between(first: int, has_low: bool) -> Lowering:
    def lower(context: Context, *arguments: Size, generator: object = None, **_: object) -> Value:
        low, high = arguments[first : first + 2] if has_low else (0, arguments[first])
        return _integers(context, low, high, generator)

    return lower


TABLE: Table = {
    "rand rand.generator rand_like": _uniform,
    "randn randn.generator randn_like": _normal,
    "randint randint.generator": _between(0, has_low=False),
    "randint.low randint.low_generator": _between(0, has_low=True),
    "randint_like": _between(1, has_low=False),
    "randint_like.low_dtype": _between(1, has_low=True),
}

RULES = Category("random")

_GAMMA_PROPOSALS = 8
_POISSON_PROPOSALS = 16
_MAX_INVERTED_RATE = 10
_POISSON_TERMS = 48
_SHUFFLED_COUNTS = range(1 << 14, 1 << 31)
_SHUFFLE_ROUNDS = 4


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def _draw_uniform(like: Tensor, generator: Generator | None, *more: int) -> Tensor:
    _reject_generator(generator)
    return torch.rand((*like.shape, *more), dtype=_wide(like.dtype))


def _draw_normal(shape: Sequence[int], dtype: torch.dtype, generator: Generator | None) -> Tensor:
    _reject_generator(generator)
    return torch.randn(shape, dtype=dtype if dtype.is_complex else _wide(dtype))


def _draw_exponential(like: Tensor, generator: Generator | None) -> Tensor:
    """Draws numbers that are never 0 or infinite, so their logs and reciprocals are finite."""
    uniform = _draw_uniform(like, generator)
    return -torch.log1p(-uniform.clamp(min=torch.finfo(uniform.dtype).eps / 4))


@RULES.rule(aten.uniform.default)
def uniform(like: Tensor, low: float, high: float, *, generator: Generator | None) -> Tensor:
    drawn = (_draw_uniform(like, generator) * (high - low) + low).to(like.dtype)
    return torch.where(drawn == high, low, drawn)


@RULES.rule(aten.normal_functional.default)
def normal_like(like: Tensor, mean: float, std: float, *, generator: Generator | None) -> Tensor:
    return (_draw_normal(like.shape, like.dtype, generator) * std + mean).to(like.dtype)


@RULES.rule(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Any, std: Any, *, generator: Generator | None) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if isinstance(std, Tensor):
        assert_all(std >= 0, "a standard deviation is negative")
    shape = aten.broadcast_tensors(tensors)[0].shape
    drawn: Tensor = _draw_normal(shape, tensors[0].dtype, generator) * std + mean
    return drawn.to(tensors[0].dtype)


@RULES.rule(aten.normal.float_float)
def normal_of_size(
    mean: float,
    std: float,
    size: Sequence[int],
    *,
    generator: Generator | None,
    dtype: torch.dtype | None,
    **_: Any,
) -> Tensor:
    return normal_like(torch.empty(size, dtype=dtype), mean, std, generator=generator)


@RULES.rule(aten.log_normal.default)
def log_normal(like: Tensor, mean: float, std: float, *, generator: Generator | None) -> Tensor:
    return (_draw_normal(like.shape, like.dtype, generator) * std + mean).exp().to(like.dtype)


@RULES.rule(aten.exponential.default)
def exponential(like: Tensor, rate: float, *, generator: Generator | None) -> Tensor:
    return (_draw_exponential(like, generator) / rate).to(like.dtype)


@RULES.rule(aten.geometric.default)
def geometric(like: Tensor, p: float, *, generator: Generator | None) -> Tensor:
    return (_draw_exponential(like, generator) / -math.log1p(-p)).ceil().to(like.dtype)


@RULES.rule(aten.cauchy.default)
def cauchy(like: Tensor, median: float, sigma: float, *, generator: Generator | None) -> Tensor:
    angle = (_draw_uniform(like, generator) - 0.5) * math.pi
    return (median + sigma * angle.tan()).to(like.dtype)


@RULES.rule(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli_like(like: Tensor, p: Any, *, generator: Generator | None) -> Tensor:
    if isinstance(p, Tensor):
        assert_all((p >= 0) & (p <= 1), "a probability is not between 0 and 1")
    hits: Tensor = _draw_uniform(like, generator) < p
    return hits.to(like.dtype)


@RULES.rule(aten.bernoulli.default)
def bernoulli(p: Tensor, *, generator: Generator | None) -> Tensor:
    return bernoulli_like(p, p, generator=generator)


@RULES.rule(aten.native_dropout.default)
def dropout(source: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return source.clone(), torch.ones_like(source, dtype=torch.bool)
    kept = _draw_uniform(source, None) >= p
    return source * kept * (1 / (1 - p) if p < 1 else 0), kept


@RULES.rule(getattr(aten.random, "from"))
def integers_between(
    like: Tensor, low: int, high: int | None, *, generator: Generator | None
) -> Tensor:
    _reject_generator(generator)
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
def randperm(count: int, *, dtype: torch.dtype | None, **_: Any) -> Tensor:
    is_long = isinstance(count, int) and count in _SHUFFLED_COUNTS
    order = _grid_shuffle(count) if is_long else torch.randint(2**62, (count,)).argsort()
    return order.to(dtype or torch.int64)


def _grid_shuffle(count: int) -> Tensor:
    """A Feistel network on the cells of a grid whose last row may be short.

    In turn, each row and each column is rotated by a random amount of its own. That is a bijection,
    each element of which can be computed alone. Two cells stay related only while they meet in one
    line at every turn, so with 64 or more to a line, the odds of that are below 2^-40.
    """
    width = 1 << count.bit_length() // 2
    full_rows, rest = divmod(count, width)
    rows, columns = (torch.arange(x, dtype=torch.int32) for x in (full_rows + (rest > 0), width))

    def length_of(row: Tensor) -> Tensor:
        return (count - row * width).clamp(max=width)

    def height_of(column: Tensor) -> Tensor:
        return (column < rest).int() + full_rows

    def rotated(
        at: Tensor, line: Tensor, lines: Tensor, size_of: Callable[[Tensor], Tensor]
    ) -> Tensor:
        amounts = (torch.randint(2**62, lines.shape) % size_of(lines)).int()
        moved, size = at + amounts.index_select(0, line), size_of(line)
        return torch.where(moved < size, moved, moved - size)

    cell = torch.arange(count, dtype=torch.int32)
    row, column = cell >> count.bit_length() // 2, cell & width - 1
    for _ in range(_SHUFFLE_ROUNDS):
        column = rotated(column, row, rows, length_of)
        row = rotated(row, column, columns, height_of)
    return row * width + column


@RULES.rule(aten.multinomial.default)
def multinomial(
    weights: Tensor, count: int, replacement: bool, *, generator: Generator | None
) -> Tensor:
    assert_all((weights >= 0) & (weights < math.inf), "a probability is negative, infinite or NaN")
    assert_all(weights.sum(-1) > 0, "the probabilities add up to 0")
    if replacement and count > 1:
        totals = weights.double().cumsum(-1)
        points = _draw_uniform(totals[..., 0], generator, count) * totals[..., -1:]
        return torch.searchsorted(totals, points, right=True).clamp(max=weights.shape[-1] - 1)
    # The smallest of several exponential variables is each one with odds proportional to its rate.
    speeds = weights / _draw_exponential(weights, generator)
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def _first_accepted(proposals: Tensor, accepted: Tensor) -> Tensor:
    return proposals.gather(-1, accepted.int().argmax(-1, keepdim=True)).squeeze(-1)


@RULES.rule(aten._standard_gamma.default)
def standard_gamma(shape: Tensor, generator: Generator | None) -> Tensor:
    """Marsaglia and Tsang's method. A shape under 1 is raised by 1, and the sample scaled back."""
    alpha = shape.double()
    d = (torch.where(alpha < 1, alpha + 1, alpha) - 1 / 3).unsqueeze(-1)
    x = _draw_normal((*alpha.shape, _GAMMA_PROPOSALS), alpha.dtype, generator)
    v = (1 + x / (9 * d).sqrt()) ** 3
    accepted = _draw_uniform(x, generator).log() < x * x / 2 + d * (1 - v + v.log())
    scale = torch.where(alpha < 1, (-_draw_exponential(alpha, generator) / alpha).exp(), 1)
    drawn = (_first_accepted(d * v, accepted) * scale).to(shape.dtype)
    return drawn.clamp(min=torch.finfo(shape.dtype).tiny)


@RULES.rule(aten._sample_dirichlet.default)
def dirichlet(concentration: Tensor, generator: Generator | None) -> Tensor:
    gammas = standard_gamma(concentration.double(), generator)
    limits = torch.finfo(concentration.dtype)
    shares = (gammas / gammas.sum(-1, keepdim=True)).to(concentration.dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)


@RULES.rule(aten.poisson.default)
def poisson(rates: Tensor, generator: Generator | None) -> Tensor:
    """Inverts the distribution for small rates, and uses Hoermann's rejection for large ones."""
    assert_all(rates >= 0, "a rate is negative")
    rate = rates.double().unsqueeze(-1)

    def log_mass(count: Tensor) -> Tensor:
        return torch.xlogy(count, rate) - rate - (count + 1).lgamma()

    masses = log_mass(torch.arange(_POISSON_TERMS, dtype=rate.dtype)).exp()
    inverted = (masses.cumsum(-1) <= _draw_uniform(rate, generator)).sum(-1)
    u, v = (_draw_uniform(rate[..., 0], generator, _POISSON_PROPOSALS) for _ in range(2))
    edge, b = 0.5 - (u - 0.5).abs(), 0.931 + 2.53 * rate.sqrt()
    a = 0.02483 * b - 0.059
    counts = ((2 * a / edge + b) * (u - 0.5) + rate + 0.43).floor()
    height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    rejected = _first_accepted(counts, (counts >= 0) & (height.log() <= log_mass(counts)))
    return torch.where(rates < _MAX_INVERTED_RATE, inverted, rejected).to(rates.dtype)


GRADIENTS = Category("backward")


@GRADIENTS.rule(aten.native_dropout_backward.default)
def dropout_backward(gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
    return gradient * mask * scale
