"""Factorizations and solves, of each matrix in a stack [batch, rows, columns] with any strides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ingot.ir import sizes
from ingot.ir.dtypes import FLOATS, Array
from ingot.ir.graph import TensorType, require
from ingot.ir.hot.hot_op import FieldValue, HotOp
from ingot.ir.hot.records import (
    MICROKERNEL_OPTIONS,
    Field,
    Formula,
    KernelRecord,
    Strided,
    Struct,
    integers,
)
from ingot.ir.primitives import Known, Types
from ingot.ir.sizes import Shape, Size

_STACK = Struct(
    "ig_stack", "The strides of matrices, in elements.", integers("batch", "row", "column")
)
_BLOCKS = ("dense", "microkernel", "gemm_pack")


def _stack(name: str, rows: Formula, columns: Formula) -> Strided:
    return Strided(name, ("batch", rows, columns), tuple(f"{name}.{x.name}" for x in _STACK.fields))


def _strides(strides: Shape) -> FieldValue:
    return {field.name: stride for field, stride in zip(_STACK.fields, strides, strict=True)}


def _shape(name: str, comment: str, *fields: str, requires: tuple[Formula, ...] = ()) -> Struct:
    """That of a kernel with one operand, `matrix`."""
    members = (*integers("batch", *fields), Field("matrix", _STACK))
    limit = f"IG_POINTS(batch, {', '.join(fields[:2])}) >= 0"
    return Struct(f"ig_{name}_shape", comment, members, (limit, *requires))


class _OnMatrices(HotOp):
    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        return len(shape) == 3 or super().accepts(operand, shape, strides)

    def result_type(self, *operands: TensorType) -> TensorType:
        dtype, batch = operands[0].dtype, operands[0].shape[0]
        agree = all((x.dtype, x.shape[0]) == (dtype, batch) for x in operands)
        require(agree and dtype in FLOATS, "stacks of matrices are floats, and equally many")
        return TensorType(dtype, (batch, *self._result_shape(*operands[-1].shape[1:])))

    def _result_shape(self, rows: Size, columns: Size) -> Shape:
        return rows, columns

    def group_width(self, *operands: TensorType) -> Size:
        return 1  # Their tiles may start at any column.

    def multiply_adds(self, *operands: TensorType) -> Size:
        return operands[-1].numel * sizes.minimum(*operands[0].shape[1:]) // 2

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        batch, rows, columns = operands[0].shape
        return {"batch": batch, "rows": rows, "columns": columns, "matrix": _strides(strides[0])}


@dataclass(frozen=True)
class Cholesky(_OnMatrices):
    """The upper factor, from the upper triangle. After a pivot that is not positive comes NaN."""

    record = KernelRecord(
        "cholesky",
        _shape("cholesky", "Square matrices.", "rows", "columns", requires=("rows == columns",)),
        operands=(_stack("matrix", "rows", "columns"),),
        rows=("batch", "rows"),
        columns=("columns",),
        terms=("rows",),
        calls=_BLOCKS,
        options=MICROKERNEL_OPTIONS,
    )

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        x = arrays[0].copy()
        for k in range(x.shape[1]):
            root = np.sqrt(x[:, k, k])
            x[:, k, k:] /= root[:, None]
            x[:, k, k] = root
            x[:, k + 1 :, k + 1 :] -= x[:, k, k + 1 :, None] * x[:, None, k, k + 1 :]
        return np.triu(x)


@dataclass(frozen=True)
class LU(_OnMatrices):
    """L and U as LAPACK packs them, and in one more row the pivots, counted from 0."""

    record = KernelRecord(
        "lu",
        _shape("lu", "The result has one more row, for the pivots.", "rows", "columns"),
        operands=(_stack("matrix", "rows", "columns"),),
        rows=("batch", "rows + 1"),
        columns=("columns",),
        terms=("rows",),
        calls=_BLOCKS,
        options=MICROKERNEL_OPTIONS,
    )

    def _result_shape(self, rows: Size, columns: Size) -> Shape:
        return rows + 1, columns

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        result = np.pad(arrays[0], ((0, 0), (0, 1), (0, 0)))
        for x, pivots in zip(result[:, :-1], result[:, -1], strict=True):
            for k in range(min(x.shape)):
                pivots[k] = chosen = k + np.abs(x[k:, k]).argmax()
                x[[k, chosen]] = x[[chosen, k]]
                x[k + 1 :, k] /= x[k, k] or 1
                x[k + 1 :, k + 1 :] -= np.outer(x[k + 1 :, k], x[k, k + 1 :])
        return result


@dataclass(frozen=True)
class LDL(_OnMatrices):
    """LAPACK's `sytrf` of symmetric matrices, transposed. One more column holds its pivots."""

    THRESHOLD = (1 + 17**0.5) / 8
    """Bunch and Kaufman's alpha: elements grow no more in a block of two than in two of one."""

    record = KernelRecord(
        "ldl",
        _shape("ldl", "Square matrices.", "rows", "columns", requires=("rows == columns",)),
        operands=(_stack("matrix", "rows", "columns"),),
        rows=("batch", "rows"),
        columns=("columns + 1",),
        terms=("rows",),
    )

    def _result_shape(self, rows: Size, columns: Size) -> Shape:
        return rows, columns + 1

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        result = np.pad(np.zeros_like(arrays[0]), ((0, 0), (0, 0), (0, 1)))
        for x, packed in zip(arrays[0].copy(), result, strict=True):
            k = 0
            while k < len(x):
                offset, rows = self._block(abs(x[k:, k:]))
                chosen, end = k + offset, k + rows
                x[[end - 1, chosen]] = x[[chosen, end - 1]]
                x[:, [end - 1, chosen]] = x[:, [chosen, end - 1]]
                block, beside = x[k:end, k:end], x[k:end, end:]
                factors = beside / (x[k, k] or 1) if rows == 1 else np.linalg.solve(block, beside)
                packed[k:end, k:-1] = np.hstack([np.triu(block), factors])
                packed[k:end, -1] = chosen + 1 if rows == 1 else -1 - chosen
                x[end:, end:] -= factors.T @ beside
                k = end
        return result

    def _block(self, x: Array) -> tuple[int, int]:
        """The pivot's row among these absolute values, and the rows of its block."""
        others = x - np.diag(x.diagonal())
        candidate = int(others[0].argmax())
        peak, row_peak = others[0, candidate], others[candidate].max()
        if not x[0, 0] < self.THRESHOLD * peak * min(1, peak / (row_peak or 1)):
            return 0, 1
        return candidate, 2 if x[candidate, candidate] < self.THRESHOLD * row_peak else 1


