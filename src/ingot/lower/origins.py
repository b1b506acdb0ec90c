"""Finds the place in the user's model that an FX node came from."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath
from traceback import FrameSummary
from typing import Any

import torch
from torch.fx import Node

from ingot.ir.graph import Origin
from ingot.lower.lowering import OpOverload

ROOT = "ingot_root"
"""The prefix of the attributes in which capture holds the user's modules."""
ASSERTIONS = {
    torch.ops.aten._assert_scalar.default,
    torch.ops.aten._assert_async.msg,
    torch.ops.aten._assert_async.default,
}

_OWN_FOLDER = f"{PurePath(__file__).parent.parent}{os.sep}"
_TASKS_FOLDER = f"{_OWN_FOLDER}tasks{os.sep}"
_TOKENIZER_FOLDER = f"{_TASKS_FOLDER}tokenizer{os.sep}"
_FRAMEWORK_FOLDERS = tuple(
    f"{PurePath(x).parent}{os.sep}" for x in (torch.__file__, functools.__file__)
)
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in .*\n?(?:(?!\s*File ")[ \t]*(.*))?', re.M)
_INSTALLED = re.compile(r".*-packages[/\\]([^/\\]+)")
_ROOT_PREFIX = re.compile(rf"^{ROOT}\d*\.?")


def origin_of(node: Node) -> Origin:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    path = user_path(modules[-1][0]) if modules else ""
    line = _source_line(node.meta.get("stack_trace") or "", node.target in ASSERTIONS)
    return Origin(operator_name(node), line, path, node.name)


def operator_name(node: Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target)
    name: str = getattr(node.target, "__name__", str(node.target))
    wrapped = [argument for argument in node.args if isinstance(argument, OpOverload)]
    return str(wrapped[0]) if wrapped else name


def user_path(path: str) -> str:
    """The path of a module or weight within the user's own module."""
    return _ROOT_PREFIX.sub("", path)


def call_model(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`. This frame marks where the model's own frames begin on the stack."""
    return function(*args, **kwargs)


def user_frames(frames: Sequence[FrameSummary]) -> list[FrameSummary]:
    """Returns the frames of the model's own code, from a stack that passes through `call_model`."""
    marks = (at for at, x in enumerate(frames) if (x.filename, x.name) == (__file__, "call_model"))
    inside = frames[max(marks, default=len(frames)) :]
    return [frame for frame in inside if not is_framework_file(frame.filename)]


def frames_to_record(frames: Sequence[FrameSummary]) -> list[FrameSummary]:
    """Chooses a node's stack trace: the model's innermost line."""
    # A model made only of PyTorch's layers has no lines of its own, so use the layers' lines.
    lines = [x for x in user_frames(frames) if not x.filename.startswith(_TOKENIZER_FOLDER)] or [
        frame
        for frame in frames
        if frame.name == "forward" and not _is_compiler_file(frame.filename)
    ]
    return lines[-1:]


@functools.lru_cache(maxsize=1 << 12)
def _source_line(stack_trace: str, is_check: bool) -> str:
    """A task's check has none, since its message is for a user who did not write that line."""
    frames = [frame for frame in _FRAME.findall(stack_trace) if not _is_compiler_file(frame[0])]
    frames = [frame for frame in frames if not is_framework_file(frame[0])] or frames
    if not frames or (is_check and frames[-1][0].startswith(_TASKS_FOLDER)):
        return ""
    file, line, text = frames[-1]
    return f"{PurePath(file).name}:{line}: {text.strip()}".removesuffix(": ")


@functools.lru_cache(maxsize=1 << 12)
def is_framework_file(file: str) -> bool:
    """Whether a file is part of Ingot, Python, PyTorch, SymPy or NumPy, on any machine."""
    if file.startswith(_OWN_FOLDER):
        return _is_compiler_file(file)
    if package := installed_package(file):
        return package in ("torch", "sympy", "numpy")
    return file.startswith((*_FRAMEWORK_FOLDERS, "<frozen ", "<eval_with_key>"))


def _is_compiler_file(file: str) -> bool:
    """The programs of tasks are Ingot's too, but are compiled like any model's code."""
    return file.startswith(_OWN_FOLDER) and not file.startswith(_TASKS_FOLDER)


def installed_package(file: str) -> str:
    """Returns the name of the installed package that contains a file, or ""."""
    return found[1] if (found := _INSTALLED.match(file)) else ""
