"""What libraries have defined. Like PyTorch's own table of operators, this is of the process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ingot.custom_ops.site import DefinitionSite
from ingot.errors import IngotError
from ingot.lower.lowering import OpOverload


@dataclass(frozen=True)
class Ways:
    """The implementations that the user gave."""

    c: str | None
    expression: str | None
    decomposition: Callable[..., Any] | None
    dtypes: Any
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
"""By `namespace::Name`."""
