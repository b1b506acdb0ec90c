"""Exports TorchScript, which `torch.export` refuses, by way of an ordinary module.

PyTorch's converter cannot follow a scripted LSTM, an optional argument or a traced reshape, so the
graph is replayed. The converter gets what that cannot do, such as a branch on a tensor's value.
"""

import contextlib
import copy
import dataclasses
import inspect
import keyword
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ingot.capture import sources, structure
from ingot.capture.exported import Exported
from ingot.capture.interface import bind_examples
from ingot.capture.torchscript.replay import ScriptInterpreter
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.diagnostics import first_line
from ingot.runtime import trees
from ingot.torch_compat import torchscript

_REMEDY = "compile the module that it was made from"


def is_script(source: object) -> bool:
    return isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction)


def export_script(script: Any, examples: Any, dynamic_shapes: Any) -> Exported:
    is_module = isinstance(script, nn.Module)
    function = getattr(script, "forward", None) if is_module else script
    if function is None or not hasattr(function, "schema"):
        raise UnsupportedError("the TorchScript module has no compiled method 'forward'")
    signature = _signature(function.schema.arguments[is_module:])
    if examples is None and any(x.default is x.empty for x in signature.parameters.values()):
        raise IngotError(
            f"TorchScript does not record the shapes of its inputs {signature}; give "
            "example_inputs, or on the command line one --input for each, as in --input 1x3x224x224"
        )
    graph = torchscript.graph_of(function)

    def replayed(own: Any, _arguments: tuple[Any, ...]) -> nn.Module:
        return ScriptInterpreter(own if is_module else None, graph, signature)

    def converted(own: Any, arguments: tuple[Any, ...]) -> nn.Module:
        return _Named(torchscript.converted_by_pytorch(own, arguments), signature)

    with _converting():
        arguments = _in_order(replayed(script, ()), signature, examples)
    expected = _expected(script, arguments)

    def export(convert: Callable[[Any, tuple[Any, ...]], nn.Module]) -> Exported:
        with _converting():
            _compare(_twice(convert(_copy(script), arguments), arguments), expected)
            module = convert(_copy(script), arguments)
        exported = sources.export_source(module, examples, dynamic_shapes)
        return _with_oracle(exported, script, signature)

    try:
        return export(replayed)
    except UnsupportedError:
        # The converter drops an assignment to a number, and two calls may not show that.
        if not any(step.kind == "prim::SetAttr" for step in graph.walk()):
            with contextlib.suppress(IngotError):
                return export(converted)
        raise


def _with_oracle(exported: Exported, script: Any, signature: inspect.Signature) -> Exported:
    """`verify` should compare with the script itself, where it has no state and gives tensors."""
    returns_size = any(getattr(x, "scalar", False) for x in trees.leaves(exported.result.tree))
    has_state = exported.program.graph_signature.buffers_to_mutate or exported.transition.writes
    if has_state or returns_size:
        return exported

    def call(*tensors: torch.Tensor) -> tuple[Any, ...]:
        arguments = exported.arguments
        with _unoptimized():
            given = dict(zip(arguments.values, arguments.rebuild(tensors), strict=True))
            bound = signature.bind(**given)
            bound.apply_defaults()
            result = script(*bound.args)
        return tuple(structure.flatten(result, "output", is_result=True)[1])

    return dataclasses.replace(exported, call=call)


def _unoptimized() -> contextlib.AbstractContextManager[None]:
    """On a second call, TorchScript would spend time on fusing its operators."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is IngotError:
            raise
        raise UnsupportedError(
            f"cannot convert this TorchScript: {first_line(error)}; {_REMEDY}"
        ) from error


class _Named(nn.Module):
    """Gives the converter's module the script's names for its arguments."""

    def __init__(self, converted: nn.Module, signature: inspect.Signature) -> None:
        super().__init__()
        self.script = converted

        def forward(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return converted(*bound.arguments.values())

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


def _signature(declared: list[Any]) -> inspect.Signature:
    def parameter(argument: Any) -> inspect.Parameter:
        name = re.sub(r"\W", "_", argument.name) + "_" * keyword.iskeyword(argument.name)
        has_default = argument.has_default_value()
        default = argument.default_value if has_default else inspect.Parameter.empty
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

    return inspect.Signature(list(map(parameter, declared)), __validate_parameters__=False)


def _in_order(module: nn.Module, signature: inspect.Signature, examples: Any) -> tuple[Any, ...]:
    arguments = bind_examples(module.forward, examples).arguments
    tensors = [torch.as_tensor(x).detach().cpu() for x in arguments.tensors]
    bound = signature.bind(**dict(zip(arguments.values, arguments.rebuild(tensors), strict=True)))
    bound.apply_defaults()
    return tuple(bound.arguments.values())


def _copy(script: Any) -> Any:
    """A run may change a module's state, and the converter changes its graph."""
    return copy.deepcopy(script) if isinstance(script, nn.Module) else script


def _expected(script: Any, arguments: tuple[Any, ...]) -> list[Any]:
    try:
        with _unoptimized():
            return _twice(_copy(script), arguments)
    except (RuntimeError, torch.jit.Error) as error:
        cause = str(error).strip().splitlines()[-1]
        raise IngotError(f"the TorchScript fails on the example inputs: {cause}") from None


def _twice(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
    """What two calls return and leave in their inputs. The second shows state that was lost."""
    found = []
    with torch.random.fork_rng(devices=()), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for _ in range(2):
            own = copy.deepcopy(arguments)
            shape, tensors = structure.flatten([function(*own), own], "output", is_result=True)
            found.append(shape.rebuild(x.clone() for x in tensors))
    return found


def _compare(actual: list[Any], expected: list[Any]) -> None:
    ours, theirs = (structure.flatten(x, "output", is_result=True) for x in (actual, expected))
    is_same = len(ours[1]) == len(theirs[1]) and _numbers(ours[0]) == _numbers(theirs[0])
    if not is_same or not all(map(_is_close, ours[1], theirs[1])):
        raise UnsupportedError("the converted program gives other results on the example")


def _numbers(shape: structure.Structure) -> list[str]:
    return list(map(repr, trees.leaves(shape.tree)))


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(actual, expected)
    tolerance = max(1e-4, torch.finfo(expected.dtype).eps)
    scale = float(expected.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
