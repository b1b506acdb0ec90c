"""What a model keeps in Python from call to call becomes state, or is shown to be a cache."""

import collections
import copy
import dataclasses
import functools
import re
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot.capture.state.model_state import StateMachine
from ingot.ir.control import Branch
from tests.helpers.support import Interpreted, assert_matches_eager, assert_same, import_source


class Model(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in copy.deepcopy(attributes).items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def model(**attributes):
    """Makes a function of `self` and `x` into what makes a module with these attributes."""
    return lambda step: functools.wraps(step)(functools.partial(Model, step, **attributes))


def snapshot(value):
    """Tells apart two states of an object that differ in any value or identity."""
    if isinstance(value, torch.Tensor):
        return id(value), value.tolist(), value._version
    if isinstance(value, dict):
        return id(value), [(key, snapshot(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return id(value), list(map(snapshot, value))
    return (id(value), snapshot(vars(value))) if hasattr(value, "__dict__") else repr(value)


def captured_like_eager(make, lengths=(3,) * 8, **arguments):
    module = make()
    twin, before = copy.deepcopy(module), snapshot(module)
    captured = import_source(module, torch.randn(lengths[0]), **arguments)
    assert snapshot(module) == before
    compiled = Interpreted(captured)
    with torch.no_grad():
        for length in lengths:
            x = torch.randn(length)
            assert_same(compiled(x), twin(x.clone()))
    return captured.program.entries[0]


@model(total=torch.zeros(3), seen=0)
def running_mean(self, x):
    self.total, self.seen = self.total + x, self.seen + 1
    return self.total / self.seen


@model(total=torch.zeros(3))
def in_place(self, x):
    self.total += x
    return self.total * 1


@model(pair=(torch.zeros(3), torch.ones(3)))
def swapped(self, x):
    self.pair = self.pair[1], self.pair[0] + x
    return self.pair[0] * 2


@model(rows=[torch.zeros(3), {"last": torch.ones(3)}])
def nested(self, x):
    self.rows[0], self.rows[1]["last"] = self.rows[1]["last"] * 2, x + self.rows[0]
    return self.rows[0] + x


@model(rows=[torch.zeros(3), torch.ones(3)])
def written_through_a_list(self, x):
    self.rows[1][:2].add_(x[1:])
    return self.rows[0] + self.rows[1]


@model(clock=0.0)
def phase_of_a_wave(self, x):
    self.clock = (self.clock + 0.3) % 1.0
    return x * self.clock


@model(peak=0.0)
def number_from_data(self, x):
    self.peak = 0.5 * self.peak + x.max().item()
    return x - self.peak


@model(inner=types.SimpleNamespace(last=torch.zeros(3)))
def in_an_object(self, x):
    self.inner.last = self.inner.last * 0.5 + x
    return self.inner.last


@pytest.mark.parametrize(
    "make",
    [
        running_mean,
        in_place,
        swapped,
        nested,
        written_through_a_list,
        phase_of_a_wave,
        number_from_data,
        in_an_object,
    ],
)
def test_state_of_one_form_needs_no_branch(make):
    entry = captured_like_eager(make)
    assert entry.signature.state and not any(isinstance(x.op, Branch) for x in entry.graph.nodes)


@model(gru=nn.GRU(3, 4), hidden=None)
def starts_as_none(self, x):
    out, self.hidden = self.gru(x[None], self.hidden)
    return out


@model()
def starts_absent(self, x):
    self.last = x + getattr(self, "last", 1.0)
    return self.last


@model(tail=torch.empty(0))
def starts_empty(self, x):
    joined = torch.cat([self.tail, x])
    self.tail = joined[-4:]
    return joined.sum()


@model(window=collections.deque(maxlen=3))
def fills_a_deque(self, x):
    self.window.append(x)
    return torch.stack(list(self.window)).mean(0)


@model(window=[])
def trims_a_list(self, x):
    self.window.append(x)
    self.window = self.window[-2:]
    return sum(self.window)


@model(is_odd=False)
def toggles(self, x):
    self.is_odd = not self.is_odd
    return x.sin() if self.is_odd else x.cos()


@model(is_first=True)
def differs_only_on_rare_inputs(self, x):
    limit, self.is_first = 1e6 if self.is_first else 1e7, False
    return (x * 1e7).clamp(max=limit) / 1e7


@model(calls=0, total=torch.zeros(3), position=0, ring=[torch.zeros(3), torch.ones(3)])
def ring_beside_a_counter(self, x):
    oldest, self.ring[self.position] = self.ring[self.position], x * 1
    self.position, self.calls = (self.position + 1) % 2, self.calls + 1
    return oldest * self.calls


@model(left=2)
def warms_up(self, x):
    self.left = max(self.left - 1, 0)
    return x * 0 if self.left else x


@dataclasses.dataclass
class Memory:
    mean: torch.Tensor
    count: int


@model(memory=None)
def replaces_an_object(self, x):
    old = self.memory or Memory(torch.zeros(3), 0)
    self.memory = Memory(old.mean + x, old.count + 1)
    return self.memory.mean / self.memory.count


@model(first=None, second=None)
def one_tensor_in_two_places(self, x):
    if self.first is None:
        self.first = self.second = torch.zeros(3)
    self.first.add_(x)
    return self.second * 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        starts_as_none,
        starts_absent,
        starts_empty,
        fills_a_deque,
        trims_a_list,
        toggles,
        differs_only_on_rare_inputs,
        ring_beside_a_counter,
        warms_up,
        replaces_an_object,
        one_tensor_in_two_places,
    ],
)
def test_state_that_changes_its_form(make):
    assert captured_like_eager(make).signature.state


@pytest.mark.slow
def test_phases_run_in_c_and_in_a_runtime_and_are_saved():
    later = [(torch.randn(3),) for _ in range(4)]
    assert_matches_eager(fills_a_deque(), later[0], other_inputs=later)
    module, x = starts_as_none(), torch.randn(3)
    compiled = ingot.compile(module, x)
    first, saved, second = compiled(x), compiled.save_state(), compiled(x)
    compiled.restore_state(saved)
    assert_same(compiled(x), second)
    compiled.reset()
    assert_same(compiled(x), first)
    assert ingot.verify(module, x).passed and module.hidden is None


@model(key=None, gain=torch.ones(1))
def keyed_by_shape(self, x):
    if self.key != x.shape:
        self.gain, self.key = torch.arange(x.shape[0]) + 10.0, x.shape
    return x * self.gain


@model(tables={})
def dict_by_length(self, x):
    if (length := x.shape[0]) not in self.tables:
        self.tables[length] = torch.arange(length).float().cos()
    return x + self.tables[length]


@model(table=None, length=0)
def table_that_grows(self, x):
    if x.shape[0] > self.length:
        self.length, self.table = x.shape[0], torch.arange(x.shape[0]).type_as(x).sqrt()
    return x + self.table[: x.shape[0]]


@functools.lru_cache
def ramp(length):
    return torch.arange(length) * 0.5


@model()
def cached_function(self, x):
    return x + ramp(x.shape[0])


@model(features={}, log=[])
def written_and_not_kept(self, x):
    self.attention = self.features["hidden"] = x.softmax(0)
    self.log.append(x.sum())
    return self.features["hidden"] * 2


@model(width=8, weight=nn.Parameter(torch.ones(1)), scaled=None)
def settles(self, x):
    self.width = min(self.width, 2)
    if self.scaled is None:
        self.scaled = self.weight * 3
    return x * self.width * self.scaled


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        keyed_by_shape,
        dict_by_length,
        table_that_grows,
        cached_function,
        written_and_not_kept,
        settles,
    ],
)
def test_a_cache_is_no_state(make, is_dynamic):
    shapes = ({0: Dim("n", min=1, max=9)},) if is_dynamic else None
    lengths = (3, 5, 2, 5, 1, 3) if is_dynamic else (3, 3)
    assert not captured_like_eager(make, lengths, dynamic_shapes=shapes).signature.state


