"""The lowerings from ATen operators and `prims` to primitives, a module for each family."""

from types import MappingProxyType

from ingot.frontend.lowering import Table
from ingot.frontend.lowerings import (
    activations,
    attention,
    convolution,
    factories,
    gathering,
    joining,
    normalization,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    strided,
    views,
)
from ingot.frontend.lowerings.common import merge

LOWERINGS: Table = MappingProxyType(
    merge(
        [
            activations.TABLE,
            attention.TABLE,
            convolution.TABLE,
            factories.TABLE,
            gathering.TABLE,
            joining.TABLE,
            normalization.TABLE,
            pointwise.TABLE,
            pooling.TABLE,
            products.TABLE,
            recurrent.TABLE,
            reductions.TABLE,
            resampling.TABLE,
            strided.TABLE,
            views.TABLE,
        ]
    )
)
