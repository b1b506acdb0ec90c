"""Rewrites expressions, so that those which test or look up a traced value call a `FlowRuntime`."""

import ast
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ingot.capture.flow import calls, syntax_trees
from ingot.capture.flow.emitting import (
    at_head,
    can_delay,
    load,
    runtime_call,
    thunk,
)

_EXHAUSTING = ("sum", "min", "max", "list")
"""The builtins that take all the items of a generator at once."""
ITEMS, INDEX = "_ingot_items", "_ingot_index"
"""The parameters that stand for the operands of a subscript by data."""


@dataclass(frozen=True)
class RewriteRequest:
    file: str
    split: Collection[int] = ()
    """The lines of the statements that take the code after them into each of their paths."""
    deciding: Collection[int] = ()
    """The lines that need plain values: their calls and subscripts get a path for each value."""


class ExpressionRewriter(ast.NodeTransformer):
    def __init__(self, definition: Any, request: RewriteRequest) -> None:
        self._definition, self._request = definition, request
        self._numbers = itertools.count()

    def _temporary(self) -> str:
        return f"_ingot_{next(self._numbers)}"

    def _site(self, node: Any) -> tuple[str, int]:
        return self._request.file, node.lineno

    def _is_deciding(self, node: Any) -> bool:
        return any(syntax_trees.covers(node, line) for line in self._request.deciding)

    def _is_lookup(self, node: Any) -> bool:
        return (
            isinstance(node, ast.Subscript)
            and self._is_deciding(node)
            and not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple)
            and getattr(node.slice, "id", None) != INDEX
        )

    def _operands(self, lookup: ast.Subscript) -> list[Any]:
        """Takes the operands out of a subscript, and leaves two parameters in their place."""
        operands = [self._site(lookup), self.visit(lookup.value), self.visit(lookup.slice)]
        lookup.value, lookup.slice = load(ITEMS), load(INDEX)
        return operands

    def _test(self, node: Any) -> Any:
        """Rewrites an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and can_delay(*node.values[1:]):
            first, *others = map(self._test, node.values)
            is_all = isinstance(node.op, ast.And)
            call = runtime_call("connective", self._site(node), is_all, first, *map(thunk, others))
            return ast.copy_location(call, node)
        if isinstance(node, ast.Compare) and (chain := self._chain(node, self._test)):
            return chain
        return self.visit(node)

    def _chain(self, node: ast.Compare, rewrite: Callable[[Any], Any]) -> ast.expr | None:
        """Splits `a < b < c` into two comparisons, which evaluate `b` once."""
        if len(node.ops) < 2 or not can_delay(node):
            return None
        left, middle = (self._temporary() for _ in range(2))
        first = ast.Compare(load(left), node.ops[:1], [load(middle)])
        second = ast.Compare(load(middle), node.ops[1:], node.comparators[1:])
        both = ast.fix_missing_locations(
            ast.copy_location(ast.BoolOp(ast.And(), [first, second]), node)
        )
        operands = [self.visit(node.left), self.visit(node.comparators[0])]
        return ast.copy_location(ast.Call(thunk(rewrite(both), left, middle), operands, []), node)

    def _is_transposition(self, node: ast.Call) -> bool:
        is_starred = [*map(type, node.args)] == [ast.Starred] and not node.keywords
        return is_starred and _callee_name(node) == "zip" and self._is_deciding(node)

    def _iterable(self, node: Any) -> Any:
        is_sequence = isinstance(node, ast.Call) and _callee_name(node) in calls.SEQUENCE_NAMES
        if not is_sequence or self._is_transposition(node):
            return self.visit(node)
        callee = at_head(runtime_call("sequence", self.visit(node.func)), node)
        call = ast.Call(
            callee, list(map(self._iterable, node.args)), list(map(self.visit, node.keywords))
        )
        return ast.copy_location(call, node)

    def visit_Raise(self, node: ast.Raise) -> Any:
        if isinstance(node.exc, ast.Call) and can_delay(node.exc):
            made = runtime_call("exception", thunk(self.visit(node.exc)))
            node.exc = ast.copy_location(made, node.exc)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not can_delay(node.body, node.orelse):
            return self.generic_visit(node)
        arms = (thunk(self.visit(x)) for x in (node.body, node.orelse))
        return ast.copy_location(
            runtime_call("choose", self._site(node), self._test(node.test), *arms), node
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if not can_delay(*node.values[1:]):
            return self.generic_visit(node)
        first, *others = map(self.visit, node.values)
        is_all = isinstance(node.op, ast.And)
        call = runtime_call("short_circuit", self._site(node), is_all, first, *map(thunk, others))
        return ast.copy_location(call, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return ast.copy_location(runtime_call("negation", self._test(node.operand)), node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if chain := self._chain(node, self.visit):
            return chain
        self.generic_visit(node)
        (operator, *more), right = node.ops, node.comparators[0]
        if isinstance(operator, ast.In | ast.NotIn) and not more:
            call = runtime_call("contains", node.left, right)
        elif isinstance(operator, ast.Eq | ast.NotEq) and not (
            more or isinstance(right, ast.Constant)
        ):
            method = "equals" if isinstance(operator, ast.Eq) else "differs"
            call = runtime_call(method, node.left, right)
        elif isinstance(operator, ast.Is | ast.IsNot) and type(getattr(right, "value", 0)) is bool:
            call = runtime_call("is_constant", node.left, right)
        elif isinstance(operator, ast.Is | ast.IsNot) and not (
            more or isinstance(right, ast.Constant)
        ):
            names = "_ingot_left", "_ingot_right"
            same = ast.Compare(load(names[0]), [ast.Is()], [load(names[1])])
            test = ast.BoolOp(
                ast.Or(), [runtime_call("before_identity_test", *map(load, names)), same]
            )
            call = ast.Call(thunk(at_head(test, node), *names), [node.left, right], [])
        else:
            return node
        is_negated = isinstance(operator, ast.NotIn | ast.IsNot)
        return ast.copy_location(runtime_call("negation", call) if is_negated else call, node)

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        (loop, *more) = node.generators
        if any(x.is_async for x in node.generators) or not can_delay(node):
            return self.generic_visit(node)
        added = ast.ListComp(node.elt, more) if more else ast.List([node.elt], ast.Load())
        test = ast.copy_location(ast.BoolOp(ast.And(), [*loop.ifs, ast.Constant(True)]), node)
        kept = self._test(ast.fix_missing_locations(test)) if loop.ifs else ast.Constant(True)
        pair = ast.Tuple([kept, thunk(self.visit(ast.copy_location(added, node)))], ast.Load())
        only = ast.comprehension(loop.target, ast.Tuple([load("_ingot_item")], ast.Load()), [], 0)
        each = thunk(ast.copy_location(ast.ListComp(pair, [only]), node), "_ingot_item")
        call = runtime_call("comprehension", self._site(node), self._iterable(loop.iter), each)
        return ast.copy_location(call, node)

    def _through_index(self, node: Any) -> Any:
        """Puts a chain such as `experts[best].layer(x)` into the arms of its subscript, if any."""
        lookup = node
        while isinstance(lookup, ast.Call | ast.Attribute):
            lookup = lookup.func if isinstance(lookup, ast.Call) else lookup.value
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not (is_read and self._is_lookup(lookup) and can_delay(node)):
            return None
        operands = self._operands(lookup)
        use = thunk(self.visit(node), ITEMS, INDEX)
        return ast.copy_location(runtime_call("through_index", *operands, use), node)

    def visit_Subscript(self, node: Any) -> Any:
        return self._through_index(node) or self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr != "__class__" or not isinstance(node.ctx, ast.Load):
            return self.visit_Subscript(node)
        call = runtime_call("class_of", self._site(node), self.visit(node.value))
        return ast.copy_location(call, node)

    def visit_Call(self, node: ast.Call) -> Any:
        if chain := self._through_index(node):
            return chain
        name, parameters = _callee_name(node), self._definition.args
        match node.args:
            case [ast.Starred(rows)] if self._is_transposition(node):
                call = runtime_call("starred_zip", node.func, self.visit(rows))
                return ast.copy_location(call, node)
            case [ast.GeneratorExp(item, loops), *_] if name in _EXHAUSTING:
                if self._is_deciding(node):
                    node.args[0] = ast.copy_location(ast.ListComp(item, loops), node)
        self.generic_visit(node)
        if (
            name == "super"
            and not node.args
            and (given := [*parameters.posonlyargs, *parameters.args])
        ):
            node.args = [load("__class__"), load(given[0].arg)]
        elif name in calls.NAMES:
            node.func = ast.copy_location(
                runtime_call("callee", self._site(node), node.func), node.func
            )
        elif self._is_deciding(node):
            node.func = ast.copy_location(
                runtime_call("deciding", self._site(node), node.func), node.func
            )
        return node


def _callee_name(call: ast.Call) -> str | None:
    match call.func:
        case ast.Name(id=name) | ast.Attribute(ast.Name(id="math" | "torch"), name):
            return name
        case ast.Attribute(_, name) if name in calls.METHODS:
            return name
    return None
