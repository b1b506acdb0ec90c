"""explain, verify and profile."""

import html.parser
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot import pipeline
from ingot.capture import comparison
from ingot.cli.application import execute
from ingot.ir.functions import FUNCTIONS
from ingot.ir.primitives import Pointwise
from ingot.lower.policy import user
from ingot.lower.rule import Rule
from ingot.passes.graph.rewrite import rewrite

HOSTILE = '</pre><script>alert("x")</script>*/\x1b[2J'
BATCH = ({0: Dim("batch", min=1, max=40)},)


class Net(nn.Module):
    def __init__(self, name="middle"):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 24))
        self.layers.add_module(name, nn.Sequential(nn.LayerNorm(24), nn.Softplus()))
        self.head = nn.Bilinear(24, 6, 3)

    def forward(self, x):
        return self.head(self.layers(x), x)


def example():
    return (torch.randn(5, 6, generator=torch.Generator().manual_seed(0)),)


@pytest.fixture
def model_file(tmp_path):
    torch.export.save(
        torch.export.export(Net(), example(), dynamic_shapes=BATCH), tmp_path / "m.pt2"
    )
    return str(tmp_path / "m.pt2")


def test_explain_needs_no_compiler_and_accounts_for_everything(monkeypatch):
    monkeypatch.setenv("CC", "/no/such/compiler")
    report = ingot.explain(Net(), example(), dynamic_shapes=BATCH)
    uses = {x.operator: (x.status, x.detail) for x in report.operators}
    assert uses["aten.linear.default"] == ("kept", "")
    assert uses["aten.bilinear.default"] == ("decomposed", "Ingot's rule (linear_algebra)")
    (entry,) = report.entries
    first, norm = entry.calls[:2]
    assert entry.sizes == {"batch": 5} and first.flops == 5 * 24 * (2 * 6 + 1)
    assert "epilogue" in first.ended and first.layer == "layers.0" and norm.needs == (0,)
    assert norm.operators == ("aten.layer_norm.default", "aten.softplus.default")
    assert (entry.allocations[0].bytes, entry.allocations[0].last_call) == (5 * 24 * 4, 1)
    assert entry.most_alive_bytes <= entry.arena_bytes
    assert {call.kernel for call in entry.calls} == set(report.kernels)
    assert json.loads(json.dumps(report.data()))["entries"][0]["calls"][1]["kernel"] in str(report)


def test_explain_shows_what_is_left_to_pytorch():
    report = ingot.explain(
        lambda x: (torch.linalg.eig(x.sin())[1].real * 2).cumsum(0), (torch.ones(4, 4),)
    )
    assert (report.operators[0].operator, report.operators[0].status) == (
        "aten.linalg_eig.default",
        "left to PyTorch",
    )
    assert "eig(x.sin())" in str(report) and "A build would fail" in str(report)
    assert [x.calls[0].operators[0] for x in report.entries] == [
        "aten.sin.default",
        "aten.mul.Tensor",
    ]


def test_names_from_a_model_stay_text():
    class Page(html.parser.HTMLParser):
        text = ""

        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "link", "img", "iframe")
            assert all(
                key != "src" and (key != "href" or value[0] == "#") for key, value in attributes
            )

        def handle_data(self, data):
            self.text += data

    report, page = ingot.explain(Net(HOSTILE), example()), Page()
    page.feed(report.html())
    assert HOSTILE in page.text and "\x1b" not in str(report)
    trace = json.loads(json.dumps(ingot.profile(Net(HOSTILE), example()).trace()))
    assert any(HOSTILE in event["args"].get("layer", "") for event in trace["traceEvents"])


@pytest.mark.filterwarnings("ignore:the model is in training mode")
def test_verify_covers_the_range_and_leaves_state_alone():
    module = nn.Sequential(Net(), nn.BatchNorm1d(3))
    shapes = ({0: Dim("batch", min=2, max=40)},)
    report = ingot.verify(module, example(), dynamic_shapes=shapes, inputs=[(torch.randn(7, 6),)])
    assert report.passed and [x.sizes["batch"] for x in report.comparisons] == [7, 5, 2, 3, 21, 40]
    assert all(0 < x.compiled_error < x.limit for x in report.comparisons)
    assert module[1].num_batches_tracked == 0
    assert 1e-3 < report.sensitive_layers[0].int8 < 0.1


def test_the_layer_that_loses_most_comes_first():
    module = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6))
    with torch.no_grad():  # An outlier takes the whole range of int8 from the next layer's input.
        module[0].bias[0], module[1].weight[:, 0] = 500, 0
    assert ingot.verify(module, example()).sensitive_layers[0].layer == "1"


