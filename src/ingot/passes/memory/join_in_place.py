"""Has hot kernels write their pieces of a concatenation straight into its buffer.

Other readers of such a piece then find it there, by strides. Only the pieces that come from
elsewhere are still copied.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from itertools import groupby

from ingot.ir import access, indexing, layout, sizes
from ingot.ir.access import Piece
from ingot.ir.builder import Builder
from ingot.ir.graph import TensorType, Value
from ingot.ir.hot import PANEL, HotOp
from ingot.ir.identity import SharedKernels
from ingot.ir.indexing import Index
from ingot.ir.layout import Order
from ingot.ir.plan import Buffer, Call, Kernel, Procedure, Space, Step, accesses, map_blocks
from ingot.ir.primitives import Concat, Insert
from ingot.passes.graph.rewrite import keep

_FEWEST_BYTES = 1 << 16
"""Copying less costs next to nothing, while a kernel for each place in a buffer costs room."""


@dataclass(frozen=True)
class _Home:
    """The place of a piece's buffer within that of the whole."""

    piece: Buffer
    whole: Buffer
    order: Order
    """That of the whole."""
    index: Index
    """For each element of the piece, its index in the whole."""


def join_in_place(procedures: Sequence[Procedure]) -> tuple[Procedure, ...]:
    kernels = SharedKernels()
    return tuple(_Joiner(procedure, kernels).run() for procedure in procedures)


class _Joiner:
    def __init__(self, procedure: Procedure, kernels: SharedKernels) -> None:
        self.procedure, self.kernels = procedure, kernels
        self.writes = Counter(x for step in accesses(procedure.steps) for x in step.writes)
        self.reads = Counter(x for step in accesses(procedure.steps) for x in step.reads)

    def run(self) -> Procedure:
        return replace(self.procedure, steps=map_blocks(self.procedure.steps, self._block))

    def _block(self, steps: Sequence[Step]) -> list[Step]:
        reads = Counter(x for step in steps if isinstance(step, Call) for x in step.reads)
        local = {x for x in reads if reads[x] == self.reads[x]}
        result = list(steps)
        for at in reversed(range(len(result))):
            if isinstance(join := result[at], Call) and self._is_join(join):
                result = self._joined(result, at, join, local)
        return result

    def _is_private(self, buffer: Buffer) -> bool:
        return buffer.space is Space.ARENA and self.writes[buffer] == 1

    def _is_join(self, call: Call) -> bool:
        kernel, results = call.kernel, call.kernel.body.results
        if len(results) != 1 or not isinstance(results[0].op, Concat) or kernel.has_sizes_from_data:
            return False
        is_plain = kernel.positions == (indexing.axes(results[0].shape),)
        return is_plain and not kernel.fallible_nodes and self._is_private(call.writes[0])

    def _joined(self, steps: list[Step], at: int, join: Call, local: Set[Buffer]) -> list[Step]:
        """Replaces the call at `at`. Only calls among `steps` use the buffers in `local`."""
        (whole,) = join.kernel.body.results
        assert whole.node
        pieces, homes = access.pieces(whole.node), dict[Piece, _Home]()
        for piece in pieces:
            home = _home_of(piece, join)
            if home and home.piece in local and self._is_private(home.piece):
                is_new = all(home.piece is not x.piece for x in homes.values())
                if is_new and _can_move(home, steps, join):
                    homes[piece] = home
        if not homes:
            return steps
        runs = groupby(pieces, homes.__contains__)
        copies = [self._shared(_copying(join, [*run])) for is_placed, run in runs if not is_placed]
        self.writes[join.writes[0]] += len(homes)
        steps = [*steps[:at], *copies, *steps[at + 1 :]]
        for home in homes.values():
            for place, call in _users(home, steps):
                steps[place] = self._shared(_moved(call, home, join))
        return steps

    def _shared(self, call: Call) -> Call:
        return replace(call, kernel=self.kernels.share(call.kernel))


def _users(home: _Home, steps: Sequence[Step]) -> list[tuple[int, Call]]:
    calls = ((at, x) for at, x in enumerate(steps) if isinstance(x, Call))
    return [(at, call) for at, call in calls if home.piece in call.reads + call.writes]


def _can_move(home: _Home, steps: Sequence[Step], join: Call) -> bool:
    writer, *readers = (call for _, call in _users(home, steps))
    if home.piece not in writer.writes or not _stores_whole_vectors(writer.kernel, home):
        return False
    return all(_can_read_operands(_moved(x, home, join).kernel) for x in readers if x is not join)


def _home_of(piece: Piece, join: Call) -> _Home | None:
    """Where the buffer beneath a piece can lie, if the piece is all of it, in its own order."""
    kernel, (source, index) = join.kernel, layout.beneath(piece.value)
    (whole,), shape = kernel.body.results, piece.value.shape
    assert isinstance(whole.op, Concat)
    is_whole = source.type.numel == piece.value.type.numel
    if source.node or not is_whole or sizes.typical(source.type.nbytes) < _FEWEST_BYTES:
        return None
    order = kernel.orders[whole]
    in_order = indexing.address(indexing.axes(shape), indexing.dense_strides(shape, order))
    if layout.offset(source, index, kernel.orders) != in_order:
        return None
    offset = layout.offset(source, indexing.axes(source.shape), kernel.orders)
    place = indexing.shifted(indexing.unflatten(offset, shape, order), whole.op.axis, piece.start)
    return _Home(join.reads[kernel.body.params.index(source)], join.writes[0], order, place)


