"""What is not known to be pure is refused before it happens, wherever the model gets it from."""

import datetime
import functools
import gc
import io
import itertools
import logging
import math
import os
import pathlib
import random
import re
import sys
import threading
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot.capture.python.observer import Observer
from tests.helpers.support import Interpreted, assert_matches_eager, assert_same, import_source

GENERATOR, OWN, ENDLESS = np.random.default_rng(0), random.Random(0), itertools.count()
SOURCES = {"clocks": [time.monotonic], "later": functools.partial(random.gauss, 0, 1)}


def imported_inside():
    from random import random

    return random()


IMPURE = {
    "random numbers": [
        lambda: random.random(),
        lambda: random.uniform(0, 1),
        lambda: OWN.random(),
        lambda: random.Random().random(),
        lambda: np.random.randn(),
        lambda: GENERATOR.normal(),
        lambda: np.random.default_rng().random(),
        lambda: getattr(random, "ran" + "dom"[:])(),
        lambda: uuid.uuid4().int % 7,
        imported_inside,
    ],
    "clock|random numbers": [lambda: SOURCES["clocks"][0](), lambda: SOURCES["later"]()],
    "the clock": [
        lambda: time.time(),
        lambda: datetime.datetime.now().second,
        lambda: np.datetime64("now") and 1,
    ],
    "a file": [
        lambda: len(open(__file__).read()),  # noqa: SIM115
        lambda: len(pathlib.Path(__file__).read_text()),
        lambda: os.path.exists("gain.txt"),
        lambda: len(list(io.FileIO(__file__))),
        lambda: np.loadtxt("gain.txt"),
        lambda: torch.load("gain.pt"),
    ],
    "the environment": [lambda: float(os.environ.get("GAIN", 1)), lambda: len(os.getenv("PATH"))],
    "an iterator": [lambda: next(ENDLESS)],
    "not known to be pure": [lambda: torch.manual_seed(0) and 1, lambda: gc.get_count()[0]],
}


@pytest.mark.parametrize(("text", "read"), [(k, x) for k, every in IMPURE.items() for x in every])
def test_compile_refuses_it_before_it_happens(text, read):
    def generators():
        return random.getstate(), OWN.getstate(), GENERATOR.bit_generator.state, repr(ENDLESS)

    def careless(x):
        try:
            return x * read()
        except Exception:
            return x

    before, tracer = generators(), sys.gettrace()
    with pytest.raises(ingot.UnsupportedError, match=text) as raised:
        import_source(careless, torch.ones(2))
    assert re.findall(r"\w+\.py", str(raised.value)) == ["test_observer.py"]
    assert generators() == before and sys.gettrace() is tracer


def test_what_only_depends_on_constants_is_computed_once():
    lock, table = threading.Lock(), np.linspace(0, 1, 5)

    def function(x):
        with lock:
            window = torch.from_numpy(np.hanning(2) + table[1:3] + math.sqrt(2)).float()
        print("traced")
        logging.getLogger("model").warning("traced")
        warnings.warn("traced", stacklevel=1)
        return x * window * len(re.sub("a", "bb", "banana"))

    with warnings.catch_warnings(action="ignore"):
        assert_same(
            Interpreted(import_source(function, torch.ones(2)))(x := torch.randn(2)), function(x)
        )


def test_settings_may_be_kept_by_thread():
    gains = {threading.get_ident(): 3}

    def function(x):
        return x * gains.get(threading.get_ident(), 2)

    x, fast = torch.randn(3), ingot.jit(function, fallback=False)
    assert_same(Interpreted(import_source(function, x))(x), x * 3)
    assert_same([fast(x), fast(x)], [x * 3] * 2)
    with ThreadPoolExecutor(1) as other:
        assert_same(other.submit(fast, x).result(), x * 2)


def test_the_models_own_code_is_told_that_it_runs_eagerly():
    def function(x):
        return x * 2 if torch.compiler.is_compiling() or torch.compiler.is_exporting() else x + 2

    x, fast = torch.randn(3), ingot.jit(function, fallback=False)
    assert_same(Interpreted(import_source(function, torch.zeros(3)))(x), x + 2)
    assert_same([fast(x), fast(x)], [x + 2] * 2)


