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
from collections.abc import Iterator, Sequence
from typing import Any

from ingot.capture.flow import syntax_trees
from ingot.capture.flow.emitting import (
    SUSPENDS,
    at_head,
    load,
    parameters_named,
    runtime_call,
)
from ingot.capture.flow.exits import Exit
from ingot.capture.flow.expressions import INDEX, ITEMS, ExpressionRewriter, RewriteRequest

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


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


class _Function(ExpressionRewriter):
    """Rewrites one function. `visit` rewrites the statements that have no blocks."""

    def __init__(self, definition: Any, request: RewriteRequest) -> None:
        super().__init__(definition, request)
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
        self._keeps_blocks = uses_frame or any(isinstance(x, SUSPENDS) for x in own)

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
            whole.append(ast.Return(runtime_call("function", body, self._private)))
            whole += [ast.Assign(stores, ast.Constant(None))] if stores else []
            definition.body = [
                at_head(x, definition) for x in (*self._declared(self._free), *whole)
            ]
        return definition

    def _declared(self, variables: Sequence[str]) -> list[ast.stmt]:
        kinds = ((ast.Global, self._globals), (ast.Nonlocal, variables))
        return [kind(list(names)) for kind, names in kinds if names]

    def _define(self, out: list[ast.stmt], body: list[ast.stmt], at: Any, *names: str) -> ast.expr:
        name = self._temporary()
        # The outermost block names every variable, which gives the runtime their cells.
        variables = {*self._locals, *self._free}
        if at is not self._definition:
            variables &= set(_bound_names(ast.Module(body, [])))
        statements = [*self._declared(sorted(variables)), *body] or [ast.Pass()]
        fields: Any = {"decorator_list": [], "type_params": []}
        out.append(
            at_head(ast.FunctionDef(name, parameters_named(*names), statements, **fields), at)
        )
        return load(name)

    def _nested(self, out: list[ast.stmt], statements: Sequence[ast.stmt], at: Any) -> ast.expr:
        """Defines a function for a block, and returns its name; or None for an empty block."""
        return self._define(out, self._block(statements), at) if statements else ast.Constant(None)

    def _propagate(self, out: list[ast.stmt], call: ast.Call, at: Any) -> None:
        test = ast.NamedExpr(ast.Name("_ingot_exit", ast.Store()), call)
        out.append(at_head(ast.If(test, [ast.Return(load("_ingot_exit"))], []), at))

    def _is_split(self, node: Any) -> bool:
        if isinstance(node, ast.Assign) and self._is_lookup(node.value):
            return node.lineno in self._request.split
        if not isinstance(node, ast.If | ast.While | ast.For):
            return False
        inner = (*node.body, *node.orelse) if isinstance(node, ast.If) else ()
        return node.lineno in self._request.split or any(map(self._is_split, map(_as_if, inner)))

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
        name, chain = self._temporary(), list[ast.stmt]()
        for case in reversed(node.cases):
            if (test := _test_of_pattern(case.pattern, name)) is None:
                return [node]
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            always = isinstance(test, ast.Constant)
            chain = case.body if always else [at_head(ast.If(test, case.body, chain), case.pattern)]
        subject = at_head(ast.Assign([ast.Name(name, ast.Store())], node.subject), node)
        return list(map(ast.fix_missing_locations, (subject, *chain)))

    def _statement(self, out: list[ast.stmt], node: Any, rest: Sequence[ast.stmt]) -> None:
        """`rest` is the remainder of the block, if the statement takes that in."""

        def nested(*statements: ast.stmt) -> ast.expr:
            return self._nested(out, statements, node)

        def at_index(lookup: Any) -> None:
            operands = self._operands(lookup)
            use = self._define(out, self._block([node, *rest]), node, ITEMS, INDEX)
            self._propagate(out, runtime_call("at_index", *operands, use), node)

        site = self._site(node)
        match node:
            case ast.Assign(_, lookup) if self._is_split(node):
                at_index(lookup)
            case ast.Assign([lookup], value) if self._is_lookup(lookup):
                node.value = load(name := self._temporary())  # It comes first.
                out += self._block(
                    [at_head(ast.Assign([ast.Name(name, ast.Store())], value), node)]
                )
                at_index(lookup)
            case ast.AugAssign(lookup) if self._is_lookup(lookup):
                at_index(lookup)
            case ast.If(test, body, orelse):
                arms = nested(*body, *copy.deepcopy(rest)), nested(*orelse, *rest)
                self._propagate(out, runtime_call("branch", site, self._test(test), *arms), node)
            case ast.While(test, body, orelse):
                asks = self._define(
                    out, [ast.copy_location(ast.Return(self._test(test)), test)], node
                )
                blocks = nested(*body), nested(*orelse), nested(*rest)
                self._propagate(out, runtime_call("while_loop", site, asks, *blocks), node)
            case ast.For(target, items, body, orelse):
                take = at_head(ast.Assign([target], load("_ingot_item")), node)
                round = self._define(out, self._block([take, *body]), node, "_ingot_item")
                blocks = round, nested(*orelse), nested(*rest)
                self._propagate(
                    out, runtime_call("for_loop", site, self._iterable(items), *blocks), node
                )
            case ast.With() | ast.Try() | ast.TryStar():
                self._guarded(out, node)
            case ast.Match():
                patterns = (x for case in node.cases for x in ast.walk(case.pattern))
                classes = [ast.unparse(x.cls) for x in patterns if isinstance(x, ast.MatchClass)]
                subject = runtime_call("subject", self.visit(node.subject), " ".join(classes))
                node.subject = at_head(subject, node)
                for case in node.cases:
                    case.body = self._block(case.body) or [ast.Pass()]
                out.append(node)
            case ast.Assert(test, message):
                error = ast.Call(load("AssertionError"), [message] if message else [], [])
                failure = at_head(ast.Raise(at_head(error, node), None), node)
                check = ast.If(ast.UnaryOp(ast.Not(), test), [failure], [])
                self._statement(out, ast.fix_missing_locations(at_head(check, node)), [])
            case ast.Expr(ast.Call(args=[test, message])) if syntax_trees.is_assertion(node):
                self._statement(out, ast.copy_location(ast.Assert(test, message), node), [])
            case ast.Return(value):
                given = self.visit(value) if value else None
                out.append(at_head(ast.Return(runtime_call("returns", given)), node))
            case ast.Break() | ast.Continue():
                exit = Exit.BREAK if isinstance(node, ast.Break) else Exit.CONTINUE
                out.append(at_head(ast.Return(runtime_call("jump", int(exit))), node))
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
            call = runtime_call("block", self._nested(out, statements, statements[0]))
            if earlier:  # An `else` block runs only if the body has not jumped.
                call = runtime_call("after", self._site(node), earlier, call.args[0])
            return [at_head(ast.Assign([ast.Name(ending, ast.Store())], call), statements[0])]

        ending = self._temporary()
        out.append(at_head(ast.Assign([ast.Name(ending, ast.Store())], ast.Constant(None)), node))
        node.body = block(node.body)
        if isinstance(node, ast.With):
            node.items = list(map(self.visit, node.items))
        else:
            for handler in node.handlers:
                handler.body = block(handler.body)
            node.orelse = node.orelse and block(node.orelse, load(ending))
            if node.finalbody:
                last = runtime_call("block", self._nested(out, node.finalbody, node))
                node.finalbody = []
                self._propagate(
                    node.finalbody, runtime_call("resume", self._site(node), last), node
                )
        out.append(node)
        self._propagate(out, runtime_call("resume", self._site(node), load(ending)), node)

    def visit_FunctionDef(self, node: Any) -> Any:
        return _Function(node, self._request).run()

    visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: Any) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef


def _test_of_pattern(pattern: ast.pattern, subject: str) -> ast.expr | None:
    """None for a pattern that takes its subject apart, or binds a name."""
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(load(subject), [ast.Eq()], [value])
        case ast.MatchSingleton(value):
            return ast.Compare(load(subject), [ast.Is()], [ast.Constant(value)])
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
