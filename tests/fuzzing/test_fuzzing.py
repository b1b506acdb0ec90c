"""Short seeded runs of the fuzzers, and proof that they can fail."""

import copy
import os
import re
import signal
import subprocess
import sys
import time

import pytest

import ingot
from tests.fuzzing import paths
from tests.fuzzing.programs import Input, Program
from tests.fuzzing.python import judge, workers
from tests.fuzzing.python.fragments import FRAGMENTS
from tests.fuzzing.python.programs import PATHS, draw
from tests.helpers.paths import ROOT


@pytest.mark.slow
def test_a_seeded_run_under_sanitizers():
    command = [sys.executable, "-m", "tests.fuzzing", "--programs", "8"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "static: 8 passed" in done.stdout


@pytest.mark.parametrize(("path", "door"), [("static", "compile"), ("gradients", "jit")])
def test_a_wrong_result_is_found(monkeypatch, path, door):
    def slightly_off(function, *args, real=getattr(ingot, door), **options):  # noqa: B008
        return real(lambda x: [[y * 1.001 for y in own] for own in function(x)], *args, **options)

    program = Program((Input("x0", (3, 5), "float32", "gaps"),), ("v0 = x0.tanh()",), ("v0",), 9)
    paths.PATHS[path].run([program])
    monkeypatch.setattr(ingot, door, slightly_off)
    with pytest.raises(AssertionError, match="value 0 is off"):
        paths.PATHS[path].run([program])


@pytest.mark.slow
def test_a_seeded_run_of_python():
    command = [sys.executable, "-m", "tests.fuzzing.python", "--count", "18"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    compiled = dict(re.findall(r"^(\S+): (\d+) right$", done.stdout, re.MULTILINE))
    # Refusing everything, or running it all eagerly, is never wrong.
    assert all(int(compiled.get(path, 0)) >= 2 for path in PATHS), done.stdout


@pytest.mark.slow
def test_eager_accepts_every_fragment_and_agrees_with_itself(monkeypatch, tmp_path):
    def uncompiled(file, expected):
        judge.run_wrapped(file, expected, lambda source: source)
        return judge.Verdict(judge.EAGER)

    monkeypatch.setitem(judge.RUNNERS, "jit", uncompiled)
    for number, name in enumerate(FRAGMENTS):
        program = draw(0, number, "jit", [name])
        assert judge.judge(program, tmp_path) == judge.Verdict(judge.EAGER), str(program)


def plain_module(path):
    """A module without state, with one entry point and no gradients."""
    programs = (draw(0, number, path, ["function_defaults"]) for number in range(1000))
    wanted = ("module", "no_grad", None, "list", 1)
    return next(
        x for x in programs if (x.form, x.mode, x.second, x.results, len(x.parts)) == wanted
    )


def with_other_results(net):
    return lambda *args: [each + 0.01 for each in net(*args)]


def with_an_attribute_added(net):
    net.added = 1
    return net


def with_an_equal_attribute(net):
    net._buffers = copy.copy(net._buffers)
    return net


def with_printing(net):
    return lambda *args: print("traced") or net(*args)


def refusing(message):
    def refuse(net):
        raise ingot.UnsupportedError(message)

    return refuse


@pytest.mark.parametrize(
    ("path", "fault", "outcome", "detail"),
    [
        ("compile", lambda net: net, judge.COMPILED, ""),
        ("compile", with_other_results, judge.WRONG, "call 0: result[0]"),
        ("compile", with_an_attribute_added, judge.WRONG, "after compiling: self.added"),
        ("compile", with_an_equal_attribute, judge.WRONG, "after compiling: id(self._buffers)"),
        ("compile", refusing("at pipeline.py:12"), judge.MISREPORTED, ""),
        ("compile", refusing("no"), judge.REFUSED_WITHOUT_LINE, ""),
        ("jit", with_other_results, judge.WRONG, "call 0: result[0]"),
        ("jit", with_an_attribute_added, judge.WRONG, "call 0: self.added"),
        ("jit", with_printing, judge.WRONG, "call 0: the printed text"),
        ("jit", refusing("no"), judge.CRASH, "UnsupportedError"),
    ],
)
def test_a_fault_in_python_is_found(monkeypatch, tmp_path, path, fault, outcome, detail):
    real = getattr(ingot, path)
    monkeypatch.setattr(ingot, path, lambda net, *args, **more: real(fault(net), *args, **more))
    verdict = judge.judge(plain_module(path), tmp_path)
    assert verdict.outcome == outcome, verdict.detail
    assert verdict.detail.startswith(detail)


def test_a_fault_of_the_back_end_is_not_blamed_on_dynamo(monkeypatch, tmp_path):
    def slightly_off(graph, examples):
        return with_other_results(graph)

    monkeypatch.setattr(judge, "ingot_backend", slightly_off)
    assert judge.judge(plain_module("torch.compile"), tmp_path).outcome == judge.WRONG


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_worker_that_dies_or_hangs_does_not_end_the_run():
    def work(task):
        if task == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 if task == "hangs" else 0)
        return task

    results = workers.run_all(work, ["dies", "hangs", "fine"], jobs=1, timeout=2)
    found = [str(result) for _, result, _ in results]
    assert found == ["the process ended with status -9", "it hung", "fine"]
