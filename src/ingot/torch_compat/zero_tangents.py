"""Arithmetic on the zeros that forward-mode autograd gives as missing tangents. All versions.

PyTorch's kernels for those fix dynamic sizes, and mix in the meta device. Ordinary zeros will not
do, since these stay zero when they are multiplied by an infinity.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as PromotionKind
from torch._prims_common import elementwise_dtypes

from ingot.torch_compat.operators import aten
from ingot.torch_compat.patches import Patches

_broadcast_shapes: Any = torch._refs._broadcast_shapes


@contextlib.contextmanager
def symbolic_zero_tangents() -> Iterator[None]:
    kernels = {
        aten.add.Tensor: functools.partial(_sum, 1),
        aten.sub.Tensor: functools.partial(_sum, -1),
        aten.mul.Tensor: _zeros,
        aten.div.Tensor: _quotient,
    }
    with Patches() as patch:
        for operator, kernel in kernels.items():
            patch.kernel(operator, torch._C.DispatchKey.ZeroTensor, kernel)
        yield


def _is_zero(x: Any) -> bool:
    return isinstance(x, Tensor) and x._is_zerotensor()


def _zeros(left: Any, right: Any) -> Tensor:
    tensors = [x for x in (left, right) if isinstance(x, Tensor)]
    shape = _broadcast_shapes(*(x.shape for x in tensors))
    device = max(tensors, key=Tensor.dim).device
    # Not `result_type`, which is an operator, and would make these zeros ordinary ones.
    _, dtype = elementwise_dtypes(left, right, type_promotion_kind=PromotionKind.DEFAULT)
    return torch._efficientzerotensor(shape, dtype=dtype, device=device)


def _dense(x: Any, like: Tensor) -> Tensor:
    if isinstance(x, Tensor) and not _is_zero(x):
        return x.expand(like.shape).to(like.device, like.dtype, copy=True)
    return torch.full(like.shape, 0 if _is_zero(x) else x, dtype=like.dtype, device=like.device)


def _sum(sign: int, left: Any, right: Any, alpha: float = 1) -> Tensor:
    zeros = _zeros(left, right)
    # The zero tangent of a Python number arrives as a number.
    if _is_zero(right) or not (_is_zero(left) or isinstance(right, Tensor)):
        return zeros if _is_zero(left) else _dense(left, zeros)
    return _dense(right, zeros) * (sign * alpha)


def _quotient(left: Any, right: Any) -> Any:
    zeros = _zeros(left, right)
    return left / _dense(right, zeros) if _is_zero(right) else zeros
