"""Exports TorchScript, which `torch.export` refuses, by way of an ordinary module.

PyTorch's converter cannot follow a scripted LSTM, an optional argument or a traced reshape, so the
graph is interpreted instead. The converter is the fallback for what the interpreter cannot trace,
such as a branch on a tensor's value.
"""

import contextlib
import copy
import dataclasses
import inspect
import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ingot.capture import rehearsal, sources, structure
from ingot.capture.exported import Exported
from ingot.capture.interface import Arguments, bind_examples
from ingot.capture.torchscript.replay import ScriptInterpreter, with_signature
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.diagnostics import first_line
from ingot.runtime import trees
from ingot.torch_compat import torchscript

_REMEDY = "compile the module that it was made from"


def export_script(script: Any, examples: Any, dynamic_shapes: Any) -> Exported:
    is_module = isinstance(script, nn.Module)
    function = getattr(script, "forward", None) if is_module else script
    if function is None or not hasattr(function, "schema"):
        raise UnsupportedError("the TorchScript module has no compiled method 'forward'")
    declared = function.schema.arguments
    signature = _signature(declared[1:] if is_module else declared)  # Without `self`.
    if examples is None and any(x.default is x.empty for x in signature.parameters.values()):
        raise IngotError(
            f"TorchScript does not record the shapes of its inputs {signature}; give "
            "example_inputs, or on the command line one --input for each, as in --input 1x3x224x224"
        )
    graph = torchscript.graph_of(function)

    def interpreted(own: Any, _arguments: tuple[Any, ...]) -> nn.Module:
        return ScriptInterpreter(own if is_module else None, graph, signature)

    def converted(own: Any, arguments: tuple[Any, ...]) -> nn.Module:
        return _Named(torchscript.converted_by_pytorch(own, arguments), signature)

    with _converting():
        given = bind_examples(interpreted(script, ()).forward, examples).arguments
        tensors = [torch.as_tensor(x).detach().cpu() for x in given.tensors]
        arguments = _in_order(signature, given, tensors)
    expected = _expected(script, arguments)

    def export(convert: Callable[[Any, tuple[Any, ...]], nn.Module]) -> Exported:
        with _converting():
            _compare(_run_twice(convert(_copy(script), arguments), arguments), expected)
            module = convert(_copy(script), arguments)
        exported = sources.export_source(module, examples, dynamic_shapes)
        return _with_oracle(exported, script, signature)

    try:
        return export(interpreted)
    except UnsupportedError as error:
        # The converter drops an assignment to a number, and two calls may not show that.
        if any(node.kind == "prim::SetAttr" for node in graph.walk()):
            raise
        try:
            return export(converted)
        except IngotError as second:
            if str(second) == str(error):
                raise error from None
            raise UnsupportedError(f"{error}; PyTorch's converter fails too: {second}") from second


def _with_oracle(exported: Exported, script: Any, signature: inspect.Signature) -> Exported:
    """Makes the script itself the reference for `verify`, if it has no state and gives tensors."""
    returns_size = any(getattr(x, "scalar", False) for x in trees.leaves(exported.result.tree))
    has_state = exported.program.graph_signature.buffers_to_mutate or exported.transition.writes
    if has_state or returns_size:
        return exported

    def call(*tensors: torch.Tensor) -> tuple[Any, ...]:
        with _unoptimized():
            result = script(*_in_order(signature, exported.arguments, tensors))
        return tuple(structure.flatten(result, "output", is_result=True)[1])

    return dataclasses.replace(exported, call=call)


def _unoptimized() -> contextlib.AbstractContextManager[None]:
    """Stops TorchScript from spending time on fusing operators at the second call."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The converter and the script's operators raise many types.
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
        self.forward = with_signature(converted, signature)


def _signature(declared: list[Any]) -> inspect.Signature:
    def parameter(argument: Any) -> inspect.Parameter:
        name = re.sub(r"\W", "_", argument.name)
        name = f"{name}_" if keyword.iskeyword(name) else name
        has_default = argument.has_default_value()
        default = argument.default_value if has_default else inspect.Parameter.empty
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

    return inspect.Signature(list(map(parameter, declared)), __validate_parameters__=False)


def _in_order(
    signature: inspect.Signature, arguments: Arguments, tensors: Sequence[Any]
) -> tuple[Any, ...]:
    """All of a script's arguments, defaults included, with `tensors` in place of the examples."""
    bound = signature.bind(**dict(zip(arguments.values, arguments.rebuild(tensors), strict=True)))
    bound.apply_defaults()
    return bound.args


def _copy(script: Any) -> Any:
    """Copies a module, since a run may change its state, and the converter changes its graph."""
    return copy.deepcopy(script) if isinstance(script, nn.Module) else script


def _expected(script: Any, arguments: tuple[Any, ...]) -> list[Any]:
    try:
        with _unoptimized():
            return _run_twice(_copy(script), arguments)
    except (RuntimeError, torch.jit.Error) as error:
        cause = str(error).strip().splitlines()[-1]
        raise IngotError(f"the TorchScript fails on the example inputs: {cause}") from None


def _run_twice(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
    """The results and inputs after each of two calls. The second call reveals lost state."""
    found = []
    with torch.random.fork_rng(devices=()), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for _ in range(2):
            own = copy.deepcopy(arguments)
            shape, tensors = structure.flatten([function(*own), own], "output", is_result=True)
            found.append(shape.rebuild(x.clone() for x in tensors))
    return found


def _compare(actual: list[Any], expected: list[Any]) -> None:
    ours, our_tensors = structure.flatten(actual, "output", is_result=True)
    theirs, their_tensors = structure.flatten(expected, "output", is_result=True)
    # By `repr`, so that NaN equals itself.
    is_same = repr(list(trees.leaves(ours.tree))) == repr(list(trees.leaves(theirs.tree)))
    pairs = zip(our_tensors, their_tensors, strict=True)
    if not is_same or not all(rehearsal.is_close(x, y, relative=1e-4, ulps=1) for x, y in pairs):
        raise UnsupportedError("the converted program gives other results on the example")
