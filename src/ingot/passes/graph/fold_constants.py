"""Computes at compile time what depends on no input, unless that would swell the weights."""

from collections.abc import Sequence

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import HALVES, Array, DType, convert
from ingot.ir.graph import Node, Op, Value, Weight
from ingot.ir.interpret import evaluate
from ingot.ir.primitives import Primitive, Reduce, View
from ingot.ir.program import Program
from ingot.ir.quantization import Dequantize
from ingot.passes.graph.constants import Derivations, contents, is_constant, is_known, weights_in
from ingot.passes.graph.rewrite import rewrite

_ALWAYS_WORTH_BYTES = 1 << 16
"""A larger result is folded only if it is no larger than the weights that it is made from."""
_MOST_OPERAND_ELEMENTS = 1 << 28


class _NotFoldedError(Exception):
    pass


def fold_constants(program: Program) -> Program:
    derivations = Derivations()
    formulaic: set[Weight] = set()

    def fold(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        # Integer kernels take a weight as it is before `Dequantize`.
        if not isinstance(op, Primitive) or isinstance(op, View | Dequantize) or not inputs:
            return None
        # A sum of weights may be small although the step before it, as a widening, was not.
        if not all(map(is_constant if isinstance(op, Reduce) else is_known, inputs)):
            return None
        sources = {weight for value in inputs for weight in weights_in(value)}
        budget = max(_ALWAYS_WORTH_BYTES, sum(weight.array.nbytes for weight in sources))
        work = max(sizes.typical(value.type.numel) for value in inputs)
        if sizes.typical(node.output.type.nbytes) > budget or work > _MOST_OPERAND_ELEMENTS:
            return None
        try:
            weight = derivations.derive(op, inputs, node.output.dtype, lambda: _run(node, inputs))
        except _NotFoldedError:
            return None
        # What comes from the model's own weights stays data, so that retraining changes no code.
        if sources <= formulaic:
            formulaic.add(weight)
            if (number := _only_number(weight)) is not None:
                return [builder.full(node.output.shape, number, weight.dtype)]
        return [builder.constant(weight)]

    return program.transform(lambda graph: rewrite(graph, fold))


def _run(node: Node, inputs: Sequence[Value]) -> Array:
    try:
        result = evaluate(node, [contents(value) for value in inputs], {})
    except (IndexError, KeyError, ValueError, ZeroDivisionError):
        # Left to run time, which reports the fault, or knows a dynamic size that is missing here.
        raise _NotFoldedError from None
    if result is None:
        raise _NotFoldedError
    return result


def _only_number(weight: Weight) -> float | None:
    flat = weight.array.reshape(-1)
    if not flat.size or flat.tobytes() != flat[:1].tobytes() * flat.size:
        return None
    wide = DType.float32 if weight.dtype in HALVES else weight.dtype
    number: float = convert(flat[:1], weight.dtype, wide).item()
    return number
