"""Compiles sources in parallel through the cache, and links the objects into libraries."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ingot import host
from ingot.errors import ToolchainError
from ingot.toolchain.cache import ObjectCache, key_for
from ingot.toolchain.compiler import Compiler, run_tool
from ingot.toolchain.groups import groups_of
from ingot.toolchain.sources import EXPORTS, included_by, includes_foreign_header

_LEADING_COMMENT = re.compile(rb"^/\*.*?\*/", re.MULTILINE | re.DOTALL)
"""Those of kernels quote the model's source, which equal kernels need not share."""
_SCRIPT = "build.sh"
_SCRIPT_HEADING = "#!/bin/sh\n# Ingot's dumps wrote these files, and may overwrite them: "


class _Unit(NamedTuple):
    source: str
    command: list[str]


@dataclass(frozen=True)
class Recipe:
    """How to make a model's libraries. Its paths are relative, so none ends up in them."""

    name: str
    sources: Mapping[str, bytes]
    compiler: Compiler
    ships: bool = False
    """If not, only the shared library is made, and it keeps its symbols for profilers."""

    @property
    def shared_library(self) -> str:
        return host.library_file(self.name)

    @cached_property
    def _units(self) -> dict[str, _Unit]:
        """By the name of the object."""
        start = [*self.compiler.command, *self.compiler.flags]
        return {
            group.object(file): _Unit(
                file, [*start, *group.flags, "-c", file, "-o", group.object(file)]
            )
            for group in groups_of(self.sources, self.compiler.target)
            for file in group.files
        }

    def dump(self, folder: Path) -> None:
        """Writes the sources, and a script of the commands that `make` runs."""
        earlier, files = _dumped_files(folder), {_SCRIPT, *self.sources}
        for file in sorted(files - earlier):
            if os.path.lexists(folder / file):
                raise ToolchainError(
                    f"{folder / file} is not from a dump, and this one would overwrite it; "
                    "give the dump a folder of its own"
                )
        commands = [*(unit.command for unit in self._units.values()), *self._links()]
        heading = _SCRIPT_HEADING + " ".join(sorted(files | earlier))
        lines = [heading, "set -e", 'cd "$(dirname "$0")"', *map(shlex.join, commands)]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _SCRIPT).write_bytes(os.fsencode("\n".join(lines) + "\n"))
        self._write_sources(folder)

    def make(self, folder: Path, progress: Callable[[str], None]) -> None:
        """Leaves the libraries in `folder`; those that ship, among their sources and objects."""
        cache = ObjectCache.from_environment()
        keys = {name: self._key(unit) for name, unit in self._units.items()}
        library, whole = folder / self.shared_library, key_for(keys, self._links())
        is_cached_whole = not self.ships and None not in keys.values()
        if is_cached_whole and (content := cache.get(whole)) is not None:
            library.write_bytes(content)
            return
        self._write_sources(folder)
        self._compile_all(keys, cache, folder, progress)
        progress("Linking")
        for command in self._links():
            run_tool(command, folder)
        if is_cached_whole:
            cache.put(whole, library.read_bytes())
        with suppress(OSError):
            cache.shrink(cache.limit)

    def _compile_all(
        self,
        keys: Mapping[str, str | None],
        cache: ObjectCache,
        folder: Path,
        progress: Callable[[str], None],
    ) -> None:
        missing = {}
        for unit, key in keys.items():
            if key is None or (content := cache.get(key)) is None:
                missing[unit] = key
            else:
                (folder / unit).write_bytes(content)

        def compile_unit(unit: str) -> None:
            run_tool(self._units[unit].command, folder)
            if key := missing[unit]:
                cache.put(key, (folder / unit).read_bytes())

        if missing:
            progress(f"Compiling C (0 of {len(missing)} files)")
            workers = _workers()
            try:
                longest_first = sorted(
                    missing, key=lambda unit: -len(self.sources[self._units[unit].source])
                )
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

    def _links(self) -> list[list[str]]:
        objects, target, commands = list(self._units), self.compiler.target, []
        if target.library_file(self.name):
            inputs = [*objects, *self.sources.keys() & {EXPORTS}]
            commands.append(self.compiler.link_command(inputs, self.name, strip=self.ships))
        if self.ships and (archive := target.archive_file(self.name)):
            flags = "rcs" if sys.platform == "darwin" else "rcsD"
            commands.append([*self.compiler.find_archiver(), flags, archive, *objects])
        return commands

    def _key(self, unit: _Unit) -> str | None:
        """None if the object depends on a file that could change unseen."""
        if includes_foreign_header(unit.source, self.sources):
            return None
        files = [
            (file, hashlib.sha256(_LEADING_COMMENT.sub(b"", self.sources[file])).hexdigest())
            for file in included_by(unit.source, self.sources)
        ]
        return key_for(self.compiler.identity, unit.command, files)


def _dumped_files(folder: Path) -> set[str]:
    script = folder / _SCRIPT
    text = script.read_text(errors="replace") if script.is_file() else ""
    if not text.startswith(_SCRIPT_HEADING):
        return set()
    return set(text.removeprefix(_SCRIPT_HEADING).partition("\n")[0].split())


def _workers() -> ThreadPoolExecutor:
    """One for each processor. A compiler inherits the affinity of the thread that starts it."""
    if sys.platform != "linux":
        return ThreadPoolExecutor(os.cpu_count())
    allowed = host.allowed_processors()
    return ThreadPoolExecutor(len(allowed), initializer=os.sched_setaffinity, initargs=(0, allowed))
