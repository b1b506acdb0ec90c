"""Picks the GPU operators to leave to the vendor's libraries. They do not count as fallbacks."""

import re
from collections.abc import Sequence

import torch

from ingot.ir.builder import Builder
from ingot.ir.custom import Custom
from ingot.ir.graph import Op, Value
from ingot.ir.hot import HotOp
from ingot.ir.primitives import Concat, Primitive, Ranking, Scatter
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload, RefusedError
from ingot.lower.policy.policy import Policy
from ingot.lower.rule import Rule

BY_PYTORCH = "PyTorch runs it between the fused kernels"
"""The reason given for an operator that is left to PyTorch by design."""

_VENDOR_OPERATORS = re.compile(
    r"(^|_)(add|badd)?b?m[mv]($|_)|matmul|^_?(bi|tri)?linear|^v?dot$|conv(\dd|_t|olution)|attention"
    r"|fft|^_?(cudnn|miopen|thnn_fused)|^_?linalg_(?!vector_norm|cross)"
)
"""These are chosen by name, since their lowerings depend on dtype and size."""
_MAX_CONCAT_INPUTS = 256
"""Each input is a kernel parameter, and a kernel's parameters are limited to 4 KB."""


class FusibleChooser:
    """Refuses the vendor's operators, and custom ones that have a CUDA kernel."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def choices(self, operator: OpOverload) -> Sequence[Lowering | Rule]:
        custom, name = self._policy.custom.get(operator), operator.overloadpacket.__name__
        has_kernel = custom and custom.has_cuda and not self._policy.decomposes(operator)
        is_vendors = operator.namespace == "aten" and _VENDOR_OPERATORS.search(name)
        if (has_kernel or is_vendors) and not self._policy.user_rule(operator):
            raise RefusedError(BY_PYTORCH)
        return self._policy.choices(operator)


class FusibleBuilder(Builder):
    """Accepts only the primitives that generated GPU kernels can compute."""

    def emit(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if isinstance(op, Custom):
            raise DeclinedError(BY_PYTORCH)  # The importer then tries any decomposition.
        is_unfusible = isinstance(op, HotOp | Ranking) or not isinstance(op, Primitive)
        is_unordered = isinstance(op, Scatter) and None in op.picks
        has_too_many_inputs = isinstance(op, Concat) and len(inputs) > _MAX_CONCAT_INPUTS
        breaks_determinism = is_unordered and torch.are_deterministic_algorithms_enabled()
        if is_unfusible or has_too_many_inputs or breaks_determinism:
            raise RefusedError(BY_PYTORCH)
        return super().emit(op, *inputs)
