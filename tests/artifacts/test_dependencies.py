"""A list of names closes over all that its operators can become, and over little else."""

import contextlib
import os
import signal

import pytest
import torch
import yaml
from torch.nn import functional

import ingot
from ingot.artifacts.operators.dependencies import Needs, base, closure
from ingot.artifacts.operators.dependencies.isolation import Isolated
from ingot.artifacts.operators.dependencies.listed import meanings
from ingot.artifacts.operators.operator_list import OperatorList, OperatorUse
from ingot.cli.application import execute
from ingot.ir.dtypes import DType
from ingot.lower.policy import user
from ingot.lower.policy.policy import Policy
from ingot.lower.policy.public import policy_of
from tests.artifacts.closure_check import Checker
from tests.helpers.support import import_source

aten = torch.ops.aten
HEAVY = {"conv", "depthwise", "attention", "argsort", "tanh", "erf", "lgamma", "exp", "log"}


@pytest.fixture(autouse=True)
def no_rules_from_other_tests(monkeypatch):
    monkeypatch.setattr(user, "REGISTERED", {})


@pytest.fixture(scope="module")
def checker():
    with contextlib.closing(Checker(Policy())) as made:
        yield made


def needs_of(*names):
    listing = OperatorList(operators=dict.fromkeys(names, OperatorUse()))
    return closure(listing, policy_of(ingot.Decompositions()))


def numbers(x, position, scale):
    return x[position.item()] * torch.sym_sqrt(scale.item() / x.shape[0])


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x.cumsum(0), lambda x: x.sort()[0], (x,))


MODELS = {
    "a norm by singular values": (lambda x: torch.linalg.norm(x, "nuc"), torch.randn(4, 3)),
    "a product in C++": (lambda x: torch.einsum("ab,cb->ac", x, x), torch.randn(4, 5)),
    "a rule of PyTorch's": (torch.special.log_ndtr, torch.randn(3)),
    "a window in float64": (lambda x: x * torch.kaiser_window(3), torch.randn(3)),
    "a rounded division": (lambda x: x.div(3, rounding_mode="trunc"), torch.randn(3)),
    "complex numbers": (lambda x: (x * 1j).exp().abs(), torch.randn(3)),
    "random numbers": (lambda x: functional.dropout(x, 0.5) + torch.randn(3), torch.randn(3)),
    "control flow": (branching, torch.randn(3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_closure_holds_what_a_model_becomes(checker, name):
    function, example = MODELS[name]
    assert checker.misses(checker.capture(function, (example,))) == set()


def test_numbers_that_only_the_run_knows_are_covered(checker):
    inputs = torch.randn(5, 2), torch.tensor(1), torch.tensor(0.5)
    axes = {0: torch.export.Dim("n")}, None, None
    assert checker.misses(checker.capture(numbers, inputs, axes)) == set()


def test_the_closure_holds_a_models_gradients(checker):
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU())
    assert checker.misses(checker.capture(module, (torch.ones(2, 3),), gradients=True)) == set()


def test_the_check_notices_a_rule_that_the_closure_did_not_see(checker):
    ingot.decomposition(aten.relu)(lambda x: x.double().lgamma().float())
    captured = import_source(torch.relu, (torch.ones(3),), None, policy_of(ingot.Decompositions()))
    assert checker.misses(captured) == {"aten::relu needs float64, lgamma"}


def test_small_operators_need_little(checker):
    plain = checker.graph.needs([aten.linear.default, aten.relu.default], False)
    assert "matmul" in plain.primitives - base().primitives and not plain.dtypes
    assert not (plain | base()).primitives & HEAVY
    assert checker.graph.needs([aten.gelu.default], False).primitives & HEAVY == {"erf", "tanh"}


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("aten::add.out", {aten.add.Tensor}),
        ("aten::add_.Scalar", {aten.add.Scalar}),
        ("aten::__iand__.Tensor", {aten.__and__.Tensor}),
        ("aten::permute_copy.out", {aten.permute_copy.default, aten.permute.default}),
        ("aten::_softmax.out", {aten._softmax.default}),
        ("aten::sum", {aten.sum.default}),
        ("aten::add.int", set()),
        ("aten::__getitem__.t", set()),
        ("prim::TupleUnpack", set()),
    ],
)
def test_names_stand_for_what_a_graph_holds(name, meant):
    assert set(meanings({name: OperatorUse(include_all_overloads=False)})[name]) == meant


def test_a_name_without_an_overload_may_stand_for_all():
    assert {aten.view.default, aten.view.dtype} == set(
        meanings({"aten::view": OperatorUse()})["aten::view"]
    )


