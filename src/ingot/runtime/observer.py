"""The Python side of c/observe.h."""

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
        """A row for each call that `run` makes: its number, start and end in nanoseconds."""
        # A run that finds too little room still counts its events, and is then repeated.
        record, events = self._record, np.empty((0, 2), np.int64)
        while True:
            events = np.empty((max(len(events), record.count), 2), np.int64)
            record.events, record.count, record.capacity = events.ctypes.data, 0, len(events)
            try:
                run()
            finally:
                record.capacity = 0
            if record.count <= len(events):
                return events[: record.count].reshape(-1, 4)[:, [0, 1, 3]]

    @contextlib.contextmanager
    def watching(self, watch: Callable[[int, bool, Any, Any], None]) -> Iterator[None]:
        """`watch` gets a call's number, whether it is done, its operands and the sizes."""
        errors: list[BaseException] = []

        def guarded(*arguments: Any) -> None:
            try:
                if not errors:
                    watch(*arguments)
            except BaseException as error:  # ctypes would only print it.
                errors.append(error)

        self._record.watch = _Watch(guarded)
        try:
            yield
        finally:
            self._record.watch = _Watch()
        if errors:
            raise errors[0]
