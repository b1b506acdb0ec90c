"""Runs an entry point on flat lists: through the extension, or ctypes where it was not built."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ingot.ir.dtypes import MAX_RANK, DType, storage
from ingot.runtime.sessions import Sessions
from ingot.runtime.shared_library import EntryInfo, Tensor, error_for

View: TypeAlias = tuple[int, int, tuple[int, ...]]
"""A dense tensor in memory: its address, the value of its DType, and its shape."""

Allocate: TypeAlias = Callable[[int, tuple[int, ...]], tuple[Any, int]]
"""Makes the output with this number and shape, and returns it with its address."""

_ShouldStop = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


class Caller(NamedTuple):
    on_arrays: Callable[[tuple[Any, ...]], tuple[Any, ...] | None]
    """The short cut for dense NumPy arrays. For anything else it does nothing and gives None."""
    on_views: Callable[[tuple[View, ...], Allocate], tuple[Any, ...]]
    on_tensors: Callable[[bytes, tuple[Any, ...]], None]
    """Takes `describe_ports`, and a torch tensor or None for each port. It trusts that they fit."""


def describe_ports(ports: Sequence[tuple[DType, tuple[int, ...]]]) -> bytes:
    """The inputs and then the outputs as the C interface takes them, but for their data."""
    return b"".join(bytes(Tensor(None, dtype.value, len(shape), shape)) for dtype, shape in ports)


def find_extension() -> ModuleType | None:
    try:
        return import_module("ingot.runtime._call")
    except ImportError:
        return None


def caller_for(sessions: Sessions, signature: EntryInfo) -> Caller:
    if not (sessions.program.is_runtime and sessions.program.library.is_first_release):
        return _bind(sessions, signature, np.empty)
    # Such a runtime leaves as it was whatever a plan does not write.
    caller = _bind(sessions, signature, np.zeros)
    return caller._replace(on_views=partial(_run_on_zeros, signature, caller))


def _run_on_zeros(
    signature: EntryInfo, caller: Caller, views: tuple[View, ...], allocate: Allocate
) -> tuple[Any, ...]:
    def zeros(index: int, shape: tuple[int, ...]) -> tuple[Any, int]:
        output, address = allocate(index, shape)
        if count := math.prod(shape):
            ctypes.memset(address, 0, count * storage(signature.outputs[index].dtype).itemsize)
        return output, address

    return caller.on_views(views, zeros)


def _bind(sessions: Sessions, signature: EntryInfo, new_array: Callable[..., Any]) -> Caller:
    extension = find_extension()
    if extension is None:
        on_views = partial(_run_with_ctypes, sessions, signature)
        return Caller(_decline, on_views, partial(_run_on_tensors, sessions, signature))
    library = sessions.program.library
    on_arrays, on_views, on_tensors = extension.bind(
        (
            signature.index,
            library.address("output_shapes"),
            library.address("run"),
            library.address("set_interrupt"),
            sessions.take,
            sessions.acquire,
            sessions.give,
            sessions.paused,
            error_for,
            np.ndarray,
            new_array,
            bytes(port.mutated for port in signature.inputs),
            tuple(storage(port.dtype) for port in signature.outputs),
        )
    )
    if any(port.dtype is DType.bfloat16 for port in signature.outputs):
        on_arrays = _decline
    return Caller(on_arrays, on_views, on_tensors)


def shortcut(
    arity: int, caller: Caller, result: Callable[..., Any], general: Callable[..., Any]
) -> Callable[..., Any]:
    """The same as `general`, but `arity` dense arrays give `result(outputs)` with no Python run."""
    extension = find_extension()
    if extension is None:
        return general
    fast: Callable[..., Any] = extension.shortcut(arity, caller.on_arrays, result, general)
    return fast


def _decline(_arrays: tuple[Any, ...]) -> None:
    return None


def _run_interruptibly(sessions: Sessions, session: int, arguments: tuple[Any, ...]) -> None:
    """Python runs its signal handlers whenever the library calls back into it."""
    library, raised = sessions.program.library, list[BaseException]()
    paused = set() if sessions.paused is None else sessions.paused

    # A handler may raise as soon as Python is entered. Only a generator is then within its `try`.
    def answers() -> Iterator[bool]:
        try:
            while True:
                yield False
        except GeneratorExit:
            raise
        except BaseException as error:
            raised.append(error)
        yield True

    next(answer := answers())
    should_stop = _ShouldStop(partial(next, answer))
    if "set_interrupt" in library.functions:
        library.call("set_interrupt", session, should_stop, None)
    try:
        paused.add(threading.get_ident())
        library.call("run", session, *arguments)
    finally:
        paused.clear()
        if raised:
            raise raised.pop() from None


def _run_on_tensors(
    sessions: Sessions, signature: EntryInfo, description: bytes, tensors: tuple[Any, ...]
) -> None:
    ports, count = (Tensor * len(tensors)).from_buffer_copy(description), len(signature.inputs)
    for port, tensor in zip(ports, tensors, strict=True):
        port.data = None if tensor is None else tensor.data_ptr()
    outputs = ctypes.addressof(ports) + count * ctypes.sizeof(Tensor)
    session = sessions.acquire()
    try:
        arguments = signature.index, ports, count, outputs, len(signature.outputs)
        _run_interruptibly(sessions, session, arguments)
    finally:
        sessions.give(session)


def _run_with_ctypes(
    sessions: Sessions, signature: EntryInfo, views: tuple[View, ...], allocate: Allocate
) -> tuple[Any, ...]:
    inputs, outputs = (Tensor * len(views))(), (Tensor * len(signature.outputs))()
    for tensor, (address, dtype, shape) in zip(inputs, views, strict=True):
        tensor.data, tensor.dtype, tensor.rank = address, dtype, len(shape)
        tensor.shape[: min(len(shape), MAX_RANK)] = shape[:MAX_RANK]
    library = sessions.program.library
    arguments = (signature.index, inputs, len(inputs), outputs, len(outputs))
    results = []
    session = sessions.acquire()
    try:
        library.call("output_shapes", session, *arguments)
        for index, tensor in enumerate(outputs):
            result, tensor.data = allocate(index, tuple(tensor.shape[: tensor.rank]))
            results.append(result)
        _run_interruptibly(sessions, session, arguments)
    finally:
        sessions.give(session)
    return tuple(results)
