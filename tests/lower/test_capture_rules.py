"""Top-down decomposition: rules, their order, and the report of what is unsupported."""

import importlib
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from ingot import IngotError, UnsupportedError
from ingot.ir.builder import Builder
from ingot.ir.hot import Attention
from ingot.ir.interpret import interpret
from ingot.ir.text import op_name
from ingot.lower import complex_rules, tracing
from ingot.lower.importer import Importer
from ingot.lower.ops import LOWERINGS
from ingot.lower.policy import names, pytorch
from ingot.lower.policy.policy import Policy
from ingot.lower.policy.registry import Category
from ingot.lower.symbolic import SizeTable
from ingot.lower.tensors import WeightTable
from tests.helpers.support import assert_matches_eager, assert_rejects, import_source

aten = torch.ops.aten
N = Dim("n", min=1, max=64)
r = torch.randn


def with_rules(rules):
    category = Category("test")
    for operator, function in rules.items():
        category.rule(operator)(function)
    return Policy(user_rules={op: replace(rule, source="user") for op, rule in category.items()})


def selected(x, i):
    if torch.__version__ < (2, 13):  # Its export takes such a position only by this name.
        return x.select(0, i.item()), x.select(1, i.item())
    return x[i], x[:, i.item()]


OWN = {
    "bucketize": (
        lambda x, b: (torch.bucketize(x, b), torch.bucketize(x, b, right=True, out_int32=True)),
        (torch.tensor([[-1, 0, 1.5], [2, 9, torch.nan]]), torch.tensor([0.0, 2, 2, 3])),
    ),
    "select": (selected, (r(3, 4), torch.tensor(-2))),
    "rrelu_with_noise_functional": (functional.rrelu, (r(9),)),
    "one_hot": (lambda x: functional.one_hot(x, 4), (torch.tensor([[3, 0], [1, 1]]),)),
    "masked_scatter": (torch.masked_scatter, (r(3, 4), r(4) > 0, r(2, 7))),
    "bilinear": (functional.bilinear, (r(2, 5, 3), r(2, 5, 4), r(6, 3, 4), r(6))),
    "cdist": (lambda a, b: (torch.cdist(a, b), torch.cdist(a, b, 1)), (r(2, 5, 3), r(4, 3))),
}
BORROWED = {
    "einsum": (lambda a, b: torch.einsum("bij,kj->bik", a, b), (r(3, 4, 5), r(6, 5))),
    "pixel_shuffle": (lambda x: functional.pixel_shuffle(x, 2), (r(3, 8, 2, 3),)),
    "cosine": (functional.cosine_similarity, (r(3, 4), r(1, 4))),
    "cross_entropy": (
        lambda x: functional.cross_entropy(x, x.argmin(1), label_smoothing=0.1),
        (r(3, 4),),
    ),
    "huber": (lambda x: functional.huber_loss(x, x * 3), (r(3, 4),)),
    "unfold": (lambda x: functional.unfold(x, 2), (r(3, 2, 4, 4),)),
    "bicubic": (lambda x: functional.interpolate(x, (5, 7), mode="bicubic"), (r(3, 2, 4, 4),)),
    "grid_sample": (
        lambda x: functional.grid_sample(x, x.permute(0, 2, 3, 1), align_corners=False),
        (r(3, 2, 4, 4),),
    ),
    "lstm_cell": (nn.LSTMCell(4, 5), (r(3, 4),)),
    "shrink": (lambda x: functional.softshrink(x) + x.frac() + x.sinc(), (r(3, 4),)),
    "tensor_split": (lambda x: x.tensor_split([1, 3], 1), (r(3, 4),)),
}


@pytest.mark.parametrize("name", OWN)
def test_own_rules(name):
    assert_matches_eager(*OWN[name])


def test_own_rules_reject_what_eager_rejects():
    assert_rejects(OWN["one_hot"][0], (torch.tensor([1]),), (torch.tensor([4]),))
    assert_rejects(*OWN["select"], (r(3, 4), torch.tensor(3)))
    base, source = r(3), r(2)
    assert_rejects(torch.masked_scatter, (base, base > 9, source), (base, base < 9, source))


@pytest.mark.slow
@pytest.mark.parametrize("name", BORROWED)
def test_pytorch_rules_with_a_dynamic_batch(name):
    function, (x, *rest) = BORROWED[name]
    others = [(r(size, *x.shape[1:]), *rest) for size in (1, 5)]
    shapes = ({0: N}, *(None for _ in rest))
    assert_matches_eager(function, (x, *rest), dynamic_shapes=shapes, other_inputs=others)


def test_each_lowering_names_an_operator():
    """A table takes any name, so this is what finds a misspelt one."""
    importlib.import_module("tests.conformance.dependencies.extra_samples")  # Defines operators.
    removed = {"aten.cholesky.default"} if torch.__version__ >= (2, 14) else set()
    for name in {*LOWERINGS, *complex_rules._FUNCTIONS, *complex_rules._PARTWISE_NAMES} - removed:
        assert name.startswith(("transformers.", "torchvision.")) or names.canonical(name) == name


def test_each_curated_name_has_a_rule():
    for name in pytorch.CURATED:
        packet = getattr(aten, name.removeprefix("aten."))
        assert any(pytorch.curated_rule(getattr(packet, x)) for x in packet.overloads()), name


