"""Describes the call of a hot kernel: its shape record and its operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ingot.backends.c import syntax
from ingot.ir import layout, sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Node, Value
from ingot.ir.hot_ops import PANEL, Attention, Conv, Depthwise, Matmul, Product, Window
from ingot.ir.layout import Orders
from ingot.ir.quantized import Quantized
from ingot.ir.sizes import Expr, Shape, Size


@dataclass(frozen=True)
class Encoded:
    """A constant as C source, and as the bits that bytecode holds."""

    text: str
    bits: int


_MASK_KINDS = {
    None: Encoded("IG_MASK_NONE", 0),
    DType.bool: Encoded("IG_MASK_BOOL", 1),
    DType.float32: Encoded("IG_MASK_ADDED", 2),
}

Initializer: TypeAlias = Size | Encoded | Sequence["Initializer"] | Mapping[str, "Initializer"]


@dataclass(frozen=True)
class HotCall:
    name: str
    """The stem of the C file, which defines `ig_NAME`, `ig_NAME_divide` and `ig_NAME_shape`."""
    shape: Mapping[str, Initializer]
    operands: tuple[tuple[Value, Size] | None, ...]
    """Each as a parameter of the kernel and the element at which it starts."""


def describe(node: Node, orders: Orders) -> HotCall:
    operands: list[tuple[Value, Size] | None] = []
    strides: list[Shape] = []
    for value in node.inputs:
        place = layout.placement(value, orders)
        assert place is not None
        operands.append((layout.beneath(value)[0], place[0]))
        strides.append((*place[1][:-1], 1) if value.shape[-1] == 1 else place[1])
    first = node.inputs[0]
    name = type(node.op).__name__.lower()
    shape: dict[str, Initializer]
    match node.op:
        case Matmul():
            shape = {
                "batch": first.shape[:2],
                "rows": first.shape[2],
                "depth": first.shape[3],
                "columns": node.output.shape[3],
                "left": _matrices(first, strides[0], packed=False),
                "right": _right_matrices(node.op, node.inputs[1], strides[1]),
            }
        case Conv(windows):
            groups, _, outputs = node.op.matrix_shape(node.inputs[1].type)
            shape = _image(node, windows, strides[0]) | {
                "groups": groups,
                "input_channels": first.shape[-1] // groups,
                "output_channels": outputs,
                "filter": _right_matrices(node.op, node.inputs[1], strides[1]),
            }
            name = "winograd" if _may_suit_winograd(node, node.op) else name
        case Quantized(windows, columns):
            shape = _image(node, windows, strides[0]) | {
                "input_channels": first.shape[-1],
                "output_channels": columns,
                "dtype": _code(weights_dtype(node)),
            }
            operands += [None] * (3 - len(operands))
        case Depthwise(windows, group):
            shape = _image(node, windows, strides[0]) | {
                "channels": first.shape[-1],
                "group": group,
            }
        case op:
            assert isinstance(op, Attention)
            shape = _attention(node, op, strides)
            operands += [None] * (4 - len(operands))
    return HotCall(name, shape, tuple(operands))


def weights_dtype(node: Node) -> DType:
    """The dtype of a GEMM's weights. Those of int8 are stored as uint8, with a bias."""
    stored = node.inputs[1].dtype
    return DType.int8 if stored is DType.uint8 else stored


def _may_suit_winograd(node: Node, op: Conv) -> bool:
    """Whether to call the Winograd kernel, which makes the final choice by the image's size."""
    groups, depth, outputs = op.matrix_shape(node.inputs[1].type)
    wide = sizes.at_most(9 * PANEL, depth) and sizes.at_most(PANEL, outputs)
    return op.is_three_by_three and wide and groups == 1


def unused_parts(nodes: Sequence[Node]) -> tuple[str, ...]:
    """The macros for the kinds of weights that none of these hot nodes has."""
    products = [(x.op, x.inputs[1].dtype) for x in nodes if isinstance(x.op, Product)]
    quantized = {x.inputs[1].dtype for x in nodes if isinstance(x.op, Quantized)}
    used = {
        "IG_INT8_WEIGHTS": DType.uint8 in quantized,
        "IG_BFLOAT16_WEIGHTS": DType.bfloat16 in quantized,
        "IG_PLAIN_WEIGHTS": any(op.packed_columns is None for op, _ in products),
        "IG_NARROW_WEIGHTS": any(dtype is not DType.float32 for _, dtype in products),
        "IG_NARROW_GROUPS": any(isinstance(x.op, Depthwise) and x.op.group > 1 for x in nodes),
    }
    return tuple(macro for macro in used if nodes and not used[macro])


def numbers(initializer: Initializer) -> Iterator[Size]:
    """Flattens an initializer. The order of its fields is part of the file format."""
    if isinstance(initializer, int | Expr | Encoded):
        yield initializer.bits if isinstance(initializer, Encoded) else initializer
    else:
        for part in initializer.values() if isinstance(initializer, Mapping) else initializer:
            yield from numbers(part)


def initializer_text(initializer: Initializer) -> str:
    if isinstance(initializer, int | Expr):
        return syntax.size_text(initializer)
    if isinstance(initializer, Encoded):
        return initializer.text
    if isinstance(initializer, Mapping):
        parts = [f".{name} = {initializer_text(part)}" for name, part in initializer.items()]
    else:
        parts = [initializer_text(part) for part in initializer]
    return "{" + ", ".join(parts) + "}"


def _code(dtype: DType) -> Encoded:
    return Encoded(syntax.dtype_code(dtype), dtype.value)


def _right_matrices(op: Product, value: Value, strides: Shape) -> Initializer:
    return _matrices(value, strides, packed=op.packed_columns is not None)


def _matrices(value: Value, strides: Shape, packed: bool) -> Initializer:
    return {
        "dtype": _code(value.dtype),
        "packed": int(packed),
        "batch_stride": (*strides[: -3 if packed else -2], 0)[:2],
        "row_stride": strides[-2],
        "column_stride": strides[-1],
    }


def _image(node: Node, windows: Sequence[Window], strides: Shape) -> dict[str, Initializer]:
    image, result = node.inputs[0].shape, node.output.shape
    spatial = list(zip(image[1:], result[1:], strides[1:], windows, strict=False))
    axes = [
        (size, output, stride, window.taps, window.step, window.dilation, window.before)
        for size, output, stride, window in [(1, 1, 0, Window(1))] * (3 - len(windows)) + spatial
    ]
    return {"batch": image[0], "batch_stride": strides[0], "axes": axes}


def _attention(node: Node, op: Attention, strides: Sequence[Shape]) -> dict[str, Initializer]:
    query, key, value, *masks = node.inputs
    mask_kind = _MASK_KINDS[masks[0].dtype if masks else None]
    names = ("query", "key", "value", "mask")
    return {
        "batch": query.shape[0],
        "heads": query.shape[1],
        "key_heads": key.shape[1],
        "queries": query.shape[2],
        "keys": key.shape[2],
        "depth": query.shape[3],
        "value_depth": value.shape[3],
        **{name: each[:3] for name, each in zip(names, [*strides, (0, 0, 0)], strict=False)},
        "mask_kind": mask_kind,
        "causal": int(op.causal),
        "scale": Encoded(
            syntax.literal(op.scale, DType.float32), int(np.float32(op.scale).view(np.uint32))
        ),
    }
