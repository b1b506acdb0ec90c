"""Interleaved timing. A machine's speed drifts, so only figures from the same rounds compare."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping

PAUSE_SECONDS = 0.15  # Lets the previous runner's spinning threads fall asleep.
TURN_SECONDS = 0.3
TRIAL_SECONDS = 0.05


def median_seconds(call: Callable[[], object], duration: float) -> float:
    """After one warm-up call, calls for `duration`, and at least once."""
    call()
    clock, samples = time.perf_counter, []
    collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = clock() + duration
        while True:
            start = clock()
            call()
            end = clock()
            samples.append(end - start)
            if end >= deadline:
                return statistics.median(samples)
    finally:
        if collecting:
            gc.enable()


def interleave(
    calls: Mapping[str, Callable[[], object]], rounds: int, duration: float = TURN_SECONDS
) -> dict[str, list[float]]:
    """Each call's median time in each round."""
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            medians[name].append(median_seconds(call, duration))
    return medians


def fastest(calls: Mapping[str, Callable[[], object]]) -> str:
    if len(calls) == 1:
        return next(iter(calls))
    medians = interleave(calls, 3, TRIAL_SECONDS)
    return min(calls, key=lambda name: statistics.median(medians[name]))
