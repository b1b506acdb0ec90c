"""Makes the nodes of which rewritten code consists."""

import ast
from typing import Any

RUNTIME = "\0the runtime of staged control flow"
"""A constant that stands for the runtime. A function cannot gain a global or a free variable."""

SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await)


def runtime_call(method: str, *arguments: Any) -> ast.Call:
    given = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments]
    return ast.Call(ast.Attribute(ast.Constant(RUNTIME), method, ast.Load()), given, [])


def parameters_named(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(x) for x in names], None, [], [], None, [])


def thunk(value: ast.expr, *names: str) -> ast.Lambda:
    return ast.copy_location(ast.Lambda(parameters_named(*names), value), value)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def can_delay(*expressions: ast.AST) -> bool:
    """Whether these mean the same inside a lambda."""
    nodes = (x for expression in expressions for x in ast.walk(expression))
    return not any(isinstance(x, (ast.NamedExpr, *SUSPENDS)) for x in nodes)


def at_head(new: Any, old: Any) -> Any:
    """Places a node on the first line of another, so that tracebacks show that line."""
    new.lineno = new.end_lineno = old.lineno
    new.col_offset = new.end_col_offset = old.col_offset
    return new
