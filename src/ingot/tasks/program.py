"""What every task's program has: entry points with examples, and a model to run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ingot.capture.hf.loading import REMEDY, Loaded
from ingot.capture.program import Capture
from ingot.errors import FormatError, UnsupportedError
from ingot.ir.program import Precision
from ingot.options import CallSequence
from ingot.tasks.tokenizer.public import Tokenizer


@dataclass(frozen=True)
class TaskEntry:
    function: Callable[..., Any]
    examples: tuple[Any, ...] = ()
    dynamic_shapes: Any = None


@dataclass(frozen=True)
class TaskProgram:
    kind: str
    """What the conventions call the task."""
    entries: dict[str, TaskEntry]
    inputs_for: Callable[[Any], tuple[Any, ...]] | None = None
    """Turns what a user would call the model with into the arguments of `forward`."""
    calls_for: Callable[[Any], CallSequence] | None = None
    """The same for a task that takes several calls."""
    writer: Loaded | None = None
    """The model, if it writes text token by token."""

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        return {name: entry.function for name, entry in self.entries.items()}

    @property
    def examples(self) -> dict[str, tuple[Any, ...]]:
        return {name: entry.examples for name, entry in self.entries.items()}

    @property
    def dynamic_shapes(self) -> dict[str, Any]:
        return {name: entry.dynamic_shapes for name, entry in self.entries.items()}

    def marked(self, captured: Capture) -> Capture:
        """Adds to the capture of its entry points what they do not show."""
        conventions = {name: replace(x, task=self.kind) for name, x in captured.conventions.items()}
        program = replace(captured.program, precision=Precision(decodes=self.writer is not None))
        return replace(captured, program=program, conventions=conventions)

    def calls(self, given: Any) -> CallSequence:
        """Puts a sample for calibration, a text or an image, in the form of `examples`."""
        if self.calls_for:
            return self.calls_for(given)
        if self.inputs_for is None:
            raise UnsupportedError(f"the task '{self.kind}' takes no calibration; leave it out")
        return CallSequence([{"forward": self.inputs_for(given)}])


class Labels(nn.Module):
    """An entry point that gives the name of each class."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        names = (config.id2label.get(at, f"LABEL_{at}") for at in range(max(config.id2label) + 1))
        self.text, self.lengths = map(nn.Buffer, Tokenizer.join([str(name) for name in names]))

    def forward(self) -> dict[str, Tensor]:
        return {"text": self.text, "lengths": self.lengths}


def unfit(loaded: Loaded, reason: str) -> UnsupportedError:
    name = type(loaded.module).__name__
    return UnsupportedError(f"{loaded.repository.source} ({name}) {reason}; {REMEDY}")


def require_weights(loaded: Loaded, module: nn.Module) -> None:
    """Raises if the checkpoint lacks a parameter of `module`, which would then be random."""
    found: Iterable[str | None] = (loaded.missing.get(x.data_ptr()) for x in module.parameters())
    if name := next(filter(None, found), None):
        raise FormatError(f"{loaded.repository.source} lacks weights, such as {name}; {REMEDY}")
