"""Runs one node of a TorchScript graph, in a way that export can trace."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow.lists import GrowingList
from ingot.capture.quantized.operators import emulate
from ingot.capture.quantized.values import Emulated, unpacked
from ingot.capture.torchscript import numbers
from ingot.capture.torchscript.numbers import SizeTensor
from ingot.errors import UnsupportedError
from ingot.lower.arguments import leaves
from ingot.torch_compat.torchscript import ScriptNode

_TYPES: Mapping[str, tuple[type, ...]] = {
    "Tensor": (Tensor, SizeTensor),
    "bool": (bool, torch.SymBool),
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
    "str": (str,),
    "NoneType": (type(None),),
    "Dict{}": (dict,),
    **dict.fromkeys(("{}", "NamedTuple{}"), (tuple,)),
}


@dataclass(frozen=True, eq=False)
class ScriptOperator:
    node: ScriptNode

    def __call__(self, *arguments: Any) -> Any:
        return _evaluate(self.node, list(arguments))


def constant(value: Any) -> Any:
    if isinstance(value, torch.ScriptObject):
        return _if_packed(value)
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, Tensor) or value.ndim or value.is_complex():
        return value
    # `torch.jit.trace` wraps Python numbers in tensors, which show by promoting as numbers do.
    narrow = torch.empty((), dtype=torch.float16 if value.is_floating_point() else torch.int8)
    if value.dtype is not narrow.dtype and torch.result_type(narrow, value) is narrow.dtype:
        return value.item() if value.dtype is not torch.bool else value
    return SizeTensor(value.item()) if value.dtype is torch.int64 else value


def _if_packed(value: Any) -> Any:
    """Unpacks weights before tracing starts. Any other object is refused only if it is used."""
    try:
        return unpacked(value)
    except UnsupportedError:
        return value


def fresh(value: Any) -> Any:
    """A constant for one use. A mutable one is copied."""
    if isinstance(value, torch.ScriptObject):
        return unpacked(value)
    if isinstance(value, list | tuple):
        return [*map(fresh, value)] if isinstance(value, list) else (*map(fresh, value),)
    return SizeTensor(value.value) if isinstance(value, SizeTensor) else value


def settled(value: Any) -> Any:
    """A value in the form in which paths can be merged, and attributes kept."""
    return value.tensor() if isinstance(value, SizeTensor) else value


def _evaluate(node: ScriptNode, arguments: list[Any]) -> Any:
    namespace, _, name = node.kind.partition("::")
    if name in ("stack", "cat", "tensor") and isinstance(arguments[0], GrowingList):
        return _on_growing_list(name, *arguments)
    if name == "isinstance":
        return _is_instance(arguments[0], node.attribute)
    if name == "TupleConstruct":
        make: Any = collections.namedtuple("Result", node.attribute)._make  # type: ignore[attr-defined]
        return make(arguments) if node.attribute else tuple(arguments)
    is_emulated = any(isinstance(x, Emulated) for x in leaves(arguments))
    if is_emulated and name in numbers.PROPERTIES and name != "is_quantized":
        arguments, is_emulated = [arguments[0].reals, *arguments[1:]], False
    is_about_lists = name in numbers.ON_ANYTHING or node.operator is None
    if name == "quantize_per_tensor" or (is_emulated and not is_about_lists):
        assert node.operator is not None
        return emulate(node.operator, *_split_arguments(node.operator, with_tensors(arguments)))
    if namespace in ("aten", "prim"):
        if name in numbers.ON_ANYTHING:
            return numbers.ON_ANYTHING[name](*arguments)
        if name in numbers.ON_CONTAINERS and isinstance(arguments[0], list | dict | GrowingList):
            return numbers.ON_CONTAINERS[name](*arguments)
        if (size := _on_size_tensors(name, arguments)) is not None:
            return size
        arguments = [x if isinstance(x, list) else with_tensors(x) for x in arguments]
        has_tensors = any(isinstance(x, Tensor) for x in arguments)
        table = numbers.PROPERTIES if has_tensors else numbers.ON_NUMBERS
        if name in table and (name != "is_contiguous" or len(arguments) == 1):
            return table[name](*arguments)
        if name == "slice" and not has_tensors:
            return arguments[0][slice(*arguments[1:])]
    if node.operator is None:
        raise UnsupportedError(f"it uses {node.kind}, which has no counterpart in torch.export")
    if (
        torch_compat.mutates(node.operator)
        and "foreach" not in name
        and type(arguments[0]) in (list, dict)
    ):
        raise UnsupportedError(f"it changes a list or a dict with {node.kind}")
    return _call_operator(node.operator, with_tensors(arguments))


def _is_instance(value: Any, types: str) -> bool:
    """`types` is TorchScript's text for them, as in `Tensor, int[]`."""
    while (flat := re.sub(r"\([^()]*\)", "{}", types)) != types:
        types = flat
    return any(_has_type(value, name) for name in types.split(", "))


def _has_type(value: Any, name: str) -> bool:
    if name.endswith("?"):
        return value is None or _has_type(value, name[:-1])
    if name.endswith("[]"):
        return isinstance(value, list) and all(_has_type(x, name[:-2]) for x in value)
    if name not in _TYPES:
        raise UnsupportedError(f"it tests whether a value is a {name}")
    return isinstance(value, _TYPES[name]) and not (name == "int" and isinstance(value, bool))


def _on_growing_list(name: str, items: GrowingList, setting: Any, *_: Any) -> Any:
    if name == "tensor":
        return items.as_tensor(setting and numbers.ENUMERATIONS["ScalarType"][setting])
    return getattr(torch, name)(items, setting)


def _on_size_tensors(name: str, arguments: list[Any]) -> SizeTensor | None:
    rule = numbers.ON_SIZE_TENSORS.get(name.removesuffix("_"))
    is_whole = all(isinstance(x, SizeTensor | int | torch.SymInt | str) for x in arguments)
    if rule is None or not is_whole or not isinstance(arguments[0], SizeTensor):
        return None
    if (value := rule(*(x.value if isinstance(x, SizeTensor) else x for x in arguments))) is None:
        return None
    result = arguments[0] if name.endswith("_") else SizeTensor(value)
    result.value = value
    return result


def _split_arguments(
    operator: torch_compat.OpOverload, arguments: list[Any]
) -> tuple[list[Any], dict[str, Any]]:
    parameters = torch_compat.parameters(operator)
    args, kwargs = [], {}
    for parameter, argument in zip(parameters, arguments, strict=False):
        members = numbers.ENUMERATIONS.get(parameter.type.removeprefix("Optional[").rstrip("]"))
        value = members[argument] if members and isinstance(argument, int) else argument
        if parameter.keyword_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return args, kwargs


def _call_operator(operator: torch_compat.OpOverload, arguments: list[Any]) -> Any:
    args, kwargs = _split_arguments(operator, arguments)
    call: Callable[..., Any] = operator
    if str(operator).startswith("aten.tensor."):
        call = torch.tensor
    elif str(operator).startswith("aten._convolution."):
        call, args = torch.ops.aten.convolution.default, args[:9]  # The rest choose a back end.
    return call(*args, **kwargs)


def with_tensors(value: Any) -> Any:
    if isinstance(value, SizeTensor):
        return value.tensor()
    if isinstance(value, dict):
        return {key: with_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items: Iterator[Any] = map(with_tensors, value)
        return getattr(type(value), "_make", type(value))(items)
    return value
