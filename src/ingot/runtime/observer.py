"""Times or watches the kernel calls of a library that was built with csrc/core/observe.h."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ingot.ir.dtypes import Array
from ingot.runtime.shared_library import SharedLibrary

_Watch = ctypes.CFUNCTYPE(
    None,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.POINTER(ctypes.c_int64),
)


class _Record(ctypes.Structure):
    _fields_ = (
        ("watch", _Watch),
        ("events", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("capacity", ctypes.c_int64),
    )


class CallObserver:
    def __init__(self, library: SharedLibrary) -> None:
        self._library = library
        self._record = _Record.from_address(library.variable("ig_observer"))

    def timed(self, run: Callable[[], object]) -> Array:
        """Returns a row for each kernel call in `run`: its number, start and end in nanoseconds."""
        # A run that overflows the buffer still counts its events, and is repeated with more room.
        record, events = self._record, np.empty((0, 2), np.int64)
        while True:
            events = np.empty((max(len(events), record.count), 2), np.int64)
            record.events, record.count, record.capacity = events.ctypes.data, 0, len(events)
            try:
                run()
            finally:
                record.capacity = 0
            if record.count <= len(events):
                # An event is (call number, time), and each call has one at its start and its end.
                starts, ends = events[0 : record.count : 2], events[1 : record.count : 2]
                return np.column_stack([starts, ends[:, 1]])

    @contextlib.contextmanager
    def watching(self, watch: Callable[[int, bool, Any, Any], None]) -> Iterator[None]:
        """Calls `watch(number, is_done, operands, sizes)` before and after each kernel call."""
        errors: list[BaseException] = []

        def guarded(*arguments: Any) -> None:
            try:
                if not errors:
                    watch(*arguments)
            except BaseException as error:  # ctypes would print the error and carry on.
                errors.append(error)

        self._record.watch = _Watch(guarded)
        try:
            yield
        finally:
            self._record.watch = _Watch()
        if errors:
            raise errors[0]
