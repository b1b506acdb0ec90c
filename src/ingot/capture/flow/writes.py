"""Follows which tensors a trace makes and writes, so that a region's writes can be undone.

A trace runs both arms of a branch, one after the other. So the second must not see what the first
wrote in place. Once the graph is functional, the copies made here cost nothing.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.capture.flow.aliases import Aliases
from ingot.capture.flow.constants import QUERIES, Constants, NotConstantError
from ingot.capture.flow.signals import Site, refuse
from ingot.lower.arguments import leaves

_IN_PLACE = re.compile(r"(?!detach_$|requires_grad_$).*[^_]_|__(setitem|i(?!n[dit]|ter|nv)\w+)__")
_METADATA = (
    "shape",
    "size",
    "dim",
    "ndim",
    "numel",
    "dtype",
    "device",
)
_FROM_DATA = (torch.tensor, torch.as_tensor)
_RESHAPES = frozenset(
    f"{name}_" for name in ("squeeze", "unsqueeze", "t", "transpose", "resize", "resize_as", "set")
)


@dataclass
class Write:
    tensor: Tensor
    """Covers all of the memory that was written."""
    before: Tensor
    after: Tensor


class TensorLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.as_operand: Callable[[Any], Any] = lambda tensor: tensor
        """Gives the tensor that operators get in place of one that the model holds."""
        self._time, self._is_checking = 0, True
        self._births: dict[int, tuple[Tensor, int]] = {}
        self._owners: dict[int, Tensor] = {}
        """By memory, the first tensor that was seen in it."""
        self._open: list[tuple[int, dict[int, Write]]] = []
        self.aliases = Aliases(lambda memory: self._is_older(memory, 0))
        self._read_at: dict[int, int] = {}
        self._written_at: dict[int, int] = {}
        self._changed: set[int] = set()
        """The memory that the model has written or reshaped."""
        self._constants = Constants(lambda x: torch_compat.memory_id(x) in self._changed)

    def tick(self) -> int:
        self._time += 1
        return self._time

    def birth(self, tensor: Tensor) -> int:
        """The time at which the trace made a tensor; -1 for an input or a weight."""
        return self._births.get(id(tensor), (tensor, -1))[1]

    def made_since(self, time: int) -> Iterator[Tensor]:
        return (tensor for tensor, birth in self._births.values() if birth >= time)

    def open(self, started: int, writes: dict[int, Write]) -> None:
        """Starts to record writes to older tensors in `writes`, and redoes those that it holds."""
        for write in writes.values():
            self._assign(write.tensor, write.after)
        self._open.append((started, writes))

    def close(self) -> None:
        for write in self._open.pop()[1].values():
            write.after = self.copy_of(write.tensor)

    def undo(self, writes: Mapping[int, Write]) -> None:
        for write in writes.values():
            self._assign(write.tensor, write.before)

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        """Writes a tensor, as a part of the open regions."""
        self._save(torch_compat.memory_id(tensor))
        self._assign(tensor, value)

    def copy_of(self, tensor: Tensor) -> Tensor:
        with self.unchecked():
            return tensor.clone()

    def may_be(self, copy: Tensor, sources: Iterable[Tensor], site: Site | None = None) -> None:
        """Records that eager has one of `sources` itself, where the trace has a copy."""
        self.aliases.add(torch_compat.memory_id(copy), self.memories(sources), site)

    def end_loop(
        self, started: int, parameters: Iterable[Tensor], stale: Iterable[Tensor]
    ) -> set[int]:
        """Checks a body's writes again, now that it is known what each round passes to the next.

        `stale` are the parameters whose next values are. Returns all that a round may find stale.
        """
        overtaken = self.memories(stale)
        carried, aliases = self.memories(parameters), self.aliases
        written = [x for x, time in self._written_at.items() if time >= started]

        def outlives_round(memory: int) -> bool:
            return memory in carried or self._is_older(memory, started)

        for memory in written:
            overtaken.update(filter(outlives_round, aliases.sharers(memory) - carried))
            # A write to a copy that the round has made is one to the parameters that it may be.
            for target in {memory} if outlives_round(memory) else aliases.sources(memory) & carried:
                overtaken |= aliases.sharers(target) & carried
        for memory in overtaken:
            if self._read_at.get(memory, -1) >= started or self._is_older(memory, 0):
                aliases.refuse(memory)
        return overtaken

    def mark_stale(self, tensor: Tensor, like: Iterable[Tensor], among: Set[int]) -> None:
        """Makes a tensor stale if any of those that it is `like` is `among` this memory."""
        if not among.isdisjoint(self.memories(like)):
            self.aliases.stale.add(torch_compat.memory_id(tensor))

    def require_fresh(self, values: Iterable[Any]) -> None:
        if self.aliases.stale:
            self.aliases.use(self.memories(x for x in values if isinstance(x, Tensor)))

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        """For the operators of staging itself, which neither read nor write as the model does."""
        was_checking, self._is_checking = self._is_checking, False
        try:
            yield
        finally:
            self._is_checking = was_checking

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [x for x in leaves([args, list(kwargs.values())]) if isinstance(x, Tensor)]
        for tensor in given:
            self._note(tensor, -1)
        if self._is_checking:
            if torch_compat.tensor_attribute(func)[0] not in _METADATA:
                self.require_fresh(given)
                self._read_at.update(dict.fromkeys(map(torch_compat.memory_id, given), self._time))
            for tensor in _written(func, args, kwargs):
                self._before_write(torch_compat.memory_id(tensor), getattr(func, "__name__", ""))
            if torch_compat.tensor_attribute(func)[0] in QUERIES:
                with contextlib.suppress(NotConstantError):
                    return self._constants.answer(func, *args)
        result = (_from_data if func in _FROM_DATA and args else _called)(func, args, kwargs)
        self._constants.note(func, args, kwargs, result)
        for made in leaves(result):
            if isinstance(made, Tensor):
                self._note(made, self._time)
        return result

    def memories(self, tensors: Iterable[Tensor]) -> set[int]:
        return {torch_compat.memory_id(self.as_operand(x)) for x in tensors}

    def _note(self, tensor: Tensor, time: int) -> None:
        if id(tensor) not in self._births:
            self._births[id(tensor)] = tensor, time
            self._owners.setdefault(torch_compat.memory_id(tensor), tensor)

    def _before_write(self, memory: int, name: str) -> None:
        self._changed.add(memory)
        if name in _RESHAPES:
            if self._open and self._is_older(memory, self._open[-1][0]):
                action = f"calls {name} on an older tensor in a branch or a loop on data"
                refuse(action, "use the form that returns a new tensor")
            return
        self._written_at[memory] = self._time
        self.aliases.write(memory)
        self._save(memory)

    def _is_older(self, memory: int, time: int) -> bool:
        return memory not in self._owners or self.birth(self._owners[memory]) < time

    def _save(self, memory: int) -> None:
        owner, copy = self._owners[memory], None
        for started, writes in self._open:
            if memory not in writes and self._is_older(memory, started):
                copy = self.copy_of(owner) if copy is None else copy
                writes[memory] = Write(owner, copy, copy)

    def _assign(self, tensor: Tensor, value: Tensor) -> None:
        with self.unchecked():
            is_guarded = tensor.requires_grad and tensor.is_leaf
            (tensor.detach() if is_guarded else tensor).copy_(value)


def _called(func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    return func(*args, **kwargs)


def _from_data(func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """`torch.tensor` looks for no override on its data, and asks each number for its value."""
    data = args[0]
    if not isinstance(data, Tensor) and hasattr(data, "__torch_function__"):
        return data.__torch_function__(func, (), args, kwargs)
    is_symbolic = any(isinstance(x, torch_compat.Symbolic) for x in leaves(data))
    return (torch_compat.tensor_of_symbols if is_symbolic else func)(*args, **kwargs)


def _written(func: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call is seen to write. `nesting` refuses any write that this misses."""
    if isinstance(func, torch_compat.OpOverload):
        return torch_compat.written_arguments(func, args, kwargs)
    is_in_place = kwargs.get("inplace") or _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
    first = (*args, *kwargs.values())[:1] if is_in_place else ()
    return [x for x in leaves([first, kwargs.get("out")]) if isinstance(x, Tensor)]
