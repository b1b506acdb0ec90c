"""Bounds inference for chains: which lines of an operand a band of a Kernel's lines needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from ingot.ir import access, indexing, layout, sizes
from ingot.ir.dtypes import item_size
from ingot.ir.graph import Node, Value
from ingot.ir.hot import HotOp
from ingot.ir.indexing import Index
from ingot.ir.layout import Order
from ingot.ir.plan import Kernel
from ingot.ir.primitives import Reduce, Sequential
from ingot.ir.sizes import Extreme, Size, Symbol

_SHORTEST_LINE = 256
"""In elements. A shorter line would not repay the index arithmetic at its start."""
_MOST_READS = 256


@dataclass(frozen=True)
class Bands:
    """The fields of `ig_lines`, which chain.h explains."""

    rows: Size
    width: Size
    line_rows: Size
    in_image: Size
    input_line: Size = 1
    input_in_image: Size = 1
    step: int = 1
    reach: int = 1
    padding: Size = 0
    element_bytes: int = 4


def bands_of(kernel: Kernel, streamed: Value | None) -> Bands | None:
    """How the kernel runs by bands, if it can, while only a window of `streamed` exists."""
    if kernel.custom_node or kernel.has_sizes_from_data or len(kernel.stored) > 1:
        return None
    if node := kernel.hot_node:
        bands = _of_hot_kernel(kernel, node, streamed)
    else:
        found = _of_loops(kernel, streamed)
        bands = found and found[1]
    return bands and replace(bands, element_bytes=item_size(kernel.stored[0].dtype))


def line_axes(kernel: Kernel, streamed: Value | None) -> Order:
    """For a loop nest that has `bands_of`, the outer axes, which count its lines."""
    found = _of_loops(kernel, streamed)
    assert found
    return found[0]


def _of_hot_kernel(kernel: Kernel, node: Node, streamed: Value | None) -> Bands | None:
    assert isinstance(node.op, HotOp)
    lines = node.op.lines(*(value.type for value in node.inputs))
    if lines is None or (streamed and not _is_first_operand(kernel, node, streamed)):
        return None
    *outer, width = node.output.shape
    window, operand = lines.window, node.inputs[0]
    # Padding gives rows to the result of an empty image, and a chain with an empty stage is idle.
    if (
        streamed
        and not lines.is_by_rows
        and not all(sizes.at_most(1, x) for x in operand.shape[1:])
    ):
        return None
    return Bands(
        sizes.product(outer),
        width,
        lines.rows,
        window.output_size(lines.in_image),
        lines.operand_rows * operand.shape[-1],
        lines.in_image,
        window.step,
        window.reach,
        window.before,
    )


def _is_first_operand(kernel: Kernel, node: Node, param: Value) -> bool:
    """Whether only the hot kernel reads `param`: all of it, in order, as its first operand."""
    users, operand = kernel.body.users(), node.inputs[0]
    is_only_use = users[operand] == [node] and (operand is param or users[param] == [operand.node])
    in_order = indexing.address(indexing.axes(operand.shape), indexing.dense_strides(operand.shape))
    address = layout.offset(*layout.beneath(operand), kernel.orders)
    return is_only_use and address == in_order and operand.type.numel == param.type.numel


def _of_loops(kernel: Kernel, streamed: Value | None) -> tuple[Order, Bands] | None:
    """Tries the shortest lines first."""
    (result,) = kernel.stored
    order, point = kernel.orders[result], indexing.axes(result.shape)
    is_plain = (kernel.nesting, kernel.positions) == (order, (point,))
    if not is_plain or kernel.fallible_nodes or isinstance(result.op, Sequential):
        return None
    reads = list(_reads(result, point))
    if len(reads) > _MOST_READS or not all(sizes.at_most(1, result.shape[x]) for x in order[1:]):
        return None
    for depth in reversed(range(1, len(order))):
        axes, line = order[:depth], point[order[depth - 1]]
        assert isinstance(line, Symbol)
        width, within = result.shape[order[-1]], [result.shape[x] for x in order[depth:-1]]
        if depth > 1 and sizes.typical(sizes.product(within) * width) < _SHORTEST_LINE:
            continue
        # A reduction that several lines share would be taken again for each.
        if not all(_uses(at, line) for x, at in reads if isinstance(x.op, Reduce)):
            continue
        rows = sizes.product(result.shape[x] for x in order[:-1])
        bands: Bands | None = Bands(rows, width, sizes.product(within), result.shape[axes[-1]])
        if bands and streamed:
            indices = [at for x, at in reads if x is streamed]
            outer = [point[axis] for axis in axes]
            bands = _with_window(bands, outer, streamed, kernel.orders[streamed], indices)
        if bands:
            return axes, bands
    return None


def _reads(result: Value, point: Index) -> Iterator[tuple[Value, Index]]:
    """The elements that the one at `point` depends on. It stops soon after `_MOST_READS`."""
    pending, numbers = [(result, point)], count()

    def fresh(axis: int, extent: Size) -> Size:
        return 0 if extent == 1 else sizes.counter(f"tap{next(numbers)}", extent)

    for value, index in pending:
        yield value, index
        if value.node and len(pending) <= _MOST_READS:
            for operand, at in access.operand_indices(value.node, index, fresh):
                assert at is not None, "a gather can fail"
                if (operand, at) not in pending:
                    pending.append((operand, at))


def _uses(index: Index, counter: Symbol) -> bool:
    return any(counter in sizes.symbols(at) for at in index)


def _with_window(
    bands: Bands, outer: list[Size], operand: Value, order: Order, indices: list[Index]
) -> Bands | None:
    """Adds how a window moves down the operand, if every read stays in one."""
    *images, line = outer
    assert isinstance(line, Symbol)
    if len(order) < len(outer) or not indices:
        return None
    *leading, axis = order[: len(outer)]
    height, inner = operand.shape[axis], [operand.shape[x] for x in order[len(outer) :]]
    same_images = all(
        isinstance(image, Symbol) and image.extent == operand.shape[x] and at[x] == image
        for image, x in zip(images, leading, strict=True)
        for at in indices
    )
    splits = [sizes.linear_in(_unclamped(at[axis], line), line) for at in indices]
    steps = {split and split[0] for split in splits}
    if not same_images or len(steps) > 1 or not isinstance(step := steps.pop(), int) or step < 1:
        return None
    lows, highs = zip(*(sizes.bounds(split[1]) for split in splits if split), strict=True)
    first, last = int(min(lows)), int(max(highs))
    # A read that is clamped to the image must still land in the window.
    meets_image = last >= 0 and sizes.at_most(step * line + first, height - 1)
    is_inside = all(
        sizes.at_most(step * line + first, at[axis]) and sizes.at_most(at[axis], step * line + last)
        for at in indices
    )
    if not (meets_image and is_inside and all(sizes.at_most(1, x) for x in (height, *inner))):
        return None
    return replace(
        bands,
        input_line=sizes.product(inner),
        input_in_image=height,
        step=step,
        reach=last - first + 1,
        padding=-first,
    )


def _unclamped(size: Size, counter: Symbol) -> Size:
    """`size` without the bounds that padding puts on a formula of `counter`."""
    while clamps := [
        (x, moving[0])
        for x in sizes.atoms(size)
        if isinstance(x, Extreme) and sizes.linear_in(size, x)
        if len(moving := [y for y in x.operands if counter in sizes.symbols(y)]) == 1
    ]:
        atom, inner = clamps[-1]
        split = sizes.linear_in(size, atom)
        assert split
        size = split[0] * inner + split[1]
    return size
