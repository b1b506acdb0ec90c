"""The vectors of svd and eigh, whose signs are Ingot's own, and least squares."""

import math

import pytest
import torch
from torch import linalg
from torch.export import Dim

import ingot
from tests.helpers.support import assert_matches_eager, assert_same, backends, import_source


def matrices(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def hard(rows, columns):
    x, eye = matrices(rows, columns), torch.eye(rows, columns, dtype=torch.float64)
    low_rank, with_zero_columns = x[:, :2] @ x[:2], x * (torch.arange(columns) % 2)
    graded = x * torch.logspace(0, -40, columns, dtype=torch.float64)
    plain = x, 0 * x, eye, eye.flip(0), 1 + 0 * x, eye + 1e-15 * x, low_rank, with_zero_columns
    return torch.stack([*plain, graded, 1e200 * x, 1e-200 * x])


def assert_near(actual, expected, source):
    """To within rounding of each matrix's largest element."""
    scale = source.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(source.dtype).tiny)
    tolerance = 16 * max(source.shape[-2:]) * torch.finfo(source.dtype).eps
    assert_same(actual / scale, expected / scale, rtol=0, atol=tolerance)


def assert_orthonormal(vectors):
    eye = torch.eye(vectors.shape[-1], dtype=vectors.dtype).expand(*vectors.shape[:-2], -1, -1)
    assert_near(vectors.mT @ vectors, eye, eye)


def assert_signs(vectors):
    is_largest = vectors.abs() >= vectors.abs().amax(-2, keepdim=True) * (1 - 1e-6)
    assert (vectors.gather(-2, is_largest.int().argmax(-2, keepdim=True)) > 0).all()


def assert_svd(found, a, full):
    (left, values, right), expected = found, linalg.svd(a, full)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    count = values.shape[-1]
    assert (values.diff() <= 0).all()
    assert_near(values[..., None], expected.S[..., None], a)
    assert_near(left[..., :count] * values[..., None, :] @ right[..., :count, :], a, a)
    assert_orthonormal(left)
    assert_orthonormal(right.mT)
    assert_signs(left)
    assert_signs(right.mT[..., count:])


def assert_eigh(found, a):
    values, vectors = found
    assert (values.diff() >= 0).all()
    assert_near(values[..., None], linalg.eigvalsh(a)[..., None], a)
    assert_near(vectors * values[..., None, :] @ vectors.mT, a, a)
    assert_orthonormal(vectors)
    assert_signs(vectors)


def models(function, *inputs, dynamic_shapes=None):
    return backends(import_source(function, inputs, dynamic_shapes)).values()


@pytest.mark.parametrize(
    ("rows", "columns", "full"),
    [(3, 3, True), (4, 7, True), (30, 14, False)]
    + [pytest.param(*x, marks=pytest.mark.slow) for x in [(1, 4, True), (40, 70, True)]],
)
def test_singular_vectors_of_hard_matrices(rows, columns, full):
    a = hard(rows, columns) if rows > 1 else matrices(2, rows, columns)
    for model in models(lambda a: tuple(linalg.svd(a, full)), a):
        assert_svd(model(a), a, full)


@pytest.mark.parametrize("size", [4, pytest.param(70, marks=pytest.mark.slow)])
def test_eigenvectors_of_hard_matrices(size):
    x, basis = hard(size, size), linalg.qr(matrices(size, size)).Q
    opposite = basis * (-1) ** torch.arange(size) @ basis.mT
    a = torch.cat([x, opposite[None], -x[2:3]])
    a = a + a.mT
    for model in models(lambda a: tuple(linalg.eigh(a, "U")), a):
        assert_eigh(model(a.where(torch.ones_like(a).triu() > 0, math.nan)), a)


@pytest.mark.slow
def test_values_alone_of_large_hard_matrices():
    def values(square, tall):
        return linalg.eigvalsh(square), linalg.svdvals(square), linalg.svdvals(tall.mT)

    square, tall = hard(66, 66), hard(140, 66)
    for model in models(values, square, tall):
        for found, expected in zip(model(square, tall), values(square, tall), strict=True):
            assert_near(found[..., None], expected[..., None], expected[..., None])


def test_blocks_of_very_different_sizes_keep_their_values():
    def values(a):
        return linalg.eigvalsh(a), linalg.svdvals(a)

    block = matrices(3, 3) @ matrices(3, 3).mT + torch.eye(3)
    assert_matches_eager(values, (torch.block_diag(1e-30 * block, block),), rtol=1e-12, atol=0)


