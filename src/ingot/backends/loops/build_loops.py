"""Turns a Kernel into loops.

Each stored element is computed on demand from its index, and each statement goes into the
outermost loop that has all that it uses. This loop-invariant code motion is what hoists a row's
reductions out of the row.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import TypeAlias

from ingot.backends.loops.refine import Cut, Split, refinement
from ingot.backends.loops.scopes import Scope
from ingot.ir import access, indexing, layout, sizes
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.functions import FUNCTIONS, Combiner
from ingot.ir.graph import InvalidIRError, Node, Value, require
from ingot.ir.hot import HotOp, panel_of
from ingot.ir.indexing import Index
from ingot.ir.layout import Order
from ingot.ir.loops import (
    Apply,
    Block,
    Define,
    Fold,
    For,
    Formula,
    Literal,
    Load,
    Locate,
    Memory,
    Reserve,
    Sort,
    Store,
    Temp,
)
from ingot.ir.plan import Kernel
from ingot.ir.primitives import (
    Cast,
    Concat,
    Elementwise,
    Full,
    Gather,
    Indexed,
    Insert,
    Iota,
    Pointwise,
    Ranking,
    Reduce,
    Scan,
    Scatter,
    View,
)
from ingot.ir.sizes import Size, Symbol

TILES = {dtype: Memory("tile", dtype) for dtype in FLOATS}
TILE_STRIDE, ROW, ROWS, COLUMN, COLUMNS = TILE_SYMBOLS = tuple(
    sizes.variable(name) for name in ("stride", "row", "rows", "column", "columns")
)
"""The parameters of an epilogue."""

_MOST_LOOPS = 128
"""Past this, loops are no longer divided just to simplify their bodies."""

Read: TypeAlias = tuple[Value, Index]


def operand_memory(kernel: Kernel) -> dict[Value, Memory]:
    """The memory of each parameter and result, in the order of a call's operands."""
    body = kernel.body
    inputs = {x: Memory(f"in{number}", x.dtype) for number, x in enumerate(body.params)}
    return inputs | {x: Memory(f"out{number}", x.dtype) for number, x in enumerate(body.results)}


def build_lines(kernel: Kernel, axes: Order) -> Block:
    """The loops of a chain's stage. The last statement loops over the lines that `axes` count."""
    builder = _LoopBuilder(kernel)
    builder.lines(axes)
    return tuple(builder.root.statements)


def build_loops(kernel: Kernel) -> Block:
    """The loops of a kernel; for a hot kernel, those of its epilogue."""
    builder = _LoopBuilder(kernel)
    if node := kernel.hot_node:
        builder.epilogue(node.output)
    elif isinstance(kernel.body.results[0].op, Scatter):
        builder.scatter()
    else:
        builder.stores()
    return tuple(builder.root.statements)


@dataclass(frozen=True)
class _Nest:
    """The body of a loop nest. `visit` gets each read as soon as its index is defined."""

    visit: Callable[[Scope, Value, Index], Temp | None]
    combiner: Combiner | None = None
    """Combines what `visit` returns."""


