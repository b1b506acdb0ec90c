"""Finds the size of an embedded build's workspace, which only its kernels' C can tell."""

import ctypes
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from ingot import in_process
from ingot.backends.artifact import Artifact
from ingot.errors import IngotError
from ingot.ir import sizes
from ingot.ir.convention import Convention
from ingot.ir.primitives import concrete
from ingot.ir.program import Entry, Program, general_name
from ingot.ir.sizes import Symbol
from ingot.runtime.shared_library import Tensor
from ingot.toolchain.compiler import Compiler, find_host_compiler
from ingot.toolchain.targets import Variant

_MOST_SHAPES = 100_000


def workspace_bytes(
    program: Program, artifact: Artifact, conventions: Mapping[str, Convention], board: Compiler
) -> int | None:
    """Asks a build for this machine, with the board's tiles, about each shape that a call may have.

    A smaller shape may need more scratch. Where shapes are too many, it asks about the largest,
    for a bound that is looser. None if a size has no upper end or comes from data, or if such a
    build cannot be made.
    """
    symbols = (x.symbol for entry in program.entries for x in entry.signature.bindings)
    if any(x.high >= sizes.LARGEST_SIZE for x in symbols) or artifact.has_sizes_from_data:
        return None
    if board.has_wide_vectors:
        return None
    counts = (math.prod(map(len, _ranges(entry).values())) for entry in program.entries)
    are_few = sum(counts) <= _MOST_SHAPES
    try:
        host = find_host_compiler()
        flags = (
            f"-DIG_NO_VECTORS={int(not board.has_vectors)}",
            f"-DIG_L2_BYTES={board.assumed_cache}",
            *([] if are_few else ["-DIG_SIZES_FOR_SMALLER_SHAPES"]),
        )
        target = replace(host.target, variants=(Variant(),), flags=flags)
        loaded = in_process.load_program(
            artifact, conventions, compiler=replace(host, target=target)
        )
    except IngotError:  # The user's C may be for the board alone.
        return None
    numbers, needs = {x.name: x.index for x in loaded.signatures()}, []
    for entry in program.entries:
        number, ranges = numbers[general_name(entry.signature.name)], _ranges(entry)
        for values in itertools.product(*(x if are_few else x[-1:] for x in ranges.values())):
            try:
                inputs = _inputs(entry, dict(zip(ranges, values, strict=True)))
                needs.append(loaded.workspace_size(number, inputs))
            except IngotError:  # The model does not take these sizes together.
                if not are_few:
                    return None
    return max(needs, default=None)


def _ranges(entry: Entry) -> dict[Symbol, range]:
    return {x.symbol: range(x.symbol.low, x.symbol.high + 1) for x in entry.signature.bindings}


def _inputs(entry: Entry, known: Mapping[Symbol, int]) -> "ctypes.Array[Tensor]":
    ports = entry.graph.params[: len(entry.signature.inputs)]
    tensors = (Tensor(None, x.dtype.value, x.rank, concrete(x.shape, known)) for x in ports)
    return (Tensor * len(ports))(*tensors)
