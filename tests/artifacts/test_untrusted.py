"""A file whose checksums are right may still lie."""

import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

import ingot
from ingot import api
from ingot.artifacts.file import standalone
from ingot.backends.bytecode import encoding
from ingot.backends.bytecode.encoding import (
    Action,
    FormulaRecord,
    InstructionRecord,
    Need,
    Operation,
    ParameterRecord,
    PlaceRecord,
    Routine,
    StepRecord,
)
from ingot.options import Options
from tests.artifacts import models
from tests.fuzzing import files
from tests.helpers.support import exports_objects
from tests.helpers.sweeps import sampled

MISFIT, MALFORMED = "reaches outside a buffer, or misuses a kernel", "not well formed"


@pytest.fixture(scope="module")
def honest():
    return api.pack_in_memory(api.Request(*models.mlp(), None, Options()), "mlp", len)


def first(items, **changes):
    return (replace(items[0], **changes), *items[1:])


def in_call(entry, at, place):
    places = list(entry.steps[0].places)
    places[at] = place(places[at])
    return {"steps": first(entry.steps, places=tuple(places))}


def in_routine(entry, **changes):
    return {"routines": first(entry.routines, **changes)}


# Each takes the entry point, and the number of a formula whose value is 2^20.
LIES = {
    "a weight past the end": (
        lambda e, big: in_call(e, 1, lambda x: replace(x, start=big)),
        MISFIT,
    ),
    "a write to the weights": (lambda e, big: in_call(e, -1, lambda x: PlaceRecord(1, 0)), MISFIT),
    "a port that is none": (lambda e, big: in_call(e, 0, lambda x: PlaceRecord(9, 0)), MALFORMED),
    "an empty arena": (lambda e, big: {"arena_bytes": 0}, MISFIT),
    "a short parameter": (
        lambda e, big: in_routine(e, parameters=first(e.routines[0].parameters, bytes=0)),
        MISFIT,
    ),
    "another dtype": (
        lambda e, big: in_routine(e, parameters=first(e.routines[0].parameters, dtype=1)),
        MISFIT,
    ),
    "a write to an input": (
        lambda e, big: {
            "steps": (StepRecord(Action.COPY, places=(PlaceRecord(0, 0), PlaceRecord(3, 0))),)
        },
        MISFIT,
    ),
    "a jump to nowhere": (
        lambda e, big: {"steps": (StepRecord(Action.JUMP, target=5),)},
        MALFORMED,
    ),
    "a formula of itself": (
        lambda e, big: {"formulas": (*e.formulas, FormulaRecord(Operation.ADD, big + 1))},
        MALFORMED,
    ),
    "an endless loop": (lambda e, big: {"steps": (StepRecord(Action.JUMP),)}, "IG_MOST_ITERATIONS"),
    "a huge workspace": (
        lambda e, big: {
            "formulas": (*e.formulas, FormulaRecord(Operation.MULTIPLY, big, big)),
            "arena_bytes": big + 1,
        },
        "IG_MOST_WORKSPACE_BYTES",
    ),
}


def write(honest, plan, file):
    artifact = replace(honest.artifact, bytecode=plan)
    standalone.write(artifact, honest.conventions, file, embed=False)
    return file


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [(), ("--generic-only",)])
@pytest.mark.parametrize("lie", LIES)
def test_a_lie_is_refused(honest, runtime, tmp_path, lie, kernels):
    (entry,), (change, message) = honest.assembly.plan.entries, LIES[lie]
    entry = replace(entry, formulas=(*entry.formulas, FormulaRecord(Operation.CONSTANT, 1 << 20)))
    entry = replace(entry, **change(entry, len(entry.formulas) - 1))
    plan = encoding.encode(replace(honest.assembly.plan, entries=(entry,)))
    file = write(honest, plan, tmp_path / "m.ingot")
    with pytest.raises(ingot.IngotError, match=message):
        ingot.load(file, runtime=runtime(":mlp", *kernels))(torch.zeros(3, 20))


def test_a_plan_reads_back_and_is_refused_if_cut(honest, runtime, run, tmp_path):
    plan = honest.artifact.bytecode
    assert encoding.decode(plan) == honest.assembly.plan
    for length in range(0, len(plan), 97):
        file = write(honest, plan[:length], tmp_path / "m.ingot")
        assert "is damaged" in run("inspect", file, status=1)
        with pytest.raises(ingot.FormatError, match="is damaged"):
            ingot.load(file, runtime=runtime(":mlp"))


def test_a_missing_loop_does_not_let_a_size_vary(honest, runtime, tmp_path):
    """It must not stand for the first formula, which could be a counter. Here that is 2^20."""
    plan = honest.assembly.plan
    needs, (entry,) = (*plan.needs, Need("iota", ""), Need("absent", "")), plan.entries
    zero = len(entry.formulas)
    iota = InstructionRecord(
        len(plan.needs), 0, (-len(needs),), (PlaceRecord(encoding.FIRST_PARAMETER, zero),)
    )
    routine = Routine((ParameterRecord(8, 1, zero),), iota, zero, ())
    steps = (StepRecord(Action.CALL, places=(PlaceRecord(encoding.ARENA, zero),)),)
    formulas = (
        FormulaRecord(Operation.CONSTANT, 1 << 20),
        *entry.formulas[1:],
        FormulaRecord(Operation.CONSTANT),
    )
    entry = replace(entry, formulas=formulas, routines=(routine,), steps=steps)
    lie = encoding.encode(replace(plan, needs=needs, entries=(entry,)))
    model = ingot.load(write(honest, lie, tmp_path / "m.ingot"), runtime=runtime(":mlp"))
    assert model(torch.zeros(3, 20)).shape == (3, 32)


def test_inspect_knows_the_limit_on_state(honest, runtime, run, tmp_path):
    plan = encoding.encode(replace(honest.assembly.plan, state_bytes=(1 << 32) + 64))
    file = write(honest, plan, tmp_path / "m.ingot")
    assert "state exceeds" in run("inspect", file, "--runtime", runtime(":mlp"), status=1)
    with pytest.raises(ingot.FormatError, match="exceeds this runtime's limit"):
        ingot.load(file, runtime=runtime(":mlp"))


def test_a_newer_version_is_refused_by_name(honest, runtime, run, tmp_path):
    file = write(honest, honest.artifact.bytecode, tmp_path / "m.ingot")
    file.write_bytes(file.read_bytes()[:8] + b"\7" + file.read_bytes()[9:])
    assert "format version 7" in run("inspect", file, status=1)
    with pytest.raises(ingot.FormatError, match=r"format version 7, but .* up to version 2"):
        ingot.load(file, runtime=runtime(":mlp"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="libFuzzer comes with clang")
@exports_objects
@pytest.mark.parametrize("is_faulty", sampled([False, True], 2))
def test_a_seeded_run_of_libfuzzer_finds_only_a_planted_fault(is_faulty, tmp_path):
    sources = files.write_corpus(tmp_path / "corpus")
    if is_faulty:
        sources["executor.c"] = sources["executor.c"].replace(b"return !points ||", b"return 1 ||")
    command = [files.build(sources, tmp_path, "-O0"), "-runs=30000", "-seed=1", "corpus"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    if is_faulty:
        assert "Sanitizer" in done.stderr
    else:
        assert done.returncode == 0, done.stderr[-3000:]
        assert int(done.stdout.split()[3]) > 1000, done.stdout
