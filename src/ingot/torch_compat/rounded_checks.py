"""Keeps the claims about sizes that involve a float, which export drops silently. All versions."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import _has_uninterpretable_sympy_function

from ingot.torch_compat.operators import aten

is_dropped: Callable[[Any], bool] = _has_uninterpretable_sympy_function


def dropped_equations(program: ExportedProgram) -> list[Any]:
    """What the trace has fixed of its inputs' sizes in that way, as `range(ceil(n / 4))` does."""
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    modes = {x.fake_mode for x in examples if isinstance(x, FakeTensor)}
    claims = (
        claim.expr
        for mode in modes
        if mode.shape_env
        for claim in mode.shape_env.deferred_runtime_asserts.get(None, ())
    )
    return [x for x in claims if isinstance(x, sympy.Eq) and is_dropped(x)]


def keeping_rounded_checks() -> contextlib.AbstractContextManager[Any]:
    """Export rebuilds each check from its formula, and cannot rebuild these. So they are traced."""
    original: Callable[..., None] = torch._check_with

    def check_with(error: type, claim: Any, message: Any) -> None:
        is_traced = isinstance(claim, torch.SymBool) and get_proxy_mode()
        if is_traced and is_dropped(claim.node.expr):
            aten._assert_scalar.default(claim, "a torch._check of the sizes does not hold")
        original(error, claim, message)

    return mock.patch.object(torch, "_check_with", check_with)
