"""The general path of a call: makes tensors, arrays and numbers dense, and allocates outputs."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from ingot._native import Caller
from ingot.errors import InputError
from ingot.ir.dtypes import FLOATS, INTEGERS, Array, DType, convert, storage
from ingot.runtime.shared_library import EntryInfo, PortInfo

View: TypeAlias = tuple[int, int, tuple[int, ...]]
"""A dense tensor in memory: its address, the value of its DType, and its shape."""

BFLOAT16 = np.dtype((type("bfloat", (np.void,), {}), 2))
"""A dtype that NumPy names bfloat16 but cannot compute with, for callers without ml_dtypes."""
_STORAGE = {dtype: storage(dtype) for dtype in DType}
_NUMPY_CODES = {_STORAGE[dtype]: dtype.value for dtype in DType if dtype is not DType.bfloat16}


@cache
def _torch_codes(torch: Any) -> dict[Any, int]:
    return {getattr(torch, dtype.name): dtype.value for dtype in DType}


@cache
def _tensor_maker(torch: Any, dtype: DType) -> Callable[[tuple[int, ...]], Any]:
    return partial(torch.empty, dtype=getattr(torch, dtype.name), device=torch.device("cpu"))


def scalar_array(port: PortInfo, value: Any) -> Any:
    """Converts a Python number to an array of rank 0. Tensors and arrays pass through."""
    if not isinstance(value, numbers.Number | np.bool_):
        return value
    try:
        if isinstance(value, bool | np.bool_):
            if port.dtype is DType.bool:
                return np.array(value)
        elif isinstance(value, numbers.Integral) and port.dtype in INTEGERS:
            array = np.array(int(value), _STORAGE[port.dtype])
            if array.item() == value:  # NumPy 1 wraps around, where NumPy 2 raises.
                return array
        elif isinstance(value, numbers.Real) and port.dtype in FLOATS:
            return np.array(float(value), _STORAGE[port.dtype])
    except OverflowError:
        pass
    raise InputError(f"input '{port.name}' is {value!r}, expected a number of type {port.dtype}")


def seed_from(torch: Any, device: Any = "cpu") -> Any:
    """Draws a seed from PyTorch's generator, as a tensor of rank 0."""
    return torch.empty((), dtype=torch.int64, device=device).random_()


def as_pairs(port: PortInfo, value: Any) -> Any:
    """Views a complex tensor or array as real, with a last axis for its two parts."""
    if _is_array(value) and value.dtype.kind == "c":
        return np.asarray(value)[..., None].view(value.real.dtype)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor) and value.is_complex():
        if port.mutated and value.is_conj():
            raise _cannot_write(port, "it is a conjugate view")
        return torch.view_as_real(value.resolve_conj())
    is_typed = _is_array(value) or (torch is not None and isinstance(value, torch.Tensor))
    kind = str(value.dtype).removeprefix("torch.") if is_typed else type(value).__name__
    raise InputError(f"input '{port.name}' is {kind}, expected a complex tensor or array")


def as_complex(pairs: Any) -> Any:
    if isinstance(pairs, np.ndarray):
        wide = pairs.astype(np.promote_types(pairs.dtype, np.float32), copy=False)
        return wide.view(np.promote_types(wide.dtype, np.complex64))[..., 0]
    return sys.modules["torch"].view_as_complex(pairs)


def run(
    caller: Caller, signature: EntryInfo, values: Sequence[Any], tensors: bool
) -> tuple[Any, ...]:
    """Runs on inputs of any kind and layout. Returns tensors if `tensors`, or if given one."""
    # A caller that passes a tensor has already imported torch.
    torch: Any = sys.modules.get("torch")
    tensors = tensors and torch is not None
    views, operands, mutated = [], [], []
    for port, value in zip(signature.inputs, values, strict=True):
        if torch is not None and isinstance(value, torch.Tensor):
            tensors = True
            dense, view = _dense_tensor(torch, port, value)
        else:
            dense, view = _dense_array(port, value)
        views.append(view)
        operands.append(dense)
        if port.mutated:
            mutated.append((value, dense))
    if mutated and any(dense is not value for dense, value in zip(operands, values, strict=True)):
        _check_no_overlap(signature.inputs, values)

    ports = signature.outputs
    allocate = partial(_new_tensor, torch, ports) if tensors else partial(_new_array, ports)
    outputs = caller.on_views(tuple(views), allocate)

    for value, dense in mutated:
        if isinstance(value, np.ndarray):
            if dense is not value:
                np.copyto(value, dense)
        elif dense is not value:
            with torch.inference_mode(value.is_inference()), torch.no_grad():
                value.copy_(dense)
        elif not value.is_inference():
            torch.autograd.graph.increment_version(value)
    if tensors:
        return outputs
    return tuple(
        _from_bfloat16_bits(output, operands) if port.dtype is DType.bfloat16 else output
        for port, output in zip(ports, outputs, strict=True)
    )


