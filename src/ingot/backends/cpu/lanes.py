"""Uniformity analysis of a vector loop: what varies between lanes, and what has a vector form."""

from dataclasses import dataclass

from ingot.ir import loops, sizes
from ingot.ir.dtypes import HALVES, DType
from ingot.ir.loops import Apply, For, Load, Reserve, Statement, Store, Variable
from ingot.ir.primitives import Cast, Pointwise
from ingot.ir.sizes import Size, Symbol

MOST_LANES = 16
"""Every target's number of lanes divides this."""

VECTOR_DTYPES = frozenset({DType.float32, DType.bool, *HALVES})
"""These dtypes are held in vector registers. The others are scalarized, a lane at a time."""


@dataclass(frozen=True)
class Lanes:
    counter: Symbol
    varying: frozenset[Variable]
    """The variables that differ between lanes. Such scratch memory has a copy for each lane."""

    @staticmethod
    def of(loop: For) -> "Lanes":
        varying: set[Variable] = {loop.counter}

        def spread(block: loops.Block) -> None:
            for statement in block:
                if isinstance(statement, For):
                    spread(statement.body)
                result = loops.result_of(statement)
                inherits = not varying.isdisjoint(loops.uses(statement))
                if result is not None and (inherits or isinstance(statement, Reserve)):
                    varying.add(result)

        spread(loop.body)
        return Lanes(loop.counter, frozenset(varying))

    def touch(self, statement: Statement) -> bool:
        """Whether the statement uses a varying value."""
        return not self.varying.isdisjoint(loops.uses(statement))

    def stride(self, access: Load | Store) -> Size | None:
        """The distance in memory from one lane's element to the next, if it is always the same."""
        others = sizes.symbols(access.address) & self.varying - {self.counter}
        if access.memory in self.varying:
            return None if others or self.counter in sizes.symbols(access.address) else 1
        line = sizes.linear_in(access.address, self.counter)
        return None if others or line is None else line[0]

    def has_vector_form(self, statement: Statement) -> bool:
        match statement:
            case Apply(result, op, operands):
                has_template = isinstance(op, Cast) or (
                    isinstance(op, Pointwise) and op.function.vector
                )
                return (
                    bool(has_template) and {x.dtype for x in (result, *operands)} <= VECTOR_DTYPES
                )
            case Load(memory=memory) | Store(memory=memory):
                stride = self.stride(statement)
                strided = stride is not None and memory.dtype is DType.float32
                return strided or (stride == 1 and memory.dtype in VECTOR_DTYPES)
        return False