@dataclass(frozen=True)
class Substitute(_OnMatrices):
    """Takes lower triangular matrices and right-hand sides, and gives the solutions."""

    unit: bool
    """Whether the diagonal counts as 1."""

    record = KernelRecord(
        "substitute",
        Struct(
            "ig_substitute_shape",
            "The sizes are those of the right-hand sides.",
            (
                *integers("batch", "rows", "columns", "unit"),
                *(Field(name, _STACK) for name in ("triangle", "given")),
            ),
        ),
        operands=(_stack("triangle", "rows", "rows"), _stack("given", "rows", "columns")),
        rows=("batch", "rows"),
        columns=("columns",),
        terms=("rows",),
        calls=_BLOCKS,
        options=MICROKERNEL_OPTIONS,
    )

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        batch, rows, columns = operands[1].shape
        extents = {"batch": batch, "rows": rows, "columns": columns, "unit": int(self.unit)}
        return {**extents, "triangle": _strides(strides[0]), "given": _strides(strides[1])}

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        triangle, x = arrays[0], arrays[1].copy()
        for k in range(x.shape[1]):
            x[:, k] /= 1 if self.unit else triangle[:, k, k, None]
            x[:, k + 1 :] -= triangle[:, k + 1 :, k, None] * x[:, None, k]
        return x


@dataclass(frozen=True)
class QR(_OnMatrices):
    """LAPACK's `geqrf`, on transposed matrices. One more column holds the weights (tau)."""

    record = KernelRecord(
        "qr",
        _shape("qr", "The result has one more column, for the weights.", "rows", "columns"),
        operands=(_stack("matrix", "rows", "columns"),),
        rows=("batch", "rows"),
        columns=("columns + 1",),
        terms=("columns",),
        calls=("householder", *_BLOCKS),
        options=MICROKERNEL_OPTIONS,
    )

    def _result_shape(self, rows: Size, columns: Size) -> Shape:
        return rows, columns + 1

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        result = np.pad(arrays[0], ((0, 0), (0, 0), (0, 1)))
        if arrays[0].size:
            result[..., :-1], weights = np.linalg.qr(arrays[0].swapaxes(1, 2), mode="raw")
            result[:, : weights.shape[1], -1] = weights
        return result


