"""Gathers all the C of a build: the generated files, the runtime, and the kernels in use."""

import re
from collections.abc import Mapping
from pathlib import Path

from ingot.codegen.artifact import Artifact
from ingot.errors import UnsupportedError
from ingot.runtime import library

_RUNTIME_FOLDER = Path(library.__file__).parent / "c"

_RUNTIME = ("binding.c", "launch.c", "loader.c", "pool.c", "session.c", "state.c")
_ALSO_NEEDS = {"conv": ("matmul",), "winograd": ("conv", "matmul")}
_FILE_NAME = re.compile(r"\w[\w-]*\.[ch]", re.ASCII)
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


def runtime_sources(name: str, libraries: frozenset[str]) -> dict[str, bytes]:
    """The hand-written files that a model calling these kernels needs, by name."""
    kernels = {*libraries}
    kernels.update(other for used in libraries for other in _ALSO_NEEDS.get(used, ()))
    paths = [*_RUNTIME_FOLDER.glob("*.h"), *(_RUNTIME_FOLDER / file for file in _RUNTIME)]
    paths += [_RUNTIME_FOLDER / f"{kernel}.c" for kernel in kernels]
    if not kernels.isdisjoint(("matmul", "attention")):
        paths += _RUNTIME_FOLDER.glob("tile*.c")
    sources = {path.name: path.read_bytes() for path in paths}
    sources["config.h"] = f"#define IG_PREFIX {name}\n".encode()
    return dict(sorted(sources.items()))


def gather_sources(artifact: Artifact, name: str) -> dict[str, bytes]:
    """The content of every file in src/, by name, in a fixed order."""
    for entry in artifact.entries:
        for port in (*entry.inputs, *entry.outputs):
            if len(port.shape) > library.MAX_RANK:
                raise UnsupportedError(
                    f"'{port.name}' has {len(port.shape)} axes, but an input or output can have "
                    f"at most {library.MAX_RANK}; reshape it outside the model"
                )
    sources = runtime_sources(name, artifact.libraries)
    sources["config.h"] += "".join(f"#define {macro} 0\n" for macro in artifact.unused).encode()
    for file, text in artifact.sources.items():
        if file in sources or not _FILE_NAME.fullmatch(file):
            raise ValueError(f"a generated file cannot be named {file!r}")
        sources[file] = text.encode(errors="backslashreplace")
    return dict(sorted(sources.items()))


def translation_units(sources: Mapping[str, bytes]) -> list[str]:
    return [file for file in sources if file.endswith(".c")]


def included_by(unit: str, sources: Mapping[str, bytes]) -> list[str]:
    """The unit and every file among `sources` that it may include, directly or not."""
    found = [unit]
    for file in found:
        for match in _INCLUDE.findall(sources[file]):
            included = match.decode(errors="replace")
            if included in sources and included not in found:
                found.append(included)
    return found
