"""Times the kernels in an instrumented build, which takes turns with an ordinary build."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ingot.errors import IngotError
from ingot.ir import sizes
from ingot.ir.dtypes import Array
from ingot.ir.program import general_name
from ingot.ir.sizes import Symbol
from ingot.runtime import Model
from ingot.runtime.model import entries_of, threads_of
from ingot.tools import work
from ingot.tools.profile.report import EntryTime, Event, KernelTime, Profile
from ingot.tools.subject import NO_EXAMPLES, Inputs, Subject, by_name, sizes_of

_TURNS = 5
_TURN_SECONDS = 0.1
_MOST_RUNS_IN_A_TURN = 200


def profile_kernels(subject: Subject, given: Inputs) -> Profile:
    """Times each entry point on its inputs in `given`, or else on its example."""
    if not (inputs := {**subject.examples(), **given}):
        raise IngotError(NO_EXAMPLES)
    entries = tuple(_entry(subject, name, tensors) for name, tensors in inputs.items())
    return Profile(threads_of(subject.model), entries)


def _entry(subject: Subject, name: str, inputs: Sequence[Any]) -> EntryTime:
    observed, observer = subject.observed
    ports = entries_of(observed)[name].signature.inputs

    def turn(model: Model, measure: Callable[[Callable[[], object]], Any]) -> Iterator[Any]:
        """Measures runs for a short while, after one that only warms the caches."""
        run, end = entries_of(model)[name].run, time.perf_counter() + _TURN_SECONDS
        for count in range(_MOST_RUNS_IN_A_TURN):
            fresh = [
                x.clone() if port.mutated else x for port, x in zip(ports, inputs, strict=True)
            ]
            model.reset()
            result = measure(partial(run, fresh))
            if count:
                yield result
                if time.perf_counter() > end:
                    return

    whole: list[float] = []
    runs: list[Array] = []  # Each has a row for each call: its number, start and end in ns.
    for _ in range(_TURNS):
        whole += turn(subject.model, _seconds)
        runs += turn(observed, observer.timed)
    known = sizes_of(subject.procedures[name].signature, inputs) | _data_sizes(
        subject, name, inputs
    )
    runs.sort(key=lambda events: int((events[:, 2] - events[:, 1]).sum()))
    middle_half = runs[len(runs) // 4 : len(runs) - len(runs) // 4]
    kernels = sorted(_kernels(subject, middle_half, known), key=lambda kernel: -kernel.seconds)
    events = tuple(_events(subject, runs[len(runs) // 2]))
    total = sum(kernel.seconds for kernel in kernels)
    return EntryTime(name, by_name(known), statistics.median(whole), total, tuple(kernels), events)


def _data_sizes(subject: Subject, name: str, inputs: Sequence[Tensor]) -> dict[Symbol, int]:
    """The sizes from data as they are at the last call of a run on `inputs`."""
    (model, observer), symbols = subject.observed, subject.procedures[name].capacities
    found = dict.fromkeys(symbols, 0)

    def watch(_number: int, _is_done: bool, _addresses: Any, values: Any) -> None:
        found.update({symbol: values[subject.artifact.slots[symbol.name]] for symbol in symbols})

    if symbols:
        model.reset()
        with observer.watching(watch):
            entries_of(model)[general_name(name)].run([x.clone() for x in inputs])
    return found


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _kernels(
    subject: Subject, runs: Sequence[Array], known: Mapping[Symbol, int]
) -> Iterator[KernelTime]:
    events = np.concatenate(runs)
    counts = np.bincount(events[:, 0]) / len(runs)
    seconds = np.bincount(events[:, 0], events[:, 2] - events[:, 1]) / len(runs) / 1e9
    numbers = defaultdict(list)
    for number in np.flatnonzero(counts):
        numbers[subject.calls[number].kernel].append(number)
    for kernel, own in numbers.items():
        calls, total = float(counts[own].sum()), float(seconds[own].sum())
        amounts = work.flops(kernel), work.bytes_moved(kernel)
        flops, moved = (calls * sizes.value_at(x, known) / max(total, 1e-9) / 1e9 for x in amounts)
        layers = dict.fromkeys(work.main_origin(subject.calls[number]).module for number in own)
        name = subject.kernel_names[kernel]
        yield KernelTime(name, round(calls), total, flops, moved, tuple(filter(None, layers)))


def _events(subject: Subject, events: Array) -> Iterator[Event]:
    origins = [work.main_origin(call) for call in subject.calls]
    for number, start, end in events.tolist():
        name, origin = subject.kernel_names[subject.calls[number].kernel], origins[number]
        since_first, seconds = (start - int(events[0, 1])) / 1e9, (end - start) / 1e9
        yield Event(name, origin.module, origin.line, since_first, seconds)
