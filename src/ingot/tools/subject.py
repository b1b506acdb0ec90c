"""The model that `verify` or `profile` examines: its capture, its Plan, and two builds."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch

from ingot import in_process
from ingot.api import Request
from ingot.capture.program import ONLY_ENTRY, capture
from ingot.dump import Dump
from ingot.errors import IngotError, InputError
from ingot.ir.plan import Call
from ingot.ir.program import Signature
from ingot.ir.sizes import Symbol
from ingot.lower.policy.public import policy_of
from ingot.pipeline import compile_plan, make_plan
from ingot.runtime import Model, trees
from ingot.runtime.model import program_of
from ingot.runtime.observer import CallObserver

Inputs: TypeAlias = Mapping[str, Sequence[Any]]
"""For some of the entry points, a tensor for each input port."""
NO_EXAMPLES = "the program was saved without example inputs; give some, as with --inputs"


class Subject:
    def __init__(self, request: Request) -> None:
        source, examples, dynamic_shapes, options = request
        self.options, self._has_entries = options, isinstance(source, Mapping)
        self.policy = policy_of(options.decompositions)
        self.captured = capture(
            source, examples, dynamic_shapes, self.policy, differentiated=options.gradients
        )
        if not options.gradients:
            self.captured.warn_of_training()
        dump = Dump(options.dump)
        self.plan = make_plan(options.applied(self.captured.program), dump)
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
        return {name: list(map(_as_input, x)) for name, x in found.items() if x is not None}

    def flattened(self, given: Any) -> Inputs:
        """Converts inputs from the form of `example_inputs` to a tensor for each port."""
        entries = self.captured.exports
        if not self._has_entries:
            given = {ONLY_ENTRY: given}
        elif not isinstance(given, Mapping) or not set(given) <= set(entries):
            raise IngotError(f"inputs must be dicts by entry point: {', '.join(entries)}")
        flat = {}
        for name, inputs in given.items():
            convention = self.captured.conventions[name]
            if isinstance(inputs, Mapping):
                leaves = trees.flatten_arguments(convention, (), inputs)
            else:
                args = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
                leaves = trees.flatten_arguments(convention, args, {})
            flat[name] = list(map(_as_input, leaves))
        return flat


def _as_input(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise InputError(f"an input is a {type(value).__name__}, expected a tensor or an array")
    if isinstance(value, torch.Tensor):
        return value.detach()
    try:
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    except TypeError:
        raise InputError(f"an input is an array of {value.dtype}, expected numbers") from None


def sizes_of(signature: Signature, inputs: Sequence[torch.Tensor]) -> dict[Symbol, int]:
    """Solves for the dynamic sizes from the shapes of `inputs`."""
    return {
        x.symbol: (inputs[x.input].shape[x.axis] - x.offset) // x.scale for x in signature.bindings
    }


def by_name(known: Mapping[Symbol, int]) -> dict[str, int]:
    return {symbol.name: value for symbol, value in known.items()}
