"""Runs a TorchScript graph one operator at a time, as an ordinary module that export can trace."""

import collections
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ingot import torch_compat
from ingot.capture.torchscript import numbers
from ingot.capture.torchscript.numbers import SizeTensor
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.tensors import identity
from ingot.torch_compat.torchscript import Block, ScriptNode

_Known: TypeAlias = dict[int | tuple[int, str], Any]
"""Keyed by a value's number; or for an assignment, by its module's number and the attribute."""


class ScriptInterpreter(nn.Module):
    """Holds the script's tensors under their own names. `owner` is None for a function."""

    def __init__(self, owner: Any, graph: Block, signature: inspect.Signature) -> None:
        super().__init__()
        known = _fixed_values(self, owner, graph)
        # The observer follows all that `forward` closes over, so that must not include `owner`.
        receiver = () if owner is None else (self,)

        def forward(*arguments: Any) -> Any:
            (result,) = _Run(known).block(graph, [*receiver, *arguments])
            return _with_tensors(result)

        self.forward = with_signature(forward, signature)


def with_signature(function: Callable[..., Any], signature: inspect.Signature) -> Any:
    """Gives a function of positional arguments the names and defaults of a signature."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return function(*bound.args)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


class _WeightRef:
    """A weight that is looked up on use, since export swaps a module's tensors for fake ones."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name


def _fixed_values(root: nn.Module, owner: Any, graph: Block) -> _Known:
    """Resolves the graph's constants and attributes, and registers its weights on `root`."""
    known: _Known = {}
    modules: dict[int, tuple[Any, nn.Module]] = {}
    held: dict[Any, _WeightRef] = {}
    if owner is not None:
        modules[graph.inputs[0]] = owner, root
        parameters = dict(owner.named_parameters())
        for path, tensor in (*parameters.items(), *owner.named_buffers()):
            *parents, name = path.split(".")
            module = root
            for parent in parents:
                module = _child(module, parent)
            if identity(tensor) not in held:
                _register(module, name, tensor, is_parameter=path in parameters)
                held[identity(tensor)] = _WeightRef(module, name)

    def attribute(value: Any, module: nn.Module, name: str) -> Any:
        if isinstance(value, list | tuple):
            items = [attribute(x, module, f"{name}_{at}") for at, x in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, Tensor) and identity(value) not in held:
            _register(module, name, value, is_parameter=False)
            held[identity(value)] = _WeightRef(module, name)
        return held[identity(value)] if isinstance(value, Tensor) else value

    containers: dict[int, str] = {}
    for node in graph.walk():
        if node.operator and torch_compat.mutates(node.operator) and node.inputs[0] in containers:
            raise UnsupportedError(f"it changes '{containers[node.inputs[0]]}', which is no tensor")
        if node.kind == "prim::Constant":
            known[node.outputs[0]] = _constant(node.attribute)
        elif node.kind in ("prim::GetAttr", "prim::SetAttr") and node.inputs[0] in modules:
            script, module = modules[node.inputs[0]]
            value = getattr(script, node.attribute)
            if isinstance(value, nn.Module) and node.outputs:
                modules[node.outputs[0]] = value, _child(module, node.attribute)
                known[node.outputs[0]] = None
            elif node.outputs:
                known[node.outputs[0]] = attribute(value, module, node.attribute)
                if isinstance(value, list | dict):
                    containers[node.outputs[0]] = node.attribute
            elif isinstance(value, Tensor):
                known[node.inputs[0], node.attribute] = attribute(value, module, node.attribute)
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
    # `torch.jit.trace` wraps Python numbers in tensors, which show by promoting as numbers do.
    narrow = torch.empty((), dtype=torch.float16 if value.is_floating_point() else torch.int8)
    if value.dtype is not narrow.dtype and torch.result_type(narrow, value) is narrow.dtype:
        return value.item() if value.dtype is not torch.bool else value
    return SizeTensor(value.item()) if value.dtype is torch.int64 else value


