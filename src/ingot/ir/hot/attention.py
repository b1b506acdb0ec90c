"""Scaled dot-product attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from ingot.ir.dtypes import FLOATS, Array, DType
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


class MaskKind(Enum):
    MASK_NONE = 0
    MASK_BOOL = 1
    MASK_ADDED = 2


_MASK_KINDS = {DType.bool: MaskKind.MASK_BOOL, **dict.fromkeys(FLOATS, MaskKind.MASK_ADDED)}
_OPERANDS = ("query", "key", "value", "mask")
_STRIDES = Struct(
    "ig_head_strides",
    "In elements. They may be 0, and the last axis is dense.",
    integers("batch", "head", "row"),
)


def _strides(name: str) -> tuple[Formula, ...]:
    return (*(f"{name}.{field.name}" for field in _STRIDES.fields), "1")


@dataclass(frozen=True)
class Attention(HotOp):
    """Takes a query, key and value, each [batch, heads, length, depth], and perhaps a mask.

    The key and value may have fewer heads. The mask, [batch, heads, queries, keys], is bool or is
    added to the scores. The result is [batch, queries, heads * depth of the value].
    """

    scale: float
    """It is rounded to float32."""
    causal: bool = False

    record = KernelRecord(
        "attention",
        Struct(
            "ig_attention_shape",
            """A mask is bytes (not 0 means visible) or reals that are added to the scores. If
            `causal`, query i sees only the keys up to i. A query that sees no key gives zeros.""",
            (
                *integers("batch", "heads", "key_heads", "queries", "keys", "depth", "value_depth"),
                *(Field(name, _STRIDES) for name in _OPERANDS),
                Field("mask_kind", MaskKind),
                Field("causal"),
                Field("scale", float),
            ),
            requires=(
                "IG_POINTS(batch, heads, queries, keys, depth) >= 0",
                "!heads || (key_heads >= 1 && heads % key_heads == 0)",
                "mask_kind != IG_MASK_NONE || !(mask.batch | mask.head | mask.row)",
            ),
        ),
        operands=(
            Strided("query", ("batch", "heads", "queries", "depth"), _strides("query")),
            Strided("key", ("batch", "key_heads", "keys", "depth"), _strides("key")),
            Strided("value", ("batch", "key_heads", "keys", "value_depth"), _strides("value")),
            Strided(
                "mask",
                ("batch", "heads", "queries", "keys"),
                _strides("mask"),
                dtype="mask_kind == IG_MASK_BOOL ? IG_BOOL : IG_REAL",
                present="mask_kind != IG_MASK_NONE",
            ),
        ),
        rows=("batch", "queries"),
        columns=("heads", "value_depth"),
        terms=("keys",),
        calls=("microkernel", "gemm_pack", "gemv"),
        options=MICROKERNEL_OPTIONS,
    )

    def group_width(self, *operands: TensorType) -> Size:
        return operands[2].shape[-1]

    def result_type(self, *operands: TensorType) -> TensorType:
        query, key, value, *masks = operands
        is_real = query.dtype in FLOATS and query.dtype is key.dtype is value.dtype
        require(is_real, "attention takes floats of one dtype")
        batch, heads, queries, depth = query.shape
        fits = key.shape == (batch, *value.shape[1:3], depth) and value.shape[0] == batch
        require(fits and heads % key.shape[1] == 0, f"cannot attend with {query}, {key}, {value}")
        for mask in masks:
            require(mask.dtype in (DType.bool, query.dtype), "a mask is bool, or like the query")
            require(mask.shape == (batch, heads, queries, key.shape[2]), "the mask does not fit")
        return TensorType(query.dtype, (batch, queries, heads * value.shape[3]))

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        query, key, value, *masks = arrays
        batch, heads, queries, _ = query.shape
        key, value = (np.repeat(x, heads // x.shape[1], axis=1) for x in (key, value))
        scores = query @ key.swapaxes(-1, -2) * np.float32(self.scale)
        if self.causal:
            masks.append(np.tri(queries, key.shape[2], dtype=bool))
        for mask in masks:
            scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        mixed = weights @ value / np.where(peak == -np.inf, 1, weights.sum(-1, keepdims=True))
        return np.asarray(mixed.swapaxes(1, 2).reshape(batch, queries, heads * value.shape[3]))

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        query, key, value, *masks = operands
        of_operands = {
            name: {"batch": each[0], "head": each[1], "row": each[2]}
            for name, each in zip(_OPERANDS, [*strides, (0, 0, 0)], strict=False)
        }
        return {
            "batch": query.shape[0],
            "heads": query.shape[1],
            "key_heads": key.shape[1],
            "queries": query.shape[2],
            "keys": key.shape[2],
            "depth": query.shape[3],
            "value_depth": value.shape[3],
            **of_operands,
            "mask_kind": _MASK_KINDS[masks[0].dtype] if masks else MaskKind.MASK_NONE,
            "causal": int(self.causal),
            "scale": float(self.scale),
        }

    def multiply_adds(self, *operands: TensorType) -> Size:
        return (self.result_type(*operands).numel + operands[0].numel) * operands[1].shape[2]
