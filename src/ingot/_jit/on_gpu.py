"""Compiles an imported graph to GPU kernels, which use PyTorch's stream and allocator."""

import functools
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from ingot import torch_compat
from ingot._jit.layouts import TensorLayout
from ingot._jit.segment import RunOnPorts
from ingot.backends.gpu.coalesce import WIDEST_ACCESS
from ingot.backends.gpu.program import SizedProgram, constant_bytes
from ingot.dump import Dump
from ingot.ir.program import Entry, Program
from ingot.ir.sizes import Symbol
from ingot.lower.devices import Gpu
from ingot.pipeline import GPU, make_plan


class GpuExecutable:
    def __init__(self, entry: Entry, gpu: Gpu, device: torch.device, dump: Path | None) -> None:
        self._gpu, self._device, self._dump = gpu, device, Dump(dump)
        self._plan = make_plan(Program((entry,)), self._dump, GPU)
        with torch_compat.outside_traces():
            self._constants = torch.from_numpy(constant_bytes(self._plan)).to(device)

    def for_sizes(self, known: Mapping[Symbol, int]) -> RunOnPorts:
        @functools.cache
        def program_for(is_aligned: bool) -> SizedProgram:
            return SizedProgram(self._plan, self._gpu.device, known, is_aligned, self._dump)

        program_for(True)  # Compile the usual case now, not during a call.
        check_faults, stream = self._gpu.device.faults.check, self._gpu.current_stream
        allocate = functools.partial(torch.empty, dtype=torch.uint8, device=self._device)
        constants = self._constants.data_ptr()

        def run(ports: tuple[Any, ...]) -> None:
            check_faults()
            addresses = [0 if port is None else port.data_ptr() for port in ports]
            address_bits = functools.reduce(operator.or_, addresses, 0)
            program = program_for(address_bits % WIDEST_ACCESS == 0)
            # Freeing this early is safe: PyTorch reuses it only for later work on the same stream.
            workspace = allocate(program.workspace_bytes) if program.workspace_bytes else None
            addresses += 0 if workspace is None else workspace.data_ptr(), constants
            program.run(addresses, stream())

        return run

    def allocating(self, known: Mapping[Symbol, int]) -> NoReturn:
        raise AssertionError("a segment on a GPU has no sizes from data")

    def maker(self, position: int, dense: TensorLayout) -> Callable[[], torch.Tensor]:
        return dense.empty
