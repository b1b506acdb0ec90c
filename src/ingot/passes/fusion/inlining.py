"""Decides whether one kernel should compute a value itself, or read it from memory.

The questions come in order. Can the kernel express the value at all? Would it harm the way the
kernel is vectorized or shared among threads? And how much work would it repeat?
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ingot.ir import layout, sizes
from ingot.ir.graph import Node, Value
from ingot.ir.indexing import Index
from ingot.ir.layout import Orders
from ingot.ir.plan import can_fail
from ingot.ir.primitives import Concat, Full, Reduce, View
from ingot.ir.sizes import Quotient
from ingot.passes.fusion.estimates import COST_TO_REPEAT, COST_TO_REREAD
from ingot.passes.fusion.groups import MOST_NODES, Access, Direction, Group, GroupKind, Level

_REPEAT_TOLERANCE = 1.01
"""Evaluations for each element that still count as one: shares of a concatenation are rounded."""
_MANY_REPEATS = 256
_FEW_RESULTS = 128
_MOST_ACCESSES = 16
_MOST_INDEX_ATOMS = 100
_SHORTEST_STENCIL_ROW, _MANY_ROWS = 128, 32
_MOST_ROW_BYTES = 1 << 18
"""A staged row should stay in L2."""


@dataclass(frozen=True)
class Inline:
    """The kernel computes the value itself."""

    hoisted: tuple[Level, ...] = ()
    """The loop levels that the computation is hoisted to."""
    row: tuple[int, ...] | None = None
    """If the value is staged in scratch memory a row at a time, the axes of a row."""


@dataclass(frozen=True)
class MustStore:
    reason: str


def choose_inlining(
    node: Node, group: Group, accesses: Sequence[Access], orders: Orders, cost: int
) -> Inline | MustStore:
    """`accesses` are those of `group` to the node's value, and `cost` is that of one element."""
    indices = [access.index for access in accesses if access.index is not None]
    if len(indices) < len(accesses):
        return MustStore("a hot kernel or a lookup needs it in memory")
    return (
        _limit_of_kernel(node, group, indices)
        or _conflict_of_reduction(node, group, indices, orders)
        or _by_repeated_work(node, group, accesses, indices, cost)
    )


def _limit_of_kernel(node: Node, group: Group, indices: Sequence[Index]) -> MustStore | None:
    if group.size >= MOST_NODES:
        return MustStore("the kernel that needs it is large enough")
    if max(sum(map(sizes.complexity, index)) for index in indices) > _MOST_INDEX_ATOMS:
        return MustStore("its index is too intricate")
    is_straight_line = not isinstance(node.op, Reduce | Concat) and not can_fail(node)
    if group.kind is GroupKind.EPILOGUE and not is_straight_line:
        return MustStore("an epilogue cannot compute it")
    if isinstance(node.op, Concat):
        tensors = sum(not isinstance(piece.op, Full) for piece in node.inputs)
        if tensors > 2 and not all(can_cut_loop(node, index) for index in indices):
            return MustStore("all of its pieces would be read for each element")
    return None


def _conflict_of_reduction(
    node: Node, group: Group, indices: Sequence[Index], orders: Orders
) -> MustStore | None:
    if isinstance(node.op, Reduce) and len(indices) > 1:
        return MustStore("it is a reduction that is needed in several places")
    direction = direction_of(node, orders)
    if group.conflicts_with(direction):
        return MustStore("it reduces along rows where another reduces across them, or the reverse")
    results = sizes.typical(sizes.product(group.domain))
    is_first_step = direction is not None and sizes.typical(node.output.type.numel) > results
    if is_first_step and results < _FEW_RESULTS:
        return MustStore("the kernel that needs it has too few results to share it among threads")
    if is_first_step and direction is Direction.ACROSS_ROWS:
        return MustStore("threads share it better by rows")
    if results >= layout.LARGE_REDUCTION and _is_total_of_unknown_length(node, group):
        return MustStore("each thread would repeat it")
    return None


