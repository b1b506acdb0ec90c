"""The text form of the loop IR."""

from collections.abc import Iterator

from ingot.ir.dtypes import DType
from ingot.ir.loops import (
    Apply,
    Block,
    Define,
    For,
    Formula,
    Literal,
    Load,
    Locate,
    Prefetch,
    Reserve,
    Sort,
    Store,
    Transpose,
)
from ingot.ir.text import op_name


def loop_lines(block: Block, indent: str = "    ") -> Iterator[str]:
    for statement in block:
        match statement:
            case Literal(result, value):
                yield f"{indent}{result}: {result.dtype} = {value!r}"
            case Formula(result, size):
                test = " >= 0" if result.dtype is DType.bool else ""
                yield f"{indent}{result}: {result.dtype} = {size}{test}"
            case Apply(result, op, operands):
                arguments = ", ".join(map(str, operands))
                yield f"{indent}{result}: {result.dtype} = {op_name(op)}({arguments})"
            case Load(result, memory, address):
                yield f"{indent}{result}: {result.dtype} = {memory}[{address}]"
            case Store(memory, address, value, combiner):
                yield f"{indent}{memory}[{address}] {combiner.name if combiner else ''}= {value}"
            case Locate(symbol, index, limit, wraps):
                yield f"{indent}{symbol} = locate({index}, {limit}, wraps={wraps})"
            case Define(symbol, size):
                yield f"{indent}{symbol} = {size}"
            case Reserve(memory, length):
                yield f"{indent}{memory} = scratch({memory.dtype}, {length})"
            case Prefetch(memory, address):
                yield f"{indent}prefetch({memory}[{address}])"
            case Transpose(target, source, start, stride, rows, columns):
                tile = f"{source}[{start}], {stride}, {rows}, {columns}"
                yield f"{indent}{target} = transpose({tile})"
            case Sort(memory, count, first, keep):
                yield f"{indent}sort({memory}, {count}, first={first}, keep={keep})"
            case For(counter, start, stop, body, fold, after, vector):
                yield f"{indent}for {counter} in {'lanes' if vector else 'range'}({start}, {stop}):"
                yield from loop_lines(body, indent + "    ")
                if fold:
                    yield f"{indent}    {fold.result} = fold({fold.combiner.name}, {fold.value})"
                yield from loop_lines(after, indent + "    ")
