"""Linear algebra beyond op_db's samples: failures, dynamic sizes, hard matrices and code size."""

import math

import pytest
import torch
from torch import linalg
from torch.export import Dim

import ingot
from ingot.dump import Dump
from ingot.pipeline import make_plan
from tests.helpers.support import (
    assert_matches_eager,
    assert_same,
    backends,
    import_source,
    kernel_count,
)


def matrices(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def definite(*shape, dtype=torch.float64):
    x = matrices(*shape, dtype=dtype)
    return x @ x.mT / shape[-1] + torch.eye(shape[-1])


def kalman_update(covariance, sensor, residual):
    innovation = sensor @ covariance @ sensor.mT + torch.eye(sensor.shape[-2])
    factor = linalg.cholesky(innovation)
    gain = torch.cholesky_solve(sensor @ covariance, factor).mT
    whitened = linalg.solve_triangular(factor, residual, upper=False)
    return gain @ residual, covariance - gain @ sensor @ covariance, whitened, innovation.logdet()


def test_a_kalman_filter_takes_any_batch():
    def inputs(batch):
        shapes = (batch, 3, 6), (batch, 3, 1)
        rest = (matrices(*shape, dtype=torch.float32) for shape in shapes)
        return definite(batch, 6, 6, dtype=torch.float32), *rest

    shapes = [{0: Dim("batch", min=0, max=1000)}] * 3
    others = map(inputs, (0, 1, 37))
    assert_matches_eager(kalman_update, inputs(2), dynamic_shapes=shapes, other_inputs=others)


@pytest.mark.slow
def test_matrices_may_have_a_dynamic_size():
    def everything(a, b):
        factors = linalg.cholesky(a), *linalg.lu(b), *linalg.qr(b)
        spectra = linalg.eigvalsh(a), linalg.svdvals(b), linalg.pinv(b), linalg.matrix_exp(a)
        return *factors, *spectra, linalg.inv(b), linalg.det(b), torch.pdist(b)

    def inputs(size):
        return definite(size, size), matrices(size, size)

    size = Dim("size", min=3, max=100)
    model = ingot.compile(everything, inputs(5), dynamic_shapes=[{0: size, 1: size}] * 2)
    for given in map(inputs, (3, 4, 40)):
        assert_same(model(*given), everything(*given))


def test_large_matrices_take_no_more_kernels_than_small_ones():
    def solve(a, b):
        return linalg.solve(a, b), linalg.cholesky(a)

    def inputs(size):
        return definite(size, size, dtype=torch.float32), matrices(size, 2, dtype=torch.float32)

    small, large = (make_plan(import_source(solve, inputs(n)).program, Dump()) for n in (20, 200))
    assert kernel_count(large) <= kernel_count(small)
    assert_same(ingot.compile(solve, inputs(200))(*inputs(200)), solve(*inputs(200)))


SINGULAR = torch.tensor([[1.0, 2, 0], [2, 4, 0], [0, 0, 1]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (linalg.cholesky, -torch.eye(3), "not positive-definite"),
        (lambda a: linalg.cholesky_ex(a, check_errors=True).L, SINGULAR, "not positive-definite"),
        (linalg.inv, SINGULAR, "singular"),
        (lambda a: linalg.solve(a, a[:, 0]), SINGULAR, "singular"),
        (lambda a: linalg.lu_factor(a).LU, SINGULAR, "singular"),
        (torch.cholesky_inverse, torch.zeros(3, 3), "singular"),
        (linalg.svdvals, torch.full((3, 3), math.nan), "NaN"),
        (lambda a: linalg.lu_solve(a, a[:, 0].sum(-1, keepdim=True).int().expand(2, 3), a),
         9 * torch.eye(3), "out of bounds"),
    ],
)  # fmt: skip
def test_what_eager_rejects_is_an_input_error(function, bad, message):
    good = torch.eye(3).repeat(2, 1, 1)
    mixed = torch.stack([good[0], bad])
    with pytest.raises(RuntimeError):
        function(mixed)
    for model in backends(import_source(function, (good,))).values():
        with pytest.raises(ingot.InputError, match=message):
            model(mixed)
        assert_same(model(good), function(good))


def test_the_unchecked_forms_say_where_each_matrix_fails():
    def outcomes(a):
        infos = linalg.cholesky_ex(a).info, linalg.inv_ex(a).info, linalg.solve_ex(a, a).info
        return *infos, *linalg.lu_factor_ex(a), linalg.det(a), *linalg.slogdet(a), a.logdet()

    swap = torch.eye(3)[[1, 0, 2]]
    last = torch.diag(torch.tensor([1.0, 2, 0]))
    batch = torch.stack([torch.eye(3), SINGULAR, swap, last, torch.zeros(3, 3)])
    assert_matches_eager(outcomes, (batch,))


def test_the_other_triangle_is_never_read():
    def everything(lower, b):
        return (
            linalg.cholesky(lower),
            linalg.cholesky(lower.mT, upper=True),
            linalg.solve_triangular(lower, b, upper=False),
            torch.cholesky_solve(b, lower),
            linalg.eigvalsh(lower),
        )

    a = definite(4, 4)
    assert_matches_eager(everything, (a.where(a.tril() != 0, math.nan), matrices(4, 2)))


def test_eigenvalues_of_nan_fail_as_in_eager():
    a = definite(5, 5)
    model = ingot.compile(lambda a: linalg.eigvalsh(a), (a,))
    a[3, 1] = math.nan
    with pytest.raises(linalg.LinAlgError):
        linalg.eigvalsh(a)
    with pytest.raises(ingot.InputError, match="NaN has no eigenvalues"):
        model(a)


def test_too_few_pivots_are_refused_if_they_are_used():
    packed, pivots = linalg.lu_factor(matrices(4, 4))
    assert_matches_eager(
        lambda a, order: torch.lu_unpack(a, order, unpack_pivots=False)[1:],
        (packed, 0 * pivots[:2]),
    )
    with pytest.raises(ingot.UnsupportedError, match="needs 4 pivots"):
        import_source(lambda a, order: tuple(torch.lu_unpack(a, order)), (packed, pivots[:2]))


def test_spectra_of_hard_matrices():
    def spectra(a, scale):
        values = linalg.svdvals(a) / scale, linalg.eigvalsh(a) / scale
        return *values, linalg.pinv(a, rtol=1e-9) * scale[..., None], linalg.matrix_rank(a)

    x, eye = matrices(6, 6), torch.eye(6, dtype=torch.float64)
    low_rank, with_zero_columns = x[:, :2] @ x[:2], x * (torch.arange(6) < 3)
    plain = [0 * eye, eye, eye.flip(0), 1 + 0 * eye, low_rank, with_zero_columns, linalg.qr(x).Q]
    scale = torch.tensor([1] * len(plain) + [1e200, 1e-200], dtype=torch.float64)[:, None]
    batch = torch.stack([*plain, x, x]) * scale[..., None]
    assert_matches_eager(spectra, (batch, scale), rtol=1e-12, atol=1e-13)


def test_small_eigenvalues_of_a_diagonal_matrix_are_kept():
    variances = torch.tensor([1, 1e-20, -1e-25, 1e6], dtype=torch.float64)
    assert_matches_eager(linalg.eigvalsh, (variances.diag(),), rtol=1e-14, atol=0)


def test_each_exponential_is_scaled_by_its_own_norm():
    x = matrices(4, 4)
    batch = torch.stack([0 * x, 1e-3 * x, x, 5 * x, 100 * (x - x.mT), math.inf * x])
    assert_matches_eager(linalg.matrix_exp, (batch,), rtol=1e-11, atol=1e-12)


def test_reflections_have_lapacks_signs_in_degenerate_columns():
    x = matrices(4, 3)
    batch = torch.stack([x, x.triu(), 0 * x, 1e200 * x, x * (torch.arange(3) != 1)])
    assert_matches_eager(lambda a: (*torch.geqrf(a), *linalg.qr(a, "complete")), (batch,))


def test_indefinite_matrices_get_lapacks_pivots():
    def factor_and_solve(a, b):
        packed, pivots, info = linalg.ldl_factor_ex(a)
        return packed, pivots, info, linalg.ldl_solve(packed[1:], pivots[1:], b)

    x = matrices(30, 7, 7)
    a = x + x.mT
    a[0] = torch.diag(torch.arange(7.0) - 2)
    a[1:8].diagonal(0, -2, -1).zero_()
    assert (linalg.ldl_factor_ex(a).pivots < 0).any()
    assert_matches_eager(factor_and_solve, (a, matrices(29, 7, 2)))
