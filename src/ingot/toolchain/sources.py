"""Gathers all the C of a build: the generated files, the runtime, and the kernels in use."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ingot.codegen.artifact import Artifact
from ingot.errors import UnsupportedError
from ingot.packing.c_runtime import RuntimeSource
from ingot.runtime import library
from ingot.toolchain.targets import Target

_RUNTIME_FOLDER = Path(library.__file__).parent / "c"
_EXECUTOR_FOLDER = _RUNTIME_FOLDER.with_name("executor")

_RUNTIME = (
    *("binding", "cpu", "launch", "loader", "pool", "processors"),
    *("session", "state", "system", "variant"),
)
CORE = frozenset({*_RUNTIME, "compiled", "executor", "plan"} - {"variant"})
"""What runs before the CPU has been checked, or gains nothing from a better one."""
EXPORTS = "exports.def"

_TILES = ("tile", "tile_copy", "tile_dots", "tile_product")
_ALSO_NEEDS = {
    "matmul": _TILES,
    "attention": _TILES,
    "conv": ("matmul", *_TILES),
    "winograd": ("conv", "matmul", *_TILES),
}
_FILE_NAME = re.compile(r"\w[\w-]*\.[ch]", re.ASCII)
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)
_ANY_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]?([^>"\s]+)', re.MULTILINE)
_SYSTEM_HEADER = re.compile(
    r"(assert|complex|ctype|dlfcn|errno|fcntl|fenv|float|inttypes|limits|math|pthread|sched"
    r"|signal|std(align|arg|atomic|bool|def|int|io|lib)|string|time|unistd|windows|sys/\w+"
    r"|\w+intrin|arm_neon)\.h"
)


def with_dependencies(files: Iterable[str]) -> set[str]:
    """Those files of C, named without their suffix, and the others that they call."""
    return {each for file in files for each in (file, *_ALSO_NEEDS.get(file, ()))}


def runtime_sources(name: str, libraries: frozenset[str]) -> dict[str, bytes]:
    """The hand-written files that a model calling these kernels needs, by name."""
    return _hand_written(name, ["compiled", *libraries], [_RUNTIME_FOLDER])


def executor_sources(name: str, generated: RuntimeSource) -> dict[str, bytes]:
    """The content of every file in the src/ of a runtime."""
    files = [file for part in generated.parts.values() for file in part.files]
    sources = _hand_written(name, ["executor", "plan", *files], [_RUNTIME_FOLDER, _EXECUTOR_FOLDER])
    return _completed(sources, generated.sources, generated.unused)


def _hand_written(name: str, files: Iterable[str], folders: Iterable[Path]) -> dict[str, bytes]:
    units = with_dependencies([*_RUNTIME, *files])
    paths = (path for folder in folders for path in folder.glob("*.[ch]"))
    sources = {x.name: x.read_bytes() for x in paths if x.suffix == ".h" or x.stem in units}
    sources["config.h"] = f"#define IG_PREFIX {name}\n".encode()
    return dict(sorted(sources.items()))


def gather_sources(artifact: Artifact, name: str) -> dict[str, bytes]:
    """The content of every file in src/, by name, in a fixed order."""
    check_ports(artifact)
    return _completed(runtime_sources(name, artifact.libraries), artifact.sources, artifact.unused)


def check_ports(artifact: Artifact) -> None:
    for entry in artifact.entries:
        for port in (*entry.inputs, *entry.outputs):
            if len(port.shape) > library.MAX_RANK:
                raise UnsupportedError(
                    f"'{port.name}' has {len(port.shape)} axes, but an input or output can have "
                    f"at most {library.MAX_RANK}; reshape it outside the model"
                )


def _completed(
    sources: dict[str, bytes], generated: Mapping[str, str], unused: Iterable[str]
) -> dict[str, bytes]:
    sources["config.h"] += "".join(f"#define {macro} 0\n" for macro in unused).encode()
    for file, text in generated.items():
        if file in sources or not _FILE_NAME.fullmatch(file):
            raise ValueError(f"a generated file cannot be named {file!r}")
        sources[file] = text.encode(errors="backslashreplace")
    return dict(sorted(sources.items()))


def for_target(
    sources: Mapping[str, bytes], name: str, target: Target, static_bytes: int
) -> dict[str, bytes]:
    """With what only that target needs. `static_bytes` stand in for the heap, if it has none."""
    if target.system == "windows":
        functions = re.findall(r"IG_PUBLIC\((\w+)\)\(", sources["interface.h"].decode())
        lines = ["EXPORTS", *(f"  {name}_{function}" for function in functions)]
        return {**sources, EXPORTS: "".join(f"{line}\n" for line in lines).encode()}
    if target.system != "none":
        return dict(sources)
    settings = (
        "#define IG_EMBEDDED 1\n/* For models and sessions, in place of a heap. */\n"
        f"#ifndef IG_STATIC_BYTES\n#define IG_STATIC_BYTES {static_bytes}\n#endif\n"
    )
    added = {"embedded.c": (_RUNTIME_FOLDER / "embedded.c").read_bytes()}
    return {**sources, **added, "config.h": sources["config.h"] + settings.encode()}


def included_by(unit: str, sources: Mapping[str, bytes]) -> list[str]:
    """The unit and every file among `sources` that it may include, directly or not."""
    found = [unit]
    for file in found:
        for match in _INCLUDE.findall(sources[file]):
            included = match.decode(errors="replace")
            if included in sources and included not in found:
                found.append(included)
    return found


def includes_foreign_header(unit: str, sources: Mapping[str, bytes]) -> bool:
    """Whether it names a header that is neither among `sources` nor the system's."""
    headers = (x.decode(errors="replace") for x in _ANY_INCLUDE.findall(sources[unit]))
    return any(x not in sources and not _SYSTEM_HEADER.fullmatch(x) for x in headers)
