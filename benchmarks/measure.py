"""Measures one case: sets up every runner, checks its results, and times those that are right."""

import statistics
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks import cold_start, instructions, timing
from benchmarks.case import Case
from benchmarks.limits import Probes
from benchmarks.runners import PEERS, Call, Runner

TOLERANCE, FLOAT64_TOLERANCE = 1e-4, 1e-10
"""The second leaves out a peer that takes float64 but computes in float32."""


@dataclass
class Outcome:
    """How one runner did. It has either a time or a failure."""

    seconds: float | None = None
    failure: str | None = None
    error: float | None = None
    rounds: list[float] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Limit:
    flops: int
    bytes: int
    peak_flops_per_second: float
    read_bytes_per_second: float

    @property
    def seconds(self) -> float:
        return max(self.flops / self.peak_flops_per_second, self.bytes / self.read_bytes_per_second)


@dataclass(frozen=True)
class Result:
    name: str
    group: str
    threads: int
    outcomes: dict[str, Outcome]
    limit: Limit

    @property
    def times(self) -> dict[str, float]:
        return {name: x.seconds for name, x in self.outcomes.items() if x.seconds is not None}

    @property
    def fastest_peer(self) -> str | None:
        peers = (name for name in self.times if name in PEERS)
        return min(peers, key=self.times.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over Ingot's."""
        if self.fastest_peer is None or "ingot" not in self.times:
            return None
        return self.times[self.fastest_peer] / self.times["ingot"]

    def share_of_limit(self, runner: str | None) -> float | None:
        return self.limit.seconds / self.times[runner] if runner in self.times else None


def set_up(case: Case, name: str, make: Callable[[Case], Runner]) -> tuple[Outcome, Call | None]:
    """The runner's fastest call, unless it fails, is wrong or is unfair. The run goes on."""
    try:
        runner = make(case)
        instructions.require_fair(runner.instructions)
        # Twice, since a fault in reusing buffers or state shows only on a later call.
        error = max(case.error(call()) for call in runner.calls.values() for _ in range(2))
        is_wide = all(array.dtype.name == "float64" for array in case.expected)
        if error >= (FLOAT64_TOLERANCE if is_wide else TOLERANCE):
            return Outcome(failure=f"relative error {error:.1e}", facts=runner.facts), None
        way, facts = timing.fastest(runner.calls), dict(runner.facts)
        if runner.file:
            facts |= cold_start.measure(name, runner.file, case.threads, case.arrays)
    except Exception as problem:
        traceback.print_exc()
        return Outcome(failure=f"{type(problem).__name__}: {problem}".splitlines()[0]), None
    return Outcome(error=error, facts=facts | {"call": way}), runner.calls[way]


def measure(
    case: Case, runners: Mapping[str, Callable[[Case], Runner]], rounds: int, probes: Probes
) -> Result:
    outcomes, calls = {}, {}
    for name, make in runners.items():
        outcomes[name], call = set_up(case, name, make)
        if call is not None:
            calls[name] = call
    for name, medians in timing.interleave(calls, rounds).items():
        outcomes[name].rounds, outcomes[name].seconds = medians, statistics.median(medians)
    size = case.bytes_touched()
    rates = probes.peak_flops(case.threads), probes.read_bandwidth(case.threads, size)
    return Result(case.name, case.group, case.threads, outcomes, Limit(case.flops(), size, *rates))
