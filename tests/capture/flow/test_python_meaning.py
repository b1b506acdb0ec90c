"""Staged code means what it means in Python, also on the paths that the example does not take."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from tests.helpers.support import Interpreted, assert_same, import_source

UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, 2.0, -3.0])
ODD = torch.tensor([math.nan, math.inf, 0.0])


def agrees(source, calls, dynamic_shapes=None):
    twin = copy.deepcopy(source)
    model = Interpreted(import_source(source, calls[:1], dynamic_shapes))
    with torch.no_grad():
        for x in calls:
            assert_same(model(x.clone()), twin(x.clone()), str(x))


class CountsTheNegative(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        if x[0] < 0:
            self.count += 1
        return x * self.count


class ReadsOnOnePath(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(3)

    def forward(self, x):
        y = x + self.last if x[0] < 0 else x * 2
        self.last = x * 3
        return y


class TakesTurns(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return (x, -x, x * 2)[self.calls % 3]


class Gain:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


class MakesAHelperOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = self.gain = None

    def forward(self, x):
        if self.factors is None or self.gain is None:
            self.factors, self.gain = [2.0, 3.0], Gain(len(x))
        return self.gain(x) if x[0] < 0 else x * self.factors[1]


@pytest.mark.parametrize(
    "module", [CountsTheNegative, ReadsOnOnePath, TakesTurns, MakesAHelperOnce]
)
def test_state_that_only_another_path_touches_is_kept(module):
    agrees(module().eval(), [UP, DOWN, DOWN, UP, DOWN])


class WarmsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.older = self.last = None

    def forward(self, x):
        level = 0 if self.older is None else self.older.mean()
        self.older, self.last = self.last, x * 1
        return x if self.older is None else x[x > level]


def test_a_results_size_may_come_from_data_in_some_phases_of_the_state():
    agrees(WarmsUp().eval(), [UP, DOWN, UP, DOWN, UP * 2, -UP])


def merges_constants(x):
    scale = torch.tensor(2.0) if x[0] > 0 else torch.tensor(5.0)
    return x * scale.item()


def finds_nan(x):
    value = x[0].item()
    return torch.zeros(3) if value != value else torch.ones(3)


def starts_from_infinity(x):
    best = math.inf
    for i in range(3):
        if x[i].item() < best:
            best = x[i].item()
    return torch.ones(2) * best


def returns_from_an_endless_loop(x):
    y = x.nan_to_num(1.0, 1.0).abs() + 1
    while True:
        y = y * 2
        if y.sum() > 100:
            return y


def stops_when_close(x):
    y = x.nan_to_num(1.0, 1.0).abs() + 1
    while not torch.allclose(y, y.sqrt(), atol=0.05):
        y = y.sqrt()
    return y


@pytest.mark.parametrize(
    "function",
    [
        merges_constants,
        finds_nan,
        starts_from_infinity,
        returns_from_an_endless_loop,
        stops_when_close,
    ],
)
def test_numbers_and_loops_agree_with_eager(function):
    agrees(function, [UP, DOWN, ODD])


def test_an_arm_that_no_size_can_reach():
    def always(x):
        count = len(x[x > 0])
        return x + 1 if count > 0 or count == 0 else x - 1

    agrees(always, [UP, DOWN, -UP])


def test_a_loop_over_the_rows_of_a_dynamic_axis():
    def total(x):
        result = x.new_zeros(())
        for value in x:
            result = result * 0.5 + value
        return result

    agrees(total, [torch.randn(n) for n in (3, 1, 7)], ({0: Dim("rows", min=1, max=9)},))


def test_a_loop_that_samples_until_it_accepts_is_traced_in_finite_time():
    def accepted(x):
        sample = torch.rand(())
        while sample < 0.9:
            sample = torch.rand(())
        return x * sample

    assert 0.9 <= ingot.compile(accepted, (UP,))(UP)[0] < 1


def asks_which_tensor(x):
    y = x if x[0] > 0 else x + 1
    return x * 2 if y is x else x * 3


def scales_integers_by_either_type(x):
    return torch.arange(3) * max(int(x[0] * 10), 0.5)


def asks_for_strides(x):
    square = x[:, None] * x
    return x * (square.t() if x[0] > 0 else square + 1).stride(0)


def inverts_a_truth_of_either_type(x):
    truth = False
    for value in x[x > 0]:
        truth = value > 2
    return x * ~truth


@pytest.mark.parametrize(
    "function", [asks_which_tensor, asks_for_strides, inverts_a_truth_of_either_type]
)
def test_a_question_that_a_merge_could_not_answer_is_asked_on_each_path(function):
    agrees(function, [UP, DOWN, -UP])


def test_a_dtype_that_depends_on_which_number_won_is_refused():
    with pytest.raises(ingot.UnsupportedError, match=r"float32.*int64.*test_python_meaning.py:"):
        import_source(scales_integers_by_either_type, (UP,))


def stale_if_no_round_runs(x):
    first = x * 1
    y = first if x[1] > 0 else x * 2
    first += 1
    for value in x[x > 2]:
        y = x * value
    return y


def returns_what_an_earlier_round_wrote(x):
    y = x * 1
    kept = y if x[1] > 0 else x * 2
    for value in x[x > -9]:
        if value > 2:
            return kept
        if value > 1:
            y += 1
            y = y * 1
    return y


@pytest.mark.parametrize("function", [stale_if_no_round_runs, returns_what_an_earlier_round_wrote])
def test_a_write_that_reaches_a_loops_result_is_followed_or_refused(function):
    try:
        agrees(function, [UP, DOWN, -UP, UP.flip(0)])
    except ingot.UnsupportedError as refusal:
        assert "shares its memory on some paths" in str(refusal)


def adds(n):
    low, high = 0, 1
    for _ in range(n):
        low, high = high, low + high
    return low % 1000


@pytest.mark.parametrize(
    ("compute", "fits", "too_large"),
    [
        (adds, 91, 93),
        (lambda n: n * n * n, 2**21 - 1, 2**21),
        (lambda n: -5 - n, 2**63 - 5, 2**63 - 4),
        (lambda n: n**4, 2**15, 2**16),
        (lambda n: 3 << n, 61, 62),
        (lambda n: int(n * 1e18), 9, 10),
    ],
)
def test_an_integer_beyond_64_bits_is_an_error(compute, fits, too_large):
    model = ingot.compile(lambda x: compute(x.item()), (torch.tensor(2),))
    assert model(torch.tensor(fits)) == compute(fits)
    with pytest.raises(ingot.InputError, match=r"64 bits|too large"):
        model(torch.tensor(too_large))


def test_a_number_that_is_an_int_or_a_float_stays_so_until_it_is_divided():
    def quotient(x):
        return torch.tensor(3 / max(1, x.sum().item()))

    def product(x):
        return x.long() * (2 * max(1, x.sum().item()))

    agrees(quotient, [UP, -UP])
    with pytest.raises(ingot.UnsupportedError, match=r"float32 tensor .* or a.* int64 tensor"):
        ingot.compile(product, (UP,))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
        self.gains = [1.0, 2.0, 3.0]

    def forward(self, x):
        best = int(x[0])
        return self.experts[best](x) * self.gains[best]


def test_a_module_is_chosen_by_data_and_its_index_is_checked():
    module = Routed().eval()
    agrees(module, [UP, DOWN, UP + 1, DOWN - 2])
    with pytest.raises(ingot.InputError, match="IndexError"):
        ingot.compile(module, (UP,))(UP + 2)


def test_the_jit_sees_a_change_to_a_list_that_data_indexes():
    module = Routed().eval()
    jitted = ingot.jit(module, fallback=False)
    with torch.no_grad():
        for gain in 2.0, 7.0:
            module.gains[1] = gain
            assert_same(jitted(UP), module(UP))


class SharesItsState(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.best = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3))

    def forward(self, x):
        self.total += x
        if x[0] < 0:
            self.best = self.total
        return self.total - 2 * self.best


def test_state_that_is_one_tensor_on_some_paths_only_is_refused():
    with pytest.raises(ingot.UnsupportedError, match="shares its memory on some paths"):
        import_source(SharesItsState().eval(), (UP,))


def test_the_rank_that_squeeze_gives_is_checked():
    model = ingot.compile(lambda x: x * x[x > 0].squeeze().dim(), (UP,))
    assert_same(model(-DOWN), -DOWN)
    with pytest.raises(ingot.InputError, match="squeeze"):
        model(DOWN)
