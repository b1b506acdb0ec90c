"""The machines that Ingot compiles for. To add one, add a row to the table."""

import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, TypeAlias

from ingot.errors import ToolchainError
from ingot.ir.hot.records import BYTE_OPTIONS, Option

Flags: TypeAlias = tuple[str, ...]
System: TypeAlias = Literal["linux", "macos", "windows", "wasi", "none"]

_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_VNNI = (*_AVX512, "-mavx512vnni")
_GLIBC = "gnu.2.17"
"""The version that zig links against. It is old enough for any distribution in use."""


@dataclass(frozen=True)
class Variant:
    """A build of the kernels for newer CPUs."""

    flags: Flags = ()
    serves: frozenset[Option] = frozenset()
    """If not empty, a library has it only if it has one of these."""


@dataclass(frozen=True)
class Target:
    name: str
    system: System
    triple: str
    """The target triple, in zig's syntax."""
    macros: Flags = ()
    """The macros that a compiler for this target predefines."""
    variants: tuple[Variant, ...] = (Variant(),)
    """A library runs the last one that the CPU supports."""
    flags: Flags = ()

    @property
    def is_this_machine(self) -> bool:
        return self.triple == _host_triple()

    @property
    def is_hosted(self) -> bool:
        """Whether it has files, threads and shared libraries."""
        return self.system not in ("wasi", "none")

    def library_file(self, name: str) -> str | None:
        """The name of the shared library or WebAssembly module, if the target has one."""
        # A native build is a .so on macOS too.
        suffix = "dylib" if self.name == "aarch64-macos" else "so"
        others = {"windows": f"{name}.dll", "wasi": f"{name}.wasm", "none": None}
        return others.get(self.system, f"lib{name}.{suffix}")

    def archive_file(self, name: str) -> str | None:
        return None if self.system == "wasi" else f"lib{name}.a"

    def products(self, name: str) -> list[str]:
        """The names of the libraries that a build makes, the main one first."""
        imports = f"{name}.lib" if self.system == "windows" else None
        return [x for x in (self.library_file(name), self.archive_file(name), imports) if x]

    @property
    def system_libraries(self) -> Flags:
        return ("-lm", "-pthread") if self.system in ("linux", "macos") else ()

    def link_flags(self, name: str, *, strip: bool) -> Flags:
        library = self.library_file(name)
        if self.system == "macos":
            flags = ("-dynamiclib", "-Wl,-dead_strip", f"-Wl,-install_name,@rpath/{library}")
            return (*flags, "-Wl,-x") if strip else flags
        by_system = {
            "linux": (
                "-shared",
                "-nostartfiles",  # The start files only run C++ destructors.
                "-Wl,--as-needed,-Bsymbolic,--build-id=none",
                "-Wl,-z,relro,-z,now,-z,noexecstack",
                "-Wl,-z,noseparate-code",  # A separate segment would be padded to a page.
                f"-Wl,-soname,{library}",
            ),
            "windows": ("-shared", "-static-libgcc", f"-Wl,--out-implib,{name}.lib"),
            "wasi": ("-mexec-model=reactor", "-Wl,--export-dynamic,-z,stack-size=262144"),
            "none": (),
        }
        common = ("-Wl,--gc-sections", "-s") if strip else ("-Wl,--gc-sections",)
        return (*by_system[self.system], *common)


def _host_triple() -> str:
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    if sys.platform == "darwin":
        return f"{machine}-macos"
    if sys.platform == "win32":
        return f"{machine}-windows-gnu"
    return f"{machine}-linux-{_GLIBC if platform.libc_ver()[0] == 'glibc' else 'musl'}"


def _native() -> Target:
    flag = "-march=native" if _host_triple().startswith(("x86", "i386", "i686")) else "-mcpu=native"
    systems: dict[str, System] = {"darwin": "macos", "win32": "windows"}
    system = systems.get(sys.platform, "linux")
    return Target("native", system, _host_triple(), variants=(Variant((flag,)),))


_X86 = (
    Variant(),
    Variant(_AVX2),
    Variant((*_AVX2, "-mavxvnni"), BYTE_OPTIONS),
    Variant(_AVX512),
    Variant(_VNNI, BYTE_OPTIONS),
    Variant((*_VNNI, "-mavx512bf16"), frozenset({Option.BFLOAT16_WEIGHTS})),
)
_ARM = (
    Variant(),
    Variant(("-march=armv8-a+dotprod",), BYTE_OPTIONS),
    Variant(("-march=armv8.2-a+dotprod+i8mm",), frozenset({Option.BYTE_INPUTS})),
)
_TABLE = (
    _native(),
    Target(
        "x86_64-linux",
        "linux",
        f"x86_64-linux-{_GLIBC}",
        ("__x86_64__", "__linux__"),
        variants=_X86,
    ),
    Target(
        "aarch64-linux",
        "linux",
        f"aarch64-linux-{_GLIBC}",
        ("__aarch64__", "__linux__"),
        variants=_ARM,
    ),
    Target("wasm32", "wasi", "wasm32-wasi", ("__wasm32__", "__wasi__"), flags=("-msimd128",)),
    Target("aarch64-macos", "macos", "aarch64-macos", ("__aarch64__", "__APPLE__")),
    Target(
        "x86_64-windows",
        "windows",
        "x86_64-windows-gnu",
        ("__x86_64__", "_WIN32"),
        variants=_X86,
    ),
    Target("embedded", "none", _host_triple(), flags=("-ffreestanding", "-fbuiltin")),
)
TARGETS: Mapping[str, Target] = MappingProxyType({row.name: row for row in _TABLE})


def find_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise ToolchainError(f"unknown target {name!r}; the known ones are: {', '.join(TARGETS)}")
    return TARGETS[name]
