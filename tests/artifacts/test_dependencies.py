"""A list of names closes over all that its operators can become, and over little else."""

import subprocess
import sys

import pytest
import torch
import yaml
from torch.nn import functional

import ingot
from ingot.artifacts.folder.size_report import BASE
from ingot.artifacts.operators.choosing import Selection
from ingot.artifacts.operators.dependencies import (
    EVERYTHING,
    DependencyGraph,
    dtypes_in,
    is_recorded,
    primitives_in,
    recorded_rows,
)
from ingot.artifacts.operators.operator_list import OperatorUse, listed_name
from ingot.artifacts.operators.reading import parse_list
from ingot.cli.application import execute
from ingot.ir.dtypes import DType
from ingot.ir.functions import FUNCTIONS
from ingot.lower.ops import LOWERINGS, RULES
from ingot.lower.policy import user
from ingot.lower.policy.policy import Policy
from ingot.lower.policy.public import policy_of
from ingot.lower.rule import INCIDENTAL
from ingot.tools import dependencies
from ingot.tools.dependencies import PolicyGraph, overloads_of
from tests.artifacts.closure_check import Checker
from tests.conformance.dependencies.recorder import packet_name
from tests.helpers.paths import ROOT
from tests.helpers.support import import_source
from tests.helpers.sweeps import sampled

aten = torch.ops.aten
HEAVY = {"conv", "depthwise", "attention", "argsort", "tanh", "erf", "lgamma", "exp", "log"}
PARTS = 48
CHOOSING = """
import sys
from ingot.artifacts.folder import build
from ingot.cli.application import execute

build.build_runtime = lambda *_, **__: sys.exit(0)
execute(["runtime", *sys.argv[1:]])
sys.exit(1)
"""
"""`ingot runtime`, up to where it would compile."""


@pytest.fixture(autouse=True)
def no_rules_from_other_tests(monkeypatch):
    monkeypatch.setattr(user, "REGISTERED", {})


@pytest.fixture(scope="module")
def checker():
    return Checker(Policy())


def policy_graph(**request):
    return PolicyGraph(policy_of(ingot.Decompositions(**request)))


def closures(*names, graph=None, gradients=False):
    graph = graph or policy_graph()
    resolved = graph.resolve(dict.fromkeys(names, OperatorUse()))
    return [graph.closure(roots, gradients) for roots in resolved.values()]


