"""Removes the final copy of updated state or inputs: the producing kernel writes in place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ingot.ir.custom import Custom
from ingot.ir.graph import Value
from ingot.ir.plan import Buffer, Call, Copy, Kernel, Procedure, Step, accesses, renamed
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
        return replace(procedure, steps=(*renamed(steps, names), *copies))

    return tuple(map(change, procedures))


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
