"""Matches the parameters of a rule to the schema of its operator, by position."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch

from ingot import torch_compat
from ingot.errors import IngotError
from ingot.lower.lowering import OpOverload

_NON_TENSOR_TYPES = ("Int", "SymInt", "Float", "Bool", "String")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def fitted(function: Callable[..., Any], operator: OpOverload) -> Callable[..., Any]:
    """Adapts `function` to be called like the operator: by keyword after the schema's `*`."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return function
    arguments = torch_compat.parameters(operator)
    try:
        receivers = _match_parameters(signature, arguments)
    except ValueError as error:
        name = getattr(function, "__name__", "the rule")
        raise IngotError(
            f"{name}({', '.join(signature.parameters)}) does not fit {operator}: {error}; "
            f"the schema is {torch_compat.schema(operator)}"
        ) from None
    wanted = [argument.name if argument.keyword_only else None for argument in arguments]
    keywords = [_keyword(*pair) for pair in zip(receivers, arguments, strict=True)]
    if keywords == wanted:
        return function

    @functools.wraps(function)
    def renamed(*args: Any, **kwargs: Any) -> Any:
        values = [*args, *(kwargs[argument.name] for argument in arguments[len(args) :])]
        pairs = list(zip(keywords, values, strict=True))
        return function(*(x for key, x in pairs if not key), **{key: x for key, x in pairs if key})

    return renamed


def _match_parameters(
    signature: inspect.Signature, arguments: tuple[torch_compat.SchemaParameter, ...]
) -> list[Parameter]:
    """Finds the parameter that receives each argument. Keyword arguments match by name first."""
    variadic = {p.kind: p for p in signature.parameters.values() if p.kind in _VARIADIC}
    unmatched = {name: p for name, p in signature.parameters.items() if p.kind not in _VARIADIC}
    keywords = {argument.name for argument in arguments if argument.keyword_only}
    receivers = []
    for argument in arguments:
        receiver: Parameter | None
        if argument.keyword_only:
            receiver = next((p for p in unmatched.values() if p.name not in keywords), None)
            if receiver is None or receiver.default is not Parameter.empty:
                # Prefer **kwargs: an optional parameter with another name serves another overload.
                receiver = variadic.get(Parameter.VAR_KEYWORD, receiver)
            receiver = unmatched.get(argument.name, receiver)
        else:
            receiver = next(iter(unmatched.values()), None)
            is_keyword_only = receiver and receiver.kind is Parameter.KEYWORD_ONLY
            if is_keyword_only and Parameter.VAR_POSITIONAL in variadic:
                receiver = None
        receiver = receiver or variadic.get(Parameter.VAR_POSITIONAL)
        if receiver is None:
            raise ValueError(f"it has no parameter for '{argument.name}'")
        if receiver.kind not in _VARIADIC:
            _check_annotation(unmatched.pop(receiver.name), argument)
        receivers.append(receiver)
    for extra in unmatched.values():
        if extra.default is Parameter.empty:
            raise ValueError(f"there is no argument for its parameter '{extra.name}'")
    return receivers


def _check_annotation(parameter: Parameter, argument: torch_compat.SchemaParameter) -> None:
    """Rejects a tensor where the schema has a number, or the reverse: the order is wrong."""
    annotation, kind = parameter.annotation, argument.type.removeprefix("Optional[").rstrip("]")
    if annotation is torch.Tensor and kind.removeprefix("List[") in _NON_TENSOR_TYPES:
        raise ValueError(f"'{parameter.name}' is a tensor, but '{argument.name}' there is not")
    if kind == "Tensor" and annotation in (int, bool, str):
        raise ValueError(f"'{parameter.name}' is not a tensor, but '{argument.name}' there is")


def _keyword(receiver: Parameter, argument: torch_compat.SchemaParameter) -> str | None:
    if receiver.kind is Parameter.VAR_KEYWORD:
        return argument.name
    may_be_named = receiver.kind is Parameter.POSITIONAL_OR_KEYWORD and argument.keyword_only
    return receiver.name if may_be_named or receiver.kind is Parameter.KEYWORD_ONLY else None
