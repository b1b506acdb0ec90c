"""Rewrites that save work. Each test compares with eager, and finds the saving."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from ingot.backends.cpu.lanes import Lanes
from ingot.backends.cpu.schedule import schedule_for_cpu
from ingot.ir import loops, sizes
from ingot.ir.hot import Attention, Depthwise, Matmul
from ingot.ir.primitives import Reduce
from tests.helpers.support import assert_same, checked_plan, kernel_count


def library_nodes(plan, kind):
    nodes = (call.kernel.hot_node for call in plan.procedures[0].calls)
    return [node for node in nodes if node and isinstance(node.op, kind)]


def rows_of_products(plan):
    return [str(node.output.shape[2]) for node in library_nodes(plan, Matmul)]


class Block(nn.Module):
    def __init__(self, pick, causal=False):
        super().__init__()
        self.pick, self.causal, self.norm = pick, causal, nn.LayerNorm(16)
        self.query, self.key, self.up, self.down = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        query, key = (f(x).unflatten(-1, (2, 8)).transpose(1, 2) for f in (self.query, self.key))
        mask = None if self.causal else x[:, None, :, :1] + x[:, None, None, :, 1]
        mixed = F.scaled_dot_product_attention(query, key, key, mask, is_causal=self.causal)
        x = x + mixed.transpose(1, 2).flatten(2)
        return self.pick(self.norm(x + self.down(self.up(self.norm(x)).relu())))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pick", "causal", "rows"),
    [
        (lambda x: x[:, 0], False, [3, 3, 3, 36]),
        (lambda x: x[:, -1], True, [3, 3, 36, 36]),
        (lambda x: x[:, 1::4].flip(1), False, [9, 36, 36, 36]),
        (lambda x: x[:, 1:], False, [36] * 4),
        (lambda x: (x[:, 0], x[:, 5]), False, [36] * 4),
        (lambda x: (x[:, 0], x), False, [36] * 4),
    ],
)
def test_only_the_rows_that_are_read_are_computed(pick, causal, rows):
    plan = checked_plan(Block(pick, causal), (torch.randn(3, 12, 16),))
    assert sorted(map(int, rows_of_products(plan))) == rows


def test_the_last_row_of_any_length():
    plan = checked_plan(
        Block(lambda x: x[:, -1]),
        (torch.randn(3, 12, 16),),
        dynamic_shapes=({0: Dim("batch", min=1), 1: Dim("length", min=1)},),
        other_inputs=[(torch.randn(*shape, 16),) for shape in [(1, 1), (2, 40), (5, 2)]],
    )
    assert rows_of_products(plan).count("batch") == 3


def test_repeated_heads_are_read_in_place():
    def attend(q, k, v, repeat):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v))

    inputs = tuple(torch.randn(2, heads, 9, 8) for heads in (6, 2, 2))
    grouped = checked_plan(lambda *x: attend(*x, lambda y: y.repeat_interleave(3, 1)), inputs)
    tiled = checked_plan(lambda *x: attend(*x, lambda y: y.repeat(1, 3, 1, 1)), inputs)
    assert [library_nodes(x, Attention)[0].inputs[1].shape[1] for x in (grouped, tiled)] == [2, 6]


@pytest.mark.parametrize(("fill", "copies"), [(0.0, 0), (1.0, 1)])
def test_zeros_around_an_image_become_padding(fill, copies):
    first, second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, 2, padding=(1, 0), groups=8)
    padded = nn.Sequential(first, nn.ConstantPad2d((0, 1, 2, 1), fill), second)
    image = (torch.randn(2, 8, 9, 7),)
    plain = kernel_count(checked_plan(nn.Sequential(first, second), image))
    assert kernel_count(checked_plan(padded, image)) == plain + copies


@pytest.mark.parametrize(
    ("reduce", "shape"),
    [
        (torch.sum, (400, 401)),
        (torch.amax, (1 << 18,)),
        (lambda x: x.mean(0), (4100, 33)),
        (lambda x: x.permute(0, 3, 1, 2).sum((2, 3)), (1, 67, 70, 32)),
    ],
)
def test_threads_share_a_long_reduction(reduce, shape):
    first = checked_plan(reduce, (torch.rand(shape),)).kernels[0]
    assert sizes.typical(schedule_for_cpu(first).units) >= 4


def test_threads_do_not_each_repeat_a_reduction_over_a_size_from_data():
    def scaled(x, count):
        torch._check(count.item() >= 0)
        return x * torch.arange(count.item()).float().sin().sum()

    last = checked_plan(scaled, (torch.rand(1 << 20), torch.tensor(5))).kernels[-1]
    assert not any(isinstance(x.op, Reduce) for x in last.body.nodes)


def strides_in_lanes(kernels):
    found = (x for kernel in kernels for x in loops.walk(schedule_for_cpu(kernel).block))
    return [
        (Lanes.of(loop).stride(access), access.memory.scratch)
        for loop in found
        if isinstance(loop, loops.For) and loop.vector
        for access in loops.walk(loop.body)
        if isinstance(access, loops.Load) and Lanes.of(loop).touch(access)
    ]


def test_sums_of_rows_and_of_columns_each_read_along_memory():
    plan = checked_plan(lambda x: x.sum(0) * x.sum(1), (torch.rand(400, 400),))
    assert {stride for stride, _ in strides_in_lanes(plan.kernels)} == {1}


def test_what_is_gathered_for_every_row_is_copied_once():
    plan = checked_plan(lambda a, b: a * b[:, 2], (torch.randn(300, 70), torch.randn(70, 5)))
    assert sorted(strides_in_lanes(plan.kernels)) == [(1, False), (1, True), (5, False)]


def test_group_norm_between_convolutions_reads_whole_pixels():
    model = nn.Sequential(nn.Conv2d(8, 32, 1), nn.GroupNorm(16, 32), nn.SiLU(), nn.Conv2d(32, 1, 1))
    plan = checked_plan(model, (torch.randn(1, 8, 70, 66),))
    large = [k for k in plan.kernels[1:-1] if any(x.type.numel > 1e5 for x in k.body.params)]
    assert len(large) >= 3
    assert {stride for stride, _ in strides_in_lanes(large)} == {1}


@torch.no_grad()
@pytest.mark.parametrize(("outputs", "width"), [(72, 30), (13, 100)])
def test_winograd_at_any_size_keeps_a_nan_to_its_neighbours(outputs, width):
    conv, image = nn.Conv2d(40, outputs, 3, padding=1), torch.randn(2, 40, 33, width)
    model = ingot.compile(conv, (image,), dynamic_shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},))
    image[1, 3, 17, 5], image[0, 0, 0, 29] = torch.nan, torch.inf
    for x in (image, image[..., :3, :4], torch.randn(2, 40, 61, 47)):
        assert_same(model(x), conv(x), rtol=1e-4, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "step", "taps"), [(2, 1, 3), (4, 2, 3), (8, 1, 3), (8, 3, 5)])
def test_narrow_groups_fill_the_lanes(width, step, taps):
    conv = nn.Conv2d(40, 40, taps, step, 1, groups=40 // width)
    plan = checked_plan(
        nn.Sequential(conv, nn.BatchNorm2d(40)).eval(), (torch.randn(2, 40, 9, 21),)
    )
    assert [node.op.group for node in library_nodes(plan, Depthwise)] == [width]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("width", [100, 5000])
def test_a_row_is_summed_in_the_pass_that_computes_it(dtype, width):
    rows = torch.randn(2, 9, width, dtype=dtype).unbind()
    (kernel,) = checked_plan(lambda x, y: F.layer_norm(x + y, (width,)), rows).kernels
    passes = [x for x in loops.walk(schedule_for_cpu(kernel).block) if getattr(x, "vector", False)]
    assert [bool(x.fold) for x in passes] == [True, True, False]


def test_the_differences_of_all_pairs_are_stored_a_coordinate_at_a_time():
    def pulls(a, b):
        apart = (a[:, None] - b[None]).tanh()
        return apart.sum(0), apart.sum(1), apart.flatten(1)[:, 4:9]

    plan = checked_plan(pulls, (torch.randn(300, 3), torch.randn(200, 3)))
    sums = [k for k in plan.kernels if any(isinstance(x.op, Reduce) for x in k.body.nodes)]
    assert {stride for stride, _ in strides_in_lanes(sums)} == {1}


@pytest.mark.parametrize(("outer", "inner"), [(8, 4), (3, 16), (2, 5)])
def test_outer_products_are_added_to_their_rows_without_division(outer, inner):
    def add(total, rows, a, b):
        return total.index_add(0, rows, (a[:, :, None] * b[:, None]).flatten(1))

    factors = torch.randn(3000, outer), torch.randn(3000, inner)
    plan = checked_plan(add, (torch.randn(70, outer * inner), torch.randint(70, (3000,)), *factors))
    assert {stride for stride, _ in strides_in_lanes(plan.kernels)} == {1}
    assert (schedule_for_cpu(plan.kernels[-1]).units > 1) == (outer * inner >= 32)


def test_a_norm_prefetches_its_next_row_while_it_works_on_one():
    plan = checked_plan(lambda x: F.gelu(F.layer_norm(x, (500,))), (torch.randn(99, 500),))
    (kernel,) = plan.kernels
    vector_loops = [
        x for x in loops.walk(schedule_for_cpu(kernel).block) if getattr(x, "vector", False)
    ]
    counts = [sum(isinstance(x, loops.Prefetch) for x in loop.body) for loop in vector_loops]
    assert counts == [0, 0, 0, 1]


@pytest.mark.parametrize("move", [None, torch.t, torch.flipud, lambda x: x[:1].expand(400, -1)])
def test_a_large_product_is_made_in_the_output_that_replaces_it(move):
    def clipped(a, b):
        product = a @ b
        scale = (b * product.norm()) @ a
        return (move(product) if move else product).contiguous() / scale[0, 0]

    inputs = torch.randn(400, 30), torch.randn(30, 400)
    (arena,) = checked_plan(clipped, inputs).arenas
    assert (arena.size < 400 * 400) == (move is None)


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_product_that_is_made_in_an_output_may_feed_a_chain_or_a_join(is_joined):
    first, second, third = (nn.Linear(n, 64, bias=False) for n in (64, 64, 64 + 64 * is_joined))

    def scaled(x):
        product = first(x)
        middle = second(x if is_joined else product).relu()
        last = third(torch.cat([middle, product.exp()], 1) if is_joined else middle)
        return product * last.mean(0)

    checked_plan(scaled, (torch.randn(8192, 64),))
