"""The values that are known at compile time, and the weights that passes derive from them."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from ingot.ir import indexing, sizes
from ingot.ir.dtypes import Array, DType
from ingot.ir.graph import Value, Weight
from ingot.ir.interpret import evaluate
from ingot.ir.layout import beneath
from ingot.ir.primitives import Cast, Concat, Constant, Full, Iota, Pointwise, View
from ingot.ir.sizes import Size

_MOST_LEVELS = 10


def is_known(value: Value) -> bool:
    """Whether `value` is a weight, a view of one, or a formula, and depends on no dynamic size."""
    is_formula = isinstance(value.op, Constant | Full | Iota | View)
    return is_formula and is_static(value) and all(map(is_known, value.operands))


def is_constant(value: Value, levels: int = _MOST_LEVELS) -> bool:
    """Like `is_known`, but also for what folding leaves alone since it would swell the weights."""
    op = value.op
    if isinstance(op, Pointwise) and (op.function.evaluate is None or op.function.divides):
        return False
    is_simple = isinstance(op, Constant | Full | Iota | View | Concat | Cast | Pointwise)
    operands = (is_constant(x, levels - 1) for x in value.operands)
    return is_simple and levels > 0 and is_static(value) and all(operands)


def structure(value: Value) -> Hashable:
    """The same for constants that are computed in the same way from the same weights."""
    return value.op, *map(structure, value.operands)


def weights_in(value: Value) -> Iterator[Weight]:
    if isinstance(value.op, Constant):
        yield value.op.weight
    for operand in value.operands:
        yield from weights_in(operand)


def is_static(value: Value) -> bool:
    """Whether its shape, and any formula of its own, depends on no dynamic size."""
    from_counters: tuple[Size, ...] = ()
    match value.op:
        case Iota(formula=formula):
            from_counters = (formula,)
        case View(index=index):
            from_counters = index
    own = indexing.binding(value.shape, value.shape).keys()
    static = all(isinstance(size, int) for size in value.shape)
    return static and all(sizes.symbols(formula) <= own for formula in from_counters)


def contents(value: Value) -> Array:
    assert value.node is not None
    array = evaluate(value.node, [contents(operand) for operand in value.operands], {})
    assert array is not None
    return array


def weight_beneath(value: Value) -> Weight | None:
    source = beneath(value)[0].op
    return source.weight if isinstance(source, Constant) else None


def transposed_table(matrices: Value) -> Weight | None:
    """The weight of rank 2 whose transpose `matrices` is, if there is one."""
    table, index = beneath(matrices)
    transposed = (*[1] * (matrices.rank - 2), *table.shape[::-1])
    is_whole = table.rank == 2 and matrices.shape == transposed
    is_turned = is_whole and index == indexing.axes(matrices.shape)[:-3:-1]
    return weight_beneath(matrices) if is_turned else None


class Derivations:
    """Makes each derived weight once, so that all uses and entry points share it."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Weight] = {}

    def derive(
        self, recipe: Hashable, sources: Sequence[Value], dtype: DType, make: Callable[[], Array]
    ) -> Weight:
        """Memoizes `make`, which may depend only on `recipe` and the constant `sources`."""
        key = (recipe, *map(structure, sources))
        if key not in self._made:
            weights = [weight for value in sources for weight in weights_in(value)]
            main = max(weights, key=lambda x: x.role == "parameter", default=None)
            name, role = (main.name, main.role) if main else ("", None)
            self._made[key] = Weight(name, dtype, make(), role or "")
        return self._made[key]
