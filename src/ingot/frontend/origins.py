"""Finds the place in the user's model that an FX node came from."""

import functools
import re
from pathlib import PurePath

from torch.fx import Node

from ingot.frontend.lowering import OpOverload
from ingot.ir.graph import Origin

ROOT = "ingot_root"
"""Begins the names of the attributes under which capture holds the user's modules."""

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in .*\n?(?:(?!\s*File ")[ \t]*(.*))?', re.M)
_ROOT_PREFIX = re.compile(rf"^{ROOT}\d*\.?")


def origin_of(node: Node) -> Origin:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    path = user_path(modules[-1][0]) if modules else ""
    return Origin(operator_name(node), _source_line(node.meta.get("stack_trace") or ""), path)


def operator_name(node: Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target)
    name: str = getattr(node.target, "__name__", str(node.target))
    wrapped = [argument for argument in node.args if isinstance(argument, OpOverload)]
    return str(wrapped[0]) if wrapped else name


def user_path(path: str) -> str:
    """The path of a module or weight within the user's own module."""
    return _ROOT_PREFIX.sub("", path)


@functools.lru_cache(maxsize=1 << 12)
def _source_line(stack_trace: str) -> str:
    frames = [(PurePath(file), line, text) for file, line, text in _FRAME.findall(stack_trace)]
    frames = [frame for frame in frames if frame[0].parts[-3:-1] != ("ingot", "frontend")]
    # A model made of PyTorch's layers alone has no line but theirs.
    frames = [frame for frame in frames if not is_pytorch_file(frame[0])] or frames
    if not frames:
        return ""
    file, line, text = frames[-1]
    return f"{file.name}:{line}: {text.strip()}".removesuffix(": ")


def is_pytorch_file(file: PurePath) -> bool:
    """By its name alone, since a saved program may come from another machine."""
    pairs = zip(file.parts, file.parts[1:], strict=False)
    return any(outer.endswith("-packages") and inner == "torch" for outer, inner in pairs)
