"""What staging makes of checks, sizes, state and long loops, and what it refuses."""

import copy
import importlib.util
import math
import threading

import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot.ir.control import Branch, Loop, While
from tests.helpers.support import Interpreted, assert_matches_eager, assert_same, import_source

ROWS = ({0: Dim("rows", min=1, max=24)},)
UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, 2.0, -3.0])


def ops_of(program, kind):
    return [x.op for e in program.entries for x in e.graph.walk() if isinstance(x.op, kind)]


def agrees(source, calls, dynamic_shapes=None):
    """Compares on the interpreter alone, which needs no C compiler. Returns the Program."""
    twin = copy.deepcopy(source)
    captured = import_source(source, calls[:1], dynamic_shapes)
    model = Interpreted(captured)
    with torch.no_grad():
        for x in calls:
            assert_same(model(x.clone()), twin(x.clone()), str(x))
    return captured.program


def vectors(*sizes):
    return [torch.randn(size) for size in sizes]


def test_a_raise_or_an_assertion_is_a_check_with_the_models_words():
    def checked(x):
        assert x[1] > 0, f"the middle is {x[1].item():.1f}"
        if x[0] > 0:
            if x[2] > 5:
                raise ValueError(f"{x} ends too high")
        elif x[2] < -5:
            raise KeyError("low")
        return x * 2

    model = ingot.compile(checked, (UP,))
    assert_same([model(UP), model(DOWN)], [UP * 2, DOWN * 2])
    for x, text in (-UP, r"the middle is \?"), (UP * 2, r"ValueError: \? ends"), (DOWN * 2, "low"):
        with pytest.raises(ingot.InputError, match=text + r".*test_staging.py:\d+"):
            model(x)


def test_so_is_torchs_own_assertion_whose_message_python_always_formats():
    def checked(x):
        kept = x[x > 0]
        torch._assert(kept.ndim == 1, f"the shape is {kept.shape}")
        torch._assert(kept.sum() > 3, f"{len(kept)} are too little")
        return kept * 2

    model = Interpreted(import_source(checked, (UP,)))
    assert_same(model(UP), UP * 2)
    with pytest.raises(ingot.InputError, match=r"\? are too little"):
        model(DOWN)


def test_an_arm_that_only_raises_costs_no_branch_and_tells_the_rest():
    def largest(x):
        kept = x[x > 2]
        if len(kept) == 0:
            raise ValueError("nothing is kept")
        return kept.max()

    captured = import_source(largest, (UP,))
    assert not ops_of(captured.program, Branch) and Interpreted(captured)(UP) == 3
    with pytest.raises(ingot.InputError, match="nothing is kept"):
        Interpreted(captured)(DOWN)


def test_a_check_in_an_arm_only_holds_there():
    def pairs(x):
        kept = x[x > 0]
        return (kept + x).sum() if x.min() > 0 else kept.sum()

    agrees(pairs, [UP, DOWN, -UP])


def test_a_loop_that_finds_nothing_may_raise():
    def first_above(x):
        for value in x[x > -9]:
            if value > 2:
                return value
        raise LookupError("none is above 2")

    model = Interpreted(import_source(first_above, (UP,)))
    assert model(UP) == 3
    with pytest.raises(ingot.InputError, match="none is above 2"):
        model(DOWN)


def test_a_branch_on_constants_is_folded():
    table = torch.tensor([0.5, 1.0, 2.0])

    def scaled(x):
        for factor in table.double() * torch.linspace(1, 2, 3):
            x = x * 2 if factor > 1 else x + 1
        return x

    assert not ops_of(agrees(scaled, [UP]), Branch)


@torch.enable_grad()
def as_gradient(x, total):
    weight = torch.ones(3, requires_grad=True)
    weight.grad = total
    (weight * x).sum().backward()


@pytest.mark.parametrize(
    "write",
    [
        lambda x, to: nn.functional.batch_norm(x.expand(2, 3), to, torch.ones(3), training=True),
        lambda x, to: torch.ops.aten.max(x[None], 0, max=to, max_values=torch.zeros(3).long()),
        as_gradient,
    ],
)
def test_what_an_operator_writes_on_the_side_is_no_constant(write):
    def signed(x):
        write(x, total := torch.zeros(3))
        return x + 1 if total.sum() > 0 else x

    agrees(signed, [DOWN, UP])


def test_a_random_number_is_no_constant():
    def either(x):
        return x.repeat(9) if torch.rand(2).sum() > 1 else -x.repeat(9)

    model = Interpreted(import_source(either, (UP,)))
    assert {float(model(UP)[0]) for _ in range(30)} == {1, -1}