def test_all_unknown_names_are_one_error():
    with pytest.raises(ingot.IngotError, match="3 listed names") as raised:
        needs_of("aten::rellu", "aten::add.Tensr", "nowhere::f", "aten::relu")
    for hint in ("'aten.relu'", "'aten.add.Tensor'", "--library"):
        assert hint in str(raised.value)


def test_only_what_needs_a_kernel_and_has_none_is_warned_of():
    with pytest.warns(UserWarning, match=r"compile them: aten::mkldnn_convolution$"):
        found = needs_of("aten::mkldnn_convolution", "aten::size", "aten::len.t", "prim::If")
    assert list(found.values()) == [Needs()] * 4


def test_a_users_rules_are_read_or_believed():
    def rarely(x):
        return torch.ops.reached.twice(x.double().erfinv().float())

    ingot.Library("reached").define("twice(Tensor x) -> Tensor", expression="2 * x")
    ingot.decomposition(aten.hardswish)(lambda x: rarely(x) if len(x) > 1000 else NotImplemented)
    sourceless = eval("lambda x: x.erfinv()")
    ingot.decomposition(aten.hardsigmoid, emits="erfinv")(sourceless)
    ingot.decomposition(aten.mish)(sourceless)
    with pytest.warns(UserWarning, match="every primitive: aten::mish;"):
        read, declared, unknown = needs_of(
            "aten::hardswish", "aten::hardsigmoid", "aten::mish"
        ).values()
    assert "erfinv" in read.primitives and DType.float64 in read.dtypes
    assert read.custom == {torch.ops.reached.twice.default} and not declared.custom
    assert declared.primitives & {"erfinv", *HEAVY} == {"erfinv"}
    assert unknown.primitives > HEAVY


def test_each_use_checks_a_declaration():
    @ingot.decomposition(aten.hardswish, emits=[aten.mul, "aten::clamp"])
    def hardswish(x):
        wide = x.double().reshape(-1)
        return (wide * (wide.clamp(0, 1) if len(x) < 4 else wide.sigmoid())).float()

    policy = policy_of(ingot.Decompositions())
    import_source(functional.hardswish, (torch.ones(3),), None, policy)
    with pytest.raises(ingot.UnsupportedError, match=r"calls aten.sigmoid.default, .* `emits`"):
        import_source(functional.hardswish, (torch.ones(4),), None, policy)
    with pytest.raises(ingot.IngotError, match=r"did you mean 'aten\.sigmoid'"):
        ingot.decomposition(aten.silu, emits=["sigmod"])


def test_a_step_that_crashes_is_left_out():
    def work(steps, may_try):
        taken = []
        for step in filter(may_try, steps):
            if step.startswith("fatal"):
                os.kill(os.getpid(), signal.SIGSEGV)
            taken.append(step)
        return taken

    with contextlib.closing(Isolated(work)) as isolated:
        assert isolated.answer(["a", "fatal", "b"]) == ["a", "b"]
        assert isolated.answer([f"fatal{n}" for n in range(20)]) is None
        with pytest.raises(RuntimeError, match="'int' object has no attribute 'startswith'"):
            isolated.answer([1])


def reached(rows, *start):
    depends = {row["name"]: [x["name"] for x in row["depends"]] for row in rows}
    seen, pending = set(start), list(start)
    while pending:
        new = set(depends.get(pending.pop(), ())) - seen
        seen |= new
        pending += new
    return seen


def test_the_printed_graph_keeps_training_under_its_own_name(capsys):
    assert execute(["ops", "graph", "aten.erf_", "mm", "--gradients"]) == 0
    rows = yaml.safe_load(capsys.readouterr().out)
    inference = reached(rows, "__BASE__", "aten::erf_", "aten::mm")
    assert {"aten::erf", "ingot::erf", "ingot::matmul", "ingot::cast"} <= inference
    assert "ingot::exp" in reached(rows, "__ROOT__") - inference
    assert not any("." in name for name in inference)


def test_a_trace_with_gradients_adds_the_backward_pass(tmp_path, capsys):
    (tmp_path / "traced.py").write_text(
        "import torch\ndef make(): return torch.nn.GELU(), (torch.ones(2),)\n"
    )
    assert execute(["ops", "trace", f"{tmp_path}/traced.py:make", "--gradients"]) == 0
    operators = yaml.safe_load(capsys.readouterr().out)["operators"]
    assert {"aten::gelu", "aten::gelu_backward"} <= operators.keys()
    assert all(flags["is_used_for_training"] for flags in operators.values())
