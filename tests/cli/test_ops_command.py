"""`ingot ops`, the policy's flags, and the page of supported operators."""

import json
import re
from pathlib import Path

import pytest

from ingot.cli.application import execute
from ingot.lower.policy.policy import Policy
from ingot.tools.coverage.probing import core_coverage
from tests.helpers.paths import ROOT

PAGE = ROOT / "docs/operators.md"
MODELS = """
import torch, ingot
from torch.nn import functional

@torch.library.custom_op("ops_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

opaque.register_fake(torch.empty_like)

def plain():
    return lambda x: torch.ops.aten.mse_loss(functional.gelu(x), functional.gelu(-x)), torch.ones(3)

def mixed():
    ingot.decomposition("sin", category="mine")(lambda x: opaque(x))
    ingot.decomposition("cos")(lambda x: 1 - x * x / 2)
    return lambda x: (x.sin(), x.cos(), torch.linalg.eigvals(x), x.exp()), torch.eye(3)

def bytes_in():
    return lambda x: x, torch.ones(3, dtype=torch.float8_e5m2)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops_models.py").write_text(MODELS)


@pytest.fixture
def output(capsys):
    def run(command):
        assert execute(command.split()) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def support(text):
    return {x["operator"]: (x["status"], x["source"]) for x in json.loads(text)["operators"]}


def test_show_prints_the_schema_the_rule_and_the_primitives(output):
    text = output("ops show aten.var.correction")
    assert "aten::var.correction(Tensor self" in text and "source ingot, category reduction" in text
    assert re.search(r"primitives: .*reduce\(add\)", text)
    text = output("ops show mse_loss")
    assert "decomposed by pytorch" in text and "source pytorch, category loss" in text
    assert "decomposed: aten." in text and "mse_loss.out" not in text


def test_show_follows_the_policy(output):
    assert support(output("ops show --json gelu")) == {"aten.gelu.default": ("lowered", None)}
    assert "decomposed by" in output("ops show gelu --decompose activation")
    assert "unsupported: the decomposition" in output("ops show mse_loss --keep loss")


def test_coverage_of_a_model_under_policies(output):
    text = output("ops coverage ops_models.py:plain")
    assert re.search(r"aten.gelu.default +2 calls +lowered", text)
    assert re.search(r"lowered +2 +66.7%\n +decomposed +1 +33.3%\n +by pytorch +1", text)
    flags = "--decompose gelu,neg --keep mse_loss --experimental-decompositions"
    assert support(output(f"ops coverage --json ops_models.py:plain {flags}")) == {
        "aten.gelu.default": ("decomposed", "pytorch"),
        "aten.neg.default": ("decomposed", "pytorch"),
        "aten.mse_loss.default": ("unsupported", None),
    }
    assert Path("ops_models.py").read_text() == MODELS


def test_a_rule_that_opens_into_what_is_unsupported_does_not_count(output):
    assert support(output("ops coverage ops_models.py:mixed --json")) == {
        "aten.sin.default": ("unsupported", None),
        "aten.cos.default": ("decomposed", "user"),
        "aten.linalg_eigvals.default": ("unsupported", None),
        "aten.exp.default": ("lowered", None),
    }


def test_an_obstacle_that_is_no_operator_is_listed(output):
    assert re.search("the input 'x'.*unsupported", output("ops coverage ops_models.py:bytes_in"))


def test_against_shows_what_changed(output):
    command = "ops coverage ops_models.py:plain"
    assert "%" in output(f"{command} --json old.json")
    assert "No changes" in output(f"{command} --against old.json")
    old = json.loads(Path("old.json").read_text())
    next(x for x in old["operators"] if "neg" in x["operator"])["operator"] = "aten.gone.default"
    Path("old.json").write_text(json.dumps(old))
    text = output(f"{command} --decompose gelu --against old.json --json new")
    assert re.search("gelu.default +lowered -> decomposed by pytorch", text)
    assert re.search("gone.default +lowered -> absent", text)
    assert re.search("neg.default +absent -> lowered", text) and "mse_loss" not in text
    assert len(json.loads(Path("new").read_text())["changes"]) == 3


def test_build_takes_the_flags(output, capsys):
    assert execute(["build", "ops_models.py:plain", "-o", "out", "--keep", "mse_loss"]) == 1
    assert "is disabled" in capsys.readouterr().err
    output("build ops_models.py:plain -o out --decompose gelu --experimental-decompositions")
    assert Path("out/libmodel.so").exists()


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ("ops", 2, "Missing command"),
        ("ops show", 2, "OP"),
        ("ops show aten.var.corection", 1, "did you mean 'aten.var.correction'"),
        ("ops show gelu --json none/x.json", 1, "cannot write"),
        ("ops coverage --keep gleu", 1, "aten.gelu"),
        ("ops coverage --keep var --decompose var.dim", 1, "both enabled and disabled"),
        ("ops coverage --against none.json", 1, "cannot read none.json"),
        ("ops coverage --against ops_models.py", 1, "not a coverage report"),
        ("ops coverage --dynamic x:0=1..4", 2, "needs a MODEL"),
        ("ops coverage none.pt2", 1, "cannot read none.pt2"),
    ],
)
def test_a_failure_is_one_line(command, status, text, capfd):
    assert execute(command.split()) == status
    out, error = capfd.readouterr()
    assert not out and error.count("\n") == 1 and text in error


@pytest.mark.slow
def test_the_core_is_covered_and_its_page_is_current():
    report, page = core_coverage(Policy()), PAGE.read_text()
    # Another version of PyTorch has other core operators, and may decompose them in other ways.
    rows = [row for row in report.rows if f"`{row.operator}`" in page]
    assert len(rows) > 150
    assert not [row.operator for row in rows if row.reason]
    if f"of PyTorch {report.torch}," in page:
        assert page == f"{report.markdown()}\n", "run the command that the page names"
