"""Saved programs of every form load, and other files are told for what they are."""

import io
import os
import pickle
import re
import warnings
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import ingot
from ingot.cli.application import execute
from tests.helpers.support import Interpreted, import_source


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offset = nn.Linear(3, 3), torch.rand(3)

    def forward(self, batch, *, scale, extra):
        y = self.layer(batch["x"]) + batch["more"][1] + self.offset
        return {"y": [y * scale, (extra + torch.arange(3, device=y.device)).to(y)], "none": None}


def inputs():
    batch = {"x": torch.randn(2, 3), "more": (torch.randn(1), torch.randn(3))}
    return (batch,), {"extra": torch.randn(3), "scale": 2}


@pytest.fixture(scope="module")
def saved():
    module, file = Nested().requires_grad_(False), io.BytesIO()
    torch.export.save(torch.export.export(module, *inputs()), file)
    return module, file


def rewritten(file, target, change):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


def as_on_a_gpu(name, data):
    if name.endswith(".pt"):
        return rewritten(io.BytesIO(data), io.BytesIO(), as_on_a_gpu).getvalue()
    if name.endswith("data.pkl"):
        return data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
    return data.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')


@pytest.mark.parametrize("change", [lambda _, data: data, as_on_a_gpu], ids=["cpu", "gpu"])
def test_keywords_and_nesting_survive_a_file(change, saved, tmp_path):
    module, path = saved[0], rewritten(saved[1], tmp_path / "m.pt2", change)
    if change is as_on_a_gpu and not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError)):
            torch.export.load(path)
    captured, (args, kwargs) = import_source(path), inputs()
    assert all(x.is_cpu for x in captured.exports["forward"].examples)
    found, expected = Interpreted(captured)(*args, **kwargs), module(*args, **kwargs)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("pattern", "new", "text"),
    [
        (rb'"schema_version": \{"major": \d+', b'"schema_version": {"major": 99', "PyTorch 9.1.0"),
        (rb"aten\.linear\.", b"aten.newer.", "PyTorch 9.1.0"),
        (rb"aten\.linear\.", b"mine.linear.", "pass --library"),
    ],
)
def test_a_file_from_another_pytorch(pattern, new, text, saved, tmp_path):
    def change(_, data):
        return re.sub(pattern, new, data).replace(torch.__version__.encode(), b"9.1.0")

    with pytest.raises(ingot.FormatError, match=text):
        ingot.compile(rewritten(saved[1], tmp_path / "m.pt2", change))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


WEIGHTS = {"weight": torch.ones(2)}
OTHER_FILES = {
    "state_dict": lambda path: torch.save({**WEIGHTS, "trap": Trap()}, path),
    "torch.save": lambda path: torch.save(Trap(), path, _use_new_zipfile_serialization=False),
    "checkpoint": lambda path: path.write_bytes(pickle.dumps(Trap())),
    "safetensors": lambda path: safetensors.torch.save_file(WEIGHTS, path),
    "ONNX": lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x062.13.0:\x00"),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "write hf:": lambda path: (path.mkdir(), (path / "config.json").touch()),
}


@pytest.mark.parametrize("text", OTHER_FILES)
def test_another_file_is_named_and_never_unpickled(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    OTHER_FILES[text](tmp_path / "m.pt2")
    with pytest.raises(ingot.FormatError, match=text) as raised:
        ingot.compile("m.pt2")
    assert execute(["build", "m.pt2", "-o", "out"]) == 1
    assert capsys.readouterr().err == f"ingot: {raised.value}\n"
    assert os.listdir() == ["m.pt2"]


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, training=True)


X = torch.randn(4, 3)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "options", "text"),
    [
        (nn.Dropout, {}, "random noise"),
        (lambda: nn.BatchNorm1d(3), {}, "statistics"),
        (lambda: torch.export.export(nn.Dropout(), (X,)), {}, "random noise"),
        (lambda: torch.jit.script(nn.BatchNorm1d(3)), {}, "statistics"),
        (lambda: nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3)).eval(), {}, None),
        (lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout(0)), {}, None),
        (lambda: nn.BatchNorm1d(3, track_running_stats=False), {}, None),
        (lambda: AlwaysDrops().eval(), {}, None),
        (lambda: nn.BatchNorm1d(3), {"gradients": True}, None),
    ],
)
def test_training_mode_warns_where_it_matters(make, options, text, tmp_path):
    source = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ingot.pack(source, (X,), out=tmp_path / "m.ingot", **options)
    said = [str(x.message) for x in caught if "training mode" in str(x.message)]
    assert [text in x for x in said] == ([True] if text else [])
