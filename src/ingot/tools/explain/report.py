"""What the compiler makes of a model: its operators, its kernels and its memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from ingot.tools.explain.page import page
from ingot.tools.tables import Report, at_sizes, byte_size, printable, table

LEFT_TO_PYTORCH = "left to PyTorch"


@dataclass(frozen=True)
class OperatorOutcome:
    operator: str
    status: str
    """'kept', 'decomposed' or 'left to PyTorch'."""
    detail: str
    """The rule, or why Ingot cannot compile it."""
    calls: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class KernelCall:
    kernel: str
    operators: tuple[str, ...]
    layer: str
    line: str
    results: tuple[str, ...]
    ended: str
    """Why nothing more was fused into the kernel."""
    needs: tuple[int, ...]
    """The numbers of the earlier calls whose results this one reads."""
    flops: int
    bytes: int


@dataclass(frozen=True)
class Allocation:
    type: str
    offset: int
    bytes: int
    first_call: int
    last_call: int


@dataclass(frozen=True)
class EntryPlan:
    name: str
    sizes: dict[str, int]
    """The values of the dynamic sizes, for which the other figures hold."""
    calls: tuple[KernelCall, ...]
    allocations: tuple[Allocation, ...]
    arena_bytes: int
    most_alive_bytes: int

    @property
    def summary(self) -> str:
        return (
            f"{self.name}{at_sizes(self.sizes)}: {len(self.calls)} calls; {len(self.allocations)} "
            f"tensors share an arena of {byte_size(self.arena_bytes)}, and at most "
            f"{byte_size(self.most_alive_bytes)} are alive at once"
        )


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    operators: tuple[OperatorOutcome, ...]
    entries: tuple[EntryPlan, ...]
    """If something is left to PyTorch, these are the segments that the JIT would compile."""
    kernels: dict[str, str]
    """The C of each kernel, by name."""
    weight_bytes: int
    state_bytes: int

    @property
    def summary(self) -> str:
        lines = sum(source.count("\n") for source in self.kernels.values())
        left = any(x.status == LEFT_TO_PYTORCH for x in self.operators)
        warning = " A build would fail; the JIT would compile these segments." if left else ""
        return (
            f"{len(self.kernels)} kernels in {lines} lines of C; {byte_size(self.weight_bytes)} of "
            f"weights and {byte_size(self.state_bytes)} of state.{warning}"
        )

    def html(self) -> str:
        """One self-contained page, with the kernels' graph, the memory plan and the C."""
        return page(self.data(), self.summary, [entry.summary for entry in self.entries])

    def __str__(self) -> str:
        return "\n\n".join(self._parts())

    def _parts(self) -> Iterator[str]:
        rows = ((x.operator, x.calls, x.status, x.detail) for x in self.operators)
        yield "Operators\n" + table(("operator", "calls", "status", "rule or reason"), rows, {1})
        for use in (x for x in self.operators if x.status == LEFT_TO_PYTORCH and x.lines):
            yield "\n".join(printable(f"{use.operator} is called at {x}") for x in use.lines)
        for entry in self.entries:
            calls = (
                (number, x.kernel, ", ".join(x.results), x.layer, x.ended)
                for number, x in enumerate(entry.calls)
            )
            titles = "call", "kernel", "results", "layer", "its fusion ends because"
            yield f"{entry.summary}\n{table(titles, calls, {0})}"
            if entry.allocations:
                held = (
                    (x.type, x.offset, x.bytes, f"{x.first_call} to {x.last_call}")
                    for x in entry.allocations
                )
                yield table(("tensor", "offset", "bytes", "alive in calls"), held, {1, 2})
        yield self.summary
