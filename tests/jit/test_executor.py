"""ingot.jit: its guards, its live weights, and what it refuses."""

import collections
import contextvars
import copy
import functools
import pickle
import sys
import threading
import types
import warnings
import weakref

import pytest
import torch
from torch import nn

import ingot
from tests.helpers.jit import assert_agrees, through_jit
from tests.helpers.support import assert_same

GAIN = torch.ones(3)
SHIFT = 1.0


def affine(x):
    return x * GAIN + SHIFT


def reasons(fast):
    return " | ".join(reason for x in fast.specializations for reason in x.failures)


def test_two_static_specializations_then_symbolic_ones():
    fast = through_jit(affine)
    for rows in (2, 2, 3, 3, 3, 4, 5, 6, 77, 2):
        x = torch.randn(rows, 3)
        assert_same(fast(x), affine(x))
    assert [(x.kind, x.hits) for x in fast.specializations] == [
        ("static", 2),
        ("static", 2),
        ("dynamic", 3),
    ]
    assert fast.specializations[0].signature == "x: float32[2, 3]"
    assert "x has the shape [3, 3], not [2, 3]" in fast.specializations[0].failures


def test_past_its_strategy_it_runs_eagerly_with_one_warning():
    fast = ingot.jit(affine, strategy=[("STATIC", 1)])
    with pytest.warns(UserWarning, match="used up its 1 specializations") as caught:
        for rows in (2, 3, 4, 2):
            assert_same(fast(torch.ones(rows, 3)), affine(torch.ones(rows, 3)))
    assert len(caught) == 1 and fast.specializations[0].hits == 1
    with pytest.raises(ingot.IngotError, match="pairs of a kind and a count"):
        ingot.jit(affine, strategy="static")


def test_a_branch_on_a_symbolic_size_is_guarded():
    def by_length(x):
        return x.sin() if x.shape[0] % 3 else x.cos()[:-2]

    fast = through_jit(by_length, dynamic=True)
    for length in (4, 5, 6, 9, 7, 1):
        assert_agrees(fast, by_length, lambda: [torch.randn(length)])  # noqa: B023
    assert len(fast.specializations) == 3


def test_each_guard_says_why_it_failed():
    def mix(x, extras, *, factor=1):
        return x * factor + sum(extras.values())

    x, fast = torch.randn(3, 3), ingot.jit(mix, strategy={"static": 9}, fallback=False)
    calls = [
        ((x, {"a": x + 1}), {"factor": 1}),
        ((x.long(), {"a": x + 1}), {"factor": 1}),
        ((x.T, {"a": x + 1}), {"factor": 1}),
        ((x, {"a": x + 1}), {"factor": 1.0}),
        ((x, {"b": x + 1}), {"factor": 1}),
        ((x.clone().requires_grad_(), {"a": x + 1}), {"factor": 1}),
    ]
    for args, kwargs in calls * 2:
        assert_same(fast(*args, **kwargs), mix(*args, **kwargs))
    assert [x.hits for x in fast.specializations] == [1] * 6
    for text in (
        "dtype of x is torch.int64",
        "strides [1, 3]",
        "factor is 1.0",
        "['b']",
        "requires_grad of x",
    ):
        assert text in reasons(fast)


def test_grad_mode_and_training_mode():
    module = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0))
    fast, x = ingot.jit(module, strategy={"static": 5}, fallback=False), torch.randn(2, 3)
    with torch.no_grad():
        assert not fast(x).any() and not fast(x).requires_grad
    assert_agrees(fast.eval(), module, lambda: [x])
    assert not module.training and "training is False" in reasons(fast)
    module.train().requires_grad_(False)
    assert not fast(x).any()
    assert [x.graphs for x in fast.specializations] == [("inference",), ("forward", "backward")]


