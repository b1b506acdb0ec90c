"""Imports a functional FX graph of ATen operators, top-down: each node is lowered or decomposed.

It knows nothing of where the graph came from. It needs only an example in each node's `meta`.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot.frontend import arithmetic, torch_private, tracing
from ingot.frontend.arguments import Call, leaves, map_leaves
from ingot.frontend.diagnostics import Problem
from ingot.frontend.lowering import (
    Context,
    DeclinedError,
    Layout,
    Lowering,
    OpOverload,
    RefusedError,
    RuntimeNumber,
)
from ingot.frontend.origins import operator_name, origin_of
from ingot.frontend.rule import Chooser, Rule
from ingot.frontend.symbolic import NotASizeError, SizeTable
from ingot.frontend.tensors import WeightTable
from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import InvalidIRError, TensorType, Value, require
from ingot.ir.primitives import Check
from ingot.ir.sizes import Symbol

aten = torch.ops.aten

MISSING: Any = object()
"""Stands for the result of a node that could not be imported."""

_ASSERTIONS = {aten._assert_scalar.default, aten._assert_async.msg, aten._assert_async.default}
_HINTS = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}
"""These only inform the tracer. It has checked them, or has added assertions of their own."""

_DEEPEST_NESTING = 40


@dataclass
class _Frame:
    """One graph being imported: the model's, or that of a rule for the last call in `path`."""

    module: GraphModule
    sizes: SizeTable
    path: tuple[Call, ...] = ()
    held: dict[Node, Any] = field(default_factory=dict)
    live: set[Node] = field(default_factory=set)
    from_data: set[Node] = field(default_factory=set)
    """Numbers read from tensors. What the tracer deduced of them holds only once checked."""

    def read(self, argument: Any) -> Any:
        return map_leaves(lambda x: self.held[x] if isinstance(x, Node) else x, argument)

    def layout(self, node: Node) -> Layout:
        example = node.meta["val"]
        strides = self.sizes.shape(example.stride())
        return Layout(self.held[node], strides, self.sizes.size(example.storage_offset()))

    def used_results(self, node: Node) -> Collection[int]:
        users = [user for user in node.users if user in self.live]
        if users and all(user.target is operator.getitem for user in users):
            count = len(node.meta["val"])
            return {position % count for user in users for position in leaves(user.args[1])}
        return range(len(leaves(node.meta.get("val"))))


