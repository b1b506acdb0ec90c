"""The arguments of an entry point: their names, their nesting, and their ports."""

import functools
import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ingot import torch_compat
from ingot.capture import structure
from ingot.capture.structure import Path, Structure
from ingot.errors import IngotError


@dataclass(frozen=True)
class Arguments:
    """Example arguments by name. The first `positional` of them can be passed by position."""

    values: Mapping[str, Any]
    positional: int
    structures: tuple[Structure, ...]
    tensors: tuple[Any, ...]
    ordered: tuple[str, ...] = ()
    """As in `Convention`."""

    @staticmethod
    def of(values: Mapping[str, Any], positional: int) -> "Arguments":
        flat = [structure.flatten(value, name) for name, value in values.items()]
        tensors = tuple(tensor for _, leaves in flat for tensor in leaves)
        return Arguments(values, positional, tuple(shape for shape, _ in flat), tensors)

    @property
    def paths(self) -> list[Path]:
        return [path for argument in self.structures for path in argument.paths]

    @property
    def ports(self) -> tuple[str, ...]:
        return structure.port_names(self.paths)

    def rebuild(self, tensors: Sequence[Any]) -> list[Any]:
        """The arguments in order, with `tensors` in place of their own."""
        remaining = iter(tensors)
        return [argument.rebuild(remaining) for argument in self.structures]


@dataclass(frozen=True)
class BoundExamples:
    arguments: Arguments
    unnamed: int
    """How many were given by position. The rest are passed by name, as decorators may expect."""
    groups: Mapping[str, tuple[str, ...] | dict[str, str]]
    """For a `*args` or `**kwargs` parameter, the names of the arguments that it collects."""


def bind_examples(function: Callable[..., Any], examples: Any) -> BoundExamples:
    """Binds `examples`, which is a tuple of arguments, a dict of them by name, or just one."""
    if examples is None:
        examples = ()
    by_name = isinstance(examples, Mapping)
    args = () if by_name else tuple(examples) if type(examples) in (tuple, list) else (examples,)
    signature = _signature(function)
    try:
        bound = signature.bind(*args, **(examples if by_name else {}))
    except TypeError as error:
        raise IngotError(f"the example inputs do not fit the model: {error}") from None
    values: dict[str, Any] = {}
    groups: dict[str, tuple[str, ...] | dict[str, str]] = {}
    for name, value in bound.arguments.items():
        match signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                groups[name] = tuple(f"{name}_{position}" for position in range(len(value)))
                values.update(zip(groups[name], value, strict=True))
            case inspect.Parameter.VAR_KEYWORD:
                groups[name] = {key: key for key in value}
                values.update(value)
            case _:
                values[name] = value
    return BoundExamples(Arguments.of(values, len(bound.args)), len(args), groups)


def _parameter(declared: torch_compat.SchemaParameter) -> inspect.Parameter:
    """Each gets a default, since the operator itself reports a missing argument."""
    name = f"{declared.name}_" if keyword.iskeyword(declared.name) else declared.name
    if declared.keyword_only:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if isinstance(function, torch_compat.OpOverload):
        return inspect.Signature(list(map(_parameter, torch_compat.parameters(function))))
    if isinstance(function, functools.partial) and isinstance(function.func, nn.Module):
        function = functools.partial(function.func.forward, *function.args, **function.keywords)
    try:
        return inspect.signature(function)
    except ValueError:  # Built-in functions have no signature.
        return inspect.signature(lambda *inputs, **keywords: None)
