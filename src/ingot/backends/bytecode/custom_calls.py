"""Encodes a call of the user's C, in the form that csrc/executor/generic_custom.c reads."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ingot.backends.bytecode.emitter import Emitter
from ingot.backends.bytecode.kernel_table import CustomFunction, MapLoop
from ingot.backends.bytecode.terms import Number, Stored, Term
from ingot.ir import layout
from ingot.ir.custom import Custom, Element, Numbers, Tensors
from ingot.ir.dtypes import DType
from ingot.ir.functions import Scalar
from ingot.ir.graph import Node, TensorType
from ingot.ir.primitives import Cast, Full
from ingot.ir.sizes import Expr, Size

_NONE = -1
"""The count of an argument that is None. `_NONE - n` says that an operand holds its n items."""


def literal_bits(number: Scalar, dtype: DType) -> int:
    """The bytes of a number of this dtype, as an int64."""
    (word,) = _words(_bytes(number, dtype))
    return word


def call_custom(emitter: Emitter, node: Node, places: Sequence[Stored]) -> None:
    """Emits the call. `places` has the node's inputs, and then its outputs."""
    op, values = node.op, node.inputs + node.outputs
    assert isinstance(op, Custom)
    for read, written in op.copies:
        shape = values[read].shape
        target = places[len(node.inputs) + written]
        emitter.store(places[read], target, shape, layout.row_major(shape))
    tensors = sum(len(x.operands) for x in op.arguments if isinstance(x, Tensors))
    words: list[Size] = [len(op.arguments), tensors]
    operands: list[Stored] = []
    for argument in op.arguments:
        match argument:
            case None:
                words.append(_NONE)
            case str():
                text = argument.encode(errors="replace") + b"\0"
                words += [len(text), *_words(text)]
            case Element(at):
                words.append(_NONE - 1)
                operands.append(places[at])
            case Tensors(items):
                words.append(len(items))
                for at in items:
                    words += [values[at].dtype.value, values[at].rank, *values[at].shape]
                    operands.append(places[at])
            case Numbers(dtype, numbers):
                fixed = [x for x in numbers if not isinstance(x, Expr)]
                if len(fixed) == len(numbers):
                    words += [len(fixed), *_words(b"".join(_bytes(x, dtype) for x in fixed))]
                else:
                    words.append(_NONE - len(numbers))
                    operands.append(_computed(emitter, dtype, numbers))
    emitter.emit(CustomFunction(op.function), words, [replace(x, address=0) for x in operands])


def _computed(emitter: Emitter, dtype: DType, numbers: Sequence[Size | float]) -> Stored:
    """Emits the stores that fill a temporary array with numbers that depend on dynamic sizes."""
    array = emitter.temporary(dtype, (len(numbers),), (0,))
    for at, number in enumerate(numbers):
        term: Term
        if not isinstance(number, Expr):
            term = Stored(Number(literal_bits(number, dtype)), dtype)
        else:
            term = Stored(Number(number), DType.int64)
        if term.dtype is not dtype:
            term = emitter.apply(MapLoop(Cast(dtype), term.dtype), (), term)
        emitter.store(term, replace(array, address=at), (), ())
    return array


def _bytes(number: Scalar, dtype: DType) -> bytes:
    return Full(TensorType(dtype, ()), number).evaluate((), (), {}).tobytes()


def _words(content: bytes) -> Iterator[int]:
    for start in range(0, len(content), 8):
        yield int.from_bytes(content[start : start + 8].ljust(8, b"\0"), "little", signed=True)
