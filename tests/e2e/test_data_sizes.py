"""Sizes from data as users meet them: in Python, C, JavaScript, runtimes and the tools."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot.artifacts.file.layout import read_file
from ingot.cli.application import execute
from ingot.toolchain.compiler import COMPILE_FLAGS
from tests.helpers.support import assert_matches_eager, assert_same
from tests.toolchain.targets import kit

ROWS = ({0: Dim("rows", min=1, max=100_000)},)


def stretched(x):
    """Nothing bounds the length of its result."""
    return x.repeat_interleave(x.long())


def pairwise(x):
    """At its bound, this would need 40 GB."""
    kept = x[x > 3]
    return (kept[:, None] - kept).abs().cumsum(1).amax(0)


class Tally(nn.Module):
    """It writes to its state and to its input before it meets a size that has no bound."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(4))

    def forward(self, x):
        self.calls[1] += 1
        x += 1
        return stretched(x) + self.calls.sum()


@pytest.mark.slow
def test_a_run_that_needs_more_room_has_its_effects_once():
    calls = [(torch.tensor([size, 2.0]),) for size in (1, 5000, 3, 70_000)]
    assert_matches_eager(Tally(), calls[0], other_inputs=calls[1:])


def test_a_vast_bound_costs_only_what_is_there():
    torch.manual_seed(0)
    calls = [(torch.randn(100_000) + shift,) for shift in (0, 0.7, -0.3)]
    assert_matches_eager(
        pairwise,
        (torch.tensor([4.0, 5]),),
        dynamic_shapes=ROWS,
        other_inputs=calls,
        rtol=1e-4,
        atol=1e-3,
    )


def test_a_size_past_the_limit_is_an_error_and_the_model_goes_on():
    model = ingot.compile(stretched, (torch.ones(2),))
    for size in (1e11, 3e12):
        with pytest.raises(
            ingot.InputError, match=r"a size from the data is \d+.* test_data_sizes"
        ):
            model(torch.tensor([size, 1.0]))
        assert_same(model(x := torch.tensor([900.0, 1])), stretched(x))


def test_sizes_that_multiply_start_with_little_room():
    def mesh(counts):  # With room for 256 on each axis, this would need terabytes.
        return torch.ones(counts.tolist()).cumsum(0).cumsum(4).cumsum(2).amax()

    model = ingot.compile(mesh, (torch.full((5,), 3),))
    for counts in map(torch.tensor, ([2, 3, 4, 5, 6], [300, 2, 1, 2, 3], [3, 40, 2, 2, 9])):
        assert_same(model(counts), mesh(counts))


def test_threads_and_arrays():
    model = ingot.compile(stretched, (torch.ones(2),))
    calls = [np.array([size, 3], np.float32) for size in range(0, 4000, 97)]
    with ThreadPoolExecutor(3) as threads:
        for x, result in zip(calls, threads.map(model, calls), strict=True):
            np.testing.assert_array_equal(result, x.repeat(x.astype(int)))


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(1, 32), nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x):
        hidden = self.linear(x[x > 0][:, None])
        attended = (hidden @ hidden.T).softmax(1) @ hidden
        return self.conv(attended.T[..., None].expand(1, 32, -1, 8)).mean((0, 1, 3))


@pytest.mark.slow
def test_c_runs_every_size_in_a_workspace_that_was_lent_beforehand(tmp_path):
    ingot.build(Selecting().eval(), (torch.ones(300),), out=tmp_path)
    assert re.search(r"output 0: .*\[data0\]\n.*data0 <= 300", (tmp_path / "model.h").read_text())
    source = Path(__file__).with_name("data_sizes.c")
    kit.run("cc", "-I.", source, "libmodel.a", "-lm", "-pthread", "-o", "checks", cwd=tmp_path)
    kit.run("./checks", cwd=tmp_path)


