"""Compares what a model compiles to with the closure of its root operators."""

from collections import defaultdict

import torch
from torch.fx import GraphModule

from ingot.artifacts.folder.size_report import BASE
from ingot.artifacts.operators.choosing import BASE_DTYPES
from ingot.artifacts.operators.dependencies import dtypes_in, primitives_in
from ingot.artifacts.operators.operator_list import OperatorUse, listed_name
from ingot.capture.program import capture
from ingot.ir.dtypes import DType
from ingot.ir.text import op_name
from ingot.lower.arguments import leaves
from ingot.lower.lowering import OpOverload
from ingot.lower.tensors import dtype_of
from ingot.pipeline import optimized
from ingot.tools.dependencies import PolicyGraph
from tests.conformance.dependencies.recorder import WITHOUT_KERNEL


class Checker:
    """Stricter than a bare list: each node must be explained by the very operator that made it."""

    def __init__(self, policy):
        self._policy, self.graph = policy, PolicyGraph(policy)
        self._base = self.graph.closure({BASE})

    def capture(self, source, inputs, dynamic_shapes=None, gradients=False):
        wanted = ("inputs", "parameters") if gradients else ()
        return capture(source, inputs, dynamic_shapes, self._policy, differentiated=wanted)

    def misses(self, captured):
        nodes = [
            node
            for exported in captured.exports.values()
            for module in exported.program.graph_module.modules()
            if isinstance(module, GraphModule)
            for node in module.graph.nodes
        ]
        examples = (x for node in nodes for x in leaves(node.meta.get("val")))
        dtypes = BASE_DTYPES | {dtype_of(x.dtype.to_real()) for x in examples if torch.is_tensor(x)}
        called = {listed_name(str(x.target)) for x in nodes if isinstance(x.target, OpOverload)}
        roots = self.graph.resolve(dict.fromkeys(called, OperatorUse(include_all_overloads=False)))
        is_trained = len(captured.program.entries) > len(captured.exports)
        forward = {name: self.graph.closure(x) for name, x in roots.items()}
        total = self.graph.closure(set().union(*roots.values()), is_trained)
        lacks = defaultdict(set)
        # The step of the random generator belongs to no one operator.
        dtypes |= dtypes_in(total) & {DType.uint64}
        *_, (_, final) = optimized(captured.program)
        for program in (captured.program, final):
            for entry in program.entries:
                is_own = program is not final and entry.signature.name in captured.exports
                for node in entry.graph.walk():
                    origin = listed_name(node.origin.operator)
                    needs = forward.get(origin, total) if is_own else total
                    lacks[origin].update(self._lacks(node, needs, dtypes))
        return {f"{name} needs {', '.join(sorted(x))}" for name, x in lacks.items() if x}

    def _lacks(self, node, needs, dtypes):
        name = op_name(node.op)
        if name in WITHOUT_KERNEL or node.op.bodies:
            return
        if name not in primitives_in(needs | self._base):
            yield name
        # The dtypes of the base are for single numbers.
        for value in node.inputs + node.outputs:
            is_number = not value.shape or name == "cast"
            if value.dtype not in dtypes | dtypes_in(needs | self._base if is_number else needs):
                yield str(value.dtype)