def _stores_whole_vectors(kernel: Kernel, home: _Home) -> bool:
    """Whether it is a hot kernel whose columns stay next to each other in the whole."""
    if not (node := kernel.hot_node):
        return False
    (result,), (*outer, width) = kernel.body.results, node.output.shape
    row, column = sizes.counter("i", sizes.product(outer)), sizes.counter("j", width)
    own = indexing.unflatten(row * width + column, result.shape, kernel.orders[result])
    strides = indexing.dense_strides(home.whole.type.shape, home.order)
    address = indexing.address(indexing.compose(home.index, result.shape, own), strides)
    split = sizes.linear_in(address, column)
    return sizes.at_most(PANEL, width) and split is not None and split[0] == 1


def _can_read_operands(kernel: Kernel) -> bool:
    if not (node := kernel.hot_node):
        return not kernel.custom_node
    assert isinstance(node.op, HotOp)
    places = [layout.placement(value, kernel.orders) for value in node.inputs]
    return all(
        place and node.op.accepts(at, value.shape, place[1])
        for at, (value, place) in enumerate(zip(node.inputs, places, strict=True))
    )


def _moved(call: Call, home: _Home, join: Call) -> Call:
    """The call, reading or writing the piece in its home."""
    editor = _Editor(call, home)
    results = [editor.new[x] for x in call.kernel.body.results]
    if home.piece in call.writes:
        editor.builder.origin = join.origins[-1]
        results = [editor.insert(results[0], home.whole, home.order, home.index)]
    writes = tuple(home.whole if x is home.piece else x for x in call.writes)
    return editor.finish(call.kernel, results, writes)


def _copying(join: Call, pieces: Sequence[Piece]) -> Call:
    """A call that writes only these neighbouring pieces of the concatenation."""
    editor, (whole,) = _Editor(join, None), join.kernel.body.results
    assert isinstance(whole.op, Concat)
    axis, order = whole.op.axis, join.kernel.orders[whole]
    part = editor.builder.concat([editor.new[x.value] for x in pieces], axis)
    nesting = tuple(x for x in join.kernel.nesting if part.shape[x] != 1)
    editor.orders.setdefault(part, tuple(x for x in order if part.shape[x] != 1))
    point = indexing.axes(part.shape)
    result = editor.insert(
        part, join.writes[0], order, indexing.shifted(point, axis, pieces[0].start)
    )
    loops = replace(join.kernel, domain=part.shape, nesting=nesting, positions=(point,))
    return editor.finish(loops, [result], join.writes)


class _Editor:
    """Copies the body of a call's kernel, in which a view of the whole replaces a piece."""

    def __init__(self, call: Call, home: _Home | None) -> None:
        kernel, self.builder = call.kernel, Builder()
        self.new: dict[Value, Value] = {}
        self.orders: dict[Value, Order] = {}
        self.buffers: dict[Value, Buffer] = {}
        for param, buffer in zip(kernel.body.params, call.reads, strict=True):
            if home and buffer is home.piece:
                whole = self._param(home.whole, home.whole.type)
                self.orders[whole] = home.order
                self.new[param] = self.builder.view(whole, param.shape, home.index)
            else:
                self.new[param] = self._param(buffer, param.type)
        for node, origin in zip(kernel.body.nodes, call.origins, strict=True):
            self.builder.origin = origin
            inputs = [self.new[x] for x in node.inputs]
            self.new.update(zip(node.outputs, keep(self.builder, node.op, inputs), strict=True))
        for old, new in self.new.items():
            self.orders.setdefault(new, kernel.orders[old])

    def _param(self, buffer: Buffer, type: TensorType) -> Value:
        param = self.builder.param(type)
        self.buffers[param] = buffer
        return param

    def insert(self, part: Value, whole: Buffer, order: Order, index: Index) -> Value:
        (result,) = self.builder.emit(Insert(whole.type.shape, index), part)
        self.orders[result] = order
        return result

    def finish(self, loops: Kernel, results: Sequence[Value], writes: tuple[Buffer, ...]) -> Call:
        """The new call, with the loops of that kernel, and without what it does not need."""
        body = self.builder.finish(results)
        used = {x for node in body.nodes for x in node.inputs + node.outputs}
        body = replace(body, params=tuple(x for x in body.params if x in used))
        reads = tuple(self.buffers[x] for x in body.params)
        kernel = replace(
            loops,
            body=body,
            orders={x: order for x, order in self.orders.items() if x in used},
            staged={self.new[x]: row for x, row in loops.staged.items() if self.new[x] in used},
            overwrites=loops.overwrites or not set(reads).isdisjoint(writes),
        )
        return Call(kernel, reads, writes, tuple(node.origin for node in body.nodes))
