"""Finds all that a Python function mentions, whichever way its branches go.

What it only compares with, or matches against, is left out: it cannot make any of that.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from ingot import torch_compat

_Definition: TypeAlias = ast.FunctionDef | ast.Lambda
_UNKNOWN = object()
_SEQUENCE = re.compile(r"(list|tuple|Sequence)\[.*\]")
_OPERATORS: Mapping[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul", ast.USub: "neg"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.Invert: "invert"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


@dataclass
class Mentions:
    objects: list[object] = field(default_factory=list)
    """Literals, and the values of global and enclosing names."""
    attributes: set[str] = field(default_factory=set)
    """Those of objects that only a call knows. An operator counts as its method, as `__add__`."""
    patterns: set[str] = field(default_factory=set)
    """A regular expression for each f-string."""
    is_complete: bool = True
    """False if the source of some function is not to be had."""


class Reader:
    """Reads each function once."""

    def __init__(self) -> None:
        self._own = functools.cache(self._read)

    def reachable(
        self,
        roots: Iterable[object],
        follows: Callable[[str], bool],
        methods: Callable[[str], Iterable[object]],
        closed: Iterable[object] = (),
    ) -> Mentions:
        """All that the roots mention, directly or through other code.

        `follows` says which modules to enter, and `methods` what an attribute's name may stand for.
        A class counts with all its methods, unless it is among the `closed`.
        """
        found, pending, seen = Mentions(), list(roots), set(map(id, closed))
        while pending:
            if id(item := pending.pop()) in seen:
                continue
            seen.add(id(item))
            found.objects.append(item)
            if not isinstance(item, FunctionType):
                pending += _parts(item, follows)
            elif follows(item.__globals__.get("__name__", "")):
                own = self._own(item)
                pending += own.objects
                pending += (x for name in own.attributes - found.attributes for x in methods(name))
                found.attributes |= own.attributes
                found.patterns |= own.patterns
                found.is_complete &= own.is_complete
            elif hasattr(item, "__wrapped__"):
                pending.append(item.__wrapped__)
        return found

    def _read(self, function: FunctionType) -> Mentions:
        code, visitor = function.__code__, _Visitor(function)
        lines = linecache.getlines(code.co_filename, function.__globals__)
        # Lambdas that share a line cannot be told apart, so each counts for all.
        nodes = _definitions("".join(lines)).get((code.co_name, code.co_firstlineno), [])
        for node in nodes:
            visitor.visit_body(node)
        found = visitor.found
        found.objects += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        found.is_complete = bool(nodes)
        return found


@functools.lru_cache(maxsize=256)
def _definitions(source: str) -> Mapping[tuple[str, int], list[_Definition]]:
    """By name and first line."""
    found: defaultdict[tuple[str, int], list[_Definition]] = defaultdict(list)
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                found[node.name, first].append(node)
            elif isinstance(node, ast.Lambda):
                found["<lambda>", node.lineno].append(node)
    return found


def _parts(item: object, follows: Callable[[str], bool]) -> Iterable[object]:
    match item:
        case functools.partial():
            return item.func, *item.args, *item.keywords.values()
        case MethodType():
            return item.__func__, item.__self__
        case staticmethod() | classmethod():
            return [item.__func__]
        case property():
            return [item.fget]
        case functools.cached_property():
            return [item.func]
        case tuple() | list():
            return item
        case Mapping():
            return item.values()
        case type():
            members = (x for x in vars(item).values() if not _is_generated(x))
            return (*item.__bases__, *members) if follows(item.__module__) else ()
        case ModuleType():
            return ()
    state = getattr(item, "__dict__", {})
    if follows(type(item).__module__):
        return type(item), *state.values()
    return [state["__wrapped__"]] if "__wrapped__" in state else ()


def _is_generated(member: object) -> bool:
    """As the methods of a dataclass are, which have no source and only handle its fields."""
    if not isinstance(member, FunctionType) or not member.__name__.startswith("__"):
        return False
    return bool(inspect.unwrap(member).__code__.co_filename == "<string>")


def special_method(item: object) -> str | None:
    """The method that a built-in function calls: `__mul__` for `operator.mul`."""
    if not isinstance(item, BuiltinFunctionType):
        return None
    if item.__module__ == "_operator" or item in (abs, pow, round):
        return f"__{item.__name__.rstrip('_')}__"
    return "__add__" if item is sum else None


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


class _Visitor(ast.NodeVisitor):
    def __init__(self, function: FunctionType) -> None:
        self.found, self._containers, code = Mentions(), set[str](), function.__code__
        spaces = function.__globals__, vars(builtins)
        used = set(_global_names(code)) - {*code.co_varnames, *code.co_cellvars}
        self._values = {k: space[k] for space in spaces[::-1] for k in used if k in space}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # A cell may be empty.
                self._values[name] = cell.cell_contents

    def _value(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name, ast.Load()):
                return self._values.get(name, _UNKNOWN)
            case ast.Attribute(owner, name):
                space = self._value(owner)
                if isinstance(space, ModuleType | type) or torch_compat.is_packet(space):
                    return getattr(space, name, _UNKNOWN)
        return _UNKNOWN

    def _is_fixed(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return all(map(self._is_fixed, node.elts))
        return self._value(node) is not _UNKNOWN

    def visit(self, node: ast.AST) -> None:
        if (value := self._value(node)) is not _UNKNOWN:
            self.found.objects.append(value)
            if method := special_method(value):
                self.found.attributes.add(method)
        elif type(node) in _OPERATORS:
            self.found.attributes.add(f"__{_OPERATORS[type(node)]}__")
        else:
            self._visit_all(self._enter(node))

    def visit_body(self, node: _Definition) -> None:
        self._containers = _containers(node)
        self._visit_all(node.body if isinstance(node.body, list) else [node.body])

    def _visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def _enter(self, node: ast.AST) -> Iterable[ast.AST | None]:
        """Notes what the node itself mentions, and gives the parts of it that count."""
        match node:
            case ast.Attribute(attr=name):
                self.found.attributes.add(name)
            case ast.Subscript(ast.Attribute(attr="shape")):
                pass
            case ast.Subscript(ast.Name(name)) if name in self._containers:
                pass
            case ast.Subscript(slice=index, ctx=ast.Store()):
                self.found.attributes.add("__setitem__")
            case ast.Subscript(slice=index) if not _is_basic(index):
                self.found.attributes.add("__getitem__")
            case ast.JoinedStr(parts):
                texts = (x.value if isinstance(x, ast.Constant) else None for x in parts)
                self.found.patterns.add("".join(re.escape(str(x)) if x else ".*" for x in texts))
                return (x for x in parts if not isinstance(x, ast.Constant))
            case ast.Import(aliases):
                for alias in aliases:
                    top = alias.name if alias.asname else alias.name.partition(".")[0]
                    self._values[alias.asname or top] = sys.modules.get(top, _UNKNOWN)
            case ast.ImportFrom(module, aliases):
                for alias in aliases:
                    value = getattr(sys.modules.get(module or ""), alias.name, _UNKNOWN)
                    self._values[alias.asname or alias.name] = value
            case ast.Compare(left, operators, others):
                return *operators, *(x for x in (left, *others) if not self._is_fixed(x))
            case ast.Call(function, [subject, _]) if self._value(function) is isinstance:
                return [subject]
            case ast.match_case(_, guard, body):
                return guard, *body
            case ast.AnnAssign(value=value):
                return [value]
            case ast.FunctionDef(args=given, body=body, decorator_list=decorators):
                return *given.defaults, *given.kw_defaults, *decorators, *body
            case ast.Raise(ast.Call(error)):
                return [error]
        return ast.iter_child_nodes(node)


def _containers(function: _Definition) -> set[str]:
    """The local names that only ever hold a list or the like, so that indexing them is Python's."""
    bindings, plain = Counter[str](), Counter[str]()
    for node in ast.walk(function):
        match node:
            case ast.Name(name, ast.Store()):
                bindings[name] += 1
            case ast.arg(name, annotation):
                bindings[name] += 1
                plain[name] += bool(annotation and _SEQUENCE.fullmatch(ast.unparse(annotation)))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                plain[name] += _is_container(value)
    return {name for name, count in bindings.items() if plain[name] == count}


def _is_container(value: ast.expr | None) -> bool:
    match value:
        case ast.BinOp(left, ast.Add() | ast.Mult()):
            return _is_container(left)
        case ast.Call(ast.Name("list" | "tuple" | "dict" | "sorted")) | ast.Attribute(attr="shape"):
            return True
    return isinstance(value, ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp)


def _is_basic(index: ast.expr) -> bool:
    """Whether an index is seen to take a view, as literals and slices do."""
    match index:
        case ast.Tuple(items):
            return all(map(_is_basic, items))
        case ast.UnaryOp(operand=operand):
            return _is_basic(operand)
    return isinstance(index, ast.Constant | ast.Slice)


def functions_of(kind: type, name: str) -> list[object]:
    """The method or property that a class itself defines by that name, if any."""
    found = vars(kind).get(name)
    return (
        [found] if isinstance(found, FunctionType | property) and not _is_generated(found) else []
    )
