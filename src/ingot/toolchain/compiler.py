"""Finds the C compiler, chooses its flags for a target, and runs it."""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ingot.errors import ToolchainError
from ingot.toolchain.cache import ObjectCache, key_for
from ingot.toolchain.targets import Flags, Target, Variant, find_target

COMPILE_FLAGS = (
    "-O2",
    "-std=gnu11",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fwrapv",
    "-fvisibility=hidden",
    "-ffunction-sections",
    "-fdata-sections",
    # These only save space: a fifth of a small library. Nothing ever unwinds through a model.
    "-fno-asynchronous-unwind-tables",
    "-fno-unwind-tables",
    "-fno-ident",
)
_SYSTEM_FLAGS = {"linux": ("-fPIC", "-fno-plt")}
_ANDROID_PAGES = ("-Wl,-z,max-page-size=16384", "-Wl,-z,common-page-size=16384")
"""Android may have pages of 16 KB, but NDKs before r28 align a library to 4 KB."""
_SYSTEM_COMPILERS = ("cc", "gcc", "clang")
_CPU_FLAG = ("-march=", "-mcpu=")
_ZIG_FLAGS = {
    "-Wl,-z,noseparate-code": "",
    "-static-libgcc": "",
    "-march=native": "-mcpu=native",
    "-march=armv8-a+dotprod": "-mcpu=generic+dotprod",
    "-march=armv8.2-a+dotprod+i8mm": "-mcpu=generic+dotprod+i8mm",
}
"""What zig takes in place of some flags of gcc and clang."""
_ZIG_EXTRA = "install the zig extra, as with pip install '.[zig]' in Ingot's folder"

_LINK_SUMMARY = re.compile("^collect2: error|linker command failed")
_SIGKILL = 9  # Windows lacks signal.SIGKILL.
_KILLED = re.compile("Killed signal terminated|unable to execute command: Killed")


@dataclass(frozen=True)
class Compiler:
    command: Flags
    target: Target
    """The target, with its flags in this compiler's syntax."""
    identity: str
    """Everything besides the command line and the sources that affects the output."""
    is_zig_extra: bool = False
    macros: frozenset[str] = frozenset()
    """The names of those that it predefines."""

    @property
    def is_for_android(self) -> bool:
        return "__ANDROID__" in self.macros

    @property
    def has_vectors(self) -> bool:
        """The opposite of `IG_NO_VECTORS`."""
        return not self.macros.isdisjoint(("__SSE2__", "__aarch64__", "__wasm_simd128__"))

    @property
    def has_wide_vectors(self) -> bool:
        return "__AVX2__" in self.macros

    @property
    def assumed_cache(self) -> int:
        """The bytes that an embedded build's blocks are chosen for, since it cannot ask."""
        return 512 << 10 if self.has_vectors else 4 << 10

    @property
    def flags(self) -> Flags:
        system = self.target.system
        for_flash = ("-Os",) if system == "none" and not self.has_vectors else ()
        return (*COMPILE_FLAGS, *_SYSTEM_FLAGS.get(system, ()), *self.target.flags, *for_flash)

    def link_flags(self, name: str, *, strip: bool) -> Flags:
        flags = self.target.link_flags(name, strip=strip)
        flags += _ANDROID_PAGES if self.is_for_android else ()
        # Zig builds its C library while it links, and optimizes that only if asked to.
        return ("-O2", *_for_zig(flags)) if _is_zig(self.command) else flags

    def link_command(self, objects: Sequence[str], name: str, *, strip: bool) -> list[str]:
        target, library = self.target, self.target.library_file(name)
        assert library is not None
        flags = list(self.link_flags(name, strip=strip))
        # Sanitizers leave their own symbols for the program to define.
        if target.system == "linux" and not any("-fsanitize" in word for word in self.command):
            flags.append("-Wl,-z,defs")
        return [*self.command, *flags, *objects, *target.system_libraries, "-o", library]

    def find_archiver(self) -> Flags:
        """Returns `AR`, or else the system's archiver, or else zig's."""
        zig = (*found, "ar") if (found := _zig()) else None
        system = None if self.is_zig_extra else _first_installed("ar", "llvm-ar")
        # The system's archiver may not be able to index Mach-O or COFF objects.
        preferred = zig if self.target.system in ("macos", "windows") else None
        if command := _command_from("AR") or preferred or system or zig:
            return command
        raise ToolchainError(f"no archiver found; install binutils, set AR to one, or {_ZIG_EXTRA}")


def find_compiler(name: str) -> Compiler:
    """Returns `CC`, or else the system's compiler if it suits the target `name`, or else zig."""
    return _find(name, _command_from("CC"))


def find_host_compiler() -> Compiler:
    """Returns a compiler for this machine, during a build in which `CC` may be for another."""
    has_other = _first_installed(*_SYSTEM_COMPILERS) or _zig()
    return _find("native", None if has_other else _command_from("CC"))


def _find(name: str, chosen: Flags | None) -> Compiler:
    target = find_target(name)
    system = _first_installed(*_SYSTEM_COMPILERS) if target.is_this_machine else None
    if command := chosen or system:
        return _probe(command, target, _stamp(command), is_zig_extra=False)
    if zig := _zig():
        return _probe((*zig, *zig_arguments(target)), target, _stamp(zig), is_zig_extra=True)
    if target.is_this_machine:
        raise ToolchainError(
            f"no C compiler found; install gcc or clang, set CC to one, or {_ZIG_EXTRA}"
        )
    raise ToolchainError(f"{name} needs a cross compiler; {_ZIG_EXTRA}, or set CC to one")


