"""TorchScript converts to what it computes, or fails with a reason."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

import ingot
from ingot.capture.torchscript import numbers
from ingot.cli.application import execute
from tests.helpers.paths import ROOT
from tests.helpers.support import Interpreted, import_source

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Found(NamedTuple):
    states: Tensor
    sizes: tuple[Tensor, Tensor]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(4, 5, batch_first=True)

    def forward(self, x, mask: Tensor | None = None, scale: float = 2.0):
        states, last = self.layer(x if mask is None else x * mask)
        return Found(states * scale, last)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 12)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (
            self.layer(x).view(batch, length, 3, 2, width // 2).permute(2, 0, 3, 1, 4).unbind()
        )
        mixed = (q @ k.transpose(-1, -2) / width**0.5).softmax(-1) @ v
        rows = torch.arange(batch * length, device=x.device).to(x.dtype)
        return {"y": mixed.transpose(1, 2).reshape(batch * length, width) + rows[:, None] / length}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.last = nn.Buffer(torch.zeros(4)), torch.ones(4)

    def forward(self, x):
        before = self.last
        self.total += x.sum((0, 1))
        self.last = x.mean((0, 1))
        return self.total * before


class Branch(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x - 1


class Loop(nn.Module):
    def forward(self, x):
        parts = []
        for at in range(x.size(1)):
            parts.append(x[:, at] * at)
        return torch.stack(parts)


class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.level = 0, torch.zeros(4)

    def forward(self, x):
        self.calls += 1
        if x.abs().max() > 0.5:
            self.level = self.level + x.mean((0, 1))
        return self.level / self.calls

    @torch.jit.export
    def clear(self):
        self.calls, self.level = 0, torch.zeros(4)


def convolution():
    return nn.Sequential(nn.Conv1d(5, 3, 2), nn.BatchNorm1d(3), nn.ReLU(True), nn.Flatten())


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


X = torch.linspace(-1, 2, 40).view(2, 5, 4)
WAYS = {
    "scripted": lambda module: reloaded(torch.jit.script(module)),
    "traced": lambda module: reloaded(torch.jit.trace(module, X, strict=False)),
    "unsaved": lambda module: torch.jit.trace(module, X, strict=False),
    "frozen": lambda module: torch.jit.freeze(torch.jit.script(module)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "way", "length"),
    [
        (Recurrent, "scripted", 7),
        (Attention, "scripted", 7),
        (Attention, "traced", 7),
        (Attention, "unsaved", 7),
        (Stateful, "scripted", 7),
        (Branch, "scripted", 5),
        (Loop, "scripted", 7),
        (convolution, "traced", 5),
        (convolution, "frozen", 5),
    ],
)
def test_it_gives_eagers_results_at_other_sizes(make, way, length):
    module = make().eval()
    axes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC if length != 5 else None}
    model = Interpreted(import_source(WAYS[way](module), (X,), (axes,)))
    for x in (X, -torch.rand(3, length, 4), torch.rand(1, length, 4)):
        with torch.no_grad():
            found, expected = model(x), module(x)
        torch.testing.assert_close(found, expected)
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None)


def test_a_function_with_arguments_by_name():
    def blend(x, y, weight: float = 0.25):
        return x * weight + y

    model = Interpreted(import_source(torch.jit.script(blend), {"y": X, "x": X}))
    torch.testing.assert_close(model(x=X, y=-X), blend(X, -X))


def test_verify_compares_with_the_script_itself(monkeypatch, tmp_path):
    def scaled(x):
        return x * (x.size(0) % 4)

    monkeypatch.setitem(numbers.ON_NUMBERS, "remainder", lambda size, _: size)
    axes = ({0: Dim("rows", max=9)},)
    assert not ingot.verify(
        torch.jit.script(scaled), (X,), dynamic_shapes=axes, out=tmp_path
    ).passed


def test_methods_share_the_attributes_that_they_change():
    script, twin = reloaded(torch.jit.script(Meter())), Meter()
    source = {"forward": script.forward, "clear": script.clear}
    model = Interpreted(import_source(source, {"forward": (X,), "clear": ()}))
    for step, x in enumerate([X, X / 9, -X, X / 9, X, X / 9]):
        if step == 3:
            model["clear"](), twin.clear()
        torch.testing.assert_close(model["forward"](x), twin(x))
    assert script.calls == 0 and not script.level.any()


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.written, self.read = [0], [0]

    @torch.jit.export
    def link(self):
        self.read = self.written

    def forward(self, x):
        self.written[0] += 1
        return x * self.read[0]


@pytest.mark.parametrize("is_linked", [False, True])
def test_two_attributes_may_hold_one_list(is_linked):
    script = torch.jit.script(Tally())
    if is_linked:
        script.link()
    model = Interpreted(import_source(script, (X,)))
    for _ in range(3):
        torch.testing.assert_close(model(X), script(X))


def test_a_script_with_state_and_branches_may_be_a_submodule():
    module, twin = (
        nn.Sequential(nn.Tanh(), x, nn.ReLU()) for x in (torch.jit.script(Meter()), Meter())
    )
    script, model = module[1], Interpreted(import_source(module, (X,)))
    for x in X, X / 9, X * 2:
        torch.testing.assert_close(model(x), twin(x))
    assert module[1] is script and script.calls == 0


@pytest.mark.slow
def test_a_script_raises_its_own_error_and_collects_a_list():
    def above(x, least: Tensor | None = None):
        if not isinstance(least, Tensor):
            least = x.mean()
        kept = []
        for row in x.flatten(0, 1):
            if bool(row.isnan().any()):
                raise ValueError("a row holds a NaN")
            if row[0] > least:
                kept.append(row)
        return torch.stack(kept)

    model = Interpreted(import_source(torch.jit.script(above), (X,)))
    for x in X, X.exp():
        torch.testing.assert_close(model(x), above(x))
    with pytest.raises(ingot.InputError, match="ValueError: a row holds a NaN"):
        model(X.log())


def test_a_script_indexes_lists_by_data():
    def tally(x):
        counts, rows = [0, 0, 0], [x, -x, x * 2]
        kinds: list[int] = (x[x > -1].long() % 3).tolist()
        for kind in kinds:
            counts[kind] += 1
        return rows[int(x.argmax()) % 3], torch.tensor(counts)

    script = torch.jit.script(tally)
    model = Interpreted(import_source(script, (torch.arange(6.0),)))
    for x in torch.arange(6.0).flip(0), -torch.ones(6), torch.tensor([0.0, 7, 1, 1, -4, 2]):
        torch.testing.assert_close(model(x), script(x))


def test_what_would_be_wrong_is_an_error(monkeypatch):
    monkeypatch.setitem(numbers.ON_NUMBERS, "__derive_index", lambda *_: 0)
    monkeypatch.setitem(numbers.PROPERTIES, "size", lambda *_: 4)
    with pytest.raises(ingot.UnsupportedError, match="other results on the example"):
        import_source(torch.jit.script(Loop()), (X,))


@pytest.mark.parametrize(
    ("options", "status", "text"),
    [
        ("", 1, "inputs (x, mask=None, scale=2.0)"),
        ("--input x=2x5x4 --input mask=scalar:bool --dynamic x:1=1..9", 0, "aten.lstm"),
        ("--input 2x5x3", 1, "fails on the example inputs"),
        ("--input y=2x5x4", 1, "do not fit"),
        ("--input 2xx", 2, "SHAPE"),
        ("--input 2:float8", 2, "int64"),
        ("--input x=2 --input 3", 2, "name each"),
    ],
)
def test_the_command_line_takes_shapes(options, status, text, tmp_path, capsys):
    torch.jit.script(Recurrent().eval()).save(tmp_path / "m.pt")
    assert execute(["explain", str(tmp_path / "m.pt"), *options.split()]) == status
    assert text in "".join(capsys.readouterr())


class Resampled(nn.Module):
    def forward(self, x, sr: int, gain: float = 1.0, flips: bool | None = None):
        y = x[:: sr // 8000] * gain
        return y.flip(0) if flips is not None and flips else y


def test_the_command_line_takes_numbers(tmp_path, capsys):
    script, x = torch.jit.script(Resampled()), torch.randn(6)
    script.save(tmp_path / "m.pt")
    build = ["build", str(tmp_path / "m.pt"), "-o", str(tmp_path / "out")]
    assert execute([*build, *(f"--input={x}" for x in ("6", "16000", "-2", "True"))]) == 0
    torch.testing.assert_close(
        ingot.load(tmp_path / "out")(x, 16000, -2.0, True), x[::2].flip(0) * -2
    )
    for option in ("sr=0.5", "sr=true", "gain=2x2", "x=0.5", "rate=-1"):
        others = [x for x in ("x=6", "sr=8000") if x[0] != option[0]]
        assert execute([*build, *(f"--input={x}" for x in (*others, option))]) == 2
        assert option.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize("command", ["ops list", "ops trace", "ops coverage"])
def test_the_commands_on_operators_take_shapes(command, tmp_path, capsys):
    torch.jit.script(nn.Tanh()).save(tmp_path / "m.pt")
    assert execute([*command.split(), str(tmp_path / "m.pt"), "--input", "3"]) == 0
    assert "tanh" in capsys.readouterr().out


@pytest.mark.slow
def test_the_guide(tmp_path):
    guide = (ROOT / "docs/from-torchscript.md").read_text()
    commands = "".join(re.findall(r"```sh\n(.*?)```", guide, re.S))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["sh", "-ec", commands], cwd=tmp_path, env={**os.environ, "PATH": path}, text=True
    )
    assert "1 <= input_dim0 <= 64" in printed and float(printed.split()[-1]) < 1e-5


def doubling(module, inputs: tuple[Tensor], result: Tensor):
    return result * 2


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains, self.calls = [1, 2, 3, 4], 0
        self.register_forward_hook(doubling)

    def forward(self, x):
        self.calls = min(self.calls + 1, 5)
        if self.calls == 3:
            self.gains.remove(1)
        if self.calls == 4:
            del self.gains[0]
        table = {"a": x * self.gains[0], "b": x * max(float(x[0].sqrt()), 0.5)}
        return torch.stack(list(table.values()))


def test_hooks_containers_and_nan_mean_what_they_do_in_torchscript():
    calls = [torch.tensor([x, 2.0]) for x in (4, -1, 9, -1, 0)]
    model = Interpreted(import_source(torch.jit.script(Windowed()), calls[0]))
    twin = torch.jit.script(Windowed())
    torch.testing.assert_close(list(map(model, calls)), list(map(twin, calls)))


def test_a_number_gets_the_type_of_its_parameter():
    @torch.jit.script
    def scaled(x, gain: float, count: int):
        return x.to(torch.uint8) * gain + count // 2

    model = Interpreted(import_source(scaled, (torch.ones(1), 100, torch.tensor(3))))
    inputs = torch.tensor([7.0]), 100, torch.tensor(9)
    torch.testing.assert_close(model(*inputs), scaled(*inputs))
