"""Objects of a custom class keep their state and the order of their calls, wherever they go."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ingot
from tests.custom_ops import kit
from tests.helpers.jit import DOORS
from tests.helpers.support import assert_same, exports_objects

HERE = Path(__file__).parent


def assert_follows_eager(run, eager=None):
    eager = eager or kit.Stacking()
    for step in range(4):
        x = torch.arange(3.0) + step
        assert_same(torch.as_tensor(run(x)), eager(x))


def test_an_object_works_eagerly():
    stack = kit.Stack(first=2.0)
    stack.push(torch.tensor(3.0))
    assert (stack.first, stack.depth(), stack.pop().item(), stack.pop().item()) == (2, 2, 3, 2)
    with pytest.raises(ingot.InputError, match="the stack is empty"):
        stack.pop()
    with pytest.raises(ingot.InputError, match="not a number"):
        kit.Stack(float("nan"))
    with pytest.raises(ingot.InputError, match="as a Stack, not a str"):
        torch.ops.kit.Stack_pop("text")


def test_a_method_has_no_decomposition():
    with pytest.raises(ingot.IngotError, match="takes an object, so it has no decomposition"):
        kit.library.define("Stack.half() -> Tensor", decomposition=lambda self: self.pop() / 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_state_and_goes_its_own_way(duplicate):
    module = kit.Stacking()
    module(torch.ones(3))
    assert_follows_eager(duplicate(module), module)


@exports_objects
def test_it_survives_export_save_load_and_the_build(tmp_path):
    module, file = kit.Stacking(), io.BytesIO()
    module(torch.ones(3))
    torch.export.save(torch.export.export(module, (torch.ones(3),)), file)
    file.seek(0)
    program = torch.export.load(file)
    ingot.build(program, out=tmp_path)
    assert_follows_eager(program.module(), copy.deepcopy(module))
    assert_follows_eager(ingot.load(tmp_path), module)


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_the_jit_works_on_the_live_object(door):
    module = kit.Stacking()
    assert_follows_eager(door(module))
    assert module.stack.depth() == 9


@exports_objects
def test_entry_points_share_it_and_each_model_owns_its_own():
    module, (x,) = kit.make()
    model = ingot.compile({"forward": module, "pop": module.pop}, {"forward": (x,)})
    assert_follows_eager(model)
    assert (model["pop"]().item(), module.stack.depth()) == (3, 1)
    saved = model.save_state()
    model.reset()
    assert model["pop"]() == 5
    with pytest.raises(ingot.InputError, match=r"the stack is empty; status 1, in kit.+kit\.py"):
        model["pop"]()
    with pytest.raises(ingot.InputError, match="reset or restore"):
        model(x)
    model.restore_state(saved)
    assert [model["pop"]().item() for _ in range(2)] == [3, 2]
    with pytest.raises(ingot.FormatError, match="another model"):
        ingot.compile(kit.Stacking(6.0), (x,)).restore_state(saved)


@exports_objects
def test_the_reports_see_methods_as_operators():
    module, inputs = kit.make()
    assert ingot.verify(module, inputs).passed
    assert "Stack_push" in str(ingot.profile(module, inputs))
    assert "kit.Stack_pop" in str(ingot.explain(module, inputs))
    assert module.stack.depth() == 1


@pytest.mark.slow
@exports_objects
def test_the_command_line_loads_a_library(tmp_path):
    torch.export.save(torch.export.export(*kit.make()), tmp_path / "model.pt2")
    build = [sys.executable, "-m", "ingot", "build", "model.pt2", "-o", "out"]
    refused = subprocess.run(build, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 1 and "--library" in refused.stderr
    subprocess.run([*build, *["--library", HERE / "kit.py"] * 2], cwd=tmp_path, check=True)
    assert_follows_eager(ingot.load(tmp_path / "out"))


@exports_objects
def test_sessions_and_objects_leak_nothing(tmp_path):
    ingot.build(*kit.make(), out=tmp_path)
    flags = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-I."]
    sources = [HERE / "leaks.c", *(tmp_path / "src").glob("*.c")]
    subprocess.run(["cc", *flags, *sources, "-lm", "-pthread"], cwd=tmp_path, check=True)
    subprocess.run(["./a.out"], cwd=tmp_path, check=True, env={"ASAN_OPTIONS": "detect_leaks=1"})
