"""Inspects any Python object without running the object's own code."""

import contextlib
import gc
import threading
import types
import weakref
from typing import Any

from torch import nn

from ingot import torch_compat
from ingot.capture.python import purity
from ingot.capture.python.places import is_a
from ingot.lower import origins


def tables_of(owner: Any) -> list[dict[str, Any]]:
    """The dicts that hold an object's attributes, in lookup order."""
    if is_a(owner, type):
        return []
    base: Any = threading.local if is_a(owner, threading.local) else object
    try:
        own = base.__getattribute__(owner, "__dict__")
    except Exception:  # It has no `__dict__`, or a descriptor of its own that may raise anything.
        return []
    if not is_a(own, dict):
        return []
    names = torch_compat.MEMBER_TABLES if is_a(owner, nn.Module) else ()
    return [own, *[own[name] for name in names if is_a(own.get(name), dict)]]


def objects_behind(value: Any) -> list[Any]:
    """The objects reachable through a wrapper that cannot be observed: one in C, or trusted."""
    if is_a(value, purity.CACHED_FUNCTION):
        table = _cache_table(value)
        held = [x for x in gc.get_referents(value) if x is not vars(value) and x is not table]
        is_bounded = value.cache_info().maxsize is not None  # Then `held` has its results.
        return held if is_bounded else [*held, *table.values()]
    if is_a(value, purity.WRAPPER_TYPES):
        return gc.get_referents(value)
    if is_a(value, weakref.ref):
        return [weakref.ref.__call__(value)]
    if is_a(value, weakref.ProxyTypes):
        with contextlib.suppress(ReferenceError):
            return [value.__repr__.__self__]
        return []
    if is_a(value, types.BuiltinMethodType):
        is_function = value.__module__ or is_a(value.__self__, types.ModuleType)
        return [] if is_function else [value.__self__]
    own = next(iter(tables_of(value)), {})
    if "__wrapped__" in own:
        return [own["__wrapped__"]]
    cells = value.__closure__ if _is_unobserved_function(value) else None
    return [held for cell in cells or () for held in gc.get_referents(cell)]


def _is_unobserved_function(value: Any) -> bool:
    return is_a(value, types.FunctionType) and not purity.is_observed(
        str(value.__globals__.get("__name__")), value.__code__.co_qualname, allows_output=False
    )


class CacheMark:
    """A snapshot of the entries of a `functools.cache` or `lru_cache`."""

    def __init__(self, function: Any) -> None:
        self._table = _cache_table(function)
        self._found = dict(self._table)

    def cache_is_intact(self) -> bool:
        return all(self._table.get(key) is entry for key, entry in self._found.items())

    def forget_later_results(self) -> None:
        for key in self._table.keys() - self._found.keys():
            del self._table[key]


def _cache_table(function: Any) -> dict[Any, Any]:
    """The cache's dict. Keys may be removed but not added: a bounded cache also lists them in C."""
    held = (x for x in gc.get_referents(function) if x is not vars(function))
    return [x for x in held if type(x) is dict][-1]


def defined_name(defined: Any) -> str:
    """The name of a class or a Python module."""
    return str(defined.__name__ if is_a(defined, type) else vars(defined).get("__name__"))


def is_own_module(module: object) -> bool:
    """Whether a Python module is the user's own, and not part of an installed package."""
    file = vars(module).get("__file__") if is_a(module, types.ModuleType) else None
    is_uninstalled = isinstance(file, str) and not origins.installed_package(file)
    return is_uninstalled and not purity.is_infrastructure(defined_name(module))
