"""Errors that are raised inside PyTorch's tracers, and name the user's line."""

import re
import traceback
from pathlib import PurePath

import torch
from torch.fx import traceback as graph_traceback

from ingot import errors

_NOT_THE_MODEL = (
    *(f"{PurePath(file).parent}/" for file in (torch.__file__, errors.__file__)),
    "<eval_with_key>",
)
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n?(?:(?!\s*File ")[ \t]*(.*))?')


def refusal(action: str, remedy: str) -> errors.UnsupportedError:
    """The error for an unsupported action. In a retrace, the line is that of the current node."""
    recorded = graph_traceback.get_current_meta().get("stack_trace")
    frames = _FRAME.findall(recorded or "".join(traceback.format_stack()))
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_MODEL)]
    place = "".join(f"\n    at {PurePath(file).name}:{at}: {text}" for file, at, text in own[-1:])
    return errors.UnsupportedError(f"the model {action}; {remedy}{place}")
