"""Pairwise Euclidean distances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ingot.ir.dtypes import FLOATS, Array
from ingot.ir.graph import TensorType, require
from ingot.ir.hot.hot_op import FieldValue, HotOp
from ingot.ir.hot.records import MICROKERNEL_OPTIONS, KernelRecord, Strided, Struct, integers
from ingot.ir.primitives import Known, Types
from ingot.ir.sizes import Shape, Size

_SIZES = ("batch", "rows", "columns", "depth")
_STRIDES = ("left_batch", "left_row", "right_batch", "right_row")


@dataclass(frozen=True)
class Distances(HotOp):
    """The squared distances from points [batch, rows, depth] to points [batch, columns, depth]."""

    record = KernelRecord(
        "distances",
        Struct(
            "ig_distances_shape",
            "A point has `depth` adjacent coordinates. The strides count elements.",
            integers(*_SIZES, *_STRIDES),
            requires=("depth > 0",),
        ),
        operands=(
            Strided("left", ("batch", "rows", "depth"), ("left_batch", "left_row", "1")),
            Strided("right", ("batch", "columns", "depth"), ("right_batch", "right_row", "1")),
        ),
        rows=("batch", "rows"),
        columns=("columns",),
        terms=("depth",),
        calls=("microkernel", "gemm_pack"),
        options=MICROKERNEL_OPTIONS,
    )

    def result_type(self, *operands: TensorType) -> TensorType:
        left, right = operands
        agree = (left.dtype, left.shape[::2]) == (right.dtype, right.shape[::2])
        require(agree and left.dtype in FLOATS, "points are floats with equally many coordinates")
        return TensorType(left.dtype, (*left.shape[:2], right.shape[1]))

    def multiply_adds(self, *operands: TensorType) -> Size:
        return operands[0].numel * operands[1].shape[1]

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        values = *operands[0].shape[:2], *operands[1].shape[1:], *strides[0][:2], *strides[1][:2]
        return dict(zip((*_SIZES, *_STRIDES), values, strict=True))

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        left, right = arrays
        return np.asarray(np.square(left[:, :, None] - right[:, None]).sum(-1))
