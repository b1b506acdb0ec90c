"""NVRTC and the CUDA driver, through NVIDIA's Python bindings."""

import contextlib
import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ingot.backends.gpu.drivers.driver import Launch, UnavailableError, compiler_failure
from ingot.backends.gpu.tasks import BLOCK_THREADS
from ingot.errors import IngotError

_EXTRA = "install the cuda extra, as with pip install '.[cuda]' in Ingot's folder"
_WARP = 32
_FIRST_WITH_CACHE = (12, 9)
_SPILL = re.compile(rb"\b[1-9]\d* bytes spill")


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise UnavailableError(f"NVIDIA's Python bindings are missing; {_EXTRA}") from None


def _results(returned: Sequence[Any], action: str) -> Sequence[Any]:
    """Unpacks what a binding returned, a status and then results, and raises if the call failed."""
    if returned[0]:
        raise IngotError(f"CUDA could not {action}: {returned[0].name}")
    return returned[1:]


class Nvrtc:
    dialect = "cuda.h"

    def __init__(self, architecture: int, driver: tuple[int, int] | None = None) -> None:
        """`architecture` is the compute capability, such as 90, and `driver` its CUDA version."""
        self._nvrtc = nvrtc = _bindings("nvrtc")
        try:
            version = tuple(_results(nvrtc.nvrtcVersion(), "find NVRTC's version"))
        except (RuntimeError, OSError):
            raise UnavailableError(f"the NVRTC library was not found; {_EXTRA}") from None
        (known,) = _results(nvrtc.nvrtcGetSupportedArchs(), "list the architectures")
        if architecture < min(known):
            raise UnavailableError(
                f"NVRTC {version[0]} does not compile for sm_{architecture}; use an older CUDA"
            )
        # For a device that is newer than NVRTC, the driver compiles the PTX.
        self._form = "CUBIN" if architecture in known else "PTX"
        # A driver runs binaries from any NVRTC of its major version, but reads no newer PTX.
        if driver and (version > driver if self._form == "PTX" else version[0] > driver[0]):
            raise UnavailableError(
                f"NVRTC {version[0]}.{version[1]} is too new for a driver of CUDA "
                f"{driver[0]}.{driver[1]}; update the driver, or install that CUDA's NVRTC, "
                f"as with pip install 'cuda-toolkit[nvrtc]=={driver[0]}.{driver[1]}.*' "
                f"'cuda-bindings=={driver[0]}.*'"
            )
        nearest = max(x for x in known if x <= architecture)
        self.options = [
            f"--gpu-architecture={'sm' if architecture in known else 'compute'}_{nearest}",
            "--std=c++17",
            "--device-as-default-execution-space",
            "--fmad=false",  # So that no result depends on how it was fused.
            "--diag-suppress=177",  # A counter may go unused.
            "--ptxas-options=--verbose",
            f"-DIG_WARP={_WARP}",
            f"-DIG_BLOCK={BLOCK_THREADS}",
        ]
        if version >= _FIRST_WITH_CACHE:  # A result from NVRTC's cache has no log of spills.
            self.options.append("--no-cache")
        self.identity = ascii(("nvrtc", *version, *self.options))

    def compile(self, text: str, headers: Mapping[str, str]) -> bytes:
        return self.outputs(text, headers, self._form)[0]

    def outputs(self, text: str, headers: Mapping[str, str], *forms: str) -> list[bytes]:
        """Compiles, and returns each of `forms`: 'CUBIN', 'PTX' or 'ProgramLog'."""
        log, *found = self._outputs(text, headers, self.options, ("ProgramLog", *forms))
        if _SPILL.search(log):  # ptxas spills registers to raise occupancy; tell it not to.
            found = self._outputs(text, headers, [*self.options, "-DIG_ALL_REGISTERS"], forms)
        return found

    def _outputs(
        self, text: str, headers: Mapping[str, str], flags: Sequence[str], forms: Sequence[str]
    ) -> list[bytes]:
        nvrtc, options = self._nvrtc, [flag.encode() for flag in flags]
        names, bodies = ([x.encode() for x in side] for side in (headers, headers.values()))
        made = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", len(names), bodies, names)
        (program,) = _results(made, "create a program")

        def output(form: str) -> bytes:
            (size,) = _results(getattr(nvrtc, f"nvrtcGet{form}Size")(program), f"get the {form}")
            buffer = bytearray(size)
            _results(getattr(nvrtc, f"nvrtcGet{form}")(program, buffer), f"get the {form}")
            return bytes(buffer)

        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise compiler_failure("NVRTC", log)
            return list(map(output, forms))
        finally:
            nvrtc.nvrtcDestroyProgram(program)


class Cuda:
    """The driver for one device. It works in the primary context, as PyTorch does."""

    def __init__(self, index: int) -> None:
        self._cuda = cuda = _bindings("driver")
        try:
            _results(cuda.cuInit(0), "start")
        except (RuntimeError, OSError, IngotError) as error:
            raise UnavailableError(f"the CUDA driver cannot be used: {error}") from None
        (device,) = _results(cuda.cuDeviceGet(index), f"find device {index}")
        (self._context,) = _results(cuda.cuDevicePrimaryCtxRetain(device), "open the device")

        def capability(part: str) -> int:
            name = f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"
            found = cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, name), device)
            return int(_results(found, "find the device's architecture")[0])

        (version,) = _results(cuda.cuDriverGetVersion(), "find the driver's version")
        architecture = 10 * capability("MAJOR") + capability("MINOR")
        self.compiler = Nvrtc(architecture, (version // 1000, version % 1000 // 10))

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Enters the context in relaxed capture mode, so that no graph capture is broken."""
        cuda = self._cuda
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with contextlib.ExitStack() as undo:
            _results(cuda.cuCtxPushCurrent(self._context), "use the device")
            undo.callback(cuda.cuCtxPopCurrent)
            (before,) = _results(cuda.cuThreadExchangeStreamCaptureMode(relaxed), "change its mode")
            undo.callback(cuda.cuThreadExchangeStreamCaptureMode, before)
            yield

    def load(self, image: bytes, name: str) -> Any:
        with self._setting_up():
            (module,) = _results(self._cuda.cuModuleLoadData(image), f"load {name}")
            found = self._cuda.cuModuleGetFunction(module, name.encode())
            return _results(found, f"find {name}")[0]

    def pinned_memory(self, size: int) -> tuple[int, int]:
        cuda = self._cuda
        flags = cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP
        with self._setting_up():
            (host,) = _results(cuda.cuMemHostAlloc(size, flags), "allocate pinned memory")
            (mapped,) = _results(cuda.cuMemHostGetDevicePointer(host, 0), "map pinned memory")
        return int(host), int(mapped)

    def launch(self, launches: Sequence[Launch], stream: int) -> None:
        cuda = self._cuda
        _results(cuda.cuCtxPushCurrent(self._context), "use the device")
        try:
            on = cuda.CUstream(stream)
            for x in launches:
                done = cuda.cuLaunchKernel(x.function, *x.grid, *x.block, 0, on, x.parameters, 0)
                _results(done, "launch a kernel")
        finally:
            cuda.cuCtxPopCurrent()
