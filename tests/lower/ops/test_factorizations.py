"""The kernels that factor large matrices: sizes around their blocks, and hard matrices."""

import math

import pytest
import torch
from torch import linalg
from torch.export import Dim
from torch.nn import functional

import ingot
from ingot.errors import InputError
from tests.helpers.quantization import CPU_FLAGS, use_flags
from tests.helpers.support import assert_same
from tests.helpers.sweeps import sampled
from tests.helpers.threads import EXACT, TOLERANCES, OnAnyThreads, noise

DTYPES = sampled(TOLERANCES, 2)
BATCH, ROWS, COLUMNS = Dim("batch", min=0, max=64), Dim("rows", max=400), Dim("columns", max=400)


@pytest.fixture(autouse=True)
def eager_on_one_thread():
    """Once any test has set several threads, MKL gets the LU of a batch of large matrices wrong."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def dominant(*shape, dtype):
    """Well conditioned, and with pivots that rounding cannot change."""
    return (noise(*shape) / (4 * math.sqrt(max(shape[-2:]))) + torch.eye(*shape[-2:])).to(dtype)


def shuffled(x):
    return x[..., noise(x.shape[-2]).argsort(), :]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_square_matrices_of_any_size(dtype):
    def solve(a, mixed, b):
        # `a` is not symmetric, so reading the wrong triangle shows.
        lower = linalg.cholesky(a)
        return {
            "lower": lower,
            "upper": linalg.cholesky(a, upper=True),
            "cholesky_solve": torch.cholesky_solve(b, lower),
            "solve": linalg.solve(mixed, b),
            "from the right": linalg.solve(mixed, b.mT, left=False),
            "sign": linalg.slogdet(mixed).sign,
            "backward": linalg.solve_triangular(a, b, upper=True),
            "unit": linalg.solve_triangular(a.mT, b[:1], upper=False, unitriangular=True),
            "eigenvalues": linalg.eigvalsh(a, "U"),
        }

    def inputs(batch, size, columns):
        a = dominant(batch, size, size, dtype=dtype)
        return a, shuffled(a), noise(batch, size, columns, dtype=dtype)

    batch = Dim("batch", min=1, max=64)
    shapes = [{0: batch, 1: ROWS, 2: ROWS}] * 2 + [{0: batch, 1: ROWS, 2: COLUMNS}]
    sizes = (1, 2, 2), (5, 16, 17), (2, 17, 300), (7, 65, 49), (2, 209, 3)
    model = OnAnyThreads(solve, inputs(3, 20, 5), shapes)
    model.assert_matches_eager(*(inputs(*x) for x in sizes), **TOLERANCES[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", sampled([(70, 33), (17, 290), (13, 2), (300, 35)], 4), ids=str)
def test_tall_and_wide_matrices(dtype, shape):
    def factor(a):
        packed, pivots = linalg.lu_factor(a)
        q, r = linalg.qr(a, "complete")
        spectral = {"values": linalg.svdvals(a), "pinv": linalg.pinv(a.mT)}
        return {"packed": packed, "pivots": pivots, "q": q, "r": r, **spectral}

    inputs = [(shuffled(dominant(batch, *shape, dtype=dtype)),) for batch in (2, 0, 7)]
    model = OnAnyThreads(factor, inputs[0], [{0: BATCH}])
    model.assert_matches_eager(*inputs[1:], **TOLERANCES[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("flags", CPU_FLAGS)
def test_rows_of_whole_panels_with_vectors_of_any_width(flags, monkeypatch):
    """The epilogues are no plain copies, and might take such rows to come in whole panels."""

    def factor(a, small):
        symmetric, (values, vectors) = a + a.mT, linalg.eigh(small + small.mT)
        found = linalg.eigvalsh(symmetric), linalg.svdvals(a), linalg.cholesky(symmetric)
        return [x.exp() for x in (*found, linalg.solve(a, a.mT), values, vectors.abs())]

    use_flags(monkeypatch, flags)
    inputs = dominant(80, 80, dtype=torch.float32), torch.arange(15.0).diag() / 9 + 0.01
    assert_same(ingot.compile(factor, inputs)(*inputs), factor(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [12, 70])
def test_spectra_and_reflections_of_hard_matrices(dtype, size):
    def measure(a, scale):
        q, r = linalg.qr(a * scale)
        return {
            # Beyond the rank, Q itself is arbitrary.
            "orthogonal": q.mT @ q,
            "product": q @ (r / scale),
            "singular": linalg.svdvals(a * scale) / scale[..., 0],
            "eigen": linalg.eigvalsh(a * scale) / scale[..., 0],
        }

    x, limits = noise(size, size), torch.finfo(dtype)
    grades = torch.logspace(0, -30, size, dtype=torch.float64)
    # What is left of the equal columns shrinks with each reflection, until it is subnormal.
    matrices = [x, x * 0, x * 0 + 1, x[:, :3] @ x[:3], x * grades, grades.diag(), x.triu()]
    a = torch.stack([*matrices, torch.eye(size).flip(0)])
    a = (a / linalg.matrix_norm(a, 2, keepdim=True).clamp(min=1)).to(dtype)
    scales = 1, limits.max / 4, limits.tiny * 2**10
    first, *others = ((a, torch.full((len(a), 1, 1), scale, dtype=dtype)) for scale in scales)
    OnAnyThreads(measure, first).assert_matches_eager(*others, **TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_matrix_reports_its_own_first_failure(dtype):
    def failures(a):
        return {"cholesky": linalg.cholesky_ex(a).info, "lu": linalg.lu_factor_ex(a).info}

    places = [0, 15, 16, 32, 39]
    a = dominant(2 * len(places) + 1, 40, 40, dtype=dtype)
    for number, at in enumerate(places):
        a[2 * number, at, at] = -1
        a[2 * number + 1, :, at] = a[2 * number + 1, at] = 0
    assert failures(a)["lu"].tolist() == [0, 1, 0, 16, 0, 17, 0, 33, 0, 40, 0]
    OnAnyThreads(failures, (a,)).assert_matches_eager(**EXACT)


def test_a_bad_matrix_raises_or_spoils_only_its_own_result():
    def solve(a, b):
        return {"solution": linalg.solve(a, b), "r": linalg.qr(a, "r").R}

    a, b = dominant(4, 19, 19, dtype=torch.float64), noise(4, 19, 3)
    model, spoiled = OnAnyThreads(solve, (a, b)), a.clone()
    spoiled[0, 3, 4], spoiled[2, 18] = math.nan, math.inf
    for _, result in model.results((spoiled, b)):
        for key, expected in solve(a, b).items():
            torch.testing.assert_close(result[key][1::2], expected[1::2], **TOLERANCES[a.dtype])
            assert result[key][0].isnan().any()
    a[3, :, 17] = 0
    for models in model.models.values():
        with pytest.raises(InputError, match="singular"):
            models[-1](a, b)


def test_the_exponential_of_small_and_large_norms():
    x = noise(5, 21, 21)
    skew = (x - x.mT) * torch.tensor([0, 1e-9, 0.04, 1, 10])[:, None, None]
    model = OnAnyThreads(lambda a: {"exp": linalg.matrix_exp(a)}, (skew,))
    model.assert_matches_eager((x.triu(1) / 4,), **TOLERANCES[torch.float64])


def test_a_factorization_links_beside_a_layer_of_the_other_type():
    weight, bias = noise(40, 24), noise(40)

    def both(a, x):
        return {"factor": linalg.cholesky(a), "layer": functional.linear(x, weight, bias)}

    inputs = dominant(20, 20, dtype=torch.float32), noise(30, 24)
    OnAnyThreads(both, inputs).assert_matches_eager()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_indefinite_matrices_take_blocks_of_one_row_and_of_two(dtype):
    def factor(a):
        return dict(zip(("packed", "pivots", "info"), linalg.ldl_factor_ex(a), strict=True))

    def inputs(size):
        a = noise(3, size, size, dtype=dtype)
        a[1].fill_diagonal_(0)
        a[2, 5], a[2, :, 5] = 0, 0
        return (a,)

    assert {-1, 1} == {*linalg.ldl_factor_ex(*inputs(40)).pivots.sign().flatten().tolist()}
    model = OnAnyThreads(factor, inputs(40), ({1: ROWS, 2: ROWS},))
    limit = 2e-3 if dtype is torch.float32 else 1e-10
    model.assert_matches_eager(*map(inputs, (6, 16, 17, 64, 65, 81)), rtol=limit, atol=limit)