def normalized(x, is_never_empty=False):
    kept = x[x[:, 0] > 0]
    if is_never_empty:
        torch._check(kept.shape[0] > 0)
    return nn.functional.local_response_norm(kept[..., None], 2)


@pytest.mark.slow
@pytest.mark.slow
def test_a_question_about_such_a_size_is_a_branch_or_is_answered_by_a_check():
    x = torch.linspace(-1, 1, 64).view(8, 8)
    model = ingot.compile(normalized, (x,))
    for other in (x, x - 2):
        assert_same(model(other), normalized(other))
    model = ingot.compile(lambda x: normalized(x, is_never_empty=True), (x,))
    for other in (x, x - 0.7, x + 2):
        assert_same(model(other), normalized(other))
    with pytest.raises(ingot.InputError):
        model(x - 2)


def test_the_example_program_makes_room(tmp_path):
    ingot.build(stretched, (torch.ones(2),), out=tmp_path)
    kit.run("cc", "example.c", "libmodel.a", "-lm", "-pthread", "-o", "app", cwd=tmp_path)
    np.save(tmp_path / "x.npy", x := np.array([700, 2], np.float32))
    kit.run("./app", "model.ingot", "x.npy", "y.npy", cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x.repeat([700, 2]))


@pytest.mark.slow
def test_javascript_makes_room(tmp_path):
    kit.zig()
    with kit.without_cc():
        ingot.build(stretched, (torch.ones(2),), out=tmp_path, target="wasm32")
    x = torch.tensor([700.0, 2])
    (result,), _ = kit.run_in_node(tmp_path / "model.mjs", tmp_path / "model.ingot", [x])
    np.testing.assert_array_equal(result, stretched(x))


@pytest.mark.slow
def test_only_a_runtime_that_has_the_feature_takes_such_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = torch.randn(9)
    ingot.pack(torch.nonzero, (x,), out="selecting.ingot")
    ingot.pack(torch.sin, (x,), out="plain.ingot")
    assert [read_file(Path(f"{name}.ingot")).version for name in ("selecting", "plain")] == [2, 1]
    assert not execute(["runtime", "-o", "without"])
    with pytest.raises(ingot.FormatError, match="--op aten::nonzero"):
        ingot.load("selecting.ingot", runtime="without")
    assert not execute(["runtime", "--op", "aten::nonzero", "--dtype", "float32", "-o", "with"])
    assert_same(ingot.load("selecting.ingot", runtime="with")(x.relu()), x.relu().nonzero())
    assert not execute(["inspect", "selecting.ingot", "--runtime", "with"])
    assert "[data0, 1]" in capsys.readouterr().out


@pytest.mark.slow
def test_the_tools_understand_such_sizes():
    model, x = Selecting().eval(), torch.tensor([1.0, -1, 2, -3, 4])
    assert ingot.explain(model, (x,)).entries[0].sizes == {"data0": 5}
    assert ingot.verify(model, (x,), inputs=[(x.abs(),)]).passed
    assert ingot.profile(model, (x,)).entries[0].sizes == {"data0": 3}


@pytest.mark.slow
def test_a_runtime_without_the_feature_links_unoptimized(tmp_path):
    assert not execute(["runtime", "-o", str(tmp_path)])
    sources = [*COMPILE_FLAGS, "-O0", "-fPIC", *tmp_path.glob("src/*.c")]
    kit.run("cc", "-shared", "-Wl,--no-undefined", *sources, "-lm", "-pthread", cwd=tmp_path)


def test_room_that_grew_for_other_shapes_is_given_up():
    def table(x, n):
        return x[:, None] + torch.arange(n.item())

    rows = {0: torch.export.Dim("rows")}
    model = ingot.compile(table, (torch.rand(3), torch.tensor(4)), dynamic_shapes=(rows, None))
    for x, n in ((torch.rand(1), 10**7), (torch.rand(100_000), 2), (torch.rand(1), 10**7)):
        assert torch.equal(model(x, torch.tensor(n)), table(x, torch.tensor(n)))
