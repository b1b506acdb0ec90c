"""PyTorch's operators on quantized tensors: each is its float operator, and then a rounding."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ingot.capture.quantized import recurrent
from ingot.capture.quantized.values import (
    RANGES,
    REMEDY,
    PackedTable,
    PackedWeights,
    QuantizedValue,
)
from ingot.errors import UnsupportedError
from ingot.lower.arguments import leaves
from ingot.torch_compat.recurrence import CELLS

_VIEWS = re.compile(
    "alias|chunk|contiguous|detach|dropout|expand|flatten|getitem|narrow|permute|reshape|select"
    "|slice|split(_with_sizes)?|(un)?squeeze|t|transpose|unbind|unflatten|view"
)
_ON_THE_SAME_GRID = re.compile(
    "cat|channel_shuffle|clamp|clone|constant_pad_nd|gelu|hardtanh|max_pool.d|pad"
    "|pixel_(un)?shuffle|reflection_pad.d|relu6?|repeat|stack|threshold"
)
_AVERAGES = re.compile("(adaptive_)?avg_pool.d|interpolate|mean|upsample_.*")
_RECURRENT = re.compile(f"quantized_({'|'.join(CELLS)})(_cell_dynamic)?")
_FIXED_GRIDS = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}
"""For quint8."""


def emulate(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = function.__name__.partition(".")[0].strip("_")
    if name == "quantize_per_tensor":
        return QuantizedValue(
            *args, **{"zero" if k == "zero_point" else k: x for k, x in kwargs.items()}
        )
    if found := _RECURRENT.fullmatch(name):
        cell = CELLS[found[1]]
        return recurrent.one_step(cell, *args[:4]) if found[2] else recurrent.layers(cell, *args)
    if str(function).startswith("quantized."):
        return _layer(name, *args, **kwargs)
    source = next(
        (x for x in leaves([*args, *kwargs.values()]) if isinstance(x, QuantizedValue)), None
    )
    if source is not None and name in _PROPERTIES:
        return _PROPERTIES[name](source)
    is_in_place = kwargs.get("inplace") or re.match(r"[a-z]\w*_(\.|$)", function.__name__)
    if source is None or (is_in_place and source.is_aliased):
        raise _unknown(name)
    result = _on_grid(name, source, lambda change: _call(function, args, kwargs, change))
    if is_in_place:
        source.reals, source.scale, source.zero = result.reals, result.scale, result.zero
    return source if is_in_place else result


_PROPERTIES: Mapping[str, Callable[[QuantizedValue], Any]] = {
    "dequantize": lambda x: x.reals.clone(),
    "is_quantized": lambda x: True,
    "q_scale": lambda x: x.scale,
    "q_zero_point": lambda x: x.zero,
}


def _on_grid(
    name: str, source: QuantizedValue, call: Callable[[Callable[[Tensor], Tensor]], Any]
) -> Any:
    if name in _FIXED_GRIDS and source.dtype is torch.quint8:
        return QuantizedValue(call(Tensor.clone), *_FIXED_GRIDS[name], source.dtype)
    if _AVERAGES.fullmatch(name):
        # Means of integers are often halfway between two, and must round as they do in PyTorch.
        return source.like(call(lambda x: (x / source.scale).round()).round() * source.scale)
    if _ON_THE_SAME_GRID.fullmatch(name) and isinstance(result := call(Tensor.clone), Tensor):
        return source.like(result)
    if not _VIEWS.fullmatch(name):
        raise _unknown(name)
    result = call(lambda x: x)
    views = [source.like(x) for x in leaves([result])]
    for each in (source, *views):
        each.is_aliased = True
    return views[0] if isinstance(result, Tensor) else type(result)(views)


def _call(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    change: Callable[[Tensor], Tensor],
) -> Any:
    def real(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(real, value))
        return change(value.reals) if isinstance(value, QuantizedValue) else value

    return function(*map(real, args), **{name: real(x) for name, x in kwargs.items()})


def _layer(name: str, *args: Any, **kwargs: Any) -> Any:
    """An operator of the namespace `quantized`. Most end in the result's scale and zero point."""
    plain = name.replace("_relu", "") if name != "leaky_relu" else name
    activate = torch.relu if plain != name else Tensor.clone
    grid = [
        kwargs.pop(x)
        for x in ("output_scale", "scale", "output_zero_point", "zero_point")
        if x in kwargs
    ]
    if plain.startswith("linear_dynamic"):
        return activate(args[1].dynamic_linear(args[0], *args[2:], **kwargs))
    if plain.startswith("embedding_bag"):
        return _bags(*args)
    if plain.startswith("embedding"):
        return args[0].rows(args[1])
    if plain in ("add", "mul", "add_scalar", "mul_scalar") and type(args[1]) in (int, float):
        reals, *moved = (_plus_number if "add" in plain else _times_number)(*args)
        return QuantizedValue(activate(reals), moved[0], moved[1], args[0].dtype)
    source = args[0][0] if plain == "cat" else args[0]
    if plain in ("relu6", "max_pool1d", "max_pool2d"):
        return (
            emulate(getattr(functional, plain), args[:1], {"inplace": any(args[1:])})
            if plain == "relu6"
            else emulate(getattr(torch, plain), args, kwargs)
        )
    if plain == "dropout":
        return source
    if plain in ("elu", "celu"):
        args, grid = (args[0], *args[3:]), list(args[1:3])
    elif not grid:
        args, grid = args[:-2], list(args[-2:])
    if (
        len(grid) < 2
        or None in grid
        or not isinstance(source, QuantizedValue)
        or plain not in _LAYERS
    ):
        raise _unknown(f"quantized::{name}")
    reals = activate(_call(_LAYERS[plain], args, kwargs, lambda x: x))
    return QuantizedValue(reals, grid[0], grid[1], source.dtype)


