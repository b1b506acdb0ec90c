"""The rules of PyTorch's own that Ingot uses by default."""

from ingot.decompose.rules import CURATED
from ingot.frontend import torch_private
from ingot.frontend.lowering import OpOverload
from ingot.frontend.rule import Rule


def curated_rule(operator: OpOverload) -> Rule | None:
    category = CURATED.get(str(operator.overloadpacket))
    function = torch_private.registered_decomposition(operator) if category else None
    if category and function:
        return Rule(function, "pytorch", category)
    function = torch_private.composite_kernel(operator)
    return Rule(function, "pytorch", "composite") if function else None
