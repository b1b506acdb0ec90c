"""Fuses each entry point's Graph, and turns it into calls on buffers. Equal kernels are shared."""

from collections.abc import Collection, Iterator, Sequence

from ingot.ir.control import Branch, Loop, While
from ingot.ir.custom import Custom
from ingot.ir.graph import Graph, Node, Value, Weight
from ingot.ir.identity import SharedKernels
from ingot.ir.layout import row_major
from ingot.ir.measuring import Measure, Require
from ingot.ir.plan import (
    Buffer,
    Call,
    CheckSizes,
    Choose,
    Copy,
    Kernel,
    Leave,
    Procedure,
    ReadSize,
    Repeat,
    Space,
    Step,
)
from ingot.ir.primitives import Constant, Scatter
from ingot.ir.program import Entry, Program
from ingot.passes.fusion.fuse import fuse
from ingot.passes.fusion.groups import Group
from ingot.passes.graph.choose_layouts import Layouts


def bufferize(program: Program, traffic_cost: int) -> tuple[Procedure, ...]:
    bufferizer = _Bufferizer(traffic_cost)
    return tuple(bufferizer.entry(entry) for entry in program.entries)


class _Bufferizer:
    def __init__(self, traffic_cost: int) -> None:
        self.layouts, self.traffic_cost = Layouts(), traffic_cost
        self.kernels = SharedKernels()
        self.shared: dict[tuple[Space, Weight], Buffer] = {}
        self.buffers: dict[Value, Buffer] = {}
        self.reasons: dict[Value, str] = {}

    def entry(self, entry: Entry) -> Procedure:
        signature, graph = entry.signature, entry.graph
        inputs, outputs = len(signature.inputs), len(signature.outputs)
        ported = graph.params[:inputs] + graph.results[:outputs]
        ports = tuple(Buffer(value.type, Space.PORT) for value in ported)
        self.buffers.update(zip(map(_holder, ported), ports, strict=True))
        for param, weight in zip(graph.params[inputs:], signature.state, strict=True):
            self.buffers[param] = self._shared(Space.STATE, weight)
        steps = list(self._steps(graph))
        steps += (Copy(self._buffer(new), self._buffer(old)) for old, new in entry.updates.items())
        return Procedure(signature, ports, tuple(steps))

    def _steps(self, graph: Graph) -> Iterator[Step]:
        fusion = fuse(graph, self.layouts, self.traffic_cost)
        self.reasons.update(fusion.reasons)
        for unit in fusion.units:
            if isinstance(unit, Group):
                yield self._call(unit)
            elif isinstance(unit.op, Custom):
                yield self._custom_call(unit)
            elif isinstance(unit.op, Measure):
                yield ReadSize(unit.op.symbol, self._buffer(unit.inputs[0]), unit.origin)
            elif isinstance(unit.op, Require):
                yield CheckSizes(unit.op.margin, f"{unit.op.message}, in {unit.origin}")
            elif isinstance(unit.op, Branch):
                then, otherwise = (self._arm(unit, body) for body in unit.op.bodies)
                yield Choose(self._buffer(unit.inputs[0]), then, otherwise)
            else:
                assert isinstance(unit.op, Loop | While)
                yield from self._loop(unit, unit.op)

    def _call(self, group: Group) -> Call:
        return self._call_of(*group.finish(self.layouts), list(group.stores))

    def _custom_call(self, node: Node) -> Call:
        inner = Node(node.op, tuple(Value(value.type) for value in node.inputs), node.origin)
        orders = {value: row_major(value.shape) for value in inner.inputs + inner.outputs}
        kernel = Kernel(Graph(inner.inputs, (inner,), inner.outputs), (), (), (), orders)
        return self._call_of(kernel, node.inputs, node.outputs)

    def _call_of(self, kernel: Kernel, reads: Sequence[Value], writes: Sequence[Value]) -> Call:
        origins = tuple(node.origin for node in kernel.body.nodes)
        return Call(self.kernels.share(kernel), self._all(reads), self._all(writes), origins)

    def _arm(self, node: Node, body: Graph) -> tuple[Step, ...]:
        self.buffers.update(zip(map(_holder, body.results), self._all(node.outputs), strict=True))
        return tuple(self._steps(body))

    def _loop(self, node: Node, loop: Loop | While) -> Iterator[Step]:
        count = len(node.inputs)
        carried, stacks = self._all(node.outputs[:count]), self._all(node.outputs[count:])
        for body in loop.bodies:
            self.buffers.update(zip(body.params, carried, strict=True))

        def carry(sources: Sequence[Buffer], appended: Collection[int]) -> Iterator[Step]:
            # The sizes come first, since reading one checks that the buffers have room for it.
            for symbol, source in zip(loop.defined_sizes, sources, strict=False):
                yield ReadSize(symbol, source, node.origin)
            for at, (source, target) in enumerate(zip(sources, carried, strict=False)):
                if source is not target:
                    end = target.type.nbytes - source.type.nbytes
                    yield Copy(source, target, end if at in appended else 0)

        yield from carry(self._all(node.inputs), ())
        steps = list(self._steps(loop.body))
        results = self._all(loop.body.results)
        steps += carry(results, loop.appended if isinstance(loop, While) else ())
        if isinstance(loop, While):
            test = (*self._steps(loop.test), Leave(self._buffer(loop.test.results[0])))
            yield Repeat(None, (*test, *steps))
            return
        for result, stack in zip(results[count:], stacks, strict=True):
            steps.append(Copy(result, stack, loop.counter * result.type.nbytes))
        yield Repeat(loop.counter, tuple(steps))

    def _all(self, values: Sequence[Value]) -> tuple[Buffer, ...]:
        return tuple(map(self._buffer, values))

    def _buffer(self, value: Value) -> Buffer:
        if isinstance(value.op, Constant):
            return self._shared(Space.WEIGHTS, value.op.weight)
        value = _holder(value)
        if value not in self.buffers:
            reason = self.reasons.get(value, "control flow or custom C makes it")
            self.buffers[value] = Buffer(value.type, Space.ARENA, reason=reason)
        return self.buffers[value]

    def _shared(self, space: Space, weight: Weight) -> Buffer:
        return self.shared.setdefault((space, weight), Buffer(weight.type, space, weight))


def _holder(value: Value) -> Value:
    """The value whose buffer holds `value`. A scatter writes over its base."""
    while isinstance(value.op, Scatter):
        value = value.operands[0]
    return value
