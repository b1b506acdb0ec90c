"""Functions whose schemas would fix a dynamic size."""

from types import SimpleNamespace

import pytest
import torch
from torch.export import Dim

from tests.helpers.support import assert_matches_eager


def ranges(x):
    count = x.shape[0]
    return (
        torch.linspace(-1, 1, count),
        torch.linspace(x.sum(), 3, steps=2 * count, dtype=torch.float64),
        torch.linspace(0, 1j, count),
        torch.linspace(0.9, 3 * count - 2.5, count, dtype=torch.int64),
        torch.logspace(-1, 2, count, base=2),
    )


def windows(x):
    count = x.shape[0]
    return (
        torch.hann_window(count),
        torch.hamming_window(count, False, 0.3, 0.2),
        torch.blackman_window(count, periodic=False, dtype=torch.float64),
        torch.bartlett_window(count),
        torch.kaiser_window(count, True, 3.0),
    )


def of_selected(x):
    count = x[x > 0.5].shape[0]
    return torch.linspace(2, 5, count), torch.hann_window(count)


def frequencies(x):
    count = x.shape[0]
    return torch.fft.fftfreq(count), torch.fft.rfftfreq(n=count, d=0.3, dtype=torch.float64)


def counted_by_a_tensor(x):
    count = (x > 0.5).sum() + 1
    return (
        torch.fft.fftfreq(count, 2.0),
        torch.linspace(0, 1, steps=count),
        torch.hann_window(count),
    )


def halves(x):
    return (*torch.cat([x, x + 1]).chunk(2), *torch.chunk(x, chunks=2, dim=1))


def resampled(x):
    count = x.shape[0]
    kept = torch.ceil(torch.as_tensor(2 * count / 3)).long()
    return x[:kept], torch.arange(count, -count, -1.0), torch.arange(count, 0, -2.0)


def distances(x):
    return torch.cdist(x, x[:, [1, 0]] + 2), torch.cdist(x1=x, x2=x + 1, p=1)


def round_trip(x):
    signal, window = x.repeat(9, 1).flatten(), torch.hann_window(8)
    spectra = torch.stft(signal, 8, 3, window=window, return_complex=True)
    return torch.istft(spectra, 8, 3, window=window, length=signal.shape[0])


def pooled(x):
    return (
        torch.nn.MaxPool1d(3, 2, 1, ceil_mode=True)(x.T),
        torch.max_pool1d(x.T[None], x.shape[0]),
        torch.avg_pool1d(x.T, x.shape[0]),
        x.take_along_dim(x[:, :1].argsort(0), 0),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        *(ranges, windows, of_selected, distances, round_trip, pooled, halves, resampled),
        *(frequencies, counted_by_a_tensor),
    ],
)
def test_the_size_stays_dynamic(function):
    torch.manual_seed(0)
    assert_matches_eager(
        function,
        (torch.rand(12, 2),),
        dynamic_shapes=({0: Dim("rows", min=1, max=64)},),
        other_inputs=[(torch.rand(rows, 2),) for rows in (1, 2, 4, 7, 31)],
    )


def test_the_planner_of_einsum_gets_plain_sizes(monkeypatch):
    def contract_path(equation, *operands, shapes=False, optimize):
        assert all(type(n) is int for x in operands for n in (x if shapes else x.shape))
        return [(1, 2), (0, 1)], None

    planner = torch.backends.opt_einsum
    monkeypatch.setattr(planner.m, "is_available", lambda: True)
    monkeypatch.setattr(planner.m, "_opt_einsum", SimpleNamespace(contract_path=contract_path))
    with planner.flags(enabled=True, strategy="auto"):
        assert_matches_eager(
            lambda x: torch.einsum("ia,ja,jb->ib", x, x, x),
            (torch.rand(5, 2),),
            dynamic_shapes=({0: Dim("rows", min=2, max=64)},),
            other_inputs=[(torch.rand(9, 2),)],
        )
