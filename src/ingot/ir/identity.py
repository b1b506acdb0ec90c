"""Defines when two Kernels, or two Plans, are the same, and gives each a digest.

Digests are stored: a runtime finds a compiled kernel by one, and a library accepts a file of
weights by another. So they come from the structure alone, never from a text form, and
tests/ir/test_identity.py pins them. A field that has its default is left out, so a record can
gain an optional field without changing any digest.
"""

import dataclasses
import hashlib
import json
from collections.abc import Hashable, Mapping
from enum import Enum

import numpy as np

from ingot.ir.custom import Export
from ingot.ir.functions import Combiner, Function
from ingot.ir.graph import Node, Value, Weight
from ingot.ir.plan import Buffer, Call, CheckSizes, Kernel, ReadSize
from ingot.ir.program import Condition
from ingot.ir.sizes import Expr


def digest(item: object) -> bytes:
    """The SHA-256 of `canonical_form`."""
    return hashlib.sha256(json.dumps(canonical_form(item)).encode()).digest()


def canonical_form(item: object) -> Hashable:
    """A Kernel, a Plan or a tuple of their parts, as nested tuples of numbers and strings.

    It leaves out what retraining or an edit to a comment would change: the contents of weights,
    and the places in the model that nodes came from.
    """
    return _Encoder().encode(item)


class SharedKernels:
    """Gives one object for all kernels that are equal, so that their code is emitted once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Kernel] = {}

    def share(self, kernel: Kernel) -> Kernel:
        # The canonical form knows a custom function only by its name.
        key = (canonical_form(kernel), *(node.op for node in kernel.body.nodes))
        return self._known.setdefault(key, kernel)


class _Encoder:
    def __init__(self) -> None:
        self._numbers: dict[Value | Buffer | Kernel, int] = {}

    def encode(self, item: object) -> Hashable:
        match item:
            case tuple():
                return tuple(map(self.encode, item))
            case Value() | Buffer() | Kernel():
                if item in self._numbers:
                    return "again", self._numbers[item]
                self._numbers[item] = len(self._numbers)
            case int() | np.integer():
                return int(item)
            case None | str():
                return item
            case Enum() | Function() | Combiner() | Export() | Weight():
                return item.name
            case float():
                return "float", item.hex()
            case Expr():
                return "size", item.key
            case dict():
                return tuple(map(self.encode, item.items()))
        return type(item).__name__, self.encode(_fields(item))


def _fields(item: object) -> Mapping[str, object]:
    match item:
        case Value():
            return {"type": item.type}
        case Node():
            return {"op": item.op, "inputs": item.inputs, "outputs": item.outputs}
        case Buffer():
            return {"type": item.type, "space": item.space}
        case Call():
            return {"kernel": item.kernel, "reads": item.reads, "writes": item.writes}
        case ReadSize():
            return {"symbol": item.symbol, "source": item.source}
        case Condition() | CheckSizes():
            return {"margin": item.margin}
        case Kernel():
            # The order of a mapping's keys is an accident of the pass that made it.
            values = (*item.body.params, *(x for node in item.body.nodes for x in node.outputs))
            orders = tuple(item.orders[value] for value in values)
            staged = tuple(item.staged.get(value) for value in values)
            return _given_fields(item) | {"orders": orders, "staged": staged}
    return _given_fields(item)


def _given_fields(record: object) -> dict[str, object]:
    assert dataclasses.is_dataclass(record), f"a {type(record).__name__} has no identity"
    fields = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {field.name: x for field, x in fields.items() if field.init and x != _default(field)}


def _default(field: dataclasses.Field[object]) -> object:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )
