"""What a trace needs to know of the linear algebra kernels, and PyTorch does not tell it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_impls import op_implementations_dict as fake_kernels
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ingot.torch_compat.operators import AUTOGRAD, aten
from ingot.torch_compat.patches import Patches
from ingot.torch_compat.tracers import sym_min

_check: Callable[..., None] = torch._check
_broadcast: Callable[..., Any] = torch.broadcast_shapes


def linear_algebra_rules() -> Patches:
    """For all versions."""
    patch = Patches()
    patch.entry(fake_kernels, aten.linalg_lstsq.default, _fake_least_squares)
    patch.kernel(aten.linalg_householder_product.default, AUTOGRAD, _householder_product)
    return patch


def _householder_product(vectors: Any, weights: Any) -> Any:
    """Differentiates in float64. The formula inverts each reflection, which magnifies rounding."""
    run = functools.partial(aten.linalg_householder_product.default._op_dk, AUTOGRAD)
    trains = torch.is_grad_enabled() and (vectors.requires_grad or weights.requires_grad)
    is_narrow = vectors.dtype is weights.dtype is torch.float32
    if trains and is_narrow and vectors.is_cpu and is_fake(vectors):
        return run(vectors.double(), weights.double()).float()
    return run(vectors, weights)


def _fake_least_squares(
    mode: Any, _: object, a: Any, b: Any, rcond: object = None, *, driver: str | None = None
) -> Any:
    """PyTorch has no rule. These are the shapes for matrices of full rank."""
    if a.device.type != "cpu":
        return NotImplemented
    driver = (driver or "gelsy").lower()
    _check(driver in ("gels", "gelsy", "gelsd", "gelss"), lambda: "lstsq has no such driver")
    _check(a.ndim >= 2 and 0 <= a.ndim - b.ndim <= 1, lambda: "lstsq's operands have wrong ranks")
    _check(a.dtype == b.dtype, lambda: "lstsq's operands must have the same dtype")
    _check(a.dtype.to_real() in (torch.float32, torch.float64), lambda: "lstsq takes wide floats")
    *own, rows, columns = a.shape
    is_vector = b.ndim == 1 or tuple(b.shape) == (*own, rows)
    *others, length, count = (*b.shape, 1) if is_vector else b.shape
    _check(length == rows, lambda: "lstsq's operands must have equally many rows")
    batch, real = _broadcast(own, others), a.dtype.to_real()
    has_residuals = driver != "gelsy" and rows > columns
    has_values = driver in ("gelsd", "gelss")
    with mode:
        solution = a.new_empty((*batch, count, columns)).mT
        return (
            solution.squeeze(-1) if is_vector else solution,
            a.new_empty((*batch, count) if has_residuals else 0, dtype=real),
            a.new_empty(0 if driver == "gels" else own, dtype=torch.int64),
            a.new_empty((*own, sym_min(rows, columns)) if has_values else 0, dtype=real),
        )


@functools.cache
def factors_transpose(operator: Any) -> bool:
    """Whether a determinant or a solve gives the LU of a contiguous matrix's transpose.

    That saves eager a copy, and its gradient relies on it. Versions differ, so this asks eager.
    """
    with _disable_current_modes(), torch.no_grad():
        matrix = torch.tensor([[2.0, 1.0], [0.0, 2.0]], dtype=torch.float32, device="cpu")
        operands = [matrix] * (2 if operator is aten._linalg_solve_ex.default else 1)
        packed = next(x for x in operator(*operands)[1:] if x.ndim == 2)
        return bool(packed[0, 1] == 0)
