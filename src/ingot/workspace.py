"""Finds the size of an embedded build's workspace, which only its kernels' C can tell."""

from collections.abc import Mapping
from dataclasses import replace

from ingot import in_process
from ingot.backends.artifact import Artifact
from ingot.errors import IngotError
from ingot.ir import sizes
from ingot.ir.convention import Convention
from ingot.ir.program import Program, general_name
from ingot.runtime.shared_library import Tensor
from ingot.toolchain.compiler import Compiler, find_host_compiler
from ingot.toolchain.targets import Variant


def workspace_bytes(
    program: Program, artifact: Artifact, conventions: Mapping[str, Convention], board: Compiler
) -> int | None:
    """Asks a build for this machine, with the board's tiles, at the upper end of each size's range.

    None if a size has no upper end or comes from data, or if such a build cannot be made.
    """
    symbols = (x.symbol for entry in program.entries for x in entry.signature.bindings)
    if any(x.high >= sizes.LARGEST_SIZE for x in symbols) or artifact.has_sizes_from_data:
        return None
    if board.has_wide_vectors:
        return None
    try:
        host = find_host_compiler()
        flags = (
            f"-DIG_NO_VECTORS={int(not board.has_vectors)}",
            f"-DIG_L2_BYTES={board.assumed_cache}",
        )
        target = replace(host.target, variants=(Variant(),), flags=flags)
        loaded = in_process.load_program(
            artifact, conventions, compiler=replace(host, target=target)
        )
        numbers = {x.name: x.index for x in loaded.signatures()}
        needs = []
        for entry in program.entries:
            ports = entry.graph.params[: len(entry.signature.inputs)]
            tensors = (Tensor * len(ports))()
            for tensor, port in zip(tensors, ports, strict=True):
                tensor.dtype, tensor.rank = port.dtype.value, port.rank
                tensor.shape[: port.rank] = [
                    sizes.evaluate(x, lambda s: s.high) for x in port.shape
                ]
            needs.append(
                loaded.workspace_size(numbers[general_name(entry.signature.name)], tensors)
            )
    except IngotError:  # The user's C may be for the board alone.
        return None
    return max(needs)
