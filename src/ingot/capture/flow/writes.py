"""Follows which tensors a trace makes and writes, so that a region's writes can be undone.

A trace runs both arms of a branch, one after the other. So the second must not see what the first
wrote in place. Once the graph is functional, the copies made here cost nothing.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.capture.flow.constants import QUERIES, Constants, NotConstantError
from ingot.lower.arguments import leaves

_IN_PLACE = re.compile(r"(?!detach_$|requires_grad_$).*[^_]_|__(setitem|i(?!n[dit]|ter|nv)\w+)__")
_RESHAPES = frozenset(
    f"{name}_" for name in ("squeeze", "unsqueeze", "t", "transpose", "resize", "resize_as", "set")
)
_SHARED = (
    "writes in place to a tensor that is another one on some paths only",
    "write x = x + y in place of x += y, or clone() the tensor first",
)


@dataclass
class Write:
    tensor: Tensor
    """Covers all of the memory that was written."""
    before: Tensor
    after: Tensor | None = None


class TensorLog(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str, str], NoReturn]) -> None:
        super().__init__()
        self._refuse, self._time, self._is_checking = refuse, 0, True
        self._births: dict[int, tuple[Tensor, int]] = {}
        self._owners: dict[int, Tensor] = {}
        """By memory, the first tensor that was seen in it."""
        self._open: list[tuple[int, dict[int, Write]]] = []
        self._sources: defaultdict[int, set[int]] = defaultdict(set)
        """For the memory of a joined tensor, all that eager may have in its place."""
        self._stale: set[int] = set()
        """Memory that eager may have written where the trace has not."""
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

    def may_be(self, joined: Tensor, sources: Iterable[Tensor]) -> None:
        """Records that eager has one of `sources` itself, where the trace has the copy `joined`."""
        own = torch_compat.memory_id(joined)
        for memory in map(torch_compat.memory_id, sources):
            self._sources[own] |= {memory, *self._sources.get(memory, ())}
            if memory in self._stale:
                self._stale.add(own)

    def end_loop(self, started: int, parameters: Iterable[Tensor]) -> None:
        """Checks the writes of a loop's body again, now that it is known what each round carries."""
        for memory in (*map(torch_compat.memory_id, parameters), *self._open[-1][1]):
            if self._written_at.get(memory, -1) >= started:
                outlive = {x for x in self._sharers(memory) if x in self._sources}
                outlive |= {x for x in self._sources.get(memory, ()) if self._is_older(x, started)}
                if any(self._read_at.get(x, -1) >= started for x in outlive):
                    self._refuse(*_SHARED)
                self._mark_stale(outlive)

    def require_fresh(self, values: Iterable[Any]) -> None:
        tensors = (x for x in values if isinstance(x, Tensor))
        if self._stale and not self._stale.isdisjoint(map(torch_compat.memory_id, tensors)):
            self._refuse("uses a tensor after it " + _SHARED[0], _SHARED[1])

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
        result = func(*args, **kwargs)
        self._constants.note(func, args, kwargs, result)
        for made in leaves(result):
            if isinstance(made, Tensor):
                self._note(made, self._time)
        return result

    def _note(self, tensor: Tensor, time: int) -> None:
        if id(tensor) not in self._births:
            self._births[id(tensor)] = tensor, time
            self._owners.setdefault(torch_compat.memory_id(tensor), tensor)

    def _before_write(self, memory: int, name: str) -> None:
        self._changed.add(memory)
        if name in _RESHAPES:
            if self._open and self._is_older(memory, self._open[-1][0]):
                action = f"calls {name} on an older tensor in a branch or a loop on data"
                self._refuse(action, "use the form that returns a new tensor")
            return
        self._written_at[memory] = self._time
        self._mark_stale(self._sharers(memory))
        self._save(memory)

    def _sharers(self, memory: int) -> set[int]:
        """The other memory that may be this one in eager."""
        own = {memory, *self._sources.get(memory, ())}
        joined = {x for x, sources in self._sources.items() if not sources.isdisjoint(own)}
        return (own | joined) - {memory}

    def _mark_stale(self, memories: set[int]) -> None:
        if any(self._is_older(x, 0) for x in memories):  # The caller would see that write.
            self._refuse(*_SHARED)
        self._stale |= memories

    def _is_older(self, memory: int, time: int) -> bool:
        return memory not in self._owners or self.birth(self._owners[memory]) < time

    def _save(self, memory: int) -> None:
        owner, copy = self._owners[memory], None
        for started, writes in self._open:
            if memory not in writes and self._is_older(memory, started):
                copy = self.copy_of(owner) if copy is None else copy
                writes[memory] = Write(owner, copy)

    def _assign(self, tensor: Tensor, value: Any) -> None:
        with self.unchecked():
            is_guarded = tensor.requires_grad and tensor.is_leaf
            (tensor.detach() if is_guarded else tensor).copy_(value)


_METADATA = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "device"})


def _written(func: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call is seen to write. `nesting` refuses any write that this misses."""
    if isinstance(func, torch_compat.OpOverload):
        return torch_compat.written_arguments(func, args, kwargs)
    is_in_place = kwargs.get("inplace") or _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
    first = (*args, *kwargs.values())[:1] if is_in_place else ()
    return [x for x in leaves([first, kwargs.get("out")]) if isinstance(x, Tensor)]