def _is_total_of_unknown_length(node: Node, group: Group) -> bool:
    """The typical value of a size from data is a guess, which says nothing beside other sizes."""
    if not isinstance(node.op, Reduce) or node.output.type.numel != 1:
        return False
    own = sizes.symbols(node.inputs[0].type.numel) - sizes.symbols(sizes.product(group.domain))
    return any(map(sizes.from_data, own))


def _by_repeated_work(
    node: Node, group: Group, accesses: Sequence[Access], indices: Sequence[Index], cost: int
) -> Inline | MustStore:
    may_reorder = isinstance(node.op, Reduce)
    levels = [group.level(index) for index in indices]
    evaluations = sum(
        access.share * group.trips(level, may_reorder)
        for access, level in zip(accesses, levels, strict=True)
    )
    each_once = _REPEAT_TOLERANCE * max(1, sizes.typical(node.output.type.numel))
    has_few_accesses = len(accesses) <= _MOST_ACCESSES
    if evaluations > _MANY_REPEATS * each_once and any(map(_divides_its_index, node.inputs)):
        return MustStore("inlining would break up the loop that repeats it")
    if has_few_accesses and cost <= COST_TO_REREAD:
        return Inline()
    if has_few_accesses and evaluations <= each_once:
        return Inline(tuple(level for level in levels if group.can_hoist(level, may_reorder)))
    is_cheap = has_few_accesses and cost <= COST_TO_REPEAT
    staging = len(accesses) > 1 and _staging(node.output, group, indices, each_once, is_cheap)
    if staging:
        return staging
    return Inline() if is_cheap else MustStore("inlining would repeat its work")


def _staging(
    value: Value, group: Group, indices: Sequence[Index], each_once: float, is_cheap: bool
) -> Inline | None:
    """Stages a row in scratch memory, if the accesses stay in it.

    That pays if a reduction walks the row, or if a stencil would otherwise need all rows stored.
    """
    row = tuple(axis for axis in range(value.rank) if len({x[axis] for x in indices}) > 1)
    level = group.level(at for axis, at in enumerate(indices[0]) if axis not in row)
    length = sizes.typical(sizes.product(value.shape[axis] for axis in row))
    is_walked = any(not group.level(index) <= group.innermost | level for index in indices)
    fits = length * sizes.typical(value.type.nbytes) <= _MOST_ROW_BYTES * each_once
    is_stencil = (
        not is_cheap and length >= _SHORTEST_STENCIL_ROW and group.trips(level) >= _MANY_ROWS
    )
    if row and (is_walked or is_stencil) and fits and group.can_hoist(level, reorder=False):
        return Inline((level,), row) if group.trips(level) * length <= each_once else None
    return None


def direction_of(node: Node, orders: Orders) -> Direction | None:
    """The direction of a large reduction, or of the second step of a split one; otherwise None."""
    if not isinstance(node.op, Reduce):
        return None
    (source,) = node.inputs
    if source.node and direction_of(source.node, orders) is Direction.ACROSS_ROWS:
        return Direction.ACROSS_ROWS
    if sizes.typical(source.type.numel) < layout.LARGE_REDUCTION:
        return None
    along_rows = layout.runs_along_rows(node.op, source, orders)
    return Direction.ALONG_ROWS if along_rows else Direction.ACROSS_ROWS


def can_cut_loop(concat: Node, index: Index) -> bool:
    """Whether one loop moves along the joined axis, so that it can be cut at the pieces' edges."""
    assert isinstance(concat.op, Concat)
    return sum(symbol.extent is not None for symbol in sizes.symbols(index[concat.op.axis])) <= 1


def _divides_its_index(value: Value) -> bool:
    index = value.op.index if isinstance(value.op, View) else ()
    return any(isinstance(atom, Quotient) for at in index for atom in sizes.atoms(at))
