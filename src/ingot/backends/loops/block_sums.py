"""Keeps long float32 sums accurate: they are taken in blocks, and the blocks added in float64."""

from collections.abc import Iterable
from dataclasses import replace

from ingot.ir import loops, sizes
from ingot.ir.dtypes import DType
from ingot.ir.loops import Apply, Block, Fold, For, Statement, Temp
from ingot.ir.primitives import Cast

_SERIAL_TERMS = 256
_VECTOR_TERMS = 2048


def block_sums(block: Block) -> Block:
    return loops.map_loops(block, _blocked)


def _blocked(loop: For) -> Iterable[Statement]:
    fold, terms = loop.fold, _VECTOR_TERMS if loop.vector else _SERIAL_TERMS
    if not fold or loop.after or fold.combiner.name != "add" or sizes.at_most(loop.extent, terms):
        return [loop]
    if fold.result.dtype is not DType.float32:
        return [loop]
    part = Temp(f"{fold.result}_part", DType.float32)
    wide, total = (Temp(f"{fold.result}_{role}", DType.float64) for role in ("wide", "total"))
    blocks = sizes.ceil_divide(loop.extent, terms)
    block = sizes.counter(f"block_{loop.counter}", blocks)
    stop = sizes.minimum((block + 1) * terms, loop.extent)
    inner = replace(loop, start=block * terms, stop=stop, fold=replace(fold, result=part))
    body = (inner, Apply(wide, Cast(DType.float64), (part,)))
    return [
        For(block, 0, blocks, body, Fold(total, fold.combiner, wide)),
        Apply(fold.result, Cast(DType.float32), (total,)),
    ]
