"""The primitives that the hand-written hot kernels compute, each with the record of its kernel."""

from collections.abc import Mapping
from types import MappingProxyType

from ingot.ir.hot.attention import Attention
from ingot.ir.hot.convolution import NARROW_GROUPS, Conv, Depthwise, Planar
from ingot.ir.hot.hot_op import HotOp, Lines, Window
from ingot.ir.hot.products import PANEL, Matmul, Product, to_panels
from ingot.ir.hot.quantized import Quantized
from ingot.ir.hot.records import KernelRecord, Option

RECORDS: Mapping[str, KernelRecord] = MappingProxyType(
    {op.record.name: op.record for op in (Matmul, Conv, Depthwise, Planar, Attention, Quantized)}
)

__all__ = [
    "NARROW_GROUPS",
    "PANEL",
    "RECORDS",
    "Attention",
    "Conv",
    "Depthwise",
    "HotOp",
    "KernelRecord",
    "Lines",
    "Matmul",
    "Option",
    "Planar",
    "Product",
    "Quantized",
    "Window",
    "to_panels",
]
