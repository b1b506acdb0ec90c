"""Times whole training steps with AdamW, against eager and Inductor, and compares their losses."""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import machine, timing
from benchmarks.report import table
from benchmarks.workloads import WORKLOADS

Problem = tuple[nn.Module, Callable[..., Tensor], Callable[[], tuple[Tensor, ...]], float]
"""A module, its loss, a source of batches, and a learning rate."""

STEPS = 200


def perceptron(*widths: int) -> nn.Module:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), nn.Tanh())][:-1])


def small_mlp() -> Problem:
    net, teacher = perceptron(16, 64, 64, 4), torch.randn(16, 4)

    def batch() -> tuple[Tensor, ...]:
        return (x := torch.randn(32, 16)), (x @ teacher).sin()

    return net, lambda x, y: functional.mse_loss(net(x), y), batch, 1e-3


def physics_informed() -> Problem:
    """Burgers' equation, at 256 points."""
    net = perceptron(2, 32, 32, 32, 1)

    def loss(points: Tensor) -> Tensor:
        u = net(points := points.detach().requires_grad_())[:, 0]
        (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (bends,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
        residual = slopes[:, 1] + u * slopes[:, 0] - 0.01 * bends[:, 0]
        start = net(points.detach() * torch.tensor([1.0, 0]))[:, 0]
        return residual.square().mean() + (start + (torch.pi * points[:, 0]).sin()).square().mean()

    return net, loss, lambda: (torch.rand(256, 2) * 2 - 1,), 1e-3


def small_transformer() -> Problem:
    """It learns to shift 8 sequences of 32 tokens."""
    layer = nn.TransformerEncoderLayer(64, 4, 256, 0, "gelu", batch_first=True)
    net = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 100))

    def loss(tokens: Tensor) -> Tensor:
        return functional.cross_entropy(net(tokens).flatten(0, 1), (tokens.flatten() + 1) % 100)

    return net, loss, lambda: (torch.randint(100, (8, 32)),), 1e-3


def minilm() -> Problem:
    net, (tokens, mask) = WORKLOADS["minilm"]()
    target = torch.randn(384)

    def loss(tokens: Tensor) -> Tensor:
        return (net(tokens, mask).mean(1)[0] - target).square().mean()

    return net, loss, lambda: (torch.randint_like(tokens, 1000, 30000),), 2e-5


PROBLEMS = {x.__name__: x for x in (small_mlp, physics_informed, small_transformer, minilm)}
RUNNERS = "eager", "eager, fused AdamW", "Inductor", "ingot.jit"


def trainer(name: str, runner: str) -> tuple[Callable[..., Tensor], Callable[[], Any]]:
    """Returns a step and its batches. Inductor compiles the loss and the optimizer's step."""
    torch.manual_seed(0)
    net, loss, batch, rate = PROBLEMS[name]()
    weights = list(net.parameters())
    optimizer = torch.optim.AdamW(weights, rate, fused=runner.endswith("AdamW") or None)

    def update() -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    if runner == "Inductor":
        update = torch.compile(update)
        # It cannot differentiate twice.
        loss = loss if name == "physics_informed" else torch.compile(loss)

    def step(*inputs: Tensor) -> Tensor:
        optimizer.zero_grad()
        (found := loss(*inputs)).backward()
        update()
        return found.detach()

    if runner == "ingot.jit":
        import ingot

        return ingot.jit(step, fallback=False), batch
    return step, batch


def print_peak(name: str, runner: str) -> None:
    """Runs in a process of its own. The peak is that of the steps after the second."""
    step, batch = trainer(name, runner)
    for count in range(8):
        if count == 2:
            Path("/proc/self/clear_refs").write_text("5")
        step(*batch())
    print(Path("/proc/self/status").read_text())


def built_peak_megabytes(name: str) -> float:
    """That of a process without PyTorch, which trains with a build of the step."""
    import ingot

    step, batch = trainer(name, RUNNERS[0])
    step(*(inputs := batch()))
    with tempfile.TemporaryDirectory() as folder:
        ingot.build(step, inputs, out=f"{folder}/step")
        np.savez(f"{folder}/inputs.npz", *inputs)
        return _reported_megabytes(
            """if True:
            import ingot, numpy
            step, inputs = ingot.load("step"), list(numpy.load("inputs.npz").values())
            for _ in range(8):
                step(*inputs)
            print(open("/proc/self/status").read())""",
            folder,
        )


def _reported_megabytes(program: str, folder: str | None = None) -> float:
    status = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def peak_megabytes(name: str, runner: str) -> float:
    program = f"from benchmarks.training import print_peak; print_peak({name!r}, {runner!r})"
    return _reported_megabytes(program)


def measure(name: str, runners: list[str], rounds: int) -> dict[str, str]:
    steps, losses = {}, {}
    for runner in runners:
        steps[runner], batch = trainer(name, runner)
        count = STEPS if runner in (RUNNERS[0], RUNNERS[-1]) else 3
        losses[runner] = torch.stack([steps[runner](*batch()) for _ in range(count)])
    inputs = batch()
    calls = {runner: lambda step=step: step(*inputs) for runner, step in steps.items()}
    times = {k: 1e3 * statistics.median(x) for k, x in timing.interleave(calls, rounds).items()}
    *peers, ours = times.values()
    apart = (losses[RUNNERS[-1]] / losses[RUNNERS[0]] - 1).abs().max()
    return {
        "Step": name,
        **{runner: f"{time:.4g}" for runner, time in times.items()},
        "Speed-up": f"{min(peers) / ours:.2f}x",
        "Losses apart": f"{apart:.0e}",
        "Peak, MB: eager": f"{peak_megabytes(name, RUNNERS[0]):.0f}",
        "Peak: ingot.jit": f"{peak_megabytes(name, RUNNERS[-1]):.0f}",
        "Peak: a build": f"{built_peak_megabytes(name):.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(machine.cores())
    print(table([measure(name, list(RUNNERS), options.rounds) for name in options.only]))


if __name__ == "__main__":
    main()
