"""Builds a small keyword spotter into a C library, checks it, and prints its size and speed."""

import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

import ingot

FOLDER = Path("build/demo")
TOLERANCE = 1e-4


def keyword_spotter() -> nn.Module:
    """Scores 12 words from a second of audio features. The weights are random."""

    def block(inputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, 64, kernel, stride, padding=kernel // 2, groups=groups)
        return [conv, nn.BatchNorm2d(64), nn.ReLU()]

    layers = block(1, 5, stride=2)
    for _ in range(3):
        layers += block(64, 3, groups=64) + block(64, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12)).eval()


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=100, repeat=10)) / 100 * 1e6


def shipped_size(library: Path) -> str:
    if not which("strip"):
        return f"{library.stat().st_size / 1e3:.0f} KB"
    with TemporaryDirectory() as scratch:
        stripped = Path(scratch, library.name)
        subprocess.run(["strip", "-x", "-o", stripped, library], check=True)
        return f"{stripped.stat().st_size / 1e3:.0f} KB stripped"


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    module = keyword_spotter()

    start = time.perf_counter()
    ingot.build(module, (torch.randn(1, 1, 49, 10),), out=FOLDER)
    print(f"Built    {FOLDER} in {time.perf_counter() - start:.1f} s")
    weights = (FOLDER / "model.ingot").stat().st_size
    print(
        f"Size     library {shipped_size(FOLDER / 'libmodel.so')}, weights {weights / 1e3:.0f} KB"
    )

    model = ingot.load(FOLDER, threads=1)
    features = torch.randn(1, 1, 49, 10)
    array, expected = features.numpy(), module(features).numpy()
    error = np.linalg.norm(model(array) - expected) / np.linalg.norm(expected)
    print(f"Error    {error:.1e} against PyTorch (relative L2)")
    if not error < TOLERANCE:
        sys.exit(f"That is over the limit of {TOLERANCE:.0e}.")

    ours, theirs = microseconds(lambda: model(array)), microseconds(lambda: module(features))
    print(f"Speed    {ours:.0f} us a call on one thread, {theirs / ours:.1f}x as fast as PyTorch")
    print(f"Next     {FOLDER / 'example.c'} calls the library from C")


if __name__ == "__main__":
    main()
