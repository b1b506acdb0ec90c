"""Builds a model in a lower precision, and tells which kernels it got."""

import os
import platform

import torch

from ingot import in_process
from ingot.calibration import with_precision
from ingot.dump import Dump
from ingot.ir.hot import HotOp
from ingot.ir.plan import Space
from ingot.ir.primitives import Pointwise
from ingot.ir.program import Program
from ingot.options import Options
from ingot.pipeline import CPU, compile_program, make_plan, optimized
from tests.helpers.runtimes import executed
from tests.helpers.support import Interpreted, import_source

CPU_FLAGS = ["", "-DIG_NO_VECTORS=1"]
if platform.machine() == "x86_64":
    CPU_FLAGS = ["", "-march=x86-64-v3", "-march=x86-64", "-march=x86-64 -DIG_NO_VECTORS=1"]
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        CPU_FLAGS.append("-march=x86-64-v4")


def use_flags(monkeypatch, flags):
    monkeypatch.setenv("CC", f"{os.environ['CC']} {flags}")


def error(actual, expected):
    return float((torch.as_tensor(actual) - expected).norm() / expected.norm())


class Lowered:
    """A model whose layers have their precision, so that it is calibrated only once."""

    def __init__(self, source, inputs, dynamic_shapes=None, **options):
        self.captured, self.choices = import_source(source, inputs, dynamic_shapes), []
        program = with_precision(self.captured, Options.parse(options), report=self.choices.append)
        lowered = next(x for name, x in optimized(program) if name == "expand-quantization")
        self.program = Program(lowered.entries)

    def plan(self, machine=CPU):
        return make_plan(self.program, Dump(), machine)

    @property
    def products(self):
        nodes = (node for entry in self.program.entries for node in entry.graph.walk())
        return [node.op for node in nodes if isinstance(node.op, HotOp)]

    @property
    def kinds(self):
        return [type(op).__name__ for op in self.products]

    @property
    def functions(self):
        nodes = (node for entry in self.program.entries for node in entry.graph.walk())
        return {node.op.function.name for node in nodes if isinstance(node.op, Pointwise)}

    @property
    def stored_dtypes(self):
        return {str(x.type.dtype) for x in self.plan().procedures[0].buffers(Space.ARENA)}

    def compiled(self, threads=None, machine=CPU):
        made = compile_program(self.program, dump=None, progress=lambda _: None, machine=machine)
        return in_process.build_model(made, self.captured.conventions, threads=threads)

    def executed(self):
        return executed(self.program, self.captured.conventions)

    def interpreted(self):
        reference = Interpreted(self.captured)
        reference.entries = {x.signature.name: x for x in self.program.entries}
        return reference
