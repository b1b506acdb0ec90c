"""What the figures were measured on."""

import os
import platform
import shlex
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

PACKAGES = ("torch-ingot", "torch", "transformers", "onnxruntime", "onnxscript", "openvino")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processor() -> dict[str, str]:
    """The fields of the first processor in /proc/cpuinfo, where there is such a file."""
    try:
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


def instruction_sets() -> str:
    fields = processor()
    return fields.get("flags") or fields.get("Features") or platform.machine()


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def describe() -> dict[str, object]:
    banner = subprocess.check_output([*compiler(), "--version"], text=True)
    return {
        "cpu": processor().get("model name", platform.machine()),
        "cores": cores(),
        "compiler": banner.splitlines()[0],
        "python": platform.python_version(),
        "versions": versions(),
    }
