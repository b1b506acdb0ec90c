"""Imports a functional FX graph of ATen operators, top-down: each node is lowered or decomposed.

The graph may come from any tracer, provided that each node has a fake tensor in `meta["val"]`.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import InvalidIRError, Origin, TensorType, Value
from ingot.ir.primitives import Check
from ingot.ir.program import Condition
from ingot.ir.sizes import Symbol
from ingot.lower import arithmetic, complex_rules, complex_values, data_sizes, tracing
from ingot.lower.arguments import BoundCall, is_number, leaves, map_leaves
from ingot.lower.complex_values import Complex, ComplexType
from ingot.lower.control_flow import HIGHER_ORDER, InsertionPoint, may_equal
from ingot.lower.decisions import Decision
from ingot.lower.diagnostics import Problem, rejected_dtypes
from ingot.lower.draws import STATE, RandomStream
from ingot.lower.frames import MISSING, Frame
from ingot.lower.lowering import (
    Context,
    DeclinedError,
    Lowering,
    OpOverload,
    RefusedError,
    RuntimeNumber,
)
from ingot.lower.origins import ASSERTIONS, operator_name, origin_of
from ingot.lower.rule import Chooser, Rule, cycle_start
from ingot.lower.staged import STAGED, pullback, python_branch
from ingot.lower.staged_import import import_branch, import_loop
from ingot.lower.symbolic import NotASizeError, SizeTable
from ingot.lower.tensors import WeightTable
from ingot.lower.wrappers import wrapped_call

aten = torch.ops.aten

_HINTS = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}
"""Hints to the tracer, which has either checked them or added separate assertions for them."""


class _ReportedError(Exception):
    """A body of control flow failed to import, and the cause is already in `problems`."""


class _MismatchError(InvalidIRError):
    """A result's type differs from the one that PyTorch inferred."""


