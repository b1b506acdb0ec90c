"""The Python side of a custom class: it owns a C object, and calls operators on it."""

import ctypes
import types
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from ingot import torch_compat
from ingot.custom_ops import eager
from ingot.custom_ops.definitions import CLASSES, DefinitionSite
from ingot.custom_ops.registration import bound
from ingot.custom_ops.signature import AcceptedDtypes, CSignature, Slot
from ingot.errors import FormatError, IngotError
from ingot.ir.custom import HANDLE, Export, Instance
from ingot.lower.objects import CustomObject
from ingot.runtime.shared_library import MESSAGE_BYTES, on_collection


class _Record(ctypes.Structure):
    """The ctypes layout of an `ig_class`."""

    _fields_ = (
        ("name", c_char_p),
        ("destroy", ctypes.PYFUNCTYPE(None, c_void_p)),
        ("get_state", ctypes.PYFUNCTYPE(c_size_t, c_void_p, c_void_p, c_size_t)),
        ("set_state", ctypes.PYFUNCTYPE(c_int, c_char_p, c_size_t, c_void_p, c_void_p)),
    )


@dataclass(frozen=True)
class ClassDefinition:
    name: str
    struct: str
    site: DefinitionSite
    constructor_schema: Any
    signature: CSignature
    accepted: AcceptedDtypes
    is_constant: bool
    export: Callable[[], Export]
    export_constructor: Callable[[], Export]

    @property
    def argument_names(self) -> list[str]:
        return [slot.name for slot in self.signature.arguments]

    @cached_property
    def record(self) -> _Record:
        return _Record.from_address(eager.address_of(self.export()))

    @cached_property
    def constructor(self) -> eager.NativeFunction:
        created = Slot("", "Int", is_written=True)
        return eager.NativeFunction(self.export_constructor(), (*self.signature.arguments, created))


class Object(CustomObject):
    """Owns a C object. Constructor arguments become attributes; a tensor keeps only its shape."""

    _kind: ClassVar[ClassDefinition]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kind = self._kind
        if torch_compat.is_transforming(()):
            raise IngotError(f"a {kind.name} cannot be made in a trace; make it in __init__")
        values = bound(kind.constructor_schema, args, kwargs)
        for slot, tensor in kind.signature.tensors(values):
            kind.accepted.check(kind.name, slot, tensor.dtype)
        pairs = zip(kind.signature.arguments, values, strict=True)
        self._initialize({slot.name: _as_attribute(value) for slot, value in pairs})
        created = torch.zeros((), dtype=torch.int64, device="cpu")
        kind.constructor([*values, created])
        self._adopt(int(created))

    def _initialize(self, arguments: dict[str, Any]) -> None:
        vars(self).update(arguments)
        self._arguments, self._address = arguments, c_void_p()
        with torch_compat.outside_traces():
            self._handle = torch.frombuffer(self._address, dtype=torch.uint64).reshape(())
        on_collection(self, _destroy, self._kind.record, self._address)

    def _adopt(self, address: int | None) -> None:
        if not address:
            raise IngotError(f"the C of {self._kind.name} reported success, but gave no object")
        _destroy(self._kind.record, self._address)
        self._address.value = address

    def _state(self) -> bytes:
        get_state = self._kind.record.get_state
        state = ctypes.create_string_buffer(get_state(self._address, None, 0))
        if get_state(self._address, state, len(state)) != len(state):
            raise IngotError(f"the size of a {self._kind.name}'s state keeps changing")
        return state.raw

    def _rewind(self, state: bytes) -> None:
        created, message = c_void_p(), ctypes.create_string_buffer(MESSAGE_BYTES)
        if status := self._kind.record.set_state(state, len(state), ctypes.byref(created), message):
            raise FormatError(str(eager.failure(self._kind.name, status, message.value)))
        self._adopt(created.value)
        self._lent = state if self._kind.is_constant else None

    def _frozen(self, claim: Callable[[str], str]) -> Instance:
        address = np.zeros((), np.uint64)
        kind, state = self._kind.export(), self._state()
        return Instance(claim(repr(self)), HANDLE.dtype, address, kind=kind, state=state)

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self._kind.name, self._arguments, self._state())

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{self._kind.name}({arguments})"


def restored(name: str, arguments: dict[str, Any], state: bytes) -> Object:
    """Unpickles an object. Stored pickles name this function: see `ingot.stored_names`."""
    if name not in CLASSES:
        raise FormatError(
            f"there is no class {name}; first import the file that defines it, or pass --library"
        )
    created: Object = CLASSES[name].__new__(CLASSES[name])
    created._initialize(arguments)
    created._rewind(state)
    return created


def _destroy(record: _Record, address: c_void_p) -> None:
    if address.value:
        record.destroy(address)


def _as_attribute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_as_attribute, value))
    is_tensor = isinstance(value, torch.Tensor)
    return types.SimpleNamespace(shape=tuple(value.shape)) if is_tensor else value
