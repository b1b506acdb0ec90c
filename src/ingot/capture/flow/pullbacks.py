"""Reverse-mode differentiation of graphs that have staged branches and loops.

The pullback of a branch is a branch. That of a loop runs it again to record what each round starts
with, and then goes through those in reverse. What is left are pullbacks of straight-line graphs,
which the importer traces with PyTorch's autograd.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot.capture.exported import example_of
from ingot.capture.flow.derivatives import is_inexact
from ingot.capture.flow.graph_writer import GraphWriter
from ingot.errors import UnsupportedError
from ingot.lower.arguments import leaves
from ingot.lower.origins import origin_of
from ingot.lower.staged import STAGED, pullback, python_branch, python_loop

aten = torch.ops.aten


def pullback_of(
    out: GraphWriter,
    module: GraphModule,
    operands: Sequence[Any],
    wanted: Sequence[int],
    cotangents: Mapping[int, Node],
) -> list[Node]:
    """Adds the gradients of the `wanted` operands. `cotangents` are by the module's results."""
    if random := next((x for x in module.graph.nodes if torch_compat.draws(x.target)), None):
        raise _refusal(random, "draws random numbers", "draw them before it")
    if not (cotangents and wanted):
        return [out.call(aten.zeros_like.default, operands[at]) for at in wanted]
    if not any(x.target in STAGED for x in module.graph.nodes):
        arguments = module, operands, wanted, list(cotangents), list(cotangents.values())
        return out.nested(pullback, arguments, [out.like(operands[at]) for at in wanted])
    # Each wanted operand gets a node of its own, in case it is also another operand.
    given = [
        out.call(aten.alias.default, x) if at in wanted else x for at, x in enumerate(operands)
    ]
    nodes, results = out.inline(module, given)
    sweep = _ReverseSweep(out, nodes, [given[at] for at in wanted])
    for position, cotangent in cotangents.items():
        sweep.add(results[position], out.call_fitted(cotangent, results[position]))
    return sweep.run()


class _ReverseSweep:
    def __init__(self, out: GraphWriter, nodes: Sequence[Node], wanted: Sequence[Node]) -> None:
        self._out, self._nodes, self._wanted = out, nodes, wanted
        self._active = set(wanted)
        for node in nodes:
            is_reached = not self._active.isdisjoint(node.all_input_nodes)
            if is_reached and any(map(is_inexact, leaves(example_of(node)))):
                self._active.add(node)
        self._gradients: dict[Node, dict[int, Node]] = {}
        """For each node, by its results."""

    def add(self, node: Node, gradient: Node) -> None:
        if node not in self._active:
            return
        source: Any = node.args if node.target is operator.getitem else (node, 0)
        known, position = self._gradients.setdefault(source[0], {}), source[1]
        earlier = known.get(position)
        known[position] = (
            self._out.call(aten.add.Tensor, earlier, gradient) if earlier else gradient
        )

    def run(self) -> list[Node]:
        for node in reversed(self._nodes):
            if cotangents := self._gradients.pop(node, None):
                for source, gradient in _through(self._out, node, self._active, cotangents):
                    self.add(source, gradient)
        return [
            self._gradients.get(x, {}).get(0) or self._out.call(aten.zeros_like.default, x)
            for x in self._wanted
        ]


def _through(
    out: GraphWriter, node: Node, active: set[Node], cotangents: Mapping[int, Node]
) -> list[tuple[Node, Node]]:
    """Adds the gradients of one node's `active` operands. An operand may get several."""
    if node.target is python_branch:
        return _through_branch(out, node, active, cotangents)
    if node.target is python_loop:
        return _LoopPullback(out, node, active).gradients(cotangents)
    module, operands = out.extracted(node)
    wanted = [at for at, x in enumerate(operands) if x in active and is_inexact(example_of(x))]
    gradients = pullback_of(out, module, operands, wanted, cotangents)
    return list(zip((operands[at] for at in wanted), gradients, strict=True))


def _through_branch(
    out: GraphWriter, node: Node, active: set[Node], cotangents: Mapping[int, Node]
) -> list[tuple[Node, Node]]:
    condition, then, otherwise, operands, by_size = out.arguments(node)
    wanted = [at for at, x in enumerate(operands) if x in active and is_inexact(example_of(x))]
    given = [*operands, *cotangents.values()]

    def arm(module: GraphModule) -> GraphModule:
        inner = out.body(given)
        own, vectors = inner.params[: len(operands)], inner.params[len(operands) :]
        by_result = dict(zip(cotangents, vectors, strict=True))
        return inner.finish(pullback_of(inner, module, own, wanted, by_result))

    arguments = condition, arm(then), arm(otherwise), given, by_size
    gradients = out.nested(python_branch, arguments, [out.like(operands[at]) for at in wanted])
    return list(zip((operands[at] for at in wanted), gradients, strict=True))


