"""Tells which operators on a GPU belong to the vendor's libraries. Those are not fallbacks."""

import re
from collections.abc import Sequence

import torch

from ingot.ir.builder import Builder
from ingot.ir.custom import Custom
from ingot.ir.graph import Op, Value
from ingot.ir.hot_ops import HotOp
from ingot.ir.primitives import Argsort, Concat, Primitive, Scatter
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload, RefusedError
from ingot.lower.policy.policy import Policy
from ingot.lower.rule import Rule

BY_PYTORCH = "PyTorch runs it between the fused kernels"
"""The reason for leaving out an operator that is PyTorch's by design."""

_BY_NAME = re.compile(
    r"(^|_)(add|badd)?b?m[mv]($|_)|matmul|^_?(bi|tri)?linear|^v?dot$|conv(\dd|_t|olution)|attention"
    r"|fft|^_?(cudnn|miopen|thnn_fused)|^_?linalg_(?!vector_norm|cross)"
)
"""Whatever their dtype and size, with which their lowerings change."""
_MOST_PIECES = 256
"""Each is a parameter of the kernel, and those have 4 KB."""


class FusibleChooser:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def choices(self, operator: OpOverload) -> Sequence[Lowering | Rule]:
        own, name = self._policy.custom.get(operator), operator.overloadpacket.__name__
        has_kernel = own and own.has_cuda and not self._policy.opens(operator)
        is_library = operator.namespace == "aten" and _BY_NAME.search(name)
        if (has_kernel or is_library) and not self._policy.user_rule(operator):
            raise RefusedError(BY_PYTORCH)
        return self._policy.choices(operator)


class FusibleBuilder(Builder):
    """Takes only the primitives that a GPU's kernels can compute."""

    def emit(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if isinstance(op, Custom):
            raise DeclinedError(BY_PYTORCH)  # Unless it has a decomposition too.
        is_library = isinstance(op, HotOp | Argsort) or not isinstance(op, Primitive)
        is_unordered = isinstance(op, Scatter) and None in op.picks
        is_vast = isinstance(op, Concat) and len(inputs) > _MOST_PIECES
        if is_library or is_vast or (is_unordered and torch.are_deterministic_algorithms_enabled()):
            raise RefusedError(BY_PYTORCH)
        return super().emit(op, *inputs)
