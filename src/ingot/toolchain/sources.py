"""Selects the hand-written C of a build from csrc/, and follows what it includes."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ingot.ir.hot.records import FLOAT64_PREFIX
from ingot.toolchain.compiler import Compiler

CSRC = Path(__file__).parents[1] / "csrc"
"""Its files include each other by bare name, since a build has them all in one folder."""

_RUNTIME = (
    *("binding", "cpu", "launch", "loader", "pool", "processors"),
    *("session", "state", "system", "variant"),
)
CORE = frozenset({*_RUNTIME, "compiled", "data_sizes", "executor", "plan"} - {"variant"})
"""The files built only for the baseline CPU. They run before the CPU check, or need no SIMD."""
EXPORTS = "exports.def"

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)
_ANY_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]?([^>"\s]+)', re.MULTILINE)
_SYSTEM_HEADER = re.compile(
    r"(assert|complex|ctype|dlfcn|errno|fcntl|fenv|float|inttypes|limits|math|pthread|sched"
    r"|signal|std(align|arg|atomic|bool|def|int|io|lib)|string|time|unistd|windows|sys/\w+"
    r"|\w+intrin|arm_neon)\.h"
)


def runtime_sources(
    name: str, kernel_files: Iterable[str] = (), *, with_executor: bool = False
) -> dict[str, bytes]:
    """Reads the hand-written files of a library that calls the kernels in `kernel_files`."""
    program = ["executor", "plan"] if with_executor else ["compiled"]
    units = {*_RUNTIME, *program, *kernel_files}
    folders = ["core", "simd", "math", "kernels", *(["executor"] if with_executor else [])]
    paths = (path for folder in folders for path in (CSRC / folder).glob("*.[ch]"))
    sources = {x.name: x.read_bytes() for x in paths if x.suffix == ".h" or x.stem in units}
    for unit in (x for x in units if x.startswith(FLOAT64_PREFIX)):
        text = (CSRC / "kernels" / f"{unit.removeprefix(FLOAT64_PREFIX)}.c").read_bytes()
        sources[f"{unit}.c"] = b"#define IG_REAL_BITS 64\n" + text
    sources["config.h"] = f"#define IG_PREFIX {name}\n".encode()
    if "data_sizes" in units:
        sources["config.h"] += b"#define IG_DATA_SIZES 1\n"
    return dict(sorted(sources.items()))


def for_target(
    sources: Mapping[str, bytes], name: str, compiler: Compiler, static_bytes: int
) -> dict[str, bytes]:
    """Adds the files that only its target needs. Without a heap, it reserves `static_bytes`."""
    target = compiler.target
    if target.system == "windows":
        functions = re.findall(r"IG_PUBLIC\((\w+)\)\(", sources["interface.h"].decode())
        lines = ["EXPORTS", *(f"  {name}_{function}" for function in functions)]
        return {**sources, EXPORTS: "".join(f"{line}\n" for line in lines).encode()}
    if target.system != "none":
        return dict(sources)
    settings = (
        "#define IG_EMBEDDED 1\n/* For models and sessions, in place of a heap. */\n"
        f"#ifndef IG_STATIC_BYTES\n#define IG_STATIC_BYTES {static_bytes}\n#endif\n"
        f"#define IG_L2_BYTES {compiler.assumed_cache}\n"
    )
    added = {"embedded.c": (CSRC / "core/embedded.c").read_bytes()}
    return {**sources, **added, "config.h": sources["config.h"] + settings.encode()}


def included_by(unit: str, sources: Mapping[str, bytes]) -> list[str]:
    """Returns `unit` and every file among `sources` that it may include, directly or not."""
    found = [unit]
    for file in found:
        for match in _INCLUDE.findall(sources[file]):
            included = match.decode(errors="replace")
            if included in sources and included not in found:
                found.append(included)
    return found


def includes_foreign_header(unit: str, sources: Mapping[str, bytes]) -> bool:
    """Whether `unit` includes a header that is neither in `sources` nor a system header."""
    headers = (x.decode(errors="replace") for x in _ANY_INCLUDE.findall(sources[unit]))
    return any(x not in sources and not _SYSTEM_HEADER.fullmatch(x) for x in headers)
