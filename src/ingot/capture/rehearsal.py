"""A rehearsal is a dry run: an eager call on real tensors, whose effects are then undone."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.python.observer import Observer
from ingot.errors import UnsupportedError
from ingot.lower.arguments import leaves
from ingot.torch_compat import draws

_MOST_CALLS = 100_000
"""On made-up inputs, a loop on data may never end."""
_WITHOUT_EFFECTS = ("aten", "prim", "prims", "profiler", "torchvision")
_UNCHECKED_INDICES = re.compile(
    r"embedding_bag|ctc_loss|segment_reduce|unpool|lu_solve|lu_unpack|ldl_"
)
"""Operators that do not check their indices, so that made-up ones may crash PyTorch."""


class InconclusiveError(Exception):
    """A rehearsal would call an operator that is not safe to try, or too many."""


class Rehearsal:
    """Intercepts each operator within `undone`. A subclass may override `before` and `after`."""

    def __init__(self, observer: Observer | None = None, allows_effects: bool = False) -> None:
        """`observer` watches the Python that runs, so that its changes are undone too."""
        self.has_drawn, self._draws, self._calls = False, 0, 0
        self._observer = observer or Observer(tolerated=())
        self._allows_effects = allows_effects
        self._new: set[int] = set()
        self._saved: set[int] = set()
        self._written: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """On exit, restores all tensors that existed on entry."""
        with (
            self._observer.undoing(),
            torch_compat.intercepted(self._call),
            torch_compat.without_saved_tensor_hooks(),
        ):
            yield

    def is_untouched(self, tensor: Tensor) -> bool:
        """Whether a tensor existed before the rehearsal, and has not been written to."""
        memory = torch_compat.memory_id(tensor)
        return memory not in self._new and memory not in self._saved

    def require_no_write_to_arrays(self) -> None:
        """Refuses a write through `from_numpy`, whose result a trace treats as a copy."""
        observer = self._observer
        for place in (x for x in observer.heap.reads if x.key is np.ndarray):
            if any(torch_compat.overlaps(x, place.owner) for x in self._written.values()):
                raise UnsupportedError(
                    f"the model writes to the array {place.path} through a tensor"
                    f"{observer.line_of(place.path)}; keep only the tensor"
                )

    def after(self, operator: Any, arguments: Sequence[Any], changed: Sequence[Tensor]) -> None:
        """Called after each operator, with the tensors that it made or wrote to."""

    def before(self, operator: Any, arguments: Sequence[Any]) -> None:
        """Called before each operator."""

    def _call(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        written = torch_compat.written_arguments(operator, args, kwargs)
        if torch_compat.is_counted_early(operator):
            for tensor in written:
                self._observer.heap.undo_with(functools.partial(torch_compat.uncount_write, tensor))
        if not (self._allows_effects or (_is_safe_to_try(operator) and self._calls < _MOST_CALLS)):
            raise InconclusiveError
        if "flash_attention" in str(operator) and not all(x.numel() for x in args[:3]):
            raise InconclusiveError  # PyTorch's kernel would divide by zero.
        if "roi_" in str(operator) and not _are_regions_of(*args[:2]):
            raise InconclusiveError  # torchvision's kernels would read outside the batch.
        for tensor in written:
            if (memory := torch_compat.memory_id(tensor)) not in self._new:
                if id(tensor) not in self._written:
                    self._written[id(tensor)] = tensor
                    self._observer.heap.undo_with(torch_compat.TensorMark(tensor, False).restore)
                if memory not in self._saved:
                    self._saved.add(memory)
                    self._observer.heap.undo_with(_restorer(tensor.untyped_storage()))
        arguments = leaves([args, list(kwargs.values())])
        self.before(operator, arguments)
        result = (
            self._draw(operator, args, kwargs) if draws(operator) else operator(*args, **kwargs)
        )
        given = {torch_compat.memory_id(x) for x in arguments if isinstance(x, Tensor)}
        tensors = (x for x in leaves(result) if isinstance(x, Tensor))
        made = [x for x in tensors if torch_compat.memory_id(x) not in given]
        self._new.update(map(torch_compat.memory_id, made))
        if "empty" in operator.__name__:  # Uninitialized memory would make two runs differ.
            for tensor in made:
                tensor.zero_()
        self.after(operator, arguments, [*made, *written])
        return result

    def _draw(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs a random operator with the next of a series of seeds, and restores the generator."""
        given = leaves([args, list(kwargs.values())])
        devices = (x.device if isinstance(x, Tensor) else x for x in given)
        if any(
            isinstance(x, torch.Generator) or (isinstance(x, torch.device) and x.type != "cpu")
            for x in devices
        ):
            raise InconclusiveError
        self.has_drawn, self._draws = True, self._draws + 1
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(self._draws - 1)
            return operator(*args, **kwargs)


