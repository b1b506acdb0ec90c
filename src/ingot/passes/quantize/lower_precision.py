"""Gives layers the precision that the Program asks for, or that their stored weights have."""

import warnings
from collections.abc import Hashable, Set

from ingot.ir.dtypes import Array
from ingot.ir.graph import Weight
from ingot.ir.hot import Product
from ingot.ir.primitives import Constant
from ingot.ir.program import Program
from ingot.passes.quantize.calibrate import calibrate
from ingot.passes.quantize.choose_nibbles import choose_nibbles
from ingot.passes.quantize.expand_quantization import has_quantization
from ingot.passes.quantize.fit_rectifiers import fit_rectifiers
from ingot.passes.quantize.layers import Eligibility, nodes_of
from ingot.passes.quantize.quantize_weights import pair_halves, quantize_weights, suits_rounding
from ingot.passes.quantize.restore_halves import restore_halves
from ingot.passes.quantize.stored_weights import stored_weights
from ingot.passes.quantize.use_integers import use_integers
from ingot.passes.quantize.use_stored_weights import use_stored_weights

_ROUNDING_CODE_BYTES = 12_000


def lower_precision(program: Program) -> Program:
    precision, before = program.precision, _weights(program)
    eligibility = Eligibility(program)
    means: dict[Hashable, Array] = {}
    in_float: set[Hashable] = set()
    if precision.name == "int8" and precision.calibration:
        calibrated = calibrate(program, eligibility, precision.calibration)
        program, means, in_float = calibrated.program, calibrated.means, calibrated.in_float
        program = program.transform(fit_rectifiers)
    if has_quantization(program):
        program = use_integers(program, means)
    products = (x for x in nodes_of(program) if isinstance(x.op, Product))
    if any(stored_weights(node.inputs[1]) for node in products):
        program = use_stored_weights(program)
    if precision.name == "float32":
        program = pair_halves(program, eligibility)
        return restore_halves(program, eligibility) if precision.decodes else program
    nibbles = choose_nibbles(program, eligibility) if precision.name == "int4" else {}
    if precision.saves_memory and precision.name == "int8" and precision.calibration:
        in_float |= _not_worth_their_code(program, eligibility, in_float)
    program = quantize_weights(program, eligibility, in_float, nibbles)
    if _weights(program) == before:
        warnings.warn(
            f"precision='{precision.name}' changes nothing: no linear, recurrent, "
            "embedding or convolution layer here is large enough and has constant weights",
            stacklevel=2,
        )
    return program


def _not_worth_their_code(
    program: Program, eligibility: Eligibility, in_float: Set[Hashable]
) -> set[Hashable]:
    """The layers that would round on each call, unless they save more than their kernel takes."""
    layers = (x for x in eligibility.layers(program) if x.key not in in_float and suits_rounding(x))
    saved = {x.key: 3 * x.geometry.depth * x.geometry.outputs for x in layers}
    return set(saved) if sum(saved.values()) < _ROUNDING_CODE_BYTES else set()


def _weights(program: Program) -> set[Weight]:
    return {node.op.weight for node in nodes_of(program) if isinstance(node.op, Constant)}
