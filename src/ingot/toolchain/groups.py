"""Groups the C files of a build by the flags that they are compiled with."""

from collections.abc import Mapping
from dataclasses import dataclass

from ingot.ir.hot import Option
from ingot.ir.hot.records import HEADER
from ingot.toolchain.sources import CORE
from ingot.toolchain.targets import Flags, Target


@dataclass(frozen=True)
class FlagGroup:
    name: str
    files: tuple[str, ...]
    flags: Flags
    suffix: str = ".o"

    def object(self, file: str) -> str:
        return file.removesuffix(".c") + self.suffix


def groups_of(sources: Mapping[str, bytes], target: Target) -> list[FlagGroup]:
    """Returns the core, the kernels with the user's C, and the kernels for each further variant."""
    units = [file for file in sources if file.endswith(".c")]
    core = tuple(x for x in units if target.is_hosted and x.removesuffix(".c") in CORE)
    others = tuple(x for x in units if x not in core)
    kernels = tuple(x for x in others if not x.startswith("custom_"))
    header = sources.get(HEADER, b"")
    options = {x for x in Option if f"#define {x.value} 0".encode() not in header and header}
    variants = [x.flags for x in target.variants if not x.serves or x.serves & options]
    core_flags = ("-Os", f"-DIG_VARIANTS={len(variants)}") if len(variants) > 1 else ("-Os",)
    groups = [FlagGroup("core", core, core_flags), FlagGroup("kernels", others, variants[0])]
    for number in range(1, len(variants)):
        flags = (*variants[number], f"-DIG_VARIANT={number}")
        groups.append(FlagGroup(f"kernels{number}", kernels, flags, f".{number}.o"))
    return [group for group in groups if group.files]
