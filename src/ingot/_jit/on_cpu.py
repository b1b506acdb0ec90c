"""Compiles an imported graph to C, and loads it."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from ingot import in_process
from ingot._jit.layouts import TensorLayout
from ingot._jit.openmp import openmp_threads_for
from ingot._jit.recycling import Recycler, new_tensor
from ingot._jit.segment import RunOnPorts
from ingot.ir import sizes
from ingot.ir.primitives import concrete
from ingot.ir.program import Entry, Program
from ingot.ir.sizes import Symbol
from ingot.pipeline import compile_program
from ingot.progress import silent
from ingot.runtime.sessions import Sessions
from ingot.runtime.shared_library import Tensor


class CpuExecutable:
    def __init__(
        self, entry: Entry, threads: int | None, dump: Path | None, recycler: Recycler | None
    ) -> None:
        self._recycler, self._identity = recycler, object()
        self._ports = [value.type for value in entry.graph.params + entry.graph.results]
        artifact = compile_program(Program((entry,)), dump=dump, progress=silent)
        program = in_process.load_program(artifact, {}, dump=dump)
        (signature,) = program.signatures()
        threads = threads or torch.get_num_threads()
        largest = max((sizes.typical(port.numel) for port in self._ports), default=0)
        openmp = openmp_threads_for(threads, artifact.entries[0].calls, largest)
        self._run = Sessions(program, threads, openmp).caller(signature).on_tensors

    def for_sizes(self, known: Mapping[Symbol, int]) -> RunOnPorts:
        ports = (
            Tensor(None, port.dtype.value, len(port.shape), concrete(port.shape, known))
            for port in self._ports
        )
        return functools.partial(self._run, b"".join(map(bytes, ports)))

    def maker(self, position: int, dense: TensorLayout) -> Callable[[], torch.Tensor]:
        if self._recycler is None:
            return new_tensor(dense)
        return self._recycler.maker((self._identity, position), dense)
