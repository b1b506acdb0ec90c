"""Times the fusion workloads on a GPU against eager and Inductor, at sizes that fill the device."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workloads import BoxIou, LstmCell, NormGelu

TOLERANCE = 1e-4
CALLS_IN_A_TURN = 20
PEERS = ("eager", "Inductor")


def _jit(module: nn.Module) -> Any:
    import ingot

    return ingot.jit(module, fallback=False)


def _backend(module: nn.Module) -> Any:
    from ingot._jit.backend import compile_graph  # It need not be installed.

    return torch.compile(module, backend=compile_graph, dynamic=False, options={"fallback": False})


COMPILERS: dict[str, Callable[[nn.Module], Any]] = {
    "eager": lambda module: module,
    "Inductor": lambda module: torch.compile(module, dynamic=False),
    "Ingot under torch.compile": _backend,
    "ingot.jit": _jit,
}


def _boxes(count: int) -> Tensor:
    low = torch.rand(count, 2)
    return torch.cat([low, low + torch.rand(count, 2)], 1)


WORKLOADS: dict[str, Callable[[int], tuple[nn.Module, list[Tensor]]]] = {
    "lstm_cell": lambda n: (LstmCell(), [torch.randn(8 * n, 128) for _ in range(3)]),
    "box_iou": lambda n: (BoxIou(), [_boxes(n), _boxes(n)]),
    "norm_gelu": lambda n: (NormGelu(), [torch.randn(8 * n, 768) for _ in range(2)]),
}


def made(name: str, size: int, device: str) -> tuple[nn.Module, list[Tensor]]:
    torch.manual_seed(0)
    with torch.device(device):
        return WORKLOADS[name](size)


def flat(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def milliseconds(calls: dict[str, Callable[[], Any]], rounds: int, device: str) -> dict[str, float]:
    """Calls are queued without a wait in between, as a program would, and turns are interleaved."""
    wait, turns = torch.get_device_module(device).synchronize, {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            wait()
            start = time.perf_counter()
            for _ in range(CALLS_IN_A_TURN):
                call()
            wait()
            turns[name].append((time.perf_counter() - start) * 1e3 / CALLS_IN_A_TURN)
    return {name: statistics.median(found) for name, found in turns.items()}


def checked(calls: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    expected = flat(calls["eager"]())
    for name, call in calls.items():
        call()
        for actual, wanted in zip(flat(call()), expected, strict=True):
            if not (error := (actual - wanted).norm() / wanted.norm()) < TOLERANCE:
                raise RuntimeError(f"{name} has a relative error of {error:.1e}")
    return calls


@torch.no_grad()
def forward(name: str, size: int, rounds: int, device: str) -> dict[str, float]:
    """The copy moves as many bytes as the inputs and the outputs hold."""
    module, inputs = made(name, size, device)
    compiled = {key: wrap(module) for key, wrap in COMPILERS.items()}
    calls = checked({key: lambda run=run: run(*inputs) for key, run in compiled.items()})
    traffic = sum(x.nbytes for x in (*inputs, *flat(module(*inputs))))
    source, target = (torch.rand(traffic // 8, device=device) for _ in range(2))
    found = milliseconds(calls | {"copy": lambda: target.copy_(source)}, rounds, device)
    return found | {"copy, GB/s": traffic / found["copy"] / 1e6}


def training(name: str, size: int, rounds: int, device: str) -> dict[str, float]:
    module, inputs = made(name, size, device)
    leaves = [*(x.requires_grad_() for x in inputs), *module.parameters()]

    def step(run: Callable[..., Any]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(sum(output.sum() for output in flat(run(*inputs))), leaves)

    compiled = {key: wrap(module) for key, wrap in COMPILERS.items()}
    calls = {key: lambda run=run: step(run) for key, run in compiled.items()}
    return milliseconds(checked(calls), rounds, device)


@torch.no_grad()
def first_call(compiler: str, size: int, device: str) -> None:
    """Runs in a process of its own, once the device has started."""
    module, inputs = made("norm_gelu", size, device)
    flat(module(*inputs))[0].sum().item()
    start = time.perf_counter()
    flat(COMPILERS[compiler](module)(*inputs))[0].sum().item()
    print(time.perf_counter() - start)


def first_calls(size: int, device: str) -> dict[str, float]:
    found = {}
    for compiler in list(COMPILERS)[1:]:
        with tempfile.TemporaryDirectory() as empty:
            names = (
                "INGOT_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_CACHE_PATH TMPDIR"
            )
            program = f"import benchmarks.gpu as b; b.first_call({compiler!r}, {size}, {device!r})"
            variables = os.environ | dict.fromkeys(names.split(), empty)
            printed = subprocess.check_output([sys.executable, "-c", program], env=variables)
            found[compiler] = float(printed.split()[-1])
    return found


def show(caption: str, row: dict[str, float]) -> None:
    def cell(name: str) -> str:
        is_ours = name in COMPILERS and name not in PEERS
        ratio = f" ({row['Inductor'] / row[name]:.2f}x Inductor" if is_ours else ""
        share = f", {row['copy'] / row[name]:.0%} of a copy's bandwidth" if "copy" in row else ""
        return f"  {name}: {row[name]:.4g}" + (f"{ratio}{share})" if is_ours else "")

    print(caption, *map(cell, row), sep="\n", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="boxes, and an eighth of the rows")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, data = parser.parse_args(arguments), {}
    size, device = options.size, options.device
    print(torch.cuda.get_device_name(device) if device != "cpu" else "CPU", torch.__version__)
    for name in WORKLOADS:
        for measure in (forward, training):
            caption = f"{name}, {measure.__name__}, ms"
            show(caption, data.setdefault(caption, measure(name, size, options.rounds, device)))
    caption = "norm_gelu, first call with empty caches, s"
    show(caption, data.setdefault(caption, first_calls(size, device)))
    if options.json:
        options.json.write_text(json.dumps(data, indent=2) + "\n")


if __name__ == "__main__":
    main()