@dataclass(frozen=True)
class Reflect(_OnMatrices):
    """Takes reflections as `QR` gives them, their weights [batch, count], and rows to reflect."""

    backward: bool
    """Whether the last reflection comes first."""

    record = KernelRecord(
        "reflect",
        Struct(
            "ig_reflect_shape",
            "There are `count` reflections, and `rows` vectors to reflect, all of one length.",
            (
                *integers("batch", "rows", "length", "count", "backward", "weights_stride"),
                *(Field(name, _STACK) for name in ("tails", "given")),
            ),
            requires=("count <= length",),
        ),
        operands=(
            _stack("tails", "count", "length"),
            Strided("weights", ("batch", "count"), ("weights_stride", "1")),
            _stack("given", "rows", "length"),
        ),
        rows=("batch", "rows"),
        columns=("length",),
        terms=("count",),
        calls=("householder", *_BLOCKS),
        options=MICROKERNEL_OPTIONS,
    )

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        batch, rows, length = operands[2].shape
        return {
            "batch": batch,
            "rows": rows,
            "length": length,
            "count": operands[1].shape[1],
            "backward": int(self.backward),
            "weights_stride": strides[1][0],
            "tails": _strides(strides[0]),
            "given": _strides(strides[2]),
        }

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        tails, weights, x = arrays
        vectors = np.triu(tails, 1) + np.eye(*tails.shape[1:], dtype=x.dtype)
        for k in range(weights.shape[1])[:: -1 if self.backward else 1]:
            x = x - weights[:, k, None, None] * (x @ vectors[:, k, :, None]) * vectors[:, None, k]
        return x


@dataclass(frozen=True)
class Spectrum(_OnMatrices):
    """Singular values or eigenvalues, ascending, of finite matrices that are scaled to about 1."""

    symmetric: bool

    record = KernelRecord(
        "spectrum",
        _shape(
            "spectrum",
            "If `symmetric`, the eigenvalues are wanted, and otherwise the singular values.",
            *("rows", "columns", "symmetric"),
            requires=("symmetric == 0 || (symmetric == 1 && rows == columns)",),
        ),
        operands=(_stack("matrix", "rows", "columns"),),
        rows=("batch",),
        columns=("ig_smaller(rows, columns)",),
        terms=("rows", "columns"),
        calls=("band", "householder", *_BLOCKS),
        options=MICROKERNEL_OPTIONS,
    )

    def _result_shape(self, rows: Size, columns: Size) -> Shape:
        return (sizes.minimum(rows, columns),)

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        return {**super().shape(operands, strides), "symmetric": int(self.symmetric)}

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        x = np.nan_to_num(arrays[0])
        if self.symmetric:
            return np.linalg.eigvalsh(x)
        return np.linalg.svd(x, compute_uv=False)[:, ::-1]


@dataclass(frozen=True)
class Diagonalize(_OnMatrices):
    """Eigenvectors or singular vectors of matrices that are scaled to about 1, and are not tall.

    A row holds a right vector, then the left one unless `symmetric`, and then their value. The rows
    come in any order and with any signs. If the iteration does not converge, the values are NaN.
    """

    symmetric: bool

    record = KernelRecord(
        "diagonalize",
        _shape(
            "diagonalize",
            "If `symmetric`, the eigenvectors are wanted, and otherwise the singular vectors.",
            *("rows", "columns", "symmetric"),
            requires=(
                "symmetric == 0 || (symmetric == 1 && rows == columns)",
                "rows <= columns",
            ),
        ),
        operands=(_stack("matrix", "rows", "columns"),),
        rows=("batch", "rows"),
        columns=("columns + (symmetric ? 0 : rows) + 1",),
        terms=("rows", "16"),
        calls=("band", "householder", *_BLOCKS),
        options=MICROKERNEL_OPTIONS,
    )

    def _result_shape(self, rows: Size, columns: Size) -> Shape:
        return rows, columns + (0 if self.symmetric else rows) + 1

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        return {**super().shape(operands, strides), "symmetric": int(self.symmetric)}

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        x = np.nan_to_num(arrays[0])
        if self.symmetric:
            values, vectors = np.linalg.eigh(x)
            return np.concatenate([vectors.swapaxes(1, 2), values[..., None]], -1)
        left, values, right = np.linalg.svd(x, full_matrices=False)
        return np.concatenate([right, left.swapaxes(1, 2), values[..., None]], -1)
