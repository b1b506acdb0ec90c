"""Times the kernels in a build that records each call, in turns with an ordinary build."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ingot.errors import IngotError
from ingot.ir.dtypes import Array
from ingot.ir.sizes import Symbol
from ingot.runtime import Model
from ingot.runtime.model import entries_of, threads_of
from ingot.tools import work
from ingot.tools.profile.report import EntryTime, Event, KernelTime, Profile
from ingot.tools.subject import NO_EXAMPLES, Inputs, Subject, by_name, sizes_of

_TURNS = 5
_TURN_SECONDS = 0.1
_MOST_RUNS_IN_A_TURN = 200


def timed(subject: Subject, given: Inputs) -> Profile:
    if not (inputs := {**subject.examples(), **given}):
        raise IngotError(NO_EXAMPLES)
    entries = tuple(_entry(subject, name, tensors) for name, tensors in inputs.items())
    return Profile(threads_of(subject.model), entries)


def _entry(subject: Subject, name: str, inputs: Sequence[Any]) -> EntryTime:
    observed, observer = subject.observed
    ports = entries_of(observed)[name].signature.inputs

    def turn(model: Model, measure: Callable[[Callable[[], object]], Any]) -> Iterator[Any]:
        """The first run only warms the caches."""
        run, end = entries_of(model)[name].run, time.perf_counter() + _TURN_SECONDS
        for count in range(_MOST_RUNS_IN_A_TURN):
            fresh = [
                x.clone() if port.mutated else x for port, x in zip(ports, inputs, strict=True)
            ]
            model.reset()
            result = measure(lambda: run(fresh))  # noqa: B023
            if count:
                yield result
                if time.perf_counter() > end:
                    return

    whole: list[float] = []
    runs: list[Array] = []
    for _ in range(_TURNS):
        whole += turn(subject.model, _seconds)
        runs += turn(observed, observer.timed)
    known = sizes_of(subject.procedures[name].signature, inputs)
    runs.sort(key=lambda events: int((events[:, 2] - events[:, 1]).sum()))
    middle = runs[len(runs) // 4 : len(runs) - len(runs) // 4]
    kernels = sorted(_kernels(subject, middle, known), key=lambda kernel: -kernel.seconds)
    events = tuple(_events(subject, runs[len(runs) // 2]))
    total = sum(kernel.seconds for kernel in kernels)
    return EntryTime(name, by_name(known), statistics.median(whole), total, tuple(kernels), events)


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
        flops, moved = (calls * work.value_at(x, known) / max(total, 1e-9) / 1e9 for x in amounts)
        layers = dict.fromkeys(work.main_origin(subject.calls[number]).module for number in own)
        yield KernelTime(
            subject.kernel_names[kernel],
            round(calls),
            total,
            flops,
            moved,
            tuple(filter(None, layers)),
        )


def _events(subject: Subject, events: Array) -> Iterator[Event]:
    origins = [work.main_origin(call) for call in subject.calls]
    for number, start, end in events.tolist():
        name, origin = subject.kernel_names[subject.calls[number].kernel], origins[number]
        yield Event(
            name, origin.module, origin.line, (start - int(events[0, 1])) / 1e9, (end - start) / 1e9
        )
