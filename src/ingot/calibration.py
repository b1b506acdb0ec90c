"""Gives a captured model its precision, and runs the user's samples for the passes that ask."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from ingot import in_process
from ingot.capture.program import Capture
from ingot.errors import IngotError, InputError
from ingot.ir import convention
from ingot.ir.dtypes import Array
from ingot.ir.graph import Graph, Value
from ingot.ir.program import Entry, LayerChoice, Precision, Program
from ingot.options import CallSequence, Options, SampleReader
from ingot.pipeline import compile_program
from ingot.progress import Progress, silent
from ingot.runtime.model import entries_of
from ingot.toolchain.compiler import find_host_compiler


def with_precision(
    captured: Capture,
    options: Options,
    progress: Progress = silent,
    report: Callable[[LayerChoice], None] = lambda choice: None,
    is_native: bool = True,
) -> Program:
    """Unless the build `is_native`, `CC` may not be able to build what runs the samples."""
    given = options.calibration
    samples = (
        None if given is None else _Samples(captured, given, options.threads, progress, is_native)
    )
    decodes = captured.program.precision.decodes
    precision = Precision(options.precision, options.keep_float32, samples, report, decodes)
    return dataclasses.replace(captured.program, precision=precision)


@dataclasses.dataclass(frozen=True)
class _Samples:
    captured: Capture
    given: Iterable[Any] | SampleReader
    threads: int | None
    progress: Progress
    is_native: bool

    def observe(self, program: Program, values: Set[Value]) -> Iterator[tuple[Value, Array]]:
        """Builds the model in float32, with those values as further outputs.

        State carries on from sample to sample, as in a stream, and starts again when it is full.
        """
        probes = {
            x.signature.name: _Probe.of(x, at, values) for at, x in enumerate(program.entries)
        }
        entries = tuple(probe.entry for probe in probes.values())
        self.progress("Building the model for calibration")
        model = in_process.build_model(
            compile_program(Program(entries), dump=None, progress=silent),
            {x.signature.name: _flat_convention(x) for x in entries},
            threads=self.threads,
            compiler=None if self.is_native else find_host_compiler(),
        )
        for number, name, inputs in self._calls():
            self.progress(f"Calibrating on sample {number + 1}")
            probe = probes[self.captured.serving(name, [x.shape for x in inputs])]
            run = entries_of(model)[probe.entry.signature.name].run
            try:
                try:
                    outputs = run([x.clone() for x in inputs])
                except InputError:
                    model.reset()
                    outputs = run([x.clone() for x in inputs])
            except InputError as error:
                raise InputError(f"calibration sample {number} does not fit: {error}") from None
            watched = outputs[len(outputs) - len(probe.values) :]
            yield from zip(probe.values, map(np.asarray, watched), strict=True)

    def _calls(self) -> Iterator[tuple[int, str, Sequence[Any]]]:
        """Yields each sample's number, with each entry point that it calls and the inputs."""
        has_elements = False
        ports = {x.signature.name: x.signature.inputs for x in self.captured.program.entries}
        for number, calls in enumerate(self._flattened()):
            for name, inputs in calls:
                for port, tensor in zip(ports[name], inputs, strict=True):
                    has_elements |= tensor.numel() > 0
                    if not bool(tensor.isfinite().all()):
                        raise InputError(
                            f"calibration sample {number} has a NaN or an infinity in '{port}', "
                            "which would spoil every range; leave that sample out"
                        )
                yield number, name, inputs
        if not has_elements:
            raise InputError(
                "calibration is empty; give some typical inputs, in a list if they come from an "
                "iterator that is already used up"
            )

    def _flattened(self) -> Iterator[Iterable[tuple[str, Sequence[Any]]]]:
        if isinstance(self.given, SampleReader):
            yield from (sample.items() for sample in self.given.read(self.captured))
            return
        for number, sample in enumerate(self.given):
            try:
                parts = sample if isinstance(sample, CallSequence) else [sample]
                yield [call for x in parts for call in self.captured.flattened(x).items()]
            except (IngotError, TypeError) as error:
                raise InputError(
                    f"calibration sample {number} does not fit: {error}; "
                    "give each sample as example_inputs is given, without labels"
                ) from None


@dataclasses.dataclass(frozen=True)
class _Probe:
    entry: Entry
    values: tuple[Value, ...]
    """Its last outputs."""

    @staticmethod
    def of(entry: Entry, number: int, wanted: Set[Value]) -> "_Probe":
        graph, signature = entry.graph, entry.signature
        own = (*graph.params, *(x for node in graph.nodes for x in node.outputs))
        values, count = tuple(x for x in own if x in wanted), len(signature.outputs)
        results = (*graph.results[:count], *values, *graph.results[count:])
        outputs = tuple(f"output{at}" for at in range(count + len(values)))
        renamed = dataclasses.replace(signature, name=f"entry{number}", outputs=outputs)
        return _Probe(Entry(renamed, Graph(graph.params, graph.nodes, results)), values)


def _flat_convention(entry: Entry) -> convention.Convention:
    inputs, outputs = entry.signature.inputs, entry.signature.outputs
    parameters = tuple((name, convention.Leaf()) for name in inputs)
    result = convention.Sequence((convention.Leaf(),) * len(outputs))
    return convention.Convention(parameters, len(inputs), result)
