"""`ingot.Decompositions`: its names, its errors, and what enabling and disabling do."""

import dataclasses
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import ingot
from ingot import Decompositions, IngotError, UnsupportedError
from ingot.lower.policy import pytorch
from ingot.lower.policy.categories import CATEGORIES
from ingot.lower.policy.public import policy_of
from ingot.lower.rule import Rule
from tests.helpers.paths import ROOT
from tests.helpers.support import Interpreted, import_source

aten = torch.ops.aten
X = torch.linspace(-2, 2, 12).reshape(3, 4)


def decomposed(source, **request):
    """The packets that rules decomposed, once the result has been seen to match eager's."""
    captured = import_source(source, X, policy=policy_of(Decompositions(**request)))
    torch.testing.assert_close(Interpreted(captured)(X), source(X))
    by_rule = (x.operator for x in captured.decisions if isinstance(x.choice, Rule))
    return {operator.overloadpacket.__name__ for operator in by_rule}


@pytest.mark.parametrize(
    ("meaning", "spellings"),
    [
        ("aten.add", [aten.add, "add", "aten::add", "aten.add", "torch.ops.aten.add", "torch.add"]),
        ("aten.add.Tensor", [aten.add.Tensor, "add.Tensor", "aten::add.Tensor", "aten.add.Tensor"]),
        ("aten.relu.default", [aten.relu.default, "torch.ops.aten.relu.default"]),
        ("activation", ["activation"]),
    ],
)
def test_names_as_people_type_them(meaning, spellings):
    for name in spellings:
        assert Decompositions(name).enable == Decompositions(disable={name}).disable == (meaning,)


def test_the_manual_lists_every_category():
    page = (ROOT / "docs/decompositions.md").read_text()
    assert {name for name in CATEGORIES if f'`"{name}"`' not in page} == set()


def test_a_policy_is_a_value():
    policy = Decompositions(["gelu", aten.silu], "loss", experimental=True)
    same = Decompositions((x for x in ("aten::silu", aten.gelu, "gelu")), ["loss"], True)
    assert {policy, same, pickle.loads(pickle.dumps(policy))} == {policy}
    assert policy != dataclasses.replace(policy, experimental=False)
    assert eval(repr(policy)) == policy
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.enable = ()


def test_the_names_need_no_torch():
    code = "import sys, ingot; ingot.Decompositions(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("gelu", "aten::gelu"), "both enabled and disabled"),
        ((aten.var, aten.var.correction), "aten.var is enabled, and aten.var.correction is dis"),
        (("var.dim", "var"), "aten.var.dim is both"),
        (("loss", "loss"), "loss is both"),
        (("aten.gelo",), "did you mean 'aten.gelu'"),
        (((), "layernorm"), "did you mean 'aten.layer_norm'"),
        (("aten.var.corection",), "did you mean 'aten.var.correction'"),
        (("activations",), "did you mean 'activation'"),
        (("",), "unknown operator"),
        (("aten.__class__",), "unknown operator"),
        ((functional.gelu,), "not an operator.*aten.gelu"),
        (([3],), "not an operator"),
        (((), (), "yes"), "True or False"),
    ],
)
def test_a_wrong_policy_is_refused_when_it_is_made(arguments, text):
    with pytest.raises(IngotError, match=text):
        Decompositions(*arguments)


def test_two_overloads_of_one_packet_may_differ():
    policy = policy_of(Decompositions("var.dim", "var.correction"))
    assert policy.is_enabled(aten.var.dim) and policy.is_disabled(aten.var.correction)


def test_the_option_is_for_one_compile_and_is_checked(tmp_path):
    policy = Decompositions(disable="mse_loss")
    with pytest.raises(UnsupportedError, match="disabled"):
        ingot.compile(functional.mse_loss, (X, -X), decompositions=policy)
    with pytest.raises(UnsupportedError, match="disabled"):
        ingot.build(functional.mse_loss, (X, -X), out=tmp_path / "out", decompositions=policy)
    model = ingot.compile(functional.mse_loss, (X, -X), decompositions=None)
    torch.testing.assert_close(model(X, -X), functional.mse_loss(X, -X))
    with pytest.raises(IngotError, match=r"give an ingot\.Decompositions"):
        ingot.compile(torch.neg, (X,), decompositions=["gelu"])


LAYERS = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.SiLU()).requires_grad_(False)


@pytest.mark.parametrize(
    ("request_", "inside", "outside"),
    [
        ({}, "", "linear layer_norm gelu silu"),
        ({"experimental": True}, "", "linear layer_norm gelu silu"),
        ({"enable": "linear"}, "linear", "layer_norm gelu"),
        ({"enable": "layer_norm"}, "layer_norm native_layer_norm", "linear"),
        ({"enable": "native_layer_norm"}, "layer_norm native_layer_norm", "linear"),
        ({"enable": "normalization"}, "layer_norm native_layer_norm", "gelu"),
        ({"enable": "normalization", "disable": "layer_norm"}, "", "layer_norm native_layer_norm"),
        ({"enable": "activation", "disable": "gelu"}, "silu", "gelu linear"),
        ({"enable": "gelu", "disable": "activation"}, "gelu", "silu"),
    ],
)
def test_enabling_decomposes_and_disabling_keeps(request_, inside, outside):
    found = decomposed(LAYERS, **request_)
    assert found >= set(inside.split()) and found.isdisjoint(outside.split())


def test_composite_operators_stay_whole_in_a_model_that_must_be_functionalized():
    policy = policy_of(Decompositions(disable=["linear", "layer_norm"]))
    captured = import_source(lambda x: LAYERS(x.add_(1)), X.clone(), policy=policy)
    whole = {x.operator for x in captured.decisions if not isinstance(x.choice, Rule)}
    assert whole >= {aten.linear.default, aten.layer_norm.default}


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("mse_loss", lambda x: functional.mse_loss(x, -x)),
        ("loss", lambda x: functional.mse_loss(x, -x)),
        ("cosine_similarity", lambda x: functional.cosine_similarity(x, -x)),
    ],
)
def test_disabling_what_nothing_runs_whole_says_so(name, function):
    with pytest.raises(UnsupportedError, match=r"is disabled, and Ingot has no kernel .* whole"):
        decomposed(function, disable=name)


def test_enabling_what_has_no_rule_warns():
    with pytest.warns(UserWarning, match="aten.mm is enabled, but it has no decomposition"):
        policy_of(Decompositions("mm"))


def test_a_rule_that_is_not_curated_must_be_asked_for(monkeypatch):
    def loss(x):
        return functional.mse_loss(x, -x)

    monkeypatch.setattr(pytorch, "CURATED", {})
    with pytest.raises(UnsupportedError, match="enable it to use PyTorch's rule"):
        decomposed(loss)
    assert "mse_loss" in decomposed(loss, experimental=True) & decomposed(loss, enable="mse_loss")
    with pytest.raises(UnsupportedError, match="disabled"):
        decomposed(loss, experimental=True, disable="mse_loss")
