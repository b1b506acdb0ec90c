"""Calls a library's C on real tensors, outside any compiled model."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ingot import in_process
from ingot.custom_ops.signature import Slot
from ingot.errors import InputError
from ingot.ir.custom import Export
from ingot.ir.dtypes import MAX_RANK, storage
from ingot.lower.tensors import dtype_of
from ingot.runtime.shared_library import MESSAGE_BYTES, Tensor


class _Argument(ctypes.Structure):
    _fields_ = (("items", ctypes.c_void_p), ("count", ctypes.c_int64))


@functools.cache
def _loaded(file: str, text: str) -> ctypes.CDLL:
    """Compiles and loads a translation unit, for good: its objects may outlive any caller."""
    return in_process.load_unit(file, text)


def address_of(export: Export) -> int:
    symbol = _loaded(export.file, export.text)[f"model_ig_{export.symbol}"]
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0


class NativeFunction:
    def __init__(self, export: Export, slots: Sequence[Slot]) -> None:
        self._name, self._slots = export.name, slots
        # PYFUNCTYPE holds the GIL, so that two threads cannot use one object at once.
        on_object = any(slot.kind == "Object" for slot in slots)
        kind = ctypes.PYFUNCTYPE if on_object else ctypes.CFUNCTYPE
        self._call = kind(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(address_of(export))

    def __call__(self, values: Sequence[Any]) -> None:
        """Calls the function with a value for each slot. An output number is a tensor of rank 0."""
        arguments, keep_alive = (_Argument * len(values))(), list[Any]()
        copied: list[tuple[torch.Tensor, torch.Tensor]] = []
        for argument, slot, value in zip(arguments, self._slots, values, strict=True):
            if value is None:
                continue
            items = list(value) if slot.is_list else [value]
            if slot.kind == "Tensor":
                dense = [_dense(self._name, slot, x) for x in items]
                copied += [x for x in zip(items, dense, strict=True) if slot.is_written]
                keep_alive += [dense, (Tensor * len(dense))(*map(described, dense))]
                argument.items = ctypes.addressof(keep_alive[-1])
            elif slot.kind == "Object" or slot.is_written:
                argument.items = (value._handle if slot.kind == "Object" else value).data_ptr()
            else:
                keep_alive.append(numbers(slot, items))
                argument.items = keep_alive[-1].ctypes.data
            argument.count = len(items)
        message = ctypes.create_string_buffer(MESSAGE_BYTES)
        if status := self._call(arguments, message):
            raise failure(self._name, status, message.value)
        for given, used in copied:
            if used is not given:
                given.copy_(used)


def failure(name: str, status: int, message: bytes) -> InputError:
    prefix = f"{message.decode(errors='replace')}; " if message else ""
    return InputError(f"{prefix}status {status}, in {name}")


def _dense(name: str, slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.ndim > MAX_RANK:
        raise InputError(
            f"{name} takes '{slot.name}' as a dense tensor on the CPU, of at most {MAX_RANK} axes"
        )
    return tensor.resolve_neg().contiguous()


def described(tensor: torch.Tensor) -> Tensor:
    return Tensor(tensor.data_ptr(), dtype_of(tensor.dtype).value, tensor.ndim, tuple(tensor.shape))


def numbers(slot: Slot, items: Sequence[Any]) -> Any:
    if slot.kind == "String":
        return np.frombuffer(items[0].encode(errors="replace") + b"\0", np.uint8)
    plain = [dtype_of(x).value if isinstance(x, torch.dtype) else x for x in items]
    return np.array([*plain, 0], storage(slot.dtype))  # The 0 keeps an empty list from being NULL.
