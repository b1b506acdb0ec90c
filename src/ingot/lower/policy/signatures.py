"""Fits the parameters of a rule to the schema of its operator, by position."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch

from ingot import torch_compat
from ingot.errors import IngotError
from ingot.lower.lowering import OpOverload

_PLAIN = ("Int", "SymInt", "Float", "Bool", "String")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def fitted(function: Callable[..., Any], operator: OpOverload) -> Callable[..., Any]:
    """`function`, to be called as the operator is: by keyword for what follows the schema's `*`."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # A built-in function does not tell.
        return function
    arguments = torch_compat.parameters(operator)
    try:
        takers = _takers(signature, arguments)
    except ValueError as error:
        name = getattr(function, "__name__", "the rule")
        raise IngotError(
            f"{name}({', '.join(signature.parameters)}) does not fit {operator}: {error}; "
            f"the schema is {torch_compat.schema(operator)}"
        ) from None
    wanted = [argument.name if argument.keyword_only else None for argument in arguments]
    keywords = [_keyword(*pair) for pair in zip(takers, arguments, strict=True)]
    if keywords == wanted:
        return function

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *(kwargs[argument.name] for argument in arguments[len(args) :])]
        pairs = list(zip(keywords, values, strict=True))
        return function(*(x for key, x in pairs if not key), **{key: x for key, x in pairs if key})

    return renamed


def _takers(
    signature: inspect.Signature, arguments: tuple[torch_compat.SchemaParameter, ...]
) -> list[Parameter]:
    """The parameter that takes each argument. One that is passed by keyword keeps its name."""
    rest = {p.kind: p for p in signature.parameters.values() if p.kind in _VARIADIC}
    free = {name: p for name, p in signature.parameters.items() if p.kind not in _VARIADIC}
    keywords = {argument.name for argument in arguments if argument.keyword_only}
    takers = []
    for argument in arguments:
        taker: Parameter | None
        if argument.keyword_only:
            taker = next((p for p in free.values() if p.name not in keywords), None)
            if taker is None or taker.default is not Parameter.empty:
                # Beside **kwargs, an optional parameter of another name is for another overload.
                taker = rest.get(Parameter.VAR_KEYWORD, taker)
            taker = free.get(argument.name, taker)
        else:
            taker = next(iter(free.values()), None)
            if taker and taker.kind is Parameter.KEYWORD_ONLY and Parameter.VAR_POSITIONAL in rest:
                taker = None
        taker = taker or rest.get(Parameter.VAR_POSITIONAL)
        if taker is None:
            raise ValueError(f"it has no parameter for '{argument.name}'")
        if taker.kind not in _VARIADIC:
            _check_annotation(free.pop(taker.name), argument)
        takers.append(taker)
    for extra in free.values():
        if extra.default is Parameter.empty:
            raise ValueError(f"there is no argument for its parameter '{extra.name}'")
    return takers


def _check_annotation(parameter: Parameter, argument: torch_compat.SchemaParameter) -> None:
    """A tensor in the place of a number, or the reverse, shows that the order is wrong."""
    annotation, kind = parameter.annotation, argument.type.removeprefix("Optional[").rstrip("]")
    if annotation is torch.Tensor and kind.removeprefix("List[") in _PLAIN:
        raise ValueError(f"'{parameter.name}' is a tensor, but '{argument.name}' there is not")
    if kind == "Tensor" and annotation in (int, bool, str):
        raise ValueError(f"'{parameter.name}' is not a tensor, but '{argument.name}' there is")


def _keyword(taker: Parameter, argument: torch_compat.SchemaParameter) -> str | None:
    if taker.kind is Parameter.VAR_KEYWORD:
        return argument.name
    may_be_named = taker.kind is Parameter.POSITIONAL_OR_KEYWORD and argument.keyword_only
    return taker.name if may_be_named or taker.kind is Parameter.KEYWORD_ONLY else None