@model(calls=0, last=None)
def changes_late(self, x):
    self.calls = min(self.calls + 1, 7)
    previous, self.last = self.last, x * 2
    return x + previous if self.calls == 7 else x


def test_state_is_found_deep_in_a_model_that_shares_a_layer():
    def make():
        activation = nn.SiLU()
        inner = Model(lambda self, x: self.part(activation(x)), part=changes_late())
        return Model(lambda self, x: self.net(x), net=nn.Sequential(activation, activation, inner))

    assert captured_like_eager(make, (3,) * 9).signature.state


def test_the_attributes_of_a_weight_are_read():
    @model(weight=nn.Parameter(torch.ones(3)), calls=0)
    def warms_up(self, x):
        self.calls = min(self.calls + 1, 9)
        return x * self.weight + (self.calls >= getattr(self.weight, "delay", 99))

    def make():
        module = warms_up()
        module.weight.delay = 9
        return module

    compiled, twin, x = Interpreted(import_source(make(), torch.ones(3))), make(), torch.randn(3)
    assert_same([compiled(x) for _ in range(10)], [twin(x).detach() for _ in range(10)])


def test_only_the_version_of_a_constant_weight_is_read():
    def counting(name):
        @model(fixed=nn.Buffer(torch.ones(3)), total=nn.Buffer(torch.ones(3)))
        def reads(self, x):
            self.total.add_(1)
            return x + (getattr(self, name)._version > 50)

        return reads

    captured_like_eager(counting("fixed"))
    with pytest.raises(ingot.UnsupportedError, match=r"reads the version of .* at test_state"):
        captured_like_eager(counting("total"))


