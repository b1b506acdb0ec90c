"""Rewrites a function's syntax tree, so that its control flow is made of calls of a `FlowRuntime`.

Each block becomes a nested function that shares all the variables, and returns how it ended:

    if x.sum() > 0:          def then():
        return x                 nonlocal x
    x = -x           ->          return flow.returns(x)
                             if exit := flow.branch(site, x.sum() > 0, then, None):
                                 return exit
                             x = -x
"""

import ast
import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ingot.capture.flow import calls, syntax_trees
from ingot.capture.flow.exits import Exit

RUNTIME = "\0the runtime of staged control flow"
"""A constant that stands for the runtime. A function cannot gain a global or a free variable."""

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await)
_EXHAUSTING = ("sum", "min", "max", "list")
"""The builtins that take all the items of a generator at once."""
_ITEMS, _INDEX = "_ingot_items", "_ingot_index"


@dataclass(frozen=True)
class RewriteRequest:
    file: str
    split: Collection[int] = ()
    """The lines of the statements that take the code after them into each of their paths."""
    deciding: Collection[int] = ()
    """The lines that need plain values: their calls and subscripts get a path for each value."""


def rewritten(definition: Any, request: RewriteRequest) -> Any:
    return ast.fix_missing_locations(_Function(copy.deepcopy(definition), request).run())


