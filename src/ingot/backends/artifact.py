"""What code generation hands to the toolchain."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ingot.ir.dtypes import Array


@dataclass(frozen=True)
class Section:
    """A block of bytes: arrays, each laid down in row-major order at its offset, and zeros."""

    size: int
    arrays: tuple[tuple[int, Array], ...]


@dataclass(frozen=True)
class PortSummary:
    """An input or output as people read it. Dynamic axes of `shape` are formulas."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    mutated: bool = False


@dataclass(frozen=True)
class EntrySummary:
    name: str
    inputs: tuple[PortSummary, ...]
    outputs: tuple[PortSummary, ...]
    ranges: Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class CodePart:
    """Some code of a library, for the report of its size."""

    symbol: str = ""
    """A string that is in the names of its generated functions."""
    files: tuple[str, ...] = ()
    """The C files that it needs whole and may share, without their suffix."""


@dataclass(frozen=True)
class Artifact:
    """A compiled model before the C compiler has seen it. Nothing in it depends on a CPU."""

    sources: Mapping[str, str]
    """Generated C and headers, by file name. They include the runtime's headers by bare name."""
    kernel_files: frozenset[str]
    """The hand-written C files of the hot kernels that it calls, without their suffix."""
    plan_hash: bytes
    weights: Section
    state: Section
    entries: tuple[EntrySummary, ...]
    has_sizes_from_data: bool = False
    kernels: Mapping[str, str] = field(default_factory=dict)
    """The C of each of the Plan's kernels, in their order, by name."""
    objects: tuple[bytes, ...] = ()
    """The initial state of each custom object."""
    state_identity: bytes = bytes(32)
    slots: Mapping[str, int] = field(default_factory=dict)
    """The place of each symbol in the array of sizes, by name."""
    bytecode: bytes = b""
    """The Plan as data, for runtimes. A model that stays in this process has no need of it."""
    operators: str = ""
    """The text of its list of operators."""
    parts: Mapping[CodePart, frozenset[str]] = field(default_factory=dict)
    """The code of each kernel, with the operators that it serves."""
