"""Uniformity analysis of a vector loop: what varies between lanes, and what has a vector form."""

from dataclasses import dataclass

from ingot.backends.c import vectors
from ingot.ir import loops, sizes
from ingot.ir.loops import Apply, For, Formula, Load, Locate, Reserve, Statement, Store, Variable
from ingot.ir.primitives import Check
from ingot.ir.sizes import Size, Symbol

MOST_LANES = 16
"""Every target's number of lanes divides this."""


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
                if isinstance(statement, For):
                    spread(statement.after)

        spread(loop.body)
        if loop.fold and loop.after:
            varying.add(loop.fold.result)
        return Lanes(loop.counter, frozenset(varying))

    def touch(self, statement: Statement) -> bool:
        """Whether the statement uses a varying value."""
        return not self.varying.isdisjoint(loops.uses(statement))

    def stride(self, access: Load | Store) -> Size | None:
        """The distance in memory from one lane's element to the next, if it is always the same."""
        if access.memory in self.varying:
            return 1 if self.varying.isdisjoint(sizes.symbols(access.address)) else None
        return self.slope(access.address)

    def slope(self, size: Size) -> Size | None:
        """By how much a formula grows from one lane to the next, if always by the same."""
        line = sizes.linear_in(size, self.counter)
        others = sizes.symbols(size) & self.varying - {self.counter}
        return None if others or line is None else line[0]

    def usual_stride(self, load: Load) -> int | None:
        """For an address with a clamp or a wrap, the stride between the places where that acts.

        It is the least or the greatest step, so the two ends of a vector show if it has only those.
        """
        if self.varying & {load.memory, *sizes.symbols(load.address)} != {self.counter}:
            return None
        extremes = sizes.steps(load.address, self.counter)
        return next((stride for stride in (1, 2, -1) if stride in extremes), None)

    def periods(self, load: Load) -> list[Size]:
        """After how many elements each wrap in an address comes again."""
        moving = (x for x in sizes.atoms(load.address) if self.counter in x.symbols)
        return [x.operands[1] for x in moving if isinstance(x, sizes.Quotient)]

    def has_vector_form(self, statement: Statement) -> bool:
        match statement:
            case Apply(op=op, operands=operands):
                return isinstance(op, Check) or vectors.has_form(op, operands[-1].dtype)
            case Load() | Store():
                return self.stride(statement) is not None
            case Formula(size=size):
                return self.slope(size) is not None
        return isinstance(statement, Locate)