def test_weights_stay_live():
    module = nn.Linear(3, 2)
    fast, x = through_jit(module), torch.randn(4, 3)
    optimizer = torch.optim.SGD(fast.parameters(), 0.5)
    changes = [
        lambda: (fast(x).sum().backward(), optimizer.step()),
        lambda: fast.load_state_dict(nn.Linear(3, 2).state_dict()),
        lambda: module.weight.data.mul_(3),
        lambda: setattr(module.bias, "data", torch.randn(2)),
        lambda: setattr(module, "weight", nn.Parameter(torch.randn(2, 3))),
    ]
    for change in changes:
        change()
        assert_agrees(fast, module, lambda: [x])
    assert len(fast.specializations) == 1
    module.register_forward_hook(lambda _, __, output: -output)
    assert_agrees(fast, module, lambda: [x])


def test_globals_and_closures_stay_live(monkeypatch):
    held = {"layers": [torch.randn(3, requires_grad=True)]}
    offset = torch.zeros(3)

    def function(x):
        return affine(x) * held["layers"][0] + offset

    fast, x = through_jit(function), torch.randn(2, 3)
    fast(x)
    monkeypatch.setitem(globals(), "GAIN", torch.randn(3))
    offset, held["layers"][0] = torch.randn(3), torch.randn(3, requires_grad=True)
    assert_same(
        *(torch.autograd.grad(f(x).square().sum(), held["layers"]) for f in (fast, function))
    )
    assert fast.specializations[0].hits == 1
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    assert_same(fast(x), function(x))
    assert "SHIFT is 2.0, not 1.0" in reasons(fast)


class Tunable(nn.Module):
    scale = 2.0

    def __init__(self):
        super().__init__()
        self.mask, self.kinds, self.flags = torch.ones(1), {"a"}, {"on": None}
        self.settings = collections.UserDict(gain=2.0)
        self.optimizer = torch.optim.SGD([torch.ones(1)], 0.5)

    def forward(self, x):
        tests = self.mask is None, "a" in self.kinds, "on" in self.flags
        rate = self.optimizer.param_groups[0]["lr"]
        return x * (
            self.scale + getattr(self, "shift", 0) + self.settings["gain"] + rate + sum(tests)
        )


CHANGES = {
    "self.scale is new": lambda m: setattr(m, "scale", 3.0),
    "self.shift is new": lambda m: setattr(m, "shift", 1.0),
    "self.forward is new": lambda m: setattr(m, "forward", lambda x: -x),
    "self.mask is no longer a tensor": lambda m: setattr(m, "mask", None),
    "self.kinds has changed": lambda m: m.kinds.symmetric_difference_update("ab"),
    "is 'off', not 'on'": lambda m: m.flags.update(off=m.flags.pop("on")),
    "['gain'] is 3.0": lambda m: m.settings.update(gain=3.0),
}


def test_a_learning_rate_is_an_input():
    fast, x = ingot.jit(module := Tunable(), fallback=False), torch.ones(2)
    for rate in (0.5, 0.25, 0.0):
        module.optimizer.param_groups[0]["lr"] = rate
        assert torch.equal(fast(x), module(x))
    assert [each.hits for each in fast.specializations] == [2]


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_in_what_it_read_is_seen(reason):
    module, x = Tunable(), torch.ones(3)
    fast = through_jit(module)
    fast(x)
    module.unrelated, module.mask = 1, torch.zeros(2)
    before = fast(x)
    assert [each.hits for each in fast.specializations] == [1]
    CHANGES[reason](module)
    assert not torch.equal(module(x), before)
    assert_agrees(fast, module, lambda: [x])
    assert reason in reasons(fast)


def test_a_keyword_is_not_mistaken_for_a_positional_argument_of_its_name():
    fast = through_jit(lambda a, /, x, **rest: x * a + rest["a"])
    assert [fast(a, torch.ones(()), a=1).item() for a in (2, 3)] == [3, 4]


def test_a_custom_function_on_a_weight_keeps_its_gradient():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, grad: grad * 2)

    class Quantized(nn.Linear):
        def forward(self, x):
            return x @ Rounded.apply(self.weight).T + self.bias

    module = Quantized(3, 2)
    assert_agrees(through_jit(module), module, lambda: [torch.randn(4, 3)])


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(scale)
        return x.round()

    backward = staticmethod(lambda context, grad: (grad * context.saved_tensors[0], None))


scaled = Scaled.apply