class Importer:
    """Adds graphs to a Builder. What it cannot import goes into `problems`, and it carries on."""

    def __init__(
        self,
        builder: Builder,
        chooser: Chooser,
        weights: WeightTable,
        examples: Mapping[Symbol, int],
    ) -> None:
        self.problems: dict[Node, Problem] = {}
        self._builder = builder
        self._chooser = chooser
        self._weights = weights
        self._tracer = tracing.RuleTracer(examples)

    def run(self, module: GraphModule, sizes: SizeTable, arguments: Sequence[Any]) -> list[Any]:
        """The graph's results, given a Value or a Number for each of its placeholders."""
        return self._import_graph(_Frame(module, sizes), arguments, None)

    def _import_graph(
        self, frame: _Frame, arguments: Sequence[Any], wanted: Collection[int] | None
    ) -> list[Any]:
        graph = frame.module.graph
        results = [
            result if wanted is None or position in wanted else None
            for position, result in enumerate(leaves(graph.output_node().args[0]))
        ]
        frame.held.update(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        frame.from_data.update(n for n, x in frame.held.items() if isinstance(x, RuntimeNumber))
        frame.live.update(result for result in results if isinstance(result, Node))
        for node in reversed(graph.nodes):
            if node in frame.live or _has_effect(node):
                frame.live.update((node, *node.all_input_nodes))
        step = self._import_node if frame.path else self._import_or_report
        for node in graph.nodes:
            if node in frame.live and node.op != "placeholder":
                frame.held[node] = step(frame, node)
        return list(frame.read(results))

    def _import_or_report(self, frame: _Frame, node: Node) -> Any:
        self._builder.origin = origin = origin_of(node)
        try:
            if not any(frame.held[source] is MISSING for source in node.all_input_nodes):
                return self._import_node(frame, node)
            target = node.target
            if isinstance(target, OpOverload) and not _is_built_in(node):
                self._choices(target)
            return MISSING
        except (DeclinedError, RefusedError) as error:
            self.problems[node] = Problem(origin, str(error))
        except InvalidIRError as error:
            raise InvalidIRError(f"{origin}: {error}") from error
        try:
            # With zeros in place of the result, the problems of later nodes come to light too.
            return map_leaves(
                lambda example: self._zeros(frame.sizes.type(example)), _tensor_examples(node)
            )
        except RefusedError:
            return MISSING

    def _import_node(self, frame: _Frame, node: Node) -> Any:
        target = node.target
        if node.op == "get_attr":
            return self._attribute(frame.module, str(target))
        if target in _HINTS:
            return None
        if target in _ASSERTIONS:
            return self._assert(frame, *node.args)
        if target is operator.getitem:
            return operator.getitem(*frame.read(node.args))
        if _is_number(node) and (number := self._number(frame, node)) is not None:
            return number
        if not isinstance(target, OpOverload):
            raise DeclinedError(_no_way(operator_name(node)))
        return self._call(frame, node, Call.bind(target, node.args, node.kwargs))

    def _attribute(self, module: GraphModule, name: str) -> Any:
        attribute = operator.attrgetter(name)(module)
        if isinstance(attribute, torch.Tensor):
            return self._builder.constant(self._weights.weight("constant", attribute))
        return attribute

    def _assert(self, frame: _Frame, claim: Any, message: Any = "an assertion failed") -> None:
        if isinstance(claim, Node) and _is_number(claim) and claim not in frame.from_data:
            try:
                condition = frame.sizes.condition(torch_private.expression(claim.meta["val"]))
                return self._builder.demand(condition.margin, condition.text)
            except NotASizeError:
                pass
        held = frame.read(claim)
        truth = held if isinstance(held, Value) else arithmetic.as_tensor(self._builder, held)
        self._builder.emit(Check(message), self._builder.cast(truth, DType.bool))
        return None

    def _number(self, frame: _Frame, node: Node) -> Any:
        example = node.meta["val"]
        reads_data = node.target is aten.item.default or _tagged(
            node.target, torch.Tag.data_dependent_output
        )
        if reads_data or not frame.from_data.isdisjoint(node.all_input_nodes):
            frame.from_data.add(node)
        else:
            if not isinstance(example, torch_private.Symbolic):
                return example
            if isinstance(example, torch.SymInt):
                try:
                    return frame.sizes.size(example)
                except NotASizeError:
                    pass
        compute = arithmetic.ARITHMETIC.get(node.target)
        if compute is None or (node.target is round and len(node.args) > 1):
            return None
        return RuntimeNumber(compute(self._builder, *frame.read(node.args)))

    def _choices(self, target: OpOverload) -> Sequence[Lowering | Rule]:
        if torch_private.mutates(target):
            raise RefusedError("it changes a tensor in place; use the form that returns a new one")
        choices = self._chooser.choices(target)
        if not choices:
            raise DeclinedError(
                _no_way(str(target), _tagged(target, torch.Tag.nondeterministic_seeded))
            )
        return choices

    def _call(self, frame: _Frame, node: Node, bound: Call) -> Any:
        examples = node.meta.get("val")
        types = tuple(
            frame.sizes.type(example) if isinstance(example, torch.Tensor) else None
            for example in leaves(examples)
        )
        results: Sequence[Any]
        if all(type and 0 in type.shape for type in types):
            results = [self._zeros(type) for type in types if type]
        else:
            results = self._first_accepted(frame, node, bound, types)
        remaining = iter(results)
        return map_leaves(lambda _: next(remaining), examples)

    def _first_accepted(
        self, frame: _Frame, node: Node, bound: Call, types: tuple[TensorType | None, ...]
    ) -> list[Any]:
        builder, call, used = self._builder, bound.map(frame.read), frame.used_results(node)
        reasons = []
        for choice in self._choices(call.operator):
            nodes, conditions = len(builder.nodes), len(builder.conditions)
            try:
                if isinstance(choice, Rule):
                    results = self._decompose(frame, choice, call, used)
                else:
                    context = Context(builder, call.operator, types, *_layouts(frame, bound))
                    results = leaves(call.for_lowering().apply(choice, context))
                require(len(results) == len(types), f"{call.operator} gave {len(results)} results")
                return [
                    self._reconcile(call, result, type) if position in used else None
                    for position, (result, type) in enumerate(zip(results, types, strict=True))
                ]
            except DeclinedError as declined:
                del builder.nodes[nodes:], builder.conditions[conditions:]
                reasons.append(str(declined))
        raise DeclinedError(
            next(filter(None, reasons), "it is not supported with these arguments; use others")
        )

    def _decompose(self, frame: _Frame, rule: Rule, call: Call, used: Collection[int]) -> list[Any]:
        signature = tracing.signature(call)
        if signature in frame.path or len(frame.path) >= _DEEPEST_NESTING:
            start = frame.path.index(signature) if signature in frame.path else 0
            cycle = " -> ".join(str(step.operator) for step in (*frame.path[start:], call))
            raise DeclinedError(f"its decompositions form a cycle: {cycle}; change one of them")
        trace = self._tracer.trace(rule, call)
        for condition in trace.conditions:
            self._builder.demand(condition.margin, condition.text)
        inner = _Frame(trace.module, trace.sizes, (*frame.path, signature))
        return self._import_graph(inner, tracing.operands(call), used)

    def _reconcile(self, call: Call, result: Any, type: TensorType | None) -> Any:
        """`result` with exactly PyTorch's type, whose sizes may be spelt in another way."""
        if type is None or (isinstance(result, Value) and result.type == type):
            return result
        if result is None:
            raise DeclinedError("one of its results is not supported; leave that one unused")
        fits = isinstance(result, Value) and (result.dtype, result.rank) == (
            type.dtype,
            len(type.shape),
        )
        require(fits, f"{call.operator} gave {result} in place of {type}")
        for size, wanted in zip(result.shape, type.shape, strict=True):
            self._builder.demand_equal(size, wanted)
        return self._builder.view(result, type.shape, indexing.axes(type.shape))

    def _zeros(self, type: TensorType) -> Value:
        return self._builder.full(type.shape, 0, type.dtype)


def _layouts(frame: _Frame, bound: Call) -> tuple[Callable[[int], Layout], Callable[[int], Layout]]:
    def base(position: int) -> Layout:
        node = bound.arguments[position]
        while True:
            maker = node.args[0] if node.target is operator.getitem else node
            if not torch_private.returns_view(maker.target):
                return frame.layout(node)
            node = maker.args[0]

    return lambda position: frame.layout(bound.arguments[position]), base


def _tensor_examples(node: Node) -> Any:
    examples = node.meta.get("val")
    if not all(isinstance(example, torch.Tensor) for example in leaves(examples)):
        raise RefusedError
    return examples


def _tagged(target: object, tag: torch.Tag) -> bool:
    return isinstance(target, OpOverload) and tag in target.tags


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch_private.Symbolic | bool | int | float)


def _is_built_in(node: Node) -> bool:
    return node.target in _HINTS or node.target in _ASSERTIONS or _is_number(node)


def _has_effect(node: Node) -> bool:
    """An operator without results is there for its effect."""
    target = node.target
    if not isinstance(target, OpOverload):
        return False
    return torch_private.mutates(target) or torch_private.returns_nothing(target)


def _no_way(name: str, random: bool = False) -> str:
    if random:
        return f"{name} draws random numbers; call eval() on the model, or pass them as an input"
    return f"there is no lowering or decomposition of {name}; write it with other operators"
