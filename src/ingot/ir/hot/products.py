"""Matrix products, and the panels in which their weights are prepacked."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from ingot.ir import sizes
from ingot.ir.dtypes import FLOATS, HALVES, Array, DType, convert
from ingot.ir.graph import TensorType, require
from ingot.ir.hot.hot_op import FieldValue, HotOp, Lines
from ingot.ir.hot.records import Field, KernelRecord, Matrices, Option, Strided, Struct, integers
from ingot.ir.primitives import Known, Types
from ingot.ir.sizes import Shape, Size

PANEL = 16
"""The columns in a prepacked panel: one vector of AVX-512, two of AVX2, four of NEON."""
STRIP = 64
"""A multiple of the width of every CPU's widest tile, as `IG_STRIP` is."""

MATRIX = Struct(
    "ig_matrix",
    """A stack of matrices, of reals or 16-bit floats. Strides count elements, and may be zero or
    negative. A prepacked matrix is [ceil(columns / IG_PANEL)][rows][IG_PANEL], padded with zeros
    and aligned to a panel's row; its row and column strides are not used.""",
    (
        Field("dtype", DType),
        Field("packed"),
        Field("batch_stride", length=2),
        *integers("row_stride", "column_stride"),
    ),
)
WEIGHT_DTYPES: Mapping[DType, Set[Option]] = {
    DType.float32: set(),
    DType.float16: {Option.NARROW_WEIGHTS},
    DType.bfloat16: {Option.NARROW_WEIGHTS},
}


def panel_of(dtype: DType) -> int:
    """The columns in a panel of that dtype. A row of float64 takes as many bytes as of float32."""
    return PANEL // 2 if dtype is DType.float64 else PANEL


def to_panels(matrices: Array) -> Array:
    """Turns [..., rows, columns] into [..., panels, rows, panel], padded with zeros."""
    *batch, rows, columns = matrices.shape
    width = panel_of(DType.float64 if matrices.dtype == np.float64 else DType.float32)
    if columns % width == 0:
        # A view, so that the only copy is the one in the model's file.
        return matrices.reshape(*batch, rows, columns // width, width).swapaxes(-2, -3)
    packed = np.zeros((*batch, -(-columns // width), rows, width), matrices.dtype)
    for panel, start in enumerate(range(0, columns, width)):
        packed[..., panel, :, : columns - start] = matrices[..., start : start + width]
    return packed


def can_multiply(left: DType, right: DType) -> bool:
    return left in FLOATS and (right is left or (left is DType.float32 and right in HALVES))


def _matrix(dtype: DType, strides: Shape, packed: bool) -> FieldValue:
    return {
        "dtype": dtype,
        "packed": int(packed),
        "batch_stride": (*strides[: -3 if packed else -2], 0)[:2],
        "row_stride": strides[-2],
        "column_stride": strides[-1],
    }


@dataclass(frozen=True, kw_only=True)
class Product(HotOp):
    """Multiplies by a stack of matrices, its second operand, which may be 16-bit and packed."""

    packed_columns: int | None = None
    """If that operand is packed, the number of its columns before padding."""

    def matrix_shape(self, operand: TensorType) -> Shape:
        if self.packed_columns is None:
            return operand.shape
        return (*operand.shape[:-3], operand.shape[-2], self.packed_columns)

    def multiply_adds(self, *operands: TensorType) -> Size:
        return self.result_type(*operands).numel * self.matrix_shape(operands[1])[-2]

    def group_width(self, *operands: TensorType) -> Size:
        return self.matrix_shape(operands[1])[-1]

    def weights_dtype(self, *operands: TensorType) -> DType | None:
        return None if operands[1].dtype is DType.float64 else operands[1].dtype

    def options(self, *operands: TensorType) -> Set[Option]:
        needs = {
            Option.MANY_ROWS: True,
            Option.EDGE_TILES: self.group_width(*operands) % STRIP != 0,
            Option.SIMPLE_EPILOGUES: True,
            Option.PLAIN_WEIGHTS: self.packed_columns is None,
            Option.NARROW_WEIGHTS: operands[1].dtype in HALVES,
        }
        return {option for option, is_needed in needs.items() if is_needed}

    def _weights_field(self, operand: TensorType, strides: Shape) -> FieldValue:
        return _matrix(operand.dtype, strides, self.packed_columns is not None)

    def _matrices(self, operand: TensorType, array: Array) -> Array:
        if self.packed_columns is not None:
            rows = np.moveaxis(array, -3, -2)
            array = rows.reshape(*rows.shape[:-2], -1)[..., : self.packed_columns]
        return convert(array, operand.dtype, DType.float32) if operand.dtype in HALVES else array


@dataclass(frozen=True)
class Matmul(Product):
    """[a, b, rows, depth] times [a, b, depth, columns]; a right batch axis of size 1 is shared."""

    record = KernelRecord(
        "matmul",
        Struct(
            "ig_matmul_shape",
            "[batch 0][batch 1][rows][depth] times [batch 0][batch 1][depth][columns].",
            (
                Field("batch", length=2),
                *integers("rows", "depth", "columns"),
                Field("left", MATRIX),
                Field("right", MATRIX),
            ),
            requires=("left.dtype == IG_REAL", "!left.packed"),
        ),
        operands=(
            Strided(
                "left",
                ("batch[0]", "batch[1]", "rows", "depth"),
                (
                    *(f"left.batch_stride[{x}]" for x in (0, 1)),
                    "left.row_stride",
                    "left.column_stride",
                ),
            ),
            Matrices("right", ("batch[0]", "batch[1]", "depth", "columns")),
        ),
        rows=("batch[0]", "batch[1]", "rows"),
        columns=("columns",),
        terms=("depth",),
        weights=WEIGHT_DTYPES,
        has_bands=True,
        calls=("microkernel",),
        options={
            Option.MANY_ROWS: ("gemm",),
            Option.EDGE_TILES: (),
            Option.PLAIN_WEIGHTS: ("gemm_pack", "gemv"),
            Option.SIMPLE_EPILOGUES: ("simple_epilogue",),
        },
    )

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        return True

    def result_type(self, *operands: TensorType) -> TensorType:
        left, right = operands[0], self.matrix_shape(operands[1])
        require(can_multiply(left.dtype, operands[1].dtype), "the dtypes of a matmul do not fit")
        require(len(left.shape) == len(right) == 4, "a matmul has two batch axes")
        batches_fit = all(right[axis] in (1, left.shape[axis]) for axis in (0, 1))
        require(batches_fit and left.shape[3] == right[2], f"cannot multiply {left} by {right}")
        return TensorType(left.dtype, (*left.shape[:3], right[3]))

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        return np.asarray(arrays[0] @ self._matrices(types[1], arrays[1]))

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        left, right = operands
        return {
            "batch": left.shape[:2],
            "rows": left.shape[2],
            "depth": left.shape[3],
            "columns": self.matrix_shape(right)[3],
            "left": _matrix(left.dtype, strides[0], packed=False),
            "right": self._weights_field(right, strides[1]),
        }

    def options(self, *operands: TensorType) -> Set[Option]:
        needs, is_one_row = super().options(*operands), sizes.product(operands[0].shape[:-1]) == 1
        is_usual = self.packed_columns is not None and operands[1].dtype in FLOATS
        return set() if is_one_row and is_usual else needs

    def lines(self, *operands: TensorType) -> Lines | None:
        # Weights that are not prepacked would be packed again for each band.
        is_one_matrix = operands[1].shape[:2] == (1, 1)
        return Lines() if self.packed_columns is not None and is_one_matrix else None
