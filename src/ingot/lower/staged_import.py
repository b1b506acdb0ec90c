"""Imports a model's own branches and loops, in which sizes may differ between arms and rounds."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule

from ingot import torch_compat
from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.control import Branch, While
from ingot.ir.dtypes import DType
from ingot.ir.graph import Graph, Node, TensorType, Value
from ingot.ir.measuring import Measure
from ingot.ir.sizes import Expr, Shape, Size, Symbol
from ingot.lower import arithmetic, complex_values
from ingot.lower.complex_values import Complex
from ingot.lower.control_flow import InsertionPoint, Items, fitted
from ingot.lower.symbolic import NotASizeError, SizeTable

_SCALAR = TensorType(DType.int64, ())

Arm: TypeAlias = tuple[Builder, Sequence[Value]]
"""An open Builder, and its results."""


def import_branch(
    at: InsertionPoint,
    examples: Sequence[torch.Tensor],
    condition: Any,
    then: GraphModule,
    otherwise: GraphModule,
    operands: Items,
    by_size: bool,
) -> Items:
    if isinstance(condition, bool):
        results = at.inline(then if condition else otherwise, operands)
        return _as_examples(at, examples, at.store(results))
    arms = (_import_arm(at, x, operands, by_size) for x in (then, otherwise))
    return _as_examples(at, examples, at.builder.emit(branch_of(*arms), at.truth(condition)))


def branch_of(then: Arm, otherwise: Arm) -> Branch:
    """Finishes two arms. Where their results differ in size, both measure a new one."""
    (first, ours), (second, theirs) = then, otherwise
    hidden = {x for arm in (first, second) for node in arm.nodes for x in node.op.defined_sizes}

    @functools.cache
    def either(*options: Size) -> Size:
        if options[0] == options[1] and sizes.symbols(options[0]).isdisjoint(hidden):
            return options[0]
        symbol = first.new_size(_largest([sizes.bound_without(x, hidden) for x in options]))
        for arm, option in zip((first, second), options, strict=True):
            arm.emit(Measure(symbol), arm.iota((), option))
        return symbol

    shapes = [tuple(map(either, x.shape, y.shape)) for x, y in zip(ours, theirs, strict=True)]
    graphs = [
        arm.finish([_viewed_as(arm, *x) for x in zip(results, shapes, strict=True)])
        for arm, results in ((first, ours), (second, theirs))
    ]
    return Branch(*graphs)


def _import_arm(at: InsertionPoint, module: GraphModule, operands: Items, by_size: bool) -> Arm:
    """An arm that sizes choose may be invalid for other sizes. Then it measures them for itself.

    Its conditions are thereby checked when it runs, and not when the entry point is called.
    """
    conditions, arm = at.builder.conditions, at.branch()
    count, results = len(conditions), arm.store(arm.inline(module, operands))
    nodes = arm.builder.finish(results).walk()
    if not by_size or (len(conditions) == count and _has_valid_shapes(nodes)):
        return arm.builder, results
    del conditions[count:]
    arm = at.branch()
    own = _measure_arguments(arm)
    return arm.builder, arm.store(arm.inline(module, _in_sizes(arm.builder, operands, own)))


def _has_valid_shapes(nodes: Iterable[Node]) -> bool:
    return all(sizes.at_most(0, size) for node in nodes for x in node.outputs for size in x.shape)


def _measure_arguments(at: InsertionPoint) -> dict[Symbol, Size]:
    """Replaces the sizes of the inputs by sizes from data, which are checked where used."""
    own = {x: at.builder.measure(at.builder.iota((), x), x) for x in at.sizes.argument_symbols}
    at.sizes.substitute(own)
    return own


def _in_sizes(builder: Builder, items: Items, equal: Mapping[Symbol, Size]) -> list[Any]:
    def one(item: Any) -> Any:
        if isinstance(item, Complex):
            return item.map(one)
        if isinstance(item, Value):
            return _viewed_as(builder, item, tuple(map(one, item.shape)))
        return sizes.substitute(item, equal) if isinstance(item, Expr) else item

    return list(map(one, items))


def import_loop(
    at: InsertionPoint,
    examples: Sequence[torch.Tensor],
    body: GraphModule,
    initial: Items,
    operands: Items,
    count: Any,
    stops: bool,
    appended: Collection[int],
) -> Items:
    """A body that some sizes skip may be invalid for them, and then measures them too."""
    builder, values = at.builder, at.store(initial)

    def results(at: InsertionPoint, equal: Mapping[Symbol, Size]) -> Sequence[Value]:
        first, given, (rounds,) = (
            _in_sizes(builder, x, equal) for x in (values, operands, [count])
        )
        loop = _LoopImport(at, body, first, given, rounds, stops, appended)
        return loop.counted() or loop.general()

    nodes, conditions = len(builder.nodes), len(builder.conditions)
    final = results(at, {})
    may_skip = isinstance(count, Expr) and not (sizes.from_data(count) or sizes.at_most(1, count))
    added = Graph((), tuple(builder.nodes[nodes:]), ()).walk()
    if may_skip and (len(builder.conditions) > conditions or not _has_valid_shapes(added)):
        del builder.nodes[nodes:], builder.conditions[conditions:]
        own = _measure_arguments(inner := dataclasses.replace(at, sizes=at.sizes.copy()))
        back: dict[Symbol, Size] = {y: x for x, y in own.items() if isinstance(y, Symbol)}
        final = _in_sizes(builder, results(inner, own), back)
    return _as_examples(at, examples, final)


@dataclass
class _Round:
    """One import of a loop's body, whose Builder is still open."""

    point: InsertionPoint
    sizes: list[Symbol]
    """The sizes that may change from round to round."""
    number: Value
    results: list[Value]
    next_sizes: list[Size]


