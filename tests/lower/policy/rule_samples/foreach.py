"""A call of each `_foreach_*` operator that has a rule, with arguments made from its schema."""

import functools

import torch

from ingot import torch_compat
from ingot.lower.ops.elementwise.foreach import RULES


def _call(operator):
    def argument(parameter):
        if parameter.name == "scalars" and parameter.type == "Tensor":
            return torch.tensor([0.5, -2.0])
        return {
            "List[Tensor]": [torch.rand(3, 3) + 0.1, torch.rand(2, 2) + 0.1],
            "List[Number]": [0.7, 2],
            "Tensor": torch.tensor(1.5),
            "Number": 0.6,
        }.get(parameter.type, parameter.default)

    parameters = torch_compat.parameters(operator)
    keywords = {x.name: argument(x) for x in parameters if x.keyword_only}
    return operator(*(argument(x) for x in parameters if not x.keyword_only), **keywords)


CALLS = [functools.partial(_call, operator) for operator in RULES]
