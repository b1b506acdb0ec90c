"""The allowlist of what a trace may call without observing it.

Python code is observed as it runs, so it needs no entry. The lists are for C code and for trusted
packages. Anything that is not listed may do anything, and is refused.
"""

import enum
import functools
import os
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, abc
from typing import Any

import torch

from ingot import torch_compat
from ingot.capture.python.places import MUTABLE, PLAIN, is_a
from ingot.lower import origins


class Effect(enum.Enum):
    """Each value is a phrase that completes 'the model ...', and a remedy."""

    RANDOM = (
        "draws random numbers outside PyTorch",
        "draw them with torch.rand or its like, or pass them as an input",
    )
    CLOCK = (
        "reads the clock",
        "pass the time as an input, and measure outside the model; in a package, patch that "
        "module's `time` with a constant while you compile",
    )
    FILES = "uses a file or the system", "do that beforehand, and keep the result in an attribute"
    ENVIRONMENT = "reads the environment", "do that beforehand, and keep the result in an attribute"
    OUTPUT = "prints, logs or warns", "do that outside it"
    SAVING = "hooks the tensors that autograd saves", "do that around it"
    SCRIPTED = "calls a TorchScript module", "use the Python module that it was made from"
    SCRIPTED_STATE = (
        "calls a TorchScript module that assigns to its attributes",
        "use the Python module that it was made from",
    )
    ITERATOR = "advances an iterator that outlives the call", "count in an attribute instead"
    UNKNOWN = (
        "uses {name}, which is not known to be pure",
        "do that outside the model, and pass any result as an input or keep it in an attribute",
    )


def _prefixes(*names: str) -> re.Pattern[str]:
    """Matches these dotted names, and all beneath them."""
    return re.compile(rf"(?:{'|'.join(map(re.escape, ' '.join(names).split()))})(?:\.|$)")


_TRUSTED = _prefixes(
    "abc enum importlib _frozen_importlib _frozen_importlib_external inspect re typing",
    "typing_extensions decimal fractions weakref _weakrefset ingot mpmath numpy scipy sympy",
    "torch torchgen",
)
"""The packages whose Python is not observed."""
_PURE = _prefixes(
    "builtins math cmath operator _operator itertools functools _functools collections",
    "_collections _heapq _bisect _struct _json _sre re _string unicodedata _codecs binascii zlib",
    "_hashlib _blake2 _decimal decimal fractions abc _abc enum inspect typing _typing",
    "typing_extensions types importlib _frozen_importlib weakref _weakref _weakrefset _contextvars",
    "_thread.lock _thread.RLock _thread._local _thread.allocate_lock",
    "sys._getframe sys.exc_info sys.exception sys.intern sys.audit sys.getrecursionlimit",
    "sys.version_info sys.float_info sys.flags gc.collect",
    "ingot mpmath numpy scipy sympy",
    *torch_compat.PURE,
)
_EFFECTS = {
    Effect.RANDOM: _prefixes("random _random secrets posix.urandom numpy.random scipy.stats"),
    Effect.CLOCK: _prefixes("time datetime _datetime numpy.datetime64"),
    Effect.OUTPUT: _prefixes("builtins.print _warnings warnings logging"),
    Effect.SAVING: _prefixes(
        "torch.autograd.graph.saved_tensors_hooks torch.autograd.graph.save_on_cpu"
    ),
    Effect.SCRIPTED: _prefixes(torch_compat.SCRIPT_MODULE),
    Effect.UNKNOWN: _prefixes("builtins.memoryview"),
    Effect.FILES: _prefixes(
        "io _io posix nt _socket builtins.input builtins.breakpoint builtins.open",
        "torch.serialization torch.from_file numpy.fromfile numpy.save",
        "numpy.lib._npyio_impl numpy.lib.npyio numpy._core.memmap numpy.ndarray.tofile scipy.io",
    ),
}
_PURE_EXCEPTIONS = _prefixes("posix.fspath time.struct_time datetime.timedelta")
"""The pure members of modules that are otherwise known for their effects."""
_OUTPUT_MODULES = _prefixes("logging warnings")
_QUERY = re.compile(r"torch\.(?:[\w.]+\.)?_?(?:is|are|get)_\w+|torch\.[\w.]+_(?:enabled|count)")
_FREE_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_FUNCTIONS = (
    *_FREE_FUNCTIONS,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
)
CACHED_FUNCTION = type(functools.cache(id))
WRAPPER_TYPES = (
    *(types.MethodType, types.MethodWrapperType, property, staticmethod, classmethod, slice),
    *(functools.partial, CACHED_FUNCTION, types.MappingProxyType, frozenset),
    *map(type, ({}.keys(), {}.values(), {}.items(), OrderedDict[int, int]().values())),
)
"""Types that only give access to the objects that they were made from."""
_READABLE = (
    *(*PLAIN, *MUTABLE, *WRAPPER_TYPES, tuple, type, types.ModuleType, types.GenericAlias),
    *(types.UnionType, weakref.ref, threading.local, torch.Tensor, re.Match),
)
"""Types in which nothing can change unobserved."""
_PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__", "__bool__", "__float__")
_IS_HEAP_TYPE, _IS_IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_observed(module: str, function: str, allows_output: bool) -> bool:
    """Whether the observer follows the named Python function."""
    if torch_compat.is_model_code(module, function) or module.startswith("ingot.tasks."):
        return True
    return not (is_trusted(module) or (allows_output and is_for_output(module)))


