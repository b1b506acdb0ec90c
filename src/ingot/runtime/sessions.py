"""Lends C sessions to Python's threads, and keeps the one thread pool that they all share."""

import contextlib
import ctypes
import operator
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol, SupportsIndex

import numpy as np

from ingot import host
from ingot._native import Caller
from ingot.errors import IngotError
from ingot.ir.dtypes import DType, storage
from ingot.runtime.shared_library import (
    MAX_THREADS,
    EntryInfo,
    LoadedProgram,
    SharedLibrary,
    error_for,
    on_collection,
)


def requested_threads(threads: int | None) -> int | None:
    """The count that the caller or the environment asks for, checked."""
    if threads is not None:
        what = f"threads is {threads!r}"
        is_whole = isinstance(threads, SupportsIndex) and not isinstance(threads, bool)
        count = operator.index(threads) if is_whole else 0
    elif text := os.environ.get("INGOT_NUM_THREADS", "").strip():
        what = f"INGOT_NUM_THREADS is {text!r}"
        count = int(text) if text.isdecimal() else 0
    else:
        return None
    if not 1 <= count <= MAX_THREADS:
        raise IngotError(f"{what}, expected a whole number from 1 to {MAX_THREADS}")
    return count


class Threads(Protocol):
    """The addresses of an `ingot_parallel_for` and of its context."""

    parallel_for: int
    address: int


class _Pool:
    def __init__(self, library: SharedLibrary, threads: int) -> None:
        self.threads = threads
        self.parallel_for = library.address("pool_run")
        self.address = library.create("pool_create", threads)
        on_collection(self, self._destroy, library, self.address, os.getpid())

    @staticmethod
    def _destroy(library: SharedLibrary, address: int, process: int) -> None:
        if os.getpid() == process:  # In a child, the first release's would wait for ever.
            library.functions["pool_destroy"](address)


class _Process:
    """What belongs to the process as a whole, since its cores and its forks do."""

    def __init__(self) -> None:
        self.lenders: weakref.WeakSet[Sessions] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._pool: _Pool | None = None
        host.after_fork(self._after_fork)

    def pool(self, library: SharedLibrary, threads: int) -> _Pool:
        with self._lock:
            if self._pool is None or self._pool.threads < threads:
                self._pool = _Pool(library, threads)
            return self._pool

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._pool = None
        for sessions in self.lenders:
            sessions.detach_threads()


_PROCESS = _Process()


class Sessions:
    """A program's sessions: one for each concurrent caller, or just one if it has state.

    A caller tries `take`, turns to `acquire` if that raises, and ends with `give`. The first and
    the last are methods of built-in containers, so a call from C runs no Python.
    """

    take: Callable[[], int]
    give: Callable[[int], None]

    def __init__(
        self, program: LoadedProgram, threads: int | None, lent: Threads | None = None
    ) -> None:
        """`lent` threads stand in for the shared pool."""
        self.program, self._lent_threads = program, lent
        self.asked_threads = threads
        self.threads = threads or int(program.library.functions["default_threads"]())
        self._pools: dict[int, Threads | None] = {}  # Every session, with the pool that it uses.
        self._detached: list[int] = []  # Sessions that are still to be given their threads.
        self._waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.paused: set[int] | None = set() if program.has_state else None
        """Has the thread that holds the only session, while its run waits for a signal handler."""
        if program.has_state:
            self.take, self.give = self._waiting.get_nowait, self._waiting.put
        else:
            idle: list[int] = []  # A stack, so that the warmest workspace is used again.
            self.take, self.give = idle.pop, idle.append
        on_collection(self, self._destroy, program, self._pools)
        self._detached.append(self._create())
        self.is_random = bool(program.library.functions["seed"](self._detached[0], 0))
        _PROCESS.lenders.add(self)

    @staticmethod
    def _destroy(program: LoadedProgram, sessions: dict[int, Threads | None]) -> None:
        for session in sessions:
            program.library.functions["session_destroy"](session)

    def _create(self) -> int:
        session = self.program.library.create("session_create", self.program.address, 1)
        self._pools[session] = None
        return session

    def caller(self, entry: EntryInfo) -> Caller:
        """Returns the native object that runs an entry point in these sessions."""
        library = self.program.library
        has_bfloat16_output = any(port.dtype is DType.bfloat16 for port in entry.outputs)
        # A runtime of the first release leaves uninitialized whatever a plan does not write.
        clears_outputs = self.program.is_runtime and library.is_first_release
        return Caller(
            entry.index,
            library.address("output_shapes"),
            library.address("run"),
            library.address("set_interrupt"),
            self.take,
            self.acquire,
            self.give,
            self.paused,
            error_for,
            np.ndarray,
            np.empty,
            bytes(port.mutated for port in entry.inputs),
            tuple(storage(port.dtype) for port in entry.outputs),
            not has_bfloat16_output,
            clears_outputs,
        )

    def acquire(self) -> int:
        while True:
            try:
                return self.take()
            except (IndexError, queue.Empty):
                pass
            try:
                session = self._detached.pop()
            except IndexError:
                if not self.program.has_state:
                    return self._attach_threads(self._create())
                if threading.get_ident() in (self.paused or ()):
                    raise IngotError(
                        "a signal handler cannot use a model whose call it has interrupted; "
                        "set a flag there, and act on it once the call has returned"
                    ) from None
                # The wait has a limit since the holder may fail to start its threads.
                try:
                    return self._waiting.get(timeout=1)
                except queue.Empty:
                    continue
            return self._attach_threads(session)

    def _attach_threads(self, session: int) -> int:
        if self.threads > 1:
            library = self.program.library
            try:
                pool = self._pools[session] = self._lent_threads or _PROCESS.pool(
                    library, self.threads
                )
                library.call(
                    "set_parallel_for", session, self.threads, pool.parallel_for, pool.address
                )
            except BaseException:
                self._detached.append(session)
                raise
        return session

    def detach_threads(self) -> None:
        """Takes back every session after a fork, which the pool and other callers do not survive.

        A session that was in mid-run knows it, and will ask for its state to be reset.
        """
        try:
            while True:
                self.take()
        except (IndexError, queue.Empty):
            self._detached, self._lent_threads = list(self._pools), None

    def reset(self) -> None:
        with self._one_session() as session:
            self.program.library.call("reset", session)

    def seed(self, seed: int) -> None:
        if self.is_random:
            with self._one_session() as session:
                self.program.library.functions["seed"](session, seed % 2**64)

    def save_state(self) -> bytes:
        library = self.program.library
        with self._one_session() as session:
            saved = ctypes.create_string_buffer(library.functions["state_size"](session))
            library.call("save_state", session, saved, len(saved))
        return saved.raw

    def restore_state(self, saved: bytes) -> None:
        with self._one_session() as session:
            self.program.library.call("restore_state", session, saved, len(saved))

    @contextlib.contextmanager
    def _one_session(self) -> Iterator[int]:
        session = self.acquire()
        try:
            yield session
        finally:
            self.give(session)
