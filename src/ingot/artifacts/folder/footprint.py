"""What an embedded build needs of a board."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ingot.backends.artifact import Artifact

_CALLED = ("open_memory", "session_create", "set_workspace", "run", "ingot")
"""What example.c uses."""
_SCALAR_STACK, _TILE_STACK, _LARGEST_STACK = 4 << 10, 12 << 10, 64 << 10
_WITH_SMALL_TILES = {"matmul", "conv", "depthwise", "planar", "quantized"}
_ON_BYTES = {"integer_conv", "integer_depthwise"}


@dataclass(frozen=True)
class Footprint:
    """In bytes. None where it is not known."""

    flash: int | None
    """The code and the weights that a program like example.c links."""
    static: int
    workspace: int | None
    stack: int
    """A bound, apart from the user's own C."""


def stack_bound(artifact: Artifact, has_vectors: bool) -> int:
    """Kernels keep their tiles on the stack, and without vectors the common ones are small."""
    called = {part.files[0] for part in artifact.parts if part.files}
    sorts = any("ig_sort(" in text for text in artifact.kernels.values())
    packs = any("#define IG_PLAIN_WEIGHTS 1" in text for text in artifact.sources.values())
    if has_vectors or sorts or packs or not called <= _WITH_SMALL_TILES | _ON_BYTES:
        return _LARGEST_STACK
    return _SCALAR_STACK if called <= _ON_BYTES else _TILE_STACK


def linked_bytes(objects: Sequence[Path], name: str) -> int | None:
    """The size of the sections that a linker keeps, if the objects are ELF."""
    from elftools.common.exceptions import ELFError

    sizes: dict[Any, int] = {}
    needs: dict[Any, set[Any]] = {}
    try:
        for path in objects:
            for key, size, targets in _references(path):
                sizes[key] = sizes.get(key, 0) + size
                needs.setdefault(key, set()).update(targets)
    except ELFError:
        return None
    reached: list[Any] = [f"{name}_{function}" for function in _CALLED]
    seen = set(reached)
    for key in reached:
        reached += (new := needs.get(key, set()) - seen)
        seen |= new
    return sum(sizes.get(key, 0) for key in reached)


def _references(path: Path) -> Iterator[tuple[Any, int, Iterable[Any]]]:
    """Yields sections and global symbols, each with its bytes in flash and what it refers to."""
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        elf: Any = ELFFile(file)
        symbols = [x for table in elf.iter_sections("SHT_SYMTAB") for x in table.iter_symbols()]
        homes = [x.name if x["st_shndx"] == "SHN_UNDEF" else (path, x["st_shndx"]) for x in symbols]
        for symbol, home in zip(symbols, homes, strict=True):
            if symbol["st_info"]["bind"] != "STB_LOCAL":
                yield symbol.name, 0, [home]
        for number, section in enumerate(elf.iter_sections()):
            if section["sh_type"] in ("SHT_REL", "SHT_RELA"):
                targets = [homes[x["r_info_sym"]] for x in section.iter_relocations()]
                yield (path, section["sh_info"]), 0, targets
            elif section["sh_type"] == "SHT_PROGBITS":
                yield (path, number), section["sh_size"], ()