def test_a_weak_set_is_watched():
    seen, layers = weakref.WeakSet(), [nn.ReLU() for _ in range(10)]

    def fills(x):
        seen.add(layers[min(len(seen), 9)])
        return x + (len(seen) > 9)

    with pytest.raises(ingot.UnsupportedError, match=r"seen\.data"):
        import_source(fills, torch.ones(3))
    assert not seen


def test_what_c_keeps_in_an_object_is_not_assigned():
    @model(error=ValueError(0))
    def counts(self, x):
        self.error.args = (self.error.args[0] + 1,)
        return x + (self.error.args[0] > 50)

    with pytest.raises(ingot.UnsupportedError, match=r"assigns to self.error.args at test_state"):
        captured_like_eager(counts)


def test_a_weight_may_hold_a_cache_but_no_state():
    @model(weight=nn.Parameter(torch.ones(3)))
    def caches(self, x):
        if not hasattr(self.weight, "doubled"):
            self.weight.doubled = self.weight * 2
        return x * self.weight.doubled

    @model(weight=nn.Parameter(torch.ones(3)))
    def counts(self, x):
        self.weight.calls = getattr(self.weight, "calls", 0) + 1
        return x * self.weight + (self.weight.calls > 50)

    captured_like_eager(caches)
    with pytest.raises(ingot.UnsupportedError, match=r"in self.weight.calls at test_state.py:\d+"):
        captured_like_eager(counts)


def test_entry_points_share_what_python_keeps():
    class Stream(nn.Module):
        last = None

        def forward(self, x):
            previous, self.last = self.last, x * 2
            return x if previous is None else x + previous

        def peek(self):
            return torch.zeros(2) if self.last is None else self.last

        def clear(self):
            self.last = None

    ours, theirs, x = Stream(), Stream(), torch.randn(2)
    names = "peek", "forward", "clear"
    compiled = Interpreted(import_source({k: getattr(ours, k) for k in names}, {"forward": x}))
    for name in ["peek", "forward", "peek", "forward", "clear", "peek", "forward", "forward"]:
        given = [torch.randn(2)] * (name == "forward")
        assert_same(compiled[name](*given), getattr(theirs, name)(*given))
    assert "last" not in vars(ours)


TOTAL = torch.zeros(2)


def test_globals_cells_and_modules_in_containers():
    norms, calls = [nn.BatchNorm1d(2)], 0

    def step(x):
        global TOTAL
        nonlocal calls
        TOTAL, calls = TOTAL + x.sum(0), calls + 1
        norms[0](x)
        return TOTAL * calls + norms[0].running_mean

    first = TOTAL
    compiled = Interpreted(import_source(step, torch.ones(3, 2)))
    assert TOTAL is first and calls == 0 and not norms[0].running_mean.any()
    for _ in range(3):
        assert_same(compiled(x := torch.randn(3, 2)), step(x).detach())


@model(history=[])
def grows_for_ever(self, x):
    self.history.append(x)
    return sum(self.history)


@model(calls=0)
def counts_digits_in_python(self, x):
    self.calls += 1
    return x * len(bin(self.calls % 3))


@model(history=collections.deque(maxlen=2))
def returns_more_later(self, x):
    self.history.append(x)
    return torch.cat(list(self.history))


@model(layer=None)
def makes_a_layer(self, x):
    self.layer = self.layer or nn.Linear(3, 3)
    return self.layer(x)


@model(whole=torch.zeros(6), half=None)
def keeps_a_view(self, x):
    previous = x if self.half is None else self.half * 1
    self.whole = self.whole + 1
    self.half = self.whole[:3]
    self.whole.mul_(2)
    return previous


