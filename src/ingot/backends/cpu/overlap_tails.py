"""Moves the last vector of a loop back until it is full, so that no vector needs a mask.

Some elements are then computed twice, which is harmless unless the loop reads what it writes.
"""

from dataclasses import replace

from ingot.backends.cpu.lanes import MOST_LANES
from ingot.ir import loops
from ingot.ir.loops import Block, For

_SHORTEST = 4 * MOST_LANES
"""In a shorter loop, a store that overlaps the one before it would delay the loads that follow."""


def overlap_tails(block: Block) -> Block:
    """No result of the block may lie in the memory of an operand."""

    def changed(loop: For) -> list[For]:
        length = loop.stop - loop.start
        is_ragged = isinstance(length, int) and length > _SHORTEST and length % MOST_LANES != 0
        return [replace(loop, overlaps=loop.vector and is_ragged and not loop.fold)]

    return loops.map_loops(block, changed)
