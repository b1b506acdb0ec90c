"""Calling a Model from Python."""

import gc
import os
import re
import signal
import sys
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from ingot.errors import IngotError, InputError
from ingot.in_process import build_model
from ingot.ir.convention import Convention, Fields, Fixed, Leaf, Sequence
from ingot.ir.dtypes import DType
from ingot.runtime import operands
from ingot.runtime.shared_library import PortInfo
from tests.runtime import sample
from tests.runtime.sample import WEIGHT, rows


def make(state=False, threads=2, restructure=None, tensors_by_default=True, **conventions):
    return build_model(
        sample.artifact(state=state),
        sample.CONVENTIONS | conventions,
        threads=threads,
        restructure=restructure,
        tensors_by_default=tensors_by_default,
    )


@pytest.fixture(scope="module")
def model():
    return make()


def misaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    "x",
    [
        rows(0),
        rows(3),
        rows(5001),
        rows(6)[::-2],
        np.asfortranarray(rows(3)),
        np.broadcast_to(rows(1), (3, 4)),
        rows(3).astype(">f4"),
        misaligned(rows(3)),
        np.frombuffer(rows(3).tobytes(), np.float32).reshape(3, 4),
    ],
)
def test_arrays_of_any_layout(model, x):
    result = model(x)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, x * WEIGHT + 1, strict=True)


@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(0, 4),
        torch.arange(12.0).view(3, 4)[1:],
        torch.arange(12.0).view(4, 3).T,
        torch.arange(4.0).expand(3, 4),
        torch.nn.Parameter(torch.ones(2, 4)),
        torch.tensor([[1j] * 4]).conj().imag,
        torch.from_numpy(misaligned(rows(2))),
    ],
)
def test_tensors_of_any_layout(model, x):
    result = model(x)
    assert type(result) is torch.Tensor
    assert torch.equal(result, x.clone() * torch.from_numpy(WEIGHT) + 1)


def test_both_spellings_of_int64(model):
    for dtype in (np.int64, np.longlong):
        index = np.array([3, 0, 1, 0], dtype)
        assert model["lookup"](index).tolist() == [4, 1, 2, 1]
        assert model["lookup"](index[::2]).tolist() == [4, 2]


def ones(count):
    return np.ones(count, np.float32)


@pytest.mark.parametrize(
    ("entry", "args", "message"),
    [
        ("forward", [np.ones((2, 4))], "input 'x' has dtype float64, expected float32"),
        ("forward", [np.ones((2, 4), np.uint16)], "dtype uint16, expected float32"),
        ("forward", [np.ones((2, 4), np.int8)], "dtype int8, expected float32"),
        ("forward", [np.ones((2, 4), np.complex64)], "dtype complex64, expected float32"),
        ("forward", [np.ones((2, 4), "M8[s]")], "dtype datetime64[s], expected float32"),
        ("forward", [torch.ones(2, 4, dtype=torch.cfloat)], "dtype complex64, expected float32"),
        ("forward", [ones(4)], "input 'x' has rank 1, expected 2"),
        ("forward", [ones((1,) * 20)], "input 'x' has rank 20, expected 2"),
        ("forward", [ones((2, 5))], "input 'x' has shape [2, 5], expected [2, 4]"),
        ("forward", [rows(100001)], "size 100001 on axis 0 (rows), expected 0 to 100000"),
        ("forward", [[[1.0] * 4]], "input 'x' is of type list"),
        ("forward", [np.ma.masked_array(rows(1))], "is of type MaskedArray"),
        ("forward", [torch.ones(2, 4, device="meta")], "input 'x' is on meta"),
        ("forward", [torch.ones(2, 4).to_sparse()], "sparse"),
        ("forward", [], "argument 'x' is missing; the model takes (x)"),
        ("forward", [rows(1), rows(1)], "got 2 positional arguments"),
        ("lookup", [np.zeros(0, np.int64)], "size 0 on axis 0 (count), expected at least 1"),
        ("lookup", [np.array([0, 7])], "index 7 is out of bounds for an axis of size 4, in aten"),
        ("bump", [ones(4), ones(4)], "size 4 on axis 0, expected 2 * pairs + 1"),
        ("bump", [ones(19), ones(19)], "expected 3 to 17"),
        ("bump", [ones(3), ones(5)], "input 'step' has shape [5], expected [3]"),
        ("bump", [ones(7), ones(7)], "satisfy pairs != 3, but pairs is 3 (axis 0 of 'target')"),
        ("bump", [np.frombuffer(bytes(12), np.float32), ones(3)], "it is read-only"),
        ("bump", [torch.ones(1).expand(3), ones(3)], "its elements share memory"),
        ("bump", [torch.ones(3, requires_grad=True), ones(3)], "it requires a gradient"),
        ("tally", [0], "integer division by zero, in aten.div"),
        ("tally", [1.5], "input 'n' is 1.5, expected a number of type int64"),
        ("tally", [2**63], "expected a number of type int64"),
        ("swap", [np.ones(2, np.uint16)], "dtype uint16, expected bfloat16"),
    ],
)
def test_bad_inputs_are_named_and_do_no_harm(model, entry, args, message):
    with pytest.raises(InputError, match=re.escape(message)):
        model[entry](*args)
    assert model(rows(1)).tolist() == [[1, 3, 7, 13]]


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_mutated_inputs_are_written_back(model, kind):
    memory = np.zeros(6, np.float32)
    assert model["bump"](kind(memory)[:3], ones(3)) is None
    model["bump"](kind(memory)[::2], kind(memory)[1::2])
    assert memory.tolist() == [2, 1, 1, 0, 0, 0]
    for target, step in ((slice(3), slice(2, 5)), (slice(0, 6, 2), slice(3))):
        with pytest.raises(InputError, match="overlaps"):
            model["bump"](kind(memory)[target], kind(memory)[step])
    assert memory.tolist() == [2, 1, 1, 0, 0, 0]


