"""An operator that is a CUDA kernel. It never fuses, so both eager and the JIT launch it here."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot.backends.gpu.drivers.driver import Launch
from ingot.backends.gpu.tasks import BLOCK_THREADS
from ingot.custom_ops import eager
from ingot.custom_ops.definitions import DefinitionSite
from ingot.custom_ops.results import ResultAllocator
from ingot.custom_ops.signature import CSignature, Slot
from ingot.errors import IngotError, InputError
from ingot.ir.dtypes import MAX_RANK
from ingot.lower.devices import gpu_among, gpu_of
from ingot.runtime.shared_library import Tensor


def parameter_type(slot: Slot) -> str:
    return "ingot_tensor" if slot.kind == "Tensor" else next(slot.c_parameters(""))[0]


def one_thread_each(tensor: torch.Tensor) -> tuple[int, int]:
    return -(-tensor.numel() // BLOCK_THREADS), BLOCK_THREADS


class GpuKernel:
    def __init__(
        self, name: str, kernel: str, signature: CSignature, text: str, site: DefinitionSite
    ) -> None:
        self.name, self._kernel = name, kernel
        self._slots = signature.arguments + signature.results
        for slot in self._slots:
            is_number = slot.kind not in ("String", "Object") and not slot.is_optional
            if slot.is_list or not (slot.kind == "Tensor" or (is_number and not slot.is_written)):
                raise IngotError("a CUDA kernel takes tensors and numbers, and gives tensors")
        if not any(slot.kind == "Tensor" and not slot.is_optional for slot in signature.arguments):
            raise IngotError("a CUDA kernel needs a tensor among its arguments, for its device")
        types = ", ".join(map(parameter_type, self._slots))
        # A kernel with other parameters would be a C++ overload, which makes `&kernel` an error.
        self._text = (
            f'#include "ingot.h"\n{site.directive}extern "C" __global__ void {kernel}({types});\n'
            f"{text}\n{site.directive}typedef decltype(&{kernel}) must_agree_with_its_schema;\n"
        )

    def launch(self, values: Sequence[Any], blocks: Any, threads: Any) -> None:
        """Launches the kernel with a value for each argument and each result."""
        device, grid, block = gpu_among(values), self._extents(blocks), self._extents(threads)
        gpu = gpu_of(device) if device else None
        assert gpu is not None
        if not math.prod(grid):
            return
        dense = [self._dense(x, device) if torch.is_tensor(x) else x for x in values]
        arguments = list(map(_argument, self._slots, dense))
        parameters = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        (function,) = gpu.device.functions([(self._text, self._kernel)])
        launch = Launch(function, grid, block, ctypes.addressof(parameters))
        gpu.device.driver.launch([launch], gpu.current_stream())
        for slot, given, used in zip(self._slots, values, dense, strict=True):
            if slot.is_written and used is not given:
                given.copy_(used)

    def _dense(self, tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
        if tensor.device != device or tensor.layout is not torch.strided or tensor.ndim > MAX_RANK:
            raise InputError(
                f"{self.name} takes dense tensors of at most {MAX_RANK} axes, all on {device}"
            )
        return tensor.resolve_neg().contiguous()

    def _extents(self, given: Any) -> tuple[int, int, int]:
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if len(listed) > 3 or not all(type(x) is int and x >= 0 for x in listed):
            raise IngotError(f"the grid of {self.name} holds {given!r}; give 1 to 3 integers")
        x, y, z = [*listed, 1, 1, 1][:3]
        return x, y, z


def _argument(slot: Slot, value: Any) -> Any:
    if slot.kind == "Tensor":
        return Tensor() if value is None else eager.described(value)
    return ctypes.create_string_buffer(eager.numbers(slot, [value]).tobytes())


class CudaFunction:
    def __init__(
        self, kernel: GpuKernel, results: ResultAllocator, grid: Callable[..., Any] | None
    ) -> None:
        self._kernel, self._results, self._grid, self.fake = kernel, results, grid, results.fake

    def run(self, *values: Any) -> list[torch.Tensor]:
        results = self._results.empty(values)
        first = next(x for x in (*results, *values) if isinstance(x, torch.Tensor))
        grid = self._grid(*values) if self._grid else one_thread_each(first)
        if not isinstance(grid, list | tuple) or len(grid) != 2:
            raise IngotError(
                f"the grid of {self._kernel.name} is {grid!r}; give the blocks and their threads"
            )
        self._kernel.launch([*values, *results], *grid)
        return results