def padded_to_four(x):
    if x.shape[0] % 4:
        x = nn.functional.pad(x, (0, 4 - x.shape[0] % 4))
    return x.view(-1, 4).sum(1)


def long_ones_lose_their_head(x):
    if len(x) > 10:
        return nn.functional.avg_pool1d(x[None, 8:], 3)[0].sum()
    return x.sum()


def converts_sizes(x):
    half = int(len(x) / 2)
    return x[half:] / math.sqrt(x.shape[0]) + min(len(x), 5) * float(x.shape[0])


def runs_over_rows(x):
    level, levels = x[0], []
    for at in range(x.shape[0]):
        level = level / 2 + x[at]
        levels.append(level)
    return torch.stack(levels) + x


@pytest.mark.slow
@pytest.mark.parametrize("example", [6, 12])
@pytest.mark.parametrize(
    "function", [padded_to_four, long_ones_lose_their_head, converts_sizes, runs_over_rows]
)
def test_dynamic_sizes_survive_python(function, example):
    others = [(x,) for x in vectors(*range(1, 15))]
    program = assert_matches_eager(
        function, tuple(vectors(example)), dynamic_shapes=ROWS, other_inputs=others
    )
    results = (size for x in program.entries[0].graph.results for size in x.shape)
    assert not any(map(ingot.ir.sizes.from_data, results))


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(2, 2)

    def forward(self, x):
        state, states = x[0], []
        for step in range(len(x)):
            state = (self.cell(state) + x[step]).tanh()
            states.append(state)
        return torch.stack(states)


def test_a_long_loop_stays_a_loop_with_fixed_sizes():
    program = agrees(Recurrence(), [torch.randn(300, 2)])
    (loop,) = ops_of(program, Loop | While)
    assert loop.count == 299 and len(list(program.entries[0].graph.walk())) < 60


@pytest.mark.slow
def test_a_long_loop_that_needs_its_counter_is_unrolled():
    weights = [step / 100 for step in range(66)]

    def weighted(x):
        for step in range(66):
            x = x * weights[step] + x[: step % 3].sum()
        return x

    assert not ops_of(agrees(weighted, [UP]), Loop | While)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(3))
        self.last, self.opened, self.calls, self.was_open = torch.ones(3), 0, 0, False

    def forward(self, x):
        before = self.was_open
        self.calls += 1
        self.was_open = False
        if x[0] > 0:
            self.total += x
            self.last, self.was_open = x * 2, True
            self.opened += 1
        y = self.total + self.last * self.opened
        return -y if before or self.calls % 5 == 0 else y


@pytest.mark.slow
def test_state_changes_on_some_paths():
    module = Gate()
    agrees(module, [DOWN, UP, DOWN, DOWN, DOWN, UP, UP, *vectors(*[3] * 40)])
    assert (module.opened, module.was_open, float(module.total.sum())) == (0, False, 0)


def test_a_write_reaches_the_input_on_the_paths_where_it_does_in_eager():
    def bumped(x):
        y = x
        if x[0] > 0:
            y = x * 2
        y += 1
        return y.sum()

    assert_matches_eager(bumped, (UP,), other_inputs=[(DOWN,)])


def test_paths_of_different_types_are_kept_apart_into_a_caller():
    def prepared(x):
        x.mul_(2)
        return (torch.sin, x[None]) if x[0] > 0 else (torch.cos, x)

    def outer(x):
        function, y = prepared(x)
        return function(y).sum(-1).sum()

    assert_matches_eager(outer, (UP,), other_inputs=[(DOWN,)])


def test_a_list_may_grow_in_a_callee():
    def collect(into, x):
        for value in x[x > 0]:
            into.append(value)

    def outer(x):
        found = [x[0]]
        collect(found, x)
        return torch.stack(found)

    agrees(lambda x: outer(x), [UP, DOWN, -UP])


class Signed:
    def __init__(self, x):
        self.value = x
        if x[0] > 0:
            self.value = x * 2
            return
        self.value = -x


def test_a_constructor_may_return_early():
    agrees(lambda x: Signed(x).value, [UP, DOWN])


class Base(nn.Module):
    def forward(self, x):
        return x + 1


class Derived(Base):
    __scale = 3

    def forward(self, x, *, shift: float = 0.5):
        if x[0] > 0:
            y: torch.Tensor = super().forward(x) * self.__scale
            return y
        return x + shift


def test_a_method_keeps_its_meaning_and_its_code():
    code = Derived.forward.__code__
    agrees(Derived(), [UP, DOWN])
    assert Derived.forward.__code__ is code


