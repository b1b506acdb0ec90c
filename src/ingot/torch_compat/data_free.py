"""Mends the formulas and shape rules of PyTorch that depend on data needlessly. All versions."""

import functools
from collections.abc import Callable, Sequence
from operator import mul
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, _meta_registrations
from torch._ops import OpOverload
from torch._subclasses.fake_impls import op_implementations_dict as fake_kernels
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv, LShift, PowByNatural, RShift

from ingot.torch_compat.facts import is_from_data
from ingot.torch_compat.operators import AUTOGRAD, COMPOSITE, aten
from ingot.torch_compat.patches import Patches

_check: Callable[..., None] = torch._check
_broadcast: Callable[..., Any] = torch.broadcast_tensors


def data_free_formulas() -> Patches:
    patch = Patches()
    for operator in (aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor):
        patch.kernel(operator, AUTOGRAD, functools.partial(_index_fill, operator))
    patch.kernel(aten.cov.default, COMPOSITE, _traced_covariance)
    patch.kernel(aten._fft_r2c.default, AUTOGRAD, _from_real)
    patch.kernel(aten._fft_c2r.default, AUTOGRAD, _to_real)
    rules = vars(_meta_registrations)
    patch.entry(rules, "_exec_fft", functools.partial(_lay_out_spectrum, rules["_exec_fft"]))
    select = aten.masked_select.default
    patch.entry(fake_kernels, select, functools.partial(_fake_select, fake_kernels[select]))
    count = aten.bincount.default
    patch.entry(fake_kernels, count, functools.partial(_fake_bincount, fake_kernels[count]))
    for shift, scale in (LShift, mul), (RShift, FloorDiv):
        patch.enter_context(mock.patch.object(shift, "eval", functools.partial(_shifted, scale)))
    return patch


def _shifted(scale: Callable[[Any, Any], Any], base: Any, count: Any) -> Any:
    """2.11, but not 2.13: a shift asks for the sign of its count."""
    if count.is_negative:
        raise ValueError("negative shift count")
    return scale(base, PowByNatural(sympy.Integer(2), count))


def _fake_bincount(original: Callable[..., Tensor], *given: Any, **keywords: Any) -> Tensor:
    """2.11, but not 2.13: the result has the dtype of the indices."""
    weights = given[3] if len(given) > 3 else keywords.get("weights")
    counts = original(*given, **keywords)
    if weights is None or statically_known_true(given[2].numel() == 0):
        return counts.new_empty(counts.shape, dtype=torch.int64)
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    return counts.new_empty(counts.shape, dtype=dtype)


def _index_fill(operator: OpOverload, x: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
    """PyTorch's gradient for the value takes the unique indices, whose number depends on data."""
    if not (torch.is_grad_enabled() and value.requires_grad and is_fake(value)):
        return operator._op_dk(AUTOGRAD, x, dim, index, value)
    _check(value.ndim == 0, lambda: "index_fill takes a value without axes")
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    is_filled = x.new_zeros(shape, dtype=torch.bool).index_fill(dim, index, True)
    target = x if operator is aten.index_fill_.int_Tensor else x.clone()
    return target.copy_(torch.where(is_filled, value, x))


def _asks_about_length(x: Tensor, length: Any) -> bool:
    """The gradient of a real Fourier transform asks whether it has more than two points."""
    return torch.is_grad_enabled() and x.requires_grad and is_from_data(length)


def _from_real(x: Tensor, dims: Sequence[int], norm: int, is_half: bool) -> Any:
    if not (is_half and _asks_about_length(x, length := x.shape[dims[-1]])):
        return aten._fft_r2c.default._op_dk(AUTOGRAD, x, dims, norm, is_half)
    spectrum = aten._fft_c2c.default(torch.complex(x, torch.zeros_like(x)), dims, norm, True)
    return spectrum.index_select(dims[-1], torch.arange(length // 2 + 1, device=x.device))


def _to_real(half: Tensor, dims: Sequence[int], norm: int, length: Any) -> Any:
    if not _asks_about_length(half, length):
        return aten._fft_c2r.default._op_dk(AUTOGRAD, half, dims, norm, length)
    at = torch.arange(length, device=half.device)
    # A frequency also stands for its mirror image, unless it is that itself.
    counts = (2 * at <= length).long() + ((at > 0) & (2 * at < length)).long()
    counts = counts[(..., *[None] * (half.ndim - 1 - dims[-1]))]
    spectrum = half.index_select(dims[-1], at * (2 * at <= length)) * counts
    return aten._fft_c2c.default(spectrum, dims, norm, False).real.clone()


def _lay_out_spectrum(
    original: Any, result: Tensor, x: Tensor, shape: Any, dims: Sequence[int], **kwargs: Any
) -> Any:
    """The shape rule gets its strides by resizing the result, which compares unrelated sizes."""
    if not any(map(is_from_data, shape)):
        return original(result, x, shape, dims, **kwargs)
    batch = sorted((at for at in range(x.ndim) if at not in dims), key=x.stride, reverse=True)
    strides, step = {}, 1
    for axis in reversed([*batch, *dims]):
        strides[axis], step = step, step * shape[axis]
    return result.as_strided_(shape, [strides[at] for at in range(x.ndim)])


def _fake_select(original: Any, mode: Any, operator: Any, x: Tensor, mask: Tensor) -> Any:
    """PyTorch bounds the result by the size of `x`, although the mask may broadcast it."""
    with mode:
        x = _broadcast(x, mask)[0]
    return original(mode, operator, x, mask)


def _require(claim: Tensor, message: str) -> None:
    aten._assert_async.msg(claim.all(), message)


def _traced_covariance(x: Tensor, **options: Any) -> Any:
    result = covariance(x, **options) if is_fake(x) else NotImplemented
    return aten.cov.default._op_dk(COMPOSITE, x, **options) if result is NotImplemented else result


def covariance(
    x: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> Any:
    """`torch.cov` of real numbers. PyTorch's reads the weights and the degrees of freedom."""
    if x.is_complex() or x.dtype is torch.bool or x.ndim > 2:
        return NotImplemented
    given = [each for each in (fweights, aweights) if each is not None]
    rows = x if x.ndim == 2 else x.reshape(1, -1)
    for each, is_real in ((fweights, False), (aweights, True)):
        if each is not None:
            _check(each.ndim <= 1 and each.is_floating_point() == is_real, lambda: "wrong weights")
            _check(each.numel() == rows.shape[1], lambda: "cov needs a weight for each column")
            _require(each >= 0, "the weights of cov cannot be negative")
    weights = functools.reduce(torch.mul, given) if given else None
    if weights is None:
        total = torch.full((), rows.shape[1], dtype=torch.int64, device=x.device)
    else:
        total = weights.sum()
        _require(total != 0, "the weights of cov add up to zero")

    def weighted(values: Tensor) -> Tensor:
        return values if weights is None else values * weights

    centred = rows - (weighted(rows).sum(1) / total).unsqueeze(1)
    is_scaled = aweights is not None and correction != 0
    lost = correction * weighted(aweights).sum() / total if is_scaled else correction
    freedom = total - lost
    return (centred @ weighted(centred).T / freedom.masked_fill(freedom <= 0, 0)).squeeze()
