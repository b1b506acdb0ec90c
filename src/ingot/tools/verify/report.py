"""Whether a compiled model gives eager's answers and, if not, where it goes wrong."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ingot.tools.tables import Report, at_sizes, printable, table

if TYPE_CHECKING:  # Loading a model needs no IR.
    from ingot.ir.program import LayerChoice

_MOST_LAYERS = 5


@dataclass(frozen=True)
class Comparison:
    """One output on one set of inputs. Errors are relative, against float64."""

    entry: str
    inputs: str
    sizes: dict[str, int]
    output: str
    compiled_error: float
    eager_error: float
    limit: float
    problem: str = ""
    """Why the comparison fails, or empty if it passes."""
    note: str = ""


@dataclass(frozen=True)
class Divergence:
    cause: str
    kernel: str = ""
    operators: tuple[str, ...] = ()
    layer: str = ""
    line: str = ""
    script: str = ""
    """The path of a script that reproduces the mismatch."""


@dataclass(frozen=True)
class LayerLoss:
    """The relative error of a layer's own result, if it alone had the lower precision."""

    layer: str
    operator: str
    bfloat16: float
    int8: float


@dataclass(frozen=True, repr=False)
class Verification(Report):
    passed: bool
    comparisons: tuple[Comparison, ...]
    divergence: Divergence | None
    sensitive_layers: tuple[LayerLoss, ...]
    """The layers that would lose most come first."""
    untaken: tuple[str, ...] = ()
    """The branches and loop bodies that no input ran, and that are therefore not verified."""
    choices: tuple["LayerChoice", ...] = ()
    """What calibration, or int4, gave each layer."""
    title: str = "Relative errors against float64"

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n\n".join(self._parts())

    def _parts(self) -> Iterator[str]:
        several = len({x.entry for x in self.comparisons}) > 1
        rows = (
            (
                (f"{x.entry}: " if several else "") + x.inputs + at_sizes(x.sizes),
                x.output,
                *(f"{error:.1e}" for error in (x.compiled_error, x.eager_error, x.limit)),
                x.problem or x.note or "ok",
            )
            for x in self.comparisons
        )
        titles = "inputs", "output", "compiled", "eager", "limit", ""
        yield f"{self.title}\n{table(titles, rows)}"
        if self.sensitive_layers:
            losses = (
                (x.layer, x.operator, f"{x.bfloat16:.1e}", f"{x.int8:.1e}")
                for x in self.sensitive_layers[:_MOST_LAYERS]
            )
            yield "The layers that would lose most in a lower precision\n" + table(
                ("layer", "operator", "bfloat16", "int8"), losses
            )
        if self.choices:
            yield self._choices()
        if self.untaken:
            lines = (printable(f"  {what}") for what in self.untaken)
            yield "\n".join(["No input ran these, so give inputs that do:", *lines])
        if found := self.divergence:
            facts = {
                "first kernel that diverges": found.kernel,
                "its operators": ", ".join(found.operators),
                "layer": found.layer,
                "source line": found.line,
                "to reproduce it": found.script and f"python {found.script}",
            }
            lines = (printable(f"  {name}: {fact}") for name, fact in facts.items() if fact)
            yield "\n".join([printable(f"FAILED: {found.cause}"), *lines])
        else:
            yield "The compiled model agrees with eager PyTorch."

    def _choices(self) -> str:
        """Counts all layers, and lists the exceptions and those that lose most."""
        counts = Counter(x.arithmetic for x in self.choices).most_common()
        ranked = sorted(self.choices, key=lambda x: (x.arithmetic == counts[0][0], -x.error))
        shown = ranked[: len(ranked) - counts[0][1] + _MOST_LAYERS]
        rows = ((x.layer, x.operator, x.arithmetic, f"{x.error:.1e}") for x in shown)
        summary = "; ".join(f"{count} in {arithmetic}" for arithmetic, count in counts)
        titles = "layer", "operator", "arithmetic", "estimated error"
        return f"The layers' arithmetic: {summary}\n{table(titles, rows)}"
