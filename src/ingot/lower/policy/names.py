"""Finds operators and categories by the names that people type."""

from collections.abc import Collection, Iterable

import torch

from ingot import torch_compat
from ingot.errors import IngotError, did_you_mean
from ingot.lower.lowering import OpOverload
from ingot.lower.policy.forms import functional_forms


def canonical(given: object, categories: Collection[str] = ()) -> str:
    """Resolves to a category, or to a full name such as `aten.add` or `aten.add.Tensor`."""
    text = given.strip() if isinstance(given, str) else torch_compat.operator_name(given)
    if text is None:
        close = _suggestion(getattr(given, "__name__", ""), categories)
        raise IngotError(
            f"{given!r} is not an operator{close}; give one of torch.ops.aten, or its name"
        )
    if text in categories:
        return text
    parts = text.removeprefix("torch.").removeprefix("ops.").replace("::", ".").split(".")
    for reading in (parts, ["aten", *parts]):
        if len(reading) in (2, 3) and (known := torch_compat.overloads(*reading[:2])):
            name, names = ".".join(reading), sorted(map(str, known))
            if len(reading) == 2 or name in names:
                return name
            close = did_you_mean(name, names)
            raise IngotError(f"unknown overload '{text}'{close}; there are {', '.join(names)}")
    what = "operator or category" if categories else "operator"
    message = f"unknown {what} '{text}'{_suggestion('.'.join(parts), categories)}"
    if categories and len(parts) == 1:
        message += f"; the categories are {', '.join(sorted(categories))}"
    raise IngotError(message)


def is_category(name: str) -> bool:
    """Whether a canonical name is that of a category."""
    return "." not in name


def overloads(name: str) -> list[OpOverload]:
    """Returns the overloads that the canonical name of a packet or an overload refers to."""
    namespace, packet, *overload = name.split(".")
    return [x for x in torch_compat.overloads(namespace, packet) if not overload or str(x) == name]


def compilable(name: str) -> list[OpOverload]:
    """Returns a name's functional overloads, or all of its overloads if none is functional."""
    every = overloads(name)
    return [x for x in every if torch_compat.is_functional(x)] or every


def declared(given: Iterable[object]) -> frozenset[OpOverload]:
    """Expands the operators in a rule's `emits` to the overloads that the rule may call."""
    every = (x for item in given for x in overloads(canonical(item)))
    return frozenset(form for x in every for form in functional_forms(x))


def core_operators() -> list[OpOverload]:
    return [x for x in torch_compat.aten_operators() if torch.Tag.core in x.tags]


def _suggestion(text: str, categories: Collection[str]) -> str:
    meanings = {}
    for dispatched in torch_compat.dispatched_names():
        full = dispatched.replace("::", ".")
        for name in (full, ".".join(full.split(".")[:2])):
            meanings[name.removeprefix("aten.")] = name
    meanings |= {name: name for name in categories}
    # The prefix that all of ATen shares would make every name look close.
    plain = text.removeprefix("aten.").removeprefix("nn.").removeprefix("functional.")
    return did_you_mean(plain.lower(), meanings, most=3)
