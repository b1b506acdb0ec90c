"""Gradients that need more than PyTorch's formula: factors, tables, or no look at the data."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

import ingot
from tests.helpers.jit import assert_agrees, through_jit
from tests.helpers.support import assert_same


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in shapes]


def agrees(function, make_inputs, dynamic=False, **options):
    assert_agrees(through_jit(function, dynamic, **options), function, make_inputs)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_determinants_and_solves_of_either_layout(dynamic):
    def everything(a, b):
        found = [(linalg.det(x), linalg.slogdet(x)[1]) for x in (a, a.mT, a[:, 1:, 1:])]
        return found, linalg.solve(a, b), linalg.solve(a.mT, b.mT, left=False)

    agrees(everything, lambda: leaves((2, 4, 4), (2, 4, 3)), dynamic)


@pytest.mark.parametrize("function", [linalg.det, lambda a: linalg.slogdet(a)[1]])
def test_singular_matrices_have_eagers_gradients(function):
    def singular():
        rows = [[1.0, 2, 0], [2, 4, 0], [0, 0, 1]], [[1.0, 2, 4], [2, 4, 8], [4, 8, 16]]
        return [torch.cat([torch.tensor(rows), torch.zeros(1, 3, 3)]).requires_grad_()]

    agrees(lambda a: function(a), singular)


def test_what_does_not_depend_on_signs_has_eagers_gradient():
    def everything(a, b):
        left, values, right = linalg.svd(a, full_matrices=False)
        spread, axes = linalg.eigh(a.mT @ a)
        root = axes * spread.sqrt() @ axes.mT
        return left @ right, values, root, linalg.lstsq(a, b).solution.contiguous()

    agrees(everything, lambda: leaves((5, 3), (5, 2)))


def ctc_inputs():
    scores = torch.randn(6, 4, 5, dtype=torch.float64).log_softmax(-1)
    scores[2, 0, 4] = -math.inf
    padded = torch.tensor([[1, 1, 2], [3, 2, 3], [2, 2, 2], [1, 0, 0]])
    return scores.requires_grad_(), padded, torch.tensor([6, 4, 4, 3]), torch.tensor([3, 2, 3, 0])


@pytest.mark.parametrize(
    "function",
    [
        lambda *given: F.ctc_loss(*given, zero_infinity=True),
        lambda *given: F.ctc_loss(*given, reduction="none"),
        lambda x, y, *_: F.ctc_loss(x, y.flatten()[:5], [6, 5, 2, 6], [2, 0, 1, 2], 4, "sum"),
        lambda x, y, n, m: F.ctc_loss(x[:, 1], y[1, :2], n[1], m[1], reduction="none"),
    ],
)
def test_ctc_loss(function):
    agrees(function, ctc_inputs)


@pytest.mark.slow
def test_ctc_loss_takes_dynamic_sizes():
    agrees(lambda *given: F.ctc_loss(*given, zero_infinity=True), ctc_inputs, dynamic=True)


@pytest.mark.slow
def test_ctc_loss_may_be_left_to_pytorch():
    def loss(*given):
        return F.ctc_loss(*given, zero_infinity=True)

    agrees(loss, ctc_inputs, fallback=True, min_block_size=100)


def test_a_build_differentiates_ctc_loss_and_determinants():
    def loss(scores, *others):
        weight = F.ctc_loss(scores.detach(), *others, zero_infinity=True)
        return F.ctc_loss(scores, *others, zero_infinity=True) + scores[:4, :, 0].det() * weight

    scores, *others = ctc_inputs()
    model = ingot.compile(loss, (scores.detach(), *others), gradients=True)
    found = model["forward_vjp"](scores.detach(), *others, torch.ones((), dtype=torch.float64))
    expected = torch.autograd.grad(loss(scores, *others), scores)
    assert_same(tuple(found["inputs"].values()), expected)


def test_filling_with_a_tensor():
    def fill(x, value, index):
        return [
            (
                x.T.index_fill(-1, index, each),
                (x * 2).index_fill_(1, index, each),
                x[0, 0].index_fill(0, index[1:2], each),
            )
            for each in (value, value.detach())
        ]

    agrees(fill, lambda: [*leaves((3, 4), ()), torch.tensor([2, 0, 2])])


@pytest.mark.slow
def test_covariances():
    def moments(x, counts, weights):
        both = torch.cov(x, correction=2, fweights=counts, aweights=weights.exp())
        return both, torch.cov(x[0]), torch.cov(x, fweights=counts), torch.corrcoef(x)

    def inputs():
        x, weights = leaves((3, 5), (5,))
        return x, torch.tensor([1, 0, 2, 3, 1]), weights

    fast = through_jit(moments)
    assert_agrees(fast, moments, inputs)
    x, counts, weights = (x.detach() for x in inputs())
    assert_same(
        ingot.compile(moments, (x, counts, weights))(x, counts, weights),
        moments(x, counts, weights),
    )
    with pytest.raises(ingot.InputError, match="cannot be negative"):
        fast(x.requires_grad_(), counts - 1, weights.requires_grad_())


def test_a_mask_may_select_more_elements_than_its_source_has():
    def select(x, mask):
        return x.masked_select(mask)

    mask = torch.rand(4, 3) < 2
    agrees(select, lambda: [*leaves((3,)), mask])


@pytest.mark.slow
def test_reflections_are_differentiated_in_float64():
    def gradients(function, dtype):
        torch.manual_seed(0)
        given = [x.float().to(dtype) for x in leaves((5, 5), (3,))]
        return torch.autograd.grad(function(*given).sum(), given)

    def product(vectors, weights):
        return linalg.householder_product(vectors, weights)

    fast = through_jit(product)
    found = [gradients(fast, torch.float32) for _ in range(2)][-1]
    assert fast.specializations[0].hits == 1
    assert_same(found, tuple(x.float() for x in gradients(product, torch.float64)))
