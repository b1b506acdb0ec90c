"""Compiles sources in parallel through the cache, and links the objects into libraries."""

import hashlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ingot.toolchain.cache import ObjectCache, key_for
from ingot.toolchain.compiler import Compiler, run_tool
from ingot.toolchain.sources import included_by, translation_units

_LEADING_COMMENT = re.compile(rb"^/\*.*?\*/", re.MULTILINE | re.DOTALL)
"""Those of kernels quote the model's source, which equal kernels need not share."""


@dataclass(frozen=True)
class Recipe:
    """How to make a model's libraries. Its paths are relative, so none ends up in them."""

    name: str
    sources: Mapping[str, bytes]
    compiler: Compiler
    archiver: Sequence[str] | None
    """Without one, only the shared library is made, and it keeps its symbols for profilers."""

    @property
    def shared_library(self) -> str:
        return f"lib{self.name}.so"

    @property
    def static_library(self) -> str:
        return f"lib{self.name}.a"

    def dump(self, folder: Path) -> None:
        """Writes the sources, and a script of the commands that `make` runs."""
        self._write_sources(folder)
        commands = [*map(self._compile, translation_units(self.sources)), *self._links()]
        lines = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *map(shlex.join, commands)]
        (folder / "build.sh").write_bytes(os.fsencode("\n".join(lines) + "\n"))

    def make(self, folder: Path, progress: Callable[[str], None]) -> None:
        """Leaves the libraries in `folder`; those that ship, among their sources and objects."""
        cache = ObjectCache.from_environment()
        keys = {unit: self._key(unit) for unit in translation_units(self.sources)}
        library, whole = folder / self.shared_library, key_for(keys, self._links())
        if self.archiver is None and (content := cache.get(whole)) is not None:
            library.write_bytes(content)
            return
        self._write_sources(folder)
        self._compile_all(keys, cache, folder, progress)
        progress("Linking")
        for command in self._links():
            run_tool(command, folder)
        if self.archiver is None:
            cache.put(whole, library.read_bytes())
        with suppress(OSError):
            cache.shrink(cache.limit)

    def _compile_all(
        self,
        keys: Mapping[str, str],
        cache: ObjectCache,
        folder: Path,
        progress: Callable[[str], None],
    ) -> None:
        missing = {}
        for unit, key in keys.items():
            if (content := cache.get(key)) is None:
                missing[unit] = key
            else:
                (folder / _object(unit)).write_bytes(content)

        def compile_unit(unit: str) -> None:
            run_tool(self._compile(unit), folder)
            cache.put(missing[unit], (folder / _object(unit)).read_bytes())

        if missing:
            progress(f"Compiling C (0 of {len(missing)} files)")
            workers = ThreadPoolExecutor(_processors())
            try:
                longest_first = sorted(missing, key=lambda unit: -len(self.sources[unit]))
                jobs = [workers.submit(compile_unit, unit) for unit in longest_first]
                for count, job in enumerate(as_completed(jobs), 1):
                    job.result()
                    progress(f"Compiling C ({count} of {len(missing)} files)")
            finally:
                workers.shutdown(cancel_futures=True)

    def _write_sources(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in self.sources.items():
            (folder / file).write_bytes(content)

    def _compile(self, unit: str) -> list[str]:
        return self.compiler.compile_command(unit, _object(unit))

    def _links(self) -> list[list[str]]:
        objects = [_object(unit) for unit in translation_units(self.sources)]
        ships = self.archiver is not None
        commands = [self.compiler.link_command(objects, self.shared_library, strip=ships)]
        if self.archiver is not None:
            flags = "rcs" if os.uname().sysname == "Darwin" else "rcsD"
            commands.append([*self.archiver, flags, self.static_library, *objects])
        return commands

    def _key(self, unit: str) -> str:
        files = [
            (file, hashlib.sha256(_LEADING_COMMENT.sub(b"", self.sources[file])).hexdigest())
            for file in included_by(unit, self.sources)
        ]
        return key_for(self.compiler.identity, self._compile(unit), files)


def _object(unit: str) -> str:
    return unit.removesuffix(".c") + ".o"


def _processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