@pytest.mark.filterwarnings("ignore:.*apply was kept")
@pytest.mark.parametrize("is_on_the_weight", [True, False])
def test_a_custom_function_under_another_name_keeps_its_gradient(is_on_the_weight):
    class Quantized(nn.Linear):
        def forward(self, x):
            return x @ scaled(self.weight if is_on_the_weight else self.weight + 0, self.scale).T

    module = Quantized(3, 2, bias=False)
    module.scale = nn.Buffer(torch.ones(3))
    # From 2.14 on, nothing comes between that call and C++.
    fast = ingot.jit(module, fallback=is_on_the_weight and torch.__version__ >= "2.14")
    for _ in range(4):
        module.scale = module.scale + 1
        x = torch.randn(4, 3)
        found, wanted = (torch.autograd.grad(f(x).sum(), module.weight) for f in (fast, module))
        torch.testing.assert_close(found, wanted)


class Reversed(torch.autograd.Function):
    strength = 1.0
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, grad: reversed_gradient(grad))


def reversed_gradient(grad):
    return -Reversed.strength * grad


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.filterwarnings("ignore:.*cannot find again", "ignore:Error detected in")
def test_what_only_a_custom_backward_reads_is_not_frozen(kind, monkeypatch):
    fast = ingot.jit(lambda x: Reversed.apply(x) * 2, fallback=kind is not float)
    x = torch.ones(3, requires_grad=True)
    for strength in (1.0, 1.0, 0.5, 0.5):
        monkeypatch.setattr(Reversed, "strength", kind(strength))
        assert torch.autograd.grad(fast(x).sum(), x)[0].tolist() == [-2 * strength] * 3


