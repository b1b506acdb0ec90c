"""Turns what goes wrong during capture into short messages, and keeps PyTorch's own noise out."""

import contextlib
import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ingot.errors import UnsupportedError
from ingot.ir.graph import Origin

_MOST_PLACES = 3


@dataclass(frozen=True)
class Problem:
    """A call that cannot be compiled. The reason ends with a remedy."""

    origin: Origin
    reason: str


def unsupported(problems: Iterable[Problem]) -> UnsupportedError:
    """One error that lists each operator once for each reason, with the places that call it."""
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for problem in problems:
        origin = problem.origin
        places = groups.setdefault((origin.operator, problem.reason), {})
        if origin.line:
            places.setdefault(origin.line, f"  (in {origin.module})" if origin.module else "")
    lines = ["Ingot cannot compile this model:"]
    for (operator, reason), places in groups.items():
        lines.append(f"  {operator}: {reason}")
        lines += [f"    at {line}{module}" for line, module in places.items()][:_MOST_PLACES]
        if len(places) > _MOST_PLACES:
            lines.append(f"    and at {len(places) - _MOST_PLACES} more")
    return UnsupportedError("\n".join(lines))


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """PyTorch logs and warns about failures that it also raises, and about its own internals."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
