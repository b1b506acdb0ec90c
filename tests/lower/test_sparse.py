"""Products of a constant sparse matrix and a dense tensor."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import ingot
from tests.helpers.support import assert_matches_eager, assert_same, import_source

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def matrix(layout="coo"):
    """Its last row is empty. As "uncoalesced", it has places twice and out of order."""
    places = torch.tensor([[4, 0, 2, 0, 4, 1, 3], [1, 3, 2, 3, 1, 0, 4]])
    made = torch.sparse_coo_tensor(places, torch.arange(7.0) - 2.5, (6, 5))
    return made if layout == "uncoalesced" else getattr(made.coalesce(), f"to_sparse_{layout}")()


class Holder(nn.Module):
    def __init__(self, sparse, function, kind="buffer"):
        super().__init__()
        self.function = function
        if kind == "buffer":
            self.register_buffer("a", sparse)
        else:
            self.a = nn.Parameter(sparse) if kind == "parameter" else sparse
        self.eval()

    def forward(self, x):
        return self.function(self.a, x)


def products(a, x):
    y = a @ x
    return (
        torch.sparse.mm(a, x).cumsum_(0),
        torch.mm(a, x) + torch.spmm(a, x) + a.mm(mat2=x) + torch.matmul(a, x),
        torch.addmm(x[0], a, x, beta=2, alpha=-3),
        torch.sparse.addmm(y, a, x, beta=0.5),
        torch.addmm(y / 0, a, x, beta=0),
        torch.mv(a, x[:, 0]) + a @ x[:, 0],
        y.t() @ a,
        a.t() @ y + a.transpose(0, 1) @ y / a.shape[0],
        functional.linear(x.t(), a) + functional.linear(a, x.t(), x[0]).t(),
        a.to(x.device).double() @ x.double(),
    )


@pytest.mark.parametrize(
    ("layout", "kind"),
    [("uncoalesced", "buffer"), ("csr", "buffer"), ("csc", "attribute"), ("coo", "parameter")],
)
def test_products_match_eager(layout, kind):
    others = [(torch.randn(5, n),) for n in (1, 37)]
    assert_matches_eager(
        Holder(matrix(layout), products, kind),
        (torch.randn(5, 3),),
        dynamic_shapes=({1: Dim("columns", min=1, max=99)},),
        other_inputs=others,
    )


def test_a_matrix_in_a_closure_is_used_in_a_loop_on_data():
    a = matrix("csr")

    def grow(x):
        while x.abs().sum() < 1000:
            x = a.t() @ (a @ x)
        return x

    assert_matches_eager(grow, (torch.ones(5, 2),), other_inputs=[(torch.ones(5, 2) / 100,)])


class Diffusion(Holder):
    def forward(self, x):
        return self.heat.add_(self.a @ (self.heat + x), alpha=0.1) * 1


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_model_with_state_has_a_sparse_buffer(layout):
    module = Diffusion(getattr(torch.randn(4, 4).relu(), f"to_sparse_{layout}")(), None)
    module.register_buffer("heat", torch.zeros(4))
    model = ingot.compile(module, (torch.ones(4),))
    for x in torch.randn(3, 4):
        assert_same(model(x), module(x))


def test_absent_entries_ignore_infinities():
    empty = torch.zeros(3, 5).to_sparse()
    x = torch.tensor([1, torch.inf, 2, 3, torch.nan])[:, None]
    assert_matches_eager(Holder(matrix(), lambda a, x: (a @ x, empty @ x)), (x,))


def test_a_large_graph_stays_sparse_and_has_gradients(tmp_path):
    nodes, edges = 100_000, 300_000
    a = torch.sparse_coo_tensor(torch.randint(nodes, (2, edges)), torch.randn(edges), (nodes,) * 2)
    module, x = Holder(a, lambda a, x: torch.sparse.mm(a, x).tanh()), torch.randn(nodes, 4)
    ingot.build(module, (x,), out=tmp_path, gradients="inputs")
    assert (tmp_path / "model.ingot").stat().st_size < 30 * edges
    model, vector = ingot.load(tmp_path), torch.randn(nodes, 4)
    assert_same(model(x), module(x))
    (expected,) = torch.autograd.grad(module(x.requires_grad_()), x, vector)
    assert_same(model["forward_vjp"](x.detach(), vector)["inputs"]["x"], expected)


def rebuilt(a, x):
    return torch.sparse_coo_tensor(torch.tensor([[0], [1]]), x[0, :1], (6, 5)) @ x


@pytest.mark.parametrize(
    ("sparse", "function"),
    [
        (matrix(), lambda a, x: (a * 2) @ x),
        (matrix(), lambda a, x: a.mul_(2) @ x),
        (matrix(), lambda a, x: a.to_dense() @ x),
        (matrix(), lambda a, x: (a.t() @ a) @ x),
        (matrix(), rebuilt),
        (matrix("csr"), lambda a, x: a.values().sum() + x),
        (matrix("csr"), lambda a, x: torch.sparse.mm(a, x, "amax")),
        (torch.ones(5, 5).to_sparse_bsr(5), lambda a, x: a @ x),
    ],
)
def test_other_uses_are_refused(sparse, function):
    with pytest.raises(ingot.IngotError, match=r"[Ss]parse"):
        import_source(Holder(sparse, function), (torch.randn(5, 3),))


def test_making_a_compressed_matrix_is_refused_with_a_remedy():
    def product(starts, columns, x):
        return torch.sparse_csr_tensor(starts, columns, x[:, 0], (2, 2), device=x.device) @ x

    with pytest.raises(ingot.UnsupportedError, match=r"makes a sparse tensor; .*to_dense"):
        import_source(product, (torch.arange(3), torch.arange(2), torch.randn(2, 3)))


def test_a_sparse_input_is_not_taken_for_a_constant():
    with pytest.raises(ingot.IngotError, match=r"[Ss]parse"):
        import_source(lambda a, x: torch.sparse.mm(a, x), (matrix(), torch.randn(5, 3)))


def test_the_gradient_of_a_sparse_parameter_is_refused():
    with pytest.raises(ingot.UnsupportedError, match="gradient of a sparse matrix"):
        ingot.compile(Holder(matrix(), torch.mm, "parameter"), (torch.randn(5, 3),), gradients=True)


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("values", torch.ones(2))
        self.a = torch.sparse_coo_tensor(torch.tensor([[0, 1], [1, 2]]), self.values, (3, 3))

    def forward(self, x):
        self.values.mul_(2)
        return self.a @ x


def test_a_matrix_whose_values_change_is_refused():
    with pytest.raises(ingot.UnsupportedError):
        import_source(Scaling().eval(), (torch.randn(3, 2),))