@model(whole=torch.zeros(6), half=None)
def writes_beneath_a_kept_view(self, x):
    self.whole.add_(1)
    previous = x if self.half is None else self.half * 1
    self.half = self.whole[:3]
    return previous


@model(seed=1)
def multiplies_large_integers(self, x):
    self.seed = self.seed * 6364136223846793005 % 1000003
    return x * self.seed


def test_a_kept_view_is_fine_while_nothing_writes_beneath_it():
    captured_like_eager(keeps_a_view)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (grows_for_ever, r"never settles .* self.history at test_state.py:\d+ .*maxlen"),
        (counts_digits_in_python, r"value of self.calls in Python at test_state.py:\d+ .*% 3"),
        (returns_more_later, r"float32\[6\] in place of float32\[3\]"),
        (makes_a_layer, r"new Linear in self.layer at test_state.py:\d+"),
        (writes_beneath_a_kept_view, r"memory that half shares with whole at test_state.py"),
        (multiplies_large_integers, r"64 bits to compute self.seed at test_state.py"),
    ],
)
def test_what_cannot_be_state_is_refused_and_left_alone(make, text, monkeypatch):
    monkeypatch.setattr("ingot.capture.state.model_state._MOST_PHASES", 4)
    module = make()
    before = snapshot(module)
    with pytest.raises(ingot.UnsupportedError, match=text):
        import_source(module, torch.ones(3))
    assert snapshot(module) == before


@model(first=None)
def keeps_its_first_length(self, x):
    if self.first is None:
        self.first = torch.arange(x.shape[0])
    return x * self.first.sum()


def test_state_of_a_dynamic_size_is_refused():
    with pytest.raises(ingot.UnsupportedError, match=r"dynamic size in self.first at test_state"):
        import_source(keeps_its_first_length(), torch.ones(3), ({0: Dim("n", min=2)},))


@model(gains={})
def keeps_a_gain_for_each_length(self, x):
    return x * self.gains.setdefault(x.shape[0], 2)


def test_a_dynamic_size_that_is_kept_as_a_key_is_refused_at_its_line():
    with pytest.raises(ingot.UnsupportedError, match=r"a set at test_state.*gains.setdefault"):
        import_source(keeps_a_gain_for_each_length(), torch.ones(3), ({0: Dim("n")},))


def test_a_table_that_is_looked_up_by_a_dynamic_size_is_refused():
    with pytest.raises(ingot.UnsupportedError, match=re.escape("in a dict or a set at test_state")):
        import_source(lambda x: x * {5: 2}.get(x.shape[0], 1), torch.ones(3), ({0: Dim("n")},))


def test_an_array_over_the_memory_of_state_is_refused():
    module = Model(lambda self, x: x * float(self.array[0]) + self.total.add_(1))
    module.total = nn.Buffer(torch.zeros(1))
    module.array = module.total.numpy()
    with pytest.raises(ingot.UnsupportedError, match=r"as the array self.array"):
        import_source(module, torch.ones(3))
    assert np.array_equal(module.array, [0])


def test_objects_that_cannot_be_looked_into():
    class Hostile(tuple):
        def __len__(self):
            raise NotImplementedError

        __iter__ = __eq__ = __bool__ = __repr__ = __len__
        __class__ = property(__len__)

    class Closed:
        def __getattribute__(self, name):
            if name == "__class__":
                return Closed
            raise RuntimeError(name)

    module = Model(lambda self, x: x * 2 if self.held is not None else x)
    module.held = [Hostile((1, 2)), Closed()]
    assert_same(Interpreted(import_source(module, torch.ones(2)))(torch.ones(2)), 2 * torch.ones(2))


@model(longest=0)
def keeps_the_longest_length(self, x):
    self.longest = max(self.longest, x.shape[0])
    return x * self.longest


def test_a_running_maximum_of_a_size_is_no_cache():
    shapes = ({0: Dim("n", min=2)},)
    captured_like_eager(keeps_the_longest_length, (3, 7, 2, 9, 4), dynamic_shapes=shapes)


@model(steps=torch.tensor(0))
def counts_in_a_scalar(self, x):
    return x * self.steps.add_(1)


@model(steps=torch.zeros(3))
def counts_through_data(self, x):
    self.steps.data.add_(1)
    return x * self.steps


