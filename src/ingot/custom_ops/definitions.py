"""What libraries have defined, and where. Like PyTorch's operator table, it is process-wide."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ingot.backends.c import syntax
from ingot.errors import IngotError
from ingot.lower.lowering import OpOverload


@dataclass(frozen=True)
class DefinitionSite:
    """A line of the user's Python."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def directive(self) -> str:
        """A `#line` directive for this site. It omits the folder, which builds must not hold."""
        return f"#line {self.line} {syntax.string(Path(self.file).name)}\n"


def defined_twice(what: str, first: DefinitionSite, second: DefinitionSite) -> IngotError:
    return IngotError(f"{what} is defined twice, at {first} and at {second}; remove one")


@dataclass(frozen=True)
class OperatorSpec:
    """The arguments of a call of `Library.define` or `Library.implement`, and its site."""

    site: DefinitionSite
    c: str | None
    expression: str | None
    decomposition: Callable[..., Any] | None
    dtypes: Any
    shape: Callable[..., Any] | None
    backward: Callable[..., Any] | None = None
    cuda: str | None = None
    grid: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if self.c is not None and self.expression is not None:
            raise IngotError("give `c` or `expression`, not both")
        if self.cuda is not None and self.expression is not None:
            raise IngotError("an expression runs on a GPU too; leave `cuda` out")
        if all(x is None for x in (self.c, self.expression, self.decomposition, self.cuda)):
            raise IngotError("give an implementation: `c`, `expression` or `decomposition`")
        if self.grid is not None and (self.cuda is None or not callable(self.grid)):
            raise IngotError("`grid` is a function of the arguments, and goes with `cuda`")


NAMESPACES: dict[str, DefinitionSite] = {}
SITES: dict[OpOverload, DefinitionSite] = {}
NATIVES: dict[OpOverload, Any] = {}
"""The `CFunction` or `Expression` of each operator that has one."""
CLASSES: dict[str, Any] = {}
"""The Python class of each custom class, by `namespace::Name`."""
