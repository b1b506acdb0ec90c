"""The fast Fourier transform."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ingot.ir import sizes
from ingot.ir.dtypes import FLOATS, Array
from ingot.ir.graph import TensorType, require
from ingot.ir.hot.hot_op import FieldValue, HotOp
from ingot.ir.hot.records import Field, KernelRecord, Strided, Struct, integers
from ingot.ir.primitives import Known, Types
from ingot.ir.sizes import Shape, Size

LONGEST_TRANSFORM = 1 << 26
"""The kernel reduces its angles in 32-bit integers."""

_GIVEN = "kind == IG_TO_REAL ? length / 2 + 1 : length"


class Transform(Enum):
    COMPLEX = 0
    FROM_REAL = 1
    """It gives the frequencies up to half the length."""
    TO_REAL = 2
    """The inverse of that, but for a factor of the length."""


@dataclass(frozen=True)
class Fourier(HotOp):
    """Transforms rows, given as real and imaginary parts. A spectrum has them side by side."""

    kind: Transform
    length: Size

    record = KernelRecord(
        "fourier",
        Struct(
            "ig_fourier_shape",
            "`length` counts the samples. The strides are between rows, which are dense.",
            (Field("kind", Transform), *integers("rows", "length", "real_stride", "imag_stride")),
            requires=(f"1 <= length && length <= {LONGEST_TRANSFORM}",),
        ),
        operands=(
            Strided("real", ("rows", _GIVEN), ("real_stride", "1")),
            Strided("imag", ("rows", _GIVEN), ("imag_stride", "1"), present="kind != IG_FROM_REAL"),
        ),
        rows=("rows",),
        columns=("kind == IG_TO_REAL ? 1 : 2", "kind == IG_FROM_REAL ? length / 2 + 1 : length"),
        terms=("256",),
        calls=("fft",),
    )

    def group_width(self, *operands: TensorType) -> Size:
        return self.length // 2 + 1 if self.kind is Transform.FROM_REAL else self.length

    def result_type(self, *operands: TensorType) -> TensorType:
        real, is_inverse = operands[0], self.kind is Transform.TO_REAL
        parts = [real] * (1 if self.kind is Transform.FROM_REAL else 2)
        require(real.dtype in FLOATS and list(operands) == parts, "the parts of a signal differ")
        given = self.length // 2 + 1 if is_inverse else self.length
        require(real.shape[1:] == (given,), "a signal does not have the length of its transform")
        return TensorType(real.dtype, (real.shape[0], self.group_width() * (2 - is_inverse)))

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        signal = arrays[0].astype(np.float64)
        if self.kind is Transform.FROM_REAL:
            spectrum = np.fft.rfft(signal)
        elif self.kind is Transform.COMPLEX:
            spectrum = np.fft.fft(signal + 1j * arrays[1])
        else:
            length = sizes.evaluate(self.length, known.__getitem__)
            return np.fft.irfft(signal + 1j * arrays[1], length, norm="forward")
        return np.concatenate([spectrum.real, spectrum.imag], axis=1)

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        extents = {"rows": operands[0].shape[0], "length": self.length}
        return {
            "kind": self.kind,
            **extents,
            "real_stride": strides[0][0],
            "imag_stride": strides[-1][0],
        }

    def multiply_adds(self, *operands: TensorType) -> Size:
        return operands[0].numel * len(operands) * sizes.typical(self.length).bit_length()
