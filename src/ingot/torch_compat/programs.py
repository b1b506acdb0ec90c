"""Exported programs, their dynamic shapes and their containers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._export import utils as export_utils
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _DerivedDim, _DimHint
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class DimRequest:
    """A dynamic entry of `dynamic_shapes`: an axis of size `scale * root + offset`."""

    root: str | None
    """The name of the user's `Dim`; None for `Dim.AUTO` and `Dim.DYNAMIC`."""
    low: int | None
    high: int | None
    scale: int = 1
    offset: int = 0
    optional: bool = False


def dim_request(dim: object) -> DimRequest | None:
    """Parses a `Dim`. Returns None for a static axis, and raises `TypeError` for a non-`Dim`."""
    if isinstance(dim, _DimHint):
        request = DimRequest(None, dim.min, dim.max, optional=dim.type.name == "AUTO")
        return None if dim.type.name == "STATIC" else request
    if isinstance(dim, Dim):
        root, size = (dim.root, dim.fn) if isinstance(dim, _DerivedDim) else (dim, int)
        high = root.max if isinstance(root.max, int) else None
        return DimRequest(root.__name__, root.min, high, size(1) - size(0), size(0))
    if dim is None or isinstance(dim, int):
        return None
    raise TypeError(dim)


def guards_code(program: ExportedProgram) -> list[str]:
    """Python expressions that the sizes of the inputs must satisfy."""
    return list(program._guards_code)


def load_program(file: Any) -> ExportedProgram:
    """Like `torch.export.load`, but raises the true cause of a failure, which that only logs."""
    try:
        return load_pt2(file).exported_programs["model"]
    except (RuntimeError, KeyError) as error:
        file.seek(0)
        try:
            return torch.export.load(file)  # It also reads the older format.
        except (RuntimeError, KeyError, AssertionError):
            raise error from None


def unflatten(leaves: Sequence[Any], spec: Any) -> Any:
    return pytree.tree_unflatten(leaves, spec)


def container_children(
    container: object,
) -> tuple[list[tuple[Any, Any]], Callable[..., Any]] | None:
    """For a pytree node: its keys and items, and a function that builds another from items."""
    definition = pytree.SUPPORTED_NODES.get(pytree._get_node_type(container))
    if definition is None:
        return None
    items, context = definition.flatten_fn(container)
    keys: list[Any] = list(range(len(items)))
    if definition.flatten_with_keys_fn:
        entries: list[Any] = [entry for entry, _ in definition.flatten_with_keys_fn(container)[0]]
        keys = [getattr(entry, dataclasses.fields(entry)[0].name) for entry in entries]
    elif isinstance(container, Mapping) and [*map(id, container.values())] == [*map(id, items)]:
        keys = list(container)  # It was registered without names, as diffusers' outputs are.
    return list(zip(keys, items, strict=True)), lambda new: definition.unflatten_fn(new, context)


def decomposed(program: ExportedProgram, rules: Mapping[Any, Any]) -> ExportedProgram:
    """`run_decompositions`, which also functionalizes.

    In all versions, that lists the dispatcher's operators again for each namespace. Once will do.
    """
    list_once = functools.cache(export_utils._materialize_cpp_cia_ops)
    with mock.patch.object(export_utils, "_materialize_cpp_cia_ops", list_once):
        result: ExportedProgram = program.run_decompositions(dict(rules))
    return result


register_container: Callable[..., None] = pytree._private_register_pytree_node
"""Takes a class, and the functions that flatten an instance and make it again."""
