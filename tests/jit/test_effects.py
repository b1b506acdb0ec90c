"""A jitted function does all that it would do undecorated, on every call."""

import collections
import copy
import functools
import itertools
import logging
import os
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ingot
from tests.helpers.jit import through_jit
from tests.helpers.support import assert_same


def hits(fast):
    return sum(each.hits for each in fast.specializations)


class Busy(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.LSTMCell(3, 3), None
        self.window, self.log = collections.deque(maxlen=2), []
        self.counts = {"seen": 0}

    def forward(self, x):
        self.calls += 1
        self.counts["seen"] += x.shape[0]
        self.state = self.cell(x, self.state)
        self.window.append(x)
        self.log.append(("step", self.calls, x.sum()))
        self.last, self.mode = x * 2, "running"
        return sum(self.window) * self.state[0] / self.calls


@torch.no_grad()
def test_simple_effects_are_done_again():
    module = Busy()
    twin, fast, window = copy.deepcopy(module), through_jit(module), module.window
    for step in range(10):
        if step == 6:
            module.calls = twin.calls = 100
            module.mode = twin.mode = "paused"
        assert_same(fast(x := torch.randn(2, 3)), twin(x))
        for name in ("calls", "state", "log", "counts", "last", "mode"):
            assert_same(getattr(module, name), getattr(twin, name), name)
        assert module.window is window and window[-1] is x
    assert hits(fast) >= 7 and len(fast.specializations) <= 2


def test_gradients_flow_through_what_it_keeps():
    class Recurrent(nn.Linear):
        hidden = None

        def forward(self, x):
            self.hidden = super().forward(x if self.hidden is None else x + self.hidden).tanh()
            return self.hidden * 2

    module = Recurrent(3, 3)
    twin, fast = copy.deepcopy(module), through_jit(module)
    for _ in range(3):
        module.hidden = twin.hidden = None
        inputs = torch.randn(3, 2, 3)
        losses = (sum(map(f, inputs)).sum() for f in (fast, twin))
        assert_same(
            *(torch.autograd.grad(x, m.weight) for x, m in zip(losses, (module, twin), strict=True))
        )
    assert hits(fast) >= 6


def test_a_counter_in_a_cell_may_steer_and_threads_lose_no_count():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return -x if calls % 3 == 0 else x + 0

    fast = through_jit(function)
    assert [fast(torch.ones(())).item() for _ in range(12)] == [1, 1, -1] * 4
    threads = [
        threading.Thread(target=lambda: [fast(torch.ones(())) for _ in range(50)]) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert calls == 162 and hits(fast) >= 158


class Slotted:
    __slots__ = ("gain",)


def scaled(x, gain=1.0):
    return x * gain


class Base(nn.Module):
    def extra(self):
        return 0.0


class Reader(Base):
    def __init__(self):
        super().__init__()
        self.gain0, self.gain1, self.schedule = 1.0, 2.0, np.linspace(1, 2, 5)
        self.order, self.slotted, self.many = {"a": 1, "b": 2}, Slotted(), [1.0] * 5000
        self.slotted.gain, self.weight = 1.0, nn.Parameter(torch.ones(3))
        self.weight.scale, self.local = 1.0, threading.local()

    def forward(self, x):
        numbers = (
            sum(getattr(self, f"gain{at}") for at in range(2)),
            float(self.schedule[0]),
            next(iter(self.order.values())),
            self.slotted.gain + self.many[4999] + self.weight.scale,
            float(os.environ.get("INGOT_TEST_GAIN", 0)),
            getattr(self.local, "gain", 0) + torch.get_num_threads() * 0 + super().extra(),
            torch.backends.mkldnn.enabled + isinstance(self, Special),
        )
        return torch.sin(scaled(x)) * sum(numbers)


class Special(Reader):
    pass


CHANGES = {
    "a computed name": lambda m, patch: setattr(m, "gain1", 7.0),
    "an array": lambda m, patch: m.schedule.fill(5),
    "the order of keys": lambda m, patch: m.order.update(a=m.order.pop("a")),
    "a slot": lambda m, patch: setattr(m.slotted, "gain", 3.0),
    "a long list": lambda m, patch: m.many.__setitem__(4999, 3.0),
    "a tensor's attribute": lambda m, patch: setattr(m.weight, "scale", 3.0),
    "a thread's own": lambda m, patch: setattr(m.local, "gain", 3.0),
    "the environment": lambda m, patch: patch.setenv("INGOT_TEST_GAIN", "3"),
    "a class": lambda m, patch: setattr(m, "__class__", Special),
    "a base's method": lambda m, patch: patch.setattr(Base, "extra", lambda _: 3.0),
    "a default": lambda m, patch: patch.setattr(scaled, "__defaults__", (3.0,)),
    "code": lambda m, patch: patch.setattr(scaled, "__code__", (lambda x, gain=1: -x).__code__),
    "a patch to PyTorch": lambda m, patch: patch.setattr(torch, "sin", torch.cos),
    "a setting": lambda m, patch: patch.setattr(torch.backends.mkldnn, "enabled", False),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_it_read_is_guarded(change, monkeypatch):
    module, x = Reader(), torch.ones(3)
    fast = through_jit(module)
    before = [fast(x) for _ in range(3)][-1]
    assert hits(fast) == 2
    CHANGES[change](module, monkeypatch)
    assert not torch.equal(module(x), before)
    assert_same([fast(x), fast(x)], [module(x)] * 2)
    assert hits(fast) == 3


@torch.no_grad()
def test_the_first_call_adds_to_a_gradient_once():
    weight = nn.Parameter(torch.ones(3))

    def accumulate(x):
        weight.grad = x * 2 if weight.grad is None else weight.grad + x * 2

    fast = through_jit(accumulate)
    for count in (1, 2, 3):
        fast(torch.ones(3))
        assert weight.grad.tolist() == [2 * count] * 3


def test_is_between_tensors():
    fast = through_jit(lambda query, key: query * 2 if query is key else query + key * 3)
    a, b = torch.randn(2), torch.randn(2)
    for query, key in [(a, b)] * 3 + [(a, a)] * 3 + [(a, b)]:
        assert_same(fast(query, key), query * 2 if query is key else query + key * 3)
    assert [each.hits for each in fast.specializations] == [3, 2]


def test_an_attribute_on_an_argument():
    fast, x = ingot.jit(lambda x: x * getattr(x, "gain", 1)), torch.ones(1)
    assert [fast(x).item() for _ in range(3)] == [1] * 3 and hits(fast) == 2
    x.gain = 2
    with pytest.warns(UserWarning, match="attribute gain of a tensor"):
        assert fast(x).item() == 2


def tagging(x):
    y = x * 2
    y.tag = "doubled"
    return y


def drifting():
    state = {"time": 0.0}
    return lambda x: state.update(time=state["time"] + 0.5) or x * state["time"]


EAGER = {
    "depend on the values": lambda: lambda x: x * len(bin(int(x.sum() > 0) + 1)),
    "NumPy": lambda: lambda x: torch.from_numpy(x.numpy() * 2),
    "random numbers": lambda: functools.partial(lambda own, x: x * own.random(), random.Random(0)),
    "the clock": lambda: lambda x: x * (time.time() > 0),
    "an iterator": lambda: functools.partial(lambda at, x: x * next(at), itertools.count()),
    "prints": lambda: lambda x: print("called") or x + 1,
    "the float in": drifting,
    "the array": lambda: functools.partial(
        lambda a, x: x * float(np.add(a, 1, out=a)[0]), np.ones(1)
    ),
    "a list that it did not make": lambda: functools.partial(lambda kept, x: (x + 1, kept), [1]),
    "grad_fn": lambda: functools.partial(
        lambda w, x: x * (w.grad_fn is None), torch.ones(1, requires_grad=True)
    ),
    "an attribute on a tensor": lambda: tagging,
}


@pytest.mark.parametrize("reason", EAGER)
def test_anything_else_runs_eagerly_or_raises(reason, capsys):
    eager, fast = EAGER[reason](), ingot.jit(EAGER[reason]())
    with pytest.warns(UserWarning, match=reason) as caught:
        for x in (torch.ones(3), -torch.ones(3), torch.ones(2, 3)):
            found, printed = fast(x), capsys.readouterr()
            assert_same(found, eager(x))
            assert printed == capsys.readouterr()
    assert len(caught) == 1
    with pytest.raises(ingot.UnsupportedError, match=reason):
        through_jit(EAGER[reason]())(torch.ones(3))


def test_a_logger_is_free_until_it_is_enabled(caplog):
    logger = logging.Logger("model", logging.INFO)
    logger.manager = logging.root.manager
    logger.addHandler(caplog.handler)
    fast = ingot.jit(lambda x: logger.debug("called") or x + 1)
    for _ in range(3):
        fast(torch.ones(1))
    assert hits(fast) == 2
    logger.setLevel(logging.DEBUG)
    logger._cache.clear()
    with pytest.warns(UserWarning, match="prints, logs or warns"):
        for _ in range(3):
            fast(torch.ones(1))
    assert caplog.messages.count("called") == 3


def test_autograd_grad_follows_the_history_of_its_arguments():
    fast = ingot.jit(lambda x, made: torch.autograd.grad((x * made).sum(), x)[0])
    for _ in range(2):
        x = torch.randn(3, requires_grad=True)
        assert_same(fast(x, torch.ones(3, requires_grad=True)), torch.ones(3))
    assert hits(fast) == 1
    with pytest.warns(UserWarning, match="has a history"):
        assert_same(fast(x, x * x), 3 * x.detach() ** 2)


def test_a_transform_differentiates_by_its_own_leaves_whatever_the_history():
    def slope(x):
        return torch.func.vjp(torch.sin, x)[1](torch.ones_like(x))[0]

    fast, x = ingot.jit(slope, fallback=False), torch.randn(3, requires_grad=True)
    for _ in range(2):
        found, expected = fast(x * 2), slope(x * 2)
        assert_same(found, expected)
        assert_same(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
    assert hits(fast) == 1


def around_with_hooks(function, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.detach()], lambda held: held[0]):
        return function(x)


AROUND = {
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": functools.partial(checkpoint, use_reentrant=True),
    "hooks": around_with_hooks,
}


@pytest.mark.slow
@pytest.mark.parametrize("around", AROUND)
def test_it_is_right_where_saved_tensors_are_managed(around):
    layer = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    fast = through_jit(layer)
    for rows in (5, 5, 3, 3):
        x, found = torch.randn(rows, 8, requires_grad=True), []
        for function in (fast, layer):
            x.grad = layer[0].weight.grad = None
            AROUND[around](function, x).square().sum().backward()
            found.append((x.grad, layer[0].weight.grad))
        assert_same(*found)
    assert hits(fast) >= 4


@pytest.mark.parametrize("around", AROUND)
def test_a_recomputed_dropout_has_the_same_mask(around):
    is_reentrant = "reentrant" in around
    fast = through_jit(lambda x: nn.functional.dropout(x.sin(), 0.5), fallback=is_reentrant)
    with warnings.catch_warnings(action="ignore"):
        for step in range(4):
            x = torch.linspace(0.1 + step / 10, 1.2, 64, requires_grad=True)
            out = AROUND[around](fast, x)
            out.sum().backward()
            assert_same(x.grad, (2 * x.cos() * (out != 0)).detach())
    assert is_reentrant or hits(fast) >= 4


def test_a_mode_sees_each_operator():
    from torch.utils.flop_counter import FlopCounterMode

    fast, x = through_jit(lambda x: x @ x), torch.ones(4, 4)
    for _ in range(3):
        fast(x)
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 128


@pytest.mark.parametrize("maxsize", [None, 8])
def test_a_cached_function_may_be_cleared(maxsize):
    settings = {"gain": 2.0}
    gain = functools.lru_cache(maxsize)(lambda: settings["gain"])
    fast, x = through_jit(lambda x: x * gain()), torch.ones(3)
    for value in (2.0, 5.0):
        settings["gain"] = value
        gain.cache_clear()
        for _ in range(3):
            assert_same(fast(x), x * value)
    assert hits(fast) >= 2


def test_a_store_of_the_same_value_is_done_again():
    status = "ran"

    def function(x):
        nonlocal status
        status = "ran"
        return x * 2

    fast = through_jit(function)
    for _ in range(4):
        fast(torch.ones(3))
        assert status == "ran"
        status = "reset"


def test_a_size_that_it_stores_is_an_int():
    class Remembers(nn.Module):
        def forward(self, x):
            self.last = x.shape[0]
            return x * 2

    fast = through_jit(module := Remembers())
    for length in (2, 3, 4, 5, 3):
        fast(torch.ones(length))
        assert type(module.last) is int and module.last == length


def test_it_may_return_a_dynamic_size():
    fast = through_jit(lambda x: {"twice": x * 2, "rows": x.shape[0]})
    for length in (2, 3, 4, 5, 3):
        assert_same(fast(torch.ones(length)), {"twice": torch.full((length,), 2.0), "rows": length})
    assert hits(fast) >= 2


@pytest.mark.parametrize("replaced", ["current", "last"])
def test_is_between_tensors_that_no_operator_takes(replaced):
    class Watcher(nn.Module):
        def __init__(self):
            super().__init__()
            self.current, self.last = torch.zeros(3), torch.zeros(3)

        def forward(self, x):
            result = x * 2 if self.current is self.last else x - 1
            self.last = self.current
            return result

    module, twin = Watcher(), Watcher()
    fast = through_jit(module)
    for step in range(7):
        for each in (module, twin) if step == 4 else ():
            setattr(each, replaced, torch.zeros(3))
        assert_same(fast(x := torch.randn(3)), twin(x))
    assert hits(fast) >= 2
