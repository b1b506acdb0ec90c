"""hiprtc and the HIP runtime, which come with a ROCm build of PyTorch."""

import contextlib
import ctypes
import importlib
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from ctypes.util import find_library
from pathlib import Path
from typing import Any

from ingot.backends.gpu.drivers.driver import Launch, UnavailableError, compiler_failure
from ingot.backends.gpu.tasks import BLOCK_THREADS
from ingot.errors import IngotError, InputError

_PORTABLE_MAPPED_COHERENT = 0x1 | 0x2 | 0x40000000
_TOO_MANY_THREADS = 1 << 32


def _library(folder: Path, *names: str) -> ctypes.CDLL:
    """Loads the first of these shared libraries that is found.

    PyTorch's own copy comes first, since a second HIP runtime would not know its streams. Its
    wheels keep that in the package `rocm_sdk`, or else in `folder`.
    """
    own = [str(path) for name in names for path in sorted(folder.glob(f"lib{name}.so*"))]
    with contextlib.suppress(ImportError):
        own[:0] = map(str, importlib.import_module("rocm_sdk").find_libraries(names[0]))
    for candidate in filter(None, (*own, *map(find_library, names))):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(candidate)
    raise UnavailableError(f"lib{names[0]}.so is neither in {folder} nor installed; install ROCm")


def _strings(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


class Hiprtc:
    dialect = "hip.h"

    def __init__(self, folder: Path, architecture: str, warp: int, version: int) -> None:
        """`architecture` is as the device gives it, such as 'gfx90a:sramecc+:xnack-'.

        `version` is the runtime's, since `hiprtcVersion` is the same in every release.
        """
        self._rtc = _library(folder, "hiprtc", "amdhip64")
        self.options = [
            f"--offload-arch={architecture}",
            "-std=c++17",
            "-O3",
            "-ffp-contract=off",
            f"-DIG_WARP={warp}",
            f"-DIG_BLOCK={BLOCK_THREADS}",
        ]
        self.identity = ascii(("hiprtc", version, *self.options))

    def compile(self, text: str, headers: Mapping[str, str]) -> bytes:
        rtc, program = self._rtc, c_void_p()
        included = len(headers), _strings([*headers.values()]), _strings([*headers])
        if rtc.hiprtcCreateProgram(byref(program), text.encode(), b"kernel.hip", *included):
            raise compiler_failure("hiprtc", "it could not create a program")

        def output(form: str) -> bytes:
            getattr(rtc, f"hiprtcGet{form}Size")(program, byref(size := c_size_t()))
            buffer = ctypes.create_string_buffer(size.value + 1)
            getattr(rtc, f"hiprtcGet{form}")(program, buffer)
            return buffer.raw[: size.value]

        try:
            if rtc.hiprtcCompileProgram(program, len(self.options), _strings(self.options)):
                log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise compiler_failure("hiprtc", log)
            return output("Code")
        finally:
            rtc.hiprtcDestroyProgram(byref(program))


class Hip:
    def __init__(self, index: int, folder: Path, architecture: str, warp: int) -> None:
        self._hip, self._index = _library(folder, "amdhip64"), index
        self._hip.hipGetErrorString.restype = c_char_p
        self._call("hipRuntimeGetVersion", byref(version := c_int()))
        self.compiler = Hiprtc(folder, architecture, warp, version.value)
        self._images: list[bytes] = []
        """Kept alive, since HIP may read an image as late as its first launch."""

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._hip, name)(*arguments):
            raise IngotError(f"{name} failed: {self._hip.hipGetErrorString(status).decode()}")

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        self._call("hipGetDevice", byref(before := c_int()))
        self._call("hipSetDevice", self._index)
        try:
            yield
        finally:
            self._call("hipSetDevice", before)

    def load(self, image: bytes, name: str) -> Any:
        module, function = c_void_p(), c_void_p()
        self._images.append(image)
        with self._on_device():
            self._call("hipModuleLoadData", byref(module), image)
            self._call("hipModuleGetFunction", byref(function), module, name.encode())
        return function

    def pinned_memory(self, size: int) -> tuple[int, int]:
        host, mapped = c_void_p(), c_void_p()
        with self._on_device():
            self._call("hipHostMalloc", byref(host), c_size_t(size), _PORTABLE_MAPPED_COHERENT)
            self._call("hipHostGetDevicePointer", byref(mapped), host, 0)
        return host.value or 0, mapped.value or 0

    def launch(self, launches: Sequence[Launch], stream: int) -> None:
        with self._on_device():
            for x in launches:
                if any(a * b >= _TOO_MANY_THREADS for a, b in zip(x.grid, x.block, strict=True)):
                    raise InputError(
                        f"a grid of {x.grid} blocks of {x.block} threads is too large for HIP, "
                        "which takes fewer than 2**32 threads along an axis; use a second axis"
                    )
                rest = 0, c_void_p(stream), c_void_p(x.parameters), None
                self._call("hipModuleLaunchKernel", x.function, *x.grid, *x.block, *rest)
