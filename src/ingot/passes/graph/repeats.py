"""The axes along which a value repeats itself, as a broadcast does."""

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import Value
from ingot.ir.primitives import Full, Iota, View


def varying_axes(value: Value) -> set[int]:
    """The axes along which `value` is not known to repeat itself."""
    match value.op:
        case Full():
            return set()
        case Iota(formula=formula):
            used = sizes.symbols(formula)
        case View(index=index):
            used = frozenset().union(*map(sizes.symbols, index))
        case _:
            return {axis for axis, size in enumerate(value.shape) if size != 1}
    return {axis for axis, counter in enumerate(indexing.axes(value.shape)) if counter in used}


def without_repeats(builder: Builder, value: Value, kept: set[int]) -> Value:
    """Cuts the axes outside `kept`, along which `value` repeats itself, down to size 1."""
    shape = tuple(size if axis in kept else 1 for axis, size in enumerate(value.shape))
    return builder.view(value, shape, indexing.axes(shape))
