"""The extension module that csrc/python/ implements: whatever must be fast on every call."""

from collections.abc import Callable
from typing import Any

OPENMP_PARALLEL_FOR: int
"""The address of an `ingot_parallel_for` that runs on OpenMP's threads."""

class Caller:
    """Runs one entry point of a library. `Sessions.caller` makes one."""

    def __new__(cls, *fields: object) -> Caller: ...
    def on_arrays(self, inputs: tuple[Any, ...], /) -> tuple[Any, ...] | None:
        """Runs on dense NumPy arrays. For any other input, it does nothing and returns None."""

    def on_views(
        self, views: tuple[Any, ...], allocate: Callable[[int, Any], tuple[Any, int]], /
    ) -> tuple[Any, ...]:
        """Runs on `View`s. `allocate(index, shape)` returns a new output and its address."""

    def on_tensors(self, ports: bytes, tensors: tuple[Any, ...], /) -> None:
        """Runs on existing torch tensors, without checking that they match `ports`.

        `ports` is an array of `ingot_tensor`, inputs first. An empty port may have None as tensor.
        """

    def with_fast_path(
        self, arity: int, make_result: Callable[..., Any], general: Callable[..., Any], /
    ) -> Callable[..., Any]:
        """Wraps `general`, so that a call on `arity` dense arrays runs no Python."""

def check_watch(watch: tuple[Any, ...], arguments: tuple[Any, ...], /) -> tuple[Any, ...] | None:
    """Returns the arguments and the live tensors, if the `Watch` holds and all are distinct."""
