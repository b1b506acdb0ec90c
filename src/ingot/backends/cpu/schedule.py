"""The steps from a Kernel to the loops that a CPU runs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ingot.backends.cpu.cost import cost
from ingot.backends.cpu.distribute import BEGIN, END, distribute
from ingot.backends.cpu.divide_scatter import divide_scatter
from ingot.backends.cpu.group_loads import group_loads
from ingot.backends.cpu.join_passes import join_passes
from ingot.backends.cpu.overlap_tails import overlap_tails
from ingot.backends.cpu.prefetch import (
    prefetch_gathered_rows,
    prefetch_next_row,
    prefetch_next_tile,
)
from ingot.backends.cpu.shorten_products import shorten_products
from ingot.backends.cpu.simple_epilogue import SimpleEpilogue, as_simple
from ingot.backends.cpu.split_chains import split_chains
from ingot.backends.cpu.stage_strided import stage_strided
from ingot.backends.cpu.stream import stream_fill
from ingot.backends.cpu.tile_transposes import tile_transposes
from ingot.backends.cpu.vectorize import vectorize
from ingot.backends.loops.block_sums import block_sums
from ingot.backends.loops.build_loops import build_lines, build_loops
from ingot.backends.loops.merge_loops import merge_loops
from ingot.ir import chains, sizes
from ingot.ir.bands import line_axes
from ingot.ir.hot import HotOp
from ingot.ir.loops import Block, For
from ingot.ir.plan import Kernel
from ingot.ir.primitives import Scatter
from ingot.ir.sizes import Size


@dataclass(frozen=True)
class Scheduled:
    """A kernel's loops. For a hot kernel these are its epilogue's, and it divides its own work."""

    block: Block
    units: Size = 0
    cost: Size = 0
    stages: tuple[tuple[chains.Stage, Scheduled], ...] = ()
    """For a chain, its stages with their loops."""
    simple: SimpleEpilogue | None = None
    """The epilogue again, if the hot kernel can apply it without generated code."""
    has_unit_per_thread: bool = False
    """Whether `units` is only a limit, and the loops take any number, as `UNITS`."""


def schedule_for_cpu(kernel: Kernel) -> Scheduled:
    if kernel.custom_node:
        return Scheduled((), units=1)
    if kernel.windows:
        stages = chains.stages(kernel)
        return Scheduled((), stages=tuple((x, _schedule_stage(x)) for x in stages))
    block = build_loops(kernel)
    if node := kernel.hot_node:
        assert isinstance(node.op, HotOp)
        simple, options = as_simple(block), node.op.options(*(x.type for x in node.inputs))
        simple = simple if simple and simple.option in options else None
        return Scheduled(prefetch_next_tile(vectorize(block)), simple=simple)
    block, elements = merge_loops(block), sizes.product(kernel.domain)
    if isinstance(kernel.body.results[0].op, Scatter):
        block, rows = divide_scatter(block, kernel)
        block, units = prefetch_gathered_rows(block), sizes.minimum(rows, elements)
        return Scheduled(block_sums(block), units, cost(block), has_unit_per_thread=True)
    block = block if kernel.accumulated else tile_transposes(block)
    block = prefetch_next_row(split_chains(stage_strided(vectorize(block))))
    block = stream_fill(shorten_products(group_loads(join_passes(block))))
    divided, units = distribute(prefetch_gathered_rows(block))
    divided = divided if kernel.overwrites or kernel.accumulated else overlap_tails(divided)
    if not sizes.at_most(1, elements):
        units = sizes.minimum(units, elements)
    return Scheduled(block_sums(divided), units, cost(block))


def _schedule_stage(stage: chains.Stage) -> Scheduled:
    """A stage is given a range of rows, which for a loop nest are whole lines."""
    if stage.kernel.hot_node:
        return schedule_for_cpu(stage.kernel)
    block = build_lines(stage.kernel, line_axes(stage.kernel, stage.streamed))
    *before, lines = prefetch_next_row(vectorize(merge_loops(block)))
    assert isinstance(lines, For)
    rows = stage.bands.line_rows
    band = replace(lines, start=BEGIN // rows, stop=END // rows)
    return Scheduled(block_sums((*before, band)), lines.extent, cost((*before, lines)))
