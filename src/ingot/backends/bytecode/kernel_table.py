"""The entries that a runtime's kernel table can have. Their names are part of the file format."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ingot.ir.custom import Export, Parameter
from ingot.ir.dtypes import DType, item_size
from ingot.ir.functions import COMBINERS, FUNCTIONS, Combiner, Function
from ingot.ir.graph import TensorType
from ingot.ir.hot import RECORDS, Conv, IntegerConv, IntegerDepthwise, Matmul, Planar, Quantized
from ingot.ir.primitives import Bitcast, Cast, Check, Elementwise, Pointwise
from ingot.ir.program import LOWER_PRECISIONS
from ingot.ir.text import op_name

_INT64 = frozenset({DType.int64})


@dataclass(frozen=True)
class Generic:
    """A kernel that takes any sizes. A GEMM has one entry for each dtype of its weights."""

    kernel: str
    dtype: DType | None = None

    @property
    def name(self) -> str:
        return f"{self.kernel}.{self.dtype}" if self.dtype else self.kernel


@dataclass(frozen=True)
class MapLoop:
    """An elementwise loop, for the generic `map` kernel."""

    op: Elementwise
    dtype: DType
    """The dtype of the last operand."""

    @property
    def name(self) -> str:
        name = f"{op_name(self.op)}.{self.dtype}"
        return f"{name}.{self.result}" if isinstance(self.op, Cast | Bitcast) else name

    @property
    def operands(self) -> tuple[DType, ...]:
        if not isinstance(self.op, Pointwise):
            return (self.dtype,)
        first = DType.bool if self.op.function.conditional else self.dtype
        return (first, *[self.dtype] * (self.op.function.arity - 1))

    @property
    def result(self) -> DType:
        return self.op.result_type(*(TensorType(x, ()) for x in self.operands)).dtype


@dataclass(frozen=True)
class RowLoop:
    """A loop that reduces or scans rows, for the generic `fold` kernel."""

    kind: Literal["reduce", "scan"]
    combiner: Combiner
    dtype: DType

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.combiner.name}.{self.dtype}"


@dataclass(frozen=True)
class CustomClass:
    export: Export

    @property
    def name(self) -> str:
        return f"class {self.export.name}"


@dataclass(frozen=True)
class CustomFunction:
    export: Export

    @property
    def name(self) -> str:
        """Includes the schema: arguments are raw bytes, so a changed schema must not match."""
        return f"{self.export.name}({','.join(map(_parameter_text, self.export.parameters))})"


@dataclass(frozen=True)
class Feature:
    """A part of the executor that only some runtimes hold."""

    name: str
    file: str


DATA_SIZES = Feature("sizes from data", "data_sizes")


def _parameter_text(parameter: Parameter) -> str:
    kind = str(*parameter.dtypes) if parameter.kind == "number" else parameter.kind
    flags = {"[]": parameter.is_list, "?": parameter.is_optional, "!": parameter.is_written}
    marks = "".join(mark for mark, is_set in flags.items() if is_set)
    return (parameter.owner.name if parameter.owner else kind) + marks


TableEntry: TypeAlias = Generic | MapLoop | RowLoop | CustomFunction | CustomClass | Feature


def _on_indices(name: str, template: str) -> MapLoop:
    return MapLoop(Pointwise(Function(name, 2, {_INT64: template}, {}, None)), DType.int64)


CHECK = MapLoop(Check(""), DType.bool)
LOCATE = _on_indices("locate", "{0}")
LOCATE_WRAPPING = _on_indices("locate_wrapping", "{0} + ({0} < 0 ? {1} : 0)")
"""Both take an index and the size of its axis, and fail if their result is out of bounds."""
SCALE = _on_indices("scale", "ig_scale_size({0}, IG_REINTERPRET(int64_t, double, {1}))")

_UNTYPED_KERNELS = ("argselect", "argsort", "scatter")
_HOT = (name for name, x in RECORDS.items() if x.has_float64 and x.real is DType.float32)
_OTHERS = ("measure", *_UNTYPED_KERNELS, *_HOT)


def on_int64(function: str) -> MapLoop:
    return MapLoop(Pointwise(FUNCTIONS[function]), DType.int64)


def for_views() -> Iterator[TableEntry]:
    """The entries that copies, indexing and checks need, whatever the operators."""
    yield from map(Generic, ("map", "iota", "gather"))
    yield from (CHECK, LOCATE, LOCATE_WRAPPING, SCALE)
    yield from map(on_int64, ("add", "mul", "min", "max", "floor_divide"))


def for_primitive(name: str, dtypes: Set[DType]) -> Iterator[TableEntry]:
    """The entries that a primitive with this `op_name` can need, on these dtypes."""
    if name in FUNCTIONS and name != "copy":
        function = FUNCTIONS[name]
        yield from (MapLoop(Pointwise(function), x) for x in dtypes if function.template(x))
    elif name == "cast":
        yield from (MapLoop(Cast(new), old) for old in dtypes for new in dtypes - {old})
    elif name == "bitcast":
        numbers = dtypes - {DType.bool}
        pairs = ((old, new) for old in numbers for new in numbers - {old})
        yield from (MapLoop(Bitcast(b), a) for a, b in pairs if item_size(a) == item_size(b))
    elif name in ("reduce", "scan"):
        kind: Literal["reduce", "scan"] = "reduce" if name == "reduce" else "scan"
        yield Generic("fold")
        for combiner in COMBINERS.values():
            yield from (RowLoop(kind, combiner, x) for x in dtypes if combiner.function.template(x))
    elif name in ("quantize", "dequantize"):
        for part in ("add", "sub", "mul", "max", "min", "where", "le", "xor", "cast", "bitcast"):
            yield from for_primitive(part, {DType.float32, DType.int32, DType.uint8, DType.int8})
        yield from (Generic("fold"), RowLoop("reduce", COMBINERS["max"], DType.uint8))
    elif name == "measure":
        yield DATA_SIZES
    elif record := RECORDS.get(name):
        yield from (Generic(name, x) for x in record.weights or [None] if x is None or x in dtypes)
        if record.has_float64 and DType.float64 in dtypes:
            yield Generic(record.for_dtype(DType.float64).name)
        if record is Conv.record:  # A pass may choose the planar kernel for any convolution.
            yield from for_primitive(Planar.record.name, dtypes)
        if record is Matmul.record and DType.bfloat16 in dtypes:
            yield Generic(Quantized.record.name, DType.bfloat16)
    elif name in _UNTYPED_KERNELS:
        yield Generic(name)
        for combining in COMBINERS if name == "scatter" else ():
            yield from for_primitive(combining, dtypes)


def for_precision(precision: str) -> Iterator[TableEntry]:
    """The entries for a lower precision: its kernels, and what converts to and from it."""
    if precision == "bfloat16":
        yield from (Generic(x.record.name, DType.bfloat16) for x in (Quantized, Conv))
        yield MapLoop(Cast(DType.float32), DType.bfloat16)
        return
    weights = (DType.uint8, DType.uint32 if precision == "int4" else DType.int8)
    yield from (Generic(Quantized.record.name, dtype) for dtype in weights)
    yield MapLoop(Cast(DType.float32), DType.uint8)
    if precision == "int8":
        yield from (Generic(x.record.name) for x in (IntegerConv, IntegerDepthwise))
        for name in ("quantize", "abs", "fma"):
            yield from for_primitive(name, {DType.float32})


def precision_of(entry: Generic) -> str | None:
    """The precision that brings a kernel, unless operators do."""
    if entry.kernel == Quantized.record.name:
        return {DType.bfloat16: "bfloat16", DType.uint32: "int4"}.get(
            entry.dtype or DType.int8, "int8"
        )
    return (
        "int8" if entry.kernel in (IntegerConv.record.name, IntegerDepthwise.record.name) else None
    )


def for_everything(dtypes: Set[DType]) -> Iterator[TableEntry]:
    yield from for_views()
    for name in (*FUNCTIONS, "cast", "bitcast", "reduce", "scan", *_OTHERS):
        yield from for_primitive(name, dtypes)
    for precision in LOWER_PRECISIONS:
        yield from for_precision(precision)
