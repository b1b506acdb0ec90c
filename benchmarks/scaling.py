"""Times Ingot against itself: dynamic sizes, batches, threads, depth, and many calls."""

import argparse
import json
import mmap
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

import ingot
from benchmarks import machine, timing
from benchmarks.case import Case, as_arrays, make_case
from benchmarks.measure import TOLERANCE
from benchmarks.report import table
from benchmarks.runners import cold_build
from benchmarks.workloads import GROUPS, tokens, untrained

Row = dict[str, Any]
BATCH = 16


def milliseconds(pairs: dict[str, tuple[Case, Any]], rounds: int) -> dict[str, float]:
    calls = {name: partial(model, *case.arrays) for name, (case, model) in pairs.items()}
    for name, (case, _) in pairs.items():
        if not (error := case.error(calls[name]())) < TOLERANCE:
            raise RuntimeError(f"{case.name}, {name}, has a relative error of {error:.1e}")
    return {k: 1e3 * statistics.median(x) for k, x in timing.interleave(calls, rounds).items()}


def sizes(rounds: int) -> list[Row]:
    one = make_case("minilm", machine.cores())
    inputs = tuple(x.repeat(BATCH, 1) for x in one.inputs)
    many = Case("minilm", "", one.threads, one.module, inputs, as_arrays(one.module(*inputs)))
    axes = {0: Dim("batch", min=1, max=BATCH), 1: Dim("length", min=1, max=512)}
    dynamic = ingot.compile(one.module, inputs, dynamic_shapes=((axes, axes),))
    builds = {
        "static": (one, ingot.compile(one.module, one.inputs)),
        "dynamic batch and length": (one, dynamic),
        f"static, batch {BATCH}": (many, ingot.compile(one.module, inputs)),
    }
    found = milliseconds(builds, rounds)
    each = {name: time / len(builds[name][0].inputs[0]) for name, time in found.items()}
    return [{"minilm": k, "ms an item": x, "ratio": x / each["static"]} for k, x in each.items()]


def threads(rounds: int) -> list[Row]:
    rows, counts = [], (1, 2, 4 * machine.cores())
    for name in GROUPS["models"]:
        case = make_case(name, 2)
        with tempfile.TemporaryDirectory() as folder:
            ingot.build(case.module, case.inputs, out=folder)
            models = {f"ms on {n}": (case, ingot.load(folder, threads=n)) for n in counts}
            found = milliseconds(models, rounds)
        rows.append({"Workload": name, **found, "1 over 2": found["ms on 1"] / found["ms on 2"]})
    return rows


def depth(_rounds: int) -> list[Row]:
    rows = []
    for layers in (6, 60):
        settings = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": layers}
        module, inputs = untrained("BertModel", "input_ids", tokens(128), **settings)
        with tempfile.TemporaryDirectory() as folder:
            total, own = cold_build(module.eval(), inputs, Path(folder))
        rows.append({"BERT's layers": layers, "Cold build, s": total, "Ingot's share, s": own})
    return rows


def chain(_rounds: int) -> list[Row]:
    """A constant of its own in each step keeps the kernels apart."""

    def chain_of(count: int) -> Callable[[torch.Tensor], torch.Tensor]:
        def function(x: torch.Tensor) -> torch.Tensor:
            for step in range(count // 5):
                x = (x.T * (1 + step / count)).tanh()
                x = x - x.mean()
            return x

        return function

    rows, x = [], torch.randn(16, 16)
    for count in (2_000, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            total, own = cold_build(chain_of(count), (x,), Path(folder))
            torch.testing.assert_close(
                ingot.load(folder)(x), chain_of(count)(x), rtol=1e-3, atol=1e-3
            )
        rows.append({"Operators": count, "Cold build, s": total, "Ingot's share, s": own})
    return rows


def calls(_rounds: int) -> list[Row]:
    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    case, rows = make_case("policy_mlp", 1), []
    model, fast = ingot.compile(case.module, case.inputs), ingot.jit(case.module, fallback=False)
    for name, call in {
        "Model, on arrays": partial(model, *case.arrays),
        "Model, on tensors": partial(model, *case.inputs),
        "ingot.jit": partial(fast, *case.inputs),
    }.items():
        for count in (10_000, 1_000_000):
            before = resident()
            for _ in range(count):
                call()
        rows.append({"A million calls": name, "Growth, KB": (resident() - before) // 1024})
    return rows


PARTS: dict[str, Callable[[int], list[Row]]] = {
    x.__name__: x for x in (sizes, threads, depth, chain, calls)
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, data = parser.parse_args(arguments), dict[str, Any](machine=machine.describe())
    for part in options.parts:
        with redirect_stdout(sys.stderr), torch.no_grad():
            data[part] = PARTS[part](options.rounds)
        cells = [
            {k: f"{x:.3g}" if isinstance(x, float) else str(x) for k, x in row.items()}
            for row in data[part]
        ]
        print(table(cells), end="\n\n", flush=True)
    if options.json:
        options.json.write_text(json.dumps(data, indent=2) + "\n")


if __name__ == "__main__":
    main()
