"""The memory plan, the verifiers, and the text of each stage."""

import dataclasses
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot.dump import Dump
from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import Graph, InvalidIRError, TensorType, Weight
from ingot.ir.hot import Conv, Window
from ingot.ir.loops import Memory, Store, Temp
from ingot.ir.loops.verify import verify_loops
from ingot.ir.plan import Region, Repeat
from ingot.ir.program import Entry, Program, Signature
from ingot.ir.verify import verify_graph
from ingot.ir.verify_plan import verify_plan
from ingot.pipeline import compile_program, make_plan
from tests.fuzzing import graphs
from tests.helpers.paths import ROOT
from tests.helpers.support import checked_plan, import_source


def peak_alive(plan, measure=sizes.typical):
    lifetimes, buffers = plan.procedures[0].lifetimes(), plan.arenas[0].offsets
    moments = {moment for span in lifetimes.values() for moment in span}
    return max(sum(measure(b.type.nbytes) for b in buffers if t in lifetimes[b]) for t in moments)


def encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).eval()


@pytest.mark.slow
def test_the_arena_is_tight_at_every_size():
    batch, length = Dim("batch", min=1, max=8), Dim("length", min=1, max=300)
    plan = checked_plan(
        encoder(),
        (torch.randn(2, 9, 64),),
        dynamic_shapes=({0: batch, 1: length},),
        other_inputs=[(torch.randn(*shape, 64),) for shape in [(1, 1), (8, 300), (3, 17)]],
    )
    for point in (
        {"batch": 1, "length": 1},
        {"batch": 8, "length": 300},
        {"batch": 3, "length": 7},
    ):

        def measure(size, point=point):
            return sizes.evaluate(size, lambda symbol: point[symbol.name])

        assert 0 < measure(plan.arenas[0].size) <= 1.2 * peak_alive(plan, measure)


def test_the_verifier_finds_overlaps_and_misordered_steps():
    plan = make_plan(import_source(encoder(), (torch.randn(1, 9, 64),)).program, Dump())
    heaped = Region(dict.fromkeys(plan.arenas[0].offsets, 0), plan.arenas[0].size)
    with pytest.raises(InvalidIRError, match="overlap"):
        verify_plan(dataclasses.replace(plan, arenas=(heaped,)))
    backward = dataclasses.replace(plan.procedures[0], steps=plan.procedures[0].steps[::-1])
    with pytest.raises(InvalidIRError, match="before it is written"):
        verify_plan(dataclasses.replace(plan, procedures=(backward,)))


def test_the_verifier_finds_an_output_that_is_not_row_major():
    plan = make_plan(import_source(torch.neg, (torch.randn(3, 4),)).program, Dump())
    (kernel,) = plan.kernels
    kernel.orders[kernel.body.results[0]] = (1, 0)
    with pytest.raises(InvalidIRError, match="another order"):
        verify_plan(plan)


def test_the_graph_and_loop_verifiers_find_faults():
    builder = Builder()
    x = builder.param(TensorType(DType.float32, (4,)))
    good = builder.finish([builder.pointwise("exp", builder.pointwise("neg", x))])
    verify_graph(good, set())
    with pytest.raises(InvalidIRError, match="not yet defined"):
        verify_graph(Graph(good.params, good.nodes[::-1], good.results), set())
    with pytest.raises(InvalidIRError, match="outside an axis"):
        verify_graph(builder.finish([builder.select(x, 0, 4)]), set())
    memory = Memory("out0", DType.float32)
    with pytest.raises(InvalidIRError, match="t0 is not defined"):
        verify_loops((Store(memory, 0, Temp("t0", DType.float32)),), {memory})


def test_retraining_changes_neither_code_nor_hash():
    def compiled(fill):
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.PReLU()).eval()
        for parameter in model.parameters():
            fill(parameter)
        program = import_source(model, (torch.randn(1, 2, 9),)).program
        artifact = compile_program(program, dump=None, progress=lambda _: None)
        return artifact.sources, artifact.plan_hash

    assert compiled(nn.init.normal_) == compiled(nn.init.zeros_) == compiled(nn.init.ones_)


@pytest.mark.sweep
def test_the_c_is_the_same_in_every_process():
    script = (
        "import hashlib, tests.fuzzing.graphs as r\n"
        "programs = [r.random_program(n)[1] for n in range(25)]\n"
        "made = [r.compile_program(p, dump=None, progress=len, schemas={}) for p in programs]\n"
        "parts = [(a.sources, a.plan_hash, a.bytecode) for a in made]\n"
        "print(hashlib.sha256(repr(parts).encode()).hexdigest())"
    )
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(digests) == 1


@pytest.mark.slow
def test_a_dump_has_every_stage_and_rebuilds(tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)).eval()
    ingot.compile(model, (torch.randn(1, 2, 9),), dump=tmp_path)
    stages = {file.stem[3:]: file.read_text() for file in tmp_path.glob("*.txt")}
    assert {"aten", "graph", "fold-batch-norm", "prepack-weights", "plan", "loops"} <= set(stages)
    assert "= conv(" in stages["graph"]
    assert "in lanes(" in stages["loops"]
    subprocess.run(["sh", "build.sh"], cwd=tmp_path, check=True)
    assert (tmp_path / "libmodel.so").exists()


def test_a_scale_in_a_loop_does_not_draw_a_convolution_into_it():
    builder = Builder()
    image = builder.param(TensorType(DType.float32, (1, 9, 4)))
    filters, scale = (
        builder.constant(Weight("w", DType.float32, np.ones(shape, np.float32)))
        for shape in [(1, 12, 4), (4,)]
    )
    once = builder.apply(Conv((Window(3),)), image, filters)
    graph = builder.finish(builder.loop(5, [], lambda b, *_: [b.pointwise("mul", once, scale)]))
    plan = make_plan(Program((Entry(Signature("forward", ("x",), ("y",)), graph),)), Dump())
    convolution, loop = plan.procedures[0].steps
    assert convolution.kernel.hot_node and isinstance(loop, Repeat)


@pytest.mark.slow
def test_a_long_chain_needs_no_deep_recursion():
    builder = Builder()
    value = builder.param(TensorType(DType.float32, (6, 4)))
    for step in range(1500):
        value = builder.reshape(builder.permute(value, (1, 0)), (6, 4)) if step % 50 == 0 else value
        value = builder.pointwise("add", value, 1.0)
    program = Program((Entry(Signature("forward", ("x",), ("y",)), builder.finish([value])),))
    model = graphs.compiled(program)
    np.testing.assert_array_equal(model(np.zeros((6, 4), np.float32))[0], np.full((6, 4), 1500))


def test_text_from_the_model_stays_text(tmp_path):
    source = tmp_path / "hostile.py"
    source.write_text('def f(t, i):\n    return t[i] + 1  # */ "??/ \\\\ /* é %s \\\n')
    function = runpy.run_path(str(source))["f"]
    model = ingot.compile(function, (torch.ones(3), torch.tensor([1])))
    assert model(torch.ones(3), torch.tensor([2])).tolist() == [2]
    with pytest.raises(ingot.InputError, match=re.escape('*/ "??/')):
        model(torch.ones(3), torch.tensor([3]))


def test_a_dynamic_size_may_be_named_like_a_variable_of_the_c():
    names = ("row", "rows", "column", "columns", "stride")
    checked_plan(
        nn.Linear(8, 20),
        (torch.randn(2, 3, 4, 5, 6, 8),),
        dynamic_shapes=({axis: Dim(name) for axis, name in enumerate(names)},),
        other_inputs=[(torch.randn(3, 2, 5, 2, 7, 8),)],
    )
