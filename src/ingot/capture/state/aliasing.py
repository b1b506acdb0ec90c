"""Refuses state that shares memory in eager, since each variable gets storage of its own."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from torch import Tensor

from ingot.capture.exported import Storage
from ingot.capture.state.phases import PhaseRun, VariableSlot
from ingot.capture.state.skeletons import UnstorableError
from ingot.torch_compat import memory_id, overlaps

_StorageFor: TypeAlias = Callable[[VariableSlot], Storage]
_OTHER = "another of its tensors"


def require_own_memory(
    runs: Sequence[PhaseRun], initial: Mapping[Storage, Tensor], storage_for: _StorageFor
) -> None:
    """Refuses writes to aliased state. `initial` has the tensor that each Storage is a copy of."""
    written = {memory_id(x): x for run in runs for x in run.written}
    for names in _alias_groups(runs, initial, storage_for):
        if len(names) > 1 and written.keys() & names.keys():
            one, other, *_ = names.values()
            action = f"writes to memory that {one} shares with {other}"
            raise UnstorableError(f"self.{one}", action, "keep a clone() there")
    arrays = [x for run in runs for x in run.observer.heap.reads if x.key is np.ndarray]
    originals = (x for storage, x in initial.items() if memory_id(storage.tensor) in written)
    for place, tensor in itertools.product(arrays, [*written.values(), *originals]):
        if overlaps(tensor, place.owner):
            action = f"changes a tensor whose memory it also reads as the array {place.path}"
            raise UnstorableError(place.path, action, "read the tensor instead")


def _alias_groups(
    runs: Sequence[PhaseRun], initial: Mapping[Storage, Tensor], storage_for: _StorageFor
) -> Iterable[dict[int, str]]:
    """Groups the state and weights that alias in eager, as names by compiled `memory_id`."""
    stored = {memory_id(x.tensor) for run in runs for x in run.storage}
    weights = {memory_id(x) for run in runs for x in run.used} - stored
    groups: defaultdict[Hashable, dict[int, str]] = defaultdict(dict)

    def add(group: Hashable, storage: Storage, real: Tensor) -> None:
        groups[group][memory_id(storage.tensor)] = storage.name
        if memory_id(real) in weights:
            groups[group][memory_id(real)] = _OTHER

    for storage, tensor in initial.items():
        add(memory_id(tensor), storage, tensor)
    for run in runs:
        for variable, slot in zip(run.after.variables, run.next.variables, strict=True):
            if isinstance(variable, Tensor):
                memory = memory_id(variable)
                add((id(run), memory), storage_for(slot), run.real.get(memory, variable))
    return groups.values()
