"""Numbers the sizes of an entry point, as formulas that the executor evaluates in order."""

import struct
from collections.abc import Iterator, Sequence
from functools import reduce

from ingot.backends.bytecode.encoding import FormulaRecord, Operation
from ingot.ir import sizes
from ingot.ir.plan import Procedure
from ingot.ir.sizes import LARGEST_SIZE, Atom, Extreme, Quotient, Scaled, Size, Symbol


def double_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


def products(size: Size) -> Iterator[Sequence[Size]]:
    """The factors of each term of a sum, without any needless coefficient of 1."""
    for atoms, coefficient in sizes.terms(size).items():
        yield atoms if coefficient == 1 and atoms else [*atoms, coefficient]


class Formulas:
    """A table of formulas. Calling it with a size gives the number of the formula for that size."""

    def __init__(self, procedure: Procedure) -> None:
        self._capacities = procedure.capacities
        self._limited = {limit: symbol for symbol, limit in procedure.limits.items()}
        self.table: list[FormulaRecord] = []
        self._numbers: dict[FormulaRecord, int] = {}
        self._sizes: dict[Size, int] = {}
        self(0)  # A field that a step does not use is 0, so it names this formula.

    def __call__(self, size: Size) -> int:
        if size not in self._sizes:
            self._sizes[size] = self._number(size)
        return self._sizes[size]

    def _number(self, size: Size) -> int:
        if isinstance(size, int):
            return self._add(Operation.CONSTANT, size)
        if isinstance(size, Atom):
            return self._atom(size)
        terms = (self._chain(Operation.MULTIPLY, factors) for factors in products(size))
        return reduce(lambda left, right: self._add(Operation.ADD, left, right), terms)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            self.table.append(self._symbol(atom))
            return len(self.table) - 1
        if isinstance(atom, Scaled):
            return self._chain(Operation.SCALE, [atom.operands[0], double_bits(atom.factor)])
        if isinstance(atom, Quotient):
            return self._chain(Operation.DIVIDE, atom.operands)
        assert isinstance(atom, Extreme)
        operation = Operation.MAXIMUM if atom.largest else Operation.MINIMUM
        return self._chain(operation, atom.operands)

    def _symbol(self, symbol: Symbol) -> FormulaRecord:
        if symbol in self._capacities:
            limits = [limit for limit, limited in self._limited.items() if limited == symbol]
            limit = self(limits[0]) if limits else 0
            return FormulaRecord(Operation.DATA_SIZE, self(self._capacities[symbol]), limit)
        if symbol in self._limited:
            return FormulaRecord(Operation.LIMIT, int(self._limited[symbol].bound != LARGEST_SIZE))
        return FormulaRecord(Operation.INPUT_SIZE if symbol.extent is None else Operation.COUNTER)

    def _chain(self, operation: Operation, operands: Sequence[Size]) -> int:
        return reduce(lambda left, right: self._add(operation, left, right), map(self, operands))

    def _add(self, operation: Operation, left: int, right: int = 0) -> int:
        formula = FormulaRecord(operation, left, right)
        if formula not in self._numbers:
            self._numbers[formula] = len(self.table)
            self.table.append(formula)
        return self._numbers[formula]
