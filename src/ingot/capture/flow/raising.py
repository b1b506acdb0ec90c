"""Turns an exception that the model raises on some paths into the message of a run-time check."""

import ast
import contextlib
import dis
import sys
import traceback
from typing import Any

from ingot import torch_compat
from ingot.capture.flow import syntax_trees
from ingot.capture.flow.signals import refuse
from ingot.lower import origins
from ingot.lower.diagnostics import place_of

_RAISES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])
_PYTHONS_OWN = (NameError, IndexError, ZeroDivisionError)
"""Raised in the model's own frame, these come from plain values, which eager has too."""


def is_deliberate(error: BaseException) -> bool:
    """Whether eager would raise too. Any other failure may come from tracing alone."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code, file = last.tb_frame.f_code, last.tb_frame.f_code.co_filename
    is_model = not origins.is_framework_file(file) or torch_compat.is_layer_file(file)
    is_raised = code.co_code[last.tb_lasti] in _RAISES or isinstance(error, _PYTHONS_OWN)
    return is_model and is_raised


def message_of(error: BaseException) -> str:
    with torch_compat.printed_as("?"):
        text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def require_uncaught(error: BaseException) -> None:
    """Refuses an exception that a caller would handle, since a failed check ends the run."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not origins.call_model.__code__:
        if not origins.is_framework_file(frame.f_code.co_filename):
            for handler in syntax_trees.handlers_around(frame):
                if not isinstance(handler.body[-1], ast.Raise) and _catches(handler, frame, error):
                    refuse(
                        "catches an exception that it raises for some data only",
                        "test the data with if instead",
                        place_of(traceback.extract_tb(error.__traceback__)) or None,
                    )
        frame = frame.f_back


def _catches(handler: ast.ExceptHandler, frame: Any, error: BaseException) -> bool:
    if handler.type is None:
        return True
    with contextlib.suppress(NameError):
        return isinstance(error, eval(ast.unparse(handler.type), frame.f_globals, frame.f_locals))
    return True
