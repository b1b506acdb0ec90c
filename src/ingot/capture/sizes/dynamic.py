"""Parses `dynamic_shapes`, and widens the example axes that export would take for static."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.export import Dim

from ingot import torch_compat
from ingot.capture import structure
from ingot.capture.interface import Arguments
from ingot.capture.structure import Path
from ingot.errors import IngotError
from ingot.ir.convention import storable_key
from ingot.torch_compat import DimRequest

Axis: TypeAlias = tuple[int, int]
"""An input port, and one of its axes."""
Dims: TypeAlias = dict[Axis, Any]


@dataclass(frozen=True)
class AxisRanges:
    """Dynamic shapes as the command line gives them: a range for a port's name and an axis."""

    ranges: Mapping[tuple[str, int], tuple[int, int | None]]
    is_shared: bool = False
    """Whether it applies to several entry points or models, so that each may lack a port."""

    def require_among(self, ports: Collection[str]) -> None:
        for name, _ in self.ranges:
            if name not in ports:
                raise IngotError(f"the model has no input '{name}'; it has {', '.join(ports)}")


def read_dims(dynamic_shapes: Any, arguments: Arguments, groups: Mapping[str, Any]) -> Dims:
    """The `Dim` of each axis that is to be dynamic."""
    if isinstance(dynamic_shapes, AxisRanges):
        return _from_ranges(dynamic_shapes, arguments)
    if dynamic_shapes is None:
        return {}
    found: dict[Path, Any] = {}
    for name, spec in _by_argument(dynamic_shapes, arguments, groups).items():
        _match(arguments.values[name], spec, (name,), found)
    dims: Dims = {}
    for port, (path, tensor) in enumerate(zip(arguments.paths, arguments.tensors, strict=True)):
        for axis, dim in _axes(found.get(path), path, tensor.ndim).items():
            try:
                request = torch_compat.dim_request(dim)
            except TypeError:
                raise _mismatch(path, f"has {dim!r} in place of a torch.export.Dim") from None
            if request:
                dims[port, axis] = dim
    return dims


def requests(dims: Dims) -> dict[Axis, DimRequest]:
    return {axis: found for axis, dim in dims.items() if (found := torch_compat.dim_request(dim))}


def widened_sizes(arguments: Arguments, dims: Dims) -> dict[Axis, int]:
    """Larger example sizes for the dynamic axes of size 0 or 1, which export would make static."""
    roots: dict[str | Axis, int] = {}
    asked = requests(dims)
    for (port, axis), request in asked.items():
        size = arguments.tensors[port].shape[axis]
        root, rest = divmod(size - request.offset, request.scale)
        above = request.high is not None and root > request.high
        agrees = roots.setdefault(request.root or (port, axis), root) == root
        if rest or above or root < (request.low or 0) or not agrees:
            raise IngotError(
                f"axis {axis} of the example for '{arguments.ports[port]}' has size {size}, which "
                f"does not fit its dynamic size {_describe(request)}; change either"
            )
    chosen: dict[str | Axis, int] = {}
    for at, request in asked.items():
        key = request.root or at
        if min(roots[key], request.scale * roots[key] + request.offset) < 2:
            chosen.setdefault(key, _widened_root(request, {*roots.values(), *chosen.values()}))
    return {
        at: request.scale * chosen[request.root or at] + request.offset
        for at, request in asked.items()
        if (request.root or at) in chosen
    }


def placeholder_like(example: Any, sizes: Mapping[int, int], dynamic: bool) -> torch.Tensor:
    """An uninitialized tensor with the layout of `example`, but for the given `sizes`."""
    if isinstance(example, np.ndarray):
        if not isinstance(dtype := getattr(torch, example.dtype.name, None), torch.dtype):
            raise IngotError(
                f"an example input has dtype {example.dtype}, which PyTorch lacks; "
                "convert it, as with astype('float32')"
            )
        example = torch.empty(example.shape, dtype=dtype)
    if sizes:
        shape = [sizes.get(axis, size) for axis, size in enumerate(example.shape)]
        return torch.empty(shape, dtype=example.dtype, device="cpu")
    if dynamic or not example.numel():
        return torch.empty_like(example, device="cpu")
    length = example.untyped_storage().nbytes() // example.element_size()
    memory = torch.empty(length, dtype=example.dtype, device="cpu")
    return memory.as_strided(example.shape, example.stride(), example.storage_offset()).detach()


