"""Follows which tensors a trace makes and writes, so that a region's writes can be undone.

A trace runs both arms of a branch, one after the other. So the second must not see what the first
wrote in place. Once the graph is functional, the copies made here cost nothing.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.capture.flow import markers
from ingot.capture.flow.aliases import Aliases
from ingot.capture.flow.ambiguity import Ambiguities
from ingot.capture.flow.constants import QUERIES, Constants, NotConstantError
from ingot.capture.flow.identities import Identities
from ingot.capture.flow.overrides import OVERRIDES
from ingot.capture.flow.signals import Mismatch, Site, UnmergedStop, refuse
from ingot.capture.python.places import is_a
from ingot.lower.arguments import leaves, map_leaves
from ingot.torch_compat import facts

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
_AUTOGRAD_STATE = (
    "requires_grad",
    "requires_grad_",
    "grad",
    "is_leaf",
    torch_compat.BASE_ATTRIBUTE,
)
_VIEWS_IF_POSSIBLE = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")
_LAYOUT_QUERIES = ("is_contiguous", "stride", "as_strided", "storage_offset")
_AUGMENTED = re.compile(
    r"__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__|(add|sub|mul|div)_"
)
_UNLIKE_ON_BOOLS = ("__invert__", "add", "add_", "__add__", "__radd__", "__iadd__")
"""Python takes a `bool` for an integer in these, and PyTorch does not."""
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
        self.before_call: Callable[..., bool] | None = None
        """Hears of each call, its tensors and its writes. Tells if a gradient may pass it."""
        self._time, self._is_checking = 0, True
        self._births: dict[int, tuple[Tensor, int]] = {}
        self._owners: dict[int, Tensor] = {}
        """By memory, the first tensor that was seen in it."""
        self._open: list[tuple[int, dict[int, Write]]] = []
        self.aliases = Aliases(lambda memory: self._is_older(memory, 0))
        self._read_at: dict[int, int] = {}
        self._written_at: dict[int, int] = {}
        self.ambiguities, self.identities = Ambiguities(), Identities()
        self.from_data: set[int] = set()
        """The memory whose elements may depend on an input."""
        self._changed: set[int] = set()
        """The memory that the model has written or reshaped."""
        self._reshaped: set[int] = set()
        """The memory of the tensors whose shapes are stale too, if their elements are."""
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
        with self.unchecked(), self.with_history():
            return tensor.clone()

    def with_history(self) -> contextlib.AbstractContextManager[Any]:
        """For the copies that stand for a tensor itself, whatever the model's grad mode."""
        return torch.set_grad_enabled(torch.is_grad_enabled() or self.before_call is not None)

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

    def passed_on(self, values: Iterable[Tensor], parameters: Iterable[Tensor]) -> set[int]:
        """The memory that a round's values may be, as far back as its parameters."""
        return self.aliases.sources_until(self.memories(values), self.memories(parameters))

    def mark_stale(self, tensor: Tensor, like: Iterable[Tensor], among: Set[int]) -> None:
        """Makes a tensor stale if any of those that it is `like` is `among` this memory."""
        if not among.isdisjoint(self.memories(like)):
            self.aliases.stale.add(torch_compat.memory_id(tensor))

    def is_from_data(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return not self.from_data.isdisjoint(self.memories([value]))
        return facts.is_from_data(value)

    def is_merged(self, value: Any) -> bool:
        """Whether a value's type or identity in the trace may differ from eager's."""
        if is_a(value, Tensor):
            return bool(
                self.ambiguities.of(value) or self.aliases.sources(torch_compat.memory_id(value))
            )
        is_number = is_a(value, torch_compat.Symbolic) and facts.is_from_data(value)
        return is_number or self.identities.is_merged(value)

    def require_separate(self, kept: Sequence[Any], replaced: Sequence[Any]) -> None:
        """Refuses state that is written in place, and is one tensor on some paths only.

        The variables of the state were `replaced` by those that are `kept`.
        """
        memories, gone = (
            self.memories(x for x in y if isinstance(x, Tensor)) for y in (kept, replaced)
        )
        for memory in memories:
            sharers = self.aliases.sharers(memory)
            lasting = memories | {x for x in sharers - gone if self._is_older(x, 0)}
            is_written = self._changed & (
                {memory, *sharers} if sharers & memories else sharers & lasting
            )
            if sharers & lasting and is_written:
                self.aliases.refuse(memory)

    def require_known_identity(self, left: Any, right: Any) -> None:
        self.identities.require_known(left, right)
        if isinstance(left, Tensor) and isinstance(right, Tensor) and left is not right:
            (first,), (second,) = self.memories([left]), self.memories([right])
            if second in self.aliases.sharers(first) and (site := self.aliases.site_of(first)):
                raise UnmergedStop(
                    Mismatch(site, "the identity of a tensor", "differs between paths")
                )

    def require_own_identity(self, value: Any) -> None:
        """For `id`, whose result may be compared with that of any object."""
        self.identities.require_own(value)
        if (
            isinstance(value, Tensor)
            and self.aliases.sources(memory := torch_compat.memory_id(value))
            and (site := self.aliases.site_of(memory))
        ):
            raise UnmergedStop(Mismatch(site, "the identity of a tensor", "differs between paths"))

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
        if torch.compiler.is_dynamo_compiling():  # `torch.cond` comes again, as one operator.
            return func(*args, **kwargs)
        operands, name = leaves([args, list(kwargs.values())]), getattr(func, "__name__", "")
        given = [x for x in operands if isinstance(x, Tensor)]
        for tensor in given:
            self._note(tensor, -1)
        attribute = torch_compat.tensor_attribute(func)[0]
        is_query = attribute in _METADATA or attribute in _AUTOGRAD_STATE
        is_query |= func is markers.TAG or getattr(func, "namespace", None) == "prim"
        # Under `torch.func`, a mode also sees staging apply its own autograd functions.
        is_query |= name == "custom_function_call" and not self._is_checking
        if self.before_call and not is_query:
            args, kwargs = self._for_autograd(self.before_call, func, given, args, kwargs)
        if self._reshaped and self._is_checking:
            self.aliases.use(self._reshaped & self.memories(given))
        if not self._is_checking or attribute in _METADATA:
            result = func(*args, **kwargs)
        else:
            self.require_fresh(given)
            self._read_at.update(dict.fromkeys(self.memories(given), self._time))
            with self._constants.watching(func, given):
                result = self._call(func, name, args, kwargs)
            self.ambiguities.follow(name, operands, leaves(result))
        self._constants.note(func, args, kwargs, result)
        made = [x for x in leaves(result) if isinstance(x, Tensor)]
        for tensor in made:
            self._note(tensor, self._time)
        is_marker = getattr(func, "namespace", None) == markers.NAMESPACE
        if is_marker or any(map(self.is_from_data, operands)):
            self.from_data |= self.memories([*made, *_written(func, args, kwargs)])
        return result

    def _for_autograd(
        self, hear: Callable[..., bool], func: Any, given: Sequence[Tensor], args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        """A region is differentiated from its graph, which has `detach` but no `no_grad`."""
        written = _written(func, args, kwargs)
        bases = [(x, self._owners[torch_compat.memory_id(x)]) for x in written]
        is_passed = hear(func, given, bases if self._is_checking else None)
        is_seen = torch.is_grad_enabled() or torch_compat.forward_levels()
        if not (is_passed and self._is_checking) or is_seen:
            return args, kwargs

        def detached(x: Any) -> Any:
            return x.detach() if torch.is_tensor(x) and all(x is not y for y in written) else x

        return map_leaves(detached, args), {k: map_leaves(detached, x) for k, x in kwargs.items()}

    def _call(self, func: Any, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is not None:
            memory = torch_compat.memory_id(first)
            if first.dtype is torch.bool and name in _UNLIKE_ON_BOOLS:
                for operand in args:
                    self.ambiguities.require_known_type(operand)
            if self.ambiguities.of(first) and (augmented := _AUGMENTED.fullmatch(name)):
                # This changes a tensor, but not a number. So no other name may see either.
                self.aliases.write(memory)
                self.aliases.stale.add(memory)
                plain = f"__{augmented[1]}__" if augmented[1] else augmented[2]
                return getattr(first, plain)(*args[1:], **kwargs)
            if site := self.ambiguities.layouts.get(memory):
                if name in _LAYOUT_QUERIES:
                    raise UnmergedStop(Mismatch(site, "a tensor's strides", "differ between paths"))
                if name in _VIEWS_IF_POSSIBLE:
                    self.may_be(copy := func(*args, **kwargs).clone(), [first], site)
                    return copy
            if _is_view_by_data(name, first):
                result = func(*args, **kwargs)
                if torch_compat.memory_id(result) != memory:
                    self.may_be(result, [first])
                return result
            if name in QUERIES:
                with contextlib.suppress(NotConstantError):
                    return self._constants.answer(func, *args)
        for tensor in _written(func, args, kwargs):
            self._before_write(torch_compat.memory_id(tensor), name)
        if func in OVERRIDES and args:
            return OVERRIDES[func](func, *args, **kwargs)
        return func(*args, **kwargs)

    def memories(self, tensors: Iterable[Tensor]) -> set[int]:
        return {torch_compat.memory_id(self.as_operand(x)) for x in tensors}

    def _note(self, tensor: Tensor, time: int) -> None:
        if id(tensor) not in self._births:
            # A wrapper of `torch.func` is as old as the tensor in it.
            inner = torch_compat.unwrapped(tensor)
            _, time = self._births.setdefault(id(inner), (inner, time))
            self._births[id(tensor)] = tensor, time
            self._owners.setdefault(torch_compat.memory_id(tensor), tensor)

    def _before_write(self, memory: int, name: str) -> None:
        self._changed.add(memory)
        if name in _RESHAPES:
            if self.aliases.site_of(memory):
                self.aliases.write(memory)
                self._reshaped |= self.aliases.sharers(memory)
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
            with torch_compat.without_function_modes():  # It is not the model that asks.
                has_history = tensor.grad_fn and torch_compat.base_of(tensor) is None
            if self.before_call and has_history:
                tensor.detach_()  # No gradient may go to the history that it had in a region.
            with self.with_history():
                (tensor.detach() if is_guarded else tensor).copy_(value)


class UncertainWrites(TorchFunctionMode):
    """In a trace without a `TensorLog`, reports a write that needs one to be followed."""

    def __init__(self, report: Callable[[], None]) -> None:
        super().__init__()
        self._report = report
        self._uncertain: dict[int, Tensor] = {}
        """By memory, the copies that may be views in eager, and their sources."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, uncertain = kwargs or {}, self._uncertain
        if uncertain and uncertain.keys() & map(
            torch_compat.memory_id, _written(func, args, kwargs)
        ):
            self._report()
        result = func(*args, **kwargs)
        if args and _is_view_by_data(getattr(func, "__name__", ""), args[0]):
            both = {torch_compat.memory_id(x): x for x in (args[0], result)}
            uncertain |= both if len(both) == 2 else {}
        return result


def _is_view_by_data(name: str, tensor: Tensor) -> bool:
    """Whether a call that copies in the trace may give a view for some sizes from data."""
    return name in _VIEWS_IF_POSSIBLE and any(map(facts.is_from_data, tensor.shape))


def _written(func: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call is seen to write. `nesting` refuses any write that this misses."""
    if isinstance(func, torch_compat.OpOverload):
        return torch_compat.written_arguments(func, args, kwargs)
    is_in_place = kwargs.get("inplace") or _IN_PLACE.fullmatch(getattr(func, "__name__", ""))
    first = (*args, *kwargs.values())[:1] if is_in_place else ()
    return [x for x in leaves([first, kwargs.get("out")]) if isinstance(x, Tensor)]
