"""Splits a call's arguments into tensors, and a key for everything else."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ingot.capture import structure
from ingot.capture.python.places import PLAIN

_TENSOR, _CALL = "a tensor", "the call"


@dataclass
class CallInputs:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors, by their paths in the arguments."""
    key: dict[str, Hashable] = field(default_factory=dict)
    """By path, what a specialization assumes about each argument and each item."""
    objects: dict[str, object] = field(default_factory=dict)
    """The arguments that are compared by identity."""

    @staticmethod
    def of(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "CallInputs":
        inputs = CallInputs()
        inputs.key[_CALL] = len(args), *kwargs
        for position, value in enumerate(args):
            inputs._add(names[position] if position < len(names) else f"args[{position}]", value)
        for name, value in kwargs.items():
            # A positional-only parameter may have the same name.
            inputs._add(f"kwargs[{name!r}]" if name in inputs.key else name, value)
        return inputs

    @property
    def is_flat(self) -> bool:
        """Whether the arguments are all tensors, and none has a keyword."""
        return self.key == {_CALL: (len(self.tensors),), **dict.fromkeys(self.tensors, _TENSOR)}

    def _add(self, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[path], self.key[path] = value, _TENSOR
        elif isinstance(value, (*PLAIN, slice)):
            self.key[path] = f"{value!r} ({type(value).__name__})"
        elif (flattened := structure.children(value)) is not None:
            items = flattened[0]
            self.key[path] = f"a {type(value).__name__} with the keys {[k for k, _ in items]}"
            for key, item in items:
                self._add(f"{path}[{key!r}]", item)
        else:
            self.objects[path] = value
            self.key[path] = f"the {type(value).__name__} at {id(value):#x}"


def replaced(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Copies an argument, with `change` applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (*PLAIN, slice)) or (flattened := structure.children(value)) is None:
        return value
    items, rebuild = flattened
    return rebuild([replaced(item, change) for _, item in items])


def differences(now: CallInputs, then: Mapping[str, Hashable]) -> Iterator[str]:
    for path, found in now.key.items():
        if path == _CALL and found != then[path]:
            yield "the call has other arguments"
        elif found != then.get(path, found):
            yield f"{path} is {found}, not {then[path]}"
