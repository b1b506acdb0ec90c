"""Mends the formulas and shape rules of PyTorch that depend on data needlessly. All versions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_impls import op_implementations_dict as fake_kernels
from torch._subclasses.fake_tensor import is_fake

from ingot.torch_compat.operators import AUTOGRAD, COMPOSITE, aten
from ingot.torch_compat.patches import Patches

_check: Callable[..., None] = torch._check
_broadcast: Callable[..., Any] = torch.broadcast_tensors


def data_free_formulas() -> Patches:
    patch = Patches()
    for operator in (aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor):
        patch.kernel(operator, AUTOGRAD, functools.partial(_index_fill, operator))
    patch.kernel(aten.cov.default, COMPOSITE, _traced_covariance)
    select = aten.masked_select.default
    patch.entry(fake_kernels, select, functools.partial(_fake_select, fake_kernels[select]))
    return patch


def _index_fill(operator: OpOverload, x: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
    """PyTorch's gradient for the value takes the unique indices, whose number depends on data."""
    if not (torch.is_grad_enabled() and value.requires_grad and is_fake(value)):
        return operator._op_dk(AUTOGRAD, x, dim, index, value)
    _check(value.ndim == 0, lambda: "index_fill takes a value without axes")
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    is_filled = x.new_zeros(shape, dtype=torch.bool).index_fill(dim, index, True)
    target = x if operator is aten.index_fill_.int_Tensor else x.clone()
    return target.copy_(torch.where(is_filled, value, x))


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
