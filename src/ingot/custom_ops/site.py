"""The place in the user's Python at which something was defined."""

from dataclasses import dataclass
from pathlib import Path

from ingot.backends.c import syntax
from ingot.errors import IngotError


@dataclass(frozen=True)
class DefinitionSite:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def directive(self) -> str:
        """Has the C compiler charge the next line to this place. A build holds no folder's name."""
        return f"#line {self.line} {syntax.string(Path(self.file).name)}\n"


def defined_twice(what: str, first: DefinitionSite, second: DefinitionSite) -> IngotError:
    return IngotError(f"{what} is defined twice, at {first} and at {second}; remove one")
