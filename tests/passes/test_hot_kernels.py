"""What the compiler chooses for hot kernels: chains, planar convolution and simple epilogues."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from ingot import in_process
from ingot.backends.cpu.schedule import schedule_for_cpu
from ingot.dump import Dump
from ingot.ir import chains
from ingot.ir.primitives import Gather, Insert
from ingot.pipeline import compile_plan, make_plan
from tests.fuzzing.networks import ChannelNorm
from tests.helpers.runtimes import executed
from tests.helpers.support import assert_same, checked_plan, import_source

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def hot_calls(plan):
    """For each call of hot kernels, their names."""
    kernels = (call.kernel for call in plan.procedures[0].calls)
    parts = ([x.kernel for x in chains.stages(k)] if k.windows else [k] for k in kernels)
    names = ([k.hot_node.op.record.name for k in part if k.hot_node] for part in parts)
    return [part for part in names if part]


class Inverted(nn.Module):
    """MobileNetV2's block."""

    def __init__(self, step, shows_inner=False):
        super().__init__()
        self.expand, self.project = nn.Conv2d(16, 96, 1), nn.Conv2d(96, 16, 1)
        self.filter = nn.Conv2d(96, 96, 3, step, 1, groups=96)
        self.step, self.shows_inner = step, shows_inner

    def forward(self, x):
        inner = F.relu6(self.expand(x))
        y = self.project(F.silu(self.filter(inner)))
        return x + y if self.step == 1 else (y, inner) if self.shows_inner else y


@pytest.mark.parametrize("step", [1, 2])
@torch.no_grad()
def test_a_chain_gives_the_same_bits_on_any_threads_and_in_a_runtime(step):
    module, axes = (
        Inverted(step),
        {0: Dim("batch", min=1, max=3), 2: Dim("height", min=99, max=200)},
    )
    captured = import_source(module, (torch.randn(2, 16, 101, 113),), (axes,))
    plan = make_plan(captured.program, Dump())
    assert hot_calls(plan) == [["conv", "depthwise", "conv"]]
    artifact, conventions = compile_plan(plan, Dump()), captured.conventions
    models = [in_process.build_model(artifact, conventions, threads=n) for n in (1, 2, 7)]
    models.append(executed(captured.program, conventions, threads=2, compiles=True))
    for batch, height in [(1, 99), (3, 100), (2, 131)]:
        x = torch.randn(batch, 16, height, 113)
        x[-1, 3, 50, 7] = math.nan
        first, *others = (model(x) for model in models)
        assert_same(first, module(x), **LOOSE)
        assert_same(others, [first] * len(others), rtol=0, atol=0)


def test_a_chain_needs_less_memory_than_what_passes_through_it():
    plan = checked_plan(Inverted(1), (torch.randn(1, 16, 112, 112),), **LOOSE)
    assert plan.arenas[0].size < 112 * 112 * 96 * 4 / 2


@pytest.mark.parametrize(
    ("module", "side", "expected"),
    [
        (Inverted(1), 14, [["conv"], ["depthwise"], ["conv"]]),
        (Inverted(2, shows_inner=True), 112, [["conv"], ["depthwise", "conv"]]),
    ],
)
def test_a_tensor_that_is_small_or_used_again_is_not_chained(module, side, expected):
    assert hot_calls(checked_plan(module, (torch.randn(1, 16, side, side),), **LOOSE)) == expected


def stage_counts(plan):
    return [len(call.kernel.windows) + 1 for call in plan.procedures[0].calls]


@pytest.mark.parametrize(
    ("between", "stages"),
    [
        (nn.MaxPool2d(3, 2, 1), [4, 1]),
        (nn.AvgPool2d(3, 2, ceil_mode=True), [4, 1]),
        (ChannelNorm(64), [4, 1]),
        (nn.Upsample(scale_factor=2), [2, 2, 1]),
        (nn.Softmax(2), [2, 1, 1, 1]),
    ],
)
@torch.no_grad()
def test_loops_between_hot_kernels_are_stages_if_a_window_serves_them(between, stages):
    """The first stage and the last call change the layout."""
    module = nn.Sequential(nn.Conv2d(16, 64, 1), nn.ReLU(), between, nn.Conv2d(64, 16, 1))
    axes = {0: Dim("batch", min=2, max=3), 2: Dim("height", min=99, max=200)}
    captured = import_source(module, (torch.randn(2, 16, 101, 113),), (axes,))
    plan = make_plan(captured.program, Dump())
    assert stage_counts(plan) == stages
    artifact, conventions = compile_plan(plan, Dump()), captured.conventions
    models = [in_process.build_model(artifact, conventions, threads=n) for n in (1, 5)]
    models.append(executed(captured.program, conventions, threads=2))
    for batch, height in [(2, 99), (3, 100)]:
        x = torch.randn(batch, 16, height, 113)
        assert_same([model(x) for model in models], [module(x)] * 3, **LOOSE)


class Split(nn.Module):
    """YOLO's block: both halves of one result and a function of the second, joined."""

    def __init__(self, last):
        super().__init__()
        self.first, self.inner = nn.Conv2d(16, 64, 1), nn.Conv2d(32, 32, 3, padding=1)
        self.last, self.merge = last, nn.LazyConv2d(16, 1)

    def forward(self, x):
        left, right = F.silu(self.first(x)).chunk(2, 1)
        inner = right + self.inner(right).relu()
        return self.merge(torch.cat([left, right, inner, *self.last(inner)], 1))


