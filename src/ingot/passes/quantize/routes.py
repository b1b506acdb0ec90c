"""Traces a layer's input back to where it is computed, which is the place to make it bytes.

Views, joins, padding and maxima only move elements, so all that lies between can be bytes too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ingot.ir import indexing, sizes
from ingot.ir.dtypes import Array
from ingot.ir.graph import Value
from ingot.ir.primitives import Concat, Reduce, View
from ingot.passes.graph.constants import is_known
from ingot.passes.quantize.byte_tensors import is_full
from ingot.passes.quantize.channels import through_view


@dataclass(frozen=True, eq=False)
class Route:
    """A value with its axis of channels, and the routes of the operands that it is moved from."""

    value: Value
    axis: int
    operands: tuple["Route", ...] = ()
    picks: Array | None = None
    """Which of the operands' channels, one after another, each of its own is. None for all."""

    def walk(self) -> Iterator["Route"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    @property
    def sources(self) -> list["Route"]:
        return [route for route in self.walk() if not route.operands]

    def gather(self, vectors: Iterator[Array]) -> Array:
        """Turns a number for each channel of each of `sources` into one for each of its own."""
        if not self.operands:
            return next(vectors)
        joined = np.concatenate([operand.gather(vectors) for operand in self.operands])
        return joined if self.picks is None else joined[self.picks]


def route_to(value: Value, axis: int) -> Route:
    """The axis must have a static size."""
    operands = value.operands
    match value.op:
        case View(shape, index) as view:
            counter = indexing.axes(shape)[axis]
            moving = [at for at, formula in enumerate(index) if counter in sizes.symbols(formula)]
            is_static = len(moving) == 1 and isinstance(operands[0].shape[moving[0]], int)
            if is_static and (picks := through_view(view, moving[0])):
                return Route(value, axis, (route_to(operands[0], moving[0]),), picks.values)
        case Reduce(combiner, axes) if combiner.name == "max":
            kept = [at for at in range(operands[0].rank) if at not in axes]
            return Route(value, axis, (route_to(operands[0], kept[axis]),))
        case Concat(joined) if joined == axis:
            if all(isinstance(x.shape[axis], int) and not is_known(x) for x in operands):
                return Route(value, axis, tuple(route_to(x, axis) for x in operands))
        case Concat():
            if len(tensors := [x for x in operands if not is_full(x, 0, -math.inf)]) == 1:
                return Route(value, axis, (route_to(tensors[0], axis),))
    return Route(value, axis)
