"""Transposed convolutions by phases, and antialiased resizing by windows."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.helpers.sweeps import sampled
from tests.helpers.threads import EXACT, TOLERANCES, OnAnyThreads, noise

# The taps, stride, padding, output padding and groups.
SETTINGS = [
    ((3, 3), (2, 2), (1, 1), (1, 0), 1),
    ((4, 5), (2, 3), (0, 2), (0, 2), 2),
    ((1, 2), (3, 4), (0, 1), (2, 3), 1),
    ((7, 2), (4, 1), (3, 0), (1, 0), 6),
]


@pytest.mark.parametrize("setting", sampled(SETTINGS, 2), ids=str)
def test_a_transposed_convolution_puts_each_tap_in_its_place(setting):
    taps, stride, padding, extra, groups = setting
    # Sums of small integers are exact in any order.
    weight = noise(6, 3, *taps).mul(4).round().float()
    bias = noise(3 * groups).mul(4).round().float()

    def convolve(x):
        return {"y": functional.conv_transpose2d(x, weight, bias, stride, padding, extra, groups)}

    first, *others = (
        (noise(2, 6, *size).mul(4).round().float(),) for size in ((7, 9), (3, 3), (40, 67))
    )
    shapes = [{2: Dim("height", min=3, max=99), 3: Dim("width", min=3, max=99)}]
    OnAnyThreads(convolve, first, shapes).assert_matches_eager(*others, **EXACT)


@pytest.mark.parametrize("dtype", sampled([*TOLERANCES, torch.uint8], 3), ids=str)
def test_antialiased_windows_stay_inside_the_row(dtype):
    def resize(x):
        cases = ("bilinear", (13, 17)), ("bicubic", (9, 40)), ("bicubic", (20, 2))
        return {
            f"{mode} {size}": functional.interpolate(x, size, mode=mode, antialias=True)
            for mode, size in cases
        }

    x = noise(2, 3, 20, 101)
    x = (x * 100).long().to(dtype) if dtype is torch.uint8 else x.to(dtype)
    spotted = x.clone()
    if dtype.is_floating_point:
        # A window that is moved back from the edge holds pixels that must not count.
        spotted[0, 0, 7, -12] = spotted[1, 1, 3, 11] = math.nan
    OnAnyThreads(resize, (x,)).assert_matches_eager((spotted,), **TOLERANCES.get(dtype, EXACT))
