"""Partitions an ATen graph into segments for Ingot, with what it cannot compile in between.

Each node gets a level. The nodes of an odd level form a segment, and even levels stay *outside*, in
PyTorch. Views, numbers and constants are *free*: they are recomputed on whichever side needs them.
A result that is a view in eager is therefore a true view here, of the same base.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ingot import torch_compat
from ingot._jit.subgraphs import IS_HANDLE, OWNER, Subgraph
from ingot._jit.updates import updated_input
from ingot.ir import sizes
from ingot.ir.sizes import LARGEST_SIZE, Size, Symbol
from ingot.lower.arguments import is_number, leaves
from ingot.lower.lowering import RefusedError
from ingot.lower.objects import custom_object
from ingot.lower.symbolic import SizeTable

aten = torch.ops.aten

_ASSERTIONS = {
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}
_CPU = torch.device("cpu")
_FAKE_HANDLE = torch.empty((), dtype=torch.uint64, device=_CPU)


def is_free(node: Node) -> bool:
    """Whether a node computes no elements of a tensor."""
    if node.target is operator.getitem:
        source = node.all_input_nodes[0]
        return source.op == "call_function" and is_free(source)
    if node.op == "get_attr" or torch_compat.returns_view(node.target):
        return True
    reads_elements = any(isinstance(x.meta.get("val"), torch.Tensor) for x in node.all_input_nodes)
    is_query = node.target is aten._local_scalar_dense.default or "sym_" in str(node.target)
    return node.target in _ASSERTIONS or (is_number(node) and (is_query or not reads_elements))


def tensors_of(nodes: Iterable[Node]) -> list[torch.Tensor]:
    examples = leaves([node.meta.get("val") for node in nodes])
    return [example for example in examples if isinstance(example, torch.Tensor)]


def device_of(node: Node) -> torch.device:
    """Returns the device of a node's result, or else of an operand."""
    return next((x.device for x in tensors_of([node, *node.all_input_nodes])), _CPU)


def _even_from(level: int) -> int:
    return level + level % 2


def _odd_from(level: int) -> int:
    return level | 1


def _is_object(node: Node) -> bool:
    if node.op == "get_attr":
        return bool(custom_object(operator.attrgetter(str(node.target))(node.graph.owning_module)))
    return bool(custom_object(node.meta.get("val")))


def _handle_of(value: Any) -> torch.Tensor:
    """Returns the tensor that passes a custom object to native code."""
    custom = custom_object(value)
    assert custom is not None
    vars(custom._handle)[OWNER] = weakref.ref(custom)
    return custom._handle


@dataclass(frozen=True)
class _SymbolSource:
    """Where to read a symbol's value: a node that is a number, or its `method` for an axis."""

    symbol: Symbol
    example: int
    node: Node
    method: Callable[..., int] | None = None
    axis: int = 0


@dataclass
class SegmentNodes:
    """The nodes of one segment."""

    device: torch.device
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[Node, None] = field(default_factory=dict)
    inputs: list[Node] = field(default_factory=list)
    symbols: dict[Symbol, _SymbolSource] = field(default_factory=dict)
    originals: dict[Node, Node] = field(default_factory=dict)
    """Maps each node of the subgraph to the node that it is a copy of."""


