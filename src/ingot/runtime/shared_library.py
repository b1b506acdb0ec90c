"""A model's shared library and its open weights: csrc/core/interface.h through ctypes."""

import ctypes
import mmap
import platform
import struct
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int32, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from ingot import host
from ingot.errors import FormatError, IngotError, InputError
from ingot.ir.dtypes import MAX_RANK, DType
from ingot.runtime.private_code import load_code

MAX_THREADS = 1024
MESSAGE_BYTES = 512

_ELF_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_ELF_HEADER = struct.Struct("<18xH20xQ10xHH2x")  # e_machine, e_shoff, e_shentsize, e_shnum.
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


class Status(IntEnum):
    OK, USAGE, INPUT, RUN, STATE, FILE, MEMORY, CPU = range(8)


_ERRORS: dict[int, type[IngotError]] = {
    Status.INPUT: InputError,
    Status.RUN: InputError,
    Status.STATE: InputError,
    Status.FILE: FormatError,
}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", ctypes.c_int64 * MAX_RANK),
    )


class _Entry(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("input_count", c_int32), ("output_count", c_int32))


class _Port(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_int32), ("rank", c_int32), ("mutated", c_int32))


_CALL = (c_int, c_void_p, c_int, c_void_p, c_int, c_void_p, c_int, c_void_p)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "open_memory": (c_int, c_void_p, c_size_t, c_void_p, c_void_p),
    "close": (None, c_void_p),
    "entry": (_Entry, c_void_p, c_int),
    "input": (_Port, c_void_p, c_int, c_int),
    "output": (_Port, c_void_p, c_int, c_int),
    "has_state": (c_int, c_void_p),
    "session_create": (c_int, c_void_p, c_int, c_void_p, c_void_p),
    "session_destroy": (None, c_void_p),
    "reset": (c_int, c_void_p, c_void_p),
    "state_size": (c_size_t, c_void_p),
    "save_state": (c_int, c_void_p, c_void_p, c_size_t, c_void_p),
    "restore_state": (c_int, c_void_p, c_char_p, c_size_t, c_void_p),
    "seed": (c_int, c_void_p, ctypes.c_uint64),
    "output_shapes": _CALL,
    "run": _CALL,
    "workspace_size": (c_int, c_void_p, c_int, c_void_p, c_int, c_void_p, c_void_p),
    "set_parallel_for": (c_int, c_void_p, c_int, c_void_p, c_void_p, c_void_p),
    "default_threads": (c_int,),
    "pool_create": (c_int, c_int, c_void_p, c_void_p),
    "pool_run": (None, c_void_p, c_int, c_void_p, c_void_p),
    "pool_destroy": (None, c_void_p),
}
"""Result and parameter types of the functions that every library since the first release has."""
_OPTIONAL_PROTOTYPES = {
    "set_interrupt": (c_int, c_void_p, c_void_p, c_void_p, c_void_p),
    "has_data_sizes": (c_int, c_void_p),
    "run_sized": (*_CALL, c_void_p),
}


def error_for(status: int, message: bytes) -> IngotError:
    return _ERRORS.get(status, IngotError)(message.decode(errors="replace"))


def on_collection(owner: object, release: Callable[..., object], *args: object) -> None:
    """Calls `release` when `owner` is collected. Not at exit: a thread may still be in a run."""
    weakref.finalize(owner, release, *args).atexit = False


