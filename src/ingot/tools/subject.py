"""The model that `verify` or `profile` examines: its capture, its Plan, and two builds."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import torch

from ingot import in_process
from ingot.api import Request, capture_request
from ingot.calibration import with_precision
from ingot.capture.given_inputs import as_tensor
from ingot.dump import Dump
from ingot.ir.plan import Call
from ingot.ir.program import LayerChoice, Signature
from ingot.ir.sizes import Symbol
from ingot.lower.policy.public import policy_of
from ingot.pipeline import compile_plan, make_plan
from ingot.progress import silent
from ingot.runtime import Model
from ingot.runtime.model import program_of
from ingot.runtime.observer import CallObserver

Inputs: TypeAlias = Mapping[str, Sequence[Any]]
"""For some of the entry points, a tensor for each input port."""
NO_EXAMPLES = "the program was saved without example inputs; give some, as with --inputs"


class Subject:
    def __init__(self, request: Request) -> None:
        self.request = request.resolved()
        self.captured, options = capture_request(self.request, silent)
        self.options = options
        self.policy = policy_of(options.decompositions)
        dump = Dump(options.dump)
        self.choices: list[LayerChoice] = []
        program = with_precision(self.captured, options, report=self.choices.append)
        self.plan = make_plan(program, dump)
        self.artifact = compile_plan(self.plan, dump)
        self.procedures = {x.signature.name: x for x in self.plan.procedures}
        self.calls: list[Call] = [call for x in self.plan.procedures for call in x.calls]
        """The calls of all entry points, in the order in which the observer numbers them."""
        self.kernel_names = dict(zip(self.plan.kernels, self.artifact.kernels, strict=True))

    @cached_property
    def model(self) -> Model:
        return self._load(self.artifact.sources)

    @cached_property
    def observed(self) -> tuple[Model, CallObserver]:
        """A build that reports each call. It links the same compiled kernels as `model`."""
        sources = self.artifact.sources
        model = self._load({**sources, "program.c": "#define IG_OBSERVED\n" + sources["program.c"]})
        return model, CallObserver(program_of(model).library)

    def _load(self, sources: Mapping[str, str]) -> Model:
        artifact = dataclasses.replace(self.artifact, sources=sources)
        conventions = self.captured.conventions
        return in_process.build_model(artifact, conventions, threads=self.options.threads)

    def examples(self) -> Inputs:
        """The example inputs of each entry point that has some. A saved program may have none."""
        found = {name: x.examples for name, x in self.captured.exports.items()}
        return {name: list(map(as_tensor, x)) for name, x in found.items() if x is not None}


def sizes_of(signature: Signature, inputs: Sequence[torch.Tensor]) -> dict[Symbol, int]:
    """Solves for the dynamic sizes from the shapes of `inputs`."""
    return {
        x.symbol: (inputs[x.input].shape[x.axis] - x.offset) // x.scale for x in signature.bindings
    }


def by_name(known: Mapping[Symbol, int]) -> dict[str, int]:
    return {symbol.name: value for symbol, value in known.items()}
