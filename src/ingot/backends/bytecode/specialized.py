"""The identity of a compiled kernel, by which a runtime finds it for any model that has it."""

from dataclasses import dataclass
from functools import cached_property

from ingot.ir import sizes
from ingot.ir.identity import digest
from ingot.ir.plan import Kernel, Procedure, symbols_in
from ingot.ir.sizes import Size, Symbol


@dataclass(frozen=True)
class Specialized:
    """A kernel, with all the assumptions that its code makes about sizes."""

    kernel: Kernel
    symbols: tuple[Symbol, ...]
    """Its array of sizes: those of inputs, and then loop counters."""
    margins: tuple[Size, ...]
    """Formulas that the entry point's conditions guarantee are not negative."""

    @staticmethod
    def of(kernel: Kernel, procedure: Procedure) -> "Specialized":
        signature = procedure.signature
        known = {x.symbol for x in signature.bindings} | procedure.counters
        used = known & kernel.symbols
        margins: list[Size] = []
        # A condition on a symbol in use brings in its other symbols, and so their conditions.
        while linked := [
            x.margin
            for x in signature.conditions
            if x.margin not in margins and not used.isdisjoint(sizes.symbols(x.margin))
        ]:
            margins += linked
            used.update(symbols_in(linked))
        symbols = sorted(used, key=lambda symbol: (symbol.extent is not None, symbol.name))
        return Specialized(kernel, tuple(symbols), tuple(sorted(set(margins), key=digest)))

    @cached_property
    def name(self) -> str:
        return "#" + digest((self.kernel, self.symbols, self.margins))[:16].hex()
