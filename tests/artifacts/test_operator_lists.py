"""Lists of operators are PyTorch's: torchgen reads ours, and merges them as we do."""

import numpy as np
import pytest
import torch
import yaml
from torchgen.selective_build.selector import SelectiveBuilder, combine_selective_builders

import ingot
from ingot.artifacts.operators.reading import read_list
from ingot.cli.application import execute

MODEL = """
import torch

def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.double().cos().float(), (x,))

def make():
    return branching, (torch.ones(3),)

def layers():
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    return module.eval(), (torch.ones(2, 3),)
"""

TRACER = """
include_all_kernel_dtypes: true
operators:
  aten::add.Tensor: {is_root_operator: false, is_used_for_training: false, debug_info: [old]}
kernel_metadata: []
"""

EXECUTORCH = """
include_all_operators: false
operators:
  aten::add.out: {include_all_overloads: false, is_used_for_training: false, debug_info: [b.pte]}
  aten::linear: {name: "aten::linear", include_all_overloads: true, is_root_operator: false}
kernel_metadata: {"aten::linear": [Half], add_stub: [Long]}
et_kernel_metadata: {"aten::add.out": ["v1/6;0,1|6;0,1"]}
custom_classes: [__torch__.torch.classes.a.B]
build_features: [x]
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "listed.py").write_text(MODEL)

    def run(*arguments):
        assert execute(["ops", *arguments]) == 0
        return capsys.readouterr()

    return run


def read(tmp_path, content):
    (tmp_path / "list").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_list(tmp_path / "list")


def comparable(builder):
    data = builder.to_dict()
    for flags in data["operators"].values():
        flags["debug_info"] = sorted(flags.get("debug_info", ()))
    return data


def test_a_models_list_has_its_roots_their_parts_and_dtypes(run):
    ours = SelectiveBuilder.from_yaml_str(run("list", "listed.py:layers").out)
    assert {x for x in ours.operators if ours.is_root_operator(x)} == {
        "aten::linear",
        "aten::batch_norm",
    }
    assert len(ours.operators) > 2 and not ours.is_operator_selected_for_training("aten::linear")
    assert ours.kernel_metadata["aten::linear"] == ["Float"]
    assert ours.operators["aten::linear"]._debug_info == ("listed.py:layers",)
    trained = SelectiveBuilder.from_yaml_str(run("list", "listed.py:layers", "--gradients").out)
    assert set(trained.operators) > set(ours.operators)
    assert all(map(trained.is_operator_selected_for_training, trained.operators))


def test_merging_agrees_with_torchgen(run, tmp_path):
    run("list", "listed.py:layers", "-o", "ours.yaml")
    (tmp_path / "theirs.yaml").write_text(EXECUTORCH)
    expected = combine_selective_builders(
        *map(SelectiveBuilder.from_yaml_path, ("ours.yaml", "theirs.yaml"))
    )
    merged = SelectiveBuilder.from_yaml_str(run("merge", "ours.yaml", "theirs.yaml").out)
    assert comparable(merged) == comparable(expected)


def test_a_trace_has_only_what_ran_and_warns_of_the_rest(run):
    whole, printed = (
        yaml.safe_load(run("list", "listed.py:make").out),
        run("trace", "listed.py:make"),
    )
    traced = yaml.safe_load(printed.out)
    assert "aten::sin" in traced["operators"] and "aten::cos" not in traced["operators"]
    assert "Double" not in printed.out and "the false branch of cond at listed.py:5" in printed.err
    np.savez("up.npz", np.ones(3, np.float32))
    np.savez("down.npz", -np.ones(3, np.float32))
    printed = run("trace", "listed.py:make", "--inputs", "up.npz", "--inputs", "down.npz")
    assert yaml.safe_load(printed.out) == whole and "warning" not in printed.err


def test_a_build_folder_has_its_list(tmp_path):
    ingot.build(lambda x: x.relu(), (torch.ones(2),), out=tmp_path, name="gate")
    listed = read_list(tmp_path / "selected_operators.yaml")
    assert (list(listed.operators), listed.debug_info) == (["aten::relu"], {"gate"})


@pytest.mark.parametrize(
    "content",
    [
        "- aten::add.Tensor\n- aten::relu\n",
        "\ufeff# Ours: all of them\r\naten.add.Tensor  # residuals\r\n\r\n# More\r\naten.relu\r\n",
        "torch.ops.aten.add.Tensor, relu",
        "[aten::relu, 'aten::add.Tensor', aten::relu]",
        "aten::relu\raten::add.Tensor".encode("utf-16"),
        "operators:\n  - aten::relu\n  - aten::add.Tensor\n",
        "operators:\n  aten::relu:\n  aten.add.Tensor: {}\n",
    ],
)
def test_names_as_people_type_them(tmp_path, content):
    operators = read(tmp_path, content).operators
    assert sorted(operators) == ["aten::add.Tensor", "aten::relu"]
    assert all(x.is_root_operator and x.include_all_overloads for x in operators.values())


def test_the_default_overload_and_the_older_keys(tmp_path):
    assert not read(tmp_path, "aten.sum.default").operators["aten::sum"].include_all_overloads
    older = read(tmp_path, TRACER)
    assert older.include_all_non_op_selectives and older.kernel_metadata == {}
    assert read(tmp_path, older.text()) == older


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n", "it names none"),
        ("operator:\n  aten::add: {}", "did you mean 'operators'"),
        ("operators:\n  aten::add: {is_root_operator: maybe}", "expected true or false"),
        ("operators: {aten::add: {}}\noperators: {}", "line 2 repeats 'operators'"),
        ("operators: {aten::add: [", "line 1"),
        ("add.Tensor", "could be add::Tensor or aten::add.Tensor"),
        ("- aten::add(Tensor self)", "no operator's name"),
        ("- 7", "no operator's name"),
        (b"PK\x03\x04\xff\xfe", "not UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(ingot.FormatError, match=message):
        read(tmp_path, content)
