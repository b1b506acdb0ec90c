"""Counts a kernel's operations and bytes, and traces a call back to the model's source."""

from collections.abc import Mapping

from ingot.ir import sizes
from ingot.ir.graph import Node, Origin
from ingot.ir.hot import HotOp
from ingot.ir.plan import Call, Kernel, Procedure
from ingot.ir.primitives import Full, Gather, Pointwise, Reduce, Scan, View
from ingot.ir.sizes import LARGEST_SIZE, Size, Symbol


def with_data_sizes(procedure: Procedure, known: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """Adds each size from data that `known` lacks: at its bound, or failing that a typical one."""
    values = dict(known)
    for symbol in procedure.capacities:
        assert symbol.bound is not None
        guess = (
            symbol.likely if symbol.bound == LARGEST_SIZE else sizes.value_at(symbol.bound, values)
        )
        values.setdefault(symbol, guess)
    return values | {limit: values[symbol] for symbol, limit in procedure.limits.items()}


def flops(kernel: Kernel) -> Size:
    """Counts operations: two for a multiply-add, and one for any other function."""
    return sizes.total(map(_flops, kernel.body.nodes))


def _flops(node: Node) -> Size:
    elements = node.outputs[0].type.numel if node.outputs else 0
    match node.op:
        case HotOp() as op:
            return 2 * op.multiply_adds(*(value.type for value in node.inputs))
        case Reduce() | Scan():
            return node.inputs[0].type.numel
        case Pointwise(function) if function.cost:
            return elements
    return 0


def bytes_moved(kernel: Kernel) -> Size:
    """Counts each operand once, or only the part of it that a slice or a gather reads."""
    users, total = kernel.body.users(), sizes.total(x.type.nbytes for x in kernel.body.results)
    for param in kernel.body.params:
        parts = (
            x.output if x and isinstance(x.op, View | Gather) and x.inputs[0] is param else param
            for x in users[param]
        )
        total += sizes.minimum(param.type.nbytes, sizes.total(x.type.nbytes for x in parts))
    return total


def working_origins(call: Call) -> list[Origin]:
    """The origins of the nodes that compute something, those of hot kernels first."""
    pairs = list(zip(call.kernel.body.nodes, call.origins, strict=True))
    working = [pair for pair in pairs if not isinstance(pair[0].op, View | Full)] or pairs
    working.sort(key=lambda pair: not isinstance(pair[0].op, HotOp))
    return list(dict.fromkeys(origin for _, origin in working))


def main_origin(call: Call) -> Origin:
    """The origin of the call's hot kernel, or else of its last computation."""
    return working_origins(call)[0 if call.kernel.hot_node else -1]


def operators(call: Call) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.operator for x in working_origins(call) if x.operator))