class _LoopImport:
    def __init__(
        self,
        at: InsertionPoint,
        body: GraphModule,
        initial: Sequence[Value],
        operands: Items,
        count: Any,
        stops: bool,
        appended: Collection[int],
    ) -> None:
        self._at, self._body, self._initial, self._operands = at, body, initial, operands
        self._count, self._stops, self._appended = count, stops, appended
        self._params = body.graph.find_nodes(op="placeholder")[1:][: len(initial)]
        self._examples = [param.meta["val"] for param in self._params]
        self._varying = _open_sizes(at.sizes, self._examples)

    def counted(self) -> Sequence[Value] | None:
        """A `Loop`, if the count is a size, and all that changes size is only appended to."""
        at, initial = self._at, self._initial
        results = self._body.graph.output_node().args[0]
        carried = [x for x in range(len(initial)) if x not in self._appended]
        fixed = [self._examples[x] for x in carried]
        fixed += (results[x].meta["val"] for x in self._appended)  # type: ignore[index,union-attr]
        is_read = any(self._params[x].users for x in self._appended)
        is_counted = isinstance(self._count, int | Expr) and not self._stops
        if not is_counted or is_read or _open_sizes(at.sizes, fixed):
            return None

        def iterate(inner: Builder, counter: Size, params: Sequence[Value]) -> list[Value]:
            body, values = at.iteration(inner, counter), dict(zip(carried, params, strict=True))
            items = _as_examples(body, self._examples, [*map(values.get, range(len(initial)))])
            given = body.store(
                body.inline(self._body, [inner.iota((), counter), *items, *self._operands])
            )
            following = [fitted(inner, given[x], values[x].type) for x in carried]
            return following + [given[x] for x in self._appended]

        start = [
            fitted(at.builder, initial[x], _stored_type(at.sizes, self._examples[x]))
            for x in carried
        ]
        outputs = at.builder.loop(sizes.maximum(self._count, 0), start, iterate)
        final = dict(zip([*carried, *self._appended], outputs, strict=True))
        for position in self._appended:
            rounds, rows, *rest = final[position].shape
            added = at.builder.reshape(final[position], (rounds * rows, *rest))
            final[position] = at.builder.concat([initial[position], added], 0)
        return [final[position] for position in range(len(initial))]

    def general(self) -> Sequence[Value]:
        """A `While`. It carries the sizes, the round's number, the values and the generator."""
        at, builder = self._at, self._at.builder
        first = [self._initial[position].shape[axis] for position, axis in self._varying.values()]
        round = self._round([None] * len(first))
        # A symbol holds its bound, so the body has to be imported again once that is known.
        bounds = [self._bound(round, *x) for x in zip(round.sizes, first, strict=True)]
        if any(bound is not None for bound in bounds):
            round = self._round(bounds)
        body = round.point.builder
        types = [_stored_type(round.point.sizes, x) for x in self._examples]
        initial = [builder.iota((), size) for size in (*first, 0)]
        initial += (
            _fitted_except(builder, *x, round.sizes) for x in zip(self._initial, types, strict=True)
        )
        results = [body.iota((), size) for size in round.next_sizes]
        results.append(body.pointwise("add", round.number, 1))
        remeasured: dict[Size, Size] = {}
        for result, type in zip(round.results, types, strict=True):
            value = _fitted_except(body, result, type, round.sizes)
            results.append(_independent_of(body, value, round.sizes, remeasured))
        if round.point.draws.state:
            initial.append(at.draws.key())
            results.append(round.point.draws.advanced())
        skipped = len(first) + 1
        loop = While(
            self._test(body.params, skipped - 1),
            body.finish(results),
            tuple(round.sizes),
            tuple(skipped + position for position in self._appended),
        )
        return builder.emit(loop, *initial)[skipped:][: len(types)]

    def _round(self, bounds: Sequence[Size | None]) -> _Round:
        point = self._at.while_body()
        builder, symbols = point.builder, [self._at.builder.new_size(x) for x in bounds]
        for size, symbol in zip(self._varying, symbols, strict=True):
            point.sizes.define(size, symbol)
            builder.param(_SCALAR)
        number = builder.param(_SCALAR)
        params = [builder.param(_stored_type(point.sizes, x)) for x in self._examples]
        items = _as_examples(point, self._examples, params)
        results = point.store(point.inline(self._body, [number, *items, *self._operands]))
        next_sizes = [
            results[position].shape[axis] + (symbol if position in self._appended else 0)
            for symbol, (position, axis) in zip(symbols, self._varying.values(), strict=True)
        ]
        return _Round(point, symbols, number, results, next_sizes)

    def _bound(self, round: _Round, symbol: Symbol, first: Size) -> Size | None:
        """A bound on a size in all rounds, if it shrinks, stays under a cap, or grows steadily."""
        own = {x for node in round.point.builder.nodes for x in node.op.defined_sizes}
        following = round.next_sizes[round.sizes.index(symbol)]
        if (step := sizes.bound_without(following, own)) is None:
            return None
        if sizes.at_most(step, symbol):
            return first
        if (cap := sizes.bound_without(step, round.sizes)) is not None:
            return sizes.maximum(first, cap)
        growth = sizes.bound_without(step - symbol, round.sizes)
        if growth is None or not isinstance(self._count, int | Expr):
            return None
        return first + sizes.maximum(self._count, 0) * sizes.maximum(growth, 0)

    def _test(self, params: Sequence[Value], number_at: int) -> Graph:
        def goes_on(builder: Builder, carried: Sequence[Value]) -> list[Value]:
            number, *values = carried[number_at:]
            truth = builder.full((), True, DType.bool)
            if self._count is not None:
                truth = builder.pointwise("lt", number, arithmetic.as_tensor(builder, self._count))
            if self._stops:
                truth = builder.pointwise("and", truth, builder.pointwise("eq", values[0], 0))
            return [truth]

        return self._at.builder.body(params, goes_on)