def test_another_thread_runs_rewritten_code_as_it_was_written(monkeypatch):
    def steps(x):
        count = 0
        while x.sum() > 0 and count < 9:
            x, count = x - 1, count + 1
        return [count for _ in x if count]

    found, export = [], torch.export.export

    def export_after_a_call(*args, **kwargs):
        thread = threading.Thread(target=lambda: found.append((steps.__code__, steps(UP))))
        thread.start()
        thread.join()
        return export(*args, **kwargs)

    monkeypatch.setattr(torch.export, "export", export_after_a_call)
    import_source(lambda x: torch.tensor(steps(x)), (UP,))
    assert found[-1][0] is not steps.__code__ and found[-1][1] == [2, 2, 2]


def differs_in_type(x):
    return x if x[0] > 0 else x.long()


def returns_a_growing_list(x):
    return [value for value in x[x > 0]]  # noqa: C416


def catches_its_own_error(x):
    try:
        if x[0] > 0:
            raise ValueError
    except ValueError:
        return -x
    return x


def advances_an_iterator(x):
    factors = iter([2, 3])
    if x[0] > 0:
        x = x * next(factors)
    return x * next(factors)


def changes_a_list_with_two_names(x):
    first, second = [x], [-x]
    chosen = first if x[0] > 0 else second
    chosen[0] = x * 5
    return first[0] + second[0]


def writes_to_an_item_of_a_list(x):
    level, levels = x.clone(), []
    while level.sum() < 20:
        level.abs_().add_(1)
        levels.append(level)
    return torch.stack(levels)


def extends_the_list_of_its_loop(x):
    queue = [x[0], x[1]]
    for value in queue:
        if value < 0:
            queue.append(-value)
        x = x + value
    return x


def recurses_on_data(x):
    return recurses_on_data(x - 1) * 2 if x.sum() > 0 else x


def changes_a_record_by_its_old_name(x):
    found, last = [], [0, 0]
    if x[0] > 0:
        found.append(last)
    last[1] = 5
    return torch.tensor(found)


def changes_a_record_in_its_list(x):
    found = [[0, 0]]
    for at in (x > 0).nonzero()[:, 0].tolist():
        found.append([at, at])
    found[-1][1] = 5
    return torch.tensor(found)


def sorts_by_data(x):
    return torch.stack(sorted(x))


def writes_to_a_slice_of_a_list(x):
    found = [x * 1]
    if x[0] > 0:
        found.append(x * 2)
    for last in found[-1:]:
        last += 1
    return torch.stack(found)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (differs_in_type, "float32 tensor of rank 1 or a int64 tensor"),
        (returns_a_growing_list, "list whose length depends on data.*torch.stack"),
        (catches_its_own_error, "catches an exception"),
        (advances_an_iterator, "advances an iterator"),
        (changes_a_list_with_two_names, "changes a list that is another on some paths"),
        (writes_to_an_item_of_a_list, "write in place"),
        (extends_the_list_of_its_loop, "changes the length of a list"),
        (recurses_on_data, "calls itself.*while"),
        (changes_a_record_by_its_old_name, "changes a list that is another on some paths"),
        (changes_a_record_in_its_list, "changes an item of a list"),
        (sorts_by_data, "values in a tensor; test it with if"),
        (writes_to_a_slice_of_a_list, "write in place"),
    ],
)
def test_what_cannot_be_staged_is_refused(function, text):
    with pytest.raises(ingot.UnsupportedError, match=text) as refusal:
        import_source(function, (UP,))
    assert function is returns_a_growing_list or "test_staging.py:" in str(refusal.value)


def test_a_function_whose_source_is_gone_or_edited_is_refused(tmp_path):
    text, file = "def f(x):\n    return x + 1 if x[0] > 0 else x\n", tmp_path / "edited.py"
    file.write_text(text)
    spec = importlib.util.spec_from_file_location("edited", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(text.replace("1", "2"))
    exec(text, scope := {})
    for function in module.f, scope["f"]:
        with pytest.raises(ingot.UnsupportedError, match=r":2.*source is missing or has been edit"):
            import_source(function, (UP,))


def operator_then_branch(x):
    (y,) = torch.while_loop(lambda y: y.sum() < 9, lambda y: (y + 2,), (x,))
    return y * 2 if y[0] > 3 else y


def operator_in_a_branch(x):
    y = x * 1
    if x[0] > 0:
        y.add_(1)
        y = torch.cond(y.sum() > 10, lambda a: a * y, lambda a: a - y, (x,))
    return y


def operator_in_a_loop(x):
    while x.sum() < 20:
        x = torch.cond(x[0] > 4, lambda a: a + 3, lambda a: a + 1, (x,))
    return x


@pytest.mark.parametrize(
    "program", [operator_then_branch, operator_in_a_branch, operator_in_a_loop]
)
def test_pytorchs_own_control_flow_mixes_with_pythons(program):
    agrees(program, [UP, DOWN, UP * 4])
