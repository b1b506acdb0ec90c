"""Runs a function eagerly, and records which names its code mentions and which tensors it uses."""

import contextlib
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ingot.frontend import torch_private
from ingot.frontend.arguments import leaves
from ingot.just_in_time.inputs import replaced

OBSERVED = ContextVar("observed", default=False)
"""Whether a profile or a trace is under way, into which another jitted function is inlined."""

_OWN_FOLDER = f"{Path(__file__).parent.parent}/"
_LIBRARY_FOLDERS = tuple(f"{Path(x.__file__ or '').parent}/" for x in (torch, np))
_STANDARD_FOLDER = f"{sysconfig.get_path('stdlib')}/"


@dataclass
class Profile:
    names: set[str] = field(default_factory=set)
    """The attributes and globals that the code which ran can read."""
    user_names: set[str] = field(default_factory=set)
    """Those outside PyTorch and the standard library."""
    namespaces: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)
    """The globals of the user's code, each with the names that may refer to them."""
    tensors: set[int] = field(default_factory=set)
    """The ids of the tensors that operators took, or that it returned."""


def is_library_file(file: str) -> bool:
    is_standard = file.startswith((_STANDARD_FOLDER, "<frozen")) and "-packages/" not in file
    return is_standard or file.startswith((_OWN_FOLDER, *_LIBRARY_FOLDERS))


def profiled(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Profile]:
    profile, codes = Profile(), dict[CodeType, dict[str, Any]]()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            codes[frame.f_code] = frame.f_globals
            if torch_private.is_in_custom_function():
                # Its backward has yet to run, and may be alone in reading a name or an argument.
                for value in leaves(list(frame.f_locals.values())):
                    _add_with_callees(torch_private.custom_backward(value), codes)
                    if isinstance(value, torch.Tensor):
                        profile.tensors.add(id(value))

    with observed(), _Operands(profile.tensors), _profiler(note):
        result = function(*args, **kwargs)
    replaced(result, lambda tensor: profile.tensors.add(id(tensor)))
    for code, namespace in codes.items():
        # Strings count too, for the sake of `getattr`.
        names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
        if not code.co_filename.startswith(_OWN_FOLDER):
            profile.names |= names
        if not is_library_file(code.co_filename):
            profile.user_names |= names
            profile.namespaces.setdefault(id(namespace), (namespace, set()))[1].update(names)
    return result, profile


def _add_with_callees(function: object, codes: dict[CodeType, dict[str, Any]]) -> None:
    if isinstance(function, FunctionType) and (code := function.__code__) not in codes:
        codes[code] = function.__globals__
        for name in () if is_library_file(code.co_filename) else code.co_names:
            _add_with_callees(function.__globals__.get(name), codes)


@contextlib.contextmanager
def observed() -> Iterator[None]:
    token = OBSERVED.set(True)
    try:
        yield
    finally:
        OBSERVED.reset(token)


@contextlib.contextmanager
def _profiler(callback: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    previous: Any = sys.getprofile()
    sys.setprofile(callback)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile installs itself from C.
            previous.enable()


class _Operands(TorchFunctionMode):
    def __init__(self, seen: set[int]) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = leaves([args, list((kwargs or {}).values())])
        self._seen.update(id(x) for x in operands if isinstance(x, torch.Tensor))
        return func(*args, **(kwargs or {}))