@pytest.mark.slow
def test_a_fault_in_the_c_is_traced_to_its_layer_and_reproduced(
    model_file, tmp_path, monkeypatch, capsys
):
    compiler = tmp_path / "cc"
    compiler.write_text(
        '#!/bin/sh\nsed -i "s/ig_log1p_/ig_tanh_/" kernels*.c 2>/dev/null\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    assert execute(["verify", model_file]) == 0
    sound = dict(os.environ)
    monkeypatch.setenv("CC", str(compiler))
    capsys.readouterr()
    assert execute(["verify", model_file, "-o", str(tmp_path / "out"), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["divergence"]
    assert "kernel's C" in found["cause"] and "aten.softplus.default" in found["operators"]
    assert found["layer"] == "layers.middle.1" and "self.layers(x)" in found["line"]
    part = torch.export.load(tmp_path / "out" / "mismatch.pt2")
    assert "softplus" in str(part.graph) and "aten.linear" not in str(part.graph)
    runs = [subprocess.Popen([sys.executable, found["script"]], env=x) for x in (os.environ, sound)]
    assert [run.wait() for run in runs] == [1, 0]


def test_a_wrong_rule_is_named(monkeypatch, tmp_path):
    rules = {
        torch.ops.aten.softplus.default: Rule(lambda x, *_: x.relu(), "user", "user", "rules.py:3")
    }
    monkeypatch.setattr(user, "user_rules", lambda: rules)
    found = ingot.verify(Net(), example(), out=tmp_path).divergence
    assert found.cause == "the decomposition of aten.softplus.default is wrong; it is at rules.py:3"
    assert found.layer == "layers.middle.1" and "softplus" in found.kernel


def test_a_wrong_pass_is_named(monkeypatch, tmp_path):
    def swap_sines(program):
        def rule(builder, node, op, inputs):
            return (
                [builder.pointwise("cos", *inputs)] if op == Pointwise(FUNCTIONS["sin"]) else None
            )

        return program.transform(lambda graph: rewrite(graph, rule))

    monkeypatch.setitem(vars(pipeline.CPU), "passes", (swap_sines, *pipeline.CPU.passes))
    assert "pass swap-sines" in ingot.verify(torch.sin, example(), out=tmp_path).divergence.cause


@pytest.mark.filterwarnings("ignore:precision=")
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_trace_that_differs_from_eager_is_found(precision, monkeypatch):
    def special(x):
        return x * 2 if str(x.shape[0]) == "1" else x + 1

    monkeypatch.setattr(comparison, "sizes_unlike_eager", lambda *_: [])
    shapes = ({0: Dim.DYNAMIC},)
    report = ingot.verify(special, example(), dynamic_shapes=shapes, precision=precision)
    assert not report and "traced it" in report.divergence.cause
    assert [x.sizes for x in report.comparisons if x.problem] == [{"x_dim0": 1}]


def test_verify_does_not_pass_what_it_could_not_compare():
    with pytest.raises(ingot.InputError, match="nothing was compared"):
        ingot.verify(lambda x, at: x[at], (torch.ones(3), torch.tensor([7])))


def test_inputs_may_be_arrays_in_any_order_but_must_hold_numbers():
    backward = np.arange(30, dtype=">f4").reshape(5, 6)[::-1]
    assert ingot.verify(torch.sin, example(), inputs=[(backward,)])
    with pytest.raises(ingot.InputError, match="expected numbers"):
        ingot.verify(torch.sin, example(), inputs=[(np.array(["text"]),)])


def test_profile_counts_each_call_of_a_loop():
    report = ingot.profile(nn.GRU(3, 8), (torch.randn(11, 1, 3),), threads=1)
    (entry,) = report.entries
    assert {x.calls for x in entry.kernels} == {1, 11}
    assert len(entry.events) == sum(x.calls for x in entry.kernels)
    assert all(
        a.start + a.seconds <= b.start + 1e-12
        for a, b in zip(entry.events, entry.events[1:], strict=False)
    )
    assert entry.kernel_seconds == pytest.approx(sum(x.seconds for x in entry.kernels))
    assert max(x.gflops_per_second for x in entry.kernels) > 0 and "GB/s" in str(report)


def test_an_ordinary_build_has_no_profiler(tmp_path):
    ingot.build(torch.sin, example(), out=tmp_path)
    assert b"observe" not in (tmp_path / "libmodel.a").read_bytes()


def test_compiled_graphs_show_in_torchs_profiler():
    x = example()[0].requires_grad_()
    model, fast = (
        ingot.compile({"wave": torch.sin}, {"wave": (x,)}),
        ingot.jit(torch.sin, fallback=False),
    )
    fast(x)
    with torch.profiler.profile() as profiler:
        model(x), fast(x).sum().backward()
    names = {event.name for event in profiler.events()}
    assert {"ingot::wave", "ingot::forward", "ingot::backward"} <= names


def test_the_commands_write_their_files(model_file, tmp_path, capsys):
    page, trace, inputs = (str(tmp_path / name) for name in ("m.html", "trace.json", "x.npz"))
    np.savez(inputs, x=np.ones((9, 6), np.float32))
    assert execute(["explain", model_file, "--html", page]) == 0
    assert (
        "its fusion ends because" in capsys.readouterr().out
        and "<svg" in (tmp_path / "m.html").read_text()
    )
    assert execute(["profile", model_file, "--inputs", inputs, "--trace", trace, "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["entries"][0]["sizes"].values()) == [9]
    assert {x["ph"] for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]} == {
        "M",
        "X",
    }
    np.savez(inputs, x=np.ones((99, 6), np.float32))
    assert execute(["verify", model_file, "--inputs", inputs]) == 1
    assert "size 99" in capsys.readouterr().err


def test_the_cache_is_shown_bounded_and_cleared(tmp_path, monkeypatch, capsys):
    def shown(*arguments):
        assert execute(["cache", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("INGOT_CACHE_MB", "1")
    (tmp_path / "objects").mkdir()
    (tmp_path / "objects" / ("0" * 64)).write_bytes(bytes(10**6))
    (tmp_path / "objects" / "notes.txt").write_text("mine")
    ingot.compile(torch.sin, example())
    assert shown()["entries"] > 1 and shown()["bytes"] < shown()["limit"] == 10**6
    assert shown("clear")["entries"] == 0 and os.listdir(tmp_path / "objects") == ["notes.txt"]