def test_a_rule_is_traced_once_for_each_signature():
    calls = []

    def tanh(x):
        calls.append(tuple(x.shape))
        return 2 * (2 * x).sigmoid() - 1

    def f(x, y):
        return x.tanh().tanh().tanh(), y.tanh()

    assert_matches_eager(f, (r(3), r(4)), policy=with_rules({aten.tanh.default: tanh}))
    assert calls == [(3,), (4,)]


def test_a_rule_may_decline_mutate_and_hold_constants():
    def neg(x):
        if x.ndim != 1:
            return NotImplemented
        y = x.clone()
        y[:2].mul_(torch.tensor([-1.0, -1.0]))
        return y

    policy = with_rules({aten.neg.default: neg})
    assert_matches_eager(lambda x, y: (-x, -y), (r(2), r(3, 3)), policy=policy)


def test_operators_in_a_rule_reach_their_lowerings_whole():
    policy = with_rules(
        {aten.neg.default: lambda x: functional.scaled_dot_product_attention(x, x, x)}
    )
    graph = import_source(torch.neg, r(1, 2, 3, 4), policy=policy).program.entries[0].graph
    assert any(isinstance(node.op, Attention) for node in graph.nodes)


def test_a_rule_that_branches_on_a_size_leaves_a_condition():
    policy = with_rules({aten.neg.default: lambda x: x * -1 if x.shape[0] < 9 else x})
    program = import_source(torch.neg, r(4), ({0: N},), policy).program
    assert [condition.text for condition in program.entries[0].signature.conditions] == ["n < 9"]


def test_a_rule_that_would_fix_a_size_is_not_used():
    rule = {torch.ops.capture_test.opaque.default: lambda x: torch.stack(list(x))}
    with pytest.raises(UnsupportedError, match="static size in place of n"):
        import_source(lambda x: opaque(x), r(4), ({0: N},), with_rules(rule))


def test_a_cycle_is_reported_with_its_path():
    policy = with_rules({aten.lgamma.default: torch.digamma, aten.digamma.default: torch.lgamma})
    path = "aten.lgamma.default -> aten.digamma.default -> aten.lgamma.default"
    with pytest.raises(UnsupportedError, match=path):
        import_source(torch.lgamma, r(2), policy=policy)


def test_two_rules_for_one_operator_are_an_error():
    category = Category("test")
    category.rule(aten.neg.default)(abs)
    with pytest.raises(IngotError, match="two decompositions"):
        category.rule(aten.neg.default)(abs)


def test_enabling_decomposes_an_operator_and_disabling_keeps_it_whole():
    def has_sigmoid(policy):
        program = assert_matches_eager(functional.silu, (r(3),), policy=policy)
        return "sigmoid" in {op_name(node.op) for node in program.entries[0].graph.nodes}

    assert has_sigmoid(Policy(enabled=frozenset({aten.silu.default})))
    assert not has_sigmoid(Policy())
    with pytest.raises(UnsupportedError, match="frac"):
        import_source(torch.frac, r(3), policy=Policy(disabled=frozenset({aten.frac.default})))


@torch.library.custom_op("capture_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


def test_everything_unsupported_is_listed_at_once():
    def f(x):
        y = opaque(x) + 1
        y = opaque(y)
        found = torch.linalg.eig(y).eigenvectors.real * 2
        return opaque(found), torch.linalg.eigvals(y)

    with pytest.raises(UnsupportedError) as raised:
        import_source(f, r(3, 3))
    text = str(raised.value)
    assert text.count("  capture_test.opaque.default:") == 1
    for line in (
        "y = opaque(x) + 1",
        "y = opaque(y)",
        "found = torch.linalg.eig(y)",
        "return opaque(found)",
    ):
        assert f": {line}" in text
    for part in ("test_capture_rules.py:", "linalg_eig.", "linalg_eigvals"):
        assert part in text
    assert "aten.mul" not in text


def test_an_unused_operator_need_not_be_supported():
    assert_matches_eager(lambda x: (opaque(x), x + 1)[1], (r(2),))


def test_the_importer_takes_graphs_that_export_did_not_make():
    x, w = r(2, 3), r(3, 3)

    def gradient(x, w):
        return torch.func.grad(lambda w: (x @ w).sin().sum())(w)

    module, builder, table = make_fx(gradient, tracing_mode="fake")(x, w), Builder(), SizeTable()
    importer = Importer(builder, Policy(), WeightTable(), {})
    results = importer.run(module, table, [builder.param(table.type(t)) for t in (x, w)])
    assert not importer.problems
    (actual,) = interpret(builder.finish(results), [x.numpy(), w.numpy()], {})
    torch.testing.assert_close(torch.tensor(actual), gradient(x, w))


def test_a_composite_operator_is_traced_once_for_a_signature(monkeypatch):
    traced, trace = [], tracing._trace
    monkeypatch.setattr(tracing, "_trace", lambda *given: traced.append(1) or trace(*given))
    norms = torch.nn.Sequential(*(torch.nn.BatchNorm1d(3) for _ in range(4))).eval()
    import_source(norms, r(2, 3))
    assert len(traced) == 1
