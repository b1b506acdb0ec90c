"""The C expressions for loading, storing and computing one element."""

from collections.abc import Sequence

from ingot.backends.c.syntax import memory_type, value_type
from ingot.ir.dtypes import FLOATS, HALVES, INTEGERS, DType, item_size
from ingot.ir.primitives import Bitcast, Cast, Elementwise, Pointwise


def scalar_load(place: str, dtype: DType) -> str:
    if dtype in HALVES:
        return f"ig_from_{dtype}({place})"
    return f"{place} != 0" if dtype is DType.bool else place


def scalar_store(place: str, value: str, dtype: DType) -> str:
    return f"{place} = ig_to_{dtype}({value});" if dtype in HALVES else f"{place} = {value};"


def scalar_expression(
    op: Elementwise, operands: Sequence[str], dtype: DType, on_gpu: bool = False
) -> str:
    """The C for one element of `op`. `dtype` is that of the last operand."""
    if isinstance(op, Cast):
        return _scalar_cast(operands[0], dtype, op.dtype)
    if isinstance(op, Bitcast):
        bits = f"ig_to_{dtype}({operands[0]})" if dtype in HALVES else operands[0]
        same = f"IG_REINTERPRET({memory_type(dtype)}, {memory_type(op.dtype)}, {bits})"
        return scalar_load(same, op.dtype)
    if not isinstance(op, Pointwise):
        return operands[0]
    template = op.function.template(dtype, on_gpu)
    assert template is not None
    suffix = "" if dtype is DType.float64 else "f"
    text = template.format(*operands, f=suffix, dtype=dtype, bits=8 * item_size(dtype))
    narrows = dtype in INTEGERS and not op.function.predicate
    return f"({value_type(dtype)})({text})" if narrows else text


def _scalar_cast(text: str, source: DType, target: DType) -> str:
    if target is DType.bool:
        return f"{text} != 0"
    if target in HALVES:
        return f"ig_from_{target}(ig_to_{target}((float){text}))"
    # C leaves the conversion of NaN, and of what is out of range, undefined.
    if source in FLOATS | HALVES and target in INTEGERS:
        signed = f"({value_type(target)})ig_to_int64({text})"
        large = f"{text} >= 0x1p63 && {text} < 0x1p64 ? (uint64_t){text} : "
        return large + signed if target is DType.uint64 else signed
    return f"({value_type(target)}){text}"