def test_small_values_of_a_diagonal_matrix_are_kept():
    def decomposed(a):
        return [x.abs() for x in (*linalg.eigh(a), *linalg.svd(a))]

    variances = torch.tensor([1, 1e-20, -1e-25, 1e6], dtype=torch.float64)
    assert_matches_eager(decomposed, (variances.diag(),), rtol=1e-14, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("full", [False, True])
def test_a_dynamic_matrix_may_be_tall_or_wide(full):
    def decomposed(a):
        return tuple(linalg.svd(a, full)), tuple(linalg.eigh(a.mT @ a))

    shapes = [{at: Dim(f"size{at}", min=2, max=100) for at in range(3)}]
    example = matrices(2, 5, 4, dtype=torch.float32)
    model = ingot.compile(decomposed, (example,), dynamic_shapes=shapes)
    for shape in ((2, 5, 4), (3, 2, 9), (2, 20, 20), (4, 60, 2)):
        a = matrices(*shape, dtype=torch.float32)
        singular, eigen = model(a)
        assert_svd(singular, a, full)
        assert_eigh(eigen, a.mT @ a)


def test_an_infinity_spoils_only_its_own_matrix():
    a = matrices(2, 3, 3)
    a[1, 1, 1] = math.inf
    model = ingot.compile(lambda a: (*linalg.svd(a), *linalg.eigh(a)), (a,))
    assert all(x[0].isfinite().all() and x[1].isnan().all() for x in model(a))


@pytest.mark.slow
def test_least_squares_gives_each_drivers_results():
    def fits(tall, b, deficient):
        return (
            *linalg.lstsq(tall, b[..., 0]),
            *linalg.lstsq(tall, b[:1], driver="gels"),
            *linalg.lstsq(tall[:1], b, driver="gelss"),
            *linalg.lstsq(tall.mT, b[:, :3], rcond=0.6, driver="gelsd"),
            *linalg.lstsq(deficient, b, driver="gelsd")[::2],
        )

    tall = matrices(2, 6, 3)
    deficient = torch.stack([tall[0, :, :1] @ tall[0, :1], 0 * tall[0]])
    assert_matches_eager(fits, (tall, matrices(2, 6, 2), deficient))


@pytest.mark.parametrize(
    ("options", "last", "message"),
    [
        ({"driver": "gelsd"}, 0, "no residuals"),
        pytest.param({"driver": "gels"}, 0, "needs full rank", marks=pytest.mark.slow),
        ({"rcond": 0.01}, 1e-3, "no clear rank"),
    ],
)
def test_least_squares_fails_where_it_cannot_follow_eager(options, last, message):
    def fit(a, b):
        return linalg.lstsq(a, b, **options)[:2]

    a, b = torch.eye(4, 2), torch.ones(4)
    model = ingot.compile(fit, (a, b))
    assert_same(model(a, b), fit(a, b))
    with pytest.raises(ingot.InputError, match=message):
        model(a * torch.tensor([1, last]), b)


def test_least_squares_fails_for_a_rank_that_depends_on_the_method():
    def fitted(a, b):
        return a @ linalg.lstsq(a, b).solution

    x = torch.linspace(0, 10, 30)
    model = ingot.compile(fitted, (torch.eye(30, 6), x.sin()))  # Eager varies on the next matrix.
    with pytest.raises(ingot.InputError, match="no clear rank"):
        model(torch.vander(x, 6), x.sin())
    repeated = torch.vander(x / 10, 3).repeat(1, 2)
    expected = repeated @ linalg.lstsq(repeated, x.sin(), driver="gelsd").solution
    assert_same(model(repeated, x.sin()), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_least_squares_takes_dynamic_sizes():
    def fit(a, b):
        return linalg.lstsq(a, b, driver="gelss").solution

    def inputs(rows, count):
        return matrices(rows, 3), matrices(rows, count)

    rows, count = Dim("rows", min=4, max=100), Dim("count", max=100)
    shapes, others = [{0: rows}, {0: rows, 1: count}], [inputs(50, 1), inputs(4, 5)]
    assert_matches_eager(fit, inputs(6, 2), dynamic_shapes=shapes, other_inputs=others)
