"""What a runtime folder holds, and whether that is enough for a file. Nothing here runs code."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ingot.artifacts.file import layout
from ingot.backends.bytecode.encoding import Action, Bytecode, EntryRecord, Routine, decode
from ingot.errors import FormatError

CONTENTS = "contents.json"


@dataclass(frozen=True)
class RuntimeContents:
    name: str
    offers: frozenset[str]
    """The names of its kernels, loops and classes."""
    version: int = layout.VERSION
    """The newest format that it reads."""
    most_state_bytes: int = 1 << 32
    most_plan_bytes: int = 1 << 26

    def text(self) -> str:
        return json.dumps({**vars(self), "offers": sorted(self.offers)}, indent=1) + "\n"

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
        """Why it would not open the file, whatever its kernels."""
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
        """For each thing that the plan needs in vain, the options that would add it."""
        routines = (routine for entry in plan.entries for routine in entry.routines)
        bodies = (x for each in routines if not self.has_compiled(plan, each) for x in each.body)
        needs = (plan.needs[x] for x in (*plan.classes, *(x for y in bodies for x in y.needs)))
        return sorted({need.options for need in needs if need.name not in self.offers})


def lack_error(file: Path, runtime: Path, lacks: Sequence[str]) -> FormatError:
    options = dict.fromkeys(x for lack in lacks for x in re.findall(r"--\S+ \S+", lack))
    return FormatError(
        f"{file} needs what the runtime {runtime} lacks; "
        f"give `ingot runtime` the model, or {' '.join(sorted(options, reverse=True))}"
    )


def read_plan(file: layout.File) -> Bytecode:
    """Its needs and routines exist. Only a runtime checks the rest."""
    try:
        plan = decode(file[layout.PLAN])
    except ValueError as error:
        raise layout.damaged(file.path, error) from None
    if not plan.entries or not all(0 <= number < count for number, count in _references(plan)):
        raise layout.damaged(file.path, "its plan is not well formed")
    return plan


def calls(entry: EntryRecord) -> list[Routine]:
    return [entry.routines[step.subject] for step in entry.steps if step.action == Action.CALL]


def _references(plan: Bytecode) -> Iterator[tuple[int, int]]:
    yield from ((number, len(plan.needs)) for number in plan.classes)
    for entry in plan.entries:
        instructions = (x for each in entry.routines for x in (each.compiled, *each.body))
        yield from ((number, len(plan.needs)) for x in instructions for number in x.needs)
        yield from ((x.action, len(Action)) for x in entry.steps)
        yield from (
            (x.subject, len(entry.routines)) for x in entry.steps if x.action == Action.CALL
        )
