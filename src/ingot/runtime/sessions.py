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
from ingot.runtime.operands import trimmed
from ingot.runtime.shared_library import (
    MAX_THREADS,
    EntryInfo,
    LoadedProgram,
    SharedLibrary,
    error_for,
    on_collection,
)


def requested_threads(threads: int | None) -> int | None:
    """Returns the validated thread count from the argument or the environment, if any."""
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
        if os.getpid() == process:  # In a forked child, a first-release library would hang.
            library.functions["pool_destroy"](address)


class _Process:
    """The process-wide thread pool, and the sessions that a fork must detach from it."""

    def __init__(self) -> None:
        self.all_sessions: weakref.WeakSet[Sessions] = weakref.WeakSet()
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
        for sessions in self.all_sessions:
            sessions.detach_threads()


_PROCESS = _Process()


class Sessions:
    """A program's sessions: one for each concurrent caller, or just one if it has state.

    A caller gets a session from `take`, or from `acquire` if that raises, and returns it with
    `give`. `take` and `give` are methods of built-in containers, so calling them runs no Python.
    """

    take: Callable[[], int]
    give: Callable[[int], None]

    def __init__(
        self, program: LoadedProgram, threads: int | None, external_threads: Threads | None = None
    ) -> None:
        """`external_threads` are used in place of the shared pool."""
        self.program, self._external_threads = program, external_threads
        self.requested_threads = threads
        self.threads = threads or int(program.library.functions["default_threads"]())
        self._pools: dict[int, Threads | None] = {}  # Every session, with the pool that it uses.
        self._detached: list[int] = []  # Sessions that are still to be given their threads.
        self._waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.paused: dict[int, int | None] | None = {} if program.has_state else None
        """The thread that holds the only session while a signal handler can run in it. It maps to
        the session if the state is whole, so that the handler may save it, or else to None."""
        if program.has_state:
            self.take, self.give = self._waiting.get_nowait, self._waiting.put
        else:
            idle: list[int] = []  # A stack, so that the warmest workspace is used again.
            self.take, self.give = idle.pop, idle.append
        on_collection(self, self._destroy, program, self._pools)
        self._detached.append(self._create())
        self.is_random = bool(program.library.functions["seed"](self._detached[0], 0))
        _PROCESS.all_sessions.add(self)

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
            library.address("run_sized") if self.program.has_data_sizes else 0,
            library.address("set_interrupt"),
            self.take,
            self.acquire,
            self.give,
            self.paused,
            error_for,
            np.ndarray,
            np.empty,
            trimmed,
            bytes(port.mutated for port in entry.inputs),
            tuple(storage(port.dtype) for port in entry.outputs),
            not has_bfloat16_output,
            clears_outputs,
        )

    def acquire(self) -> int:
        """Returns an idle session. If there is none, it makes one, or with state waits for it."""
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
                # A holder that fails to start its threads puts the session in `_detached` instead.
                try:
                    return self._waiting.get(timeout=1)
                except queue.Empty:
                    continue
            return self._attach_threads(session)

    def _attach_threads(self, session: int) -> int:
        if self.threads > 1:
            library = self.program.library
            try:
                pool = self._external_threads or _PROCESS.pool(library, self.threads)
                self._pools[session] = pool
                library.call(
                    "set_parallel_for", session, self.threads, pool.parallel_for, pool.address
                )
            except BaseException:
                self._detached.append(session)
                raise
        return session

    def detach_threads(self) -> None:
        """Reclaims every session after a fork, which the pool and other callers do not survive.

        A session that was in mid-run will report that its state must be reset.
        """
        try:
            while True:
                self.take()
        except (IndexError, queue.Empty):
            self._detached, self._external_threads = list(self._pools), None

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
        paused, thread = {} if self.paused is None else self.paused, threading.get_ident()
        if held := paused.get(thread):
            yield held
            return
        session = paused[thread] = self.acquire()
        try:
            yield session
        finally:
            paused.clear()
            self.give(session)
