"""The files of `--calibration`."""

import numpy as np
import pytest
import torch
from torch import nn

import ingot
from ingot.cli.application import execute

X = torch.randn(6, 64, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7)[:, None]
GAIN = torch.full((64,), 2.0)


class Scaled(nn.Linear):
    def forward(self, x, gain):
        return super().forward(x * gain)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "m.pt2"
    torch.export.save(torch.export.export(Scaled(64, 32), (X[:1], GAIN)), path)
    return path


def pack(program, folder, *files):
    flags = []
    for number, arrays in enumerate(files):
        np.savez(folder / f"{number}.npz", **arrays)
        flags += ["--calibration", f"{folder}/{number}.npz"]
    return execute(["pack", str(program), "-o", f"{folder}/m.ingot", "--precision=int8", *flags])


@pytest.mark.parametrize(
    "files",
    [
        [{"x": X, "gain": GAIN}],
        [{"gain": GAIN.expand(6, 64), "x": X[:, None].double()}],
        [{"x": X[:5], "gain": GAIN}, {"x": X[5], "gain": GAIN}],
    ],
    ids=["one batch", "stacked", "two files"],
)
def test_each_layout_gives_the_model_that_python_does(files, program, tmp_path):
    assert pack(program, tmp_path, *files) == 0
    samples = [(x, GAIN) for x in X.split(1)]
    packed = (tmp_path / "m.ingot").read_bytes()
    ingot.pack(program, out=tmp_path / "m.ingot", precision="int8", calibration=samples)
    assert packed == (tmp_path / "m.ingot").read_bytes()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X[:0], "gain": GAIN}, "calibration is empty"),
        ({"x": X[:, :60], "gain": GAIN}, "sample 0 does not fit"),
        ({"x": X.log(), "gain": GAIN}, "a NaN or an infinity in 'x'"),
        ({"x": X, "gain": GAIN.expand(2, 64)}, "holds 6 of x, 2 of gain"),
        ({"x": X}, "gain"),
    ],
)
def test_a_bad_file_gets_a_clear_error(arrays, message, program, tmp_path, capsys):
    assert pack(program, tmp_path, arrays) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "m.ingot").exists()
