"""Compares what a model compiles to with the closure of its root operators."""

import functools
from collections import defaultdict

import torch
from torch.fx import GraphModule

from ingot.artifacts.operators.dependencies import Needs, base
from ingot.artifacts.operators.dependencies.graph import DependencyGraph
from ingot.artifacts.operators.dependencies.listed import meanings
from ingot.artifacts.operators.dependencies.needs import ALWAYS
from ingot.artifacts.operators.dependencies.primitives import WITHOUT_KERNEL
from ingot.artifacts.operators.operator_list import OperatorUse
from ingot.capture.program import capture
from ingot.capture.usage import listed_name
from ingot.ir.dtypes import DType
from ingot.ir.text import op_name
from ingot.lower.arguments import leaves
from ingot.lower.lowering import OpOverload
from ingot.lower.tensors import dtype_of
from ingot.pipeline import optimized


class Checker:
    """Stricter than a bare list: each node must be explained by the very overload that made it."""

    def __init__(self, policy):
        self._policy, self.graph, self._base = policy, DependencyGraph(policy), base()

    def close(self):
        self.graph.close()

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
        dtypes = ALWAYS | {dtype_of(x.dtype.to_real()) for x in examples if torch.is_tensor(x)}
        called = {listed_name(str(x.target)) for x in nodes if isinstance(x.target, OpOverload)}
        roots = meanings(dict.fromkeys(called, OperatorUse(include_all_overloads=False)))
        is_trained = len(captured.program.entries) > len(captured.exports)
        forward = {name: self.graph.needs(x, False) for name, x in roots.items()}
        whole = [self.graph.needs(x, is_trained) for x in roots.values()]
        total, lacks = functools.reduce(Needs.__or__, whole, Needs()), defaultdict(set)
        # The step of the random generator belongs to no one operator.
        dtypes |= total.dtypes & {DType.uint64}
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
        if name not in needs.primitives | self._base.primitives:
            yield name
        # The dtypes of the base are for single numbers.
        for value in node.inputs + node.outputs:
            is_number = not value.shape or name == "cast"
            if value.dtype not in dtypes | needs.dtypes | (
                self._base.dtypes if is_number else set()
            ):
                yield str(value.dtype)
