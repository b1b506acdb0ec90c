"""Checks that a Program keeps the rules of the IR."""

from collections.abc import Iterable, Set

from ingot.ir import indexing, sizes
from ingot.ir.control import Loop, While
from ingot.ir.graph import Graph, InvalidIRError, Node, Value, require
from ingot.ir.measuring import Require
from ingot.ir.primitives import Indexed, Iota, View
from ingot.ir.program import Entry, Program
from ingot.ir.sizes import Size, Symbol
from ingot.ir.text import op_name


def verify_program(program: Program) -> None:
    for entry in program.entries:
        _verify_signature(entry)
        verify_graph(entry.graph, {binding.symbol for binding in entry.signature.bindings})


def verify_graph(graph: Graph, known: Set[Symbol], outer: Iterable[Value] = ()) -> None:
    """`known` holds the symbols that have values, and `outer` what the Graph may capture."""
    defined, known = {*outer, *graph.params}, set(known)
    for param in graph.params:
        _require_known(param.shape, known)
    for node in graph.nodes:
        try:
            require(defined.issuperset(node.reads), "it reads a value that is not yet defined")
            require(defined.isdisjoint(node.outputs), "it is defined twice")
            _verify_node(node, known)
        except InvalidIRError as error:
            raise InvalidIRError(f"{op_name(node.op)} from {node.origin}: {error}") from None
        defined.update(node.outputs)
        known.update(node.op.defined_sizes)
    require(defined.issuperset(graph.results), "a result is not defined")


def _verify_signature(entry: Entry) -> None:
    signature, graph = entry.signature, entry.graph
    inputs, outputs = len(signature.inputs), len(signature.outputs)
    state = [param.type for param in graph.params[inputs:]]
    require(state == [weight.type for weight in signature.state], "the state does not match")
    updated = [graph.params[position].type for position in signature.updated]
    require(updated == [x.type for x in graph.results[outputs:]], "an update changes its type")
    for binding in signature.bindings:
        size = graph.params[binding.input].shape[binding.axis]
        require(size == binding.scale * binding.symbol + binding.offset, "a binding is wrong")
    margins = (condition.margin for condition in signature.conditions)
    _require_known(margins, {binding.symbol for binding in signature.bindings})


def _verify_node(node: Node, known: Set[Symbol]) -> None:
    types = node.op.result_types(*(value.type for value in node.inputs))
    require(types == tuple(value.type for value in node.outputs), "its results have other types")
    for symbol in node.op.defined_sizes:
        assert symbol.bound is not None
        require(symbol not in known, "its size is defined twice")
        _require_known([symbol.bound], known)
    after = {*known, *node.op.defined_sizes} if node.op.defined_sizes else known
    for value in node.outputs:
        _require_known(value.shape, after)
        require(not any(sizes.at_most(size, -1) for size in value.shape), "a size is negative")
    match node.op:
        case View(shape, index):
            _require_known(index, {*known, *indexing.binding(shape, shape)})
            for at, size in zip(index, node.inputs[0].shape, strict=True):
                outside = sizes.at_most(at, -1) or sizes.at_most(size, at)
                is_read = outside and not any(sizes.at_most(length, 0) for length in shape)
                require(not is_read, f"the index {at} is outside an axis of size {size}")
        case Iota(type, formula):
            _require_known([formula], {*known, *indexing.binding(type.shape, type.shape)})
        case Indexed(picks):
            shape = node.inputs[1].shape
            formulas = (pick for pick in picks if pick is not None)
            _require_known(formulas, {*known, *indexing.binding(shape, shape)})
        case Require(margin):
            _require_known([margin], known)
        case Loop(counter, body):
            require(counter not in known, "its counter is in use")
            verify_graph(body, {*known, counter}, node.captures)
        case While(test, body):
            verify_graph(test, after, node.captures)
            verify_graph(body, after, node.captures)
        case op:
            for body in op.bodies:
                verify_graph(body, known, node.captures)


def _require_known(formulas: Iterable[Size], known: Set[Symbol]) -> None:
    for formula in formulas:
        if not sizes.symbols(formula) <= known:
            raise InvalidIRError(f"{formula} uses a symbol that has no value here")
