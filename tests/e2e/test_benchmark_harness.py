"""The benchmark times only right answers, and works out its ratios correctly."""

import json

import numpy as np
import pytest
import torch

from benchmarks import artifacts, instructions, kernels, machine, report, run
from benchmarks.case import make_case
from benchmarks.measure import Limit, Outcome, Result, set_up
from benchmarks.runners import Runner


@pytest.fixture
def case():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield make_case("lstm_cell", 1)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("spoil", "accepted"),
    [
        (lambda hidden, cell: (hidden, cell * 1.00001), True),
        (lambda hidden, cell: (hidden, cell * 1.001), False),
        (lambda hidden, cell: (hidden, cell * np.nan), False),
        (lambda hidden, cell: (hidden, cell[None]), False),
        (lambda hidden, cell: hidden, False),
        (lambda hidden, cell: 1 / 0, False),
    ],
)
def test_only_right_answers_are_timed(case, spoil, accepted):
    outcome, call = set_up(case, "tool", lambda _: Runner({"call": lambda: spoil(*case.expected)}))
    assert (call is not None, outcome.failure is None) == (accepted, accepted)


@pytest.mark.parametrize(
    ("holds", "described", "accepted"),
    [
        (False, ["jit_avx2_f32", "brgemm_avx512_f32"], True),
        (False, "AVX2", False),
        (False, ["SSE3", "OPENMP"], False),
        (True, "AVX2", True),
        (True, "AVX512", False),
    ],
)
def test_a_peer_with_other_instructions_is_not_timed(case, holds, described, accepted, monkeypatch):
    monkeypatch.setattr(machine, "instruction_sets", lambda: "sse2 avx2 avx512f")
    for name, value in instructions.avx2_environment().items() if holds else ():
        monkeypatch.setenv(name, value)
    runner = Runner({"call": lambda: case.expected}, instructions=instructions.widest_in(described))
    assert (set_up(case, "tool", lambda _: runner)[1] is not None) == accepted
    assert "onnxruntime" not in run.parse(["--avx2"]).peers


def test_work_is_counted(case):
    assert case.flops() == 2 * 2 * 64 * 128 * 512
    assert case.bytes_touched() == 4 * (2 * 129 * 512 + 5 * 64 * 128)


def test_an_artifact_is_made_again_only_for_other_weights(case, tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "CACHE", tmp_path)
    with pytest.raises(ZeroDivisionError):
        artifacts.cached(case, "model.txt", lambda path: path.write_text("half") / 0)

    def fetch(text):
        made = artifacts.cached(case, "model.txt", lambda path: path.write_text(text))
        return made.path.read_text()

    assert [fetch("first"), fetch("second")] == ["first", "first"]
    case.module.from_input.bias[0] += 1
    assert fetch("third") == "third"


def test_the_report_compares_with_the_fastest_peer_that_was_right():
    facts = {"build_seconds": 1.0, "own_build_seconds": 0.5, "library_bytes": 30_000, "needs": []}
    outcomes = {
        "eager": Outcome(0.012),
        "onnxruntime": Outcome(0.006),
        "openvino": Outcome(failure="relative error 1.0e-02"),
        "ingot": Outcome(0.004, error=1e-7, facts=facts),
    }
    results = [Result("net", "models", 2, outcomes, Limit(10**8, 10**6, 1e11, 1e10))]
    about = {"cpu": "CPU", "cores": 2, "instructions": "AVX2", "compiler": "cc", "versions": {}}
    text = report.as_markdown(results, about)
    assert "| net | 2 | 12 | 6 | failed | **4** | 1.50x |" in text
    assert "OpenVINO failed on net: relative error" in text
    data = json.loads(json.dumps(report.as_data(results, about)))
    assert data["workloads"]["net"]["share_of_limit"]["ingot"] == pytest.approx(0.25)


def test_groups_expand_and_unknown_names_are_refused(capsys):
    assert run.parse(["box_iou", "fusion"]).names == ["box_iou", "lstm_cell", "norm_gelu"]
    with pytest.raises(SystemExit, match="2"):
        run.parse(["box"])
    assert "no workload or group is called box; choose from" in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_of_kernels_builds_and_runs(capfd):
    assert kernels.main(["packed 1x32x96"]) == 0
    assert "GFLOP/s" in capfd.readouterr().out