def test_one_tensor_in_two_roles():
    def bump(x, y):
        return x.add_(1) * y

    fast = through_jit(bump)
    assert_agrees(fast, bump, lambda: [torch.randn(4), torch.randn(4)])
    assert_agrees(fast, bump, lambda: [torch.randn(4)] * 2)
    assert_agrees(fast, bump, lambda: torch.randn(8).chunk(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    @ingot.jit(fallback=False)
    def forward(self, x):
        return self.linear(x).tanh()


def test_methods_inlining_and_copies():
    stack = nn.Sequential(Block(), Block())
    fast = through_jit(stack)
    plain = lambda x: stack[1].linear(stack[0].linear(x).tanh()).tanh()  # noqa: E731
    assert_agrees(fast, plain, lambda: [torch.randn(2, 3, requires_grad=True)])
    assert stack[0].forward.specializations == ()
    x = torch.randn(2, 3)
    assert_same(ingot.compile(stack, (x,))(x), plain(x))
    for twin in (stack, copy.deepcopy(stack), pickle.loads(pickle.dumps(fast))):
        for _ in range(2):
            assert_same(twin(x), plain(x))
    assert stack[0].forward.specializations[0].hits == 1


def test_a_modules_extra_state_is_saved_and_loaded():
    class Counted(nn.Linear):
        def get_extra_state(self):
            return self.steps

        def set_extra_state(self, steps):
            self.steps = steps

    old, new = Counted(1, 1), Counted(1, 1)
    old.steps = 7
    ingot.jit(new).load_state_dict(ingot.jit(old).state_dict())
    assert new.steps == 7


def test_a_parent_saves_and_loads_a_jitted_child_by_its_own_methods():
    class Renamed(nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state, prefix, *rest):
            state[f"{prefix}bias"] = state.pop(f"{prefix}offset")
            super()._load_from_state_dict(state, prefix, *rest)

    parent = nn.Sequential(ingot.jit(Renamed(1, 1)))
    parent.load_state_dict({"0.weight": torch.ones(1, 1), "0.offset": torch.full((1,), 5.0)})
    saved = parent.state_dict()
    assert saved["0.bias"] == 5 and saved._metadata["0"]["version"] == 3


@torch.no_grad()
def test_a_hook_for_all_modules_is_guarded():
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    fast = through_jit(module, fallback=True)
    for _ in range(2):
        assert_same(fast(x), module(x))
    hook = nn.modules.module.register_module_forward_hook(lambda _, __, output: output + 1)
    with hook, pytest.warns(UserWarning, match="a hook is registered for all modules"):
        assert_same(fast(x), module(x))
    assert_same(fast(x), module(x))
    assert [x.hits for x in fast.specializations] == [2]


def test_a_method_needs_an_object_with_a_dict():
    class Slotted:
        __slots__ = ()
        double = ingot.jit(lambda self, x: x * 2)

    with pytest.raises(ingot.IngotError, match="__slots__"):
        Slotted().double(torch.ones(1))


def test_a_recurrent_layer_stays_a_loop():
    module = nn.GRU(2, 5)
    fast = through_jit(module, dynamic=True)
    with torch.no_grad():
        for length in (3, 40):
            assert_agrees(fast, module, lambda: [torch.randn(length, 2, 2)])  # noqa: B023
    assert len(fast.specializations) == 1


def test_threads_call_at_once_from_the_first_call_on():
    module = nn.Sequential(nn.Linear(64, 300), nn.GELU(), nn.Linear(300, 64))
    fast, done = through_jit(module, dynamic=True, threads=2), []

    def work(rows):
        for _ in range(20):
            x = torch.randn(rows, 64, requires_grad=True)
            ours, theirs = ((y := f(x), *torch.autograd.grad(y.sum(), x)) for f in (fast, module))
            assert_same(ours, theirs)
        done.append(rows)

    threads = [threading.Thread(target=work, args=(rows,), daemon=True) for rows in range(20, 26)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(200)
    assert len(done) == 6 and len(fast.specializations) == 1


def test_forked_workers_call_and_compile():
    def augment(x):
        return (x @ x.T).tanh()

    fast = through_jit(augment, threads=2)
    items = [torch.randn(size, 64) for size in (200, 200, 30, 30) for _ in range(2)]
    assert_agrees(fast, augment, lambda: items[:1], rtol=1e-4, atol=1e-4)
    with warnings.catch_warnings(action="ignore"):
        loader = torch.utils.data.DataLoader(
            items, None, collate_fn=fast, num_workers=2, timeout=200, multiprocessing_context="fork"
        )
        assert_same(list(loader), list(map(augment, items)), rtol=1e-4, atol=1e-4)


def test_a_pending_conjugation_is_not_mistaken_for_the_plain_tensor():
    fast, plain = ingot.jit(lambda x: x * 2, fallback=False), torch.randn(5, dtype=torch.complex64)
    for x in (plain, plain, plain, plain.conj(), plain.conj(), plain.conj(), plain):
        assert_same(fast(x), x * 2)
    assert [x.hits for x in fast.specializations] == [3, 2]


class Settings(dict):
    pass


def behind_a_property(settings):
    holder = type("Holder", (), {"gain": property(lambda self: settings["gain"])})()
    return lambda: holder.gain


def behind_an_import(settings):
    sys.modules["own_settings"] = module = types.ModuleType("own_settings")
    module.__file__, module.settings = __file__, settings

    def read():
        import own_settings

        return own_settings.settings["gain"]

    return read


@pytest.mark.parametrize(
    "reader",
    [
        behind_a_property,
        behind_an_import,
        lambda settings: functools.partial(settings.get, "gain"),
        lambda settings: functools.partial(sum, settings.values()),
        lambda settings: functools.lru_cache(0)(lambda: settings["gain"]),
        lambda settings: lambda weak=weakref.ref(settings): weak()["gain"],  # noqa: B008
        lambda settings: functools.partial(types.MappingProxyType(settings).get, "gain"),
    ],
)
def test_a_value_that_is_read_indirectly_is_guarded(reader):
    settings = Settings()
    read = reader(settings)
    fast = ingot.jit(lambda x: x * read(), fallback=False)
    for gain in (1.0, 1.0, 2.0, 2.0):
        settings["gain"] = gain
        assert fast(torch.ones(1)).item() == gain
    assert [x.hits for x in fast.specializations] == [1, 1]


def test_a_context_variable_is_guarded():
    gain = contextvars.ContextVar("gain")
    fast = ingot.jit(lambda x: x * gain.get(1.0), fallback=False)
    assert [fast(torch.ones(1)).item() for _ in range(2)] == [1, 1]
    gain.set(2.0)
    assert [fast(torch.ones(1)).item() for _ in range(2)] == [2, 2]
