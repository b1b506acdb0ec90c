"""Random operators have eager's distributions, though not its numbers."""

import math

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch.nn import functional

import ingot

COUNT = 20000
WEIGHTS = torch.tensor([0.1, 0, 2, 0.5, 1])

DISTRIBUTIONS = {
    "rand": lambda x: torch.rand(COUNT),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.float64),
    "rand in bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(COUNT),
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float64),
    "complex randn": lambda x: torch.randn(COUNT, dtype=torch.complex64).abs(),
    "randint": lambda x: torch.randint(-3, 4, (COUNT,)),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "random_": lambda x: x.to(torch.uint8).random_(),
    "random_ up to a limit": lambda x: x.clone().random_(9),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(3, 2),
    "normal": lambda x: torch.normal(x, x * 3),
    "normal of a size": lambda x: torch.normal(1, 2, (COUNT,)),
    "log_normal_": lambda x: x.clone().log_normal_(0, 0.5),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "dropout": lambda x: functional.dropout(x, 0.25),
    "alpha_dropout": lambda x: functional.alpha_dropout(x, 0.25, True).round(decimals=3),
    "gumbel_softmax": lambda x: functional.gumbel_softmax(x[:, None] * WEIGHTS)[:, 2],
    "randperm": lambda x: torch.randperm(COUNT).diff(),
    "multinomial": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 1),
    "with replacement": lambda x: torch.multinomial(x[:5] * WEIGHTS, COUNT, True),
    "without replacement": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 3)[:, 2],
    "small gamma": lambda x: torch._standard_gamma(x * 0.3),
    "large gamma": lambda x: torch._standard_gamma(x * 7),
    "dirichlet": lambda x: torch._sample_dirichlet(x[:, None] + WEIGHTS)[:, 0],
    "small poisson": lambda x: torch.poisson(x * 3),
    "large poisson": lambda x: torch.poisson(x * 40),
}


def distance(first, second):
    """The statistic of Kolmogorov and Smirnov's test for two samples."""
    first, second = (x.double().flatten().sort().values for x in (first, second))
    points = torch.cat([first, second])
    below = [torch.searchsorted(x, points, right=True) / len(x) for x in (first, second)]
    return float((below[0] - below[1]).abs().max())


LIMIT = 2.5 * math.sqrt(2 / COUNT)
"""Equal distributions exceed this once in 100,000 times."""


@pytest.mark.slow
def test_distributions():
    def draw_all(x):
        return {name: draw(x) for name, draw in DISTRIBUTIONS.items()}

    torch.manual_seed(0)
    x = torch.ones(COUNT)
    ours, eager = ingot.compile(draw_all, (x,))(x), draw_all(x)
    for name in DISTRIBUTIONS:
        assert (ours[name].dtype, ours[name].shape) == (eager[name].dtype, eager[name].shape), name
        assert distance(ours[name], eager[name]) < LIMIT, name
    assert distance(ours["randn"] * 1.2, eager["randn"]) > LIMIT
    assert ours["rand in bfloat16"].max() < 1


def test_draws_are_independent_across_operators_calls_and_iterations():
    def draws(x):
        looped = map_rows(lambda row: row + torch.rand_like(row), x)
        pair = torch.while_loop(
            lambda at, *_: at < 2,
            lambda at, _, last: (at + 1, last.clone(), torch.rand_like(last)),
            (torch.tensor(0), x[0].clone(), x[0].clone()),
        )
        chosen = torch.cond(x.sum() > 1, torch.rand_like, torch.rand_like, (x[0].clone(),))
        return torch.stack([torch.rand(COUNT), torch.rand(COUNT), *looped, *pair[1:], chosen])

    x = torch.zeros(2, COUNT)
    model = ingot.compile(draws, (x,))
    model.seed(0)
    rows = torch.cat([model(x), model(x)])
    correlations = torch.cat([rows, rows.roll(1, 1)]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 5 / math.sqrt(COUNT)


def test_a_draw_is_one_value_wherever_it_is_used():
    def shared(x):
        noise = torch.rand(x.shape[0], 1)
        return x + noise, noise * 1, functional.dropout2d(x[None, :, :, None] + 1)

    spread, noise, channels = ingot.compile(shared, (torch.zeros(64, 9),))(torch.zeros(64, 9))
    assert torch.equal(spread, noise.expand(64, 9))
    assert torch.equal(channels.amin(2), channels.amax(2)) and 0 < channels.mean() < 2


def test_seeds(tmp_path):
    x = torch.zeros(COUNT)
    compiled = ingot.compile(torch.randn_like, (x,), threads=2)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)

    ingot.build(torch.randn_like, (x,), out=tmp_path)
    loaded = ingot.load(tmp_path, threads=1)
    start = loaded(x)
    assert not torch.equal(loaded(x), start)
    for model in (compiled, loaded):
        model.seed(-7)
    assert torch.equal(compiled(x), loaded(x)) and torch.equal(compiled(x), loaded(x))
    loaded.reset()
    assert torch.equal(loaded(x), start)
    with pytest.raises(ingot.InputError, match="whole number"):
        loaded.seed(0.5)


def test_a_bad_probability_is_an_error():
    model = ingot.compile(torch.bernoulli, (torch.rand(3),))
    with pytest.raises(ingot.InputError, match="not between 0 and 1"):
        model(torch.tensor([0.5, 1.5, 0]))


@pytest.mark.parametrize("count", [1 << 14, (1 << 14) + 1, 40_000, (1 << 16) - 1])
def test_a_long_permutation_is_whole_and_shows_no_pattern(count):
    model = ingot.compile(lambda x: x[torch.randperm(count)], (every := torch.arange(count),))
    model.seed(0)
    drawn = torch.stack([model(every) for _ in range(64)])
    assert drawn.sort().values.equal(every.expand(64, -1))
    # Cells that share a row or a column of the grid must end up as far apart as any others.
    for step in (1, 128, 256, 257):
        gaps = (drawn[:, step:] - drawn[:, :-step]).remainder(count).flatten()
        counts, mean = gaps.bincount(minlength=count)[1:], len(gaps) / (count - 1)
        spread = float((counts - mean).square().mean() / mean)
        assert abs(spread - 1) < 5 * math.sqrt(2 / count)
    assert 0.4 < (drawn == every).sum(1).float().mean() < 1.7
