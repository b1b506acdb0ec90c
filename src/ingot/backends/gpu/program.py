"""Turns a Plan into a list of launches, working out once all that is the same for every call."""

import ctypes
import hashlib
import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ingot.backends.gpu.drivers.device import Device, FaultSite
from ingot.backends.gpu.drivers.driver import Launch
from ingot.backends.gpu.printer import Source, print_grid
from ingot.backends.gpu.schedule import Launches, schedule_for_gpu
from ingot.backends.gpu.tasks import BLOCK_THREADS
from ingot.backends.loops.build_loops import operand_memory
from ingot.dump import Dump
from ingot.ir import sizes
from ingot.ir.dtypes import Array, item_size
from ingot.ir.plan import ALIGNMENT, Buffer, Call, Kernel, Plan, Space
from ingot.ir.primitives import Check, Indexed, Known

_WORD = ctypes.sizeof(ctypes.c_uint64)
_MAX_GRID_AXIS = (1 << 32) // BLOCK_THREADS - 1
"""The most blocks along one axis of a grid: HIP takes fewer than 2**32 threads along each."""


@dataclass(frozen=True)
class _Address:
    """An argument that changes from call to call."""

    base: int
    """An index into the ports, followed by the workspace and the constants."""
    offset: int = 0


@dataclass(frozen=True)
class _Planned:
    source: Source
    blocks: int
    arguments: Sequence[_Address | int]


def constant_bytes(plan: Plan) -> Array:
    """The Plan's constants, laid out as its kernels expect them."""
    block = np.zeros(sizes.typical(plan.weights.size), np.uint8)
    for buffer, offset in plan.weights.offsets.items():
        assert buffer.contents is not None
        data, start = buffer.contents.array.tobytes(), sizes.typical(offset)
        block[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return block


class SizedProgram:
    """The launches of a Plan, for given sizes. The Plan's steps must all be calls.

    `is_aligned` promises that every port is aligned to 16 bytes.
    """

    def __init__(
        self, plan: Plan, device: Device, known: Known, is_aligned: bool, dump: Dump
    ) -> None:
        (self._procedure,), (arena,) = plan.procedures, plan.arenas
        self._device, self._known, self._lock = device, known, threading.Lock()
        self._regions = {Space.ARENA: arena, Space.WEIGHTS: plan.weights}
        self.workspace_bytes = self._arena_bytes = sizes.value_at(arena.size, known)
        scheduled = {x: schedule_for_gpu(x, known, is_aligned) for x in self._procedure.kernels}
        sources = {kernel: _sources(kernel, x, known) for kernel, x in scheduled.items()}
        for source in (source for each in sources.values() for source in each):
            digest = hashlib.sha256(source.text.encode()).hexdigest()
            dump.write_file(f"{source.name}-{digest[:8]}.cu", source.text)
        calls = self._procedure.calls
        self._link(
            [x for c in calls for x in self._plan(c, scheduled[c.kernel], sources[c.kernel])]
        )

    def run(self, bases: Sequence[int], stream: int) -> None:
        """`bases` are the addresses of the ports, the workspace and the constants."""
        addresses = [bases[base] + offset for base, offset in self._addresses]
        with self._lock:  # The driver copies the arguments before it returns.
            self._words[: len(addresses)] = addresses
            self._device.driver.launch(self._launches, stream)

    def _plan(
        self, call: Call, launches: Launches, sources: Sequence[Source]
    ) -> Iterator[_Planned]:
        known, faults = self._known, self._device.faults
        memories = operand_memory(call.kernel).values()
        places = dict(zip(memories, map(self._address, call.reads + call.writes), strict=True))
        end = self._arena_bytes
        for memory, length in launches.partials.items():
            places[memory] = _Address(len(self._procedure.ports), end)
            nbytes = sizes.value_at(length, known) * item_size(memory.dtype)
            end += math.ceil(nbytes / ALIGNMENT) * ALIGNMENT
        self.workspace_bytes = max(self.workspace_bytes, end)
        fault_arguments = faults.address, faults.first_number(_sites(call))
        for grid, source in zip(launches.grids, sources, strict=True):
            operands = [places[x] for x in source.operands]
            numbers = [known[x] for x in source.sizes]
            if blocks := sizes.value_at(grid.blocks, known):
                yield _Planned(source, blocks, (*operands, *numbers, *fault_arguments))

    def _address(self, buffer: Buffer) -> _Address:
        ports = self._procedure.ports
        if buffer.space is Space.PORT:
            return _Address(ports.index(buffer))
        offset = sizes.value_at(self._regions[buffer.space].offsets[buffer], self._known)
        return _Address(len(ports) + 1 if buffer.space is Space.WEIGHTS else len(ports), offset)

    def _link(self, planned: Sequence[_Planned]) -> None:
        """Loads the kernels, and builds their arrays of arguments.

        Each distinct argument gets one word, with the addresses first so that `run` can set them in
        one assignment. A narrower parameter takes the low bytes of its word.
        """
        distinct = dict.fromkeys(x for each in planned for x in each.arguments)
        addresses = [x for x in distinct if isinstance(x, _Address)]
        numbers = [x for x in distinct if isinstance(x, int)]
        self._addresses = [(x.base, x.offset) for x in addresses]
        self._words: Any = (ctypes.c_int64 * len(distinct))(*[0] * len(addresses), *numbers)
        start = ctypes.addressof(self._words)
        order: list[Hashable] = [*addresses, *numbers]
        words = {x: start + at * _WORD for at, x in enumerate(order)}
        self._parameters = [
            (ctypes.c_void_p * len(each.arguments))(*map(words.__getitem__, each.arguments))
            for each in planned
        ]
        functions = self._device.functions([(x.source.text, x.source.name) for x in planned])
        self._launches = [
            Launch(function, _grid_of(each.blocks), (BLOCK_THREADS, 1, 1), ctypes.addressof(array))
            for each, function, array in zip(planned, functions, self._parameters, strict=True)
        ]


def _sources(kernel: Kernel, launches: Launches, known: Known) -> list[Source]:
    return [
        print_grid(
            kernel, grid, stage, known.keys(), sizes.value_at(grid.blocks, known) > _MAX_GRID_AXIS
        )
        for stage, grid in enumerate(launches.grids)
    ]


def _grid_of(blocks: int) -> tuple[int, int, int]:
    rows = math.ceil(blocks / _MAX_GRID_AXIS)
    return math.ceil(blocks / rows), rows, 1


def _sites(call: Call) -> tuple[FaultSite, ...]:
    def message(op: object) -> str:
        if isinstance(op, Indexed):
            return "index {value} is out of bounds for an axis of size {limit}, in"
        return "a check failed:" if isinstance(op, Check) else "integer division by zero, in"

    messages = (message(node.op) for node in call.kernel.fallible_nodes)
    return tuple(map(FaultSite, messages, call.site_texts))
