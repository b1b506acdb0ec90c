"""Keeps sizes dynamic through the PyTorch functions that would fix them.

Their schemas take a plain `int`, or their shape rules need one, so a trace cannot hold a call with
a symbolic size. Such a call is decomposed as it is made, as is one that packs or pads sequences.
The decompositions must not branch on that size, which may be 0 or 1.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.lower.ops.creation import factories
from ingot.lower.ops.indexing import gathering
from ingot.lower.ops.layers import packing
from ingot.lower.ops.linalg import fourier
from ingot.lower.ops.rule_helpers import assume, sym_max

_SOME_SIZE = 256
"""Stands for a dynamic size in a choice that affects only speed."""


def _spaced(
    profile: Callable[[Tensor], Tensor], ends: tuple[Any, Any], steps: int, options: dict[str, Any]
) -> Tensor:
    """Samples `profile` evenly. Each half is measured from its own end, so that both are exact."""
    at = torch.arange(steps, dtype=torch.float64, device=options.get("device"))
    first, last = (at.new_zeros(()) + x for x in ends)
    default, is_complex = torch.get_default_dtype(), first.is_complex() or last.is_complex()
    dtype = options.get("dtype") or (default.to_complex() if is_complex else default)
    # As in eager, the ends are rounded to the result's dtype first.
    first, last = (x.to(dtype).to(torch.promote_types(dtype, at.dtype)) for x in (first, last))
    intervals = at.new_full((), steps - 1).clamp(min=1)
    step, from_first = (last - first) / intervals, (at < steps // 2) | (at == 0)
    values = torch.where(from_first, first + step * at, last - step * (intervals - at))
    return profile(values).to(dtype)


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    return _spaced(lambda x: x, (start, end), steps, options)


def _logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    return _spaced(lambda x: torch.pow(base, x), (start, end), steps, options)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    settings = window, center, normalized, onesided, length, return_complex
    return fourier.istft(input, n_fft, hop_length, win_length, *settings)


def _triangle_indices(
    triangle: Callable[[Tensor, int], Tensor], row: int, col: int, offset: int = 0, **options: Any
) -> Tensor:
    """PyTorch's formula for their number fixes the sizes. Here it is a size from data."""
    inside = triangle(torch.ones(row, col, dtype=torch.bool, device=options.get("device")), offset)
    return inside.nonzero().T.to(options.get("dtype") or torch.int64, copy=True).contiguous()


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    """PyTorch would choose a method by the number of points. Ingot has only this one."""
    result: Tensor = torch.cdist(x1, x2, p, "donot_use_mm_for_euclid_dist")
    return result


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Only the shape rule for one axis fixes the length. The one for two does not."""
    taps, steps, before, apart = map(_only, (kernel_size, stride or kernel_size, padding, dilation))
    if _covers(input, taps, before) and apart == 1:
        return input.max(-1, keepdim=True).values  # Unlike amax's, its gradient has no ties.
    if not isinstance(input.shape[-1], torch.SymInt):
        return torch.max_pool1d(input, taps, steps, before, apart, ceil_mode)
    settings = (1, taps), (1, steps), (0, before), (1, apart), ceil_mode
    return torch.max_pool2d(input.unsqueeze(-2), *settings).squeeze(-2)


def _avg_pool1d(
    input: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, *rest: Any, **more: Any
) -> Tensor:
    if _covers(input, _only(kernel_size), _only(padding)):
        return input.mean(-1, keepdim=True)
    return torch.avg_pool1d(input, kernel_size, stride, padding, *rest, **more)


def _covers(sequence: Tensor, taps: int, padding: int) -> bool:
    """Whether one window is the whole sequence, as in `max_pool1d(x, x.shape[2])`."""
    return statically_known_true(taps == sequence.shape[-1]) and padding == 0


def _only(setting: Any) -> Any:
    (value,) = setting if isinstance(setting, list | tuple) else [setting]
    return value


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    source, places = input.movedim(dim, 0), indices.movedim(dim, 0) % input.shape[dim]
    others = torch.broadcast_shapes(source.shape[1:], places.shape[1:])  # type: ignore[no-untyped-call,unused-ignore]
    source, places = (x.expand(x.shape[0], *others) for x in (source, places))
    return source.gather(0, places).movedim(0, dim)


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    """PyTorch would fix the size to count the pieces, even if their number divides it."""
    length = input.shape[dim]
    is_even = isinstance(chunks, int) and chunks > 0 and statically_known_true(length % chunks == 0)
    if not is_even or isinstance(length, int):
        return torch.chunk(input, chunks, dim)
    return torch.split_with_sizes(input, [length // chunks] * chunks, dim)


def _diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """PyTorch's result would have one element less than none, if a size from data were 0."""
    length = input.shape[dim]
    is_from_data = isinstance(length, torch.SymInt) and torch_compat.example_size(length) is None
    if not is_from_data or n < 1:
        return torch.diff(input, n, dim, prepend, append)
    pieces = [x for x in (prepend, input, append) if x is not None]
    rows = torch.cat(pieces, dim).movedim(dim, 0)
    for _ in range(n):
        places = torch.arange(sym_max(rows.shape[0] - 1, 0))
        later, earlier = rows.index_select(0, places + 1), rows.index_select(0, places)
        rows = later ^ earlier if rows.dtype is torch.bool else later - earlier
    return rows.movedim(0, dim)


