"""Writes a .ingot file without a build folder, as it is or as a C array."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ingot import atomic
from ingot.artifacts.file import writer
from ingot.artifacts.file.layout import ALIGNMENT, MAGIC
from ingot.artifacts.folder.project import check_name
from ingot.artifacts.folder.sources import check_ports
from ingot.backends.artifact import Artifact
from ingot.errors import IngotError, ToolchainError
from ingot.ir.convention import Convention

_HEADING = "/* A model that Ingot packed."
_BYTES_IN_A_LINE = 24
_ESCAPES = tuple(f"\\{byte:o}" for byte in range(256))


def check_target(out: Path, embed: bool) -> None:
    """Raises unless `out` can be written without overwriting a file of the user's."""
    if embed:
        check_name(_array_name(out))
    try:
        if not out.absolute().parent.is_dir():
            raise ToolchainError(f"cannot write {out}: there is no folder {out.parent}")
        if out.exists() and not out.is_file():
            raise ToolchainError(f"cannot write {out}: it is not a plain file; name one")
        with out.open("rb") as file:
            start = file.read(len(_HEADING))
    except FileNotFoundError:
        return
    except OSError as error:
        raise ToolchainError(f"cannot write {out}: {error.strerror}") from None
    if start and not start.startswith((MAGIC, _HEADING.encode())):
        raise IngotError(
            f"{out} is not Ingot's, and would be overwritten; move it, or name another"
        )


def write(
    artifact: Artifact, conventions: Mapping[str, Convention], out: Path, embed: bool
) -> None:
    check_ports(artifact)
    try:
        with atomic.replacing(out) as draft:
            if embed:
                with draft.open("w", encoding="ascii") as file:
                    file.writelines(as_c(_array_name(out), artifact, conventions))
            else:
                writer.write_file(artifact, conventions, draft)
    except OSError as error:
        raise ToolchainError(f"cannot write {out}: {error.strerror or error}") from None


def _array_name(out: Path) -> str:
    return re.sub(r"\W", "_", out.stem, flags=re.ASCII) + "_ingot"


def as_c(name: str, artifact: Artifact, conventions: Mapping[str, Convention]) -> Iterator[str]:
    """Emits the file as the C array `name`. A string literal compiles far faster than numbers."""
    content = memoryview(writer.write_memory(artifact, conventions))
    yield f"{_HEADING} Pass these to a runtime's open_memory. */\n#include <stddef.h>\n\n"
    yield '#pragma GCC diagnostic ignored "-Woverlength-strings"\n\n'
    yield f"extern const size_t {name}_size;\nextern const unsigned char {name}[];\n\n"
    yield f"const size_t {name}_size = {len(content)};\n"
    yield f"__attribute__((aligned({ALIGNMENT}))) const unsigned char {name}[] ="
    for start in range(0, len(content), _BYTES_IN_A_LINE):
        line = content[start : start + _BYTES_IN_A_LINE]
        yield f'\n  "{"".join(map(_ESCAPES.__getitem__, line))}"'
    yield ";\n"