class _Run:
    def __init__(self, known: _Known) -> None:
        self._known, self._values = known, dict[int, Any]()

    def block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip(block.inputs, arguments, strict=True))
        for node in block.nodes:
            results = self._run_node(node, [self._values[x] for x in node.inputs])
            self._values.update(zip(node.outputs, results, strict=True))
        return [self._values[x] for x in block.outputs]

    def _run_node(self, node: ScriptNode, arguments: list[Any]) -> Sequence[Any]:
        if node.outputs and node.outputs[0] in self._known:
            return [_fresh(self._known[node.outputs[0]])]
        if node.kind == "prim::If":
            return self.block(node.blocks[0 if arguments[0] else 1], ())
        if node.kind == "prim::Loop":
            max_count, condition, *carried = arguments
            count = 0
            while condition and count < max_count:
                condition, *carried = self.block(node.blocks[0], (count, *carried))
                count += 1
            return carried
        if node.kind == "prim::SetAttr":
            if (held := self._known.get((node.inputs[0], node.attribute))) is None:
                raise UnsupportedError(f"it assigns to '{node.attribute}', which is not a tensor")
            setattr(held.module, held.name, _with_tensors(arguments[1]))
            return ()
        result = _evaluate(node, arguments)
        if not node.outputs:
            return ()
        return [result] if len(node.outputs) == 1 else result


def _fresh(value: Any) -> Any:
    """The current value of a constant or attribute. Mutable ones are copied for each use."""
    if isinstance(value, _WeightRef):
        return getattr(value.module, value.name)
    if isinstance(value, torch.ScriptObject):
        raise UnsupportedError("it holds an object of a C++ class, as a quantized layer does")
    if isinstance(value, list | tuple):
        return [*map(_fresh, value)] if isinstance(value, list) else (*map(_fresh, value),)
    return SizeTensor(value.value) if isinstance(value, SizeTensor) else value


def _evaluate(node: ScriptNode, arguments: list[Any]) -> Any:
    namespace, _, name = node.kind.partition("::")
    if name == "RaiseException":
        raise IngotError(f"on these inputs it raises an exception: {arguments[0]}")
    if name == "TupleConstruct":
        make: Any = collections.namedtuple("Result", node.attribute)._make  # type: ignore[attr-defined]
        return make(arguments) if node.attribute else tuple(arguments)
    if namespace in ("aten", "prim"):
        if name in numbers.ON_ANYTHING:
            return numbers.ON_ANYTHING[name](*arguments)
        if (size := _on_size_tensors(name, arguments)) is not None:
            return size
        arguments = [x if isinstance(x, list) else _with_tensors(x) for x in arguments]
        has_tensors = any(isinstance(x, Tensor) for x in arguments)
        table = numbers.PROPERTIES if has_tensors else numbers.ON_NUMBERS
        if name in table and (name != "is_contiguous" or len(arguments) == 1):
            return table[name](*arguments)
        if name == "slice" and not has_tensors:
            return arguments[0][slice(*arguments[1:])]
    if node.operator is None:
        raise UnsupportedError(f"it uses {node.kind}, which has no counterpart in torch.export")
    return _call_operator(node.operator, _with_tensors(arguments))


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


def _call_operator(operator: torch_compat.OpOverload, arguments: list[Any]) -> Any:
    parameters = torch_compat.parameters(operator)
    args, kwargs = [], {}
    for parameter, argument in zip(parameters, arguments, strict=False):
        members = numbers.ENUMERATIONS.get(parameter.type.removeprefix("Optional[").rstrip("]"))
        value = members[argument] if members and isinstance(argument, int) else argument
        if parameter.keyword_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    call: Callable[..., Any] = operator
    if str(operator).startswith("aten.tensor."):
        call = torch.tensor
    elif str(operator).startswith("aten._convolution."):
        call, args = torch.ops.aten.convolution.default, args[:9]  # The rest choose a back end.
    return call(*args, **kwargs)


def _with_tensors(value: Any) -> Any:
    if isinstance(value, SizeTensor):
        return value.tensor()
    if isinstance(value, dict):
        return {key: _with_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items: Iterator[Any] = map(_with_tensors, value)
        return getattr(type(value), "_make", type(value))(items)
    return value
