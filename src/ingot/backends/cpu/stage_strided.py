"""Copies strided data that a vector loop reads many times into contiguous scratch memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ingot.backends.cpu.lanes import Lanes
from ingot.ir import indexing, sizes
from ingot.ir.dtypes import DType
from ingot.ir.loops import Block, For, Load, Memory, Reserve, Statement, Store, Temp
from ingot.ir.sizes import Symbol

_FEWEST_REPEATS = 128
"""Every range of units makes its own copy, so the data must be reread often to pay for that."""
_MOST_ELEMENTS = 1 << 13


def stage_strided(block: Block) -> Block:
    before: list[Statement] = []

    def staged(statement: Statement, around: Sequence[For], lanes: Lanes | None) -> Statement:
        if isinstance(statement, For):
            inner = Lanes.of(statement) if statement.vector else lanes
            body = tuple(staged(x, [*around, statement], inner) for x in statement.body)
            return replace(statement, body=body)
        if not (isinstance(statement, Load) and lanes and _is_gathered(statement, lanes)):
            return statement
        used = {x for x in sizes.symbols(statement.address) if x.extent is not None}
        moving = sorted((x for x in around if x.counter in used), key=lambda loop: loop.vector)
        others = [loop.extent for loop in around if loop.counter not in used]
        elements = sizes.typical(sizes.product(loop.extent for loop in moving))
        pays = math.prod(map(sizes.typical, others)) >= _FEWEST_REPEATS
        # Were another loop empty, the address might be out of bounds.
        safe = len(moving) == len(used) and all(sizes.at_most(1, size) for size in others)
        if not (pays and safe and elements <= _MOST_ELEMENTS):
            return statement
        rows = Memory(f"{statement.result}_rows", DType.float32, scratch=True)
        before.extend(_copy(statement, moving, rows))
        strides = indexing.dense_strides(tuple(loop.extent for loop in moving))
        address = indexing.address(tuple(loop.counter for loop in moving), strides)
        return replace(statement, memory=rows, address=address)

    after = [staged(statement, [], None) for statement in block]
    return (*before, *after)


def _is_gathered(load: Load, lanes: Lanes) -> bool:
    is_operand = load.memory.dtype is DType.float32 and not load.memory.scratch
    return is_operand and lanes.touch(load) and lanes.stride(load) not in (1, None)


def _copy(load: Load, moving: Sequence[For], rows: Memory) -> Block:
    shape = tuple(loop.extent for loop in moving)
    counters: list[Symbol] = [sizes.counter(f"{rows}{at}", size) for at, size in enumerate(shape)]
    renamed = {loop.counter: counter for loop, counter in zip(moving, counters, strict=True)}
    element = Temp(f"{rows}_element", DType.float32)
    nest: Block = (
        Load(element, load.memory, sizes.substitute(load.address, renamed)),
        Store(rows, indexing.address(tuple(counters), indexing.dense_strides(shape)), element),
    )
    for loop, counter in reversed(list(zip(moving, counters, strict=True))):
        nest = (For(counter, 0, loop.extent, nest, vector=loop.vector),)
    return (Reserve(rows, sizes.product(shape)), *nest)