def test_it_may_ask_in_order_to_skip_a_check():
    def function(x):
        if not torch.compiler.is_compiling() and x.isnan().any():
            raise ValueError("not a number")
        return x + 2

    x, fast = torch.randn(3), ingot.jit(function, fallback=False)
    assert_same(Interpreted(import_source(function, x))(x), x + 2)
    assert_same([fast(x), fast(x)], [x + 2] * 2)
    assert fast.specializations[0].hits == 1


@pytest.mark.parametrize(
    "is_real", [lambda x: type(x) is torch.Tensor, lambda x: isinstance(x.shape[0], int)]
)
def test_a_trace_that_differs_from_eager_is_refused(is_real):
    def function(x):
        return x * 2 if is_real(x) else x * 3

    text = r"something else when it is traced than in eager at test_observer.py"
    with pytest.raises(ingot.UnsupportedError, match=text):
        import_source(function, torch.zeros(3), ({0: Dim("n")},))
    with pytest.raises(ingot.UnsupportedError, match=text):
        ingot.jit(function, strategy={"dynamic": 1}, fallback=False)(torch.ones(3))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_within_python():
    x = torch.randn(2, 3)
    function, layer = torch.jit.trace(torch.sin, x), torch.jit.trace(nn.Linear(3, 3), x)
    assert_matches_eager(nn.Sequential(layer, nn.Tanh()).eval(), (x,))
    assert_matches_eager(lambda x: function(x) + 1, (x,))
    assert_same(ingot.jit(lambda x: function(x) + 1, fallback=False)(x), x.sin() + 1)
    counting = torch.jit.script(Counting())
    with pytest.raises(ingot.UnsupportedError, match="TorchScript module that assigns"):
        import_source(lambda x: counting(x) + 1, x)
    assert counting.calls == 0


def test_is_between_inputs_is_refused_only_if_it_matters():
    def matters(x, y):
        return x * 2 if x is y else x - y

    def saves_work(x, y, z):
        z.add_(x)
        return x * 2 if x is y else x + y

    inputs = torch.randn(3), torch.randn(3), torch.randn(3)
    with pytest.raises(ingot.UnsupportedError, match=r"whether x is y at test_observer.py:\d+"):
        import_source(matters, inputs[:2])
    with pytest.raises(ingot.UnsupportedError, match="whether x is y"):
        import_source(lambda x, y: x * len({id(x), id(y)}), inputs[:2])
    assert_matches_eager(saves_work, inputs)


def test_a_test_of_a_sizes_type_shows_even_where_eager_cannot_be_rehearsed():
    def bags(x):
        bag = nn.functional.embedding_bag(torch.zeros(1, 1, dtype=torch.int64), x)
        return bag * 2 if isinstance(x.shape[0], int) else bag

    def refused_if_static(x):
        bag = nn.functional.embedding_bag(torch.zeros(1, 1, dtype=torch.int64), x)
        return bag * random.random() if isinstance(x.shape[0], int) else bag

    def slope(x):
        y = x * x if isinstance(x.shape[0], int) else x
        return torch.autograd.grad(y.sum(), x)[0]

    x = torch.ones(3, 2, requires_grad=True)
    for function in (bags, refused_if_static):
        with pytest.raises(ingot.UnsupportedError, match=r"something else .*isinstance"):
            import_source(function, x, ({0: Dim("rows", min=2)},))
    for function in (bags, slope):
        with pytest.raises(ingot.UnsupportedError, match=r"something else .*isinstance"):
            ingot.jit(function, strategy=[("dynamic", 1)], fallback=False)(x)


def test_generated_code_that_only_one_trace_runs_is_no_difference():
    """Tracers run such code, as for named tuples and FX graphs, only when their caches miss."""
    generated = eval("lambda: 0", {"__name__": "generated"})

    def observed(missed):
        observer = Observer(tolerated=())
        observer.run(abs, 1)
        if missed:
            observer.run(generated)
        return observer

    assert observed(True).path != observed(False).path
    assert observed(True).took_same_path(observed(False))
