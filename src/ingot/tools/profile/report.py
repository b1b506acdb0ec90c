"""Where a run spends its time."""

from dataclasses import dataclass
from typing import Any

from ingot.tools.tables import Report, at_sizes, counted, table


@dataclass(frozen=True)
class KernelTime:
    """The calls of one kernel, added up over one run."""

    kernel: str
    calls: int
    seconds: float
    gflops_per_second: float
    gigabytes_per_second: float
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Event:
    kernel: str
    layer: str
    line: str
    start: float
    seconds: float


@dataclass(frozen=True)
class EntryTime:
    name: str
    sizes: dict[str, int]
    seconds: float
    """The time of a whole call from Python, in a build without the profiler."""
    kernel_seconds: float
    kernels: tuple[KernelTime, ...]
    events: tuple[Event, ...]
    """The calls of kernels in the median run."""


@dataclass(frozen=True, repr=False)
class Profile(Report):
    threads: int
    entries: tuple[EntryTime, ...]

    def trace(self) -> dict[str, Any]:
        """The events in the JSON format of Chrome's tracing, which Perfetto opens."""
        events: list[dict[str, Any]] = []
        for number, entry in enumerate(self.entries, 1):
            track = {"pid": 1, "tid": number}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": entry.name}, **track})
            for x in entry.events:
                when = {"ts": x.start * 1e6, "dur": x.seconds * 1e6}
                about = {"layer": x.layer, "line": x.line}
                events.append({"ph": "X", "name": x.kernel, "args": about, **when, **track})
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def __str__(self) -> str:
        return "\n\n".join(map(self._entry_text, self.entries))

    def _entry_text(self, entry: EntryTime) -> str:
        rows = (
            (
                x.kernel,
                x.calls,
                f"{x.seconds * 1e3:.4f}",
                f"{x.seconds / (entry.kernel_seconds or 1):.1%}",
                f"{x.gflops_per_second:.1f}",
                f"{x.gigabytes_per_second:.1f}",
                _first_of(x.layers),
            )
            for x in entry.kernels
        )
        heading = (
            f"{entry.name}{at_sizes(entry.sizes)}, on {counted(self.threads, 'thread')}: "
            f"the kernels take {entry.kernel_seconds * 1e3:.4g} ms, "
            f"and a call without the profiler {entry.seconds * 1e3:.4g} ms"
        )
        titles = "kernel", "calls", "ms", "share", "GFLOP/s", "GB/s", "layers"
        return f"{heading}\n{table(titles, rows, range(1, 6))}"


def _first_of(names: tuple[str, ...]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else "".join(names)