class Partition:
    def __init__(self, module: GraphModule, excluded: Collection[Node]) -> None:
        self.parts: dict[int, SegmentNodes] = {}
        """The segments, by level."""
        self.unsized: dict[Node, str] = {}
        """The nodes that stay in PyTorch since a segment could not know their sizes, and why."""
        self._module, self._table = module, SizeTable()
        self._is_on_gpu = any(not x.is_cpu for x in tensors_of(module.graph.nodes))
        self._sources: dict[Any, _SymbolSource] = {}
        self._levels: dict[Node, int] = {}
        self._free: set[Node] = set()
        self._formulas: dict[Node, Size] = {}
        """The integer nodes that are formulas of known symbols."""
        self._outside: list[Node] = []
        for node in module.graph.nodes:
            self._place(node, excluded)
        self._needed_outside: set[Node] = set()
        self._mark_needed_outside([*self._outside, module.graph.output_node()])

    def _place(self, node: Node, excluded: Collection[Node]) -> None:
        """Gives a node the lowest level of its kind at which its operands and sizes exist."""
        sources = self._sources_of(node)
        if node.op != "placeholder" and isinstance(node.meta.get("val"), torch.SymInt):
            with contextlib.suppress(RefusedError):
                self._formulas[node] = self._table.size(node.meta["val"])
        needs = [*self._operands(node), *(source.node for source in sources)]
        level = max((self._levels[x] for x in needs), default=0)
        producer = node.all_input_nodes[0] if node.target is operator.getitem else node
        stays = producer in excluded or (producer is not node and self._is_outside(producer))
        if not stays and node.op == "call_function" and (why := self._why_unsized(node)):
            stays = True
            if not is_free(node):
                self.unsized[node] = why
        if node.op == "placeholder" or _is_object(node) or (stays and node not in self._formulas):
            # PyTorch's operators keep their order, since they may have effects.
            latest = self._levels[self._outside[-1]] if self._outside else 0
            level = max(_even_from(level), 0 if node.op == "placeholder" else latest)
            self._outside.append(node)
            self._learn_symbols(node)
        elif node.target is aten._assert_scalar.default:  # It has no users, but must run.
            level = _even_from(level)
            self._outside.append(node)
        elif node in self._formulas or is_free(node):
            self._free.add(node)
        elif node.op != "output":
            level, device = _odd_from(level), device_of(producer)
            while self.parts.setdefault(level, SegmentNodes(device)).device != device:
                level += 2
            self.parts[level].nodes.append(node)
        self._levels[node] = level

    def _why_unsized(self, node: Node) -> str | None:
        """Returns why an operand's sizes cannot be expressed in known symbols, if so.

        A backward pass may get a tensor of `n + 6` rows, and nothing that gives `n` from data.
        """
        if node.target is operator.getitem or node in self._formulas:
            return None
        given = (x for x in node.all_input_nodes if self._is_outside(x))
        try:
            for example in tensors_of(given):
                if example.layout is torch.strided and not example.is_nested:
                    self._table.shape((*example.shape, *example.stride()))
        except RefusedError as error:
            return str(error)
        return None

    def _operands(self, node: Node) -> list[Node]:
        """A formula has none, since it is evaluated from the symbols."""
        return [] if node in self._formulas else node.all_input_nodes

    def _is_in_segment(self, node: Node) -> bool:
        return self._levels[node] % 2 == 1

    def _is_outside(self, node: Node) -> bool:
        return node not in self._free and not self._is_in_segment(node)

    def _sources_of(self, node: Node) -> list[_SymbolSource]:
        examples = leaves(node.meta.get("val"))
        found = (x for example in examples for x in torch_compat.symbols_in(example))
        return [self._sources[symbol] for symbol in found if symbol in self._sources]

    def _learn_symbols(self, node: Node) -> None:
        """Makes an outside node the source of each new symbol that is one of its sizes."""
        example = node.meta.get("val")
        found: list[tuple[Any, Any, int]] = [(example, None, 0)]
        if isinstance(example, torch.Tensor) and example.layout is torch.strided:
            found = [(x, torch.Tensor.size, axis) for axis, x in enumerate(example.shape)]
            found += [(x, torch.Tensor.stride, axis) for axis, x in enumerate(example.stride())]
        for size, method, axis in found:
            formula = torch_compat.expression(size) if isinstance(size, torch.SymInt) else None
            if formula is not None and formula.is_Symbol and formula not in self._sources:
                low, high = torch_compat.size_range(size)
                low = max(low, 0 if method else -LARGEST_SIZE)
                bounds = int(low), int(min(high, LARGEST_SIZE))
                hint = torch_compat.example_size(size)
                # What a GPU should fuse depends on the order of magnitude.
                likely = 1 << hint.bit_length() if hint and self._is_on_gpu else None
                symbol = Symbol(f"size{len(self._sources)}", *bounds, likely=likely)
                value = sizes.typical(symbol) if hint is None else hint
                self._sources[formula] = _SymbolSource(symbol, value, node, method, axis)
                self._table.define(formula, symbol)

    def _mark_needed_outside(self, users: Sequence[Node]) -> None:
        """Finds the free nodes that these users need, and the segment outputs behind those."""
        pending = [x for user in users for x in user.all_input_nodes]
        while pending:
            node = pending.pop()
            if node in self._free and node not in self._needed_outside:
                self._needed_outside.add(node)
                pending += self._operands(node)
            elif node not in self._free and self._is_in_segment(node):
                self.parts[self._levels[node]].outputs[node] = None

    def subgraphs(self) -> dict[int, Subgraph]:
        """Extracts the segments, last first, since later ones add outputs to earlier ones."""
        return {level: self._subgraph(level) for level in sorted(self.parts, reverse=True)}

    def _subgraph(self, level: int) -> Subgraph:
        part = self.parts[level]
        members, pending = set(part.nodes), list(part.nodes)
        while pending:
            node = pending.pop()
            for operand in self._operands(node):
                if operand not in members:
                    members.add(operand)
                    if operand in self._free:
                        pending.append(operand)
        graph, copies = Graph(), dict[Node, Node]()
        for node in (x for x in self._module.graph.nodes if x in members):
            part.symbols.update((source.symbol, source) for source in self._sources_of(node))
            if self._is_size(node):
                # The importer reads the size from `meta`, and ignores the argument.
                copies[node] = graph.call_function(torch.sym_int, (0,))
            elif node in self._free or self._levels[node] == level:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            else:
                with graph.inserting_before(next(iter(graph.nodes), None)):
                    copies[node] = graph.placeholder(node.name)
                part.inputs.insert(0, node)
                if self._is_in_segment(node):
                    self.parts[self._levels[node]].outputs[node] = None
            handle = {"val": _FAKE_HANDLE, IS_HANDLE: True}
            copies[node].meta = handle if _is_object(node) else node.meta
        part.originals = {copy: node for node, copy in copies.items()}
        graph.output([copies[node] for node in part.outputs])
        examples = {symbol: source.example for symbol, source in part.symbols.items()}
        direct = all(node.op == "placeholder" for node in part.inputs)
        module, updates = GraphModule(self._module, graph), self._updates(part)
        return Subgraph(module, self._table, examples, direct, part.device, updates=updates)

    def _updates(self, part: SegmentNodes) -> dict[int, int]:
        """An input can be overwritten if nothing but this segment reads it."""
        if len(self.parts) > 1 or part.device != _CPU:
            return {}
        outside = (x for x in (*self._outside, *self._needed_outside) if x.op != "placeholder")
        read = {
            x for node in (*outside, self._module.graph.output_node()) for x in self._operands(node)
        }
        inputs = {x.name: at for at, x in enumerate(part.inputs) if x not in read}
        named = enumerate(map(updated_input, part.outputs))
        return {at: inputs[name] for at, name in named if name in inputs}

    def _is_size(self, node: Node) -> bool:
        example = node.meta.get("val")
        if node in self._formulas:
            return True
        if not isinstance(example, torch.SymInt):
            return False
        known = all(symbol in self._sources for symbol in torch_compat.symbols_in(example))
        return known and node not in self._free

    def stitched(self, calls: Mapping[int, Callable[..., Any]]) -> Callable[..., Any]:
        """Returns the graph as a function. `calls[level](*sizes)(*tensors)` runs a segment."""
        graph, copies = Graph(), dict[Node, Node]()

        @functools.cache
        def value_of(source: _SymbolSource) -> Node:
            if source.method is None:
                return copies[source.node]
            return graph.call_method(source.method.__name__, (copies[source.node], source.axis))

        def argument(node: Node) -> Node:
            if _is_object(node):
                return graph.call_function(_handle_of, (copies[node],))
            if not is_number(node):
                return copies[node]
            dtype = torch_compat.number_dtype(node.meta["val"])
            options: dict[str, Any] = {"dtype": dtype, "device": "cpu"}
            return graph.call_function(torch.full, ((), copies[node]), options)

        def add_segment(level: int) -> None:
            part = self.parts[level]
            if part.symbols:
                find = _named(calls[level], "segment_for_sizes")
                call = graph.call_function(find, tuple(map(value_of, part.symbols.values())))
                results = graph.call_function(operator.call, (call, *map(argument, part.inputs)))
            else:
                run = _named(calls[level](), "segment")
                results = graph.call_function(run, tuple(map(argument, part.inputs)))
            for position, node in enumerate(part.outputs):
                copies[node] = graph.call_function(operator.getitem, (results, position))
                if is_number(node):
                    copies[node] = graph.call_method("item", (copies[node],))

        waiting = sorted(self.parts, reverse=True)
        outside = {*self._outside, *self._needed_outside}
        nodes = [node for node in self._module.graph.nodes if node in outside]
        for node in sorted(nodes, key=lambda x: (x.op != "placeholder", self._levels[x])):
            while waiting and waiting[-1] <= self._levels[node]:
                add_segment(waiting.pop())
            if node in self._formulas:
                used = {source.symbol: source for source in self._sources_of(node)}
                formula = _evaluator(self._formulas[node], tuple(used))
                copies[node] = graph.call_function(formula, tuple(map(value_of, used.values())))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        for level in reversed(waiting):
            add_segment(level)
        graph.node_copy(self._module.graph.output_node(), copies.__getitem__)
        forward: Callable[..., Any] = GraphModule(self._module, graph).forward
        return forward


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Gives a callable a name, which FX needs to generate a call of it."""
    named: Any = functools.partial(function)
    named.__name__ = named.__qualname__ = name
    named.__module__ = __name__
    result: Callable[..., Any] = named
    return result


def _evaluator(formula: Size, symbols: Sequence[Symbol]) -> Callable[..., int]:
    def size(*values: int) -> int:
        return int(sizes.evaluate(formula, dict(zip(symbols, values, strict=True)).__getitem__))

    return size
