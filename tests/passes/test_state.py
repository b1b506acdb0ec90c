"""State is updated in place where that is safe, and can be saved and restored."""

import copy
import random
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ingot
from ingot.ir import sizes
from ingot.ir.plan import Copy
from tests.helpers.support import assert_matches_eager, assert_same, checked_plan


class Stateful(nn.Module):
    def __init__(self, step, shape=(4, 64, 32)):
        super().__init__()
        self.step = step
        self.register_buffer("cache", torch.randn(shape))
        self.register_buffer("other", torch.randn(shape))

    def forward(self, x, at):
        return self.step(self, x, at)


def calls():
    return [(torch.randn(2, 32), torch.randperm(64)[:2]) for _ in range(3)]


def by_index(m, x, at):
    m.cache[:, at] = x
    return m.cache.sum(1)


def in_layers(m, x, at):
    for layer in range(4):
        m.cache[layer].index_copy_(0, at, x)
        x = x + (x @ m.cache[layer].t()).softmax(-1) @ m.cache[layer]
    return x


def by_slices(m, x, at):
    m.cache[1, 5:7] = x
    m.cache[2, :, 3] += x[0, 0]
    m.cache.transpose(0, 2)[:, 9, 0] = x[1]
    return x


def read_first(m, x, at):
    old, corner = m.cache[0, at], m.cache[0, :2].clone()
    m.cache[0, at] = x
    return old + m.cache[0, :2] * corner


def from_itself(m, x, at):
    m.cache[:, at] = m.cache[:, :2].clone()
    return x


def each_element(m, x, at):
    m.cache.mul_(0.9).add_(x[0])
    return m.cache.amax((0, 1))


def at_a_number(m, x, at):
    start = at[0].item() % 60
    torch._check(start >= 0)
    torch._check(start + 4 <= 64)
    m.cache[0].narrow(0, start, 2).copy_(x)
    m.cache[1, start : start + 4 : 2] = x
    m.cache.select(1, start).add_(x[0])
    return m.cache[:, start : start + 3] * 2, m.cache.select(1, start - 64) * 2


def returned(m, x, at):
    m.cache[:, at] = x
    return m.cache.clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [by_index, in_layers, by_slices, read_first, from_itself, each_element, returned, at_a_number],
)
def test_the_state_is_not_copied(step):
    first, *others = calls()
    plan = checked_plan(Stateful(step), first, other_inputs=others, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(x, Copy) for x in plan.procedures[0].steps)
    assert sizes.typical(plan.arenas[0].size) <= sizes.typical(plan.state.size) // 8


STATEMENTS = [
    "a[:, at] = x",
    "a[1].index_add_(0, at, x)",
    "a[2, 3:5] = y[:2]",
    "a[0, :2] = b[1, 4:6] * 2",
    "a[3, 1:] = a[3, :-1].clone()",
    "y = y + a[1, :8]",
    "y = y * a[0, at].sum()",
    "y = (y @ a[1, :32]).tanh() + y",
    "kept.append(a[1, :2].clone())",
    "kept.append(a.clone())",
    "kept.append(a[2].sum(0))",
    "kept.append(y @ a[0, :32])",
    "kept = [each + y[0] for each in kept]",
    "a.mul_(0.5).add_(b)",
    "a.copy_(b.flip(1))",
    "a.sub_(a.mean(-1, keepdim=True))",
    "old = a.clone(); a.copy_(b); b.copy_(old)",
    "b.copy_(a.index_copy(1, at, x.expand(4, 2, 32)))",
    "a, b = b, a",
    "a[:, at] = a[:, at.flip(0)]",
    "if at[0] > at[1]: a[2, at] = y[:2]",
    "if x[0, 0] > 0: b.copy_(a * 2)",
    "for value in x[0][x[0] > 1]: a[1, at[0]] += value * b[1, at[0]]",
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_reads_and_writes_in_any_order(seed, tmp_path):
    lines = random.Random(seed).choices(STATEMENTS, k=7)
    start = ["def step(m, x, at):", "a, b, y, kept = m.cache, m.other, x.repeat(4, 1), []"]
    (file := tmp_path / "step.py").write_text("\n    ".join([*start, *lines, "return y, kept"]))
    scope = runpy.run_path(str(file))
    first, *others = calls()
    assert_matches_eager(Stateful(scope["step"]), first, other_inputs=others, atol=2e-3, rtol=1e-3)


def test_a_mutated_input_is_updated_in_place_too():
    def step(cache, x, at):
        cache[at] = x

    plan = checked_plan(step, (torch.randn(64, 32), *calls()[0]))
    assert plan.arenas[0].size == 0


def test_a_transposed_view_is_saved_before_its_base_is_written_over():
    def step(cache, x, at):
        old = cache[:3].t().clone()
        cache[at] = x
        return (old * 2).t() + 1

    plan = checked_plan(step, (torch.randn(64, 32), torch.randn(2, 32), torch.tensor([1, 9])))
    assert not any(isinstance(x, Copy) for x in plan.procedures[0].steps)


@pytest.mark.parametrize("queries", [1, 3, 70])
@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo().min])
def test_attention_reads_only_the_filled_part_of_a_cache(queries, hidden):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask)

    query, key, value = (torch.randn(1, 2, n, 24) for n in (queries, 333, 333))
    model = None
    for filled in (-queries, 0, 15, 16, 129, 333 - queries):
        mask = torch.arange(333) <= torch.arange(queries)[:, None] + filled
        mask = mask if hidden is None else torch.where(mask, 0, hidden)
        model = model or ingot.compile(attend, (query, key, value, mask))
        stale = value.clone()
        stale[:, :, filled + queries + 16 :] = torch.nan if filled >= 0 else 0
        clean = stale.nan_to_num()
        assert_same(model(query, key, stale, mask), attend(query, key, clean, mask))


