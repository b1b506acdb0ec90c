"""Tells a cache from state: places are a cache if resetting them before each call changes nothing.

Equal results would not prove that, since they may be equal only for the inputs that were tried. So
two histories of calls are compared by the operators that they apply to their inputs, with whatever
does not depend on the inputs folded to its value.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ingot import torch_compat
from ingot.capture import rehearsal
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import Place, is_same
from ingot.capture.rehearsal import Rehearsal
from ingot.capture.state.phases import eager_observer
from ingot.capture.state.skeletons import Splitter
from ingot.errors import UnsupportedError

Call: TypeAlias = Callable[[Observer, Sequence[Tensor]], Sequence[Any]]
"""Runs an entry point, and gives its outputs as a flat list."""
Sample: TypeAlias = tuple[Call, Sequence[Tensor]]

_REPEATS = 3
"""Calls in a row with one sample. The first may fill a cache; the others must leave it the same."""
_MAX_PERMUTED = 4
"""With up to this many samples, every ordered pair of them is also tried."""


@dataclass(frozen=True)
class _Computed:
    """A tensor that depends on the inputs, identified by the step that made it."""

    step: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _History(Rehearsal):
    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.steps: list[list[Any]] = []
        self._makers: dict[int, int] = {}
        self._reserved: list[StorageWeakRef] = []
        """Weak references that keep the `memory_id` of a freed tensor from being reused."""
        self._is_varying = False

    def take_input(self, tensor: Tensor) -> None:
        self.steps.append([])
        self._made_by_last_step(tensor)

    def _made_by_last_step(self, tensor: Tensor) -> None:
        self._makers[torch_compat.memory_id(tensor)] = len(self.steps) - 1
        self._reserved.append(StorageWeakRef(tensor.untyped_storage()))  # type: ignore[no-untyped-call]

    def operand(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if (step := self._makers.get(torch_compat.memory_id(value))) is None:
            return value if self.is_untouched(value) else value.clone()
        return _Computed(step, tuple(value.shape), value.stride(), int(value.storage_offset()))

    def before(self, operator: Any, arguments: Sequence[Any]) -> None:
        name = operator.__name__
        reads_elements = not (name.startswith("new_") or "_like" in name or operator.is_view)
        tensors = (x for x in arguments if isinstance(x, Tensor))
        depends = any(torch_compat.memory_id(x) in self._makers for x in tensors)
        self._is_varying = (reads_elements and depends) or torch_compat.draws(operator)
        if self._is_varying:
            self.steps.append([operator, *map(self.operand, arguments)])

    def after(self, operator: Any, arguments: Sequence[Any], changed: Sequence[Tensor]) -> None:
        for tensor in changed:
            if self._is_varying:
                self._made_by_last_step(tensor)
            else:
                self._makers.pop(torch_compat.memory_id(tensor), None)


def is_cache(places: Collection[Place], samples: Sequence[Sample]) -> bool:
    """Whether the places are only a cache. False if that cannot be shown."""
    order = [x for sample in samples for x in [sample] * _REPEATS]
    pairs = itertools.permutations(samples, 2) if len(samples) <= _MAX_PERMUTED else [samples[::-1]]
    order += itertools.chain.from_iterable(pairs)
    try:
        kept, settles = _history(order, places, resets=False)
        return settles and _same(kept, _history(order, places, resets=True)[0])
    except Exception:  # The model cannot be rehearsed, or raises anything once its state is gone.
        return False


def _history(
    samples: Sequence[Sample], places: Collection[Place], resets: bool
) -> tuple[list[list[Any]], bool]:
    """Runs the samples. Returns the steps, and whether repeated calls left the places the same."""
    observer = eager_observer()
    history, found = _History(observer), {place: place.get() for place in places}
    settles, last = True, list[Any]()
    with history.undone():
        for number, (call, inputs) in enumerate(samples):
            copies = [x.clone() for x in inputs]
            for copy in copies:
                history.take_input(copy)
            history.steps.append(list(map(history.operand, call(observer, copies))))
            left = [x for place in places for x in _contents_of(place, observer, history)]
            recent = samples[: number + 1][-_REPEATS:]
            if len(recent) == _REPEATS and all(x is samples[number] for x in recent):
                settles = settles and _same([left], [last])
            last = left
            if resets:
                for place in places:
                    place.set(found[place])
    return history.steps, settles


def _contents_of(place: Place, observer: Observer, history: _History) -> list[Any]:
    splitter = Splitter(lambda value: not observer.heap.knows(value))
    try:
        skeleton = splitter.place(place)
    except UnsupportedError:
        return [place.get()]
    operands = map(history.operand, splitter.variables)
    return [skeleton, *(x.shape if isinstance(x, _Computed) else x for x in operands)]


def _same(left: Sequence[Sequence[Any]], right: Sequence[Sequence[Any]]) -> bool:
    return len(left) == len(right) and all(
        len(one) == len(other) and all(map(_is_same_operand, one, other))
        for one, other in zip(left, right, strict=True)
    )


def _is_same_operand(left: Any, right: Any) -> bool:
    if left is right or type(left) is not type(right):
        return left is right
    if isinstance(left, Tensor):
        # A table may round differently at another length, since SIMD remainders fall elsewhere.
        is_rounded = left.dtype.is_floating_point or left.dtype.is_complex
        if not is_rounded or (left.dtype, left.shape) != (right.dtype, right.shape):
            return rehearsal.is_close(left, right)
        rounding = 2 * torch.finfo(left.dtype).eps
        return torch.allclose(left, right, rounding, 0, equal_nan=True)
    return is_same(left, right) if isinstance(left, float) else bool(left == right)