def is_trusted(module: str) -> bool:
    return bool(_TRUSTED.match(module))


def reads_itself_unobserved(value: object) -> bool:
    """Whether an object has unobserved methods that may read any of its attributes."""
    module = str(type(value).__module__)
    holds_data = module.startswith(("numpy.poly", "scipy.", "weakref", "_weakrefset"))
    is_record = is_a(value, types.SimpleNamespace | enum.Enum)
    return is_record or (holds_data and not is_a(value, weakref.ref))


def is_for_output(module: str) -> bool:
    return bool(_OUTPUT_MODULES.match(module))


def is_infrastructure(module: str) -> bool:
    """Whether a module is Python's or PyTorch's own, and so may also run on behalf of a tracer."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "optree")


def is_built_in(kind: type) -> bool:
    """Whether a class is immutable, so that its attributes can never change."""
    return not kind.__flags__ & _IS_HEAP_TYPE or bool(kind.__flags__ & _IS_IMMUTABLE_TYPE)


def configures_package(variable: str, file: str) -> bool:
    """Whether code in `file` is reading its own installed package's environment variable.

    Such a variable counts as part of the package, like its version. So does any that is not set.
    """
    package = origins.installed_package(file)
    return bool(package) and (variable not in os.environ or variable.startswith(package.upper()))


def is_query(value: Any) -> bool:
    """Whether a value is a PyTorch function that returns a setting, which can then be guarded.

    The thread's number counts too: libraries keep their settings under it, as in a `local`.
    """
    if value is threading.get_ident:
        return True
    if not (is_a(value, _FREE_FUNCTIONS) and _QUERY.fullmatch(name_of(value))):
        return False
    try:
        return is_a(value(), PLAIN)
    except Exception:  # It needs arguments or an absent device, and each back end has its errors.
        return False


def effect_of(value: Any) -> Effect | None:
    """The unobserved effect that using a preexisting object may have.

    A Python function is checked only if it runs, by `effect_by_name`.
    """
    if is_a(value, (*_READABLE, types.FunctionType)):
        return None
    if (script := torch_compat.script_text(value)) is not None:
        if "prim::SetAttr" in script:
            return Effect.SCRIPTED_STATE
        if not is_a(value, torch.jit.ScriptFunction):  # No guard can see its attributes.
            return Effect.SCRIPTED
        return Effect.OUTPUT if re.search("prim::Print|aten::warn", script) else None
    if is_a(value, weakref.ProxyTypes):
        return None  # It has every protocol. The object behind it is checked by itself.
    if is_a(value, abc.Iterator) and _is_native(value, "__next__"):
        return effect_by_name(name_of(value)) or Effect.ITERATOR
    if not is_a(value, _FUNCTIONS) and not any(_is_native(value, x) for x in _PROTOCOLS):
        return None  # It is inert. Each attribute is checked when it is read.
    return effect_by_name(name_of(value))


@functools.cache
def effect_by_name(name: str) -> Effect | None:
    if re.match(r"(sympy|scipy|mpmath|numpy)\..*rand", name):
        return Effect.RANDOM
    if _PURE_EXCEPTIONS.match(name):
        return None
    for effect, names in _EFFECTS.items():
        if names.match(name):
            return effect
    is_pure = _PURE.match(name) or torch_compat.is_operator_name(name)
    is_query = _QUERY.fullmatch(name) and "rng_state" not in name
    return None if is_pure or is_query else Effect.UNKNOWN


def native_constructors(kind: type) -> list[str]:
    """The bases whose C constructors run for this class. PyTorch's only hold data: none count."""
    if issubclass(kind, BaseException):
        return []
    natives = (
        f"{base.__module__}.{base.__qualname__}"
        for base in kind.__mro__
        if is_a(vars(base).get("__new__"), types.BuiltinFunctionType)
        or is_a(vars(base).get("__init__"), types.WrapperDescriptorType)
    )
    return [name for name in natives if not name.startswith(("torch.", "pybind11_builtins."))]


def _is_native(value: object, method: str) -> bool:
    found = next((vars(x)[method] for x in type(value).__mro__ if method in vars(x)), None)
    return found is not None and not is_a(found, types.FunctionType)


def name_of(value: Any) -> str:
    """The dotted name of a function or a method, or that of any other object's class."""
    kind = type(value)
    if kind is types.FunctionType:  # `functools.wraps` may have changed its `__name__`.
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        if owner is None or is_a(owner, types.ModuleType) or value.__module__:
            module = value.__module__ or getattr(owner, "__name__", "builtins")
            return f"{module}.{value.__name__}"
        owners = (owner if is_a(owner, type) else type(owner)).__mro__
        kind = next((x for x in owners if value.__name__ in vars(x)), type(owner))
        return f"{kind.__module__}.{kind.__qualname__}.{value.__name__}"
    if kind in _FUNCTIONS:
        return f"{value.__objclass__.__module__}.{value.__qualname__}"
    if kind.__name__ in ("_ArrayFunctionDispatcher", "cython_function_or_method"):
        return f"{value.__module__}.{value.__qualname__}"
    return f"{kind.__module__}.{kind.__qualname__}"
