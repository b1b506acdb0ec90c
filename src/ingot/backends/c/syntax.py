"""Small pieces of C: types, numbers, sizes, and text from the model that must stay text."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum

import numpy as np

from ingot.ir import sizes
from ingot.ir.dtypes import HALVES, INTEGERS, UNSIGNED, DType
from ingot.ir.functions import Scalar
from ingot.ir.sizes import Atom, Extreme, Quotient, Scaled, Size, Symbol

DIVIDE = "static void {}_divide(const int64_t *sizes, const ig_cpu *cpu, ig_work *work)"
RUN = "static int {}_run(const ig_call *call, int64_t begin, int64_t end, void *scratch)"
"""The heads of the two functions of an `ig_kernel`."""


def kernel_record(symbol: str, name: str) -> str:
    return f"const ig_kernel IG_LINK_NAME({symbol}) = {{{name}_divide, {name}_run}};\n"


def value_type(dtype: DType) -> str:
    """The type of a variable that holds one element."""
    if dtype in INTEGERS:
        return f"{dtype}_t"
    return {DType.bool: "int", DType.float64: "double"}.get(dtype, "float")


def memory_type(dtype: DType) -> str:
    if dtype in HALVES:
        return "uint16_t"
    return "uint8_t" if dtype is DType.bool else value_type(dtype)


def constant_name(member: Enum) -> str:
    return f"IG_{member.name.upper()}"


def literal(value: Scalar, dtype: DType) -> str:
    if dtype is DType.bool:
        return str(int(bool(value)))
    if dtype in UNSIGNED:
        return f"({value_type(dtype)}){value}" if value < 0 else f"{int(value)}u"
    if dtype in INTEGERS:
        return "INT64_MIN" if value == -(2**63) else str(int(value))
    if math.isnan(value):
        return '__builtin_nanf("")'
    if math.isinf(value):
        return "-__builtin_inff()" if value < 0 else "__builtin_inff()"
    return repr(float(value)) if dtype is DType.float64 else f"{np.float32(value)!s}f"


def size_name(symbol: Symbol) -> str:
    """The variable for a dynamic size or the counter of a `Repeat`."""
    return f"dim_{identifier(symbol.name)}"


def size_text(size: Size, name: Callable[[Symbol], str] = size_name) -> str:
    def grouped(operand: Size) -> str:
        text = size_text(operand, name)
        return f"({text})" if isinstance(operand, sizes.Sum) else text

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return name(atom)
        if isinstance(atom, Scaled):
            return f"(int64_t)__builtin_floor({grouped(atom.operands[0])} * {atom.factor!r})"
        left, right = atom.operands
        if isinstance(atom, Quotient):
            right = sizes.maximum(right, 1)
            if sizes.at_most(0, left):
                return f"({grouped(left)} / {grouped(right)})"
        larger = isinstance(atom, Extreme) and atom.largest
        function = "ig_larger" if larger else "ig_smaller"
        function = "ig_floor_div" if isinstance(atom, Quotient) else function
        return f"{function}({size_text(left, name)}, {size_text(right, name)})"

    return sizes.format_sum(size, atom_text)


def size_declarations(formulas: Iterable[Size], slots: Mapping[str, int], array: str) -> list[str]:
    """Declares the variables that `formulas` use, from an array of sizes."""
    used = {symbol.name: symbol for formula in formulas for symbol in sizes.symbols(formula)}
    lines = [
        f"const int64_t {size_name(used[name])} = {array}[{slot}];"
        for name, slot in slots.items()
        if name in used
    ]
    return lines or [f"(void){array};"]


def identifier(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def string(text: str) -> str:
    """A string literal. Question marks are escaped because two may start a trigraph."""
    plain = re.compile(rb"[ !#->@-\[\]-~]")
    encoded = (bytes([byte]) for byte in text.encode(errors="replace"))
    return '"' + "".join(x.decode() if plain.match(x) else f"\\{x[0]:03o}" for x in encoded) + '"'


def comment(lines: Iterable[str]) -> str:
    plain = (re.sub(r"[^ -~]|\\", "?", line) for line in lines)
    return "/* " + "\n   ".join(map(inert_in_comment, plain)) + " */"


def inert_in_comment(text: str) -> str:
    """Keeps a text from ending the comment, nesting another, or forming a trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text)


def function(head: str, lines: Iterable[str]) -> str:
    return head + " {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def definition(declaration: str, rows: Iterable[str]) -> str:
    """An array or a structure with its initializer."""
    return function(f"{declaration} =", rows).rstrip() + ";\n"