@pytest.mark.parametrize("part", sampled(range(PARTS), PARTS))
def test_the_table_has_what_the_samples_emit(part):
    """op_db freezes the flags of `torch.backends`, so this takes a process of its own."""
    options = ["--check", "--part", str(part), str(PARTS), "--max-samples", "3"]
    command = [sys.executable, "-m", "tests.conformance.dependencies", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_table_has_every_lowering_rule_and_function():
    """The schema of `prims::as_strided` says that it mutates, so no graph holds it."""
    names = map(listed_name, [*LOWERINGS, *map(str, RULES)])
    only = OperatorUse(include_all_overloads=False)
    missing = [x for x in names if not is_recorded(x, only) and x != "prims::as_strided"]
    packets = " ".join(sorted({name.partition(".")[0] for name in missing}))
    assert not missing, f"to record them, run make dependencies ARGS='{packets}'"
    everything = primitives_in(recorded_rows()[EVERYTHING].forward)
    assert everything >= FUNCTIONS.keys(), "run make dependencies ARGS=aten::abs"


def test_the_base_has_what_no_rule_declares():
    assert set(map(packet_name, INCIDENTAL)) <= recorded_rows()[BASE].forward


def test_a_name_needs_the_same_with_pytorch_as_without():
    names = ["aten::add_.Tensor", "aten::erf.out", "aten::normal_", "aten::permute_copy.out"]
    assert all(is_recorded(name, OperatorUse()) for name in names)
    base = DependencyGraph().closure({BASE})
    alone = closures(*names, graph=DependencyGraph(), gradients=True)
    for ours, theirs in zip(alone, closures(*names, gradients=True), strict=True):
        assert primitives_in(ours | base) == primitives_in(theirs | base)
        assert dtypes_in(ours | base) == dtypes_in(theirs | base)


def test_recorded_names_need_no_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('torch was imported')")

    line = [sys.executable, "-m", "ingot", "ops", "graph", "gelu", "add.Tensor", "prim::If"]
    rows = yaml.safe_load(subprocess.check_output(line, cwd=tmp_path))
    assert "ingot::erf" in reached(rows, "aten::gelu")
    line = [sys.executable, "-c", CHOOSING, "--op", "aten::relu_", "--gradients", "-o", "runtime"]
    subprocess.run(line, cwd=tmp_path, check=True)


def test_an_operator_that_was_not_recorded_gets_everything(monkeypatch):
    rows = {name: row for name, row in recorded_rows().items() if name != "aten::erf"}
    monkeypatch.setattr(dependencies.dependencies, "recorded_rows", lambda: rows)
    for closure in closures("aten::erf", "aten::gelu"):
        assert primitives_in(closure) > HEAVY and dtypes_in(closure) == set(DType)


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
    plain = checker.graph.closure({"aten::linear", "aten::relu"})
    base = checker.graph.closure({BASE})
    assert "matmul" in primitives_in(plain - base) and not dtypes_in(plain)
    assert not primitives_in(plain | base) & HEAVY and dtypes_in(base) == {DType.float64}
    assert primitives_in(checker.graph.closure({"aten::gelu"})) & HEAVY == {"erf", "tanh"}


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
    assert set(overloads_of(name, all_overloads=False)) == meant


def test_a_name_without_an_overload_may_stand_for_all():
    assert {aten.view.default, aten.view.dtype} == set(overloads_of("aten::view", True))


def test_all_unknown_names_are_one_error():
    with pytest.raises(ingot.IngotError, match="3 listed names") as raised:
        closures("aten::rellu", "aten::add.Tensr", "nowhere::f", "aten::relu")
    for hint in ("'aten.relu'", "'aten.add.Tensor'", "--library"):
        assert hint in str(raised.value)


def test_only_what_needs_a_kernel_and_has_none_is_warned_of():
    with pytest.warns(UserWarning, match=r"compile them: aten::mkldnn_convolution$"):
        found = closures("aten::mkldnn_convolution", "aten::size", "aten::len.t", "prim::If")
    assert not any(map(primitives_in, found))
    with pytest.warns(UserWarning, match="compile them: aten::mse_loss$"):
        closures("aten::mse_loss", graph=policy_graph(disable="loss"))


def test_a_users_rule_declares_its_calls_or_gets_everything(monkeypatch):
    twice = ingot.Library("reached").define("twice(Tensor x) -> Tensor", expression="2 * x")
    # Other tests leave custom operators behind, broken ones too.
    monkeypatch.setattr(dependencies, "NATIVES", {twice: dependencies.NATIVES[twice]})
    ingot.decomposition(aten.hardswish, emits=["erfinv", twice])(lambda x: twice(x.erfinv()))
    ingot.decomposition(aten.mish)(lambda x: twice(x))
    ingot.decomposition(aten._softmax, emits="lgamma")(lambda x, dim, widens: x.lgamma())
    declared, unknown, outer = closures("aten::hardswish_", "aten::mish", "aten::softmax")
    assert primitives_in(declared) & {"erfinv", *HEAVY} == {"erfinv"}
    assert "reached::twice" in declared & unknown and DType.float16 in dtypes_in(declared)
    assert primitives_in(unknown) > HEAVY and "lgamma" in primitives_in(outer)
    with pytest.warns(UserWarning, match="every primitive: aten::mish;"):
        Selection(policy_graph()).add_list(parse_list("hardswish, mish", "a list"))


def test_a_custom_operators_decomposition_can_be_declared():
    library = ingot.Library("declared")
    gate = library.define("gate(Tensor x) -> Tensor", decomposition=lambda x: x.erf())
    assert EVERYTHING in closures("declared::gate")[0]
    ingot.decomposition(gate, emits="erf")(lambda x: x.erf())
    assert primitives_in(closures("declared::gate")[0]) & HEAVY == {"erf"}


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