def test_state_goes_from_one_build_to_another(tmp_path):
    module, given = Stateful(in_layers), calls()
    model = ingot.compile(module, given[0])
    assert_same(model(*given[0]), module(*given[0]))
    ingot.build(copy.deepcopy(module), given[0], out=tmp_path)
    loaded = ingot.load(tmp_path)
    loaded(*given[2])
    loaded.restore_state(model.save_state())
    assert_same(loaded(*given[1]), module(*given[1]))


class Counter(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("count", torch.zeros(2))

    def forward(self, x):
        return self.count.add_(super().forward(x)).clone()


def test_bad_state_is_refused_and_changes_nothing():
    x = torch.ones(2)
    model, other = (ingot.compile(Counter(), (x,)) for _ in range(2))
    model(x)
    saved = model.save_state()
    flipped = (saved[:at] + bytes([saved[at] ^ 4]) + saved[at + 1 :] for at in range(len(saved)))
    for bad in (*flipped, *(saved[:cut] for cut in range(len(saved))), saved + b"\0"):
        with pytest.raises(ingot.FormatError, match="the session is as it was"):
            model.restore_state(bad)
    with pytest.raises(ingot.FormatError, match="another model, or with other weights"):
        model.restore_state(other.save_state())
    with pytest.raises(ingot.InputError, match="expected bytes"):
        model.restore_state("state.bin")
    assert model.save_state() == saved


def on_some_calls(m, x, at):
    if at[0] > at[1]:
        m.cache[:, at] = x
    return m.cache.sum(1)


def in_some_rounds(m, x, at):
    for value in x[0][x[0] > 0]:
        if value > 1:
            m.cache[0, at[0]] += value
        elif value < 0.2:
            return x
    return x + m.cache[0, at]


def around_a_branch(m, x, at):
    m.cache[:, at] = m.cache[:, at.flip(0)]
    if at[0] > at[1]:
        m.cache[0, at] = x
    m.cache[1, 2:4] = x
    return m.cache.sum(1)


def around_a_loop(m, x, at):
    m.cache[2, at] = m.cache[1, at.flip(0)]
    count = at[0] * 0
    while count < at[0]:
        m.cache[0, at] = x * count
        count = count + 1
    m.cache[1, 2:4] = x
    return m.cache[0, at]


def after_a_copy(m, x, at):
    """Both the old and the new value are needed, so they cannot share a buffer."""
    old = m.cache.clone()
    if at[0] > at[1]:
        m.cache[:, at] = x
    return (m.cache - old).sum(1)


@pytest.mark.parametrize(
    "step", [on_some_calls, in_some_rounds, around_a_branch, around_a_loop, after_a_copy]
)
def test_a_write_in_a_branch_or_a_loop_is_in_place(step):
    torch.manual_seed(0)
    first, *others = calls() + calls()
    module = Stateful(step)
    plan = checked_plan(module, first, other_inputs=others, atol=1e-4, rtol=1e-5)
    holds_a_copy = sizes.typical(plan.arenas[0].size) >= module.cache.nbytes
    assert holds_a_copy == (step is after_a_copy)


def test_state_that_becomes_its_own_mirror_image_is_not_written_in_place():
    def step(m, x, at):
        m.cache.copy_(m.cache.flip(1) + x[0])
        return m.cache.sum(0)

    first, *others = calls()
    assert_matches_eager(Stateful(step), first, other_inputs=others)
