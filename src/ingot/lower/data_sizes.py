"""Matches the sizes that PyTorch's tracer leaves open, its unbacked symbols, with measured ones.

Such a symbol either stands for a number from `item()`, which is measured when a shape first uses
it, or is new with an operator such as `nonzero`, whose lowering measures it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ingot import torch_compat
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Cast, Reduce, View
from ingot.ir.sizes import LARGEST_SIZE, Size
from ingot.lower.complex_values import Complex
from ingot.lower.frames import Frame
from ingot.lower.lowering import RuntimeNumber


def open_symbols(frame: Frame, examples: Sequence[Any]) -> list[Any]:
    """The symbols in these tensors' shapes that have no size yet."""
    shapes = (x.shape for x in examples if isinstance(x, torch.Tensor))
    found = (x for shape in shapes for size in shape for x in torch_compat.symbols_in(size))
    return sorted({x for x in found if not frame.sizes.knows(x)}, key=str)


def measure_numbers(frame: Frame, symbols: Sequence[Any]) -> None:
    """Gives a size to each of `symbols` that stands for a number which the graph has computed."""
    for node, number in _visible_values(frame):
        example = node.meta.get("val")
        if isinstance(number, RuntimeNumber) and isinstance(example, torch.SymInt):
            symbol = torch_compat.expression(example)
            if symbol in symbols and not frame.sizes.knows(symbol):
                frame.sizes.define(symbol, _as_size(frame.builder, number.value, example))


def _visible_values(frame: Frame | None) -> Iterator[tuple[Any, Any]]:
    while frame:
        yield from frame.values.items()
        frame = frame.outer


def _as_size(builder: Builder, number: Value, example: torch.SymInt) -> Size:
    """A measured size is never negative, so a number that may be is the difference of two."""
    low, high = torch_compat.size_range(example)
    bound = int(high) if high < LARGEST_SIZE else _count_bound(number)
    if low >= 0 or _count_bound(number) is not None:
        return builder.measure(number, bound)
    negated = builder.pointwise("neg", number)
    positive, negative = (builder.pointwise("max", x, 0) for x in (number, negated))
    return builder.measure(positive, bound) - builder.measure(negative, None)


def _count_bound(number: Value) -> Size | None:
    """If the number counts the true elements of a mask, the size of that mask."""
    terms: Size = 1
    while isinstance(op := number.op, View | Reduce | Cast) and number.dtype is not DType.bool:
        source = number.operands[0]
        if number.dtype is not DType.int64:
            return None
        if isinstance(op, Reduce):
            if op.combiner.name != "add":
                return None
            for axis in op.axes:
                terms *= source.shape[axis]
        number = source
    return terms if number.dtype is DType.bool else None


def adopt_sizes(frame: Frame, examples: Sequence[Any], results: Sequence[Any]) -> None:
    """Gives each open symbol in `examples` the size that a result has in its place."""
    for symbolic, size in _paired_sizes(examples, results):
        symbol = torch_compat.expression(symbolic)
        if symbol.is_Symbol and not frame.sizes.knows(symbol):
            frame.sizes.define(symbol, size)


def _paired_sizes(examples: Sequence[Any], results: Sequence[Any]) -> Iterator[tuple[Any, Size]]:
    for example, result in zip(examples, results, strict=False):
        if isinstance(example, torch.Tensor) and isinstance(result, Value | Complex):
            yield from zip(example.shape, result.type.shape, strict=False)
