"""The record that describes a hot kernel to the rest of the compiler.

The kernel's C declarations, its entries in a runtime's table, and the executor's decoder and bounds
check are all generated from it. A `Formula` is a C expression over the fields of its shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TypeAlias

from ingot.ir.dtypes import DType

Formula: TypeAlias = str

HEADER = "hot_kernels.h"
"""The C file that declares the kernels, and says which options a library has."""
FLOAT64_PREFIX = "f64_"
"""Starts the names of the C files, and of the symbols, of a kernel's copy for float64."""


@dataclass(frozen=True)
class Field:
    name: str
    type: Struct | type[int] | type[float] | type[Enum] = int
    length: int | None = None
    """If it is an array, its number of elements."""


def integers(*names: str) -> tuple[Field, ...]:
    return tuple(map(Field, names))


@dataclass(frozen=True)
class Struct:
    """A C struct. The order of its fields is part of the file format."""

    name: str
    comment: str
    fields: tuple[Field, ...]
    requires: tuple[Formula, ...] = ()
    """What a runtime demands of an untrusted file, in order, before it trusts the fields."""


@dataclass(frozen=True)
class Strided:
    """An operand that the kernel reads by strides, which count elements."""

    name: str
    extents: tuple[Formula, ...]
    strides: tuple[Formula, ...] | None = None
    """None if it is dense."""
    dtype: DType | Formula | None = None
    """None if it is the kernel's own type of reals."""
    present: Formula | None = None
    """If it is optional, the condition under which a call has it."""


@dataclass(frozen=True)
class Matrices:
    """An operand that the `ig_matrix` of the same name lays out: prepacked, or by strides."""

    name: str
    extents: tuple[Formula, Formula, Formula, Formula]


@dataclass(frozen=True)
class KernelRecord:
    """A kernel `ig_NAME` sees its result as a matrix, and hands each tile of it to an epilogue."""

    name: str
    shape: Struct
    operands: tuple[Strided | Matrices, ...]
    rows: tuple[Formula, ...]
    """Like the next two, these are the factors of a count."""
    columns: tuple[Formula, ...]
    terms: tuple[Formula, ...]
    """The products that are summed for each element of the result."""
    real: DType = DType.float32
    """The type of its sums, and of its result."""
    has_float64: bool = True
    weights: Mapping[DType, Set[Option]] = field(default_factory=dict)
    """If weights come in several dtypes, those, and the options that each needs besides. A
    runtime's table has an entry for each."""
    has_bands: bool = False
    """Whether `ig_NAME_band` computes any range of rows, which lets it be part of a chain."""
    calls: tuple[str, ...] = ()
    """The C files that it needs besides its own, without their suffix."""
    options: Mapping[Option, tuple[str, ...]] = field(default_factory=dict)
    """The parts of it that a library may leave out, each with the further files that it needs."""

    def files(self, options: Set[Option]) -> tuple[str, ...]:
        """Its C files, in a library with these options."""
        optional = (x for option, files in self.options.items() if option in options for x in files)
        return tuple(dict.fromkeys((self.name, *self.calls, *optional)))

    def for_dtype(self, dtype: DType) -> KernelRecord:
        """The record of the same C, as it is compiled for that type."""
        if dtype is not DType.float64:
            return self
        assert self.has_float64

        def renamed(*files: str) -> tuple[str, ...]:
            return tuple(FLOAT64_PREFIX + file for file in files)

        options = {x: renamed(*files) for x, files in self.options.items() if x not in FLOAT32_ONLY}
        name, *calls = renamed(self.name, *self.calls)
        return replace(self, name=name, real=dtype, weights={}, calls=(*calls,), options=options)


class Option(Enum):
    """A part of the kernels that is compiled only if a call needs it. The value is its macro."""

    MANY_ROWS = "IG_MANY_ROWS"
    """Products other than one row times prepacked float32."""
    EDGE_TILES = "IG_EDGE_TILES"
    """Tall tiles for the columns that the widest tile leaves over."""
    PLAIN_WEIGHTS = "IG_PLAIN_WEIGHTS"
    """Weights that are not prepacked."""
    NARROW_WEIGHTS = "IG_NARROW_WEIGHTS"
    """float16 or bfloat16 weights in a float32 product."""
    SIMPLE_EPILOGUES = "IG_SIMPLE_EPILOGUES"
    """A bias, a residual and a clamp that are applied in registers."""
    LONG_TAPS = "IG_LONG_TAPS"
    """Depthwise filters that are 5 or 7 taps wide."""
    DOUBLE_STEPS = "IG_DOUBLE_STEPS"
    """Depthwise filters that move by two taps."""
    NARROW_GROUPS = "IG_NARROW_GROUPS"
    WINOGRAD_SQUARES = "IG_WINOGRAD_SQUARES"
    WINOGRAD_LINES = "IG_WINOGRAD_LINES"
    WINOGRAD_PLANES = "IG_WINOGRAD_PLANES"
    BFLOAT16_WEIGHTS = "IG_BFLOAT16_WEIGHTS"
    """This and the next two are for inputs that are rounded on each call."""
    INT8_WEIGHTS = "IG_INT8_WEIGHTS"
    INT4_WEIGHTS = "IG_INT4_WEIGHTS"
    BYTE_INPUTS = "IG_BYTE_INPUTS"
    FULL_RANGE = "IG_FULL_RANGE"
    """Bytes of which a pair of products may overflow an int16."""
    BYTE_EPILOGUES = "IG_BYTE_EPILOGUES"
    """A residual of bytes and the rounding to bytes, applied in registers."""


BYTE_OPTIONS = frozenset({Option.INT8_WEIGHTS, Option.INT4_WEIGHTS, Option.BYTE_INPUTS})
"""Those that gain by instructions for dot products of bytes."""
EPILOGUE_OPTIONS = frozenset({Option.SIMPLE_EPILOGUES, Option.BYTE_EPILOGUES})
FLOAT32_ONLY = BYTE_OPTIONS | {
    *(Option.NARROW_WEIGHTS, Option.BFLOAT16_WEIGHTS, Option.FULL_RANGE, Option.BYTE_EPILOGUES),
    *(Option.WINOGRAD_SQUARES, Option.WINOGRAD_LINES, Option.WINOGRAD_PLANES),
}


MICROKERNEL_OPTIONS: Mapping[Option, tuple[str, ...]] = {
    Option.MANY_ROWS: (),
    Option.EDGE_TILES: (),
    Option.SIMPLE_EPILOGUES: ("simple_epilogue",),
}
"""Those of a kernel that calls the microkernel itself. That refers to the simple epilogue whenever
any kernel of the library has one."""
