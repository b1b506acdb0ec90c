"""Holds every tool to the same vector instructions, and checks which each one uses."""

import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

from benchmarks import machine

SETS = ("SSE", "AVX2", "AVX-512")
"""Those of x86-64, from the narrowest."""
_HELD = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def avx2_environment() -> dict[str, str]:
    """The libraries read these as they load. ONNX Runtime has no such setting."""
    return {**os.environ, **_HELD, "CC": shlex.join([*machine.compiler(), "-march=x86-64-v3"])}


def can_hide() -> bool:
    return of_machine() == "AVX-512" and "cpuid_fault" in machine.instruction_sets()


def hiding_avx512(folder: Path) -> dict[str, str]:
    """The environment in which a process cannot see AVX-512, where the CPU allows that."""
    if not can_hide():
        return {}
    folder.mkdir(parents=True, exist_ok=True)
    source, library = Path(__file__).with_name("hide_avx512.c"), folder / "hide_avx512.so"
    subprocess.run([*machine.compiler(), "-shared", "-fPIC", source, "-o", library], check=True)
    return {"LD_PRELOAD": str(library)}


def of_mlas() -> str | None:
    """MLAS, in ONNX Runtime and in OpenVINO, has no setting: it takes the widest that it sees."""
    return "AVX2" if is_held() and can_hide() else of_machine()


def is_held() -> bool:
    return _HELD.items() <= os.environ.items()


def of_machine() -> str | None:
    """None on another architecture."""
    return widest_in(machine.instruction_sets())


def expected() -> str | None:
    return "AVX2" if is_held() else of_machine()


def widest_in(text: Any) -> str | None:
    """The widest set that a tool's description of itself names."""
    patterns = dict(zip(SETS, ("sse", "avx2", "avx.?512|amx"), strict=True))
    found = (name for name in reversed(SETS) if re.search(patterns[name], str(text), re.I))
    return next(found, None)


def require_fair(used: str | None) -> None:
    """`used` is None for a tool that cannot tell."""
    if used and expected() and used != expected():
        raise RuntimeError(f"it uses {used}, where the others use {expected()}")
