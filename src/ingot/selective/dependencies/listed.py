"""Finds the operators that the names in a list stand for."""

from collections.abc import Mapping

from ingot.decompose import names
from ingot.decompose.forms import functional_forms
from ingot.errors import IngotError
from ingot.frontend import torch_private
from ingot.frontend.lowering import OpOverload
from ingot.selective.operator_list import Use

_OF_INTERPRETERS = ("prim", "executorch_prim", "dim_order_ops", "profiler")
"""Namespaces for what other runtimes do with lists, numbers and layouts."""


def meanings(operators: Mapping[str, Use]) -> dict[str, list[OpOverload]]:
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
    chosen = every = torch_private.overloads(namespace, packet)
    if overload or not all_overloads:
        chosen = [x for x in every if x.__name__ == f"{packet}.{overload or 'default'}"]
    if not chosen and torch_private.has_schema(name):
        return []
    if not every and not any(
        x.startswith(f"{namespace}::") for x in torch_private.dispatched_names()
    ):
        raise IngotError(
            f"unknown operator '{name}': nothing defines the namespace '{namespace}'; "
            "import its library first, or pass --library"
        )
    if not chosen and (overload or not every):
        names.canonical(name)
    dispatched = filter(torch_private.is_dispatched, chosen or every)
    return list(dict.fromkeys(form for x in dispatched for form in functional_forms(x)))
