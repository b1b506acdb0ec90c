"""Selects the hand-written C of a build from csrc/, and follows what it includes."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ingot.toolchain.targets import Target

CSRC = Path(__file__).parents[1] / "csrc"
"""Its files include each other by bare name, since a build has them all in one folder."""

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


def runtime_sources(
    name: str, kernel_files: Iterable[str] = (), *, with_executor: bool = False
) -> dict[str, bytes]:
    """The hand-written files of a library that calls these kernels, by name."""
    program = ["executor", "plan"] if with_executor else ["compiled"]
    units = with_dependencies([*_RUNTIME, *program, *kernel_files])
    folders = ["core", "simd", "math", "kernels", *(["executor"] if with_executor else [])]
    paths = (path for folder in folders for path in (CSRC / folder).glob("*.[ch]"))
    sources = {x.name: x.read_bytes() for x in paths if x.suffix == ".h" or x.stem in units}
    sources["config.h"] = f"#define IG_PREFIX {name}\n".encode()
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
    added = {"embedded.c": (CSRC / "core/embedded.c").read_bytes()}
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
