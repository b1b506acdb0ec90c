"""Compiles sources in parallel through the cache, and links the objects into libraries."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ingot import host
from ingot.errors import ToolchainError
from ingot.progress import Progress
from ingot.toolchain.cache import ObjectCache, key_for
from ingot.toolchain.compiler import Compiler, run_tool
from ingot.toolchain.groups import groups_of
from ingot.toolchain.sources import EXPORTS, included_by, includes_foreign_header

_LEADING_COMMENT = re.compile(rb"^/\*.*?\*/", re.MULTILINE | re.DOTALL)
"""Left out of cache keys: a kernel's comment quotes the model, and may differ for equal code."""
_TEMPLATES = ("microkernel.c", "depthwise.c")
"""These are instantiated many times, and so take far longer to compile than their length says."""
_SCRIPT = "build.sh"
_SCRIPT_HEADING = "#!/bin/sh\n# Ingot's dumps wrote these files, and may overwrite them: "


class _Unit(NamedTuple):
    source: str
    command: list[str]


@dataclass(frozen=True)
class Recipe:
    """The commands that build a library. They use relative paths, to keep builds reproducible."""

    name: str
    sources: Mapping[str, bytes]
    compiler: Compiler
    ships: bool = False
    """Whether to strip the library and add a static one. Otherwise profilers get its symbols."""

    @property
    def shared_library(self) -> str:
        return host.library_file(self.name)

    @cached_property
    def _units(self) -> dict[str, _Unit]:
        """The translation units, by the name of their object file."""
        cc = [*self.compiler.command, *self.compiler.flags]
        return {
            group.object(file): _Unit(
                file, [*cc, *group.flags, "-c", file, "-o", group.object(file)]
            )
            for group in groups_of(self.sources, self.compiler.target)
            for file in group.files
        }

    def dump(self, folder: Path) -> None:
        """Writes the sources, and a shell script that builds them as `Recipe.make` would."""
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

    def make(self, folder: Path, progress: Progress) -> None:
        """Builds the libraries in `folder`. If they ship, their sources and objects stay too."""
        cache = ObjectCache.from_environment()
        keys = {name: self._key(unit) for name, unit in self._units.items()}
        library, library_key = folder / self.shared_library, key_for(keys, self._links())
        caches_library = not self.ships and None not in keys.values()
        if caches_library and (content := cache.get(library_key)) is not None:
            library.write_bytes(content)
            return
        self._write_sources(folder)
        self._compile_all(keys, cache, folder, progress)
        progress("Linking")
        for command in self._links():
            run_tool(command, folder)
        if caches_library:
            cache.put(library_key, library.read_bytes())
        with suppress(OSError):
            cache.shrink(cache.limit)

    def _compile_all(
        self, keys: Mapping[str, str | None], cache: ObjectCache, folder: Path, progress: Progress
    ) -> None:
        """Takes each object from the cache, or else compiles it."""
        missing = []
        for name, key in keys.items():
            if key is None or (content := cache.get(key)) is None:
                missing.append(name)
            else:
                (folder / name).write_bytes(content)
        if not missing:
            return

        def compile_unit(name: str) -> None:
            run_tool(self._units[name].command, folder)
            if key := keys[name]:
                cache.put(key, (folder / name).read_bytes())

        def effort(name: str) -> tuple[bool, int]:
            file = self._units[name].source
            return file.endswith(_TEMPLATES), len(self.sources[file])

        # The slowest start first, so that the workers finish at about the same time.
        missing.sort(key=effort, reverse=True)
        progress(f"Compiling C (0 of {len(missing)} files)")
        workers = _workers()
        try:
            jobs = [workers.submit(compile_unit, name) for name in missing]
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
        """The object's cache key, or None if it includes a header that the key cannot cover."""
        if includes_foreign_header(unit.source, self.sources):
            return None
        files = [
            (file, hashlib.sha256(_LEADING_COMMENT.sub(b"", self.sources[file])).hexdigest())
            for file in included_by(unit.source, self.sources)
        ]
        return key_for(self.compiler.identity, unit.command, files)


def _dumped_files(folder: Path) -> set[str]:
    """The files that earlier dumps wrote in `folder`, as the script's heading lists them."""
    script = folder / _SCRIPT
    text = script.read_text(errors="replace") if script.is_file() else ""
    if not text.startswith(_SCRIPT_HEADING):
        return set()
    return set(text.removeprefix(_SCRIPT_HEADING).partition("\n")[0].split())


def _workers() -> ThreadPoolExecutor:
    """Starts a thread for each processor."""
    if sys.platform != "linux":
        return ThreadPoolExecutor(os.cpu_count())
    # A compiler inherits its thread's affinity, which OpenMP may have narrowed to one core.
    allowed = host.allowed_processors()
    return ThreadPoolExecutor(len(allowed), initializer=os.sched_setaffinity, initargs=(0, allowed))
