"""The options of a compilation, as one frozen object."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ingot.decompose.public import Decompositions
from ingot.errors import IngotError
from ingot.runtime.library import MAX_THREADS

PRECISIONS = ("float32",)


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    precision: str = "float32"
    decompositions: Decompositions = dataclasses.field(default_factory=Decompositions)
    dump: Path | None = None

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        known = sorted(field.name for field in dataclasses.fields(Options))
        for name in given:
            if name not in known:
                close = "".join(
                    f" (did you mean '{x}'?)" for x in difflib.get_close_matches(name, known, 1)
                )
                raise IngotError(
                    f"unknown option '{name}'{close}; the options are {', '.join(known)}"
                )
        options = Options(**given)
        threads, dump = options.threads, given.get("dump")
        if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
            raise IngotError(f"threads is {threads!r}; give a number from 1 to {MAX_THREADS}")
        if options.precision not in PRECISIONS:
            raise IngotError(f"precision is {options.precision!r}; use {' or '.join(PRECISIONS)}")
        policy = Decompositions() if given.get("decompositions") is None else options.decompositions
        if not isinstance(policy, Decompositions):
            raise IngotError(
                f"decompositions is a {type(policy).__name__}; give an ingot.Decompositions, "
                "and register rules with ingot.decomposition"
            )
        folder = None if dump is None else as_path(dump, "dump")
        return dataclasses.replace(options, decompositions=policy, dump=folder)


def as_path(path: object, name: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise IngotError(f"{name} is {path!r}; give the path of a folder")
    return Path(path)
