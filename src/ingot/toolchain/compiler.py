"""Finding the C compiler, choosing its flags for a target, and running it."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ingot.errors import ToolchainError
from ingot.toolchain.cache import ObjectCache, key_for

TARGETS = ("native",)

COMPILE_FLAGS = (
    "-O2",
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fwrapv",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffunction-sections",
    "-fdata-sections",
    # These only save space: a fifth of a small library. Nothing ever unwinds through a model.
    "-fno-asynchronous-unwind-tables",
    "-fno-unwind-tables",
    "-fno-plt",
    "-fno-ident",
)
SYSTEM_LIBRARIES = ("-lm", "-pthread")

_LINK_SUMMARY = re.compile("^collect2: error|linker command failed")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    target_flags: tuple[str, ...]
    identity: str
    """Everything besides the command line and the sources that decides what it emits."""

    def compile_command(self, source: str, output: str) -> list[str]:
        return [*self.command, *COMPILE_FLAGS, *self.target_flags, "-c", source, "-o", output]

    def link_command(self, objects: Sequence[str], library: str, *, strip: bool) -> list[str]:
        flags = link_flags(library, strip=strip)
        # Sanitizers leave their own symbols for the program to define.
        if sys.platform != "darwin" and not any("-fsanitize" in word for word in self.command):
            flags.append("-Wl,-z,defs")
        return [*self.command, *flags, *objects, *SYSTEM_LIBRARIES, "-o", library]


def link_flags(library: str, *, strip: bool) -> list[str]:
    if sys.platform == "darwin":
        flags = ["-dynamiclib", "-Wl,-dead_strip", f"-Wl,-install_name,@rpath/{library}"]
        return [*flags, "-Wl,-x"] if strip else flags
    flags = [
        "-shared",
        "-nostartfiles",  # They serve only C++ destructors.
        "-Wl,--gc-sections,--as-needed,-Bsymbolic",
        "-Wl,-z,noseparate-code,-z,norelro",  # Each further segment is padded to a page.
        f"-Wl,-soname,{library}",
    ]
    return [*flags, "-s"] if strip else flags


def native_flags() -> tuple[str, ...]:
    is_x86 = platform.machine().lower() in {"x86_64", "amd64", "i386", "i686"}
    return ("-march=native",) if is_x86 else ("-mcpu=native",)


def find_compiler(target: str) -> Compiler:
    if target not in TARGETS:
        raise ToolchainError(f"unknown target {target!r}; the known ones are: {', '.join(TARGETS)}")
    command = _command_from("CC") or _first_installed(("cc", "gcc", "clang"))
    if command is None:
        raise ToolchainError("no C compiler found; install gcc or clang, or set CC to one")
    about = os.stat(command[0])
    return _probe(command, (about.st_size, about.st_mtime_ns))


def find_archiver() -> tuple[str, ...]:
    command = _command_from("AR") or _first_installed(("ar", "llvm-ar"))
    if command is None:
        raise ToolchainError("no archiver found; install binutils, or set AR to one")
    return command


def _first_installed(names: Sequence[str]) -> tuple[str, ...] | None:
    found = next(filter(None, map(shutil.which, names)), None)
    return (os.path.abspath(found),) if found else None


def _command_from(variable: str) -> tuple[str, ...] | None:
    """Reads a path, which may hold spaces, or a command with arguments as a shell would."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    # The program's unquoted path may end at any space.
    ends = [len(text), *(at for at in reversed(range(len(text))) if text[at] == " ")]
    try:
        for end in ends:
            if program := _first_installed([text[:end]]):
                return (*program, *shlex.split(text[end:]))
        first, *arguments = shlex.split(text)
    except ValueError as error:
        raise ToolchainError(f"cannot read {variable}={text!r}: {error}") from None
    if program := _first_installed([first]):
        return (*program, *arguments)
    what = "C compiler" if variable == "CC" else "archiver"
    raise ToolchainError(f"the {what} in {variable}={text!r} was not found; correct or unset it")


@cache
def _probe(command: tuple[str, ...], stamp: tuple[int, int]) -> Compiler:
    has_cpu = any(word.startswith(("-march=", "-mcpu=")) for word in command)
    flags = () if has_cpu else native_flags()
    # The predefined macros give the version, and the instructions that "native" stands for.
    objects, key = ObjectCache.from_environment(), key_for(command, stamp, _cpu_model())
    macros = (objects.get(key) or b"").decode()
    if not macros:
        macros = run_tool([*command, *flags, "-dM", "-E", "-x", "c", os.devnull], None)
        objects.put(key, macros.encode())
    if "__GNUC__" not in macros:
        raise ToolchainError(f"{command[0]} is not gcc or clang; set CC to one of those")
    return Compiler(command, flags, repr((stamp, _cpu_model(), sorted(macros.splitlines()))))


def _cpu_model() -> list[str]:
    """Names the CPU, since "native" also tunes for it."""
    keys = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "flags", "Features")
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            first_processor = file.read(8192).partition("\n\n")[0]
    except OSError:
        return [platform.machine()]
    return [line for line in first_processor.splitlines() if line.startswith(keys)]


def run_tool(command: Sequence[str], folder: Path | None) -> str:
    """Runs a tool and returns what it printed. A failure becomes one line."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C", "ZERO_AR_DATE": "1"},
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode == 0:
        return done.stdout
    lines = [line.strip() for line in done.stderr.splitlines() if line.strip()]
    # The driver's summary of a failed link says less than the linker's own lines.
    lines = [line for line in lines if not _LINK_SUMMARY.search(line)] or lines
    signs = ("No space left", "undefined reference", "multiple definition", "error")
    telling = [line for sign in signs for line in lines if sign in line] or lines
    if done.returncode < 0:
        reason = f"it was killed by signal {-done.returncode}"
    else:
        reason = telling[0] if telling else f"exit status {done.returncode}"
        if "conflicting types" in reason:  # The next note has the type that a schema asks for.
            notes = (x for x in lines[lines.index(reason) :] if "note: previous" in x)
            reason += f"; {next(notes, '')}"
    raise ToolchainError(f"{name} failed: {reason}")
