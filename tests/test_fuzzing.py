"""A short seeded run of the fuzzer, and proof that it can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

import ingot
from tests.fuzzing import paths
from tests.fuzzing.programs import Input, Program


def test_a_seeded_run_under_sanitizers():
    command = [sys.executable, "-m", "tests.fuzzing", "--programs", "8"]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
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