@pytest.mark.parametrize(
    ("last", "copied"),
    [(lambda y: [], 0), (lambda y: [y, y.sin()], 64), (lambda y: [F.max_pool2d(y, 3, 1, 1)], 32)],
)
def test_hot_kernels_write_their_pieces_of_a_concatenation_in_place(last, copied):
    module, x = Split(last), torch.randn(2, 16, 23, 29)
    module(x)
    kernels = checked_plan(module, (x,), **LOOSE).kernels
    pieces = [(k, k.stored[0]) for k in kernels if isinstance(k.body.results[0].op, Insert)]
    assert [piece.shape[1] for kernel, piece in pieces if kernel.hot_node] == [64, 32]
    assert sum(piece.shape[1] for kernel, piece in pieces if not kernel.hot_node) == copied


def test_the_two_products_of_an_mlp_are_chained():
    module = nn.Sequential(nn.Linear(48, 192), nn.GELU(), nn.Linear(192, 48))
    plan = checked_plan(module, (torch.randn(3, 701, 48),), **LOOSE)
    assert hot_calls(plan) == [["matmul", "matmul"]]


@pytest.mark.parametrize(
    ("layer", "shape", "kernel"),
    [
        (nn.Conv1d(8, 8, 3, dilation=16), (2, 8, 333), "planar"),
        (nn.Conv1d(4, 6, 5, 3, 4, groups=2), (1, 4, 200), "planar"),
        (nn.Conv2d(32, 3, 3, padding=1), (1, 32, 9, 70), "planar"),
        (nn.Conv2d(3, 3, 5, 2, 2, groups=3), (2, 3, 11, 81), "planar"),
        (nn.Conv2d(32, 3, 3, padding=1), (1, 32, 70, 9), "conv"),
        (nn.Conv2d(3, 16, 3, padding=1), (1, 3, 9, 70), "conv"),
    ],
)
def test_few_channels_on_long_lines_leave_the_lanes_to_pixels(layer, shape, kernel):
    assert hot_calls(checked_plan(layer, (torch.randn(shape),), **LOOSE)) == [[kernel]]


CLAMPS_TO_NAN = pytest.mark.skipif(
    not torch.ones(99).clamp(min=math.nan).isnan().all(), reason="this eager ignores a NaN bound"
)


@pytest.mark.parametrize(
    ("epilogue", "is_simple"),
    [
        (lambda y, bias, other: y, True),
        (lambda y, bias, other: (bias + y + other).clamp(-0.5, 2), True),
        (lambda y, bias, other: (other + y).relu(), True),
        (lambda y, bias, other: y.clamp(3, 1), True),
        (lambda y, bias, other: y + other + bias, False),
        (lambda y, bias, other: y.clamp(max=1).clamp(min=2), False),
        (lambda y, bias, other: y.relu() + other, False),
        (lambda y, bias, other: y + other[:, :1], False),
        (lambda y, bias, other: y + y, False),
        pytest.param(lambda y, bias, other: y.clamp(min=math.nan), False, marks=CLAMPS_TO_NAN),
        (lambda y, bias, other: (y + bias).half(), False),
    ],
)
def test_simple_epilogues_need_no_generated_code(epilogue, is_simple):
    weight = torch.randint(-2, 3, (20, 88)).float()
    x, bias, other = (torch.randint(-2, 3, shape).float() for shape in [(37, 20), (88,), (37, 88)])
    x[5, 5], other[9, 9] = math.nan, -math.inf
    plan = checked_plan(lambda x, *rest: epilogue(x @ weight, *rest), (x, bias, other))
    (kernel,) = (kernel for kernel in plan.kernels if kernel.hot_node)
    assert bool(schedule_for_cpu(kernel).simple) == is_simple


def test_a_convolution_that_may_take_winograds_method_stays_out_of_chains():
    """A volume of one plane is an image to the kernel."""
    module = nn.Sequential(nn.Conv3d(16, 32, (1, 3, 3), padding=(0, 1, 1)), nn.Conv3d(32, 16, 1))
    plan = checked_plan(module, (torch.randn(20, 16, 1, 24, 24),), **LOOSE)
    assert hot_calls(plan) == [["conv"], ["conv"]]


def test_wide_padding_is_not_stored():
    layer = nn.Conv2d(3, 16, 3, padding=300, dilation=300)
    plan = checked_plan(layer, (torch.randn(1, 3, 32, 32),), **LOOSE)
    assert plan.arenas[0].size < 100_000


def test_an_image_that_may_be_empty_is_not_chained_to_padding():
    module = nn.Sequential(nn.Conv1d(16, 4096, 1), nn.Conv1d(4096, 4096, 3, padding=9, groups=4096))
    for least, calls in (1, 1), (0, 2):
        axes = ({2: Dim("length", min=least, max=9)},)
        captured = import_source(module, (torch.randn(64, 16, 4),), axes)
        assert len(hot_calls(make_plan(captured.program, Dump()))) == calls


def test_resampling_between_convolutions_keeps_channels_in_the_lanes():
    up = nn.Upsample(scale_factor=2.5, mode="bilinear")
    module = nn.Sequential(nn.Conv2d(8, 32, 1), up, nn.Conv2d(32, 16, 1))
    plan = checked_plan(module, (torch.randn(1, 8, 20, 24),), **LOOSE)
    gathers = [(k, x) for k in plan.kernels for x in k.body.nodes if isinstance(x.op, Gather)]
    assert gathers and all(kernel.orders[node.output][-1] == 1 for kernel, node in gathers)
