"""The C for a vector of elements of any dtype.

Every vector has IG_LANES lanes. An element of up to 32 bits takes a lane of 32, so a vector of them
is one register. A vector of 64-bit elements is two, and each operation is printed for both.
"""

from collections.abc import Sequence
from typing import TypeAlias

from ingot.backends.c.syntax import value_type
from ingot.ir.dtypes import FLOATS, HALVES, INTEGERS, SIGNED, DType, item_size
from ingot.ir.functions import FUNCTIONS
from ingot.ir.primitives import Bitcast, Cast, Elementwise, Pointwise

Vector: TypeAlias = Sequence[str]
"""An expression for each register."""

_REALS = FLOATS | HALVES


def is_wide(dtype: DType) -> bool:
    return item_size(dtype) == 8


def suffix(dtype: DType) -> str:
    """That of the functions and types for registers of this dtype."""
    return "f64" if is_wide(dtype) else "f32"


def register_type(dtype: DType) -> str:
    is_unsigned = dtype in (DType.uint32, DType.uint64)
    kind = "ig_vec" if dtype in _REALS else "ig_bits" if is_unsigned else "ig_mask"
    return f"{kind}_f64" if is_wide(dtype) else kind


def variable(name: str, dtype: DType) -> Vector:
    return [f"{name}[0]", f"{name}[1]"] if is_wide(dtype) else [name]


def definition(name: str, dtype: DType, value: Vector) -> str:
    if is_wide(dtype):
        return f"{register_type(dtype)} {name}[2] = {{{', '.join(value)}}};"
    return f"{register_type(dtype)} {name} = {value[0]};"


def assignment(name: str, dtype: DType, value: Vector) -> str:
    return ", ".join(f"{x} = {y}" for x, y in zip(variable(name, dtype), value, strict=True)) + ";"


def lane(name: str, dtype: DType) -> str:
    """A variable's element in the lane `lane`."""
    if is_wide(dtype):
        return f"{name}[lane / IG_HALF_LANES][lane % IG_HALF_LANES]"
    return f"{name}[lane]"


def lane_type(dtype: DType) -> str:
    is_widened = dtype not in _REALS and item_size(dtype) < 4
    return "int32_t" if is_widened else value_type(dtype)


def from_lanes(array: str, dtype: DType) -> Vector:
    """The vector of the IG_LANES elements of an array of `lane_type`."""
    starts = (array, f"({array} + IG_HALF_LANES)")[: 1 + is_wide(dtype)]
    return [f"({register_type(dtype)})ig_load_{suffix(dtype)}((const void *){x})" for x in starts]


def splat(text: str, dtype: DType) -> Vector:
    if dtype is DType.bool:
        return [f"ig_splat_mask({text})"]
    if dtype in _REALS:
        return [f"ig_splat_f64({text})"] * 2 if is_wide(dtype) else [f"ig_splat({text})"]
    return [f"(({register_type(dtype)}){{0}} + ({value_type(dtype)}){text})"] * (1 + is_wide(dtype))


def ramp(start: str, step: str, dtype: DType) -> Vector:
    """Integers of 32 or 64 bits that rise evenly from lane to lane."""
    if not is_wide(dtype):
        return [f"(ig_lane_numbers() * (int32_t)({step}) + (int32_t)({start}))"]
    numbers = "ig_lane_numbers_f64()", "(ig_lane_numbers_f64() + IG_HALF_LANES)"
    return [f"({x} * (int64_t)({step}) + (int64_t)({start}))" for x in numbers]


def load(pointer: str, stride: str, dtype: DType, before: int = 0, after: int = 0) -> Vector:
    """It may read so many elements `before` and `after` each, if other loads can then share it."""
    kind, width = register_type(dtype), item_size(dtype)
    if is_wide(dtype):
        return [f"({kind})ig_load_half({pointer}, {stride}, count, {half})" for half in (0, 1)]
    if stride == "1" and dtype in (DType.float32, DType.bool, *HALVES):
        name = {DType.float32: "first", DType.bool: "bools"}.get(dtype, dtype.name)
        return [f"ig_load_{name}({pointer}, count)"]
    if width == 4:
        return [f"({kind})ig_load_strided((const void *){pointer}, {stride}, count)"]
    small = f"ig_load_small({pointer}, {width}, {stride}, count)"
    if before or after:
        small = f"ig_load_member({pointer}, {width}, {stride}, count, {before}, {after})"
    if dtype in HALVES:
        return [f"ig_{dtype}_from_codes({small})"]
    if dtype is DType.bool:
        return [f"{small} != 0"]
    return [_wrapped(small, dtype) if dtype in SIGNED else small]


def store(pointer: str, stride: str, value: Vector, dtype: DType) -> str:
    if is_wide(dtype):
        return " ".join(
            f"ig_store_half({pointer}, {stride}, (ig_vec_f64)({part}), count, {half});"
            for half, part in enumerate(value)
        )
    (text,) = value
    if dtype is DType.float32 and stride == "1":
        return f"ig_store_first({pointer}, {text}, count);"
    if item_size(dtype) == 4:
        return f"ig_store_strided((void *){pointer}, {stride}, (ig_vec)({text}), count);"
    if dtype in HALVES:
        return f"ig_store_{dtype}({pointer}, {stride}, {text}, count);"
    text = f"({text}) & 1" if dtype is DType.bool else text
    return f"ig_store_small({pointer}, {item_size(dtype)}, {stride}, {text}, count);"


