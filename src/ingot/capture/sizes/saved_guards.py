"""Reads the conditions on input sizes that an exported program keeps as Python source."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from ingot import torch_compat
from ingot.capture.structure import Path
from ingot.lower.symbolic import NotASizeError

# `SizeTable` matches PyTorch's sympy functions by name, so an undefined function serves for each.
_FUNCTIONS: Mapping[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Div: sympy.Function("FloatTrueDiv"),
    ast.FloorDiv: sympy.Function("FloorDiv"),
    ast.Mod: sympy.Function("Mod"),
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Not: sympy.Not,
    "abs": sympy.Function("Abs"),
    "max": sympy.Function("Max"),
    "min": sympy.Function("Min"),
    "sym_max": sympy.Function("Max"),
    "sym_min": sympy.Function("Min"),
    "float": sympy.Function("ToFloat"),
    "sym_float": sympy.Function("ToFloat"),
    "floor": sympy.Function("FloorToInt"),
    "ceil": sympy.Function("CeilToInt"),
    "trunc": sympy.Function("TruncToInt"),
    "int": sympy.Function("TruncToInt"),
}


def parse_guard(code: str, inputs: Mapping[Path, torch.Tensor]) -> Any:
    """Parses a guard into a sympy expression in the sizes of `inputs`."""

    def convert(node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool() | int() | float() as value):
                return sympy.sympify(value)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return apply(type(op), [left, right])
            case ast.UnaryOp(unary, operand):
                return apply(type(unary), [operand])
            case ast.BoolOp(connective, values):
                return apply(type(connective), values)
            case ast.Subscript(
                ast.Call(ast.Attribute(tensor, "size" | "stride" as method)), ast.Constant(axis)
            ):
                return torch_compat.expression(getattr(find(tensor), method)()[axis])
            case ast.Call(ast.Attribute(tensor, "storage_offset")):
                return torch_compat.expression(find(tensor).storage_offset())
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return apply(name, operands)
        raise unreadable

    def apply(function: object, operands: Sequence[ast.expr]) -> Any:
        if function not in _FUNCTIONS:
            raise unreadable
        return _FUNCTIONS[function](*map(convert, operands))

    def find(node: ast.expr) -> torch.Tensor:
        first, *rest = _path(node) or ("",)
        # A guard names the `*args` or `**kwargs` parameter, but the program names its members.
        candidates = [
            (first, *rest),
            (*(f"{first}_{key}" for key in rest[:1]), *rest[1:]),
            (*rest,),
        ]
        if first == "flat_args" and (first, *rest) not in inputs:
            return list(inputs.values())[int(str(rest[0]))]
        for path in candidates:
            if path in inputs:
                return inputs[path]
        raise unreadable

    unreadable = NotASizeError(f"the condition {code} cannot be checked; make those axes static")
    return convert(ast.parse(code.strip(), mode="eval").body)


def _path(node: ast.expr) -> Path:
    match node:
        case ast.Subscript(outer, ast.Constant(str() | int() as key)) | ast.Attribute(outer, key):
            return (*_path(outer), key)
    return ()
