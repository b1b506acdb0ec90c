"""Reads what a runtime folder holds, and checks a .ingot file against that. It runs no code."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ingot.artifacts.file import layout
from ingot.backends.bytecode.encoding import Action, Bytecode, Routine, decode
from ingot.errors import FormatError

CONTENTS = "contents.json"


@dataclass(frozen=True)
class RuntimeContents:
    name: str
    offers: frozenset[str]
    """The names in the runtime's kernel table: its kernels, loops and classes."""
    version: int = layout.VERSION
    """The newest file format that the runtime reads."""
    most_state_bytes: int = 1 << 32
    most_plan_bytes: int = 1 << 26

    def data(self) -> dict[str, object]:
        return {**vars(self), "offers": sorted(self.offers)}

    def text(self) -> str:
        return json.dumps(self.data(), indent=1) + "\n"

    @staticmethod
    def read(folder: Path) -> "RuntimeContents":
        try:
            data = json.loads((folder / CONTENTS).read_bytes())
            if re.fullmatch(r"\w+", data["name"], re.ASCII):
                numbers = (int(data[x]) for x in ("version", "most_state_bytes", "most_plan_bytes"))
                return RuntimeContents(data["name"], frozenset(data["offers"]), *numbers)
        except (FileNotFoundError, NotADirectoryError):
            raise FormatError(
                f"{folder} is not a runtime folder: it has no {CONTENTS}; "
                "make one with ingot runtime"
            ) from None
        except OSError as error:
            raise FormatError(f"cannot read {folder / CONTENTS}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            pass
        raise layout.damaged(folder / CONTENTS, "it does not describe a runtime")

    def refusal(self, file: layout.File, plan: Bytecode) -> str | None:
        """Says which of the runtime's limits the file exceeds, if any."""
        if file.version > self.version:
            return (
                f"it has format version {file.version}, and the runtime reads up to {self.version}"
            )
        if plan.state_bytes > self.most_state_bytes:
            return f"its state exceeds the runtime's limit of {self.most_state_bytes} bytes"
        if file.sizes[layout.PLAN] > self.most_plan_bytes:
            return f"its plan exceeds the runtime's limit of {self.most_plan_bytes} bytes"
        return None

    def has_compiled(self, plan: Bytecode, routine: Routine) -> bool:
        return plan.needs[routine.compiled.kernel].name in self.offers

    def lacks(self, plan: Bytecode) -> list[str]:
        """For each missing kernel or class, the flags of `ingot runtime` that would add it."""
        steps = (step for entry in plan.entries for step in entry.steps)
        needed = {*plan.classes, *(step.target for step in steps if step.action == Action.DEFINE)}
        for routine in (routine for entry in plan.entries for routine in entry.routines):
            if not self.has_compiled(plan, routine):
                needed.update(x for instruction in routine.body for x in instruction.needs)
        needs = (plan.needs[number] for number in needed)
        return sorted({need.options for need in needs if need.name not in self.offers})


def lack_error(file: Path, runtime: Path, lacks: Sequence[str]) -> FormatError:
    options = dict.fromkeys(x for lack in lacks for x in re.findall(r"--\S+ \S+", lack))
    return FormatError(
        f"{file} needs what the runtime {runtime} lacks; "
        f"give `ingot runtime` the model, or {' '.join(sorted(options, reverse=True))}"
    )


def read_plan(file: layout.File) -> Bytecode:
    """Decodes the bytecode, and checks the indices that Python uses. A runtime checks the rest."""
    try:
        plan = decode(file[layout.PLAN])
    except ValueError as error:
        raise layout.damaged(file.path, error) from None
    if not plan.entries or not all(0 <= number < count for number, count in _references(plan)):
        raise layout.damaged(file.path, "its plan is not well formed")
    return plan


def _references(plan: Bytecode) -> Iterator[tuple[int, int]]:
    """Yields each index in the bytecode, with the length of the table that it points into."""
    yield from ((number, len(plan.needs)) for number in plan.classes)
    for entry in plan.entries:
        instructions = (x for each in entry.routines for x in (each.compiled, *each.body))
        yield from ((number, len(plan.needs)) for x in instructions for number in x.needs)
        yield from ((x.action, len(Action)) for x in entry.steps)
        yield from ((x.target, len(plan.needs)) for x in entry.steps if x.action == Action.DEFINE)
        yield from (
            (x.subject, len(entry.routines)) for x in entry.steps if x.action == Action.CALL
        )
