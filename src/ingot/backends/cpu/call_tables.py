"""Prints a long sequence of calls as a table, which takes a fifth of the room that code does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

MIN_CALLS, MAX_OPERANDS = 24, 16
"""With fewer calls, the table's reader costs more than it saves. It has room for 16 operands."""
MAX_KERNELS = 1 << 16
_MAX_PLACES, _UNIT, _REACH = 256, 64, 1 << 30


@dataclass(frozen=True)
class Pointer:
    start: str
    """A C expression of the type `char *`."""
    offset: int

    def __str__(self) -> str:
        return f"{self.start} + {self.offset}" if self.offset else self.start


@dataclass(frozen=True)
class PrintedCall:
    kernel: str
    origin: str
    operands: Sequence[Pointer]
    redivides: bool


def as_code(call: PrintedCall) -> Iterator[str]:
    if call.redivides:
        yield f"IG_TRY(ig_redivide(run, {call.kernel}));"
    yield f"IG_CALL({call.kernel}, {call.origin},"
    yield f"        {', '.join(map(str, call.operands))});"


def as_tables(calls: Sequence[PrintedCall]) -> Iterator[str]:
    """A table refers to origins and to the starts of operands by their numbers among `places`."""
    places: dict[str, int] = {}
    rows: list[str] = []

    def place(text: str) -> int:
        return places.setdefault(text, len(places))

    def operand(pointer: Pointer) -> str:
        near = pointer.offset % _REACH // _UNIT * _UNIT if pointer.offset > 0 else 0
        return f"IG_AT({place(str(Pointer(pointer.start, pointer.offset - near)))}, {near}),"

    for call in calls:
        if len(places) + 1 + len(call.operands) > _MAX_PLACES:
            break
        fields = call.kernel, place(call.origin), len(call.operands), int(call.redivides)
        row = f"IG_ROW({', '.join(map(str, fields))}),"
        rows.append(" ".join([row, *map(operand, call.operands)]))
    redivide = "ig_redivide" if any(call.redivides for call in calls) else "NULL"
    yield from ("{", "  static const uint32_t table[] = {", *(f"    {row}" for row in rows), "  };")
    yield "  const char *const places[] = {"
    yield from (f"    /* {number} */ {text}," for text, number in places.items())
    yield from (
        "  };",
        f"  IG_TRY(ig_call_table(run, table, {len(rows)}, places, {redivide}));",
        "}",
    )
    if rest := calls[len(rows) :]:
        yield from as_tables(rest)
