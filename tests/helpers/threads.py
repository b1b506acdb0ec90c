"""Compares a source with eager on one thread and on several, where it must give the same bits."""

import math

import torch

from ingot import in_process
from ingot.pipeline import compile_program
from tests.helpers.runtimes import executed
from tests.helpers.support import Interpreted, assert_same, call, can_interpret, import_source

EXACT = {"rtol": 0, "atol": 0}
TOLERANCES = {torch.float32: {}, torch.float64: {"rtol": 1e-12, "atol": 1e-12}}
"""PyTorch's default for float64 would let a step in float32 pass."""


def noise(*shape, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator).to(dtype)


def bits(x):
    """All NaNs count as one."""
    x = torch.view_as_real(x) if x.is_complex() else x
    x = x.where(x == x, math.nan) if x.is_floating_point() else x
    return x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


class OnAnyThreads:
    """A source that returns a dict of tensors: compiled, packed for a runtime, and in NumPy."""

    def __init__(self, source, inputs, dynamic_shapes=None):
        captured = import_source(source, inputs, dynamic_shapes)
        program, conventions = captured.program, captured.conventions
        artifact = compile_program(program, dump=None, progress=lambda _: None)
        self.source, self.inputs = source, inputs
        self.models = {
            "compiled": [in_process.build_model(artifact, conventions, threads=n) for n in (1, 3)],
            "executor": [executed(program, conventions, threads=n) for n in (1, 3)],
        }
        if can_interpret(captured):
            self.models["interpreter"] = [Interpreted(captured)]

    def results(self, inputs):
        """Yields the name and the result of each back end, once its thread counts agree."""
        for name, models in self.models.items():
            first, *others = (call(model, inputs)["result"] for model in models)
            for other in others:
                differing = [key for key in first if not bits(first[key]).equal(bits(other[key]))]
                assert not differing, f"{name}: {differing} depend on the threads"
            yield name, first

    def assert_matches_eager(self, *other_inputs, **tolerances):
        for inputs in (self.inputs, *other_inputs):
            expected = call(self.source, inputs)["result"]
            for name, result in self.results(inputs):
                where = f"{name} on {[tuple(x.shape) for x in inputs]}"
                assert_same(result, expected, where, **tolerances)
