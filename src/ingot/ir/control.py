"""Control flow: primitives that own Graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ingot.ir.dtypes import DType
from ingot.ir.graph import Graph, Op, TensorType, Value, require
from ingot.ir.sizes import Size, Symbol

_TRUTH = TensorType(DType.bool, ())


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
    """Runs `body` on the carried values, which start as its operands, while `test` is true."""

    test: Graph
    body: Graph

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.test, self.body)

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return While(*bodies)

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(_types(self.test.results) == (_TRUTH,), "a test gives one bool")
        carried = (self.test.params, self.body.params, self.body.results)
        require(all(_types(x) == operands for x in carried), "a carried value changes its type")
        return operands


@dataclass(frozen=True)
class Branch(Op):
    """Gives the results of one of two Graphs without parameters, chosen by its operand."""

    then: Graph
    otherwise: Graph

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


def _types(values: Sequence[Value]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)
