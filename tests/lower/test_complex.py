"""Complex tensors and Fourier transforms."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import ingot
from tests.helpers.support import assert_matches_eager, assert_same


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def signal(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def assert_near(actual, expected, most=2e-6):
    """A transform's error is a share of its norm, not of each element."""
    for got, true in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (true.dtype, true.shape)
        assert (got - true).norm() <= most * true.norm()


@pytest.mark.slow
def test_arithmetic():
    def formulas(z, w, x):
        return (
            *(z + w, z - 2j, 1 - z, z * w, z * x, x * (1 + 2j), z / w, z / x, x / w, z / 2j, -z),
            *(z.conj() * 1, z.conj().imag + 0, z.abs(), z.angle(), z.sgn(), z.exp(), z.log()),
            *(z.sqrt(), z.sin(), z.cos(), z**2, z**0.5, z == w, z != z, z.isnan(), x.cfloat()),
            *(torch.polar(x.abs(), x), torch.complex(x, x[0]), torch.where(x > 0, z, 0)),
            *(z @ w.mT, z @ w.mH, z.sum(0), z.mean(), z.cumsum(1), z.norm(), z.cdouble() * x),
            *(torch.cat([z, x]), z[1:, ::2].flip(0), z[[2, 0]], torch.view_as_real(z).sum(-1)),
            *(torch.einsum("ab,cb->ac", z, w), torch.ones_like(z) + torch.zeros_like(w)),
        )

    inputs = signal(3, 5), signal(3, 5), torch.randn(3, 5)
    assert_same(ingot.compile(formulas, inputs)(*inputs), formulas(*inputs))


def test_narrow_operands_are_promoted_before_they_are_negated_or_scaled():
    def formulas(z, small, half):
        scaled = torch.add(z, small, alpha=200), torch.sub(z, half, alpha=0.1)
        return z - small, small - z, 1j - small, z + (small > 1), *scaled

    assert_matches_eager(formulas, (signal(3), torch.arange(3).byte(), torch.randn(3).half()))


def test_real_tensors_made_like_a_complex_one():
    def made(z):
        noise = torch.randn_like(z, dtype=torch.float32)
        zeros = torch.zeros_like(z, dtype=torch.float32), z.new_zeros(2, dtype=torch.int64)
        return *zeros, torch.ones_like(z, dtype=torch.bool), noise < 100

    assert_matches_eager(made, (signal(3),))


def test_magnitudes_neither_overflow_nor_lose_infinities():
    parts = torch.tensor([0, 1e-30, -3e30, torch.inf, torch.nan])
    z = torch.complex(parts[:, None], parts)
    assert_same(ingot.compile(torch.abs, (z,))(z), z.abs(), rtol=1e-6, atol=0)


def test_complex_weights_state_and_arrays(tmp_path):
    class Rotor(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("step", torch.polar(torch.ones(4), torch.rand(4)))
            self.register_buffer("phase", torch.ones(4, dtype=torch.complex64))

        def forward(self, z):
            self.phase.mul_(self.step)
            z[0] = 1j
            return z * self.phase

    module = Rotor()
    ingot.build(module, (signal(2, 4),), out=tmp_path)
    model = ingot.load(tmp_path)
    for _ in range(3):
        z = signal(4, 2).T
        array = z.numpy().copy(order="F")
        assert_same(torch.from_numpy(model(array)), module(z))
        assert_same(torch.from_numpy(array), z)
    with pytest.raises(ingot.InputError, match="'z' is float32, expected a complex"):
        model(np.zeros((2, 4, 2), np.float32))


def test_an_operator_without_a_complex_form_is_refused():
    with pytest.raises(ingot.UnsupportedError, match=r"aten.atanh.*complex"):
        ingot.compile(torch.atanh, (signal(3),))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 6, 97, 400, 211, 8190])
def test_each_way_to_transform(length):
    def transforms(x, z):
        fft = torch.fft
        return fft.rfft(x), fft.fft(x), fft.ifft(z, norm="ortho"), fft.irfft(z, length)

    inputs = torch.randn(3, length), signal(2, length)
    assert_near(ingot.compile(transforms, inputs)(*inputs), transforms(*inputs))


def test_several_axes_and_float64():
    def transforms(x, z):
        fft = torch.fft
        along = fft.rfft2(x), fft.fftn(z, dim=(2, 0)), fft.irfftn(z, (3, 7, 9)), fft.hfft(z, dim=1)
        return *along, fft.ihfft(x, 12), fft.fftshift(z), fft.fft(x, 70, 0)

    inputs = torch.randn(4, 5, 6, dtype=torch.float64), signal(4, 5, 6, dtype=torch.complex128)
    assert_near(ingot.compile(transforms, inputs)(*inputs), transforms(*inputs), 1e-14)


def test_a_dynamic_length():
    def filtered(x):
        spectrum = torch.fft.rfft(x)
        return spectrum, torch.fft.irfft(spectrum * spectrum, x.shape[1])

    shapes = ({1: Dim("length", min=4)},)
    model = ingot.compile(filtered, (torch.randn(2, 20),), dynamic_shapes=shapes)
    for length in (4, 5, 128, 293, 300, 10007):
        x = torch.randn(2, length)
        assert_near(model(x), filtered(x))


def test_a_spectrogram_of_any_length():
    window = torch.hann_window(400)

    def powers(wave):
        return [torch.stft(wave, 400, 160, window=window, return_complex=True).abs() ** 2]

    shapes = ({1: Dim.DYNAMIC(min=800, max=48000)},)
    model = ingot.compile(powers, (torch.randn(2, 1700),), dynamic_shapes=shapes)
    for length in (800, 1700, 4321):
        wave = torch.randn(2, length)
        assert_near(model(wave), powers(wave))


def test_a_signal_from_its_spectra():
    def synthesized(spectra, window):
        return [torch.istft(spectra, 16, 6, 12, window, length=50)]

    spectra, window = signal(2, 9, 9), torch.hamming_window(12)
    model = ingot.compile(synthesized, (spectra, window))
    assert_near(model(spectra, window), synthesized(spectra, window))
    with pytest.raises(ingot.InputError, match="leave a gap"):
        model(spectra, window * 0)


@pytest.mark.parametrize("x", [torch.tensor([0.3, -2.0]), torch.tensor(0.7, dtype=torch.float64)])
def test_a_gradient_passes_a_complex_constant(x):
    def slope(x):
        return torch.func.grad(lambda x: ((0.1j * x).exp() / (1 + 2j)).sum().real.square())(x)

    assert_matches_eager(slope, (x,))
