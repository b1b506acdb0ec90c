"""The errors that Ingot raises. Each names the cause and, where there is one, the remedy."""

import difflib
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


class IngotError(Exception):
    """The base of every error that is about the user's model, inputs, files or machine."""


class UnsupportedError(IngotError):
    """The model uses something that Ingot cannot compile."""


class InputError(IngotError):
    """A compiled model was called with inputs that it does not accept."""


class FormatError(IngotError):
    """A file is missing, damaged, or not what it was taken for."""


class ToolchainError(IngotError):
    """The C compiler is missing or failed, or its output could not be written."""


def warn_user(message: str) -> None:
    """Issues a warning that is attributed to the nearest caller outside Ingot."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("ingot."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


@contextmanager
def reporting_os_errors(action: str, kind: type[IngotError] = ToolchainError) -> Iterator[None]:
    """Turns an OSError into "cannot `action`: reason", with its file if `action` names another."""
    try:
        yield
    except OSError as error:
        is_other_file = error.filename and not action.endswith(f" {error.filename}")
        where = f" ({error.filename})" if is_other_file else ""
        raise kind(f"cannot {action}: {error.strerror or error}{where}") from None


def did_you_mean(
    typed: str, known: Iterable[str] | Mapping[str, str], *, most: int = 1, cutoff: float = 0.6
) -> str:
    """A hint to append to a message, or "". A mapping gives the name to suggest for each key."""
    meanings = known if isinstance(known, Mapping) else {name: name for name in known}
    close = difflib.get_close_matches(typed, meanings, most, cutoff)
    names = " or ".join(f"'{name}'" for name in dict.fromkeys(meanings[x] for x in close))
    return f" (did you mean {names}?)" if close else ""
