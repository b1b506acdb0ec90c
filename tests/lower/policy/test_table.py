"""`Decompositions.table()`, in PyTorch's own tracers."""

import runpy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from ingot import Decompositions, IngotError, decomposition
from tests.helpers.paths import ROOT

aten = torch.ops.aten
X = torch.linspace(-2, 2, 12).reshape(3, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        x = functional.gelu(self.norm(self.linear(x)))
        x = functional.silu(x).softmax(-1) + functional.hardswish(x).var(0) - x[1].half().float()
        return x.t().reshape(-1), functional.mse_loss(x, x.roll(1, 0))


def targets(graph):
    found = {node.target for node in graph.nodes if hasattr(node.target, "namespace")}
    assert {target.namespace for target in found} == {"aten"}
    assert not any(target._schema.is_mutable for target in found)
    return {target.overloadpacket.__name__ for target in found}


def traced(function, table, *inputs):
    module = make_fx(function, decomposition_table=table, tracing_mode="fake")(*inputs)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def test_a_table_is_a_plain_dict_of_the_policys_rules():
    default, experimental = Decompositions().table(), Decompositions(experimental=True).table()
    assert type(default) is dict and {operator.namespace for operator in default} == {"aten"}
    assert {aten.mse_loss.default, aten.one_hot.default} <= default.keys() < experimental.keys()
    core = {x for x in torch.export.default_decompositions() if x.namespace == "aten"}
    assert core <= experimental.keys()
    chosen = Decompositions("tanh.default", ["mse_loss", "pooling"]).table()
    assert chosen.keys() - default.keys() == {aten.tanh.default}
    assert chosen.keys().isdisjoint({aten.mse_loss.default, aten.max_pool2d.default})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (Decompositions(), ""),
        (
            Decompositions(["add", "var"], ["linear", "layer_norm", "gelu"]),
            "linear layer_norm gelu",
        ),
        (Decompositions(disable="silu", experimental=True), "silu"),
    ],
)
def test_run_decompositions(policy, kept):
    net, batch = Net(), torch.export.Dim("batch", min=3, max=64)
    program = torch.export.export(net, (X,), dynamic_shapes=None if kept else ({0: batch},))
    prepared = program.run_decompositions(policy.table())
    watched = {"linear", "layer_norm", "native_layer_norm", "gelu", "silu", "mse_loss", "var"}
    assert targets(prepared.graph) & watched == set(kept.split())
    other = X.cos() if kept else torch.cat([X, X.cos()])
    torch.testing.assert_close(prepared.module()(other), net(other), rtol=1e-3, atol=1e-3)


def test_aot_autograd_forward_and_backward():
    seen = []

    def compiler(module, inputs):
        seen.append(targets(module.graph))
        return make_boxed_func(module)

    def loss(x):
        heads = functional.layer_norm(x, [4]).expand(1, 2, 3, 4)
        mixed = functional.scaled_dot_product_attention(heads, heads * 2, heads)
        return functional.gelu(mixed).mul(functional.silu(x)).sum()

    table = Decompositions(["gelu_backward"], ["silu"], experimental=True).table()
    backend = aot_autograd(fw_compiler=compiler, bw_compiler=compiler, decompositions=table)
    x = X.clone().requires_grad_()
    actual = torch.autograd.grad(torch.compile(loss, backend=backend, fullgraph=True)(x), x)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(x), x), rtol=1e-4, atol=1e-4)
    forward, backward = seen
    assert "silu" in forward and (forward | backward).isdisjoint({"gelu", "gelu_backward"})


def test_a_rule_that_declines_leaves_its_operator_and_one_may_mutate():
    @decomposition(aten.cosh)
    def cosh(x):
        if x.ndim == 1:
            return NotImplemented
        y = x.exp()
        y += (-x).exp()
        return y / 2

    class Both(nn.Module):
        def forward(self, x):
            return x.cosh(), x[0].cosh()

    prepared = torch.export.export(Both(), (X,)).run_decompositions(Decompositions().table())
    assert "exp" in targets(prepared.graph)
    assert [node.target for node in prepared.graph.nodes].count(aten.cosh.default) == 1
    torch.testing.assert_close(prepared.module()(X), Both()(X))


def test_ingots_own_way_of_declining_leaves_the_operator_too():
    normal = Decompositions().table()[aten.normal.Tensor_float]
    assert normal(X, generator=torch.Generator()) is NotImplemented


def test_the_users_rule_gets_every_argument_and_is_left_out_if_disabled():
    decomposition(aten.leaky_relu)(lambda x, slope: x * slope)
    torch.testing.assert_close(
        traced(aten.leaky_relu.default, Decompositions().table(), X)(X), X / 100
    )
    with pytest.warns(UserWarning, match="except in a table"):
        assert aten.leaky_relu.default not in Decompositions(disable="leaky_relu").table()


def test_a_cycle_of_the_users_is_reported_with_its_path():
    decomposition(aten.sin)(lambda x: x.cos())
    decomposition(aten.cos)(lambda x: x.sin())
    with pytest.raises(IngotError, match=r"sin.default -> aten.cos.default -> aten.sin.default"):
        traced(lambda x: x.sin(), Decompositions().table(), X)


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples/other_back_end.py"), run_name="__main__")
    before, after = capsys.readouterr().out.split("Prepared")
    assert all(f"aten.{name}." in after for name in ("linear", "gelu", "tanh"))
    assert all(name in before and name not in after for name in ("layer_norm", "silu"))
