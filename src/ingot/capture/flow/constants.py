"""Gives Python the values of tensors that depend on no input, so that branches on them fold.

The tracer forgets the value of all but the smallest tensors. So each call on constants is noted,
and repeated on real tensors if the model asks for its result.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import markers
from ingot.capture.python.places import is_a
from ingot.lower.arguments import leaves

QUERIES = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__")
"""The methods by which Python reads a tensor's values."""


class NotConstantError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Recipe:
    function: Any
    args: Any
    kwargs: Mapping[str, Any]
    position: int
    """Among the leaves of the call's result."""


class Constants:
    def __init__(self, is_written: Callable[[Tensor], bool]) -> None:
        self._is_known_written = is_written
        self._written: set[int] = set()
        self._recipes: dict[int, tuple[Tensor, _Recipe]] = {}

    @contextlib.contextmanager
    def watching(self, function: Any, given: Sequence[Tensor]) -> Iterator[None]:
        """Finds what a call writes to constants. Only its operators tell, as in `batch_norm`."""
        watched = {torch_compat.memory_id(x) for x in given if id(x) in self._recipes}
        if torch_compat.tensor_attribute(function) == ("grad", True):  # Autograd adds to it.
            self._written.update(map(torch_compat.memory_id, given[1:]))

        def run(operator: Any, args: Any, kwargs: Any) -> Any:
            written = torch_compat.written_arguments(operator, args, kwargs)
            self._written |= watched.intersection(map(torch_compat.memory_id, written))
            return operator(*args, **kwargs)

        with torch_compat.intercepted(run) if watched else contextlib.nullcontext():
            yield

    def _is_written(self, tensor: Tensor) -> bool:
        return self._is_known_written(tensor) or torch_compat.memory_id(tensor) in self._written

    def note(self, function: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> None:
        is_marker = getattr(function, "namespace", None) == markers.NAMESPACE
        if not is_marker and all(map(self._may_be_constant, leaves([args, [*kwargs.values()]]))):
            # The model may go on to change a container. Only `as_tensor` would then see that.
            keep = (lambda x: x) if function is torch.as_tensor else _copy_if_mutable
            given, kwargs = _mapped(keep, args), {k: _mapped(keep, x) for k, x in kwargs.items()}
            for position, made in enumerate(leaves(result)):
                if isinstance(made, Tensor) and torch_compat.is_fake(made):
                    recipe = _Recipe(function, given, kwargs, position)
                    self._recipes.setdefault(id(made), (made, recipe))

    def answer(self, query: Any, tensor: Tensor) -> Any:
        """The result of one of the `QUERIES`, or else a `NotConstantError`."""
        if not self._may_be_constant(tensor):
            raise NotConstantError
        with torch_compat.without_tracers(), torch_compat.intercepted(_if_deterministic):
            return query(self._evaluated(tensor, {}))

    def _may_be_constant(self, value: Any) -> bool:
        if isinstance(value, slice):
            return all(map(self._may_be_constant, (value.start, value.stop, value.step)))
        if not isinstance(value, Tensor):
            return not isinstance(value, torch_compat.Symbolic) and not hasattr(
                value, "__torch_function__"
            )
        is_known = id(value) in self._recipes or not torch_compat.is_fake(value)
        return is_known and not self._is_written(value)

    def _evaluated(self, value: Any, done: dict[int, Any]) -> Any:
        if not isinstance(value, Tensor):
            return value
        if self._is_written(value):
            raise NotConstantError
        if id(value) in self._recipes and id(value) not in done:
            recipe = self._recipes[id(value)][1]
            args, given = _mapped(
                lambda x: self._evaluated(x, done), (recipe.args, [*recipe.kwargs.values()])
            )
            result = recipe.function(*args, **dict(zip(recipe.kwargs, given, strict=True)))
            done[id(value)] = leaves(result)[recipe.position]
        return done.get(id(value), value)


def _copy_if_mutable(value: Any) -> Any:
    return copy.copy(value) if is_a(value, np.ndarray | deque) else value


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """Keeps lists apart from tuples, as indexing does."""
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(change, item) for item in tree)
    return change(tree)


def _if_deterministic(operator: Any, args: Any, kwargs: Any) -> Any:
    is_pytorchs = getattr(operator, "namespace", "") in ("aten", "prim", "prims")
    if torch_compat.draws(operator) or not is_pytorchs:
        raise NotConstantError
    return operator(*args, **kwargs)
