"""Matrix products, attention and recurrent layers against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from ingot.ir.control import Loop
from ingot.ir.hot import Matmul
from tests.helpers.support import assert_matches_eager

attend = F.scaled_dot_product_attention


def whole(*shape, dtype):
    """Small whole numbers, whose products and sums no dtype rounds."""
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32], ids=str
)
def test_products(dtype):
    def f(a, b):
        matrix, other, vector = a[0, 0, 0], b[0, 0, 0], a[0, 0, 0, 0]
        return [
            *(a @ right for right in (b, other, vector, b[0], b[:, :1], b[:1, :, :1], b[:, :, :1])),
            *(left @ b for left in (matrix, vector, a[:1], a[:, :1])),
            a[..., :1] @ b[..., :1, :],
            a[..., :0] @ b[..., :0, :],
            vector @ vector,
            vector @ other,
            matrix.mm(other),
            matrix.mv(vector),
            vector.dot(vector),
            a[0, 0].bmm(other.expand(2, -1, -1)),
            F.linear(a, other.t(), other[0]),
            F.linear(vector, other.t()),
            F.linear(a, vector),
            torch.addmm(other[0], matrix, other, beta=2, alpha=3),
            torch.addmv(matrix[:, 0], matrix, vector),
            torch.baddbmm(other[:1], a[0, 0], b[0, 0], alpha=2),
        ]

    assert_matches_eager(f, (whole(2, 3, 2, 4, 5, dtype=dtype), whole(2, 3, 2, 5, 6, dtype=dtype)))


@pytest.mark.parametrize(
    ("f", "left", "right"),
    [
        (lambda a, b: a @ b[0, 0], (1, 1, 24, 5), (1, 1, 5, 6)),
        (lambda a, b: a @ b[0, 0].expand(2, 3, 5, 6), (1, 1, 24, 5), (1, 1, 5, 6)),
        (lambda a, b: a @ b[:, :1], (2, 3, 4, 5), (2, 1, 5, 6)),
        (lambda a, b: a @ b, (2, 3, 4, 5), (2, 3, 5, 6)),
    ],
)
def test_a_repeated_right_operand_is_shared(f, left, right):
    (entry,) = assert_matches_eager(f, (torch.randn(2, 3, 4, 5), torch.randn(2, 3, 5, 6))).entries
    (node,) = (node for node in entry.graph.nodes if isinstance(node.op, Matmul))
    assert [operand.shape for operand in node.inputs] == [left, right]


def test_an_addend_of_weight_0_is_ignored():
    inputs = torch.full((3,), math.nan), torch.randn(2, 4), torch.randn(4, 3)
    assert_matches_eager(lambda *given: torch.addmm(*given, beta=0), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_attention(dtype):
    def f(q, k, v, bias):
        return [
            attend(q, k, v),
            attend(q, k, v, is_causal=True, scale=0.3),
            attend(q, k, v, bias),
            attend(q, k, v, bias > 1),
            attend(q, k, v, (bias > 0)[:2, None, None]),
            attend(q, k[:, :2], v[:, :2], enable_gqa=True),
            attend(q, k[:, :2], v[:, :1], enable_gqa=True),
            attend(q, k[:1, :1], v[:1, :1]),
            attend(q[0], k[0], v[0], bias),
            attend(q[0, 0], k[0, 0], v[0, 0]),
            attend(q[0, 0], k, v),
            attend(q.expand(3, -1, -1, -1, -1), k, v),
            attend(q, k[:, :, :0], v[:, :, :0]),
        ]

    shapes = (2, 4, 3, 8), (2, 4, 5, 8), (2, 4, 5, 6), (3, 5)
    assert_matches_eager(f, tuple(torch.randn(shape, dtype=dtype) for shape in shapes))


def test_dynamic_sizes():
    def f(x, weight):
        across = x.transpose(1, 2)
        return [
            F.linear(x, weight),
            x @ across,
            across @ x,
            attend(x, x, x, is_causal=True),
            attend(across, across, across),
        ]

    weight = torch.randn(5, 4)
    others = [(torch.randn(shape), weight) for shape in ((1, 1, 4), (3, 7, 4))]
    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None]
    assert_matches_eager(
        f, (torch.randn(2, 6, 4), weight), dynamic_shapes=shapes, other_inputs=others
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(3, 4),
        lambda: nn.GRU(3, 4, 2, bias=False, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True),
        lambda: nn.LSTM(3, 4, bias=False, proj_size=2).double(),
        lambda: nn.RNN(3, 4, 2, dropout=0.5),
        lambda: nn.RNN(3, 1, nonlinearity="relu", bidirectional=True),
    ],
)
def test_recurrent_layers(make):
    layer = make().eval()
    x = torch.randn(5, 2, 3, dtype=layer.weight_ih_l0.dtype)
    with torch.no_grad():
        _, state = layer(x)
    assert_matches_eager(layer, (x, state))


def test_the_input_of_a_recurrent_layer_is_projected_before_its_loop():
    (entry,) = assert_matches_eager(nn.GRU(3, 4).eval(), (torch.randn(5, 2, 3),)).entries
    kinds = [type(node.op) for node in entry.graph.walk() if isinstance(node.op, Matmul | Loop)]
    assert kinds == [Matmul, Loop, Matmul]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrent_layers_of_dynamic_length(kind):
    layer = kind(3, 4, batch_first=True, bidirectional=True).eval()
    others = [(torch.randn(shape),) for shape in ((1, 1, 3), (3, 9, 3))]
    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    assert_matches_eager(layer, (torch.randn(2, 5, 3),), dynamic_shapes=shapes, other_inputs=others)