class _LoopPullback:
    def __init__(self, out: GraphWriter, node: Node, active: set[Node]) -> None:
        self._out, self._node = out, node
        self._body, self._initial, self._operands, self._count, self._stops, self._lists = (
            out.arguments(node)
        )
        self._carried = [at for at in range(len(self._initial)) if at not in self._lists]
        self._inexact = [at for at in self._carried if is_inexact(example_of(self._initial[at]))]
        self._wanted = [
            at for at, x in enumerate(self._operands) if x in active and is_inexact(example_of(x))
        ]
        self._params = self._body.graph.find_nodes(op="placeholder")
        results = self._body.graph.output_node().args[0]
        self._rows = {at: example_of(results[at]).shape[0] for at in self._lists}
        known = {x for each in node.all_input_nodes for x in _symbols(example_of(each))}
        varies = _symbols([example_of(self._params[1 + at]) for at in self._carried]) - known
        is_read = any(self._params[1 + at].users for at in self._lists)
        if varies or is_read or _symbols(list(self._rows.values())):
            raise _refusal(node, "changes a size from round to round", "pad it to one size")

    def gradients(self, cotangents: Mapping[int, Node]) -> list[tuple[Node, Node]]:
        out, initial = self._out, self._initial
        tapes, rounds = self._recorded()
        lists = {at: x for at, x in cotangents.items() if at in self._lists}
        sources = [
            *(initial[at] for at in self._inexact),
            *(self._operands[x] for x in self._wanted),
        ]
        start = [out.call(aten.zeros_like.default, x) for x in sources]
        start[: len(self._inexact)] = map(cotangents.get, self._inexact, start)
        found, stacks = [], []
        for at, cotangent in lists.items():
            before, rows = out.size(initial[at], 0), self._rows[at]
            places = out.call(aten.arange.default, before, dtype=torch.int64, device="cpu")
            found.append((initial[at], out.call(aten.index_select.default, cotangent, 0, places)))
            stacks.append((cotangent, before, rows))
        constants = [rounds, *initial, *self._operands, *tapes, *leaves(stacks)]
        inner = out.body([self._params[0], *start, *constants])
        body = inner.finish(self._reverse_round(inner, len(start), list(lists)))
        arguments = body, start, constants, rounds, False, ()
        final = out.nested(python_loop, arguments, list(map(out.like, sources)))
        return [*zip(sources, final, strict=True), *found]

    def _recorded(self) -> tuple[list[Node], Any]:
        """Runs the loop again. Returns a stack for each carried value, and the number of rounds."""
        out = self._out
        stacked = [out.call(aten.unsqueeze.default, self._initial[at], 0) for at in self._carried]
        empty = [out.call(aten.slice.Tensor, x, 0, 0, 0) for x in stacked]
        so_far, rounds = out.new_size(), out.new_size()
        if self._count is not None and not self._stops:
            rounds = torch_compat.sym_max(example_of(self._count), 0)
        kept = [self._params[1 + at] for at in self._carried]
        tapes = [out.stack_of(x, so_far) for x in kept]
        inner = out.body([self._params[0], *kept, *tapes, *self._initial, *self._operands])
        number, *params = inner.params
        values, rest = params[: len(kept)], params[2 * len(kept) :]
        _, results = inner.inline(self._body, self._round_inputs(number, values, rest))
        rows = [inner.call(aten.unsqueeze.default, x, 0) for x in values]
        body = inner.finish([*(results[at] for at in self._carried), *rows])
        initial = [*(self._initial[at] for at in self._carried), *empty]
        appended = list(range(len(kept), 2 * len(kept)))
        constants = [*self._initial, *self._operands]
        arguments = body, initial, constants, self._count, self._stops, appended
        examples = [*map(out.like, kept), *(out.stack_of(x, rounds) for x in kept)]
        recorded = out.nested(python_loop, arguments, examples)[len(kept) :]
        return recorded, out.size(recorded[0], 0) if recorded else self._count

    def _round_inputs(self, number: Node, values: Sequence[Node], rest: Sequence[Any]) -> list[Any]:
        """`rest` has the loop's initial values, which stand in for its lists, and its operands."""
        carried = dict(zip(self._carried, values, strict=True))
        return [number, *(carried.get(at, x) for at, x in enumerate(rest))]

    def _reverse_round(self, out: GraphWriter, carried: int, lists: Sequence[int]) -> list[Node]:
        params = iter(out.params)

        def take(count: int) -> list[Node]:
            return list(itertools.islice(params, count))

        (counter,), vectors = take(1), take(len(self._inexact))
        sums, (rounds,) = take(carried - len(vectors)), take(1)
        rest, tapes = take(len(self._initial) + len(self._operands)), take(len(self._carried))
        number = out.call(aten.add.Tensor, out.call(aten.rsub.Scalar, counter, -1), rounds)
        index = out.call(aten.unsqueeze.default, number, 0)
        rows = (out.call(aten.index_select.default, x, 0, index) for x in tapes)
        values = [out.call(aten.select.int, x, 0, 0) for x in rows]
        cotangents = dict(zip(self._inexact, vectors, strict=True))
        for at in lists:
            whole, before, added = take(3)
            first = out.call(aten.add.Tensor, out.call(aten.mul.Tensor, number, added), before)
            places = out.call(aten.arange.default, added, dtype=torch.int64, device="cpu")
            places = out.call(aten.add.Tensor, places, first)
            cotangents[at] = out.call(aten.index_select.default, whole, 0, places)
        wanted = [1 + at for at in self._inexact]
        wanted += (1 + len(self._initial) + at for at in self._wanted)
        inputs = self._round_inputs(number, values, rest)
        found = pullback_of(out, self._body, inputs, wanted, cotangents)
        terms = zip(sums, found[len(vectors) :], strict=True)
        return [*found[: len(vectors)], *(out.call(aten.add.Tensor, *x) for x in terms)]


def _symbols(examples: Any) -> set[Any]:
    return {x for each in leaves(examples) for x in torch_compat.symbols_in(each)}


def _refusal(node: Node, action: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model {action} in a branch or loop on data that a gradient passes, at "
        f"{origin_of(node).line}; {remedy}"
    )
