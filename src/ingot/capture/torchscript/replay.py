"""Runs a TorchScript graph one operator at a time, as an ordinary module that export can trace."""

import collections
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ingot import torch_compat
from ingot.capture.torchscript import numbers
from ingot.capture.torchscript.numbers import Count
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.tensors import identity
from ingot.torch_compat.torchscript import Block, ScriptNode

_Known: TypeAlias = dict[int | tuple[int, str], Any]
"""By the number of a value; and for an assignment, by its module's number and the name."""


class ScriptInterpreter(nn.Module):
    """It has the script's tensors under their own names. `owner` is None for a function."""

    def __init__(self, owner: Any, graph: Block, signature: inspect.Signature) -> None:
        super().__init__()
        known = _fixed_values(self, owner, graph)
        # Capture takes whatever `forward` closes over for part of the model, so not the script.
        receiver = () if owner is None else (self,)

        def forward(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = [*receiver, *bound.arguments.values()]
            (result,) = _Run(known).block(graph, arguments)
            return _with_tensors(result)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


class _Held:
    """A weight. Export swaps the module's tensors for stand-ins, so it is looked up late."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name


def _fixed_values(root: nn.Module, owner: Any, graph: Block) -> _Known:
    """Constants and attributes, by the values that hold them. `root` gains the weights."""
    known: _Known = {}
    places: dict[int, tuple[Any, nn.Module]] = {}
    held: dict[Any, _Held] = {}
    if owner is not None:
        places[graph.inputs[0]] = owner, root
        parameters = dict(owner.named_parameters())
        for path, tensor in (*parameters.items(), *owner.named_buffers()):
            *parents, name = path.split(".")
            module = root
            for parent in parents:
                module = _child(module, parent)
            if identity(tensor) not in held:
                _register(module, name, tensor, is_parameter=path in parameters)
                held[identity(tensor)] = _Held(module, name)

    def attribute(value: Any, module: nn.Module, name: str) -> Any:
        if isinstance(value, list | tuple):
            items = [attribute(x, module, f"{name}_{at}") for at, x in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, Tensor) and identity(value) not in held:
            _register(module, name, value, is_parameter=False)
            held[identity(value)] = _Held(module, name)
        return held[identity(value)] if isinstance(value, Tensor) else value

    containers: dict[int, str] = {}
    for step in graph.walk():
        if step.operator and torch_compat.mutates(step.operator) and step.inputs[0] in containers:
            raise UnsupportedError(f"it changes '{containers[step.inputs[0]]}', which is no tensor")
        if step.kind == "prim::Constant":
            known[step.outputs[0]] = _constant(step.attribute)
        elif step.kind in ("prim::GetAttr", "prim::SetAttr") and step.inputs[0] in places:
            script, module = places[step.inputs[0]]
            value = getattr(script, step.attribute)
            if isinstance(value, nn.Module) and step.outputs:
                places[step.outputs[0]] = value, _child(module, step.attribute)
                known[step.outputs[0]] = None
            elif step.outputs:
                known[step.outputs[0]] = attribute(value, module, step.attribute)
                if isinstance(value, list | dict):
                    containers[step.outputs[0]] = step.attribute
            elif isinstance(value, Tensor):
                known[step.inputs[0], step.attribute] = attribute(value, module, step.attribute)
    return known


def _child(module: nn.Module, name: str) -> nn.Module:
    if not hasattr(module, name):
        module.add_module(name, nn.Module())
    child: nn.Module = getattr(module, name)
    return child


def _register(module: nn.Module, name: str, tensor: Tensor, is_parameter: bool) -> None:
    if is_parameter:
        module.register_parameter(name, nn.Parameter(tensor.detach(), tensor.requires_grad))
    else:
        module.register_buffer(name, tensor.detach())


def _constant(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, Tensor) or value.ndim or value.is_complex():
        return value
    # A trace makes a tensor of each Python number, which promotes as that number would.
    narrow = torch.empty((), dtype=torch.float16 if value.is_floating_point() else torch.int8)
    if value.dtype is not narrow.dtype and torch.result_type(narrow, value) is narrow.dtype:
        return value.item() if value.dtype is not torch.bool else value
    return Count(value.item()) if value.dtype is torch.int64 else value


class _Run:
    def __init__(self, known: _Known) -> None:
        self._known, self._values = known, dict[int, Any]()

    def block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip(block.inputs, arguments, strict=True))
        for step in block.steps:
            results = self._step(step, [self._values[x] for x in step.inputs])
            self._values.update(zip(step.outputs, results, strict=True))
        return [self._values[x] for x in block.outputs]

    def _step(self, step: ScriptNode, arguments: list[Any]) -> Sequence[Any]:
        if step.outputs and step.outputs[0] in self._known:
            return [_fresh(self._known[step.outputs[0]])]
        if step.kind == "prim::If":
            return self.block(step.blocks[0 if arguments[0] else 1], ())
        if step.kind == "prim::Loop":
            most, goes_on, *carried = arguments
            count = 0
            while goes_on and count < most:
                goes_on, *carried = self.block(step.blocks[0], (count, *carried))
                count += 1
            return carried
        if step.kind == "prim::SetAttr":
            if (held := self._known.get((step.inputs[0], step.attribute))) is None:
                raise UnsupportedError(f"it assigns to '{step.attribute}', which is not a tensor")
            setattr(held.module, held.name, _with_tensors(arguments[1]))
            return ()
        result = _result(step, arguments)
        return [result] if len(step.outputs) == 1 else result if step.outputs else ()


def _fresh(value: Any) -> Any:
    """The graph may change a list or a Count in place."""
    if isinstance(value, _Held):
        return getattr(value.module, value.name)
    if isinstance(value, torch.ScriptObject):
        raise UnsupportedError("it holds an object of a C++ class, as a quantized layer does")
    if isinstance(value, list | tuple):
        return [*map(_fresh, value)] if isinstance(value, list) else (*map(_fresh, value),)
    return Count(value.value) if isinstance(value, Count) else value


def _result(step: ScriptNode, arguments: list[Any]) -> Any:
    namespace, _, name = step.kind.partition("::")
    if name == "RaiseException":
        raise IngotError(f"on these inputs it raises an exception: {arguments[0]}")
    if name == "TupleConstruct":
        make: Any = collections.namedtuple("Result", step.attribute)._make  # type: ignore[attr-defined]
        return make(arguments) if step.attribute else tuple(arguments)
    if namespace in ("aten", "prim"):
        if name in numbers.ON_ANYTHING:
            return numbers.ON_ANYTHING[name](*arguments)
        if (count := _counted(name, arguments)) is not None:
            return count
        arguments = [x if isinstance(x, list) else _with_tensors(x) for x in arguments]
        has_tensors = any(isinstance(x, Tensor) for x in arguments)
        table = numbers.PROPERTIES if has_tensors else numbers.ON_NUMBERS
        if name in table and (name != "is_contiguous" or len(arguments) == 1):
            return table[name](*arguments)
        if name == "slice" and not has_tensors:
            return arguments[0][slice(*arguments[1:])]
    if step.operator is None:
        raise UnsupportedError(f"it uses {step.kind}, which has no counterpart in torch.export")
    return _called(step.operator, _with_tensors(arguments))


def _counted(name: str, arguments: list[Any]) -> Count | None:
    rule = numbers.ON_COUNTS.get(name.removesuffix("_"))
    is_whole = all(isinstance(x, Count | int | torch.SymInt | str) for x in arguments)
    if rule is None or not is_whole or not isinstance(arguments[0], Count):
        return None
    if (value := rule(*(x.value if isinstance(x, Count) else x for x in arguments))) is None:
        return None
    result = arguments[0] if name.endswith("_") else Count(value)
    result.value = value
    return result


def _called(operator: torch_compat.OpOverload, arguments: list[Any]) -> Any:
    parameters = torch_compat.parameters(operator)
    args, kwargs = [], {}
    for parameter, argument in zip(parameters, arguments, strict=False):
        spelt = numbers.ENUMERATIONS.get(parameter.type.removeprefix("Optional[").rstrip("]"))
        value = spelt[argument] if spelt and isinstance(argument, int) else argument
        if parameter.keyword_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    call: Callable[..., Any] = operator
    if str(operator).startswith("aten.tensor."):
        call = torch.tensor
    elif str(operator).startswith("aten._convolution."):
        call, args = torch.ops.aten.convolution.default, args[:9]
    return call(*args, **kwargs)


def _with_tensors(value: Any) -> Any:
    if isinstance(value, Count):
        return value.tensor()
    if isinstance(value, dict):
        return {key: _with_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items: Iterator[Any] = map(_with_tensors, value)
        return getattr(type(value), "_make", type(value))(items)
    return value
