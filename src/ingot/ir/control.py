"""Control flow: primitives that own Graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ingot.ir.dtypes import DType
from ingot.ir.graph import Graph, Op, TensorType, Value, require
from ingot.ir.sizes import Size, Symbol, symbols

_TRUTH = TensorType(DType.bool, ())
_SIZE = TensorType(DType.int64, ())


@dataclass(frozen=True)
class Loop(Op):
    """Runs its body once for each value of `counter`, which the body may use as a size.

    The operands are the first values of the body's parameters. The body returns their next values,
    and then any others, which are stacked. The results are the last values, then the stacks.
    """

    counter: Symbol
    body: Graph

    @property
    def count(self) -> Size:
        assert self.counter.extent is not None
        return self.counter.extent

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return replace(self, body=bodies[0])

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        params, results = _types(self.body.params), _types(self.body.results)
        require(operands == params == results[: len(params)], "a carried value changes its type")
        stacks = (TensorType(t.dtype, (self.count, *t.shape)) for t in results[len(params) :])
        return (*params, *stacks)


@dataclass(frozen=True)
class While(Op):
    """Runs `body` on the carried values, which start as its operands, while `test` is true.

    The first carried values are int64 scalars, one for each of `sizes`. They give those symbols
    their values in each round and after the loop, so a value whose type has one changes its shape.
    """

    test: Graph
    body: Graph
    sizes: tuple[Symbol, ...] = ()
    appended: tuple[int, ...] = ()
    """The carried values for which the body gives only the rows to add at the end."""

    @property
    def defined_sizes(self) -> tuple[Symbol, ...]:
        return self.sizes

    @property
    def has_effect(self) -> bool:
        return bool(self.sizes)

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.test, self.body)

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return replace(self, test=bodies[0], body=bodies[1])

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(_types(self.test.results) == (_TRUTH,), "a test gives one bool")
        carried, results = _types(self.body.params), _types(self.body.results)
        require(_types(self.test.params) == carried, "a test takes the carried values")
        require(carried[: len(self.sizes)] == (_SIZE,) * len(self.sizes), "a size is one int64")
        for given in (operands, results):
            fits = len(given) == len(carried) and all(map(self._fits, given, carried))
            require(fits, "a carried value changes its type")
        # The results are stored once the sizes have their next values.
        stale = (x for result in results for x in result.shape if self._varies(x))
        require(next(stale, None) is None, "a result has a size that the round replaces")
        return carried

    def _varies(self, size: Size) -> bool:
        return not symbols(size).isdisjoint(self.sizes)

    def _fits(self, given: TensorType, carried: TensorType) -> bool:
        pairs = zip(given.shape, carried.shape, strict=False)
        is_alike = (given.dtype, len(given.shape)) == (carried.dtype, len(carried.shape))
        return is_alike and all(size == own or own in self.sizes for size, own in pairs)


@dataclass(frozen=True)
class Branch(Op):
    """Gives the results of one of two Graphs without parameters, chosen by its operand.

    A size that both arms measure is known after it, so the results may have that size.
    """

    then: Graph
    otherwise: Graph

    @property
    def defined_sizes(self) -> tuple[Symbol, ...]:
        return tuple(x for x in self.then.defined_sizes if x in self.otherwise.defined_sizes)

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.then, self.otherwise)

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return Branch(*bodies)

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(operands == (_TRUTH,), "a branch takes one bool")
        require(not self.then.params + self.otherwise.params, "a branch has no parameters")
        results = _types(self.then.results)
        require(results == _types(self.otherwise.results), "the branches give different types")
        return results


def bodies_with_updates(graph: Graph) -> Iterator[tuple[Graph, dict[Value, Value]]]:
    """Each Graph within this one, with the next value of each parameter that keeps its type."""
    for node in graph.walk():
        for body in node.op.bodies:
            is_round = isinstance(node.op, Loop | While) and body is node.op.body
            pairs = zip(body.params, body.results, strict=False) if is_round else ()
            yield body, {old: new for old, new in pairs if old.type == new.type}


def _types(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)