def _widened_root(request: DimRequest, taken: set[int]) -> int:
    """A root size that makes the axis at least 2. Named roots differ, or export equates them."""
    least = max(2, -((request.offset - 2) // request.scale))
    free = next(size for size in itertools.count(least) if size not in taken)
    return free if request.root and (request.high is None or free <= request.high) else least


def _describe(request: DimRequest) -> str:
    text = request.root or ""
    if (request.scale, request.offset) != (1, 0):
        text = f"{request.scale} * {text} + {request.offset}"
    return f"{text} ({request.low or 0}..{'' if request.high is None else request.high})".strip()


def _from_ranges(given: AxisRanges, arguments: Arguments) -> Dims:
    dims: Dims = {}
    ports = arguments.ports
    if not given.is_shared:
        given.require_among(ports)
    for (name, axis), (low, high) in given.ranges.items():
        if name not in ports:
            continue
        port = ports.index(name)
        dim = Dim.DYNAMIC(min=low, max=high)
        (position,) = _axes({axis: dim}, (name,), arguments.tensors[port].ndim)
        dims[port, position] = dim
    return dims


def _by_argument(spec: Any, arguments: Arguments, groups: Mapping[str, Any]) -> dict[str, Any]:
    """Keys a spec by argument. Entries for `*args` and `**kwargs` may be nested or flat."""
    names = list(arguments.values)
    if isinstance(spec, list | tuple):
        owners = {member: name for name, members in groups.items() for member in members}
        declared = list(dict.fromkeys(owners.get(name, name) for name in names))
        nested = len(spec) == len(declared) and all(
            _fits_group(part, groups[name])
            for name, part in zip(declared, spec, strict=True)
            if name in groups
        )
        if not nested and len(spec) != len(names):
            raise IngotError(f"dynamic_shapes has {len(spec)} entries for {len(names)} inputs")
        spec = dict(zip(declared if nested else names, spec, strict=True))
    if not isinstance(spec, Mapping):
        raise IngotError("dynamic_shapes must be a dict by input name, or a tuple")
    flat: dict[str, Any] = {}
    for name, part in spec.items():
        if name in names:
            flat[name] = part
        elif name in groups and _fits_group(part, groups[name]):
            by_name = isinstance(part, Mapping) or part is None
            flat.update(part or {} if by_name else zip(groups[name], part, strict=True))
        else:
            hint = ""
            if names and isinstance(name, int):
                hint = f"; put the axes under one, as in {{{names[0]!r}: {{{name}: ...}}}}"
            raise IngotError(
                f"dynamic_shapes names {name!r}; the inputs are {', '.join(names)}{hint}"
            )
    return flat


def _fits_group(spec: Any, members: Sequence[str] | Mapping[str, str]) -> bool:
    if isinstance(members, Mapping):
        return spec is None or (isinstance(spec, Mapping) and set(spec) <= set(members))
    if isinstance(spec, list | tuple) and len(spec) == len(members):
        return all(part is None or isinstance(part, list | tuple | Mapping) for part in spec)
    return spec is None


def _match(value: Any, spec: Any, path: Path, found: dict[Path, Any]) -> None:
    if spec is None:
        return
    if isinstance(value, torch.Tensor | np.ndarray):
        found[path] = spec
        return
    inner = structure.children(value)
    if inner is None:
        raise _mismatch(path, "is not a tensor; to let a number vary, pass it as a tensor")
    items = dict(inner[0])
    if isinstance(spec, list | tuple) and len(spec) == len(items):
        spec = dict(zip(items, spec, strict=True))
    if not isinstance(spec, Mapping) or not set(spec) <= set(items):
        raise _mismatch(path, "is nested in another way than the input")
    for key, part in spec.items():
        _match(items[key], part, (*path, storable_key(key)), found)


def _axes(spec: Any, path: Path, rank: int) -> dict[int, Any]:
    if isinstance(spec, list | tuple) and len(spec) == rank:
        return dict(enumerate(spec))
    if spec is not None and not isinstance(spec, Mapping):
        raise _mismatch(path, f"needs a dict by axis, or a tuple of {rank} entries")
    for axis in spec or {}:
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise _mismatch(path, f"names the axis {axis!r} of a tensor of rank {rank}")
    return {axis % rank: dim for axis, dim in (spec or {}).items()}


def _mismatch(path: Path, problem: str) -> IngotError:
    return IngotError(f"the dynamic shape for {structure.format_path(path)} {problem}")
