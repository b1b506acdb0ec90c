"""Reads the samples of `--calibration`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ingot.cli.arrays import as_tensor, read_inputs
from ingot.errors import InputError
from ingot.ir import sizes
from ingot.ir.dtypes import Array
from ingot.ir.sizes import Shape
from ingot.options import SampleReader

if TYPE_CHECKING:
    from ingot.capture.program import Capture


@dataclass(frozen=True)
class CalibrationFiles(SampleReader):
    """Each file has an array for each input. Samples lie along its first axis."""

    files: Sequence[Path]

    def read(self, captured: "Capture") -> Iterator[dict[str, list[Any]]]:
        name = "forward" if "forward" in captured.exports else next(iter(captured.exports))
        entry = next(x for x in captured.program.entries if x.signature.name == name)
        ports = dict(zip(entry.signature.inputs, entry.graph.params, strict=False))
        for file in self.files:
            arrays = read_inputs([file], {port: x.dtype for port, x in ports.items()})
            stacks = [_stack(x, port.shape) for x, port in zip(arrays, ports.values(), strict=True)]
            if len(counts := {len(stack) for stack in stacks} - {1}) > 1:
                held = ", ".join(f"{len(x)} of {k}" for k, x in zip(ports, stacks, strict=True))
                raise InputError(f"{file} holds {held}; give as many of each input, or one")
            for number in range(counts.pop() if counts else 1):
                yield {name: [as_tensor(stack[number % len(stack)]) for stack in stacks]}


def _stack(array: Array, shape: Shape) -> Sequence[Array]:
    """Splits samples that are stacked on an axis of their own, or joined along the batch."""
    if array.ndim > len(shape):
        return [array[number, ...] for number in range(len(array))]
    if array.ndim < len(shape) or not shape:
        return [array[None] if shape and shape[0] == 1 else array]
    batch = max(1, int(sizes.evaluate(shape[0], lambda symbol: max(1, symbol.low))))
    return [array[start : start + batch] for start in range(0, len(array), batch)]
