"""Replaces a smooth rectifier, such as SiLU or GELU, whose result is only rounded to bytes.

Such a function is `max(x, 0)` plus a dip that depends on `|x|` alone and dies away. A short
polynomial follows the dip to within a fraction of a step, at half the cost. Rectifiers are told by
their values, so it does not matter how a model expresses one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial, chebyshev

from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array, DType
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.primitives import Concat, Full, Pointwise, View
from ingot.ir.quantization import Quantize
from ingot.passes.graph.rewrite import rewrite
from ingot.passes.quantize.byte_tensors import Grid

_SHARE_OF_A_STEP = 1 / 8
_MOST_NODES = 12
_DEGREES = range(4, 11)
_OVERHEAD = 4
"""The operations around the polynomial."""
_REACHES = np.arange(2, 12, 0.25)
_SIZES = np.concatenate([np.linspace(0, 16, 1025), np.geomspace(16, 4096, 64)])
"""Where a fit is checked. Further out, float32 itself is coarser than a step."""


@dataclass(frozen=True)
class _Fit:
    argument: Value
    reach: float
    """Beyond this size of the argument, the dip is taken as constant."""
    coefficients: Sequence[float]

    def emit(self, builder: Builder, argument: Value) -> Value:
        size = builder.pointwise("abs", argument)
        within = builder.pointwise("min", size, self.reach)
        dip: Value | float = self.coefficients[-1]
        for coefficient in reversed(self.coefficients[:-1]):
            dip = builder.pointwise("fma", within, dip, coefficient)
        return builder.pointwise("fma", builder.pointwise("add", argument, size), 0.5, dip)


def fit_rectifiers(graph: Graph) -> Graph:
    users, places = graph.users(), {x: at for at, x in enumerate(graph.nodes)}
    fits: dict[Node | None, _Fit] = {}
    for node in graph.nodes:
        if isinstance(node.op, Quantize) and (factors := Grid.of(node.inputs, node.op.dtype)):
            tolerance = _SHARE_OF_A_STEP / float(factors.scales.max())
            for value in _only_rounded(node.inputs[0], users):
                if fit := _fit(value, places, tolerance):
                    fits[value.node] = fit
    arguments, new = {fit.argument for fit in fits.values()}, dict[Value, Value]()

    def rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        new.update(x for x in zip(node.inputs, inputs, strict=True) if x[0] in arguments)
        fit = fits.get(node)
        return [fit.emit(builder, new[fit.argument])] if fit else None

    return rewrite(graph, rule) if fits else graph


def _only_rounded(value: Value, users: Mapping[Value, Sequence[Node | None]]) -> Iterator[Value]:
    """The values whose errors reach `value` unchanged, and nothing else."""
    if len(set(users[value])) > 1:
        return
    is_sum = isinstance(value.op, Pointwise) and value.op.function.name == "add"
    if is_sum or isinstance(value.op, View | Concat):
        for operand in value.operands:
            yield from _only_rounded(operand, users)
    elif value.dtype is DType.float32:
        yield value


def _fit(result: Value, places: Mapping[Node, int], tolerance: float) -> _Fit | None:
    """Takes in ever earlier nodes, and tries a fit whenever they have a single argument."""
    unknowns, cost = {result}, 0
    for _ in range(_MOST_NODES):
        latest = max(unknowns, key=lambda x: places.get(x.node, -1) if x.node else -1)
        if not isinstance(latest.op, Pointwise) or not latest.op.function.evaluate:
            return None
        unknowns = unknowns - {latest} | {x for x in latest.operands if not isinstance(x.op, Full)}
        cost += latest.op.function.cost
        if not unknowns:
            return None
        degrees = [x for x in _DEGREES if x + _OVERHEAD < cost]
        argument, *others = unknowns
        if not others and (fit := _fit_to(result, argument, degrees, tolerance)):
            return fit
    return None


def _fit_to(
    result: Value, argument: Value, degrees: Sequence[int], tolerance: float
) -> _Fit | None:
    def at(value: Value, x: Array) -> Array:
        if value is argument or isinstance(value.op, Full):
            return np.asarray(value.op.value) if isinstance(value.op, Full) else x
        assert isinstance(value.op, Pointwise) and value.op.function.evaluate
        with np.errstate(all="ignore"):
            return value.op.function.evaluate(*(at(operand, x) for operand in value.operands))

    if argument.dtype is not DType.float32 or not degrees:
        return None
    dips = np.stack([at(result, -_SIZES), at(result, _SIZES) - _SIZES])
    if not np.allclose(dips[0], dips[1], rtol=0, atol=tolerance):
        return None
    for degree in degrees:
        for reach in _REACHES:
            points = (chebyshev.chebpts1(4 * degree) + 1) * reach / 2
            dip = Polynomial.fit(points, np.interp(points, _SIZES, dips[0]), degree).convert()
            if np.abs(dip(np.minimum(_SIZES, reach)) - dips).max() <= tolerance:
                return _Fit(argument, float(reach), dip.coef.real.tolist())
    return None
