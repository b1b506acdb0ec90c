"""Adds nodes to an FX graph, each with the fake tensor that the importer needs."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ingot import torch_compat
from ingot.capture.exported import example_of
from ingot.lower.arguments import leaves

aten = torch.ops.aten


class GraphWriter:
    def __init__(self, root: torch.nn.Module, graph: Graph, cause: Node, fake: Tensor) -> None:
        """`root` holds the graph's attributes. New nodes get the source line of `cause`, and
        examples of the same mode as `fake`.
        """
        self._root, self._graph, self._cause, self._fake = root, graph, cause, fake
        self._mode = torch_compat.fake_mode_of(fake)
        self.params: list[Node] = []

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self._mode, torch.no_grad():
            value = target(*map_arg(args, example_of), **map_arg(kwargs, example_of))
        return self._described(self._graph.call_function(target, args, kwargs), value)

    def call_fitted(self, tensor: Node, like: Node) -> Node:
        """Gives a tensor the sizes of another, which are other expressions for the same."""
        pairs = zip(example_of(tensor).shape, example_of(like).shape, strict=True)
        for axis, pair in enumerate(pairs):
            if operator.ne(*map(torch_compat.expression, pair)):
                size = self.size(like, axis)
                places = self.call(aten.arange.default, size, dtype=torch.int64, device="cpu")
                tensor = self.call(aten.index_select.default, tensor, axis, places)
        return tensor

    def size(self, tensor: Node, axis: int) -> Any:
        size = example_of(tensor).shape[axis]
        return size if isinstance(size, int) else self.call(aten.sym_size.int, tensor, axis)

    def new_size(self) -> Any:
        return torch_compat.new_data_size(self._mode)

    def like(self, node: Node) -> Tensor:
        return self._empty(example_of(node).shape, example_of(node))

    def row_of(self, node: Node) -> Tensor:
        return self._empty(example_of(node).shape[1:], example_of(node))

    def stack_of(self, node: Node, count: Any) -> Tensor:
        return self._empty((count, *example_of(node).shape), example_of(node))

    def nested(
        self, target: Any, arguments: Sequence[Any], results: Sequence[Tensor]
    ) -> list[Node]:
        """Adds a node that has graphs among its arguments, and returns its results."""
        args = tuple(self._attribute(x) if isinstance(x, GraphModule) else x for x in arguments)
        call = self._described(self._graph.call_function(target, args), list(results))
        return [self.call(operator.getitem, call, at) for at in range(len(results))]

    def arguments(self, node: Node) -> list[Any]:
        """Undoes `nested`."""
        return [self._held(x) if self._is_graph(x) else x for x in node.args]

    def body(self, like: Sequence[Any]) -> "GraphWriter":
        """Starts a graph whose parameters are like these nodes, examples or numbers."""
        inner = GraphWriter(torch.nn.Module(), Graph(), self._cause, self._fake)
        for at, value in enumerate(like):
            parameter = inner._graph.placeholder(f"parameter{at}")
            inner.params.append(inner._described(parameter, example_of(value)))
        return inner

    def finish(self, results: Sequence[Any]) -> GraphModule:
        self._graph.output(list(results))
        return GraphModule(self._root, self._graph)

    def inline(self, module: GraphModule, inputs: Sequence[Any]) -> tuple[list[Node], list[Any]]:
        """Copies a graph in. Returns its new nodes, and its results."""
        copies = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        own = [x for x in module.graph.nodes if x.op not in ("placeholder", "output")]
        for node in own:
            if node.op == "get_attr":
                held = operator.attrgetter(str(node.target))(module)
                copies[node] = self._described(self._attribute(held), example_of(node))
            else:
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
        results = map_arg(module.graph.output_node().args[0], copies.__getitem__)
        return [copies[x] for x in own], leaves(results)

    def extracted(self, node: Node) -> tuple[GraphModule, list[Node]]:
        """A graph of just one node, and its operands."""
        graphs = [x for x in node.all_input_nodes if self._is_graph(x)]
        operands = [x for x in node.all_input_nodes if x not in graphs]
        inner = self.body(operands)
        copies = dict(zip(operands, inner.params, strict=True))
        copies.update((x, inner._attribute(self._held(x))) for x in graphs)
        copy = inner._graph.node_copy(node, copies.__getitem__)
        if not isinstance(values := example_of(node), list | tuple):
            return inner.finish([copy]), operands
        items = [inner.call(operator.getitem, copy, at) for at in range(len(values))]
        return inner.finish(items), operands

    def _held(self, attribute: Any) -> Any:
        return operator.attrgetter(attribute.target)(self._root)

    def _is_graph(self, argument: object) -> bool:
        is_held = isinstance(argument, Node) and argument.op == "get_attr"
        return is_held and isinstance(self._held(argument), GraphModule)

    def _attribute(self, value: Any) -> Node:
        name = f"derived{len(dir(self._root))}"
        setattr(self._root, name, value)
        return self._graph.create_node("get_attr", name)

    def _described(self, node: Node, value: Any) -> Node:
        kept = {
            k: x for k, x in self._cause.meta.items() if k in ("stack_trace", "nn_module_stack")
        }
        node.meta = {**kept, "val": value}
        return node

    def _empty(self, shape: Sequence[Any], like: Tensor) -> Tensor:
        with self._mode:
            return torch.empty(shape, dtype=like.dtype, device=like.device)
