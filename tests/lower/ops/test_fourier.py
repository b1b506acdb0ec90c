"""The FFT kernel: every radix, Bluestein's algorithm, and signals that are not dense."""

import math

import pytest
import torch
from torch import fft
from torch.export import Dim

from tests.helpers.sweeps import sampled
from tests.helpers.threads import TOLERANCES, OnAnyThreads, noise

DTYPES = sampled(TOLERANCES, 2)


def transforms(real, imag):
    signal = torch.complex(real, imag)
    return {
        "rfft": fft.rfft(real, norm="ortho"),
        "fft": fft.fft(signal, norm="ortho"),
        "ifft": fft.ifft(signal, norm="ortho"),
        "irfft": fft.irfft(signal, real.shape[-1], norm="ortho"),
    }


def signals(rows, length, dtype):
    return noise(rows, length, dtype=dtype), noise(rows, length, dtype=dtype, seed=1)


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def model(request):
    shapes = [{0: Dim("rows", max=500), 1: Dim("length", min=4, max=70_000)}] * 2
    return OnAnyThreads(transforms, signals(3, 40, request.param), shapes)


def test_any_length(model):
    dtype = model.inputs[0].dtype
    lengths = [*range(4, 140), 61 * 61, 67 * 67, 2 * 1009, 3**7, 5**5, 7**4, 4096, 65_537]
    shapes = [*((2, length) for length in lengths), (301, 134), (301, 256)]
    model.assert_matches_eager(*(signals(*shape, dtype) for shape in shapes), **TOLERANCES[dtype])


@pytest.mark.parametrize("length", [67, 100, 134, 135])
def test_a_signal_that_is_not_finite_leaves_nothing_for_the_next(model, length):
    real, imag = signals(4, length, model.inputs[0].dtype)
    real[0, 3], real[2, 5] = math.nan, math.inf
    for _, result in model.results((real, imag)):
        for key, expected in transforms(real, imag).items():
            torch.testing.assert_close(result[key][1::2], expected[1::2], **TOLERANCES[real.dtype])
            assert not result[key][::2].isfinite().any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_other_axes_and_views(dtype):
    def transform(x):
        spectrum = fft.rfft2(x, norm="ortho")
        return {
            "rfft2": spectrum,
            "irfft2": fft.irfft2(spectrum, (67, 129), norm="ortho"),
            "padded": fft.rfft(x[..., ::2], 200, norm="ortho"),
            "reversed": fft.fft(x.flip(-1), norm="ortho").imag[..., 3:70] + 1,
            "repeated": fft.ihfft(x[:1].expand(3, -1, -1), dim=1, norm="ortho").resolve_conj(),
        }

    model = OnAnyThreads(transform, (noise(2, 67, 130, dtype=dtype),))
    model.assert_matches_eager(**TOLERANCES[dtype])
