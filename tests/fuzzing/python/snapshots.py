"""Flat copies of Python objects, which can be compared after the objects have changed."""

import collections
import contextvars
import dataclasses
import functools
import itertools
import math
import random
import types

import numpy as np
import torch

SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype, np.generic)
NOTES = ("__", "_dynamo", "_is_torch_compile")  # how names start that Python and Dynamo add


@dataclasses.dataclass
class Numbers:
    """Values that may differ by rounding."""

    values: list[float]

    def __eq__(self, other):
        return (
            isinstance(other, Numbers)
            and len(self.values) == len(other.values)
            and all(
                math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-4) or (a != a and b != b)
                for a, b in zip(self.values, other.values, strict=True)
            )
        )

    def __repr__(self):
        return repr([round(value, 5) for value in self.values])


class Snapshot:
    """Facts about all that can be reached from `roots`, by the path that leads to each.

    Classes and functions are entered only if the module named `module` defines them. With
    `aliases`, it is a fact that two paths lead to one mutable object; with `identities`, which
    object each path leads to.
    """

    def __init__(self, roots, module=None, *, aliases=False, identities=False):
        self.facts, self.module, self.aliases, self.identities = {}, module, aliases, identities
        self.seen = {}  # keeps the objects alive too, so that no other takes an id of theirs
        for path, value in roots.items():
            self.visit(path, value)

    def difference(self, expected):
        """The first fact that is not as in `expected`, in words; or `None`."""
        for path in expected.facts | self.facts:
            found, wanted = (x.facts.get(path, "absent") for x in (self, expected))
            if found != wanted:
                return f"{path} is {in_words(found):.200}, not {in_words(wanted):.200}"
        return None

    def visit(self, path, value):
        if isinstance(value, SCALARS):
            self.facts[path] = (
                type(value).__name__,
                Numbers([value]) if type(value) is float else value,
            )
            return
        if self.identities:
            self.facts[f"id({path})"] = id(value)
        if id(value) in self.seen and self.aliases and not isinstance(value, tuple):
            self.facts[path] = f"the same object as {self.seen[id(value)][0]}"
            return
        self.seen[id(value)] = path, value
        self.facts[path] = type(value).__name__, self.contents(value)
        for step, child in self.children(value):
            self.visit(path + step, child)

    def contents(self, value):
        match value:
            case torch.Tensor() if type(value) in (torch.Tensor, torch.nn.Parameter):
                try:
                    values = Numbers(value.detach().flatten().tolist())
                except RuntimeError:
                    values = "without data"  # left behind by a trace
                return (
                    value.dtype,
                    list(value.shape),
                    values,
                    "requires_grad" if value.requires_grad else None,
                )
            case np.ndarray():
                return value.dtype, value.shape, Numbers(value.flatten().tolist())
            case dict():
                return [repr(key) for key in value]
            case set():
                return sorted(map(repr, value))
            case collections.deque():
                return "of", len(value), "at most", value.maxlen
            case list() | tuple():
                return "of", len(value)
            case bytearray() | itertools.count():
                return repr(value)
            case random.Random():
                return hash(value.getstate()[1])
            case np.random.Generator():
                return value.bit_generator.state
            case np.random.RandomState():
                return hash(value.get_state()[1].tobytes()), value.get_state()[2]
            case contextvars.ContextVar():
                return value.get()
            case types.GeneratorType():
                return repr(value.gi_frame.f_locals.get("i"))
            case _ if hasattr(type(value), "__length_hint__"):
                return value.__length_hint__()
        return None

    def children(self, value):
        is_own = getattr(value, "__module__", None) == self.module
        match value:
            case dict():
                yield from ((f"[{key!r}]", item) for key, item in value.items())
            case list() | tuple() | collections.deque():
                items = list(enumerate(value))
                yield from ((f"[{at}]", item) for at, item in items[:20] + items[20:][-5:])
            case torch.Tensor():
                if value.is_leaf and value.requires_grad:
                    yield ".grad", value.grad
                yield from attributes(value)
            case types.MethodType():
                yield ".__self__", value.__self__
            case types.FunctionType() if is_own:
                yield ".__defaults__", value.__defaults__
                yield ".__kwdefaults__", value.__kwdefaults__
                cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                yield from ((f".<cell {name}>", cell.cell_contents) for name, cell in cells)
            case type() if is_own:
                yield from attributes(value)
            case torch.nn.Module():
                yield from attributes(value, self.identities)
            case types.SimpleNamespace() | functools.partial():
                yield from attributes(value)
            case _ if type(value).__module__ == self.module:
                yield from attributes(value)
        if type(value).__module__ == self.module:
            yield ".__class__", type(value)


def in_words(fact):
    if isinstance(fact, tuple):
        return " ".join(in_words(each) for each in fact if each is not None)
    return repr(fact) if isinstance(fact, str) and (not fact or "\n" in fact) else str(fact)


def attributes(value, with_hooks=True):
    """The attributes of an object. A module's hooks have other keys in every copy of it."""
    slots = {name: getattr(value, name) for name in getattr(type(value), "__slots__", ())}
    for name, item in (dict(getattr(value, "__dict__", {})) | slots).items():
        if not name.startswith(NOTES) and (with_hooks or "_hooks" not in name):
            yield f".{name}", item