class Importer:
    """Adds graphs to a Builder. It records an unsupported node in `problems`, and carries on."""

    def __init__(
        self,
        builder: Builder,
        chooser: Chooser,
        weights: WeightTable,
        examples: Mapping[Symbol, int],
    ) -> None:
        self.problems: dict[Node, Problem] = {}
        self.decisions: list[Decision] = []
        self.values: dict[Node, Any] = {}
        self.draws = RandomStream(builder, lambda: builder.param(STATE))
        """If a graph draws random numbers, the generator becomes the builder's last parameter."""
        self.assumptions: list[Condition] | None = None
        """If set to a list, it collects the graph's assertions on sizes, which go unchecked."""
        self.measures_results = True
        """Whether an operator's result may have a size that depends on data."""
        self._builder = builder
        self._chooser = chooser
        self._weights = weights
        self._tracer = tracing.RuleTracer(examples)

    def run(self, module: GraphModule, table: SizeTable, arguments: Sequence[Any]) -> list[Any]:
        """Returns the graph's results, given a Value or a Number for each of its placeholders."""
        frame = Frame(module, table, self._builder, self.draws, values=self.values)
        return self._import_graph(frame, arguments)

    def _import_graph(
        self, frame: Frame, arguments: Sequence[Any], wanted: Collection[int] | None = None
    ) -> list[Any]:
        graph = frame.module.graph
        results = [
            result if wanted is None or position in wanted else None
            for position, result in enumerate(leaves(graph.output_node().args[0]))
        ]
        frame.values.update(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        frame.from_data.update(n for n, x in frame.values.items() if isinstance(x, RuntimeNumber))
        frame.live.update(result for result in results if isinstance(result, Node))
        for node in reversed(graph.nodes):
            if node in frame.live or _has_effect(node):
                frame.live.add(node)
                if not _is_known_size(frame, node):
                    frame.live.update(node.all_input_nodes)
        # Inside a rule, errors propagate so that the next choice can be tried.
        step = self._import_node if frame.path else self._import_or_report
        for node in graph.nodes:
            if node in frame.live and node.op != "placeholder":
                frame.values[node] = step(frame, node)
        return list(frame.read(results))

    def _import_or_report(self, frame: Frame, node: Node) -> Any:
        origin = origin_of(node)
        if frame.caller and origin.line[:1] in ("", "<"):  # Dynamo's bodies have no source lines.
            origin = replace(frame.caller, operator=origin.operator)
        frame.builder.origin = origin
        target, recorded = node.target, len(self.decisions)
        try:
            if not any(frame.values.get(source) is MISSING for source in node.all_input_nodes):
                return self._import_node(frame, node)
            if isinstance(target, OpOverload) and not _is_built_in(node):
                likely = self._choices(target, _has_complex_example(node))[0]
                self.decisions.append(Decision(target, likely, 0, origin))
            return MISSING
        except _ReportedError:
            pass
        except (DeclinedError, RefusedError) as error:
            self._report(node, origin, str(error), recorded)
        except InvalidIRError as error:
            if (message := rejected_dtypes(node)) is None:
                raise InvalidIRError(f"{origin}: {error}") from error
            reason = f"PyTorch does not run it on these dtypes either ({message}); cast its inputs"
            self._report(node, origin, reason, recorded)
        try:
            # Substitute zeros for the result, so that the problems of later nodes are found too.
            return map_leaves(
                lambda example: complex_values.zeros(frame.builder, frame.sizes.type(example)),
                _tensor_examples(node),
            )
        except RefusedError:
            return MISSING

    def _report(self, node: Node, origin: Origin, reason: str, recorded: int) -> None:
        """Records a problem. It replaces all decisions after the first `recorded`."""
        self.problems[node] = Problem(origin, reason)
        if isinstance(node.target, OpOverload):
            self.decisions[recorded:] = [Decision(node.target, None, 0, origin, reason)]

    def _import_node(self, frame: Frame, node: Node) -> Any:
        target = node.target
        if node.op == "get_attr":
            return self._attribute(frame, str(target))
        if target in _HINTS:
            return None
        if target in ASSERTIONS:
            return self._assert(frame, *node.args)
        if target is operator.getitem:
            item = operator.getitem(*frame.read(node.args))
            if isinstance(item, RuntimeNumber):
                frame.from_data.add(node)
            return item
        if is_number(node) and (number := self._number(frame, node)) is not None:
            return number
        if target in STAGED or (_is_higher_order(target) and operator_name(node) in HIGHER_ORDER):
            return self._control_flow(frame, node)
        if target is pullback:
            return self._pullback(frame, node)
        if (wrapped := wrapped_call(node)) is not None:
            # A Graph keeps its effects in order without a token.
            tokens = frame.read(wrapped.tokens)
            examples = node.meta["val"][len(tokens) :]
            used = range(len(leaves(examples)))
            return *tokens, *self._call(frame, node, wrapped.call, examples, used)
        if not isinstance(target, OpOverload):
            raise DeclinedError(_why_unsupported(operator_name(node)))
        if torch_compat.mutates(target):
            raise RefusedError("it changes a tensor in place; use the form that returns a new one")
        call, examples = BoundCall.bind(target, node.args, node.kwargs), node.meta.get("val")
        return self._call(frame, node, call, examples, frame.used_results(node))

    def _attribute(self, frame: Frame, name: str) -> Any:
        attribute = operator.attrgetter(name)(frame.module)
        if not isinstance(attribute, torch.Tensor):
            return attribute
        constant = frame.builder.constant(self._weights.weight("constant", attribute))
        return complex_values.loaded(frame.builder, constant, attribute.is_complex())

    def _control_flow(self, frame: Frame, node: Node) -> Any:
        is_staged, origin, logged = node.target in STAGED, frame.builder.origin, dict[Any, int]()

        def run(module: GraphModule, at: InsertionPoint, inputs: Sequence[Any]) -> Any:
            # A body may be imported twice, but its operators count once.
            del self.decisions[logged.setdefault(module, len(self.decisions)) :]
            body = Frame(module, at.sizes, at.builder, at.draws, frame.path, origin, outer=frame)
            results = self._import_graph(body, inputs)
            at.builder.origin = origin
            if any(result is MISSING for result in results):
                raise _ReportedError
            own = {x for each in at.builder.nodes for x in each.op.defined_sizes}
            is_inner = at.builder is not frame.builder
            if is_inner and not is_staged and not own.isdisjoint(_symbols_of(results)):
                raise RefusedError(
                    "the size of a result depends on data inside it; pad that to a fixed size"
                )
            return results

        point, examples = (
            InsertionPoint(frame.builder, frame.draws, frame.sizes, run),
            node.meta["val"],
        )
        if is_staged:
            data_sizes.measure_numbers(frame, data_sizes.open_symbols(frame, examples))
            importer = import_branch if node.target is python_branch else import_loop
            results = importer(point, examples, *frame.read(node.args))
            data_sizes.adopt_sizes(frame, examples, results)
        else:
            results = HIGHER_ORDER[operator_name(node)](point, *frame.read(node.args))
        return [
            _with_shape(frame.builder, result, frame.sizes.type(example))
            if isinstance(example, torch.Tensor)
            else result
            for result, example in zip(results, leaves(examples), strict=True)
        ]

    def _pullback(self, frame: Frame, node: Node) -> list[Any]:
        """Imports what autograd makes of a straight-line graph."""
        data_sizes.measure_numbers(frame, data_sizes.open_symbols(frame, node.meta["val"]))
        arguments = map_leaves(frame.read_as_size, node.args)
        operands = [x for x in leaves(arguments) if tracing.is_operand(x)]

        def run(*fakes: Any) -> list[torch.Tensor]:
            remaining = iter(fakes)
            filled = map_leaves(
                lambda x: next(remaining) if tracing.is_operand(x) else x, arguments
            )
            return pullback(*filled)

        with torch_compat.without_faulty_rules():
            trace = self._tracer.trace_function(run, operands)
        inner = Frame(trace.module, trace.sizes, frame.builder, frame.draws, frame.path)
        inner.caller = frame.builder.origin
        results = self._import_trace(inner, trace, operands)
        if any(result is MISSING for result in results):
            raise _ReportedError
        pairs = zip(results, node.meta["val"], strict=True)
        return [_with_shape(frame.builder, x, frame.sizes.type(like)) for x, like in pairs]

    def _import_trace(
        self,
        frame: Frame,
        trace: tracing.Trace,
        operands: Sequence[Any],
        used: Collection[int] | None = None,
    ) -> list[Any]:
        for condition in trace.conditions:
            frame.builder.demand(condition.margin, condition.text)
        results = self._import_graph(frame, operands, used)
        for claim in trace.claims_on_data:
            if all(map(frame.sizes.knows, claim.free_symbols)):
                condition = frame.sizes.condition(claim)
                frame.builder.demand(condition.margin, condition.text)
        return results

    def _assert(self, frame: Frame, claim: Any, message: Any = "an assertion failed") -> None:
        if isinstance(claim, Node) and is_number(claim) and claim not in frame.from_data:
            try:
                condition = frame.sizes.condition(torch_compat.expression(claim.meta["val"]))
                is_measured = sizes.from_data(condition.margin)
                if is_measured or frame.path or sizes.at_most(0, condition.margin):
                    return frame.builder.demand(condition.margin, condition.text)
                if not frame.outer:  # In a body, it only has to hold if that runs.
                    if self.assumptions is not None:
                        return self.assumptions.append(condition)
                    return frame.builder.demand(condition.margin, condition.text)
            except NotASizeError:
                pass
        truth = arithmetic.in_memory(frame.builder, frame.read(claim))
        frame.builder.emit(Check(message), frame.builder.cast(truth, DType.bool))
        return None

    def _number(self, frame: Frame, node: Node) -> Any:
        example = node.meta["val"]
        is_tagged = _tagged(node.target, torch.Tag.data_dependent_output)
        reads_data = is_tagged or node.target is aten.item.default
        if reads_data or not frame.from_data.isdisjoint(node.all_input_nodes):
            frame.from_data.add(node)
        else:
            if not isinstance(example, torch_compat.Symbolic):
                return example
            if isinstance(example, torch.SymInt):
                try:
                    return frame.sizes.size(example)
                except NotASizeError:
                    pass
        compute = arithmetic.ARITHMETIC.get(node.target)
        if compute is None or (node.target is round and len(node.args) > 1):
            return None
        return RuntimeNumber(compute(frame.builder, *frame.read(node.args)))

    def _choices(self, target: OpOverload, is_complex: bool) -> Sequence[Lowering | Rule]:
        usual = self._chooser.choices
        choices = complex_rules.choices(target, usual) if is_complex else usual(target)
        if not choices:
            is_random = _tagged(target, torch.Tag.nondeterministic_seeded)
            raise DeclinedError(_why_unsupported(str(target), is_random))
        return choices

    def _call(
        self, frame: Frame, node: Node, bound: BoundCall, examples: Any, used: Collection[int]
    ) -> Any:
        if self.measures_results and (unknown := data_sizes.open_symbols(frame, leaves(examples))):
            data_sizes.measure_numbers(frame, unknown)
        types = tuple(self._type_so_far(frame, example) for example in leaves(examples))
        results: Sequence[Any]
        is_empty = all(type and 0 in type.shape for type in types)
        if is_empty and node.target is bound.operator and not _has_effect(node):
            results = [complex_values.zeros(frame.builder, type) for type in types if type]
        else:
            is_on_cpu = all(x.is_cpu for x in leaves(examples) if isinstance(x, torch.Tensor))
            try:
                results = self._first_accepted(frame, bound, leaves(examples), types, used)
            except _MismatchError as error:
                if is_on_cpu:
                    raise
                raise RefusedError(f"its results differ from those on the CPU: {error}") from None
        remaining = iter(results)
        return map_leaves(lambda _: next(remaining), examples)

    def _type_so_far(self, frame: Frame, example: Any) -> TensorType | None:
        """A result's type; None if it is no tensor, or if the lowering has to measure its size."""
        is_open = self.measures_results and data_sizes.open_symbols(frame, [example])
        return frame.sizes.type(example) if torch.is_tensor(example) and not is_open else None

    def _first_accepted(
        self,
        frame: Frame,
        bound: BoundCall,
        examples: Sequence[Any],
        types: tuple[TensorType | None, ...],
        used: Collection[int],
    ) -> list[Any]:
        """Tries each choice in turn. One that declines has all that it emitted rolled back."""
        builder, call = frame.builder, bound.map(frame.read)
        # The trace may also have found a number to equal another size, which an assertion checks.
        is_measured = any(type and any(map(sizes.from_data, type.shape)) for type in types)
        if is_measured or call.has_runtime_shape:
            call = bound.map(frame.read_as_size)
        is_open = any(torch.is_tensor(x) and not t for x, t in zip(examples, types, strict=True))
        context = Context(
            builder,
            call.operator,
            types,
            lambda position: frame.layout(bound.arguments[position]),
            lambda position: frame.base_layout(bound.arguments[position]),
            frame.draws.bits,
            [at for at in range(len(types)) if at not in used],
        )
        involved = (*leaves(call.arguments), *types)
        is_complex = any(isinstance(x, Complex | ComplexType | complex) for x in involved)
        logs: list[list[Any]] = [builder.nodes, builder.conditions, self.decisions]
        lengths, reasons = list(map(len, logs)), []
        for choice in self._choices(call.operator, is_complex):
            self.decisions.append(Decision(call.operator, choice, len(frame.path), builder.origin))
            try:
                if isinstance(choice, Rule):
                    results = self._decompose(frame, choice, call, used)
                else:
                    results = leaves(call.for_lowering(choice).apply(choice, context))
                if not is_open:
                    return _checked_results(builder, choice, call, results or [None], types, used)
                data_sizes.adopt_sizes(frame, examples, results)
                found = [self._type_so_far(frame, example) for example in examples]
                if any(torch.is_tensor(examples[at]) and not found[at] for at in used):
                    raise RefusedError("a size of its result depends on the data; use a fixed one")
                return _checked_results(builder, choice, call, results, found, used)
            except DeclinedError as declined:
                for items, length in zip(logs, lengths, strict=True):
                    del items[length:]
                reasons.append(str(declined))
        raise DeclinedError(
            next(filter(None, reasons), "it is not supported with these arguments; use others")
        )

    def _decompose(
        self, frame: Frame, rule: Rule, call: BoundCall, used: Collection[int]
    ) -> list[Any]:
        step = rule, tracing.signature(call)
        calls = [earlier for _, earlier in frame.path]
        if (start := cycle_start(calls, step[1])) is not None:
            cycle = (*frame.path[start:], step)
            path = " -> ".join(str(each.operator) for _, each in cycle)
            # PyTorch's rules may be mutually recursive. Declining lets a lowering end the cycle.
            error = RefusedError if any(x.source == "user" for x, _ in cycle) else DeclinedError
            raise error(f"its decompositions form a cycle: {path}; change one of them")
        trace = self._tracer.trace(rule, call)
        rule.check_calls(call.operator, trace.module)
        # Each import of the trace measures its sizes from data anew.
        table = trace.sizes.copy()
        inner = Frame(trace.module, table, frame.builder, frame.draws, (*frame.path, step))
        try:
            return self._import_trace(inner, trace, tracing.operands(call), used)
        except DeclinedError as declined:
            if rule.source != "user":
                raise
            raise RefusedError(
                f"the decomposition at {rule.place} uses what Ingot cannot compile: {declined}"
            ) from None


def _checked_results(
    builder: Builder,
    choice: Lowering | Rule,
    call: BoundCall,
    results: Sequence[Any],
    types: Sequence[TensorType | None],
    used: Collection[int],
) -> list[Any]:
    """Checks the used results against PyTorch's types, and gives them exactly those types."""

    def check(holds: bool, given: object, wanted: object) -> None:
        if not holds and isinstance(choice, Rule) and choice.source == "user":
            raise RefusedError(f"its decomposition gave {given} in place of {wanted}; mend it")
        if not holds:
            raise _MismatchError(f"{call.operator} gave {given} in place of {wanted}")

    def check_one(result: Any, type: TensorType | None) -> Any:
        if type is None:
            return result
        if 0 in type.shape and len(types) > 1:  # An auxiliary result, unused on this device.
            return complex_values.zeros(builder, type)
        if isinstance(result, DeclinedError):
            raise result
        if result is None:
            raise DeclinedError("one of its results is not supported; leave that one unused")
        given = result.type if isinstance(result, Value | Complex) else result
        check(given.__class__ is type.__class__ and may_equal(given, type), given, type)
        return _with_shape(builder, result, type)

    check(len(results) == len(types), f"{len(results)} results", len(types))
    pairs = enumerate(zip(results, types, strict=True))
    return [check_one(result, type) if at in used else None for at, (result, type) in pairs]


def _with_shape(builder: Builder, result: Any, type: TensorType) -> Any:
    """Gives a tensor the shape of `type`, whose sizes are other expressions for its own."""
    if isinstance(result, Complex):
        return result.map(lambda part: _with_shape(builder, part, type))
    for size, wanted in zip(result.shape, type.shape, strict=True):
        builder.demand_equal(size, wanted)
    if result.shape == type.shape:
        return result
    return builder.view(result, type.shape, indexing.axes(type.shape))


def _symbols_of(results: Sequence[Any]) -> set[Symbol]:
    shapes = (x.type.shape for x in results if isinstance(x, Value | Complex))
    return {symbol for shape in shapes for size in shape for symbol in sizes.symbols(size)}


def _is_known_size(frame: Frame, node: Node) -> bool:
    """Whether a node only reads a size that is already known, and so needs no elements."""
    try:
        return node.target is aten.sym_size.int and frame.sizes.size(node.meta["val"]) is not None
    except NotASizeError:
        return False


def _has_complex_example(node: Node) -> bool:
    examples = leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return any(isinstance(example, torch.Tensor) and example.is_complex() for example in examples)


def _is_higher_order(target: object) -> bool:
    return getattr(target, "namespace", None) == "higher_order"


def _tensor_examples(node: Node) -> Any:
    examples = node.meta.get("val")
    if not all(isinstance(example, torch.Tensor) for example in leaves(examples)):
        raise RefusedError
    return examples


def _tagged(target: object, tag: torch.Tag) -> bool:
    return isinstance(target, OpOverload) and tag in target.tags


def _is_built_in(node: Node) -> bool:
    return node.target in _HINTS or node.target in ASSERTIONS or is_number(node)


def _has_effect(node: Node) -> bool:
    """Whether a node must be kept even if unused: it mutates, or it returns nothing."""
    target = node.target
    if target in STAGED or _is_higher_order(target):
        bodies = (x for x in node.all_input_nodes if x.op == "get_attr")
        graphs = (operator.attrgetter(str(x.target))(node.graph.owning_module) for x in bodies)
        inner = (x for body in graphs if isinstance(body, GraphModule) for x in body.graph.nodes)
        return any(_has_effect(each) and each.target not in _HINTS for each in inner)
    if not isinstance(target, OpOverload):
        return False
    return torch_compat.mutates(target) or torch_compat.returns_nothing(target)


def _why_unsupported(name: str, random: bool = False) -> str:
    if random:
        return f"{name} draws random numbers; call eval() on the model, or pass them as an input"
    is_custom = name.count(".") == 2 and not name.startswith(("aten.", "prims."))
    remedy = ", or implement it in an ingot.Library" if is_custom else ""
    return f"there is no lowering or decomposition of {name}; write it with other operators{remedy}"
