"""Control flow: primitives that own Graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ingot.ir.graph import Graph, Op, TensorType, require
from ingot.ir.sizes import Size, Symbol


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
        results = tuple(value.type for value in self.body.results)
        params = tuple(value.type for value in self.body.params)
        require(operands == params == results[: len(params)], "a carried value changes its type")
        stacks = (TensorType(t.dtype, (self.count, *t.shape)) for t in results[len(params) :])
        return (*params, *stacks)
