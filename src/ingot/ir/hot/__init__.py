"""The primitives that the hand-written hot kernels compute, each with the record of its kernel."""

from collections.abc import Mapping
from types import MappingProxyType

from ingot.ir.dtypes import DType
from ingot.ir.hot.attention import Attention
from ingot.ir.hot.convolution import NARROW_GROUPS, Conv, Depthwise, Planar
from ingot.ir.hot.distances import Distances
from ingot.ir.hot.factorizations import (
    LDL,
    LU,
    QR,
    Cholesky,
    Diagonalize,
    Reflect,
    Spectrum,
    Substitute,
)
from ingot.ir.hot.fourier import Fourier, Transform
from ingot.ir.hot.hot_op import HotOp, Window, tap_count
from ingot.ir.hot.integers import IntegerConv, IntegerDepthwise, IntegerProduct
from ingot.ir.hot.products import PANEL, Matmul, Product, panel_of, to_panels
from ingot.ir.hot.quantized import Quantized, Rounding
from ingot.ir.hot.records import KernelRecord, Option

_LAYERS = (Matmul, Conv, Depthwise, Planar, Attention, Quantized, IntegerConv, IntegerDepthwise)
_MATHEMATICS = (
    Fourier,
    Cholesky,
    LU,
    LDL,
    Substitute,
    QR,
    Reflect,
    Spectrum,
    Diagonalize,
    Distances,
)
_IN_FLOAT32 = [op.record for op in (*_LAYERS, *_MATHEMATICS)]
_IN_FLOAT64 = [record.for_dtype(DType.float64) for record in _IN_FLOAT32 if record.has_float64]
RECORDS: Mapping[str, KernelRecord] = MappingProxyType(
    {record.name: record for record in (*_IN_FLOAT32, *_IN_FLOAT64)}
)

__all__ = [
    "LDL",
    "LU",
    "NARROW_GROUPS",
    "PANEL",
    "QR",
    "RECORDS",
    "Attention",
    "Cholesky",
    "Conv",
    "Depthwise",
    "Diagonalize",
    "Distances",
    "Fourier",
    "HotOp",
    "IntegerConv",
    "IntegerDepthwise",
    "IntegerProduct",
    "KernelRecord",
    "Matmul",
    "Option",
    "Planar",
    "Product",
    "Quantized",
    "Reflect",
    "Rounding",
    "Spectrum",
    "Substitute",
    "Transform",
    "Window",
    "panel_of",
    "tap_count",
    "to_panels",
]
