"""Runs a Graph in NumPy: the meaning of the IR, for folding constants and for tests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ingot.ir import sizes
from ingot.ir.control import Branch, Loop, While
from ingot.ir.custom import Custom
from ingot.ir.dtypes import Array, storage
from ingot.ir.graph import Graph, InvalidIRError, Node, Value, require
from ingot.ir.measuring import Measure, Require
from ingot.ir.primitives import Known, concrete
from ingot.ir.sizes import Symbol


def evaluate(node: Node, arrays: Sequence[Array], known: Known) -> Array | None:
    """The result of a node without bodies, or None if its primitive has no evaluator."""
    with np.errstate(all="ignore"):
        result = node.op.evaluate([value.type for value in node.inputs], arrays, known)
        return None if result is None else np.asarray(result, storage(node.output.dtype))


_Sizes: TypeAlias = dict[Symbol, int]
"""The values of the symbols. A run adds those of the sizes that it measures."""


def interpret(
    graph: Graph, arguments: Sequence[Array], known: _Sizes, outer: Mapping[Value, Array] = {}
) -> list[Array]:
    held = {**outer, **dict(zip(graph.params, arguments, strict=True))}
    for _ in _run(graph, held, known, lambda value: None):
        pass
    return [held[value] for value in graph.results]


def interpret_each(
    graph: Graph,
    arguments: Sequence[Array],
    known: _Sizes,
    substitute: Callable[[Value], Array | None],
) -> Iterator[tuple[Value, Array]]:
    """Yields each value in order. `substitute` may supply those that NumPy cannot compute."""
    return _run(graph, dict(zip(graph.params, arguments, strict=True)), known, substitute)


def _run(
    graph: Graph,
    held: dict[Value, Array],
    known: _Sizes,
    substitute: Callable[[Value], Array | None],
) -> Iterator[tuple[Value, Array]]:
    for node in graph.nodes:
        results: list[Array] = []
        arrays = [held[value] for value in node.inputs]
        captured = {value: held[value] for value in node.captures}
        match node.op:
            case Loop():
                results = _run_loop(node, node.op, arrays, known, captured)
            case While():
                results = _run_while(node.op, arrays, known, captured)
            case Branch(then, otherwise):
                results = interpret(then if arrays[0] else otherwise, [], known, captured)
            case Measure(symbol):
                _define(symbol, int(arrays[0]), known)
            case Require(margin, message):
                if sizes.evaluate(margin, known.__getitem__) < 0:
                    raise ValueError(f"sizes that depend on the data must satisfy {message}")
            case Custom():
                found = list(map(substitute, node.outputs))
                results = [array for array in found if array is not None]
                require(len(results) == len(found), "the user's C has no evaluator")
            case _:
                result = evaluate(node, arrays, known)
                if result is None and (result := substitute(node.output)) is None:
                    raise InvalidIRError(f"{node.op} has no evaluator")
                results = [result]
        held.update(zip(node.outputs, results, strict=True))
        yield from zip(node.outputs, results, strict=True)


def _define(symbol: Symbol, size: int, known: _Sizes) -> None:
    assert symbol.bound is not None
    bound = sizes.evaluate(symbol.bound, known.__getitem__)
    if not 0 <= size <= bound:
        raise ValueError(f"a size from the data is {size}, expected 0 to {bound}")
    known[symbol] = size


def _run_while(
    loop: While, carried: list[Array], known: _Sizes, outer: Mapping[Value, Array]
) -> list[Array]:
    while True:
        for symbol, size in zip(loop.sizes, carried, strict=False):
            _define(symbol, int(size), known)
        if not interpret(loop.test, carried, known, outer)[0]:
            return carried
        carried = [
            np.concatenate([carried[at], result]) if at in loop.appended else result
            for at, result in enumerate(interpret(loop.body, carried, known, outer))
        ]


def _run_loop(
    node: Node, loop: Loop, carried: list[Array], known: _Sizes, outer: Mapping[Value, Array]
) -> list[Array]:
    stacked = node.outputs[len(carried) :]
    stacks = [np.empty(concrete(value.shape, known), storage(value.dtype)) for value in stacked]
    for step in range(sizes.evaluate(loop.count, known.__getitem__)):
        results = interpret(loop.body, carried, {**known, loop.counter: step}, outer)
        carried = results[: len(carried)]
        for stack, result in zip(stacks, results[len(carried) :], strict=True):
            stack[step] = result
    return carried + stacks