def _einsum(equation: str, *operands: Tensor) -> Tensor:
    """PyTorch has `opt_einsum` order the products if that is installed, which needs plain sizes."""
    planner: Any = torch.backends.opt_einsum
    path = None
    if len(operands) > 2 and planner.enabled and planner.is_available():
        shapes = [[n if isinstance(n, int) else _SOME_SIZE for n in x.shape] for x in operands]
        with contextlib.suppress(ValueError):  # A dynamic size has to equal a static one.
            steps, _ = planner.get_opt_einsum().contract_path(
                equation, *shapes, shapes=True, optimize=planner.strategy
            )
            path = [at for step in steps for at in step]
    result: Tensor = torch.ops.aten.einsum.default(equation, operands, path=path)
    return result


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    if isinstance(num_classes, int) and num_classes != -1:
        result: Tensor = functional.one_hot(tensor, num_classes)
        return result
    count = (tensor.max() + 1).item() if isinstance(num_classes, int) else num_classes
    assume(count >= 1, "one_hot needs a class")
    return gathering.one_hot(tensor, count)  # type: ignore[arg-type]


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """PyTorch keeps sizes dynamic only through `tensor`, which is the same for numbers."""
    return torch.tensor(data, dtype=dtype, device=device)


_TAKE_SIZES: dict[Any, Callable[..., Tensor]] = {
    torch.linspace: _linspace,
    torch.logspace: _logspace,
    torch.istft: _istft,
    torch.fft.fftfreq: factories.fftfreq,
    torch.fft.rfftfreq: factories.rfftfreq,
    torch.tril_indices: functools.partial(_triangle_indices, torch.tril),
    torch.triu_indices: functools.partial(_triangle_indices, torch.triu),
    torch.avg_pool1d: _avg_pool1d,
    torch.bartlett_window: factories.bartlett_window,
    torch.blackman_window: factories.blackman_window,
    torch.hamming_window: factories.hamming_window,
    torch.hann_window: factories.hann_window,
    torch.kaiser_window: factories.kaiser_window,
}
_COUNTS: dict[Any, tuple[int, str]] = {
    **dict.fromkeys((torch.linspace, torch.logspace), (2, "steps")),
    **dict.fromkeys((torch.fft.fftfreq, torch.fft.rfftfreq), (0, "n")),
    **{x: (0, "window_length") for x in _TAKE_SIZES if x.__name__.endswith("_window")},
}
"""The position and name of the argument that gives the result's length, and may be a tensor."""
_FIX_OPERANDS: dict[Any, Callable[..., Tensor]] = {
    torch.cdist: _cdist,
    torch.chunk: _chunk,
    Tensor.chunk: _chunk,
    torch.diff: _diff,
    Tensor.diff: _diff,
    torch.einsum: _einsum,
    torch.max_pool1d: _max_pool1d,
    functional.max_pool1d: _max_pool1d,
    torch.take_along_dim: _take_along_dim,
    Tensor.take_along_dim: _take_along_dim,
}


class KeepingSizes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._packed, self._undo = packing.PackedBatches(), contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._undo.enter_context(torch_compat.any_packed_batch())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *failure: Any) -> None:
        with self._undo:
            super().__exit__(*failure)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        is_plain = kwargs.get("out") is None and not kwargs.get("requires_grad")
        if func in _COUNTS:
            args, kwargs = _with_plain_count(*_COUNTS[func], args, kwargs)
            given = (*args, *kwargs.values())
        if func in _TAKE_SIZES and is_plain and _has_symbols(given):
            return _TAKE_SIZES[func](*args, **kwargs)
        if func in _FIX_OPERANDS and is_plain and _has_symbols(_sizes(given)):
            return _FIX_OPERANDS[func](*args, **kwargs)
        if func is functional.one_hot:
            return _one_hot(*args, **kwargs)
        if func in torch_compat.PACKS:
            return self._packed.pack(*args, **kwargs)
        if func in torch_compat.PADS_PACKED:
            return self._packed.pad(*args, **kwargs)
        if func in torch_compat.PADS_LIST and args and _has_symbols(_sizes(args[0])):
            return packing.pad_sequence(*args, **kwargs)
        if func is torch.as_tensor and args and _holds_symbols(args[0]):
            return _as_tensor(*args, **kwargs)
        if func is torch.zeros:  # A recurrent layer makes its first state so.
            args = tuple(map(self._packed.as_size, args))
        result = func(*args, **kwargs)
        if func in (Tensor.__getitem__, torch.ops.aten.select.int):
            self._packed.note_selection(result, *args)
        return result


def _with_plain_count(
    position: int, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    count = args[position] if position < len(args) else kwargs.get(name)
    if not isinstance(count, Tensor):
        return args, kwargs
    number = count.item()
    assume(number >= 0, f"{name} cannot be negative")
    if name in kwargs:
        return args, {**kwargs, name: number}
    return (*args[:position], number, *args[position + 1 :]), kwargs


def _holds_symbols(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(x, torch.SymInt | torch.SymFloat) for x in items)


def _sizes(values: Iterable[object]) -> Iterator[int]:
    return (size for x in values if isinstance(x, Tensor) for size in x.shape)


def _has_symbols(values: Iterable[object]) -> bool:
    return any(isinstance(x, torch.SymInt) for x in values)
