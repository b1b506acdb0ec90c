"""Random stacks of layers, large enough for chains, planar convolution and Winograd's method.

Each is also calibrated to int8, and half of them are compiled for a lesser CPU.

Usage: python -m tests.fuzzing.networks FIRST_SEED LAST_SEED
"""

import os
import random
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from ingot import in_process
from ingot.pipeline import compile_program
from tests.helpers import quantization
from tests.helpers.runtimes import executed
from tests.helpers.support import import_source

CHANNELS = [1, 3, 8, 12, 16, 24, 32, 40, 64, 72, 96, 144]
ACTIVATIONS = [nn.Identity, nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.LeakyReLU, nn.Hardswish]


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return y + x if y.shape[1] == x.shape[1] else y


class Joined(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


class Forked(nn.ModuleList):
    """Joins its branches, each of which reads the one before, as YOLO's blocks do."""

    def forward(self, x):
        first, *branches = self
        pieces = [*first(x).chunk(2, 1)]
        for branch in branches:
            pieces.append(branch(pieces[-1]))
        return torch.cat(pieces, 1)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class PerPixel(nn.Linear):
    def forward(self, x):
        return F.linear(x.movedim(1, -1), self.weight, self.bias).movedim(-1, 1)


def random_loops(draw, rank, channels, keeps_size):
    """A layer that is no hot kernel."""
    taps = draw.choice([3, 5] if keeps_size else [2, 3, 3])
    step, padding = (1, taps // 2) if keeps_size else (draw.randint(1, 3), draw.randint(0, 1))
    rounds_up = not padding and step <= taps and draw.random() < 0.3
    pools = [nn.MaxPool1d, nn.AvgPool1d] if rank == 1 else [nn.MaxPool2d, nn.AvgPool2d]
    layers = [pool(taps, step, padding, ceil_mode=rounds_up) for pool in pools]
    layers += [ChannelNorm(channels), nn.Softmax(1)] if channels > 3 else []
    layers += [] if keeps_size else [nn.Upsample(scale_factor=2), nn.ZeroPad1d(draw.randint(1, 4))]
    return draw.choice(layers)


def random_layer(draw, rank, inputs, keeps_size):
    """A product with its activation, and its number of outputs."""
    outputs, has_bias = draw.choice(CHANNELS), draw.random() < 0.7
    kind = draw.choice(["pointwise", "linear", "depthwise", "full", "loops"] * 2 + ["pointwise"])
    if kind == "loops":
        return [random_loops(draw, rank, inputs, keeps_size)], inputs
    if kind == "linear":
        return [PerPixel(inputs, outputs, has_bias), draw.choice(ACTIVATIONS)()], outputs
    taps = 1 if kind == "pointwise" else draw.choice([3, 3, 3, 5, 7, 1 if keeps_size else 2])
    dilation, groups = draw.choice([1, 1, 1, 2]), 1
    step = 1 if keeps_size else draw.choice([1, 1, 1, 2])
    padding = dilation * (taps // 2) + (0 if keeps_size else draw.choice([0, 0, 0, 3]))
    if kind == "depthwise":
        outputs, groups = inputs, inputs // (draw.choice([1, 1, 4, 8]) if inputs % 8 == 0 else 1)
    convolution = nn.Conv1d if rank == 1 else nn.Conv2d
    product = convolution(inputs, outputs, taps, step, padding, dilation, groups, has_bias)
    nn.init.kaiming_normal_(product.weight)
    return [product, draw.choice(ACTIVATIONS)()], outputs


def random_network(draw, rank, channels):
    blocks = []
    for _ in range(draw.randint(1, 3)):
        kind = draw.choice([nn.Sequential, nn.Sequential, Residual, Joined, Forked])
        if kind is Forked:
            half, convolution = draw.choice(CHANNELS), nn.Conv1d if rank == 1 else nn.Conv2d
            branches, width, total = [convolution(channels, 2 * half, 1)], half, 2 * half
            for _ in range(draw.randint(1, 3)):
                layers, width = random_layer(draw, rank, width, keeps_size=True)
                branches.append(nn.Sequential(*layers))
                total += width
            more, channels = random_layer(draw, rank, total, keeps_size=False)
            blocks += [Forked(branches), *more]
            continue
        layers, inputs = [], channels
        for _ in range(draw.randint(1, 3)):
            more, channels = random_layer(draw, rank, channels, kind is not nn.Sequential)
            layers += more
        blocks.append(kind(*layers))
        channels += inputs if kind is Joined else 0
    return nn.Sequential(*blocks).eval()


def check(seed):
    flags = random.Random(seed).choice(quantization.CPU_FLAGS) if seed % 2 else ""
    with mock.patch.dict(os.environ, CC=f"{os.environ.get('CC', 'cc')} {flags}"):
        check_network(seed)


@torch.no_grad()
def check_network(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rank, channels, batch = draw.choice([1, 2, 2]), draw.choice(CHANNELS), draw.randint(1, 3)
    size = [draw.randint(500, 9000)] if rank == 1 else [draw.randint(20, 130) for _ in range(2)]
    module, inputs = random_network(draw, rank, channels), [torch.randn(batch, channels, *size)]
    axes = {}
    if draw.random() < 0.3:
        axes = {0: Dim("batch", min=1, max=4), 2: Dim("length", min=size[0] - 3, max=size[0] + 40)}
        inputs = [torch.randn(n, channels, size[0] + n * n, *size[1:]) for n in (2, 1, 4)]
    captured = import_source(module, (inputs[0],), (axes,) if axes else None)
    artifact = compile_program(captured.program, dump=None, progress=lambda _: None)
    models = [in_process.build_model(artifact, captured.conventions, threads=n) for n in (1, 2, 5)]
    generic = executed(captured.program, captured.conventions, threads=2)
    for x in inputs:
        expected, (first, *others) = module(x), [model(x) for model in models]
        assert all(torch.equal(first, other) for other in others), f"seed {seed}: threads matter"
        for actual in (first, generic(x)):
            error = (actual - expected).abs().max()
            assert error <= 1e-4 * expected.abs().max(), f"seed {seed}: the error is {error}"
    check_int8(seed, module, inputs, (axes,) if axes else None)


def check_int8(seed, module, inputs, axes):
    with warnings.catch_warnings(action="ignore"):  # No layer may be large enough.
        lowered = quantization.Lowered(
            module, (inputs[0],), axes, precision="int8", calibration=inputs
        )
    x, models = inputs[-1], [lowered.compiled(n) for n in (1, 3)]
    assert torch.equal(models[0](x), models[1](x)), f"seed {seed}: threads matter in int8"
    # Results that lie between two levels round either way, and later layers spread that.
    error = quantization.error(models[0](x), lowered.interpreted()(x))
    assert error < 0.03, f"seed {seed}: in int8 the error is {error}"


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        print(number, end=" ", flush=True)
        check(number)
