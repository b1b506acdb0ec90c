"""Compiles an imported graph to C, and loads it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from ingot import in_process, torch_compat
from ingot._jit.layouts import TensorLayout
from ingot._jit.openmp import openmp_threads_for
from ingot._jit.recycling import Recycler, new_tensor
from ingot._jit.segment import RunOnPorts
from ingot.ir import sizes
from ingot.ir.primitives import concrete
from ingot.ir.program import Entry, Program
from ingot.ir.sizes import Symbol
from ingot.lower.tensors import torch_dtype
from ingot.pipeline import compile_program
from ingot.progress import silent
from ingot.runtime import operands
from ingot.runtime.sessions import Sessions
from ingot.runtime.shared_library import Tensor


class CpuExecutable:
    def __init__(
        self, entry: Entry, threads: int | None, dump: Path | None, recycler: Recycler | None
    ) -> None:
        self._recycler, self._identity = recycler, object()
        outputs = entry.graph.results[: len(entry.signature.outputs)]
        self._ports = [value.type for value in entry.graph.params + outputs]
        artifact = compile_program(Program((entry,)), dump=dump, progress=silent)
        program = in_process.load_program(artifact, {}, dump=dump)
        (signature,) = program.signatures()
        threads = threads or torch.get_num_threads()
        values = [*entry.graph.params, *(x for node in entry.graph.walk() for x in node.outputs)]
        largest = max((sizes.typical(x.type.numel) for x in values), default=0)
        openmp = openmp_threads_for(threads, largest)
        self._signature = signature
        self._caller = Sessions(program, threads, openmp).caller(signature)

    def for_sizes(self, known: Mapping[Symbol, int]) -> RunOnPorts:
        ports = (
            Tensor(None, port.dtype.value, len(port.shape), concrete(port.shape, known))
            for port in self._ports
        )
        return functools.partial(self._caller.on_tensors, b"".join(map(bytes, ports)))

    def allocating(self, known: Mapping[Symbol, int]) -> Callable[..., Sequence[torch.Tensor]]:
        types = self._ports[: len(self._signature.inputs)]
        empty = [
            torch.empty(concrete(x.shape, known), dtype=torch_dtype(x.dtype), device="meta")
            for x in types
        ]

        def as_port(tensor: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
            if tensor is None:  # It only passes a size.
                return torch.empty_like(like, device="cpu")
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            return torch_compat.same_memory(real, like.shape, like.stride(), 0).view(like.dtype)

        def run(*inputs: torch.Tensor | None) -> Sequence[torch.Tensor]:
            ports = list(map(as_port, inputs, empty))
            return operands.run(self._caller, self._signature, ports, tensors=True)

        return run

    def maker(self, position: int, dense: TensorLayout) -> Callable[[], torch.Tensor]:
        if self._recycler is None:
            return new_tensor(dense)
        return self._recycler.maker((self._identity, position), dense)
