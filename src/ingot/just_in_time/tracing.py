"""Runs a function on stand-ins for AOTAutograd, and refuses what a trace would get wrong."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot.capture import structure
from ingot.capture.stand_ins import uncaught_failures
from ingot.errors import UnsupportedError
from ingot.frontend import origins, torch_private
from ingot.frontend.arguments import leaves
from ingot.just_in_time import places
from ingot.just_in_time.inputs import PLAIN, Inputs, replaced
from ingot.just_in_time.places import Reach
from ingot.just_in_time.profiling import observed

_BEYOND_A_TRACE = {
    Tensor.backward: "calls backward(); call that on its result instead",
    torch.autograd.backward: "calls backward(); call that on its result instead",
    Tensor.register_hook: "registers a hook on a tensor; do that outside it",
    Tensor.retain_grad: "calls retain_grad(); do that outside it",
    Tensor.grad.__get__: "reads .grad; pass the gradient as an argument",  # type: ignore[union-attr,unused-ignore]
    Tensor.data.__set__: "assigns to .data; use copy_() instead",  # type: ignore[attr-defined,unused-ignore]
    Tensor.numpy: "converts a tensor to NumPy; use PyTorch's operators",
    Tensor.__array__: "converts a tensor to NumPy; use PyTorch's operators",
    Tensor.data_ptr: "reads a tensor's address; use a custom operator",
}


class Traced(torch.nn.Module):
    """The function, from a flat list of distinct tensors to a flat list of results."""

    def __init__(
        self,
        function: Callable[..., Any],
        call: tuple[Sequence[Any], Mapping[str, Any]],
        tensors: Sequence[Tensor],
        search: Callable[[], Reach],
    ) -> None:
        super().__init__()
        # In a tuple, a module is not taken for a submodule, whose weights AOTAutograd would lift.
        self._given = function, call
        self._identities, self._search = list(map(id, tensors)), search
        self._logs: list[list[Any]] = []
        self.result: structure.Structure

    def forward(self, *stand_ins: Tensor) -> list[Any]:
        function, (args, kwargs) = self._given
        mode = _StandIns(dict(zip(self._identities, stand_ins, strict=True)))
        args, kwargs = replaced((tuple(args), dict(kwargs)), mode.replace)
        given = Inputs.of((), args, kwargs)
        torch_private.record_frames(origins.frames_to_record)
        with (
            uncaught_failures() as mode.refusals,
            observed(),
            mode,
            torch_private.custom_function_arguments(mode.replace),
        ):
            returned = function(*args, **kwargs)
        after = Inputs.of((), args, kwargs)
        same_tensors = map(operator.is_, after.tensors.values(), given.tensors.values())
        if after.key != given.key or not all(same_tensors):
            raise UnsupportedError("it changes a container among its arguments; return the new one")
        if kept := [x.path for x in self._search().places if torch_private.is_stand_in(x.value)]:
            raise UnsupportedError(
                f"it keeps a tensor in {kept[0]}; return it, or write into a buffer with copy_()"
            )
        # AOTAutograd runs it at least twice, and nothing is put back in between.
        self._logs.append(mode.log)
        if mode.log != self._logs[0]:
            raise UnsupportedError(
                "it does not do the same each time, as with a counter or Python's random numbers; "
                "pass what varies as a tensor"
            )
        self.result, results = structure.flatten(returned, "output", is_result=True)
        if not all(isinstance(x, Tensor | torch_private.Symbolic) for x in results):
            raise UnsupportedError("it returns a NumPy array; convert the result outside it")
        results = [mode.replace(x) for x in results]
        for node in torch_private.graph_behind([*results, *stand_ins]):
            _prepare_backward(node, mode.stand_ins)
        return results

    def undo(self, before: Reach) -> list[str]:
        """A trace leaves no mark on the program. Gives the paths of what it had changed."""
        changed, resized = list(places.changed(before.places)), list(places.resized(before.lengths))
        for place in changed:
            with contextlib.suppress(TypeError, IndexError):  # A class's attributes are read-only.
                place.container[place.key] = place.value
        for place in resized:
            _shorten(place.container, place.value)
        for place in self._search().places:
            if torch_private.is_stand_in(place.value) and isinstance(place.container, dict):
                del place.container[place.key]
        return [place.path for place in (*changed, *resized)]


def _prepare_backward(node: Any, stand_ins: Mapping[int, Tensor]) -> None:
    """A real tensor in the backward graph would lose its gradient, or be frozen."""
    if torch_private.custom_backward(node):
        mode: Any = _StandIns(stand_ins)
        node.register_prehook(lambda _: mode.__enter__() and None)
        node.register_hook(lambda *_: mode.__exit__(None, None, None))
    elif hasattr(node, "variable") and not torch_private.is_stand_in(node.variable):
        raise UnsupportedError(
            "it hands a weight to an autograd.Function whose apply was kept under another name; "
            "write Function.apply(...) in the call"
        )


def _shorten(container: Any, length: int) -> None:
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


class _StandIns(TorchFunctionMode):
    """Hands operators a stand-in for each real tensor, so the user's modules stay as they are."""

    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.stand_ins = stand_ins
        self.log: list[Any] = []
        self.refusals: list[Exception] = []

    def _refuse(self, reason: str) -> NoReturn:
        self.refusals.append(UnsupportedError(reason))
        raise self.refusals[-1]

    def replace(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.replace, value))
        if not isinstance(value, Tensor) or torch_private.is_stand_in(value):
            return value
        if id(value) not in self.stand_ins:
            self._refuse(
                f"it uses a tensor of shape {list(value.shape)} that Ingot cannot find again; "
                "pass it as an argument, or keep it in a module, a global or a closure"
            )
        return self.stand_ins[id(value)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BEYOND_A_TRACE:
            self._refuse(f"it {_BEYOND_A_TRACE[func]}")
        keywords = {name: self.replace(value) for name, value in (kwargs or {}).items()}
        numbers = (x for x in leaves([args, [*keywords.values()]]) if isinstance(x, PLAIN))
        self.log.append((getattr(func, "__name__", None), *map(repr, numbers)))
        func = Tensor.detach if func == Tensor.data.__get__ else func  # type: ignore[attr-defined,unused-ignore]
        return func(*self.replace(tuple(args)), **keywords)
