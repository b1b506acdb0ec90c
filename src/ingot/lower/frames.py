"""The state of one FX graph while it is imported."""

import contextlib
import itertools
import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot.ir.builder import Builder
from ingot.ir.graph import Origin, Value
from ingot.lower.arguments import BoundCall, leaves, map_leaves
from ingot.lower.draws import RandomStream
from ingot.lower.lowering import EagerLayout, RefusedError
from ingot.lower.rule import Rule
from ingot.lower.symbolic import NotASizeError, SizeTable

MISSING: Any = object()
"""The placeholder for the result of a node that could not be imported."""


@dataclass
class Frame:
    """The model's graph, a body of control flow, or the graph of the last rule in `path`."""

    module: GraphModule
    sizes: SizeTable
    builder: Builder
    draws: RandomStream
    path: tuple[tuple[Rule, BoundCall], ...] = ()
    caller: Origin | None = None
    """For a body of control flow, the origin of the node that owns it."""
    outer: "Frame | None" = None
    """For a body of control flow, the frame of the node that owns it."""
    values: dict[Node, Any] = field(default_factory=dict)
    live: set[Node] = field(default_factory=set)
    from_data: set[Node] = field(default_factory=set)
    """Numbers read from tensors. What the tracer assumed about them must be checked at run time."""

    def read(self, argument: Any) -> Any:
        return map_leaves(lambda x: self.values[x] if isinstance(x, Node) else x, argument)

    def read_as_size(self, argument: Any) -> Any:
        """Like `read`, but an integer from `item()` that has been measured comes as a size."""
        example = argument.meta.get("val") if isinstance(argument, Node) else None
        if isinstance(example, torch.SymInt):
            with contextlib.suppress(NotASizeError):
                return self.sizes.size(example)
        return self.read(argument)

    def layout(self, node: Node) -> EagerLayout:
        if not isinstance(self.values[node], Value):
            raise RefusedError("it addresses the memory of a complex tensor; call .clone() first")
        example = node.meta["val"]
        strides = self.sizes.shape(example.stride())
        return EagerLayout(self.values[node], strides, self.sizes.size(example.storage_offset()))

    def base_layout(self, node: Node) -> EagerLayout:
        while True:
            producer: Any = node.args[0] if node.target is operator.getitem else node
            if not torch_compat.returns_view(producer.target):
                return self.layout(node)
            node = producer.args[0]

    def used_results(self, node: Node) -> Collection[int]:
        """Positions among the leaves of a node's result, an item of which may be a list."""
        users = [user for user in node.users if user in self.live]
        if users and all(user.target is operator.getitem for user in users):
            numbers = itertools.count()
            positions = map_leaves(lambda _: next(numbers), node.meta["val"])
            return set(leaves([positions[user.args[1]] for user in users]))
        return range(len(leaves(node.meta.get("val"))))