def _own_nodes(node: ast.AST) -> Iterator[Any]:
    """The nodes below one, without the insides of nested functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _own_nodes(child)


def _bound_names(node: ast.AST) -> Iterator[str]:
    loop_variables = {
        x for y in _own_nodes(node) if isinstance(y, ast.comprehension) for x in ast.walk(y.target)
    }
    for each in _own_nodes(node):
        match each:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) if each not in loop_variables:
                yield name
            case ast.alias(name=name, asname=alias):
                yield alias or name.partition(".")[0]
            case ast.arg(arg=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.ExceptHandler(name=str(name)) | ast.MatchMapping(rest=str(name)):
                yield name
            case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                yield name


def _call(method: str, *arguments: Any) -> ast.Call:
    given = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments]
    return ast.Call(ast.Attribute(ast.Constant(RUNTIME), method, ast.Load()), given, [])


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(x) for x in names], None, [], [], None, [])


def _thunk(value: ast.expr, *names: str) -> ast.Lambda:
    return ast.copy_location(ast.Lambda(_parameters(*names), value), value)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _can_delay(*expressions: ast.AST) -> bool:
    """Whether these mean the same inside a lambda."""
    nodes = (x for expression in expressions for x in ast.walk(expression))
    return not any(isinstance(x, (ast.NamedExpr, *_SUSPENDS)) for x in nodes)


def _at_head(new: Any, old: Any) -> Any:
    """Places a node on the first line of another, so that tracebacks show that line."""
    new.lineno = new.end_lineno = old.lineno
    new.col_offset = new.end_col_offset = old.col_offset
    return new


class _Function(ast.NodeTransformer):
    """Rewrites one function. `visit` rewrites expressions, and the statements without blocks."""

    def __init__(self, definition: Any, request: RewriteRequest) -> None:
        self._definition, self._request = definition, request
        own = list(_own_nodes(definition))
        self._globals = sorted({x for y in own if isinstance(y, ast.Global) for x in y.names})
        self._free = sorted({x for y in own if isinstance(y, ast.Nonlocal) for x in y.names})
        self._locals = sorted({*_bound_names(definition)} - {*self._globals, *self._free})
        closures = (x for x in own if isinstance(x, (*_SCOPES, ast.GeneratorExp)))
        late = [*closures, *(x for y in own if isinstance(y, ast.Try) for x in y.finalbody)]
        read_late = {x.id for y in late for x in ast.walk(y) if isinstance(x, ast.Name)}
        self._private = tuple(x for x in self._locals if x not in read_late)
        uses_frame = any(
            isinstance(x, ast.Name) and x.id in ("locals", "eval", "exec") for x in own
        )
        self._keeps_blocks = uses_frame or any(isinstance(x, _SUSPENDS) for x in own)
        self._numbers = itertools.count()

    def run(self) -> Any:
        definition = self._definition
        if isinstance(definition, ast.Lambda):
            definition.body = self.visit(definition.body)
        elif self._keeps_blocks:
            definition.body = list(map(self.visit, definition.body))
        else:
            whole: list[ast.stmt] = []
            body = self._nested(whole, definition.body, definition)
            # An assignment that never runs keeps each variable local to the function itself.
            stores: list[ast.expr] = [ast.Name(x, ast.Store()) for x in self._locals]
            whole.append(ast.Return(_call("function", body, self._private)))
            whole += [ast.Assign(stores, ast.Constant(None))] if stores else []
            definition.body = [
                _at_head(x, definition) for x in (*self._declared(self._free), *whole)
            ]
        return definition

    def _declared(self, variables: Sequence[str]) -> list[ast.stmt]:
        kinds = ((ast.Global, self._globals), (ast.Nonlocal, variables))
        return [kind(list(names)) for kind, names in kinds if names]

    def _site(self, node: Any) -> tuple[str, int]:
        return self._request.file, node.lineno

    def _define(self, out: list[ast.stmt], body: list[ast.stmt], at: Any, *names: str) -> ast.expr:
        name = f"_ingot_{next(self._numbers)}"
        # The outermost block names every variable, which gives the runtime their cells.
        variables = {*self._locals, *self._free}
        if at is not self._definition:
            variables &= set(_bound_names(ast.Module(body, [])))
        statements = [*self._declared(sorted(variables)), *body] or [ast.Pass()]
        fields: Any = {"decorator_list": [], "type_params": []}
        out.append(_at_head(ast.FunctionDef(name, _parameters(*names), statements, **fields), at))
        return _load(name)

    def _nested(self, out: list[ast.stmt], statements: Sequence[ast.stmt], at: Any) -> ast.expr:
        """Defines a function for a block, and returns its name; or None for an empty block."""
        return self._define(out, self._block(statements), at) if statements else ast.Constant(None)

    def _propagate(self, out: list[ast.stmt], call: ast.Call, at: Any) -> None:
        test = ast.NamedExpr(ast.Name("_ingot_exit", ast.Store()), call)
        out.append(_at_head(ast.If(test, [ast.Return(_load("_ingot_exit"))], []), at))

    def _is_split(self, node: Any) -> bool:
        if isinstance(node, ast.Assign) and self._is_lookup(node.value):
            return node.lineno in self._request.split
        if not isinstance(node, ast.If | ast.While | ast.For):
            return False
        inner = (*node.body, *node.orelse) if isinstance(node, ast.If) else ()
        return node.lineno in self._request.split or any(map(self._is_split, map(_as_if, inner)))

    def _is_deciding(self, node: Any) -> bool:
        return any(syntax_trees.covers(node, line) for line in self._request.deciding)

    def _is_lookup(self, node: Any) -> bool:
        return (
            isinstance(node, ast.Subscript)
            and self._is_deciding(node)
            and not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple)
            and getattr(node.slice, "id", None) != _INDEX
        )

    def _operands(self, lookup: ast.Subscript) -> list[Any]:
        """Takes the operands out of a subscript, and leaves two parameters in their place."""
        operands = [self._site(lookup), self.visit(lookup.value), self.visit(lookup.slice)]
        lookup.value, lookup.slice = _load(_ITEMS), _load(_INDEX)
        return operands

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        out: list[ast.stmt] = []
        statements = [x for statement in statements for x in self._without_match(statement)]
        for position, statement in enumerate(map(_as_if, statements)):
            is_split = self._is_split(statement)
            self._statement(out, statement, statements[position + 1 :] if is_split else [])
            if is_split:
                break
        return out

    def _without_match(self, node: Any) -> list[ast.stmt]:
        """Makes `if` statements of a `match` whose patterns only compare with values."""
        if not isinstance(node, ast.Match):
            return [node]
        name, chain = f"_ingot_{next(self._numbers)}", list[ast.stmt]()
        for case in reversed(node.cases):
            if (test := _test_of_pattern(case.pattern, name)) is None:
                return [node]
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            always = isinstance(test, ast.Constant)
            chain = (
                case.body if always else [_at_head(ast.If(test, case.body, chain), case.pattern)]
            )
        subject = _at_head(ast.Assign([ast.Name(name, ast.Store())], node.subject), node)
        return list(map(ast.fix_missing_locations, (subject, *chain)))

    def _statement(self, out: list[ast.stmt], node: Any, rest: Sequence[ast.stmt]) -> None:
        """`rest` is the remainder of the block, if the statement takes that in."""

        def nested(*statements: ast.stmt) -> ast.expr:
            return self._nested(out, statements, node)

        def at_index(lookup: Any) -> None:
            operands = self._operands(lookup)
            use = self._define(out, self._block([node, *rest]), node, _ITEMS, _INDEX)
            self._propagate(out, _call("at_index", *operands, use), node)

        site = self._site(node)
        match node:
            case ast.Assign(_, lookup) if self._is_split(node):
                at_index(lookup)
            case ast.Assign([lookup], value) if self._is_lookup(lookup):
                node.value = _load(name := f"_ingot_{next(self._numbers)}")  # It comes first.
                out += self._block(
                    [_at_head(ast.Assign([ast.Name(name, ast.Store())], value), node)]
                )
                at_index(lookup)
            case ast.AugAssign(lookup) if self._is_lookup(lookup):
                at_index(lookup)
            case ast.If(test, body, orelse):
                arms = nested(*body, *copy.deepcopy(rest)), nested(*orelse, *rest)
                self._propagate(out, _call("branch", site, self._test(test), *arms), node)
            case ast.While(test, body, orelse):
                asks = self._define(
                    out, [ast.copy_location(ast.Return(self._test(test)), test)], node
                )
                blocks = nested(*body), nested(*orelse), nested(*rest)
                self._propagate(out, _call("while_loop", site, asks, *blocks), node)
            case ast.For(target, items, body, orelse):
                take = _at_head(ast.Assign([target], _load("_ingot_item")), node)
                round = self._define(out, self._block([take, *body]), node, "_ingot_item")
                blocks = round, nested(*orelse), nested(*rest)
                self._propagate(out, _call("for_loop", site, self._iterable(items), *blocks), node)
            case ast.With() | ast.Try() | ast.TryStar():
                self._guarded(out, node)
            case ast.Match():
                node.subject = ast.copy_location(_call("subject", self.visit(node.subject)), node)
                for case in node.cases:
                    case.body = self._block(case.body) or [ast.Pass()]
                out.append(node)
            case ast.Assert(test, message):
                error = ast.Call(_load("AssertionError"), [message] if message else [], [])
                failure = _at_head(ast.Raise(_at_head(error, node), None), node)
                check = ast.If(ast.UnaryOp(ast.Not(), test), [failure], [])
                self._statement(out, ast.fix_missing_locations(_at_head(check, node)), [])
            case ast.Return(value):
                given = self.visit(value) if value else None
                out.append(_at_head(ast.Return(_call("returns", given)), node))
            case ast.Break() | ast.Continue():
                exit = Exit.BREAK if isinstance(node, ast.Break) else Exit.CONTINUE
                out.append(_at_head(ast.Return(_call("jump", int(exit))), node))
            case ast.AnnAssign(target, _, value):  # A nonlocal variable cannot be annotated.
                assigned = [ast.copy_location(ast.Assign([target], value), node)] if value else []
                out += self._block(assigned)
            case ast.Global() | ast.Nonlocal():
                pass
            case _:
                out.append(self.visit(node))

    def _guarded(self, out: list[ast.stmt], node: Any) -> None:
        """Merges all paths at the end of each block, so that what follows it runs on them all."""

        def block(statements: list[ast.stmt], earlier: Any = None) -> list[ast.stmt]:
            call = _call("block", self._nested(out, statements, statements[0]))
            if earlier:  # An `else` block runs only if the body has not jumped.
                call = _call("after", self._site(node), earlier, call.args[0])
            return [_at_head(ast.Assign([ast.Name(ending, ast.Store())], call), statements[0])]

        ending = f"_ingot_{next(self._numbers)}"
        out.append(_at_head(ast.Assign([ast.Name(ending, ast.Store())], ast.Constant(None)), node))
        node.body = block(node.body)
        if isinstance(node, ast.With):
            node.items = list(map(self.visit, node.items))
        else:
            for handler in node.handlers:
                handler.body = block(handler.body)
            node.orelse = node.orelse and block(node.orelse, _load(ending))
            if node.finalbody:
                last = _call("block", self._nested(out, node.finalbody, node))
                node.finalbody = []
                self._propagate(node.finalbody, _call("resume", self._site(node), last), node)
        out.append(node)
        self._propagate(out, _call("resume", self._site(node), _load(ending)), node)

    def _test(self, node: Any) -> Any:
        """Rewrites an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and _can_delay(*node.values[1:]):
            first, *others = map(self._test, node.values)
            is_all = isinstance(node.op, ast.And)
            call = _call("connective", self._site(node), is_all, first, *map(_thunk, others))
            return ast.copy_location(call, node)
        if isinstance(node, ast.Compare) and (chain := self._chain(node)):
            return chain
        return self.visit(node)

    def _chain(self, node: ast.Compare) -> ast.expr | None:
        """Splits `a < b < c` into two comparisons, which evaluate `b` once."""
        if len(node.ops) < 2 or not _can_delay(node):
            return None
        left, middle = (f"_ingot_{next(self._numbers)}" for _ in range(2))
        first = ast.Compare(_load(left), node.ops[:1], [_load(middle)])
        second = ast.Compare(_load(middle), node.ops[1:], node.comparators[1:])
        both = ast.fix_missing_locations(
            ast.copy_location(ast.BoolOp(ast.And(), [first, second]), node)
        )
        operands = [self.visit(node.left), self.visit(node.comparators[0])]
        return ast.copy_location(
            ast.Call(_thunk(self._test(both), left, middle), operands, []), node
        )

    def _iterable(self, node: Any) -> Any:
        if not (isinstance(node, ast.Call) and _callee_name(node) in calls.SEQUENCE_NAMES):
            return self.visit(node)
        callee = _at_head(_call("sequence", self.visit(node.func)), node)
        call = ast.Call(
            callee, list(map(self._iterable, node.args)), list(map(self.visit, node.keywords))
        )
        return ast.copy_location(call, node)

    def visit_FunctionDef(self, node: Any) -> Any:
        return _Function(node, self._request).run()

    visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: Any) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Raise(self, node: ast.Raise) -> Any:
        if isinstance(node.exc, ast.Call) and _can_delay(node.exc):
            made = _call("exception", _thunk(self.visit(node.exc)))
            node.exc = ast.copy_location(made, node.exc)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not _can_delay(node.body, node.orelse):
            return self.generic_visit(node)
        arms = (_thunk(self.visit(x)) for x in (node.body, node.orelse))
        return ast.copy_location(
            _call("choose", self._site(node), self._test(node.test), *arms), node
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if not _can_delay(*node.values[1:]):
            return self.generic_visit(node)
        first, *others = map(self.visit, node.values)
        is_all = isinstance(node.op, ast.And)
        call = _call("short_circuit", self._site(node), is_all, first, *map(_thunk, others))
        return ast.copy_location(call, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return ast.copy_location(_call("negation", self._test(node.operand)), node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if chain := self._chain(node):
            return chain
        self.generic_visit(node)
        (operator, *more), right = node.ops, node.comparators[0]
        if isinstance(operator, ast.In | ast.NotIn) and not more:
            call = _call("contains", self._site(node), node.left, right)
        elif isinstance(operator, ast.Eq | ast.NotEq) and not (
            more or isinstance(right, ast.Constant)
        ):
            method = "equals" if isinstance(operator, ast.Eq) else "differs"
            call = _call(method, self._site(node), node.left, right)
        elif isinstance(operator, ast.Is | ast.IsNot) and type(getattr(right, "value", 0)) is bool:
            call = _call("is_constant", node.left, right)
        elif isinstance(operator, ast.Is | ast.IsNot) and not (
            more or isinstance(right, ast.Constant)
        ):
            names = "_ingot_left", "_ingot_right"
            same = ast.Compare(_load(names[0]), [ast.Is()], [_load(names[1])])
            test = ast.BoolOp(ast.Or(), [_call("before_identity_test", *map(_load, names)), same])
            call = ast.Call(_thunk(_at_head(test, node), *names), [node.left, right], [])
        else:
            return node
        is_negated = isinstance(operator, ast.NotIn | ast.IsNot)
        return ast.copy_location(_call("negation", call) if is_negated else call, node)

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        (loop, *more) = node.generators
        if any(x.is_async for x in node.generators) or not _can_delay(node):
            return self.generic_visit(node)
        added = ast.ListComp(node.elt, more) if more else ast.List([node.elt], ast.Load())
        test = ast.copy_location(ast.BoolOp(ast.And(), [*loop.ifs, ast.Constant(True)]), node)
        kept = self._test(ast.fix_missing_locations(test)) if loop.ifs else ast.Constant(True)
        pair = ast.Tuple([kept, _thunk(self.visit(ast.copy_location(added, node)))], ast.Load())
        only = ast.comprehension(loop.target, ast.Tuple([_load("_ingot_item")], ast.Load()), [], 0)
        each = _thunk(ast.copy_location(ast.ListComp(pair, [only]), node), "_ingot_item")
        call = _call("comprehension", self._site(node), self._iterable(loop.iter), each)
        return ast.copy_location(call, node)

    def _through_index(self, node: Any) -> Any:
        """Puts a chain such as `experts[best].layer(x)` into the arms of its subscript, if any."""
        lookup = node
        while isinstance(lookup, ast.Call | ast.Attribute):
            lookup = lookup.func if isinstance(lookup, ast.Call) else lookup.value
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not (is_read and self._is_lookup(lookup) and _can_delay(node)):
            return None
        operands = self._operands(lookup)
        use = _thunk(self.visit(node), _ITEMS, _INDEX)
        return ast.copy_location(_call("through_index", *operands, use), node)

    def visit_Subscript(self, node: Any) -> Any:
        return self._through_index(node) or self.generic_visit(node)

    visit_Attribute = visit_Subscript

    def visit_Call(self, node: ast.Call) -> Any:
        if chain := self._through_index(node):
            return chain
        name, parameters = _callee_name(node), self._definition.args
        match node.args:
            case [ast.GeneratorExp(item, loops), *_] if name in _EXHAUSTING:
                if self._is_deciding(node):
                    node.args[0] = ast.copy_location(ast.ListComp(item, loops), node)
        self.generic_visit(node)
        if (
            name == "super"
            and not node.args
            and (given := [*parameters.posonlyargs, *parameters.args])
        ):
            node.args = [_load("__class__"), _load(given[0].arg)]
        elif name in calls.NAMES:
            node.func = ast.copy_location(_call("callee", self._site(node), node.func), node.func)
        elif self._is_deciding(node):
            node.func = ast.copy_location(_call("deciding", self._site(node), node.func), node.func)
        return node


def _callee_name(call: ast.Call) -> str | None:
    match call.func:
        case ast.Name(id=name) | ast.Attribute(ast.Name(id="math" | "torch"), name):
            return name
        case ast.Attribute(_, name) if name in calls.METHODS:
            return name
    return None


def _test_of_pattern(pattern: ast.pattern, subject: str) -> ast.expr | None:
    """None for a pattern that takes its subject apart, or binds a name."""
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(_load(subject), [ast.Eq()], [value])
        case ast.MatchSingleton(value):
            return ast.Compare(_load(subject), [ast.Is()], [ast.Constant(value)])
        case ast.MatchAs(None, None):
            return ast.Constant(True)
        case ast.MatchOr(patterns):
            tests = [x for each in patterns if (x := _test_of_pattern(each, subject))]
            return ast.BoolOp(ast.Or(), tests) if len(tests) == len(patterns) else None
    return None


def _as_if(node: Any) -> Any:
    """Makes a statement of `x = a if test else b`, whose paths can then be kept apart."""
    if not isinstance(node, ast.Assign | ast.Return) or not isinstance(node.value, ast.IfExp):
        return node
    choice, arms = node.value, list[Any](map(copy.deepcopy, (node, node)))
    arms[0].value, arms[1].value = choice.body, choice.orelse
    return ast.copy_location(ast.If(choice.test, arms[:1], arms[1:]), node)
