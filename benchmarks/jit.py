"""Times the JIT against eager and Inductor: first calls, the cost of a call, and training steps."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import machine, timing
from benchmarks.measure import TOLERANCE
from benchmarks.report import table
from benchmarks.workloads import GROUPS, WORKLOADS

Row = dict[str, Any]


def _jit(module: nn.Module) -> Any:
    import ingot

    return ingot.jit(module, fallback=False)


PEERS: dict[str, Callable[[nn.Module], Any]] = {
    "eager": lambda module: module,
    "Inductor": lambda module: torch.compile(module, dynamic=False),
}
OURS: dict[str, Callable[[nn.Module], Any]] = {
    "Ingot under torch.compile": lambda module: torch.compile(
        module, backend="ingot", dynamic=False, options={"fallback": False}
    ),
    "ingot.jit": _jit,
}
COMPILERS = PEERS | OURS


def flat(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def first_call(compiler: str, name: str) -> None:
    """Runs in a process of its own. `ingot.jit` has then also compiled, after its eager run."""
    module, inputs = WORKLOADS[name]()
    start = time.perf_counter()
    with torch.no_grad():
        COMPILERS[compiler](module)(*inputs)
    print(time.perf_counter() - start)


def first_calls(name: str) -> Row:
    row: Row = {}
    for compiler in [x for x in COMPILERS if x != "eager"]:
        with tempfile.TemporaryDirectory() as empty:
            # Inductor keeps precompiled headers under the folder for temporary files.
            caches = dict.fromkeys(("INGOT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), empty)
            program = f"from benchmarks.jit import first_call; first_call({compiler!r}, {name!r})"
            printed = subprocess.check_output(
                [sys.executable, "-c", program], env=os.environ | caches
            )
            row[compiler] = float(printed.split()[-1])
    return row


def interleaved(calls: dict[str, Callable[[], Any]], rounds: int) -> Row:
    """Milliseconds, once each call has been seen to give eager's results."""
    expected = torch.cat([x.flatten() for x in flat(calls["eager"]())])
    for compiler, call in calls.items():
        call()
        error = (torch.cat([x.flatten() for x in flat(call())]) - expected).norm() / expected.norm()
        if not error < TOLERANCE:
            raise RuntimeError(f"{compiler} has a relative error of {error:.1e}")
    return {k: 1e3 * statistics.median(x) for k, x in timing.interleave(calls, rounds).items()}


@torch.no_grad()
def inference(name: str, rounds: int) -> Row:
    module, inputs = WORKLOADS[name]()
    compiled = {compiler: wrap(module) for compiler, wrap in COMPILERS.items()}
    return interleaved({k: lambda run=run: run(*inputs) for k, run in compiled.items()}, rounds)


def training(name: str, rounds: int) -> Row:
    """Forward, the sum of the outputs, and backward to every input and parameter."""
    module, inputs = WORKLOADS[name]()
    leaves = [*(x.requires_grad_() for x in inputs if x.is_floating_point()), *module.parameters()]

    def step(run: Callable[..., Any]) -> list[Tensor]:
        loss = sum(output.sum() for output in flat(run(*inputs)))
        return [x for x in torch.autograd.grad(loss, leaves, allow_unused=True) if x is not None]

    compiled = {compiler: wrap(module) for compiler, wrap in COMPILERS.items()}
    return interleaved({k: lambda run=run: step(run) for k, run in compiled.items()}, rounds)


PARTS: dict[str, tuple[str, list[str], Callable[[str, int], Row]]] = {
    "first": (
        "Seconds for a first call, with empty caches.",
        ["minilm"],
        lambda name, _: first_calls(name),
    ),
    "call": ("Milliseconds a call, on one thread.", GROUPS["small"][::2], inference),
    "training": ("Milliseconds a training step.", [*GROUPS["fusion"], "minilm"], training),
}


def as_markdown(caption: str, rows: dict[str, Row]) -> str:
    def cells(name: str, row: Row) -> dict[str, str]:
        best = min(row[peer] for peer in PEERS if peer in row)
        ours = {k: f"{row[k]:.4g} ({best / row[k]:.2f}x)" for k in OURS}
        return {"Workload": name} | {k: f"{x:.4g}" for k, x in row.items()} | ours

    listing = table([cells(name, row) for name, row in rows.items()])
    return f"{caption} In brackets is the faster peer's time over Ingot's.\n\n{listing}\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.jit", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, data = parser.parse_args(arguments), {"machine": machine.describe()}
    for part in options.parts:
        caption, names, measure = PARTS[part]
        torch.set_num_threads(1 if part == "call" else machine.cores())
        with redirect_stdout(sys.stderr):
            data[part] = {name: measure(name, options.rounds) for name in options.only or names}
        print(as_markdown(caption, data[part]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(data, indent=2) + "\n")


if __name__ == "__main__":
    main()
