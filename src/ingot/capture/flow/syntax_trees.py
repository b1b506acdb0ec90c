"""Finds the syntax tree of a running function in its source file."""

import __future__

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeAlias

from ingot.capture.flow.signals import Site

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag

_WITH_MEANING = frozenset(
    (*dis.hasconst, *dis.hasname, *dis.hascompare, dis.opmap["BINARY_OP"], dis.opmap["STORE_FAST"])
) - {dis.opmap.get("KW_NAMES")}


@dataclass(frozen=True)
class Located:
    definition: Definition
    ancestors: tuple[ast.AST, ...]

    @property
    def class_name(self) -> str | None:
        return next((x.name for x in self.ancestors[::-1] if isinstance(x, ast.ClassDef)), None)


def tree_of(file: str) -> ast.Module:
    """Empty if the source is missing."""
    return _parsed("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def covers(node: Any, line: int) -> bool:
    return bool(first_line(node) <= line <= node.end_lineno)


def first_line(node: Any) -> int:
    return int(min(x.lineno for x in (node, *getattr(node, "decorator_list", ()))))


def nodes_around(
    node: ast.AST, line: int, *above: ast.AST
) -> Iterator[tuple[Any, tuple[ast.AST, ...]]]:
    """Yields each node that covers a line, with its ancestors. Outer ones come first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or covers(child, line):
            yield child, (*above, node)
            yield from nodes_around(child, line, *above, node)


def locate(code: CodeType) -> Located | None:
    """The definition that compiles to `code`. None if the source is gone, or has been edited."""
    for node, ancestors in nodes_around(tree_of(code.co_filename), code.co_firstlineno):
        if isinstance(node, Definition) and first_line(node) == code.co_firstlineno:
            found = Located(node, ancestors)
            if _meaning(compiled(found, node, code), node) == _meaning(code, node):
                return found
    return None


def compiled(found: Located, definition: Definition, like: CodeType) -> CodeType:
    """Compiles a definition as if it stood where `like` was compiled."""
    free = " = ".join(x for x in ("_ingot", *like.co_freevars) if x != "__class__")
    header = f"class {found.class_name}:\n" if found.class_name else "if True:\n"
    module: Any = ast.parse(f"{header} def _ingot_outer():\n  {free} = None")
    if isinstance(definition, ast.Lambda):
        statement: ast.stmt = ast.Expr(definition)
    else:  # Under its own name, it would hide a global that it calls.
        statement = ast.FunctionDef(**{**vars(definition), "name": "_ingot_function"})
    module.body[0].body[0].body.append(statement)
    flags = like.co_flags & _POSTPONED_ANNOTATIONS
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True)
    while code.co_name != "_ingot_outer":
        code = inner_code(code)[-1]
    return inner_code(code)[-1]


def inner_code(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if isinstance(x, CodeType)]


def _meaning(code: CodeType, definition: Definition) -> Any:
    """What a function does, less its assertions, which test runners rewrite on import."""
    asserts = [x for x in ast.walk(definition) if isinstance(x, ast.Assert)]

    def operations(code: CodeType, depth: int) -> Iterator[Any]:
        for each in dis.get_instructions(code):
            at = each.positions
            if at and at.lineno and not any(covers(x, at.lineno) for x in asserts):
                if isinstance(each.argval, CodeType):
                    yield from operations(each.argval, depth + 1)
                elif each.opcode in _WITH_MEANING and each.argval is not None:
                    value = each.argval
                    if not _may_be_names(value):
                        yield depth, at, value if isinstance(value, frozenset) else repr(value)

    return set(operations(code, 0))


def _may_be_names(constant: Any) -> bool:
    """How keywords and qualified names are compiled depends on the code around a function."""
    if isinstance(constant, tuple):
        return all(isinstance(x, str) for x in constant)
    return isinstance(constant, str) and "<locals>" in constant


def function_at(file: str, line: int) -> Site | None:
    """The `def` line of the innermost function around a line."""
    found = [x for x, _ in nodes_around(tree_of(file), line) if isinstance(x, ast.FunctionDef)]
    return Site(file, found[-1].lineno) if found else None


def is_assertion(node: ast.AST) -> bool:
    """An `assert`, or the call that stands for one in code that `torch.fx` must trace."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("torch"), "_assert"), [_, _] as given, [])):
            return not any(isinstance(x, ast.Starred) for x in given)
    return isinstance(node, ast.Assert)


def only_raises(file: str, line: int) -> bool:
    """Whether a line is in an assertion, or in an `if` that does nothing but raise."""
    return any(
        is_assertion(node)
        or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise) and not node.orelse)
        for node, _ in nodes_around(tree_of(file), line)
    )


def handlers_around(frame: FrameType) -> Iterator[ast.ExceptHandler]:
    """The handlers of the `try` and `with suppress` statements in whose bodies a frame is."""
    line, found = frame.f_lineno, list[ast.ExceptHandler]()
    for node, _ in nodes_around(tree_of(frame.f_code.co_filename), line):
        if isinstance(node, Definition):
            found.clear()
        elif isinstance(node, ast.Try) and any(covers(x, line) for x in node.body):
            found += node.handlers
        elif isinstance(node, ast.With) and any(covers(x, line) for x in node.body):
            calls = (x.context_expr for x in node.items if isinstance(x.context_expr, ast.Call))
            kinds = (x.args for x in calls if ast.unparse(x.func).endswith("suppress"))
            found += (
                ast.ExceptHandler(ast.Tuple(x, ast.Load()), None, [ast.Pass()]) for x in kinds
            )
    return iter(found)
