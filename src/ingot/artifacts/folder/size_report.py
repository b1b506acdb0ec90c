"""Says what each operator adds to a library, from the sections of its object files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ingot.backends.artifact import CodePart

BASE = "__BASE__"
"""The pseudo-operator that is charged with the code that any model needs."""
_GENERATED = re.compile(r"(?:\.|_ig\d?_)([gk]\d+_)")
"""Finds, in a section's name, the prefix of the generated kernel or loop that it belongs to."""


@dataclass(frozen=True)
class Blame:
    parts: Mapping[CodePart, frozenset[str]]
    """Maps each part of the code to the operators that need it."""
    reasons: Mapping[str, str]
    """Why each operator is there."""


def size_report(library: Path, objects: Sequence[Path], blame: Blame) -> str:
    users: defaultdict[str, set[str]] = defaultdict(set)
    for part, operators in blame.parts.items():
        for key in (*re.findall(r"^[gk]\d+_", part.symbol), *part.files):
            users[key] |= operators
    alone, shared, rest = defaultdict[str, float](float), defaultdict[str, float](float), 0
    for key, size in _measured(objects).items():
        sharers = {BASE} if BASE in users[key] else users[key]
        if not sharers:
            rest += size
        for operator in sharers:
            totals = alone if len(sharers) == 1 else shared
            totals[operator] += size / len(sharers)
    charged = alone.keys() | shared.keys()
    reasons = {BASE: "what the compiler adds to any model"} if BASE in charged else {}
    reasons |= dict.fromkeys(charged - {BASE}, "a model calls it") | dict(blame.reasons)
    ranked = sorted(reasons, key=lambda name: (-alone[name] - shared[name], name))
    width = max(map(len, ["Operator", *ranked]))
    lines = [
        f"{library.name}: {library.stat().st_size:,} bytes",
        "",
        "Bytes of code and constants: what only this operator needs, and its equal share of what",
        "several need.",
        "",
        f"{'Operator':{width}}  {'Alone':>8}  {'Shared':>8}  Why it is there",
        *(f"{x:{width}}  {alone[x]:8,.0f}  {shared[x]:8,.0f}  {reasons[x]}" for x in ranked),
        "",
        f"All else, such as the loader, sessions and threads, takes {rest:,} bytes. The linker",
        "drops what nothing calls, and adds tables of its own.",
    ]
    return "\n".join(lines) + "\n"


def _measured(objects: Sequence[Path]) -> Counter[str]:
    """Adds up section sizes: generated code by its kernel's or loop's prefix, the rest by file."""
    totals: Counter[str] = Counter()
    for path in objects:
        for section, size in _sections(path):
            found = _GENERATED.search(section)
            totals[found[1] if found else path.name.partition(".")[0]] += size
    return totals


def _sections(path: Path) -> Iterator[tuple[str, int]]:
    """Yields the name and size of each loaded section. A file that is not ELF is one section."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.constants import SH_FLAGS
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        try:
            sections = list(ELFFile(file).iter_sections("SHT_PROGBITS"))
        except ELFError:
            yield "", path.stat().st_size
            return
    yield from ((x.name, x["sh_size"]) for x in sections if x["sh_flags"] & SH_FLAGS.SHF_ALLOC)
