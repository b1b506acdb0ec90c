"""The records of a Plan's bytecode, and their binary encoding.

docs/plan-format.md specifies it, and csrc/executor/plan.c reads it. Each record is its fields in
order. An `int` that stands for a size is the number of a formula.
"""

import dataclasses
import functools
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class Operation(IntEnum):
    INPUT_SIZE, COUNTER, CONSTANT, ADD, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, SCALE = range(9)
    LIMIT, DATA_SIZE = range(9, 11)


class Action(IntEnum):
    CALL, COPY, JUMP, JUMP_UNLESS, REWIND, COUNT, DEFINE, REQUIRE = range(8)


ARENA, WEIGHTS, STATE, FIRST_PORT = range(4)
"""The sources of a step's places."""
TEMPORARY, VALUES, OBJECT, FIRST_PARAMETER = range(4)
"""The sources of an instruction's places."""
MAX_SITES = 1024
"""The most places at which one kernel can fail."""


@dataclass(frozen=True)
class Need:
    name: str
    """The name of an entry in a runtime's kernel table."""
    options: str
    """The options of `ingot runtime` that add the entry."""


@dataclass(frozen=True)
class FormulaRecord:
    operation: int
    left: int = 0
    right: int = 0


@dataclass(frozen=True)
class PlaceRecord:
    source: int
    start: int


@dataclass(frozen=True)
class InstructionRecord:
    kernel: int
    """The number of a need."""
    site: int
    sizes: tuple[int, ...]
    """Numbers of formulas; or -1 - n, for the index of need n in the runtime's kernel table."""
    operands: tuple[PlaceRecord, ...]

    @property
    def needs(self) -> tuple[int, ...]:
        return (self.kernel, *(-1 - size for size in self.sizes if size < 0))


@dataclass(frozen=True)
class ParameterRecord:
    dtype: int
    is_written: int
    bytes: int


@dataclass(frozen=True)
class Routine:
    parameters: tuple[ParameterRecord, ...]
    compiled: InstructionRecord
    temporary_bytes: int
    body: tuple[InstructionRecord, ...]


@dataclass(frozen=True)
class StepRecord:
    action: int
    subject: int = 0
    amount: int = 0
    target: int = 0
    origin: str = ""
    schemas: tuple[str, ...] = ()
    places: tuple[PlaceRecord, ...] = ()


@dataclass(frozen=True)
class PortRecord:
    name: str
    dtype: int
    mutated: int
    rank: int


@dataclass(frozen=True)
class InputSize:
    name: str
    formula: int
    input: int
    axis: int
    scale: int
    offset: int
    low: int
    high: int


@dataclass(frozen=True)
class ConditionRecord:
    margin: int
    text: str


@dataclass(frozen=True)
class EntryRecord:
    name: str
    formulas: tuple[FormulaRecord, ...]
    ports: tuple[PortRecord, ...]
    input_count: int
    dims: tuple[int, ...]
    input_sizes: tuple[InputSize, ...]
    conditions: tuple[ConditionRecord, ...]
    arena_bytes: int
    routines: tuple[Routine, ...]
    steps: tuple[StepRecord, ...]


@dataclass(frozen=True)
class Bytecode:
    needs: tuple[Need, ...]
    classes: tuple[int, ...]
    state_bytes: int
    generator: int
    entries: tuple[EntryRecord, ...]


def encode(plan: Bytecode) -> bytes:
    text, offsets, numbers = bytearray(), dict[str, int](), bytearray()

    def write(item: Any) -> None:
        if isinstance(item, str):
            if item not in offsets:
                offsets[item] = len(text)
                text.extend(item.encode(errors="replace") + b"\0")
            item = offsets[item]
        if isinstance(item, int):
            numbers.extend(_varint(item))
            return
        if isinstance(item, tuple):
            write(len(item))
        for part in item if isinstance(item, tuple) else vars(item).values():
            write(part)

    write(plan)
    return _varint(len(text)) + text + numbers


def decode(content: bytes) -> Bytecode:
    """Raises `ValueError` if the content is malformed. Indices may still be out of range."""
    stream = iter(content)
    length = _read_varint(stream)
    text = bytes(byte for _, byte in zip(range(length), stream, strict=False))
    fields = functools.cache(lambda kind: [x.type for x in dataclasses.fields(kind)])

    @functools.cache
    def string(start: int) -> str:
        if not 0 <= start < len(text) or (start and text[start - 1]):
            raise ValueError("no text starts where the plan says")
        return text[start : text.index(0, start)].decode(errors="replace")

    def read(kind: Any) -> Any:
        if kind is int:
            return _read_varint(stream)
        if kind is str:
            return string(_read_varint(stream))
        if items := typing.get_args(kind):
            return tuple(read(items[0]) for _ in range(_read_varint(stream)))
        return kind(*map(read, fields(kind)))

    plan: Bytecode = read(Bytecode)
    if next(stream, None) is not None:
        raise ValueError("the plan is too long")
    return plan


def _varint(number: int) -> bytes:
    """Encodes a number as zigzag LEB128."""
    assert -(2**63) <= number < 2**63
    bits, encoded = (number << 1) ^ (number >> 63), bytearray()
    while bits > 127:
        encoded.append(bits & 127 | 128)
        bits >>= 7
    return bytes([*encoded, bits])


def _read_varint(stream: Iterator[int]) -> int:
    bits = 0
    for shift, byte in zip(range(0, 64, 7), stream, strict=False):
        bits |= (byte & 127) << shift
        if byte < 128:
            return (bits % 2**64 >> 1) ^ -(bits & 1)
    raise ValueError("the plan is cut short")
