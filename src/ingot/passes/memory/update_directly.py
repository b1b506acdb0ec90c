"""Removes the final copy of updated state or inputs: the producing kernel writes in place."""

import itertools
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cache

from ingot.ir import indexing, layout, sizes
from ingot.ir.custom import Custom
from ingot.ir.graph import Value
from ingot.ir.plan import Buffer, Call, Copy, Kernel, Procedure, Space, Step, accesses, renamed
from ingot.ir.primitives import Elementwise, View

_LARGE_BYTES = 1 << 19
"""For less, the memory is not worth the freedom that a kernel loses by writing in place."""


def update_directly(procedures: Sequence[Procedure]) -> tuple[Procedure, ...]:
    @cache
    def overwriting(kernel: Kernel) -> Kernel:
        return kernel if kernel.overwrites else replace(kernel, overwrites=True)

    def change(procedure: Procedure) -> Procedure:
        if procedure.has_unbounded_size:
            return procedure
        # A procedure ends with one `Copy` for each update.
        cut = len(procedure.steps) - len(procedure.signature.updated)
        steps, copies = list(procedure.steps[:cut]), []
        first_use: dict[Buffer, int] = {}
        last_use: dict[Buffer, int] = {}
        for at, step in enumerate(steps):
            for buffer in (b for x in accesses([step]) for b in x.reads + x.writes):
                first_use.setdefault(buffer, at)
                last_use[buffer] = at
        names: dict[Buffer, Buffer] = {}
        for copy in procedure.steps[cut:]:
            assert isinstance(copy, Copy)
            if copy.source is copy.target:
                continue
            start, end = first_use[copy.source], last_use.get(copy.target, -1)
            if end == start and _may_overwrite(call := steps[start], copy):
                assert isinstance(call, Call)
                steps[start] = replace(call, kernel=overwriting(call.kernel))
            elif end >= start:
                copies.append(copy)
                continue
            names[copy.source] = copy.target
        # A temporary may be made in the output that replaces it, as a raw gradient in the clipped.
        ending = {x for x in last_use if x.space is Space.ARENA} - {x.source for x in copies}
        outputs = set(procedure.ports[len(procedure.signature.inputs) :])
        for at, call in enumerate(steps):
            if not isinstance(call, Call) or call.kernel.hot_node or call.kernel.custom_node:
                continue
            dying = [x for x in call.reads if x in ending and last_use[x] == at and x not in names]
            new = [x for x in call.writes if x in outputs and first_use[x] == at]
            products = {x for x in dying if _is_hot(steps[first_use[x]])}
            if pairs := _made_in_outputs(call, dying, new, products):
                steps[at] = replace(call, kernel=overwriting(call.kernel))
                names.update(pairs)
        return replace(procedure, steps=(*renamed(steps, names), *copies))

    return tuple(map(change, procedures))


def _is_hot(step: Step) -> bool:
    return isinstance(step, Call) and step.kernel.hot_node is not None


def _made_in_outputs(
    call: Call, temporaries: Sequence[Buffer], outputs: Sequence[Buffer], products: Set[Buffer]
) -> dict[Buffer, Buffer]:
    """Pairs temporaries that a call reads last with outputs that it can write over them."""
    pairs: dict[Buffer, Buffer] = {}
    for output, old in itertools.product(outputs, temporaries):
        is_free = old not in pairs and output not in pairs.values()
        # The results of products have axes of size 1 for their batch.
        is_alike = old in products and old.type.squeezed == output.type.squeezed
        pays = call.kernel.overwrites or sizes.typical(old.type.nbytes) >= _LARGE_BYTES
        fits = is_alike or old.type == output.type
        if is_free and fits and pays and _may_overwrite(call, Copy(output, old)):
            pairs[old] = output
    return pairs


def _may_overwrite(call: Step, copy: Copy) -> bool:
    """Whether each old element is read before it is replaced, and for nothing else."""
    if not isinstance(call, Call) or copy.source not in call.writes:
        return False
    if call.reads.count(copy.target) != 1:
        return False
    kernel, body = call.kernel, call.kernel.body
    read, written = call.reads.index(copy.target), call.writes.index(copy.source)
    if isinstance(custom := body.nodes[-1].op, Custom):
        return (read, written) in custom.copies
    old, result = body.params[read], body.results[written]
    counters = indexing.axes(result.shape)
    if kernel.orders[old] != layout.row_major(old.shape):
        return False

    def lies_as_result(value: Value) -> bool:
        """`value` is the old tensor or a view of it."""
        place = layout.offset(old, layout.beneath(value)[1], kernel.orders)
        return value.shape == result.shape and place == layout.offset(
            result, counters, kernel.orders
        )

    reached = {old}
    for node in body.nodes:
        if not reached.isdisjoint(node.inputs):
            if isinstance(node.op, View) and node.inputs[0] is old:
                is_in_step = lies_as_result(node.output)
            else:
                is_in_step = isinstance(node.op, Elementwise)
                is_in_step &= old not in node.inputs or lies_as_result(old)
            if not is_in_step:
                return False
            reached.add(node.output)
    places = {at for x, at in zip(body.results, kernel.positions, strict=True) if x in reached}
    return result in reached and len(places) == 1 and not kernel.staged
