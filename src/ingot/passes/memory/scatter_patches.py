"""Rewrites an update of part of the state or of a loop's value as scatters, to be made in place.

Functionalization turns `cache[layer, :, at] = new` into a new cache, joined from slices of the old
one around the changed part.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ingot.ir import access, indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.control import Branch, Loop, While, bodies_with_updates
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.indexing import Index
from ingot.ir.layout import beneath
from ingot.ir.primitives import Concat, Scatter, View
from ingot.ir.program import Entry, Program
from ingot.ir.sizes import Size
from ingot.passes.graph.rewrite import rewrite


@dataclass(frozen=True)
class _Patch:
    op: Scatter
    operands: tuple[Value, ...]
    """The operands of the scatter, without its base."""


_Plans: TypeAlias = dict[Value, tuple[Value, list[_Patch]]]
"""For each version of a tensor, the one before it and the patches to that."""


def scatter_patches(program: Program) -> Program:
    return program.transform_entries(_scatter)


def _scatter(entry: Entry) -> Graph:
    plans: _Plans = {}
    for _, updates in ((entry.graph, entry.updates), *bodies_with_updates(entry.graph)):
        for param, update in updates.items():
            plans |= _all_steps_back(update, param)
    renamings = defaultdict[Builder, dict[Value, Value]](dict)

    def rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        renamed = renamings[builder]
        renamed.update(zip(node.inputs, inputs, strict=True))
        if not node.outputs or node.outputs[0] not in plans:
            return None
        earlier, patches = plans[node.output]
        if not all(x in renamed for patch in patches for x in (earlier, *patch.operands)):
            return None  # It is made of what an enclosing Graph has joined.
        result = renamed[earlier]
        for patch in patches:
            result = builder.apply(patch.op, result, *(renamed[x] for x in patch.operands))
        return [result]

    return rewrite(entry.graph, rule) if plans else entry.graph


def _all_steps_back(update: Value, param: Value) -> _Plans:
    """Follows the versions of `param` back from `update`, through branches and loops."""
    plans: _Plans = {}
    ends = [update]
    for end in ends:
        if found := _steps_back(end, param):
            steps, start = found
            plans |= steps
            ends += [x for x in _flowing_into(start) if x not in ends]
    return plans


def _flowing_into(value: Value) -> Sequence[Value]:
    """The results of the arms of a branch, or what a loop starts a carried value with."""
    if not value.node or not isinstance(value.op, Branch | Loop | While):
        return ()
    at = value.node.outputs.index(value)
    if isinstance(value.op, Branch):
        return [arm.results[at] for arm in value.op.bodies]
    return value.operands[at : at + 1]


def _steps_back(value: Value, param: Value) -> tuple[_Plans, Value] | None:
    """The patches that lead to `value` from `param` or from control flow, and their start."""
    steps = {}
    while value is not param and not _flowing_into(value):
        if isinstance(value.op, Scatter) and not isinstance(value.operands[0].op, View):
            value = value.operands[0]
            continue
        earlier = next((x for x in _viewed(value) if x.type == param.type), None)
        if earlier is None:
            return None
        patches = list(_patches(value, earlier, indexing.axes(value.shape)))
        changed = sum(sizes.typical(patch.operands[0].type.numel) for patch in patches)
        if 2 * changed > sizes.typical(value.type.numel):
            return None
        steps[value], value = (earlier, patches), earlier
    return steps, value


def _viewed(value: Value) -> Iterator[Value]:
    """The tensors whose elements `value` may carry over unchanged, the nearest first."""
    pending = [value]
    for each in pending:
        if isinstance(each.op, View):
            yield each.operands[0]
        if isinstance(each.op, Concat | View | Scatter):
            pending += each.operands if isinstance(each.op, Concat) else each.operands[:1]


def _patches(value: Value, earlier: Value, region: Index) -> Iterator[_Patch]:
    """The patches that turn a region of `earlier` into `value`, whose index `region` maps."""
    if beneath(value) == (earlier, region):
        return
    match value.op:
        case View() if (inverse := _inverse(value)) is not None:
            inner = indexing.compose(region, value.shape, inverse)
            if (inside := list(_patches(value.operands[0], earlier, inner))) != [
                _Patch(Scatter(inner, wraps=False), value.operands)
            ]:
                yield from inside
                return
        case Concat(axis):
            assert value.node is not None
            for piece in access.pieces(value.node):
                at = list(indexing.axes(piece.value.shape))
                at[axis] += piece.start
                inner = indexing.compose(region, value.shape, tuple(at))
                yield from _patches(piece.value, earlier, inner)
            return
        case Scatter() if moved := _moved(value, earlier, region):
            yield from (*_patches(value.operands[0], earlier, region), moved)
            return
    yield _Patch(Scatter(region, wraps=False), (value,))


def _inverse(view: Value) -> Index | None:
    """The view's index of each element of its source, if it only adds, drops or permutes axes."""
    source, index = beneath(view)
    own = [axis for axis in indexing.axes(view.shape) if axis != 0]
    pairs = list(zip(index, source.shape, indexing.axes(source.shape), strict=True))
    whole = {at: counter for at, size, counter in pairs if _spans(at, size) and at in own}
    if len(whole) != len(own) or len(own) != sum(size != 1 for size in source.shape):
        return None
    return tuple(whole.get(axis, 0) for axis in indexing.axes(view.shape))


def _moved(scatter: Value, earlier: Value, region: Index) -> _Patch | None:
    """Retargets a scatter from a region to `earlier`, if the region spans each indexed axis."""
    op, (_, updates, *indices) = scatter.op, scatter.operands
    assert isinstance(op, Scatter)
    counters = indexing.axes(scatter.shape)
    picked = [counter for counter, pick in zip(counters, op.picks, strict=True) if pick is None]
    kept = [at for at, size in zip(region, earlier.shape, strict=True) if _spans(at, size)]
    if not set(picked) <= set(kept):
        return None
    formulas = indexing.compose(
        region, scatter.shape, tuple(0 if pick is None else pick for pick in op.picks)
    )
    picks = tuple(None if at in picked else x for at, x in zip(region, formulas, strict=True))
    tensors = (indices[picked.index(at)] for at in region if at in picked)
    return _Patch(replace(op, picks=picks), (updates, *tensors))


def _spans(at: Size, size: Size) -> bool:
    return isinstance(at, sizes.Symbol) and at.extent == size
