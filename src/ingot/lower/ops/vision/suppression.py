"""Non-maximum suppression, a block of boxes at a time, so that comparisons run in vector lanes.

Each block is compared with the boxes kept so far, and then with itself. The work is that of
comparing every box with every kept one, and the memory is linear.
"""

from collections.abc import Sequence

import numpy as np

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import Value
from ingot.ir.primitives import Gather, Scan, Scatter
from ingot.ir.sizes import Symbol
from ingot.lower.lowering import Context, Table
from ingot.lower.ops.common import arange
from ingot.lower.ops.linalg.matrices import repeat_while
from ingot.lower.ops.reduction.sorting import sorted_order
from ingot.lower.ops.terms import Term, where
from ingot.lower.ops.vision.coordinates import demand_one_float_dtype

_BLOCK = 64
"""The boxes in a block. Fewer take more calls, and more take longer to settle."""


def _corners(builder: Builder, boxes: Value, chosen: Value) -> list[Term]:
    """The left, top, right and bottom edges of the chosen boxes."""
    gathers = (Gather((None, column), wraps=False) for column in range(4))
    return [Term(builder, builder.apply(gather, boxes, chosen)) for gather in gathers]


def _overlaps(rows: Sequence[Term], columns: Sequence[Term], threshold: float) -> Term:
    """Whether each pair's intersection over union is above the threshold.

    Each step rounds as in torchvision, since a pair may lie just at the threshold.
    """
    rows = [edge.reshape((*edge.shape, 1)) for edge in rows]
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in (rows, columns)]
    left, top = (a.map("max", b) for a, b in zip(rows[:2], columns[:2], strict=True))
    right, bottom = (a.map("min", b) for a, b in zip(rows[2:], columns[2:], strict=True))
    shared = (right - left).clamp(low=0) * (bottom - top).clamp(low=0)
    return shared / (areas[0] + areas[1] - shared) > threshold


def _rounded_down(threshold: float, dtype: DType) -> float:
    """A float32 is above this just if it is above the float64 that torchvision compares it with."""
    if dtype is DType.float64:
        return threshold
    with np.errstate(over="ignore"):
        nearest = np.float32(threshold)
    is_above = float(nearest) > threshold
    return float(np.nextafter(nearest, np.float32(-np.inf)) if is_above else nearest)


def _survivors(candidates: Term, suppresses: Term) -> Term:
    """Settles a block. `suppresses` says which boxes would suppress which later ones.

    A guess is improved until it stays the same. Each round settles at least one more box, and
    usually a few rounds settle all.
    """

    def improve(guess: Term, _: Term) -> Sequence[Term]:
        hits = guess.reshape((*guess.shape, 1)) & suppresses
        better = ~hits.reduce("or", [0], keep_axes=False) & candidates
        return better, better.differs(guess)

    return repeat_while(lambda _, changed: changed, improve, candidates, candidates)[0]


def _nms(context: Context, boxes: Value, scores: Value, threshold: float) -> Value:
    demand_one_float_dtype(boxes, scores)
    builder, length = context.builder, boxes.shape[0]
    builder.demand_equal(scores.shape[0], length)
    if length == 0:
        return builder.full((0,), 0, DType.int64)
    threshold = _rounded_down(threshold, boxes.dtype)
    order = sorted_order(Term(builder, scores), 0, length, descending=True)
    width = min(length, _BLOCK) if isinstance(length, int) else _BLOCK
    # Comparisons of floats have a vector form.
    ranks = arange(builder, width, DType.float32)
    is_later = ranks.reshape((width, 1)) < ranks

    def add_block(body: Builder, block: Symbol, state: Sequence[Value]) -> Sequence[Value]:
        kept, count = state
        rank = block * width + indexing.axes((width,))[0]
        chosen = body.view(order, (width,), (sizes.minimum(rank, length - 1),))
        exists = Term(body, body.iota((width,), rank)) < length
        corners = _corners(body, boxes, chosen)
        earlier = _corners(body, boxes, body.slice(kept, 0, 1, body.measure(count, length)))
        is_suppressed = _overlaps(corners, earlier, threshold).reduce("or", [1], keep_axes=False)
        suppresses = _overlaps(corners, corners, threshold) & is_later
        stays = _survivors(exists & ~is_suppressed, suppresses)
        added = body.apply(Scan(COMBINERS["add"], 0), stays.cast(DType.int64).value)
        counts = Term(body, added) + Term(body, count)
        # The other boxes go to a dummy place in front.
        places, numbers = where(stays, counts, 0).value, body.cast(chosen, kept.dtype)
        longer = body.apply(Scatter((None,), wraps=False), kept, numbers, places)
        return longer, body.select(counts.value, 0, width - 1)

    # Each round copies the list, so its numbers are narrow.
    initial = builder.full((length + 1,), 0, DType.int32), builder.full((), 0, DType.int64)
    kept, count = builder.loop(sizes.ceil_divide(length, width), initial, add_block)
    return builder.cast(builder.slice(kept, 0, 1, builder.measure(count, length)), DType.int64)


TABLE: Table = {"torchvision::nms": _nms}