def has_form(op: Elementwise, dtype: DType) -> bool:
    """Whether `expression` can print the op. `dtype` is that of its last operand."""
    match op:
        case Pointwise(function):
            return function.vector_template(dtype) is not None
        case Cast(target):
            return not (dtype in _REALS and target is DType.uint64)
        case Bitcast(target):
            return HALVES.isdisjoint((dtype, target))
    return False


def expression(op: Elementwise, operands: Sequence[Vector], dtype: DType) -> Vector:
    """The C for `op` in all lanes. `dtype` is that of the last operand."""
    if isinstance(op, Cast):
        return cast(operands[0], dtype, op.dtype)
    if isinstance(op, Bitcast):
        return [_wrapped(f"({register_type(op.dtype)}){x}", op.dtype) for x in operands[0]]
    assert isinstance(op, Pointwise)
    function, template = op.function, op.function.vector_template(dtype)
    assert template is not None
    if function.conditional and is_wide(dtype):
        operands = [_widened(operands[0][0]), *operands[1:]]
    fields = {"t": suffix(dtype), "type": register_type(dtype), "bits": 8 * item_size(dtype)}
    parts = [f"({template.format(*each, **fields)})" for each in zip(*operands, strict=True)]
    if function.predicate:
        return [_narrowed(parts)]
    return [_wrapped(x, dtype) for x in parts] if function.overflows else parts


def select(mask: str, chosen: Vector, otherwise: Vector, dtype: DType) -> Vector:
    return expression(Pointwise(FUNCTIONS["where"]), [[mask], chosen, otherwise], dtype)


def cast(value: Vector, source: DType, target: DType) -> Vector:
    if source is target:
        return value
    if target is DType.bool:
        return [_narrowed([f"({x} != 0)" for x in value])]
    if source is DType.bool:
        if target in _REALS and not is_wide(target):
            return [f"ig_select({value[0]}, ig_splat(1), ig_splat(0))"]
        return cast([f"(-{value[0]})"], DType.uint8, target)
    if target in HALVES:
        return [f"ig_round_{target}({cast(value, source, DType.float32)[0]})"]
    if source in INTEGERS:
        convert = _between_integers if target in INTEGERS else _to_floats
        return convert(value, source, target)
    if target is DType.float32:
        return [f"ig_narrow_floats({', '.join(value)})"] if is_wide(source) else value
    if not is_wide(source) and not is_wide(target):
        return _between_integers([f"ig_truncate({value[0]})"], DType.int32, target)
    wide = value if is_wide(source) else [f"ig_widen_floats({value[0]}, {x})" for x in (0, 1)]
    if target is DType.float64:
        return wide
    return _between_integers([f"ig_truncate_wide({x})" for x in wide], DType.int64, target)


def _between_integers(value: Vector, source: DType, target: DType) -> Vector:
    if is_wide(target) and not is_wide(source):
        value = _widened(f"(ig_mask){value[0]}")
        value = [f"({x} & UINT32_MAX)" for x in value] if source is DType.uint32 else value
    elif not is_wide(target):
        value = [_narrowed(value)]
    texts = [f"({register_type(target)}){x}" for x in value]
    fits = item_size(source) < item_size(target) and (target in SIGNED or source not in SIGNED)
    return texts if fits else [_wrapped(x, target) for x in texts]


def _to_floats(value: Vector, source: DType, target: DType) -> Vector:
    if is_wide(source) and not is_wide(target):
        halves = (f"__builtin_convertvector({x}, ig_half_vec)" for x in value)
        return [f"ig_join_halves({', '.join(halves)})"]
    if is_wide(target) and source is DType.uint32:
        value = _between_integers(value, source, DType.int64)
    elif is_wide(target) and not is_wide(source):
        value = [f"(ig_half_mask)ig_half_of((ig_vec){value[0]}, {half})" for half in (0, 1)]
    return [f"__builtin_convertvector({x}, {register_type(target)})" for x in value]


def _widened(integers: str) -> Vector:
    return [f"ig_widen_integers({integers}, {half})" for half in (0, 1)]


def _narrowed(value: Vector) -> str:
    if len(value) == 1:
        return value[0]
    return f"ig_narrow_integers((ig_mask_f64){value[0]}, (ig_mask_f64){value[1]})"


def _wrapped(text: str, dtype: DType) -> str:
    """Brings a lane back into the range of an integer that is narrower than it."""
    bits = 8 * item_size(dtype)
    if dtype not in INTEGERS or bits >= 32:
        return text
    if dtype in SIGNED:
        return f"((ig_mask)((ig_bits){text} << {32 - bits}) >> {32 - bits})"
    return f"({text} & {2**bits - 1:#x})"