class SharedLibrary:
    """A loaded library. Whatever uses its code must hold a reference to it."""

    def __init__(self, source: Path | bytes, prefix: str) -> None:
        """`source` is the library's file or its bytes. `prefix` starts the names of its symbols."""
        file_name = host.library_file(prefix)
        original = source if isinstance(source, Path) else None
        path = original or Path(file_name)
        try:
            self.code = source.read_bytes() if isinstance(source, Path) else source
            _check_elf_header(path, self.code)
            handle = load_code(self.code, file_name, original)
        except OSError as error:
            reason = error.strerror or str(error).rpartition(": ")[2]
            raise FormatError(f"cannot load {path}: {reason}; build it again") from None
        on_collection(self, host.unload, handle)
        self._handle, self.prefix = handle, prefix
        self.functions: dict[str, Any] = {}
        for name, (result, *parameters) in (_PROTOTYPES | _OPTIONAL_PROTOTYPES).items():
            try:
                function = handle[f"{prefix}_{name}"]
            except AttributeError:
                if name in _OPTIONAL_PROTOTYPES:
                    continue
                raise FormatError(
                    f"{path} is not the library of an Ingot model named '{prefix}'; "
                    "a build's files must keep their names"
                ) from None
            function.restype, function.argtypes = result, parameters
            self.functions[name] = function
        self.is_first_release = not hasattr(handle, f"{prefix}_open_mapped")
        """Such a library does not check the weights, and as a runtime does not clear outputs."""

    def address(self, name: str) -> int:
        """Returns the address of a function, or 0 if the library is too old to have it."""
        return ctypes.cast(self.functions.get(name, 0), c_void_p).value or 0

    def variable(self, name: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._handle, f"{self.prefix}_{name}"))

    def call(self, name: str, *args: object) -> None:
        """Calls a function that returns a status, and raises its error."""
        message = ctypes.create_string_buffer(MESSAGE_BYTES)
        if status := self.functions[name](*args, message):
            raise error_for(status, message.value)

    def create(self, name: str, *args: object) -> int:
        """Calls a function that makes an object, and returns its address."""
        result = c_void_p()
        self.call(name, *args, ctypes.byref(result))
        return result.value or 0


def _check_elf_header(path: Path, code: bytes) -> None:
    """Raises for a truncated or foreign library. `dlopen` would crash, or call it missing."""
    if len(code) < _ELF_HEADER.size or not code.startswith(_ELF_MAGIC):
        return
    machine, section_table, entry_size, sections = _ELF_HEADER.unpack_from(code)
    if len(code) < section_table + entry_size * sections:
        raise FormatError(f"{path} is damaged: it is cut short; build or copy it again")
    built_for, here = _ELF_MACHINES.get(machine), platform.machine()
    if built_for and here in _ELF_MACHINES.values() and here != built_for:
        raise for_another_machine(path)


def without_remedy(error: FormatError) -> str:
    """Returns the message up to its last semicolon, for a caller that has a better remedy."""
    return str(error).rpartition(";")[0]


def for_another_machine(path: Path) -> FormatError:
    return FormatError(f"{path} was built for another machine; for Python here, omit the target")


@dataclass(frozen=True)
class PortInfo:
    name: str
    dtype: DType
    rank: int
    mutated: bool


@dataclass(frozen=True)
class EntryInfo:
    index: int
    name: str
    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]


class LoadedProgram:
    """A library with its weights open: what the C interface calls a model."""

    def __init__(self, library: SharedLibrary, file: mmap.mmap, is_runtime: bool = False) -> None:
        self.library, self.file, self.is_runtime = library, file, is_runtime
        start = np.frombuffer(file, np.uint8).ctypes.data
        self.address = library.create("open_memory", start, len(file))
        on_collection(self, self._close, library, self.address, file)
        self.has_state = bool(library.functions["has_state"](self.address))
        query = library.functions.get("has_data_sizes")
        self.has_data_sizes = bool(query and query(self.address))

    @staticmethod
    def _close(library: SharedLibrary, address: int, _kept_alive: object) -> None:
        library.functions["close"](address)

    def signatures(self) -> list[EntryInfo]:
        found: list[EntryInfo] = []
        while (entry := self.library.functions["entry"](self.address, len(found))).name is not None:
            index = len(found)
            inputs = self._ports("input", index, entry.input_count)
            outputs = self._ports("output", index, entry.output_count)
            found.append(EntryInfo(index, entry.name.decode(errors="replace"), inputs, outputs))
        return found

    def workspace_size(self, entry: int, inputs: "ctypes.Array[Tensor]") -> int:
        """The bytes that a run on one thread needs, for inputs of these types."""
        session = self.library.create("session_create", self.address, 1)
        try:
            return self.library.create("workspace_size", session, entry, inputs, len(inputs))
        finally:
            self.library.functions["session_destroy"](session)

    def _ports(self, role: str, entry: int, count: int) -> tuple[PortInfo, ...]:
        ports = (self.library.functions[role](self.address, entry, i) for i in range(count))
        return tuple(
            PortInfo(
                port.name.decode(errors="replace"), DType(port.dtype), port.rank, bool(port.mutated)
            )
            for port in ports
        )