@model(at=0)
def picks_from_a_table(self, x):
    self.at = (self.at + 1) % 3
    return x * {0: 2.0, 1: 5.0, 2: 7.0}[self.at]


@pytest.mark.parametrize("make", [counts_in_a_scalar, counts_through_data, picks_from_a_table])
def test_state_that_no_input_touches(make):
    captured_like_eager(make)


def test_an_array_and_its_tensor_are_both_left_alone():
    array = np.ones(3, np.float32)
    tensor = torch.from_numpy(array)

    def function(x):
        np.add(array, 1, out=array)
        return x * tensor

    with pytest.raises(ingot.UnsupportedError):
        import_source(function, torch.ones(3))
    assert array.tolist() == [1, 1, 1]


def test_an_array_that_is_reached_after_a_write_to_its_tensor_is_left_alone():
    arrays = {"gain": np.ones(3, np.float32)}
    tensor = torch.from_numpy(arrays["gain"])

    def function(x):
        tensor.add_(1)
        return x * float(arrays["gain"][0])

    with pytest.raises(ingot.UnsupportedError):
        import_source(function, torch.ones(3))
    assert tensor.tolist() == [1, 1, 1]


def test_state_is_found_behind_a_closure_of_a_trusted_package():
    counter, package = counts_repeats(), {"__name__": "torch.fx.wrappers"}
    counter.step = lambda self, x: setattr(self, "repeats", self.repeats + 1) or x * self.repeats
    exec("def wrap(module): return lambda x: module(x)", package)
    compiled = Interpreted(import_source(package["wrap"](counter), torch.ones(1)))
    assert counter.repeats == 0
    assert [compiled(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]


@model(last=None, repeats=0)
def counts_repeats(self, x):
    if x is self.last:
        self.repeats += 1
    self.last = x
    return x + self.repeats


def test_asking_whether_an_input_was_given_before_is_refused():
    with pytest.raises(ingot.UnsupportedError, match=r"earlier call at .*x is self\.last"):
        import_source(counts_repeats(), torch.ones(3))


@pytest.mark.parametrize("maxsize", [None, 2])
def test_a_cached_function_keeps_what_it_had_and_nothing_else(maxsize):
    noise = functools.lru_cache(maxsize)(lambda length: torch.randn(length))
    kept = noise(7)
    import_source(lambda x: x * noise(3).numel(), torch.ones(3))
    assert noise.cache_info().currsize == 1
    assert noise(7) is kept
    assert all(type(noise(length)) is torch.Tensor for length in (3, 1, 2, 3, 4, 3, 7))


@model(is_hooked=False, layer=nn.Tanh())
def installs_a_hook(self, x):
    if not self.is_hooked:
        self.layer.register_forward_hook(lambda _module, _inputs, output: output * 3)
        self.is_hooked = True
    return self.layer(x)


def test_what_the_first_call_sets_up_need_not_be_storable():
    captured_like_eager(installs_a_hook)


class Delay(nn.Module):
    """It counts its calls up to `most`, and makes its memory in the first."""

    def __init__(self, most=1):
        super().__init__()
        self.calls, self.most = 0, most

    def forward(self, x):
        if self.most is None:
            self.calls += 1
            return x * self.calls
        if [True, False][self.calls]:
            self.register_buffer("last", torch.zeros(3))
            self.calls = self.most
        return self.last.mul_(0.5).add_(x).clone()


def test_layers_that_each_count_their_first_call_are_found_together(monkeypatch):
    traces, trace = [], StateMachine._trace
    monkeypatch.setattr(StateMachine, "_trace", lambda *x: (traces.append(x), trace(*x)))
    captured_like_eager(lambda: nn.Sequential(*(Delay() for _ in range(6))))
    assert len(traces) <= 5


@pytest.mark.slow
def test_a_counter_that_only_looks_like_such_a_one_stays_a_variable():
    captured_like_eager(lambda: nn.Sequential(Delay(), Delay(None)), lengths=(3,) * 30)


def test_a_module_with_a_bound_setting_keeps_the_names_of_its_inputs():
    class Streaming(Delay):
        def forward(self, block, streams=False):
            return super().forward(block) if streams else block

    source = functools.partial(Streaming(), streams=True)
    compiled = Interpreted(import_source(source, {"block": torch.ones(3)}))
    assert_same([compiled(torch.ones(3)), compiled(block=torch.ones(3))][1], torch.full((3,), 1.5))
