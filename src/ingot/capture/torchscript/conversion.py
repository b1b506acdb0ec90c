"""Exports TorchScript, which `torch.export` refuses, by way of the Python that it translates to."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ingot.capture import rehearsal, structure
from ingot.capture.exported import Exported
from ingot.capture.interface import Arguments, bind_examples
from ingot.capture.torchscript.mirrors import Mirrors, signature_of
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.diagnostics import first_line
from ingot.runtime import trees
from ingot.torch_compat import torchscript

_REMEDY = "compile the module that it was made from"
_QUANTIZED_TOLERANCE = 0.1
"""A value that lies between two levels may round the other way, and later layers spread that."""


def export_script(
    script: Any,
    examples: Any,
    mirrors: Mirrors,
    export: Callable[[Any], Exported],
) -> Exported:
    """Takes a module, a method or a function. `export` captures the Python that stands for it."""
    function = getattr(script, "forward", None) if isinstance(script, nn.Module) else script
    if function is None or not hasattr(function, "schema"):
        raise UnsupportedError("the TorchScript module has no compiled method 'forward'")
    signature = signature_of(function)
    if examples is None and any(x.default is x.empty for x in signature.parameters.values()):
        raise IngotError(
            f"TorchScript does not record the shapes of its inputs {signature}; give "
            "example_inputs, or on the command line one --input for each, as in --input 1x3x224x224"
        )
    with _converting():
        scratch = Mirrors().callable_for(_copy(function))
        given = bind_examples(scratch, examples).arguments
        tensors = [torch.as_tensor(x).detach().cpu() for x in given.tensors]
        arguments = _in_order(signature, given, tensors)
    expected = _expected(function, arguments)
    with _converting():
        kinds = (node.kind for node in torchscript.graph_of(function).walk())
        rounds = any("quantize" in kind for kind in kinds)
        _compare(_run_twice(scratch, arguments), expected, _QUANTIZED_TOLERANCE if rounds else 1e-4)
        source = mirrors.callable_for(script)
    exported = export(source)
    return (
        exported if torchscript.has_hooks(script) else _with_oracle(exported, function, signature)
    )


def _with_oracle(exported: Exported, script: Any, signature: inspect.Signature) -> Exported:
    """Makes the script itself the reference for `verify`, if it has no state and gives tensors."""
    returns_size = any(getattr(x, "scalar", False) for x in trees.leaves(exported.result.tree))
    changes = (node.kind == "prim::SetAttr" for node in torchscript.graph_of(script).walk())
    written = exported.program.graph_signature.buffers_to_mutate
    has_state = written or exported.transition.writes or any(changes)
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
    except Exception as error:  # The script's operators raise many types.
        if type(error) is IngotError:
            raise
        raise UnsupportedError(
            f"cannot convert this TorchScript: {first_line(error)}; {_REMEDY}"
        ) from error


def _in_order(
    signature: inspect.Signature, arguments: Arguments, tensors: Sequence[Any]
) -> tuple[Any, ...]:
    """All of a script's arguments, defaults included, with `tensors` in place of the examples."""
    bound = signature.bind(**dict(zip(arguments.values, arguments.rebuild(tensors), strict=True)))
    bound.apply_defaults()
    return bound.args


def _copy(function: Any) -> Any:
    """Gives a method a module of its own, since a run may change that."""
    if not isinstance(function, torch.ScriptMethod):
        return function
    return torchscript.methods_of(copy.deepcopy(torchscript.module_of(function)))[function.name]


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


def _compare(actual: list[Any], expected: list[Any], tolerance: float) -> None:
    ours, our_tensors = structure.flatten(actual, "output", is_result=True)
    theirs, their_tensors = structure.flatten(expected, "output", is_result=True)
    # By `repr`, so that NaN equals itself.
    is_same = repr(list(trees.leaves(ours.tree))) == repr(list(trees.leaves(theirs.tree)))
    pairs = zip(our_tensors, their_tensors, strict=True)
    if not is_same or not all(
        rehearsal.is_close(x, y, relative=tolerance, ulps=1) for x, y in pairs
    ):
        raise UnsupportedError("the converted program gives other results on the example")
