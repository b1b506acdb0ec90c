"""Ordinary modules that hold the attributes of TorchScript modules, and run their methods."""

import contextlib
import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ingot.capture.torchscript import numbers, operators
from ingot.capture.torchscript.translation import translated
from ingot.lower.tensors import identity
from ingot.torch_compat import torchscript


class ScriptMirror(nn.Module):
    """Shares its tensors' memory with the script. A capture changes neither."""


class Mirrors:
    """Makes one mirror for each module, so that the methods of a module share its state."""

    def __init__(self) -> None:
        self._modules: dict[Any, ScriptMirror] = {}
        self._weights: dict[Any, _Weight] = {}
        self._containers: list[tuple[tuple[Any, str], Any]] = []

    def callable_for(self, script: Any) -> Any:
        """What to capture in place of a module, a method or a function."""
        if isinstance(script, torch.jit.ScriptFunction):
            return _as_python(script, None)
        if isinstance(script, nn.Module):
            return self._with_methods(script, ["forward"])
        owner = self._with_methods(torchscript.module_of(script), [script.name])
        return getattr(owner, script.name)

    @contextlib.contextmanager
    def in_place_of_scripts(self, roots: Iterable[nn.Module]) -> Iterator[bool]:
        """Replaces the scripts among these modules' descendants. Yields whether there are any."""
        plain = (x for root in roots for x in root.modules() if not torchscript.is_script(x))
        children = [(x, *child) for x in plain for child in torchscript.children_of(x).items()]
        scripts = [x for x in children if torchscript.is_script(x[2])]
        with contextlib.ExitStack() as undo:
            for parent, name, script in scripts:
                for each in script.modules():
                    self._with_methods(each, torchscript.methods_of(each))
                undo.callback(setattr, parent, name, script)
                setattr(parent, name, self._mirror(script))
            yield bool(scripts)

    def _with_methods(self, script: Any, names: Iterable[str]) -> ScriptMirror:
        mirror, methods = self._mirror(script), torchscript.methods_of(script)
        for name in set(names) - vars(mirror).keys():
            vars(mirror)[name] = _as_python(methods[name], mirror)
        return mirror

    def _mirror(self, script: Any) -> ScriptMirror:
        key = torchscript.identity_of(script)
        if key in self._modules:
            return self._modules[key]
        mirror = self._modules[key] = ScriptMirror()
        parameters = dict(script.named_parameters(recurse=False))
        attributes = torchscript.attributes_of(script)
        for name, value in attributes.items():
            if isinstance(value, Tensor):
                self._register(mirror, name, value, name in parameters)
        for name, child in torchscript.children_of(script).items():
            mirror.add_module(name, self._mirror(child))
        torchscript.copy_hooks(script, mirror, lambda hook: _as_python(hook, None))
        for name, value in attributes.items():
            if not isinstance(value, Tensor):
                vars(mirror)[name] = self._attribute(self._shared(value, (script, name)))
        return mirror

    def _shared(self, value: Any, attribute: tuple[Any, str]) -> Any:
        """One copy serves all the attributes that hold a list or a dict."""
        if not isinstance(value, list | dict):
            return value
        for other, known in self._containers:
            if len(known) == len(value) and torchscript.are_one_object(other, attribute):
                return known
        self._containers.append((attribute, value))
        return value

    def _register(self, mirror: nn.Module, name: str, tensor: Tensor, is_parameter: bool) -> None:
        if known := self._weights.get(identity(tensor)) if tensor.numel() else None:
            own = getattr(known.module, known.name)
        else:
            self._weights[identity(tensor)] = _Weight(mirror, name)
            own = (
                nn.Parameter(tensor.detach(), tensor.requires_grad)
                if is_parameter
                else tensor.detach()
            )
        if isinstance(own, nn.Parameter):
            mirror.register_parameter(name, own)
        else:
            mirror.register_buffer(name, own)

    def _attribute(self, value: Any) -> Any:
        """A recurrent layer lists its parameters in an attribute."""
        if isinstance(value, torch.ScriptObject):
            return operators.constant(value)
        if isinstance(value, list) and any(map(self._is_parameter, value)):
            return _WeightList(
                [self._weights.get(identity(x), x) if x is not None else x for x in value]
            )
        return value

    def _is_parameter(self, value: Any) -> bool:
        known = self._weights.get(identity(value)) if isinstance(value, Tensor) else None
        return known is not None and isinstance(getattr(known.module, known.name), nn.Parameter)


@dataclass(frozen=True, eq=False)
class _Weight:
    """Is looked up on use, since export swaps a module's tensors for fake ones."""

    module: nn.Module
    name: str


@dataclass(frozen=True, eq=False)
class _WeightList:
    items: Sequence[Any]


def _read(attribute: Any) -> Any:
    if isinstance(attribute, _WeightList):
        return [getattr(x.module, x.name) if isinstance(x, _Weight) else x for x in attribute.items]
    return operators.fresh(attribute) if isinstance(attribute, torch.ScriptObject) else attribute


def signature_of(function: Any) -> inspect.Signature:
    def parameter(argument: Any) -> inspect.Parameter:
        name = re.sub(r"\W", "_", argument.name)
        name = f"{name}_" if keyword.iskeyword(name) else name
        has_default = argument.has_default_value()
        default = argument.default_value if has_default else inspect.Parameter.empty
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

    declared = function.schema.arguments[isinstance(function, torch.ScriptMethod) :]  # No `self`.
    return inspect.Signature(list(map(parameter, declared)), __validate_parameters__=False)


def _as_python(function: Any, owner: ScriptMirror | None) -> Callable[..., Any]:
    run, signature = translated(torchscript.graph_of(function), _read), signature_of(function)

    declared = function.schema.arguments[owner is not None :]

    def method(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = [_converted(x, y.type) for x, y in zip(bound.args, declared, strict=True)]
        return operators.with_tensors(run(*given) if owner is None else run(owner, *given))

    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


def _converted(value: Any, type: Any) -> Any:
    """An argument as TorchScript takes it from Python, which copies its containers."""
    kind, inner = type.kind(), type.containedTypes()
    if value is None:
        return None
    if kind == "OptionalType":
        return _converted(value, inner[0])
    if kind == "ListType" and isinstance(value, list | tuple):
        return [_converted(x, inner[0]) for x in value]
    if kind == "DictType" and isinstance(value, dict):
        return {key: _converted(x, inner[1]) for key, x in value.items()}
    cast = {"IntType": "Int", "FloatType": "Float"}.get(kind)
    return numbers.ON_ANYTHING[cast](value) if cast else value
