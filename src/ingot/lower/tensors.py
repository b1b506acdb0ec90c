"""Converts PyTorch's dtypes and tensors to the IR's dtypes and weights."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.export import ExportedProgram

from ingot import torch_compat
from ingot.ir.dtypes import Array, DType
from ingot.ir.graph import Weight
from ingot.lower.lowering import RefusedError
from ingot.lower.objects import CustomObject

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise RefusedError(f"the dtype {dtype} is not supported; convert it")
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def array_of(tensor: torch.Tensor) -> Array:
    """Returns a read-only view of a tensor's memory, in the NumPy type that stores its dtype.

    A complex tensor gains a last axis for its two parts.
    """
    plain = tensor.detach().cpu().resolve_neg().resolve_conj()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    array = (plain.view(torch.uint16) if plain.dtype is torch.bfloat16 else plain).numpy()
    array.flags.writeable = False
    return array


def tensors_of(program: ExportedProgram) -> dict[str, Any]:
    """Returns parameters, buffers and constants by name. Custom objects count as constants."""
    return {**program.state_dict, **program.constants}


def identity(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tensors that view the same memory in the same way."""
    address = tensor.data_ptr() or id(tensor)
    lazy_flags = tensor.is_neg(), tensor.is_conj()
    return address, tensor.dtype, tuple(tensor.shape), tensor.stride(), *lazy_flags


class WeightTable:
    """Makes one Weight for each tensor, however many names it has, without copying its data."""

    def __init__(self) -> None:
        # Holding the tensor keeps its address from being used again.
        self._weights: dict[Hashable, tuple[Weight, object]] = {}
        self._names: set[str] = set()

    def weight(self, name: str, tensor: torch.Tensor) -> Weight:
        if tensor.layout in torch_compat.SPARSE_LAYOUTS:
            raise RefusedError(f"it is sparse; {torch_compat.SPARSE_REMEDY}")
        if tensor.layout is not torch.strided or tensor.is_meta:
            raise RefusedError("it is not a dense tensor with data; load it, or use to_dense()")
        if changes_operators(kind := type(tensor)):
            raise RefusedError(
                f"a {kind.__name__} has operators of its own; make it a plain tensor"
            )
        key = identity(tensor)
        if key not in self._weights:
            dtype = dtype_of(tensor.dtype.to_real())
            role: Any = "parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor"
            weight = Weight(claim(name, self._names), dtype, array_of(tensor), role)
            self._weights[key] = weight, tensor
        return self._weights[key][0]

    def instance(self, custom: CustomObject) -> Weight:
        if id(custom) not in self._weights:
            instance = custom._frozen(lambda name: claim(name, self._names))
            self._weights[id(custom)] = instance, custom
        return self._weights[id(custom)][0]


def changes_operators(kind: type) -> bool:
    """Whether a tensor subclass overrides operators. Export would trace it as a plain tensor."""
    own = (x for x in kind.__mro__ if x not in torch.nn.Parameter.__mro__)
    return any(vars(x).keys() & {"__torch_function__", "__torch_dispatch__"} for x in own)


def claim(name: str, taken: set[str]) -> str:
    """Makes `name` unique with a numeric suffix if needed, adds it to `taken`, and returns it."""
    free, number = name, 1
    while free in taken:
        number += 1
        free = f"{name}_{number}"
    taken.add(free)
    return free
