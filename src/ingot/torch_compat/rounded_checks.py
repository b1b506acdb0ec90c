"""Keeps a `torch._check` that rounds a float, which export would drop silently. All versions."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import _has_uninterpretable_sympy_function

from ingot.torch_compat.operators import aten


def keeping_rounded_checks() -> contextlib.AbstractContextManager[Any]:
    """Export rebuilds each check from its formula, and cannot rebuild these. So they are traced."""
    original: Callable[..., None] = torch._check_with

    def check_with(error: type, claim: Any, message: Any) -> None:
        is_traced = isinstance(claim, torch.SymBool) and get_proxy_mode()
        if is_traced and _has_uninterpretable_sympy_function(claim.node.expr):
            aten._assert_scalar.default(claim, "a torch._check of the sizes does not hold")
        original(error, claim, message)

    return mock.patch.object(torch, "_check_with", check_with)
