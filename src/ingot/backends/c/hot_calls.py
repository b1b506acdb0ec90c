"""Describes the call of a hot kernel: the values of its shape, and its operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ingot.backends.c import syntax
from ingot.ir import layout
from ingot.ir.dtypes import DType
from ingot.ir.graph import Node, Value
from ingot.ir.hot import HotOp, KernelRecord, Option
from ingot.ir.hot.hot_op import FieldValue
from ingot.ir.hot.records import Field, Struct
from ingot.ir.layout import Orders
from ingot.ir.sizes import Expr, Shape, Size


@dataclass(frozen=True)
class HotCall:
    record: KernelRecord
    shape: Mapping[str, FieldValue]
    operands: tuple[tuple[Value, Size], ...]
    """Each as a parameter of the kernel and the element at which it starts."""
    options: frozenset[Option]
    weights_dtype: DType | None

    @property
    def numbers(self) -> list[Size]:
        """The shape as bytecode holds it: flat, and in the record's order."""
        return list(_numbers(self.record.shape, self.shape))


def describe(node: Node, orders: Orders) -> HotCall:
    op, types = node.op, [value.type for value in node.inputs]
    assert isinstance(op, HotOp)
    operands: list[tuple[Value, Size]] = []
    strides: list[Shape] = []
    for value in node.inputs:
        place = layout.placement(value, orders)
        assert place is not None
        operands.append((layout.beneath(value)[0], place[0]))
        strides.append((*place[1][:-1], 1) if value.shape[-1] == 1 else place[1])
    shape, options = op.shape(types, strides), frozenset(op.options(*types))
    record = op.record.for_dtype(node.output.dtype)
    return HotCall(record, shape, tuple(operands), options, op.weights_dtype(*types))


def _numbers(struct: Struct, values: Mapping[str, FieldValue]) -> Iterator[Size]:
    for field in struct.fields:
        value = values[field.name]
        for element in value if isinstance(value, Sequence) else [value]:
            yield from _numbers_of_element(field, element)


def _numbers_of_element(field: Field, value: FieldValue) -> Iterator[Size]:
    if isinstance(field.type, Struct):
        assert isinstance(value, Mapping)
        yield from _numbers(field.type, value)
    elif isinstance(value, float):
        yield int(np.float32(value).view(np.uint32))
    elif isinstance(value, Enum):
        yield value.value
    else:
        assert isinstance(value, int | Expr)
        yield value


def initializer_text(value: FieldValue) -> str:
    if isinstance(value, Enum):
        return syntax.constant_name(value)
    if isinstance(value, float):
        return syntax.literal(value, DType.float32)
    if isinstance(value, int | Expr):
        return syntax.size_text(value)
    if isinstance(value, Mapping):
        parts = [f".{name} = {initializer_text(part)}" for name, part in value.items()]
    else:
        parts = [initializer_text(part) for part in value]
    return "{" + ", ".join(parts) + "}"