class _LoopBuilder:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.orders = kernel, kernel.orders
        self.memory = operand_memory(kernel)
        self.results = dict(zip(kernel.stored, kernel.body.results, strict=True))
        self.sites = {node: site for site, node in enumerate(kernel.fallible_nodes)}
        self.root = Scope()
        self.numbers = count()
        self.loop_count = 0
        self.tile: dict[Value, Temp] = {}
        self.inside: dict[Node, access.Piece] = {}
        """For a stored concatenation, the piece whose loops are being built."""

    def stores(self) -> None:
        kernel = self.kernel
        point = tuple(self._counter(size) for size in kernel.domain)
        reads = [
            (result, indexing.compose(position, kernel.domain, point))
            for result, position in zip(kernel.stored, kernel.positions, strict=True)
        ]
        counters = [point[axis] for axis in kernel.nesting]
        op = reads[0][0].op
        if kernel.accumulated:
            self._accumulating(point, dict(reads))
        elif isinstance(op, Scan | Ranking):
            counters = [counter for counter in counters if counter != point[op.axis]]
            whole_row = _Nest(self._scan if isinstance(op, Scan) else self._sort)
            self._nest(self.root, counters, reads, whole_row, refine=False)
        else:
            for at, (value, index) in enumerate(reads):
                if isinstance(join := value.op, Concat) and value.shape[join.axis] == 1:
                    # Sizes decide which piece has the one element, so it needs a loop to cut.
                    counters.insert(0, counter := sizes.counter(f"i{next(self.numbers)}", 1))
                    reads[at] = value, (*index[: join.axis], counter, *index[join.axis + 1 :])
            self._nest(self.root, counters, reads, _Nest(self._store))

    def _accumulating(self, point: Index, reads: Mapping[Value, Index]) -> None:
        """Each part of the rows first clears its totals, and then passes over the rows."""
        totals = {x: x.op for x in self.kernel.accumulated if isinstance(x.op, Reduce)}
        first = min(axis for op in totals.values() for axis in op.axes)

        def clear(scope: Scope, total: Value, index: Index) -> None:
            start = Literal(self._temp(total.dtype), totals[total].combiner.identity(total.dtype))
            address = layout.offset(total, index, self.orders)
            scope.add(Store(self.memory[total], address, scope.once(total, start)))

        def visit(scope: Scope, value: Value, index: Index) -> None:
            if value in totals:
                columns = tuple(map(self._counter, value.shape[first:]))
                whole = [(value, (*index[:first], *columns))]
                self._nest(scope, columns, whole, _Nest(clear), refine=False)
            elif value in reads:
                self._store(scope, value, index)
            for total, op in totals.items():
                if total.operands[0] is value:
                    kept = tuple(at for axis, at in enumerate(index) if axis not in op.axes)
                    address = layout.offset(total, kept, self.orders)
                    element = self._value(scope, value, index)
                    scope.add(Store(self.memory[total], address, element, op.combiner))

        parts = {x: (*point[:first], *[0] * (x.rank - first)) for x in totals}
        everything = {**reads, **parts, **{x.operands[0]: point for x in totals}}
        self._nest(self.root, point, list(everything.items()), _Nest(visit))

    def lines(self, axes: Order) -> None:
        (stored,), domain = self.kernel.stored, self.kernel.domain
        point, outer = tuple(map(self._counter, domain)), tuple(domain[axis] for axis in axes)
        line = sizes.counter("line", sizes.product(outer))
        body = self._open(self.root, line)
        for axis, position in zip(axes, indexing.unflatten(line, outer), strict=True):
            counter = point[axis]
            assert isinstance(counter, Symbol)
            body.add(Define(counter, position))
        inner = [point[axis] for axis in self.kernel.nesting[len(axes) :]]
        self._nest(body, inner, [(stored, point)], _Nest(self._store))
        self.root.add(For(line, 0, sizes.product(outer), tuple(body.statements)))

    def scatter(self) -> None:
        (result,) = self.kernel.body.results
        node, op = result.node, result.op
        assert node is not None and isinstance(op, Scatter)

        def update(scope: Scope, updates: Value, index: Index) -> None:
            value = self._value(scope, updates, index)
            address = layout.offset(result, self._picked(scope, node, index), self.orders)
            scope.add(Store(self.memory[result], address, value, op.combiner))

        point = tuple(self._counter(size) for size in self.kernel.domain)
        # Threads share a single nest, so the loops may be split but not cut.
        uncut = frozenset(self.kernel.body.nodes)
        self._nest(self.root, point, [(node.inputs[1], point)], _Nest(update), done=uncut)

    def epilogue(self, product: Value) -> None:
        width = product.shape[-1]
        row = sizes.counter("i", sizes.product(product.shape[:-1]))
        column = sizes.counter("j", width)
        rows = self._open(self.root, row)
        columns = self._open(rows, column)
        self.tile[product] = self._temp(product.dtype)
        in_tile = (row - ROW) * TILE_STRIDE + column - COLUMN
        columns.add(Load(self.tile[product], TILES[product.dtype], in_tile))
        (result,) = self.kernel.stored
        index = indexing.unflatten(row * width + column, result.shape, self.orders[result])
        self._store(columns, result, index)
        assert isinstance(product.op, HotOp)
        group = product.op.group_width(*(x.type for x in product.operands))
        panel = panel_of(product.dtype)
        step = panel if group % panel == 0 else 1
        # Written as multiples, the bounds show that every vector is full.
        start, stop = COLUMN // step * step, (COLUMN + COLUMNS) // step * step
        rows.add(For(column, start, stop, tuple(columns.statements)))
        self.root.add(For(row, ROW, ROW + ROWS, tuple(rows.statements)))

    def _nest(
        self,
        scope: Scope,
        counters: Sequence[Size],
        reads: Sequence[Read],
        nest: _Nest,
        refine: bool = True,
        done: frozenset[Node] = frozenset(),
    ) -> Temp | None:
        """Builds loops over `counters`, outermost first. A 0 among them stands for no loop."""
        pending = [counter for counter in counters if isinstance(counter, Symbol)]
        result, unfinished = None, []
        for value, index in reads:
            if any(not sizes.symbols(at).isdisjoint(pending) for at in index):
                unfinished.append((value, index))
            else:
                result = nest.visit(scope, value, index)
        if not pending:
            return result
        counter, *inner = pending
        extent = counter.extent
        assert extent is not None

        def divided(parts: Sequence[Size], position: Size, done: frozenset[Node]) -> Temp | None:
            moved = [
                (value, tuple(sizes.substitute(at, {counter: position}) for at in index))
                for value, index in unfinished
            ]
            return self._nest(scope, [*parts, *inner], moved, nest, refine, done)

        division = refinement(counter, unfinished, self.orders, done) if refine else None
        affordable = self.loop_count < _MOST_LOOPS
        if isinstance(division, Split) and affordable:
            outer, within = self._counter(extent // division.factor), self._counter(division.factor)
            return divided([outer, within], outer * division.factor + within, done)
        if isinstance(division, Cut) and (affordable or division.concat is unfinished[0][0].node):
            pieces = _stored_pieces(division, counter, unfinished)
            for at, (start, stop) in enumerate(pairwise(division.edges)):
                if stop != start:
                    if pieces and nest.visit == self._store:
                        # Once this loop is split, the piece may not be provable from the index.
                        self.inside[division.concat] = pieces[at]
                    step = self._counter(stop - start)
                    part = divided([step], start + step, done | {division.concat})
                    result = self._combine(scope, nest, result, part)
            self.inside.pop(division.concat, None)
            return result
        body = self._open(scope, counter)
        element = self._nest(body, inner, unfinished, nest, refine)
        fold = None
        if nest.combiner and element:
            fold = Fold(self._temp(element.dtype), nest.combiner, element)
        scope.add(For(counter, 0, extent, tuple(body.statements), fold))
        return fold.result if fold else None

    def _combine(
        self, scope: Scope, nest: _Nest, left: Temp | None, right: Temp | None
    ) -> Temp | None:
        if nest.combiner and left and right:
            return self._apply(scope, Pointwise(nest.combiner.function), left.dtype, left, right)
        return right

    def _store(self, scope: Scope, value: Value, index: Index) -> None:
        element, result = self._value(scope, value, index), self.results[value]
        if isinstance(result.op, Insert):
            index = indexing.compose(result.op.index, value.shape, index)
        scope.add(Store(self.memory[result], layout.offset(result, index, self.orders), element))

    def _scan(self, scope: Scope, value: Value, index: Index) -> None:
        assert isinstance(value.op, Scan)
        counter, address = index[value.op.axis], layout.offset(value, index, self.orders)
        if not isinstance(counter, Symbol):
            counter = sizes.counter(f"i{next(self.numbers)}", 1)
        body = self._open(scope, counter)
        element = self._value(body, value.operands[0], index)
        if wide := value.op.accumulator:
            element = self._apply(body, Cast(wide), wide, element)
        fold = Fold(self._temp(element.dtype), value.op.combiner, element)
        rounding = (
            [Apply(self._temp(value.dtype), Cast(value.dtype), (fold.result,))] if wide else []
        )
        store = Store(self.memory[value], address, rounding[0].result if wide else fold.result)
        length = value.shape[value.op.axis]
        scope.add(For(counter, 0, length, tuple(body.statements), fold, (*rounding, store)))

    def _sort(self, scope: Scope, value: Value, index: Index) -> None:
        assert isinstance(value.op, Ranking)
        (keys,), axis, (first, keep) = value.operands, value.op.axis, value.op.ranks
        room = Memory(f"row{next(self.numbers)}", DType.int64, scratch=True)

        def fill(inner: Scope, keys: Value, at: Index) -> None:
            inner.add(Store(room, at[axis], self._value(inner, keys, at)))

        def drain(inner: Scope, value: Value, at: Index) -> None:
            position = self._temp(DType.int64)
            inner.add(Load(position, room, keys.shape[axis] + first + at[axis]))
            inner.add(Store(self.memory[value], layout.offset(value, at, self.orders), position))

        scope.add(Reserve(room, 4 * keys.shape[axis]))
        self._nest(scope, [index[axis]], [(keys, index)], _Nest(fill))
        scope.add(Sort(room, keys.shape[axis], first, keep))
        kept = (*index[:axis], self._counter(keep), *index[axis + 1 :])
        self._nest(scope, [kept[axis]], [(value, kept)], _Nest(drain), refine=False)

    def _value(self, scope: Scope, value: Value, index: Index) -> Temp:
        """The element of `value` at `index`, for use in `scope`."""
        while isinstance(view := value.op, View):
            value, index = value.operands[0], indexing.compose(view.index, view.shape, index)
        if value in self.tile:
            return self.tile[value]
        if value.node is None:
            return self._load(scope, value, index)
        if isinstance(known := scope.recall((value, index)), Temp):
            return known
        if value in self.kernel.staged:
            element = self._staged(scope, value, index)
        else:
            element = self._compute(scope, value.node, index)
        scope.remember((value, index), element)
        return element

    def _compute(self, scope: Scope, node: Node, index: Index) -> Temp:
        dtype = node.output.dtype
        match node.op:
            case Full(value=number):
                return scope.once((dtype, repr(number)), Literal(self._temp(dtype), number))
            case Iota(type, formula):
                return self._formula(
                    scope, dtype, indexing.compose((formula,), type.shape, index)[0]
                )
            case Elementwise() as op:
                operands = [self._value(scope, operand, index) for operand in node.inputs]
                site = self.sites.get(node)
                guarded = site is not None and _may_be_empty(node.output)
                return self._apply(scope, op, dtype, *operands, site=site, guarded=guarded)
            case Gather():
                return self._value(scope, node.inputs[0], self._picked(scope, node, index))
            case Concat(axis) if piece := self.inside.get(node):
                within = (*index[:axis], index[axis] - piece.start, *index[axis + 1 :])
                return self._value(scope, piece.value, within)
            case Concat(axis):
                return self._chosen(scope, index[axis], access.pieces_at(node, index), dtype)
            case Reduce(combiner, axes):
                source = node.inputs[0]
                inside = access.reduced_index(node, index, lambda _, size: self._counter(size))
                counters = [inside[axis] for axis in self.orders[source] if axis in axes]
                home = _home(scope, node.output.shape, index)
                total = self._nest(home, counters, [(source, inside)], _Nest(self._value, combiner))
                assert total is not None
                return total
        raise InvalidIRError(f"{node.op} cannot be computed an element at a time")

    def _chosen(
        self, scope: Scope, at: Size, pieces: Sequence[tuple[access.Piece, Index]], dtype: DType
    ) -> Temp:
        if not pieces:
            # No element has this index, so the loop around it never runs.
            return scope.once((dtype, "0"), Literal(self._temp(dtype), 0))
        element = None
        for piece, index in pieces:
            readable = len(pieces) == 1 or sizes.at_most(piece.start + 1, piece.stop)
            require(readable, "a piece that may be empty would be read")
            candidate = self._value(scope, piece.value, index)
            if element:
                reached = self._formula(scope, DType.bool, at - piece.start)
                where = Pointwise(FUNCTIONS["where"])
                candidate = self._apply(scope, where, dtype, reached, candidate, element)
            element = candidate
        assert element is not None
        return element

    def _picked(self, scope: Scope, node: Node, index: Index) -> Index:
        """The index into the first operand of a gather or a scatter, checked."""
        assert isinstance(node.op, Indexed)
        source, shape = node.inputs[0], node.inputs[1].shape
        tensors = iter(node.inputs[len(node.inputs) - node.op.picks.count(None) :])
        picked: list[Size] = []
        for pick, limit in zip(node.op.picks, source.shape, strict=True):
            if pick is None:
                element = self._value(scope, next(tensors), index)
                symbol = sizes.counter(f"p{next(self.numbers)}", limit)
                locate = Locate(symbol, element, limit, node.op.wraps, self.sites[node])
                key = element, limit, node.op.wraps
                picked.append(scope.once(key, locate, _may_be_empty(node.inputs[1])))
            else:
                picked += indexing.compose((pick,), shape, index)
        return tuple(picked)

    def _staged(self, scope: Scope, value: Value, index: Index) -> Temp:
        row = [axis for axis in self.orders[value] if axis in self.kernel.staged[value]]
        fixed = tuple(0 if axis in row else at for axis, at in enumerate(index))
        strides = indexing.dense_strides(value.shape, row)
        memory = scope.recall(("row", value, fixed))
        if not isinstance(memory, Memory):
            others = [axis for axis in range(value.rank) if axis not in row]
            home = _home(scope, [value.shape[x] for x in others], [index[x] for x in others])
            memory = scratch = Memory(f"row{next(self.numbers)}", value.dtype, scratch=True)
            home.add(Reserve(scratch, sizes.product(value.shape[axis] for axis in row)))
            home.remember(("row", value, fixed), scratch)

            def fill(inner: Scope, value: Value, index: Index) -> None:
                assert value.node is not None
                element = self._compute(inner, value.node, index)
                inner.add(Store(scratch, indexing.address(index, strides), element))

            inside = tuple(
                self._counter(value.shape[axis]) if axis in row else at
                for axis, at in enumerate(index)
            )
            self._nest(home, [inside[axis] for axis in row], [(value, inside)], _Nest(fill))
        address = indexing.address(index, strides)
        return scope.once((memory, address), Load(self._temp(value.dtype), memory, address))

    def _load(self, scope: Scope, value: Value, index: Index) -> Temp:
        memory, address = self.memory[value], layout.offset(value, index, self.orders)
        load = Load(self._temp(value.dtype), memory, address)
        return scope.once((memory, address), load, _may_be_empty(value))

    def _formula(self, scope: Scope, dtype: DType, size: Size) -> Temp:
        return scope.once((dtype, size), Formula(self._temp(dtype), size))

    def _apply(
        self,
        scope: Scope,
        op: Elementwise,
        dtype: DType,
        *operands: Temp,
        site: int | None = None,
        guarded: bool = False,
    ) -> Temp:
        return scope.once((op, operands), Apply(self._temp(dtype), op, operands, site), guarded)

    def _open(self, parent: Scope, counter: Symbol) -> Scope:
        assert counter.extent is not None
        # A kernel whose domain is empty is not run at all.
        runs = counter.extent in self.kernel.domain or sizes.at_most(1, counter.extent)
        self.loop_count += 1
        return Scope(parent, counter, skippable=not runs)

    def _counter(self, extent: Size) -> Size:
        return 0 if extent == 1 else sizes.counter(f"i{next(self.numbers)}", extent)

    def _temp(self, dtype: DType) -> Temp:
        return Temp(f"t{next(self.numbers)}", dtype)


def _stored_pieces(cut: Cut, counter: Symbol, reads: Sequence[Read]) -> list[access.Piece]:
    """The pieces of a concatenation, if it is the only read and the cut gives each a loop."""
    (value, index), *others = reads
    if others or value.node is not cut.concat or not isinstance(value.op, Concat):
        return []
    pieces = access.pieces(cut.concat)
    is_whole = index[value.op.axis] == counter and counter.extent == pieces[-1].stop
    return pieces if is_whole else []


def _may_be_empty(value: Value) -> bool:
    """If so, an element of it exists only because the loop around its use runs."""
    return not sizes.at_most(1, value.type.numel)


def _home(scope: Scope, shape: Sequence[Size], index: Sequence[Size]) -> Scope:
    """The outermost scope in which the row at `index` is known, and exists."""
    used = [sizes.symbols(at) for at in index]
    # Along an axis of size 0 or 1 an index may have been simplified to 0, which no loop guards.
    guarded = any(
        all(x.extent is None for x in symbols) and not sizes.at_most(1, size)
        for size, symbols in zip(shape, used, strict=True)
    )
    return scope.home((x for symbols in used for x in symbols), guarded)