def _open_sizes(table: SizeTable, examples: Sequence[Any]) -> Mapping[Any, tuple[int, int]]:
    """The sizes that `table` lacks, each with the first of these tensors and axes that has it."""
    found: dict[Any, tuple[int, int]] = {}
    for position, example in enumerate(examples):
        for axis, size in enumerate(example.shape):
            try:
                table.size(size)
            except NotASizeError:
                found.setdefault(torch_compat.expression(size), (position, axis))
    return found


def _stored_type(table: SizeTable, example: torch.Tensor) -> TensorType:
    return complex_values.stored_type(table.type(example))


def _as_examples(at: InsertionPoint, examples: Sequence[Any], values: Sequence[Any]) -> Items:
    """Undoes `InsertionPoint.store`."""
    return [
        complex_values.loaded(at.builder, value, example.is_complex()) if value else None
        for example, value in zip(examples, values, strict=True)
    ]


def _largest(bounds: Sequence[Size | None]) -> Size | None:
    first, second = bounds
    return None if first is None or second is None else sizes.maximum(first, second)


def _fitted_except(
    builder: Builder, value: Value, type: TensorType, varying: Collection[Symbol]
) -> Value:
    pairs = zip(value.shape, type.shape, strict=True)
    shape = tuple(own if wanted in varying else wanted for own, wanted in pairs)
    return fitted(builder, value, TensorType(type.dtype, shape))


def _independent_of(
    builder: Builder, value: Value, varying: Collection[Symbol], measured: dict[Size, Size]
) -> Value:
    """Gives a value sizes of its own, in place of those that the next round replaces."""

    def own(size: Size) -> Size:
        if size not in measured and not sizes.symbols(size).isdisjoint(varying):
            measured[size] = builder.measure(builder.iota((), size), size)
        return measured.get(size, size)

    return _viewed_as(builder, value, tuple(map(own, value.shape)))


def _viewed_as(builder: Builder, value: Value, shape: Shape) -> Value:
    """Gives a value other expressions for its sizes, which are equal by construction."""
    return builder.view(value, shape, indexing.axes(shape))
