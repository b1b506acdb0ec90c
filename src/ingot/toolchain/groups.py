"""Sorts the C of a build by the flags that it is compiled with."""

from collections.abc import Mapping
from dataclasses import dataclass

from ingot.toolchain.sources import CORE
from ingot.toolchain.targets import Flags, Target


@dataclass(frozen=True)
class FlagGroup:
    """Files of C that are compiled with the same flags."""

    name: str
    files: tuple[str, ...]
    flags: Flags
    suffix: str = ".o"

    def object(self, file: str) -> str:
        return file.removesuffix(".c") + self.suffix


def groups_of(sources: Mapping[str, bytes], target: Target) -> list[FlagGroup]:
    """The core, the kernels with the user's C, and then the kernels again for each better CPU."""
    units = [file for file in sources if file.endswith(".c")]
    has_dots = bool(target.dot_products) and "quantized.c" in sources
    first, *better = (*target.variants, *[target.dot_products] * has_dots)
    core = tuple(x for x in units if target.is_hosted and x.removesuffix(".c") in CORE)
    others = tuple(x for x in units if x not in core)
    kernels = tuple(x for x in others if not x.startswith("custom_"))
    return [
        FlagGroup("core", core, ("-Os", *[f"-DIG_VARIANTS={1 + len(better)}"] * bool(better))),
        FlagGroup("kernels", others, first),
        *(
            FlagGroup(
                f"kernels{number}", kernels, (*flags, f"-DIG_VARIANT={number}"), f".{number}.o"
            )
            for number, flags in enumerate(better, 1)
        ),
    ]
