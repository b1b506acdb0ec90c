"""What becomes one kernel. Each test also compares the compiled code with eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from benchmarks.workloads import WORKLOADS
from ingot.backends.cpu.schedule import schedule_for_cpu
from ingot.ir import loops
from ingot.ir.hot import Attention
from ingot.ir.plan import Repeat, Space
from ingot.ir.primitives import Pointwise
from tests.helpers.support import checked_plan, kernel_count


def rotate_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def normalized_and_residual(x, y):
    total = x + y
    return F.layer_norm(total, (70,)), total


def softmax_of_softmax(x):
    return (x.softmax(-1) * 9).softmax(-1).log_softmax(-1)


ONE_KERNEL = {
    "softmax": (lambda x: x.softmax(-1), [(5, 7, 70)]),
    "softmax over columns": (lambda x: x.softmax(0), [(33, 70)]),
    "softmax over channels": (lambda x: x.softmax(1), [(2, 5, 9, 11)]),
    "masked softmax": (
        lambda x, m: (x * 0.3).masked_fill(m > 1, -1e9).softmax(1),
        [(5, 70), (70,)],
    ),
    "softmax of softmax": (softmax_of_softmax, [(5, 70)]),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (70,), w, b), [(3, 5, 70), (70,), (70,)]),
    "layer norm over two axes": (lambda x: F.layer_norm(x, (5, 70)).relu(), [(3, 5, 70)]),
    "layer norm of a cat": (lambda x, y: F.layer_norm(torch.cat([x, y], 1), (70,)), [(4, 35)] * 2),
    "layer norm and its input": (normalized_and_residual, [(4, 70), (4, 70)]),
    "rms norm": (lambda x, w: F.rms_norm(x, (70,), w), [(5, 70), (70,)]),
    "mean and variance": (lambda x: torch.var_mean(x.tanh(), 1), [(5, 70)]),
    "argmax": (lambda x: x.exp().argmax(1), [(5, 70)]),
    "chunk": (lambda x: F.glu(x) + 1, [(5, 70)]),
    "rotary": (rotate_half, [(2, 5, 32), (5, 32), (5, 32)]),
    "cat of many": (lambda x: torch.cat([(x * n).sin() for n in range(9)], 1), [(5, 7)]),
    "views": (lambda x: x.sin().view(6, 4, 5).transpose(0, 2).reshape(20, 6).cos(), [(2, 60)]),
    "gather": (lambda t, i: t[(i > 0).long()].sum(1).tanh(), [(2, 40), (5, 3)]),
    "pooling": (lambda x: F.max_pool2d(x + 1, 3, 2, 1).relu(), [(2, 3, 9, 9)]),
    "siblings": (lambda x, y: (x * y, x.sin() + y, y - x), [(5, 70), (5, 70)]),
    "bias, activation and residual": (
        lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r,
        [(2, 5, 9), (21, 9), (21,), (2, 5, 21)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(name):
    function, shapes = ONE_KERNEL[name]
    torch.manual_seed(0)
    assert kernel_count(checked_plan(function, tuple(map(torch.randn, shapes)))) == 1


@pytest.mark.parametrize(("name", "most"), [("box_iou", 1), ("norm_gelu", 1), ("lstm_cell", 3)])
def test_workloads(name, most):
    assert 1 <= kernel_count(checked_plan(*WORKLOADS[name]())) <= most


def test_dynamic_sizes_fuse_as_static_ones_do():
    sizes = {0: Dim("rows"), 1: Dim("columns", min=1)}
    plan = checked_plan(
        lambda x: (x * 2).softmax(-1),
        (torch.randn(3, 9),),
        dynamic_shapes=(sizes,),
        other_inputs=[(torch.randn(shape),) for shape in [(0, 4), (1, 1), (40, 5000)]],
    )
    assert kernel_count(plan) == 1


def test_costly_work_is_not_repeated_by_a_broadcast():
    plan = checked_plan(lambda x, y: x * y.exp().sin(), (torch.randn(50, 40), torch.randn(40)))
    assert kernel_count(plan) == 2


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        convs = [nn.Conv2d(8, 8, 3, padding=1, groups=groups) for groups in (1, 2, 8)]
        self.layers = nn.ModuleList(nn.Sequential(conv, nn.BatchNorm2d(8)) for conv in convs)
        for _, norm in self.layers:
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        x = self.layers[0](x).relu()
        for layer in self.layers[1:]:
            x = (x + layer(x)).relu()
        return x.mean((2, 3))


def test_convolutions_absorb_their_neighbours_and_stay_channels_last():
    plan = checked_plan(Residual().eval(), (torch.randn(2, 8, 9, 7),))
    calls = plan.procedures[0].calls
    assert [bool(call.kernel.hot_node) for call in calls] == [False, True, True, True, False]
    functions = {
        node.op.function.name
        for call in calls[1:4]
        for node in call.kernel.body.nodes
        if isinstance(node.op, Pointwise)
    }
    assert functions == {"add", "max"}, "batch norm's scale belongs in the filters"


def test_attention_stores_no_scores():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    plan = checked_plan(attend, tuple(torch.randn(2, 3, 90, 8) for _ in range(3)))
    assert [type(call.kernel.hot_node.op) for call in plan.procedures[0].calls] == [Attention]
    assert plan.arenas[0].size == 0


def test_recurrent_layers_stay_loops():
    plans = [checked_plan(nn.LSTM(4, 9).eval(), (torch.randn(steps, 2, 4),)) for steps in (3, 50)]
    assert kernel_count(plans[0]) == kernel_count(plans[1])
    assert sum(isinstance(step, Repeat) for step in plans[1].procedures[0].steps) == 1


def test_equal_layers_share_a_kernel_but_equal_weights_are_not_merged():
    layers = [nn.Linear(20, 20) for _ in range(4)]
    for layer in layers[1:]:
        layer.load_state_dict(layers[0].state_dict())
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))
    plan = checked_plan(model, (torch.randn(3, 20),))
    assert (kernel_count(plan), len(plan.kernels)) == (4, 1)
    assert len(plan.procedures[0].buffers(Space.WEIGHTS)) == 8


def test_long_sums_stay_accurate():
    def sums(x):
        return x.sum(), x.view(-1, 2).sum(0), x.view(2, -1).mean(1)

    checked_plan(sums, (torch.full((1 << 22,), 0.1),), rtol=5e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8])
def test_every_dtype_runs_in_lanes(dtype):
    def centred(x):
        return torch.where((x > 0) & (x < 1), x - x.sum(1, keepdim=True), x)

    (kernel,) = checked_plan(centred, (torch.ones(40, 40, dtype=dtype),)).kernels
    statements = loops.walk(schedule_for_cpu(kernel).block)
    assert any(isinstance(x, loops.For) and x.vector for x in statements)


def norm_backward(x, dy, weight):
    leading = tuple(range(x.dim() - 1))
    normed, wanted = x * x.square().mean(-1, True).rsqrt(), dy * weight
    dx = wanted - normed * (wanted * normed).mean(-1, True)
    return dx, (dy * normed).sum(leading), dy.sum(leading)


@pytest.mark.parametrize("shape", [(1024, 150), (1, 3, 200, 300), (64, 10, 256)])
def test_sums_along_rows_and_down_columns_share_one_pass(shape):
    torch.manual_seed(0)
    inputs = torch.randn(shape), torch.randn(shape), torch.randn(shape[-1])
    first, second = checked_plan(norm_backward, inputs, rtol=1e-4, atol=1e-4).kernels
    assert len(first.accumulated) == 2 and len(first.stored) == 3
    assert all(x.type.numel <= 32 * shape[-1] for x in second.body.params)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x.amax(0), x.sum(0), x.amin(1), (x > 3).any(0), (x * 9).long().sum(0)),
        lambda x, y: (x - x.mean(0)) / x.std(1, keepdim=True),
        lambda x, y: (z := x + y.view(300, 512).T.sin()).sum(0) * z.softmax(1),
        lambda x, y: ((z := torch.cat([x[:200], y[200:] * 2])).sum(0), z.sum(1), z),
        lambda x, y: ((z := torch.cat([x[:, :77], y[:, 77:] * 2], 1)).sum(0), z.sum(1), z),
        lambda x, y: (x.sum(0), x.sum(1), x.add_(y).sum(0), torch.cat([x.amax(0), y.amax(0)])),
    ],
)
def test_accumulated_sums_are_right_beside_anything(function):
    torch.manual_seed(0)
    plan = checked_plan(function, tuple(torch.randn(512, 300) for _ in "xy"), rtol=1e-4, atol=1e-4)
    assert any(kernel.accumulated for kernel in plan.kernels)
