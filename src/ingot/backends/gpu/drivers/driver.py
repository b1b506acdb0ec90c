"""What Ingot needs of a vendor's compiler and driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ingot.errors import ToolchainError


class UnavailableError(ToolchainError):
    """Ingot cannot use this device. The text says why, and what to install."""


@dataclass(frozen=True)
class Launch:
    function: Any
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    parameters: int
    """The address of an array that holds the address of each argument."""


class DeviceCompiler(Protocol):
    @property
    def dialect(self) -> str:
        """The header that kernels include as dialect.h."""

    @property
    def identity(self) -> str:
        """All that decides its output besides the sources: version, architecture and options."""

    def compile(self, text: str, headers: Mapping[str, str]) -> bytes: ...


class Driver(Protocol):
    """The driver for one device. Any thread may call it, and no call waits for the device."""

    @property
    def compiler(self) -> DeviceCompiler: ...

    def load(self, image: bytes, name: str) -> Any:
        """Loads a kernel. It is never unloaded, since a captured graph may refer to it."""

    def pinned_memory(self, size: int) -> tuple[int, int]:
        """Allocates host memory that kernels can write. Returns its host and device addresses."""

    def launch(self, launches: Sequence[Launch], stream: int) -> None: ...


def compiler_failure(compiler: str, log: str) -> ToolchainError:
    lines = log.strip().splitlines() or ["it gave no reason"]
    first = next((line for line in lines if "error" in line), lines[0])
    error = ToolchainError(f"{compiler} failed: {first.strip()}")
    error.add_note(log)
    return error
