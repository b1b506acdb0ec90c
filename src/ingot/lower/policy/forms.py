"""Maps an operator to the overloads that replace it in a functional graph."""

from ingot import torch_compat
from ingot.lower.lowering import OpOverload


def functional_forms(operator: OpOverload) -> list[OpOverload]:
    """Gives `add.Tensor` for `add_.Tensor` or `add.out`, and adds `view` to `view_copy`."""
    if operator.namespace == "aten" and torch_compat.takes_names(operator):
        return []
    packet = operator.overloadpacket.__name__
    forms = [operator]
    if operator.namespace == "aten" and torch_compat.mutates(operator):
        # `__iand__` becomes `__and__`, and `add_` becomes `add`.
        plain = f"__{packet[3:]}" if packet.startswith("__i") else packet
        plain = plain if plain.endswith("__") else plain.removesuffix("_")
        forms = _alike(operator, plain, f"{plain}_functional") or forms
    if operator.namespace == "aten" and packet.endswith("_copy"):
        forms += filter(torch_compat.returns_view, _alike(operator, packet.removesuffix("_copy")))
    return forms


def _alike(operator: OpOverload, *packets: str) -> list[OpOverload]:
    """Returns the packets' functional overloads that take the same inputs, or else all of them."""
    every = (x for packet in packets for x in torch_compat.overloads(operator.namespace, packet))
    functional = list(filter(torch_compat.is_functional, every))
    return [x for x in functional if _inputs(x) == _inputs(operator)] or functional


def _inputs(operator: OpOverload) -> list[str]:
    return [x.type for x in torch_compat.parameters(operator) if not x.keyword_only]
