"""Finds the operators that the names in a list stand for."""

from collections.abc import Mapping

from ingot import torch_compat
from ingot.artifacts.operators.operator_list import OperatorUse
from ingot.errors import IngotError
from ingot.lower.lowering import OpOverload
from ingot.lower.policy import names
from ingot.lower.policy.forms import functional_forms

_OF_INTERPRETERS = ("prim", "executorch_prim", "dim_order_ops", "profiler")
"""Namespaces for what other runtimes do with lists, numbers and layouts."""


def meanings(operators: Mapping[str, OperatorUse]) -> dict[str, list[OpOverload]]:
    """The overloads of each name. A name that only an interpreter knows has none."""
    found, mistakes = {}, []
    for name, use in operators.items():
        try:
            found[name] = _meaning(name, use.include_all_overloads)
        except IngotError as error:
            mistakes.append(str(error))
    if len(mistakes) > 1:
        raise IngotError("\n  ".join([f"{len(mistakes)} listed names are unknown:", *mistakes]))
    if mistakes:
        raise IngotError(mistakes[0])
    return found


def _meaning(name: str, all_overloads: bool) -> list[OpOverload]:
    namespace, _, rest = name.partition("::")
    if namespace in _OF_INTERPRETERS:
        return []
    packet, _, overload = rest.partition(".")
    chosen = every = torch_compat.overloads(namespace, packet)
    if overload or not all_overloads:
        chosen = [x for x in every if x.__name__ == f"{packet}.{overload or 'default'}"]
    if not chosen and torch_compat.has_schema(name):
        return []
    if not every and not any(
        x.startswith(f"{namespace}::") for x in torch_compat.dispatched_names()
    ):
        raise IngotError(
            f"unknown operator '{name}': nothing defines the namespace '{namespace}'; "
            "import its library first, or pass --library"
        )
    if not chosen and (overload or not every):
        names.canonical(name)
    dispatched = filter(torch_compat.is_dispatched, chosen or every)
    return list(dict.fromkeys(form for x in dispatched for form in functional_forms(x)))
