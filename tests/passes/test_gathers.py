"""Loads whose places are clamped, wrapped or given by data."""

import pytest
import torch
from torch.nn import functional

import ingot
from ingot.backends.cpu.schedule import schedule_for_cpu
from ingot.ir import loops
from ingot.ir.primitives import Concat, Scatter
from tests.helpers.support import assert_matches_eager, assert_same, checked_plan


def statements(function, *inputs):
    kernels = checked_plan(function, inputs).kernels
    return [x for kernel in kernels for x in loops.walk(schedule_for_cpu(kernel).block)]


def edges(x):
    padded = [functional.pad(x, (19, 3), mode) for mode in ("reflect", "replicate", "circular")]
    return *padded, padded[0].flip(-1), padded[1][..., ::2], x.roll(7, -1), x.roll(-5, -1).flatten()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
def test_rows_with_clamps_and_wraps_at_every_length(dtype):
    def make(length):
        return (torch.arange(3 * length).reshape(1, 3, length) % 251).to(dtype)

    shapes = ({2: torch.export.Dim("length", min=24, max=400)},)
    model = ingot.compile(edges, (make(100),), dynamic_shapes=shapes)
    for length in (*range(24, 60), 400):
        assert_same(model(make(length)), edges(make(length)))


def test_a_few_elements_are_gathered_before_they_are_computed():
    def score(x, tokens):
        return x.log_softmax(-1).gather(1, tokens)

    inputs = torch.randn(6, 500), torch.randint(500, (6, 2))
    assert_matches_eager(score, inputs)
    stored = (x for kernel in checked_plan(score, inputs).kernels for x in kernel.body.results)
    assert max(x.type.numel for x in stored) <= 12
    with pytest.raises(ingot.InputError, match="500"):
        ingot.compile(score, inputs)(inputs[0], torch.full((6, 2), 500))


def test_the_rows_of_a_large_table_are_prefetched_and_their_indices_checked():
    def lookups(table, ids):
        return table[ids], functional.embedding_bag(ids.reshape(-1, 5), table, mode="sum")

    table, ids = torch.randn(5000, 64), torch.randint(5000, (100,))
    assert sum(isinstance(x, loops.Prefetch) for x in statements(lookups, table, ids)) == 2
    model = ingot.compile(lookups, (table, ids))
    assert_same(model(table, ids), lookups(table, ids))
    for place in (0, 50, 99):
        with pytest.raises(ingot.InputError, match="7777"):
            model(table, ids.index_fill(0, torch.tensor(place), 7777))


def test_a_stencil_along_rows_stages_each_row():
    def edges(frame):
        red, green, blue = frame.int().unbind(-1)
        grey = (77 * red + 150 * green + 29 * blue) >> 8
        return (grey[:, 2:] - grey[:, :-2]).abs().clamp(max=255).byte()

    frame = torch.randint(256, (40, 301, 3), dtype=torch.uint8)
    assert len(checked_plan(edges, (frame,)).kernels) == 1
    assert_matches_eager(edges, (frame,))


def test_a_running_sum_of_floats_keeps_its_order():
    x = torch.tensor([1e30, -1e30, *[1.0] * 60]).repeat(2, 1)
    assert torch.equal(ingot.compile(lambda x: x.cumsum(1), (x,))(x), x.cumsum(1))


def test_only_a_huge_fill_bypasses_the_caches():
    def spread(rows, x):
        return torch.full((rows, 33), 0.5).index_add(0, torch.tensor([7, rows - 1]), x)

    def streams(rows):
        found = statements(lambda x: spread(rows, x), torch.randn(2, 33))
        return any(isinstance(x, loops.Store) and x.streams for x in found)

    assert streams(130_001) and not streams(1001)


def test_messages_of_many_pieces_are_joined_before_they_are_scattered():
    def gathered(x, edges):
        messages = torch.cat([x.sin(), x[:, :7] * 2, x.exp().repeat_interleave(3, 1)], 1)
        return torch.zeros(9, messages.shape[1]).index_add(0, edges, messages)

    kernels = checked_plan(gathered, (torch.randn(300, 16), torch.randint(9, (300,)))).kernels
    kinds = [{type(node.op) for node in kernel.body.nodes} for kernel in kernels]
    assert any(Scatter in x for x in kinds) and not any({Scatter, Concat} <= x for x in kinds)
