"""Writes a TorchScript graph as a Python function, which is then captured like any other.

Branches, loops and attributes become Python's own, so that staging and state need no second form.
"""

import builtins
import hashlib
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ingot.capture.torchscript import operators
from ingot.torch_compat.torchscript import Block, ScriptNode

_IDENTITY_TESTS = {"aten::__is__": "is", "aten::__isnot__": "is not"}
_ENDLESS = 2**63 - 1
"""The count that TorchScript gives a `while` loop."""


def translated(graph: Block, read: Callable[[Any], Any]) -> Callable[..., Any]:
    """The function takes the graph's inputs. `read` converts each attribute that it loads."""
    writer = _Writer(graph)
    lines = [f"def script({_names(graph.inputs)}):", *_indented(writer.function_body())]
    source = "\n".join(lines) + "\n"
    file = f"TorchScript-{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    helpers = {"fresh": operators.fresh, "settled": operators.settled, "read": read}
    namespace: dict[str, Any] = {"__name__": "torchscript", **helpers, **writer.globals}
    exec(compile(source, file, "exec"), namespace)
    function: Callable[..., Any] = namespace["script"]
    return function


def _names(values: Iterable[int]) -> str:
    return ", ".join(f"v{x}" for x in values)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]


class _Writer:
    def __init__(self, graph: Block) -> None:
        self.globals: dict[str, Any] = {}
        self._graph = graph
        self._constants = {
            node.outputs[0]: operators.constant(node.attribute)
            for node in graph.walk()
            if node.kind == "prim::Constant"
        }

    def function_body(self) -> Iterator[str]:
        yield from self._nodes(self._graph)
        yield f"return {self._value(self._graph.outputs[0])}"

    def _value(self, number: int) -> str:
        if number not in self._constants:
            return f"v{number}"
        if (constant := self._constants[number]) is None or type(constant) in (bool, int, str):
            return ascii(constant)
        self.globals[f"constant{number}"] = constant
        return f"fresh(constant{number})"

    def _assignment(self, targets: Sequence[int], values: Sequence[int]) -> Iterator[str]:
        if targets:
            yield f"{_names(targets)} = " + ", ".join(f"settled({self._value(x)})" for x in values)

    def _nodes(self, block: Block) -> Iterator[str]:
        for node in block.nodes:
            if node.kind != "prim::Constant":
                first, *rest = [*self._statement(node)]
                comment = "".join(x for x in node.source if x.isprintable())
                yield from (f"{first}  # {comment}" if comment else first, *rest)

    def _block(self, block: Block, *ending: str) -> list[str]:
        own = [x for node in block.nodes for x in node.outputs if x not in self._constants]
        forgetting = [f"del {_names(own)}"] if own else []
        return _indented([*self._nodes(block), *ending, *forgetting])

    def _statement(self, node: ScriptNode) -> Iterator[str]:
        given, targets = list(map(self._value, node.inputs)), _names(node.outputs)
        if node.kind == "prim::If":
            then, otherwise = (
                self._block(x, *self._assignment(node.outputs, x.outputs)) for x in node.blocks
            )
            yield from (f"if {given[0]}:", *then, "else:", *otherwise)
        elif node.kind == "prim::Loop":
            yield from self._loop(node, *given[:2])
        elif node.kind in _IDENTITY_TESTS and not self._constants.keys() & node.inputs:
            yield f"{targets} = {given[0]} {_IDENTITY_TESTS[node.kind]} {given[1]}"
        elif node.kind == "aten::__getitem__":  # Staging knows these three by their syntax.
            yield f"{targets} = {given[0]}[{given[1]}]"
        elif node.kind == "aten::_set_item":
            yield f"{given[0]}[{given[1]}] = {given[2]}"
            yield from self._assignment(node.outputs, node.inputs[:1])
        elif node.kind == "prim::tolist":
            yield f"{targets} = settled({given[0]}).tolist()"
        elif node.kind == "prim::GetAttr":
            yield f"{targets} = read(getattr({given[0]}, {node.attribute!a}))"
        elif node.kind == "prim::SetAttr":
            yield f"setattr({given[0]}, {node.attribute!a}, settled({given[1]}))"
        elif node.kind == "prim::RaiseException":
            kind = str(self._constants.get(node.inputs[-1])).removeprefix("builtins.")
            is_built_in = kind.endswith("Error") and hasattr(builtins, kind)
            yield f"raise {kind if is_built_in else 'RuntimeError'}({given[0]})"
        else:
            name = "".join(x if x.isascii() and x.isalnum() else "_" for x in node.kind)
            name = f"{name.replace('__', '_')}_{len(self.globals)}"
            self.globals[name] = operators.ScriptOperator(node)
            yield f"{targets}{' = ' if targets else ''}{name}({', '.join(given)})"

    def _loop(self, node: ScriptNode, count: str, starts: str) -> Iterator[str]:
        (body,) = node.blocks
        index, *carried = body.inputs
        flag = f"goes_on{index}"
        yield f"{flag} = {starts}"
        yield from self._assignment(carried, node.inputs[2:])
        test = f"{flag} = {self._value(body.outputs[0])}"
        round = self._block(body, test, *self._assignment(carried, body.outputs[1:]))
        if count == str(_ENDLESS):
            yield from (f"v{index} = 0", f"while {flag}:", *round, f"    v{index} += 1")
        else:
            leaving = f"    if not {flag}:", "        break"
            loop = [f"for v{index} in range({count}):", *round, *leaving]
            yield from (f"if {flag}:", *_indented(loop))
        yield from self._assignment(node.outputs, carried)
