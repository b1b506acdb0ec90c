"""Replaces the markers that a backward pass leaves by the pullbacks that they stand for."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot.capture.exported import example_of
from ingot.capture.flow import markers
from ingot.capture.flow.derivatives import is_inexact
from ingot.capture.flow.graph_writer import GraphWriter
from ingot.capture.flow.pullbacks import pullback_of
from ingot.capture.flow.scoping import RegionTree
from ingot.errors import UnsupportedError
from ingot.lower.origins import origin_of
from ingot.lower.staged import python_loop

aten = torch.ops.aten


@dataclass(frozen=True)
class _Function:
    """A branch, a loop or a pullback, as a graph."""

    module: GraphModule
    operands: Sequence[Node]
    arguments: Sequence[int | None]
    """For each operand, the number by which the markers know it."""
    results: Sequence[int]


class BackwardMarkers:
    def __init__(self, module: GraphModule, tree: RegionTree) -> None:
        self._module, self._tree = module, tree
        self._by_number: defaultdict[tuple[Any, Any], list[Node]] = defaultdict(list)
        for node in module.graph.nodes:
            if node.target in (markers.TAG, markers.PULLBACK, markers.GRADIENT):
                self._by_number[node.target, node.args[1]].append(node)
        self._calls: dict[int, tuple[Node, Sequence[int]]] = {}
        self._functions: dict[int, _Function] = {}

    def needs(self, marker: Node, joins: Mapping[int, Sequence[Node]]) -> Iterator[Node]:
        _, number, *rest = map(_untyped, marker.args)
        if marker.target is markers.GRADIENT:
            yield from self._by_number[markers.PULLBACK, number]
            yield from (x for x in rest[1] if isinstance(x, Node))
            return
        of, _, results, cotangents, _ = rest
        yield from cotangents
        if of in self._tree.owners:
            yield from (joins[of][at] for at in results)
        yield from (x for x in self._by_number[markers.GRADIENT, of] if x.args[2] in results)

    def note_call(self, region: int, call: Node, results: Sequence[int]) -> None:
        self._calls[region] = call, results

    def expand(self, marker: Node, live: set[Node]) -> None:
        _, number, of, count, results, cotangents, is_batched = map(_untyped, marker.args)
        graph, region = self._module.graph, self._tree.region_of[marker]
        gradients = [x for x in self._by_number[markers.GRADIENT, number] if x in live]
        anchor = example_of(marker.all_input_nodes[0])
        out, last = GraphWriter(self._module, graph, marker, anchor), marker.prev
        function = self._functions.get(of) or self._staged(out, of)
        operands = [*function.operands, *cotangents]
        rows = map(out.row_of, cotangents) if is_batched else cotangents
        inner = out.body([*function.operands, *rows])
        vectors = zip(results, inner.params[len(function.operands) :], strict=True)
        by_result = {function.results.index(at): x for at, x in vectors if at in function.results}
        own = [_untyped(x.args[2]) for x in gradients if x.args[2] in function.arguments]
        module = inner.finish(_gradients(inner, function, own, by_result))
        if is_batched:
            like = [function.arguments.index(x) for x in own]
            module = _for_each_row(out.body(operands), module, len(cotangents), like)
        with graph.inserting_before(marker):
            found = dict(zip(own, out.inline(module, operands)[1], strict=True))
        while (last := last.next) is not marker:
            live.add(last)
            self._tree.region_of[last] = region
        live.difference_update((marker, *gradients))
        for gradient in gradients:
            if gradient.args[2] in found:
                gradient.replace_all_uses_with(found[gradient.args[2]])
            else:  # No result that is used depends on it.
                *_, shape, dtype = gradient.args
                gradient.target, gradient.args = aten.zeros.default, (shape,)
                gradient.kwargs = {"dtype": dtype}
                live.add(gradient)
        arguments = [*function.arguments, *range(count, count + len(cotangents))]
        self._functions[number] = _Function(module, operands, arguments, own)

    def _staged(self, out: GraphWriter, region: int) -> _Function:
        call, results = self._calls[region]
        module, operands = out.extracted(call)
        tags: defaultdict[Any, set[Any]] = defaultdict(set)
        for tag in self._by_number[markers.TAG, region]:
            tags[tag.args[3]].add(tag.args[2])
        for node in (x for x in operands if is_inexact(example_of(x)) and x.op != "get_attr"):
            if len(tags[node]) != 1:
                raise UnsupportedError(
                    f"a gradient passes a branch or loop on data at {origin_of(call).line}, which "
                    "reads a view of a tensor that has been written; clone() that view first"
                )
        return _Function(module, operands, [min(tags[x], default=None) for x in operands], results)


def _gradients(
    out: GraphWriter, function: _Function, numbers: Sequence[int], cotangents: Mapping[int, Node]
) -> list[Node]:
    """An argument may be several operands."""
    positions = [at for at, x in enumerate(function.arguments) if x in numbers]
    given = out.params[: len(function.operands)]
    found = zip(
        positions, pullback_of(out, function.module, given, positions, cotangents), strict=True
    )
    parts: defaultdict[Any, list[Node]] = defaultdict(list)
    for at, gradient in found:
        parts[function.arguments[at]].append(gradient)
    add = functools.partial(out.call, aten.add.Tensor)
    return [functools.reduce(add, parts[x]) for x in numbers]


def _for_each_row(
    out: GraphWriter, module: GraphModule, batched: int, like: Sequence[int]
) -> GraphModule:
    """Maps a graph over the rows of its last operands. Each result is like one of the others."""
    count, models = out.size(out.params[-1], 0), [out.params[at] for at in like]
    stacked = (out.call(aten.unsqueeze.default, x, 0) for x in models)
    empty, so_far = [out.call(aten.slice.Tensor, x, 0, 0, 0) for x in stacked], out.new_size()
    counter = out.call(aten.zeros.default, [], dtype=torch.int64)
    inner = out.body([counter, *(out.stack_of(x, so_far) for x in models), *out.params])
    index = inner.call(aten.unsqueeze.default, inner.params[0], 0)
    picked = (inner.call(aten.index_select.default, x, 0, index) for x in inner.params[-batched:])
    rows = [inner.call(aten.select.int, x, 0, 0) for x in picked]
    _, results = inner.inline(module, [*inner.params[1 + len(like) : -batched], *rows])
    body = inner.finish([inner.call(aten.unsqueeze.default, x, 0) for x in results])
    arguments = body, empty, out.params, count, False, list(range(len(like)))
    stacks = [out.stack_of(x, example_of(count)) for x in models]
    return out.finish(out.nested(python_loop, arguments, stacks))


def _untyped(argument: object) -> Any:
    return argument
