"""Real text, on every machine that has Python: its own language reference."""

import re
from pydoc_data.topics import topics


def page() -> str:
    return _prose("objects")


def for_calibration() -> str:
    """Shares nothing with the other texts."""
    return _prose("import", "function", "string-methods", "debugger", "compound")


def sentences(prose: str | None = None) -> list[str]:
    prose = prose or _prose("objects", "naming", "exceptions")
    return [sentence for sentence in re.split(r"(?<=\.) (?=[A-Z])", prose) if len(sentence) > 30]


def _prose(*names: str) -> str:
    return " ".join(word for name in names for word in topics[name].split())