def _is_array(value: Any) -> bool:
    """Whether it is a NumPy value. A masked array is refused, since its mask would be ignored."""
    return isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask")


def _wrong_dtype(port: PortInfo, dtype: object) -> InputError:
    name = str(dtype).removeprefix("torch.")
    return InputError(f"input '{port.name}' has dtype {name}, expected {port.dtype}")


def _cannot_write(port: PortInfo, reason: str) -> InputError:
    return InputError(f"the model writes to input '{port.name}', but {reason}; pass a copy")


def _repeats_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides, strict=True))


def _dense_tensor(torch: Any, port: PortInfo, value: Any) -> tuple[Any, View]:
    code = _torch_codes(torch).get(value.dtype)
    if code is None:
        raise _wrong_dtype(port, value.dtype)
    if not value.is_cpu:
        raise InputError(f"input '{port.name}' is on {value.device}; move it with .cpu()")
    if value.layout is not torch.strided or value.is_nested:
        raise InputError(f"input '{port.name}' is a sparse or nested tensor; make it dense")
    if port.mutated:
        if value.requires_grad and torch.is_grad_enabled():
            raise _cannot_write(port, "it requires a gradient")
        if _repeats_elements(value.shape, value.stride()):
            raise _cannot_write(port, "its elements share memory")
    dense = value
    try:
        if not value.is_contiguous() or value.is_neg() or value.data_ptr() % value.itemsize:
            dense = value.detach().resolve_neg().clone(memory_format=torch.contiguous_format)
        return dense, (dense.data_ptr(), code, dense.shape)
    except RuntimeError as error:
        raise InputError(f"input '{port.name}' has no data of its own: {error}") from None


def _dense_array(port: PortInfo, value: Any) -> tuple[Array, View]:
    if not _is_array(value):
        raise InputError(
            f"input '{port.name}' is of type {type(value).__name__}, "
            "expected a torch tensor or a NumPy array"
        )
    dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
    code = _NUMPY_CODES.get(dtype)
    if code is None:
        if dtype.name != "bfloat16":
            raise _wrong_dtype(port, dtype)
        code = DType.bfloat16.value
    flags = value.flags
    if port.mutated:
        if isinstance(value, np.generic) or not flags.writeable:
            raise _cannot_write(port, "it is read-only")
        if _repeats_elements(value.shape, value.strides):
            raise _cannot_write(port, "its elements share memory")
    if isinstance(value, np.ndarray) and flags.c_contiguous and flags.aligned:
        dense = value if dtype is value.dtype else value.astype(dtype)
    else:
        dense = np.array(value, dtype, order="C")
    return dense, (dense.ctypes.data, code, dense.shape)


def _check_no_overlap(ports: Sequence[PortInfo], values: Sequence[Any]) -> None:
    """Raises if a mutated input overlaps another. The library sees only the dense copies."""
    memory = [memory_of(value) for value in values]
    for index, port in enumerate(ports):
        if not port.mutated:
            continue
        for other_index, other in enumerate(ports):
            if index != other_index and np.shares_memory(memory[index], memory[other_index]):
                raise _cannot_write(port, f"it overlaps input '{other.name}'")


def memory_of(value: Any) -> Array:
    """Returns an array with the addresses of a tensor or array, for `np.shares_memory`."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not value.data_ptr():
        return np.empty(0)
    interface = {
        "version": 3,
        "data": (value.data_ptr(), True),
        "typestr": f"|V{value.itemsize}",
        "shape": tuple(value.shape),
        "strides": tuple(stride * value.itemsize for stride in value.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _new_tensor(
    torch: Any, ports: Sequence[PortInfo], index: int, shape: tuple[int, ...]
) -> tuple[Any, int]:
    tensor = _tensor_maker(torch, ports[index].dtype)(shape)
    return tensor, tensor.data_ptr()


def _new_array(ports: Sequence[PortInfo], index: int, shape: tuple[int, ...]) -> tuple[Array, int]:
    array = np.empty(shape, _STORAGE[ports[index].dtype])
    return array, array.ctypes.data


def trimmed(output: Any, shape: tuple[int, ...]) -> Any:
    """The start of an output's memory, in its true shape. It is a copy, to free the spare room."""
    if output.shape == shape:
        return output
    part = output.reshape(-1)[: math.prod(shape)].reshape(shape)
    return part.copy() if isinstance(part, np.ndarray) else part.clone()


def _from_bfloat16_bits(bits: Array, inputs: Sequence[Array]) -> Array:
    """Gives an output the inputs' bfloat16 dtype. Failing that it is float32, which is exact."""
    for given in inputs:
        if given.dtype.name == "bfloat16":
            return bits.view(given.dtype)
    return convert(bits, DType.bfloat16, DType.float32)