def _restorer(storage: torch.UntypedStorage) -> Callable[[], None]:
    copy = storage.clone()  # type: ignore[no-untyped-call]

    def restore() -> None:
        if storage.nbytes() != copy.nbytes():
            storage.resize_(copy.nbytes())
        storage.copy_(copy)

    return restore


def copied(values: Sequence[Any]) -> list[Any]:
    """Clones the tensors among `values`. A tensor that occurs twice gets one clone."""
    clones = {id(x): x.clone() for x in values if isinstance(x, Tensor)}
    return [clones.get(id(x), x) for x in values]


def _is_safe_to_try(operator: Any) -> bool:
    is_known = getattr(operator, "namespace", "") in _WITHOUT_EFFECTS
    return is_known and not _UNCHECKED_INDICES.search(str(operator))


def _are_regions_of(images: Tensor, regions: Tensor) -> bool:
    numbers = regions[..., :1]
    is_valid = (numbers >= 0) & (numbers < len(images)) & regions.isfinite()
    return bool(images.numel() and is_valid.all())


def samples_like(example: Any, shape: Sequence[int]) -> Iterator[Tensor]:
    """Yields tensors of `shape` that a model is likely to accept, the most revealing first.

    The example's own elements are the best guess, unless it has none, or only zeros.
    """
    given = torch.as_tensor(example.copy()) if not isinstance(example, Tensor) else example.detach()
    is_inexact = given.is_floating_point() or given.is_complex()
    has_values = not given.is_meta and given.numel() > 0
    if has_values and bool(given.any()) and (not is_inexact or bool(given.isfinite().all())):
        sample = given.cpu()
        for axis, size in enumerate(shape):
            if size != sample.shape[axis]:
                sample = sample.index_select(axis, torch.arange(size) % sample.shape[axis])
        yield sample.clone()
    elif is_inexact:
        noise = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0), device="cpu")
        yield noise.to(given.dtype)
    elif given.dtype is not torch.bool:
        yield torch.ones(tuple(shape), dtype=given.dtype, device="cpu")
    while True:
        yield torch.zeros(tuple(shape), dtype=given.dtype, device="cpu")


def agree(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Whether two lists of tensors and numbers are the same, but for rounding."""
    return len(found) == len(expected) and all(map(is_close, found, expected))


def is_close(found: Any, expected: Any, relative: float = 1e-3, ulps: int = 8) -> bool:
    """Compares relative to the largest element, to tell another computation from rounding."""
    if not isinstance(expected, Tensor) or not isinstance(found, Tensor):
        if type(found) is float and type(expected) is float:
            return is_close(torch.tensor(found), torch.tensor(expected))
        return type(found) is type(expected) and bool(found == expected)
    found, expected = found.detach(), expected.detach()
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(found, expected)
    tolerance = max(relative, ulps * torch.finfo(expected.dtype).eps)
    wide = torch.complex128 if expected.is_complex() else torch.float64
    found, expected = found.to(wide), expected.to(wide)
    scale = float(expected.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(found, expected, tolerance, tolerance * scale, equal_nan=True)
