"""The text files of a build folder: the header, the Fortran module, the example, the recipes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ingot.artifacts.folder.build_files import build_settings
from ingot.artifacts.folder.fortran import fortran_settings
from ingot.backends.artifact import EntrySummary, PortSummary
from ingot.backends.c.syntax import inert_in_comment
from ingot.errors import IngotError
from ingot.ir.sizes import LARGEST_SIZE
from ingot.toolchain.compiler import Compiler
from ingot.toolchain.targets import Target

WEIGHTS_SOURCE = "weights.c"
OPERATOR_LIST, SIZE_REPORT = "selected_operators.yaml", "size_report.txt"

_TEMPLATE_FOLDER = Path(__file__).parent / "templates"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_WEIGHTS_DECLARATIONS = """\
/* The model's file as constants, for open_memory. */
extern const unsigned char IG_PUBLIC(ingot)[];
extern const size_t IG_PUBLIC(ingot_size);

"""

_WORKSPACE_DEFINITION = """\
/* Enough for set_workspace, on one thread, for the largest inputs of any entry point. */
#define {}_WORKSPACE_BYTES {}

"""

# As NAME.h or libNAME.so these would hide a file of the system, and as a prefix they would be
# taken for a macro or would clash with the runtime's own names.
_RESERVED = re.compile(
    "assert|complex|ctype|errno|fcntl|features|fenv|float|inttypes|limits|locale|math|memory"
    "|dlfcn|pthread|sched|setjmp|signal|std(align|arg|atomic|bool|def|err|in|int|io|lib|out)"
    "|strings?|threads|time|unistd|wchar|alloca|endian|c|m|dl|rt|gcc|gcc_s|sem|shm|mq|iconv"
    "|linux|unix|i386|bool|true|false|ig|(ig|IG|INGOT)_.*|NULL|EOF|I|NAN|INFINITY|BUFSIZ"
    r"|[A-Z0-9]+_(MIN|MAX)|M_[A-Z0-9_]+|ingot"
)


def check_name(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise IngotError(
            f"the name {name!r} cannot prefix C symbols; "
            "use up to 64 ASCII letters, digits and underscores, starting with a letter"
        )
    if _RESERVED.fullmatch(name):
        raise IngotError(f"the name {name!r} is taken by C or by Ingot; try 'my_{name}'")


def templates(name: str, target: Target, task: str = "") -> dict[str, str]:
    """Maps each file that is made from a template to that template."""
    examples = {"wasi": {f"{name}.mjs": "loader.mjs"}, "none": {"example.c": "embedded.c"}}
    files = {
        "CMakeLists.txt": "CMakeLists.txt",
        "Makefile": "Makefile",
        f"{name}.f90": "module.f90",
    }
    return files | examples.get(target.system, {"example.c": f"{task or 'example'}.c"})


def _template(name: str) -> str:
    text = (_TEMPLATE_FOLDER / f"{name}.in").read_text(encoding="utf-8")
    return re.sub(r"@PART:(\w+)@", lambda match: _template(f"{match[1]}.c"), text)


def project_files(
    name: str,
    summary: Iterable[str],
    sources: Mapping[str, bytes],
    compiler: Compiler,
    workspace: int | None = None,
    task: str = "",
) -> dict[str, str]:
    """Returns the text of each file, by name. `summary` becomes the header's first comment."""
    values = {"NAME": name, **build_settings(name, sources, compiler)}
    interface = sources["interface.h"].replace(b'#include "types.h"\n', sources["types.h"]).decode()
    summary = [_as_comment(line) for line in summary]
    values |= fortran_settings(name, summary, interface)
    if WEIGHTS_SOURCE in sources:
        opening = "/* Entry points and ports count"
        sized = "" if workspace is None else _WORKSPACE_DEFINITION.format(name, workspace)
        interface = interface.replace(opening, _WEIGHTS_DECLARATIONS + sized + opening)
    files = {f"{name}.h": _header(name, summary, interface)}
    for file, template in templates(name, compiler.target, task).items():
        files[file] = re.sub(r"@([A-Z_]+)@", lambda match: values[match[1]], _template(template))
    return files


def describe_model(name: str, entries: Sequence[EntrySummary]) -> Iterator[str]:
    yield f"The model '{name}', compiled by Ingot. Its weights are in {name}.ingot."
    for index, entry in enumerate(entries):
        yield from ("", *_describe_entry(index, entry))


def _header(name: str, summary: Iterable[str], interface: str) -> str:
    comment = "\n".join(f"   {line}".rstrip() for line in summary)
    declarations = re.sub(
        r"IG_PUBLIC\((\w+)\)", rf"{name}_\1", interface[interface.index("\n#include") :]
    )
    guard = f"INGOT_{name}_H"
    return f"/*{comment[2:]}\n*/\n#ifndef {guard}\n#define {guard}\n{declarations}\n#endif\n"


def _describe_entry(index: int, entry: EntrySummary) -> Iterator[str]:
    yield f"Entry point {index}: {entry.name}"
    for role, ports in (("input", entry.inputs), ("output", entry.outputs)):
        for position, port in enumerate(ports):
            yield f"  {role} {position}: {_describe_port(port)}"
    for symbol, (least, most) in entry.ranges.items():
        yield f"  where {least} <= {symbol}" + (f" <= {most}" if most < LARGEST_SIZE else "")


def _describe_port(port: PortSummary) -> str:
    shape = ", ".join(map(str, port.shape))
    return f"{port.name}, {port.dtype}[{shape}]" + (", written to" if port.mutated else "")


def _as_comment(text: str) -> str:
    printable = "".join(c if c.isprintable() and c != "\\" else "_" for c in text)
    return inert_in_comment(printable)