def _convolution(rank: int) -> Callable[[Tensor, PackedWeights], Tensor]:
    def convolve(x: Tensor, packed: PackedWeights) -> Tensor:
        """PyTorch packs a convolution along one axis as one along two."""
        weight, is_transposed = packed.weight(), "output_padding" in packed.settings
        settings = {k: x[-rank:] if isinstance(x, list) else x for k, x in packed.settings.items()}
        function = getattr(functional, f"conv{'_transpose' if is_transposed else ''}{rank}d")
        result: Tensor = function(
            x, weight.squeeze(2) if weight.ndim > rank + 2 else weight, packed.bias, **settings
        )
        return result

    return convolve


def _plus_number(x: QuantizedValue, number: float) -> tuple[Tensor, Any, Any]:
    """It adds whole steps. The grid moves along, and stretches if it would no longer hold 0."""
    (low, high), scale, zero = RANGES[x.dtype], *_grid_of(x)
    steps = (number / scale).round()
    kept = (zero - steps).clamp(low, high)
    stretch = 1 + (zero - steps - kept).abs() / (high - low)
    return x.reals + (steps * scale).float(), scale * stretch, kept


def _times_number(x: QuantizedValue, number: float) -> tuple[Tensor, Any, Any]:
    scale, zero = _grid_of(x)
    if number == 0:
        return x.reals * 0, 1.0, 0
    return (
        x.reals * number,
        scale * abs(number),
        zero if number > 0 else sum(RANGES[x.dtype]) - zero,
    )


def _grid_of(x: QuantizedValue) -> tuple[Tensor, Tensor]:
    scale, zero = (torch.zeros((), dtype=torch.float64) + part for part in (x.scale, x.zero))
    return scale, zero


def _bags(table: PackedTable, indices: Tensor, offsets: Tensor | None, *rest: Any) -> Tensor:
    """It always sums, whatever the module's mode."""
    _, _, is_pruned, weights, _, includes_last = rest
    if is_pruned:
        raise _unknown("a pruned embedding_bag")
    rows = table.rows(indices)
    if offsets is None:
        return (rows if weights is None else rows * weights[..., None]).sum(1)
    places, settings = torch.arange(rows.shape[0]), {"mode": "sum", "per_sample_weights": weights}
    return functional.embedding_bag(
        places, rows, offsets.long(), include_last_offset=includes_last, **settings
    )


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


_LAYERS: Mapping[str, Callable[..., Tensor]] = {
    **{f"conv{kind}{n}d": _convolution(n) for n in (1, 2, 3) for kind in ("", "_transpose")},
    **dict.fromkeys(("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm),
    **{x: getattr(torch, x) for x in ("add", "cat", "celu", "matmul", "mul", "sigmoid", "softmax")},
    **{x: getattr(functional, x) for x in ("group_norm", "hardswish", "layer_norm")},
    "linear": lambda x, packed: packed.linear(x),
    "elu": torch.ops.aten.elu,
    "leaky_relu": lambda x, slope, _: functional.leaky_relu(x, slope),
    "instance_norm": lambda x, weight, bias, eps: functional.instance_norm(
        x, None, None, weight, bias, eps=eps
    ),
}


def _unknown(name: str) -> UnsupportedError:
    return UnsupportedError(f"Ingot cannot apply {name} to a quantized tensor here; {REMEDY}")
