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
from ingot.lower.draws import STATE, Draws
from ingot.lower.lowering import RefusedError, RuntimeNumber

Held: TypeAlias = Sequence[Any]
"""Values, complex tensors and numbers."""


@dataclass(frozen=True)
class InsertionPoint:
    """Where the nodes of a graph go."""

    builder: Builder
    draws: Draws
    run: Callable[[GraphModule, Builder, Draws, Held], Held]

    def inline(self, module: GraphModule, arguments: Iterable[Any]) -> Held:
        return self.run(module, self.builder, self.draws, list(arguments))

    def branch(self) -> "InsertionPoint":
        inner = Builder(self.builder)
        return InsertionPoint(inner, Draws(inner, self.draws.key), self.run)

    def iteration(self, inner: Builder, counter: Size) -> "InsertionPoint":
        return InsertionPoint(inner, self.draws.for_iteration(inner, counter), self.run)

    def while_body(self) -> "InsertionPoint":
        """If it draws random numbers, the generator becomes its last carried value."""
        inner = Builder(self.builder)
        return InsertionPoint(inner, Draws(inner, lambda: inner.param(STATE)), self.run)

    def params(self, like: Held, stored: Sequence[Value]) -> Held:
        return self.restore(like, [self.builder.param(value.type) for value in stored])

    def store(self, held: Held) -> list[Value]:
        return [arithmetic.in_memory(self.builder, x) for x in held]

    def restore(self, like: Held, values: Sequence[Value]) -> Held:
        def one(old: Any, new: Value) -> Any:
            if isinstance(old, Complex):
                return complex_values.from_pairs(self.builder, new)
            return new if isinstance(old, Value) else RuntimeNumber(new)

        return list(map(one, like, values))

    def truth(self, held: Any) -> Value:
        return self.builder.cast(self.builder.reshape(self.store([held])[0], ()), DType.bool)

    def fitted(self, held: Held, like: Sequence[Value]) -> list[Value]:
        """Stored with exactly the types of `like`, whose sizes may be spelt in another way."""
        return [
            fitted(self.builder, x, y.type) for x, y in zip(self.store(held), like, strict=True)
        ]


def fitted(builder: Builder, value: Value, type: TensorType) -> Value:
    """The value with exactly this type, whose sizes each call checks to be its own."""
    differences = [left - right for left, right in zip(value.shape, type.shape, strict=False)]
    alike = (value.dtype, value.rank) == (type.dtype, len(type.shape))
    if not alike or any(isinstance(x, int) and x for x in differences):
        raise RefusedError(
            f"a result is {type} or {value.type}, depending on the data; pad them to one shape"
        )
    for size, wanted in zip(value.shape, type.shape, strict=True):
        builder.demand_equal(size, wanted)
    return builder.view(value, type.shape, indexing.axes(type.shape))


def _cond(
    place: InsertionPoint, condition: Any, then: GraphModule, otherwise: GraphModule, operands: Held
) -> Held:
    if isinstance(condition, bool):
        return place.inline(then if condition else otherwise, operands)
    first, second = place.branch(), place.branch()
    held = first.inline(then, operands)
    results = first.store(held)
    others = second.fitted(second.inline(otherwise, operands), results)
    branch = Branch(first.builder.finish(results), second.builder.finish(others))
    return place.restore(held, place.builder.emit(branch, place.truth(condition)))


def _while_loop(
    place: InsertionPoint, test: GraphModule, step: GraphModule, carried: Held, constants: Held
) -> Held:
    initial, tester, body = place.store(carried), place.while_body(), place.while_body()
    (goes_on,) = tester.inline(test, [*tester.params(carried, initial), *constants])
    if tester.draws.state:
        raise RefusedError("its condition draws random numbers; draw them in the body")
    results = body.fitted(body.inline(step, [*body.params(carried, initial), *constants]), initial)
    if body.draws.state:
        tester.builder.param(STATE)
        initial.append(place.draws.key())
        results.append(body.draws.advanced())
    loop = While(tester.builder.finish([tester.truth(goes_on)]), body.builder.finish(results))
    return place.restore(carried, place.builder.emit(loop, *initial))


def _scan(
    place: InsertionPoint, step: GraphModule, carried: Held, sequences: Held, constants: Held = ()
) -> Held:
    initial, inputs = place.store(carried), place.store(sequences)
    count, held = inputs[0].shape[0], list[Any]()
    for other in inputs:
        place.builder.demand_equal(other.shape[0], count)

    def iterate(inner: Builder, counter: Size, params: Sequence[Value]) -> list[Value]:
        body = place.iteration(inner, counter)
        items = body.restore(sequences, [inner.select(x, 0, counter) for x in inputs])
        held.extend(body.inline(step, [*body.restore(carried, params), *items, *constants]))
        return body.fitted(held[: len(initial)], initial) + body.store(held[len(initial) :])

    outputs = place.builder.loop(count, initial, iterate)
    return place.restore(held, outputs)


def _map(place: InsertionPoint, step: GraphModule, sequences: Held, constants: Held) -> Held:
    return _scan(place, step, (), sequences, constants)


HIGHER_ORDER: Mapping[str, Callable[..., Held]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
"""By name in `torch.ops.higher_order`."""
