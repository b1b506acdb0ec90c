"""Loop collapsing: joins two nested loops that walk memory evenly, so that vectors stay full."""

from dataclasses import replace

from ingot.ir import loops, sizes
from ingot.ir.loops import Block, For
from ingot.ir.sizes import Size, Symbol


def merge_loops(block: Block) -> Block:
    return loops.map_loops(block, lambda loop: [_merged(loop)])


def _merged(outer: For) -> For:
    if len(outer.body) != 1 or not isinstance(inner := outer.body[0], For):
        return outer
    if outer.after or inner.after or not same_fold(outer, inner):
        return outer

    def advances_evenly(size: Size) -> bool:
        coarse, fine = (sizes.linear_in(size, loop.counter) for loop in (outer, inner))
        return coarse is not None and fine is not None and coarse[0] == fine[0] * inner.extent

    formulas = (size for statement in loops.walk(inner.body) for size in loops.formulas(statement))
    if not all(map(advances_evenly, formulas)):
        return outer
    counter = sizes.counter(outer.counter.name, outer.extent * inner.extent)
    moved: dict[Symbol, Size] = {outer.counter: 0, inner.counter: counter}
    body = loops.map_formulas(inner.body, lambda size: sizes.substitute(size, moved))
    fold = outer.fold and inner.fold and replace(outer.fold, value=inner.fold.value)
    return For(counter, 0, outer.extent * inner.extent, body, fold)


def same_fold(outer: For, inner: For) -> bool:
    if outer.fold and inner.fold:
        return (outer.fold.value, outer.fold.combiner) == (inner.fold.result, inner.fold.combiner)
    return not outer.fold and not inner.fold
