"""Removes the final copy of updated state or inputs: the producing kernel writes in place."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ingot.ir.custom import Custom
from ingot.ir.graph import Value
from ingot.ir.plan import Buffer, Call, Copy, Kernel, Procedure, Space, Step, accesses, renamed
from ingot.ir.primitives import Elementwise


def update_directly(procedures: Sequence[Procedure]) -> tuple[Procedure, ...]:
    @cache
    def overwriting(kernel: Kernel) -> Kernel:
        return replace(kernel, overwrites=True)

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
        # Such a kernel may overwrite its temporaries too, as a clipped gradient does the raw one.
        ending = {x for x in last_use if x.space is Space.ARENA} - {x.source for x in copies}
        outputs = set(procedure.ports[len(procedure.signature.inputs) :])
        for at, call in enumerate(steps):
            if isinstance(call, Call) and call.kernel.overwrites:
                dying = [x for x in call.reads if x in ending and last_use[x] == at]
                new = [x for x in call.writes if x in outputs and first_use[x] == at]
                names.update(_made_in_outputs(call, [x for x in dying if x not in names], new))
        return replace(procedure, steps=(*renamed(steps, names), *copies))

    return tuple(map(change, procedures))


def _made_in_outputs(
    call: Call, temporaries: Sequence[Buffer], outputs: Sequence[Buffer]
) -> dict[Buffer, Buffer]:
    """Pairs temporaries that a call reads last with outputs that it can write over them."""
    pairs: dict[Buffer, Buffer] = {}
    for output, old in itertools.product(outputs, temporaries):
        is_free = old not in pairs and output not in pairs.values()
        if is_free and old.type == output.type and _may_overwrite(call, Copy(output, old)):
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
    reached: set[Value] = {body.params[read]}
    for node in body.nodes:
        if not reached.isdisjoint(node.inputs):
            if not isinstance(node.op, Elementwise):
                return False
            reached.add(node.output)
    places = {at for x, at in zip(body.results, kernel.positions, strict=True) if x in reached}
    return body.results[written] in reached and len(places) == 1 and not kernel.staged
