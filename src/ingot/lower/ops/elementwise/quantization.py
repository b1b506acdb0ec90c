"""The operators of quantized models: PyTorch's fake quantization, PT2E's, and torchao's.

Those of other packages are known by name. Integers stay visible beneath `Dequantize`, so that a
pass can give the layers around them to integer kernels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import HALVES, INTEGERS, DType, storage
from ingot.ir.graph import Value
from ingot.ir.quantization import MOST_LEVELS, Dequantize, Quantize
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, DeclinedError, RefusedError, Table
from ingot.lower.ops.common import Argument, axis_of, finish, operand
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.movement.views import swap
from ingot.lower.ops.terms import Term

_EXACT_DEPTH = 512
"""Float32 holds any sum of this many products of bytes."""
_NIBBLE_BLOCKS = {"AVX512": 64, "AVX2": 32}
"""The outputs in a block of PyTorch's packed int4, if it interleaves their halves on this CPU."""


def _spread(context: Context, given: Argument | None, shape: Shape, blocks: Shape) -> Value:
    """Repeats a number for each block of a tensor. None stands for 0."""
    builder = context.builder
    value = context.tensor(0 if given is None else given, DType.float32)
    if value.type.numel == 1:
        return builder.broadcast(builder.reshape(value, ()), shape)
    counts = tuple(
        1 if size == block else size // block for size, block in zip(shape, blocks, strict=True)
    )
    places = zip(indexing.axes(shape), blocks, counts, strict=True)
    index = tuple(0 if count == 1 else at // block for at, block, count in places)
    return builder.view(builder.reshape(value, counts), shape, index)


def _by_channel(source: Value, axis: int) -> Shape:
    along = axis_of(axis, source.rank)
    return tuple(1 if at == along else size for at, size in enumerate(source.shape))


def _by_group(source: Value, group: Size) -> Shape:
    return (*[1] * (source.rank - 1), sizes.minimum(group, source.shape[-1]))


def _quantized(
    context: Context,
    source: Value,
    op: Quantize,
    scale: Argument,
    zero: Argument | None,
    blocks: Shape,
) -> Value:
    builder = context.builder
    if (
        source.dtype is DType.float64
        or op.dtype not in INTEGERS
        or max(-op.low, op.high) > MOST_LEVELS
    ):
        raise DeclinedError("only float32 is quantized, to integers of up to 22 bits")
    divisor = context.tensor(scale, scale.dtype if isinstance(scale, Value) else DType.float64)
    wide = builder.cast(divisor, DType.float64)
    factors = _spread(context, builder.pointwise("div", 1, wide), source.shape, blocks)
    zeros = _spread(context, zero, source.shape, blocks)
    return builder.apply(op, builder.cast(source, DType.float32), factors, zeros)


def _dequantized(
    context: Context, steps: Value, scale: Argument, zero: Argument | None, blocks: Shape
) -> Value:
    if steps.dtype not in INTEGERS or context.result.dtype is DType.float64:
        raise DeclinedError("only integers are dequantized, to float32 or less")
    scales, zeros = (_spread(context, x, steps.shape, blocks) for x in (scale, zero))
    builder = context.builder
    return builder.cast(builder.apply(Dequantize(), steps, scales, zeros), context.result.dtype)


def _range(context: Context, low: object, high: object) -> Quantize:
    if not isinstance(low, int | None) or not isinstance(high, int | None):
        raise DeclinedError("its range is computed; give it as two integers")
    dtype = context.result.dtype
    limits = np.iinfo(storage(dtype if dtype in INTEGERS else DType.int64))
    return Quantize(dtype, limits.min if low is None else low, limits.max if high is None else high)


def _quantize_tensor(
    context: Context, x: Value, scale: Argument, zero: Argument, *rest: Any
) -> Value:
    return _quantized(context, x, _range(context, *rest[:2]), scale, zero, x.shape)


def _quantize_channels(
    context: Context, x: Value, scale: Value, zero: Value, axis: int, *rest: Any
) -> Value:
    return _quantized(context, x, _range(context, *rest[:2]), scale, zero, _by_channel(x, axis))


def _quantize_groups(context: Context, x: Value, scale: Value, zero: Value, *rest: Any) -> Value:
    """Without a size of groups, each row is one."""
    blocks = _by_group(x, rest[3] if len(rest) > 3 else x.shape[-1])
    return _quantized(context, x, _range(context, *rest[:2]), scale, zero, blocks)


def _dequantize_tensor(
    context: Context, x: Value, scale: Argument, zero: Argument, *_: object, **__: object
) -> Value:
    return _dequantized(context, x, scale, zero, x.shape)


def _dequantize_channels(
    context: Context,
    x: Value,
    scale: Value,
    zero: Value | None,
    axis: int,
    *_: object,
    **__: object,
) -> Value:
    return _dequantized(context, x, scale, zero, _by_channel(x, axis))


def _dequantize_rows(context: Context, x: Value, scale: Value, zero: Value, *_: object) -> Value:
    return _dequantized(context, x, scale, zero, _by_group(x, x.shape[-1]))


def _dequantize_groups(
    context: Context, x: Value, scale: Value, zero: Value | None, *rest: Any
) -> Value:
    return _dequantized(context, x, scale, zero, _by_group(x, rest[3]))


def _dequantize_blocks(
    context: Context,
    x: Value,
    blocks: Shape,
    scale: Value,
    zero: Value | None,
    *_: object,
    **__: object,
) -> Value:
    return _dequantized(context, x, scale, zero, blocks)


def _choose_parameters(
    context: Context, x: Value, low: int, high: int, least: float, _: DType
) -> Sequence[Value]:
    lowest, highest = _extremes(context, x)
    scale = ((highest - lowest) / (high - low)).clamp(low=least)
    zero = (low - (lowest / scale).map("round")).clamp(low, high)
    return scale.cast(DType.float64).value, zero.cast(DType.int64).value


def _choose_symmetric(
    context: Context, x: Value, low: int, high: int, least: float, dtype: DType
) -> Sequence[Value]:
    lowest, highest = _extremes(context, x)
    scale = (highest.map("max", -lowest) / ((high - low) / 2)).clamp(low=least)
    zero = context.builder.full(scale.shape, 128 if dtype is DType.uint8 else 0, DType.int64)
    return scale.cast(DType.float64).value, zero


def _extremes(context: Context, source: Value) -> tuple[Term, Term]:
    """They include 0, and have the shape [1]."""
    flat = operand(context, source, DType.float32).reshape((source.type.numel,))
    return flat.reduce("min", [0]).clamp(high=0), flat.reduce("max", [0]).clamp(low=0)


def _fake(
    context: Context, x: Value, scale: Argument, zero: Argument, low: int, high: int, blocks: Shape
) -> Sequence[Value]:
    """Also gives the mask of the elements that are in range."""
    if x.dtype in HALVES or (isinstance(zero, Value) and zero.dtype not in INTEGERS):
        raise DeclinedError(
            "its zero points are floats, or its input has 16 bits; use int32 and float32"
        )
    fitting = (
        t
        for t in (DType.uint8, DType.int8)
        if np.iinfo(storage(t)).min <= low and high <= np.iinfo(storage(t)).max
    )
    op, scale = (
        Quantize(next(fitting, DType.int32), low, high),
        context.tensor(scale, DType.float32),
    )
    steps = _quantized(context, x, op, scale, zero, blocks)
    _, factors, zeros = (Term(context.builder, each) for each in steps.operands)
    level = (operand(context, x) * factors).map("round") + zeros
    return _dequantized(context, steps, scale, zero, blocks), (
        (level >= low) & (level <= high)
    ).value


def _fake_tensor(
    context: Context, x: Value, scale: Argument, zero: Argument, low: int, high: int
) -> Sequence[Value]:
    return _fake(context, x, scale, zero, low, high, x.shape)


def _fake_channels(
    context: Context, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> Sequence[Value]:
    return _fake(context, x, scale, zero, low, high, _by_channel(x, axis))


def _observing(context: Context, *_: object) -> Value:
    raise RefusedError(
        "its observers are still on; call model.apply(torch.ao.quantization.disable_observer)"
    )


def _whole(builder: Builder, steps: Value) -> Value:
    ones, zeros = (builder.full(steps.shape, x, DType.float32) for x in (1, 0))
    return builder.apply(Dequantize(), steps, ones, zeros)


def _integer_product(context: Context, left: Value, right: Value) -> Value:
    """Multiplies in float32, in pieces that are short enough to be exact."""
    builder, depth = context.builder, left.shape[1]
    if not isinstance(depth, int) or depth == 0:
        return matmul(operand(context, left), builder.cast(right, DType.int32)).value
    lefts, rights, total = _whole(builder, left), _whole(builder, right), None
    for start in range(0, depth, _EXACT_DEPTH):
        length = min(_EXACT_DEPTH, depth - start)
        piece = Term(builder, builder.slice(lefts, 1, start, length))
        part = matmul(piece, builder.slice(rights, 0, start, length)).cast(DType.int32)
        total = part if total is None else total + part
    assert total is not None
    return total.value


def _product_by_bytes(context: Context, source: Value, weight: Value, scales: Value) -> Value:
    builder = context.builder
    product = matmul(operand(context, source), swap(builder, _whole(builder, weight), 0, 1))
    return finish(context, product * operand(context, scales))


def _product_by_nibbles(
    context: Context, source: Value, packed: Value, group: int, both: Value
) -> Value:
    """A weight is `(nibble - 8) * scale + middle`. `both` is [groups, outputs, 2]."""
    builder, shape = context.builder, (source.shape[1], packed.shape[0])
    if not isinstance(shape[1], int):
        raise DeclinedError("the number of its outputs is dynamic")
    scales, middles = (
        _spread(context, builder.select(both, 2, at), shape, (group, 1)) for at in (0, 1)
    )
    eights = builder.full(shape, 8, DType.float32)
    steps = builder.apply(
        Dequantize(), _unpacked(builder, packed, shape[0], shape[1]), scales, eights
    )
    return finish(
        context, matmul(operand(context, source), builder.pointwise("add", steps, middles))
    )


def _unpacked(builder: Builder, packed: Value, depth: Size, outputs: int) -> Value:
    """Gives [depth, outputs]. PyTorch packs blocks of outputs, in a way that depends on the CPU."""
    interleaved = _NIBBLE_BLOCKS.get(torch.backends.cpu.get_cpu_capability())
    flat, block, parts = builder.reshape(packed, (packed.type.numel,)), interleaved or 32, []
    whole = outputs // block * block
    for start, count, width in ((0, whole, block), (whole, outputs - whole, outputs - whole)):
        if count:
            shape, half = (depth, count), width // 2
            term, column = indexing.axes(shape)
            own = column % width
            byte, is_high = (
                (own % half, own // half) if width == interleaved else (own // 2, own % 2)
            )
            at = (start // 2 + column // width * half) * depth + term * half + byte
            shifts = builder.iota(shape, 4 * is_high, packed.dtype)
            parts.append(builder.pointwise("shift_right", builder.view(flat, shape, (at,)), shifts))
    return builder.pointwise("and", builder.concat(parts, 1), 15)


def _of_pt2e(names: str) -> str:
    return " ".join(f"quantized_decomposed::{name}" for name in names.split())


TABLE: Table = {
    "fake_quantize_per_tensor_affine_cachemask": _fake_tensor,
    "fake_quantize_per_channel_affine_cachemask": _fake_channels,
    "_fused_moving_avg_obs_fq_helper_functional": _observing,
    "_int_mm": _integer_product,
    "_weight_int8pack_mm": _product_by_bytes,
    "_weight_int4pack_mm_for_cpu": _product_by_nibbles,
    _of_pt2e("quantize_per_tensor quantize_per_tensor.tensor"): _quantize_tensor,
    _of_pt2e("quantize_per_channel"): _quantize_channels,
    _of_pt2e("quantize_per_token quantize_per_channel_group"): _quantize_groups,
    _of_pt2e("dequantize_per_tensor dequantize_per_tensor.tensor"): _dequantize_tensor,
    _of_pt2e("dequantize_per_channel"): _dequantize_channels,
    _of_pt2e("dequantize_per_token"): _dequantize_rows,
    _of_pt2e("dequantize_per_channel_group"): _dequantize_groups,
    _of_pt2e("choose_qparams.tensor"): _choose_parameters,
    _of_pt2e("choose_qparams_symmetric.tensor"): _choose_symmetric,
    "torchao::dequantize_affine": _dequantize_blocks,
}
