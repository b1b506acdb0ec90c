"""Imports PyTorch's higher-order operators as the IR's branches and loops."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch.fx import GraphModule

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.control import Branch, While
from ingot.ir.dtypes import DType
from ingot.ir.graph import TensorType, Value
from ingot.ir.sizes import Size
from ingot.lower import arithmetic, complex_values
from ingot.lower.complex_values import Complex
from ingot.lower.draws import STATE, RandomStream
from ingot.lower.lowering import RefusedError, RuntimeNumber
from ingot.lower.symbolic import SizeTable

Items: TypeAlias = Sequence[Any]
"""The arguments or results of a graph: Values, complex tensors and numbers."""


@dataclass(frozen=True)
class InsertionPoint:
    """The Builder, the random generator and the sizes with which a subgraph's nodes are added."""

    builder: Builder
    draws: RandomStream
    sizes: SizeTable
    run: Callable[[GraphModule, "InsertionPoint", Items], Items]

    def inline(self, module: GraphModule, arguments: Iterable[Any]) -> Items:
        return self.run(module, self, list(arguments))

    def _body(self, inner: Builder, draws: RandomStream) -> "InsertionPoint":
        # What a body measures is not known outside it.
        return InsertionPoint(inner, draws, self.sizes.copy(), self.run)

    def branch(self) -> "InsertionPoint":
        inner = Builder(self.builder)
        return self._body(inner, RandomStream(inner, self.draws.key))

    def iteration(self, inner: Builder, counter: Size) -> "InsertionPoint":
        return self._body(inner, self.draws.for_iteration(inner, counter))

    def while_body(self) -> "InsertionPoint":
        """Starts a loop body. If it draws random numbers, it carries the generator's state last."""
        inner = Builder(self.builder)
        return self._body(inner, RandomStream(inner, lambda: inner.param(STATE)))

    def params(self, like: Items, stored: Sequence[Value]) -> Items:
        return self.restore(like, [self.builder.param(value.type) for value in stored])

    def store(self, items: Items) -> list[Value]:
        return [arithmetic.in_memory(self.builder, x) for x in items]

    def restore(self, like: Items, values: Sequence[Value]) -> Items:
        """Undoes `store`, given items of the same kinds in `like`."""

        def one(old: Any, new: Value) -> Any:
            if isinstance(old, Complex):
                return complex_values.from_pairs(self.builder, new)
            return new if isinstance(old, Value) else RuntimeNumber(new)

        return list(map(one, like, values))

    def truth(self, item: Any) -> Value:
        return self.builder.cast(self.builder.reshape(self.store([item])[0], ()), DType.bool)

    def fitted(self, items: Items, like: Sequence[Value]) -> list[Value]:
        """Converts results to Values with exactly the types of `like`."""
        return [
            fitted(self.builder, x, y.type) for x, y in zip(self.store(items), like, strict=True)
        ]


def may_equal(left: TensorType, right: TensorType) -> bool:
    """Whether two types are equal for some values of the dynamic sizes."""
    if (left.dtype, len(left.shape)) != (right.dtype, len(right.shape)):
        return False
    differences = (x - y for x, y in zip(left.shape, right.shape, strict=True))
    return not any(isinstance(difference, int) and difference for difference in differences)


def fitted(builder: Builder, value: Value, type: TensorType) -> Value:
    """Gives a value exactly this type. Sizes that are not provably equal are checked per call."""
    if not may_equal(value.type, type):
        raise RefusedError(
            f"a result is {type} or {value.type}, depending on the data; pad them to one shape"
        )
    for size, wanted in zip(value.shape, type.shape, strict=True):
        builder.demand_equal(size, wanted)
    return builder.view(value, type.shape, indexing.axes(type.shape))


def _cond(
    at: InsertionPoint, condition: Any, then: GraphModule, otherwise: GraphModule, operands: Items
) -> Items:
    if isinstance(condition, bool):
        return at.inline(then if condition else otherwise, operands)
    first, second = at.branch(), at.branch()
    items = first.inline(then, operands)
    results = first.store(items)
    others = second.fitted(second.inline(otherwise, operands), results)
    branch = Branch(first.builder.finish(results), second.builder.finish(others))
    return at.restore(items, at.builder.emit(branch, at.truth(condition)))


def _while_loop(
    at: InsertionPoint, test: GraphModule, step: GraphModule, carried: Items, constants: Items
) -> Items:
    initial, tester, body = at.store(carried), at.while_body(), at.while_body()
    (continues,) = tester.inline(test, [*tester.params(carried, initial), *constants])
    if tester.draws.state:
        raise RefusedError("its condition draws random numbers; draw them in the body")
    results = body.fitted(body.inline(step, [*body.params(carried, initial), *constants]), initial)
    if body.draws.state:
        tester.builder.param(STATE)
        initial.append(at.draws.key())
        results.append(body.draws.advanced())
    loop = While(tester.builder.finish([tester.truth(continues)]), body.builder.finish(results))
    return at.restore(carried, at.builder.emit(loop, *initial))


def _scan(
    at: InsertionPoint, step: GraphModule, carried: Items, sequences: Items, constants: Items = ()
) -> Items:
    initial, inputs = at.store(carried), at.store(sequences)
    count, results = inputs[0].shape[0], list[Any]()
    for other in inputs:
        at.builder.demand_equal(other.shape[0], count)

    def iterate(inner: Builder, counter: Size, params: Sequence[Value]) -> list[Value]:
        body = at.iteration(inner, counter)
        items = body.restore(sequences, [inner.select(x, 0, counter) for x in inputs])
        results.extend(body.inline(step, [*body.restore(carried, params), *items, *constants]))
        return body.fitted(results[: len(initial)], initial) + body.store(results[len(initial) :])

    outputs = at.builder.loop(count, initial, iterate)
    return at.restore(results, outputs)


def _map(at: InsertionPoint, step: GraphModule, sequences: Items, constants: Items) -> Items:
    return _scan(at, step, (), sequences, constants)


HIGHER_ORDER: Mapping[str, Callable[..., Items]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
"""The importer of each operator of `torch.ops.higher_order`, by its name."""
