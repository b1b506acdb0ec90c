"""Turns failures of capture into short messages, and silences PyTorch's own output."""

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Node, map_arg

from ingot import torch_compat
from ingot.errors import IngotError, UnsupportedError
from ingot.ir.graph import Origin
from ingot.lower.origins import user_frames

INPUTS = "ingot_inputs"
"""The parameter that takes the flat inputs during export."""

_DTYPE_ERROR = re.compile(r"not implemented for '|dtype|scalar type")
_MAX_PLACES = 3
_EXPORT_LIMITS = {
    "is mutated in the forward method": (
        "the model changes a tensor that no attribute or variable holds; keep it in an attribute"
    ),
    "Tensor, or FakeScriptObject key": (
        "this PyTorch cannot export a model that holds a custom object; use 2.13 or newer"
    ),
    "expected compiled_fn to be GraphModule": (
        "the model changes a buffer that shares memory with another; "
        "keep one buffer, and take views of it in forward"
    ),
}
"""For each limitation of export: a fragment of its error, and the message to show instead."""
_SIZE_LIMITS = {
    "unhashable type: non-nested SymInt": (
        "looks up a dynamic size or a counter in a dict or a set",
        "compare it with each key instead; for MultiStepLR, use a LambdaLR that does so",
    ),
    "Cannot call storage_offset() on tensor with symbolic": (
        "takes a derivative that PyTorch has only for static sizes",
        "leave the sizes static, and pad the inputs to them",
    ),
}
"""The same for what PyTorch cannot do with symbolic sizes, with a remedy."""


@dataclass(frozen=True)
class Problem:
    """A call that cannot be compiled. The reason ends with a remedy."""

    origin: Origin
    reason: str


def unsupported(
    problems: Iterable[Problem], heading: str = "Ingot cannot compile this model:"
) -> UnsupportedError:
    """Makes one error that lists each operator and reason once, with the places that call it."""
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for problem in problems:
        origin = problem.origin
        places = groups.setdefault((origin.operator, problem.reason), {})
        if origin.line:
            places.setdefault(origin.line, f"  (in {origin.module})" if origin.module else "")
    lines = [heading]
    for (operator, reason), places in groups.items():
        lines.append(f"  {operator}: {reason}")
        lines += [f"    at {line}{module}" for line, module in places.items()][:_MAX_PLACES]
        if len(places) > _MAX_PLACES:
            lines.append(f"    and at {len(places) - _MAX_PLACES} more")
    return UnsupportedError("\n".join(lines))


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def rejected_dtypes(node: Node) -> str | None:
    """Returns eager's error if it has no kernel for a call's dtypes, which tracers often miss."""

    def number(example: Any) -> Any:
        if not isinstance(example, torch.SymInt):
            return example
        size = torch_compat.example_size(example)
        return 2 if size is None else size  # A size from data has no example.

    def real(argument: Node) -> Any:
        example = argument.meta.get("val")
        if not isinstance(example, torch.Tensor):
            return number(example)
        return torch.zeros([number(x) for x in example.shape], dtype=example.dtype, device="cpu")

    if not isinstance(node.target, torch_compat.OpOverload) or node.target.namespace != "aten":
        return None
    try:
        node.target(*map_arg(node.args, real), **map_arg(node.kwargs, real))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        # Eager may also reject the zeros, which says nothing about the dtypes.
        return first_line(error) if _DTYPE_ERROR.search(str(error)) else None
    return None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences PyTorch, which logs and warns about its internals and errors that it also raises."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def explained(ports: Sequence[str], examples: Mapping[str, Any] = {}) -> Iterator[None]:
    """Turns a failure of export into one IngotError, and hides the graph that export prints."""
    with contextlib.redirect_stderr(io.StringIO()), torch_compat.narrowings() as narrowings:
        try:
            yield
        except IngotError:
            raise
        except Exception as error:  # The model's own code runs here, and may raise anything.
            # Export reports a violated range only once the model has returned.
            blamed = (x.stack for x in reversed(narrowings) if x.size in str(error))
            narrowed_at = next(filter(None, map(place_of, blamed)), "")
            raise _explain(error, ports, examples, narrowed_at) from error


def explain_trace(error: BaseException) -> UnsupportedError:
    """Explains a failure to trace a function that runs eagerly, and so is not itself at fault."""
    explained = _explain(error, (), {})
    text = str(explained).replace("torch.export cannot capture the model", "it cannot be traced")
    return UnsupportedError(text.replace("the model's", "its"))


def needs_values(error: BaseException) -> bool:
    return "DataDependent" in type(error).__name__


def place_of(stack: Sequence[traceback.FrameSummary]) -> str:
    """Formats the innermost line of the model's code as " at file:line (text)", or ""."""
    return "".join(map(format_frame, user_frames(stack)[-1:]))


def format_frame(frame: traceback.FrameSummary) -> str:
    text = f" ({frame.line})" if frame.line else ""
    return f" at {Path(frame.filename).name}:{frame.lineno}{text}"


def _explain(
    error: BaseException, ports: Sequence[str], examples: Mapping[str, Any], narrowed_at: str = ""
) -> IngotError:
    stack = traceback.extract_tb(error.__traceback__)
    place = place_of(stack)
    if needs_values(error):
        return UnsupportedError(
            f"the model needs a plain number or truth{place}, which would depend on the values in "
            "a tensor; test it with if, index a tensor or a list with it, or if it "
            "always meets a condition, state that first, as in torch._check(kept.shape[0] > 0)"
        )
    text = str(error).split("The error above occurred")[0].strip() or type(error).__name__
    if isinstance(error, KeyError) and "FakeTensor(" in text:
        return UnsupportedError(
            f"the model makes a key from the text of a tensor{place}; "
            "index a list or a ModuleList with the tensor instead"
        )
    for symptom, meaning in _EXPORT_LIMITS.items():
        if symptom in text:
            return UnsupportedError(meaning)
    for symptom, (fault, remedy) in _SIZE_LIMITS.items():
        if symptom in text:
            return UnsupportedError(f"the model {fault}{place}; {remedy}")
    input_names = rf"(?:\w+\[')?{INPUTS}(?:'\])?|(?<=dimension )inputs"
    text = re.sub(rf"(?:{input_names})\[(\d+)\]", lambda m: ports[int(m[1])], text)
    heading, *details = text.splitlines()
    if heading.startswith(("Constraints violated", "Found the following conflicts")):
        causes = "; ".join(filter(None, (line.strip(" -.") for line in details)))
        if re.search(r"specialized|static shape|\w = \d+(;|$)", causes):
            causes += "; a list as long as a size, or one indexed by it, fixes that size"
        if len(ports) > 1:
            causes += "; an axis that must equal one of another input has to be dynamic there too"
        causes = causes.replace(":;", ":")
        return IngotError(f"the model does not allow these dynamic shapes{narrowed_at}: {causes}")
    # The examples are the usual cause: a shape instead of a tensor, float64, an extra tuple.
    given = ", ".join(f"{name} is {_describe(example)}" for name, example in examples.items())
    given = f" (in the example inputs, {given})" if given else ""
    return IngotError(f"torch.export cannot capture the model{place}: {heading}{given}")


def _describe(example: Any) -> str:
    if isinstance(example, torch.Tensor | np.ndarray) and not getattr(example, "is_nested", False):
        return f"{str(example.dtype).removeprefix('torch.')}{list(example.shape)}"
    return f"of type {type(example).__name__}"