def zig_arguments(target: Target) -> Flags:
    """The arguments that make zig a C compiler for `target`, and keep paths out of its objects."""
    no_paths = ("-g0", "-s") if target.system == "windows" else ("-g0",)
    return ("cc", "-target", target.triple, *no_paths)


def _zig() -> Flags | None:
    package = importlib.util.find_spec("ziglang")
    folder = os.path.dirname(package.origin) if package and package.origin else ""
    return _first_installed(shutil.which("zig", path=folder) or "zig")


def _is_zig(command: Flags) -> bool:
    return any("zig" in Path(word).name for word in command[:3] if not word.startswith("-"))


def _for_zig(flags: Flags) -> Flags:
    return tuple(filter(None, (_ZIG_FLAGS.get(flag, flag) for flag in flags)))


def _stamp(command: Flags) -> tuple[int, int]:
    """A value that changes when the program is upgraded."""
    stat = os.stat(command[0])
    return stat.st_size, stat.st_mtime_ns


def _first_installed(*names: str) -> Flags | None:
    found = next(filter(None, map(shutil.which, names)), None)
    return (os.path.abspath(found),) if found else None


def _command_from(variable: str) -> Flags | None:
    """Reads a program and its arguments from an environment variable."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    try:
        # An unquoted path bypasses shlex, which would split it at spaces and drop its backslashes.
        for end in reversed([space.start() for space in re.finditer(" |$", text)]):
            if program := _first_installed(text[:end]):
                return (*program, *shlex.split(text[end:]))
        quoted_path, *arguments = shlex.split(text)
    except ValueError as error:
        raise ToolchainError(f"cannot read {variable}={text!r}: {error}") from None
    if program := _first_installed(quoted_path):
        return (*program, *arguments)
    what = "C compiler" if variable == "CC" else "archiver"
    raise ToolchainError(f"the {what} in {variable}={text!r} was not found; correct or unset it")


@cache
def _probe(given: Flags, target: Target, stamp: tuple[int, int], is_zig_extra: bool) -> Compiler:
    """Adapts the command `given` to `target`, and checks it by the macros that it predefines."""
    command = given
    if target.system != "none" and (cpu := tuple(x for x in given if x.startswith(_CPU_FLAG))):
        # The user's CPU flag is for the kernels alone. The core must run on any CPU, so that it
        # can report missing instructions.
        command = tuple(word for word in given if word not in cpu)
        target = replace(target, variants=(Variant(cpu),))
    if _is_zig(given):
        variants = tuple(replace(x, flags=_for_zig(x.flags)) for x in target.variants)
        target = replace(target, variants=variants)
        if "-target" not in given and not any(x.startswith("--target=") for x in given):
            command += zig_arguments(target)[1:]  # Zig's default is this very CPU.
    # The predefined macros give the version, and the instructions that "native" stands for.
    query = [*command, *target.variants[0].flags, "-dM", "-E", "-x", "c", os.devnull]
    objects, cpu_model = ObjectCache.from_environment(), _cpu_model()
    key = key_for(query, stamp, cpu_model)
    macros = (objects.get(key) or b"").decode()
    if not macros:
        macros = run_tool(query, None)
        objects.put(key, macros.encode())
    if "__GNUC__" not in macros:
        raise ToolchainError(f"{command[0]} is not gcc or clang; set CC to one of those")
    if not all(f"#define {macro} " in macros for macro in target.macros):
        raise ToolchainError(
            f"{command[0]} does not compile for {target.name}; "
            "set CC to a compiler that does, or unset it to use the zig extra"
        )
    identity = repr((stamp, cpu_model, sorted(macros.splitlines())))
    names = frozenset(re.findall(r"^#define (\w+)", macros, re.MULTILINE))
    return Compiler(command, target, identity, is_zig_extra, names)


def _cpu_model() -> list[str]:
    """Identifies the CPU that "native" stands for, since machines may share a cache.

    The compiler cannot be asked, as none may run when the cache is warm.
    """
    keys = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "flags", "Features")
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            first_processor = file.read(8192).partition("\n\n")[0]
    except OSError:
        return [platform.machine(), platform.processor()]  # On Linux, the latter says nothing.
    return [line for line in first_processor.splitlines() if line.startswith(keys)]


def run_tool(command: Sequence[str], folder: Path | None) -> str:
    """Runs a tool and returns its output. A failure raises an error of one line."""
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
    if done.returncode != 0:
        raise ToolchainError(f"{Path(command[0]).name} failed: {_cause(done)}")
    return done.stdout


def _cause(failed: subprocess.CompletedProcess[str]) -> str:
    """Says why a tool failed, with the most telling line of its diagnostics if it has any."""
    status = failed.returncode
    if status == -_SIGKILL or _KILLED.search(failed.stderr):
        return "it was killed, as when memory runs out; free some, and try again"
    if status < 0:
        return f"it was killed by signal {-status}: {signal.strsignal(-status)}"
    lines = [line.strip() for line in failed.stderr.splitlines() if line.strip()]
    if not lines:
        return f"exit status {status}"
    # The driver's summary of a failed link says less than the linker's own lines.
    lines = [line for line in lines if not _LINK_SUMMARY.search(line)] or lines
    signs = ("No space left", "undefined reference", "multiple definition", "error")
    cause = next((line for sign in signs for line in lines if sign in line), lines[0])
    if "conflicting types" in cause:  # The next note has the type that the schema asks for.
        notes = (line for line in lines[lines.index(cause) :] if "note: previous" in line)
        cause += f"; {next(notes, '')}"
    return cause