def test_autograd_notices_a_mutated_tensor(model):
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    model["bump"](saved, torch.ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bfloat16(model):
    halves = model["halves"]()
    assert (halves.dtype, halves.tolist()) == (torch.bfloat16, [1.5, -2])
    assert model["swap"](halves).tolist() == [-2, 1.5]
    widened = make(tensors_by_default=False)["halves"]()
    np.testing.assert_array_equal(widened, np.float32([1.5, -2]), strict=True)


def test_bfloat16_of_ml_dtypes(model):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    swapped = model["swap"](np.array([1.5, 3], bfloat16))
    assert (swapped.dtype, swapped.tolist()) == (bfloat16, [3, 1.5])


def test_nested_keyword_and_fixed_arguments():
    batch = Fields((("x", Sequence((Leaf(), Fixed(None)), is_list=True)),))
    result = Fields((("y", Leaf()), ("rest", Sequence((Fixed("a"), Fixed(2))))), is_tuple=True)
    model = make(forward=Convention((("batch", batch), ("scale", Fixed(1))), 1, result))

    @dataclass
    class Batch:
        x: list

    x = [rows(1), None]
    for argument in ({"x": x}, Batch(x), namedtuple("Named", "x")(x)):
        found = model(argument, scale=1)
        assert (found.y.tolist(), found[1]) == ([[1, 3, 7, 13]], ("a", 2))
    for args, kwargs, message in [
        ([{"x": x}], {"scale": 2}, "'scale' is 2, but the model was compiled with 1"),
        ([{"x": x}], {"scale": 1.0}, "'scale' is 1.0, but"),
        ([{"x": x}], {}, "'scale' is missing; the model takes (batch, *, scale=1)"),
        ([{"x": x}], {"scale": 1, "self": 1}, "unknown argument 'self'"),
        ([{"x": x}], {"scale": 1, "batch": 1}, "'batch' was given twice"),
        ([{"x": x, "z": 1}], {"scale": 1}, "has the keys ['x', 'z'], expected ['x']"),
        ([{"x": x[:1]}], {"scale": 1}, "is a list of 1, expected a list of 2"),
        ([{"x": x[:1] * 2}], {"scale": 1}, "is of type ndarray, but the model was compiled with"),
        ([rows(1)], {"scale": 1}, "expected the fields ['x']"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            model(*args, **kwargs)


def test_restructure_gets_every_leaf():
    result = Sequence((Fixed(7), Fields((("total", Leaf(scalar=True)),))))
    convention = Convention((("n", Leaf(scalar=True)),), 1, result)
    assert make(tally=convention)["tally"](n=50) == (7, {"total": 7})
    assert make(tally=convention, restructure={"tally": repr})["tally"](100) == "[7, 6]"


def test_an_unknown_entry_point_lists_the_others(model):
    with pytest.raises(InputError, match=r"no entry point 'decode'.*'lookup'"):
        model["decode"]


def test_state_persists_until_reset():
    model = make(state=True)
    assert [model["tally"](n) for n in (1, 2)] == [105, 155]
    with pytest.raises(InputError, match="division by zero"):
        model["tally"](0)
    with pytest.raises(InputError, match="reset"):
        model["tally"](1)
    model.reset()
    assert model["tally"](100) == 6


def test_concurrent_callers(model):
    def is_right(count):
        return np.array_equal(model(rows(count)), rows(count) * WEIGHT + 1)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(is_right, range(1, 20000, 97)))


def test_a_model_with_state_takes_one_call_at_a_time():
    tally = make(state=True)["tally"]
    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(tally, [1] * 2000)) == list(range(105, 200006, 100))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_forked_child_keeps_the_state_and_starts_its_own_threads():
    model = make(state=True)
    model["tally"](1)
    model(rows(5000))
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            is_right = np.array_equal(model(rows(5000)), rows(5000) * WEIGHT + 1)
            found = (is_right, model["tally"](1), len(os.listdir("/proc/self/task")))
            status = int(found != (True, 205, 2))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert model["tally"](100) == 106


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_models_share_threads_and_leave_nothing_behind(model):
    def held():
        libraries = Path("/proc/self/maps").read_text().count("libmodel.so")
        return libraries, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    model(rows(5000))
    gc.collect()
    before = held()
    forward = make()["forward"]
    assert forward(rows(5000))[0].tolist() == [1, 3, 7, 13]
    assert held()[0] > before[0]
    assert held()[1] <= before[1]
    del forward
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_calls_leak_nothing(model):
    x, strided, out_of_bounds = rows(300), rows(4)[::2], np.array([9])

    def traced_after_calls():
        for _ in range(300):
            model(x)
            model(strided)
            with pytest.raises(InputError):
                model["lookup"](out_of_bounds)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = traced_after_calls()
        assert traced_after_calls() - before < 300 * 16
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6])
def test_bad_thread_counts(threads, monkeypatch):
    with pytest.raises(IngotError, match=r"threads is .* expected a whole number"):
        make(threads=threads)
    monkeypatch.setenv("INGOT_NUM_THREADS", repr(threads))
    with pytest.raises(IngotError, match=r"INGOT_NUM_THREADS is .* expected a whole number"):
        make(threads=None)


def test_the_mask_of_a_complex_array_is_not_ignored():
    with pytest.raises(InputError, match="input 'z' is MaskedArray"):
        operands.as_pairs(PortInfo("z", DType.float32, 2, False), np.ma.masked_array([1j], [True]))
