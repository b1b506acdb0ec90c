"""Builds one model as a user would, and decides whether it is right."""

import copy
import dataclasses
import itertools
import math
import tempfile
import time
import traceback
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

import ingot
from tests.helpers.architectures import Inputs, tensors_of

OUTCOMES = "right", "refused", "wrong", "crashed"
CALLS = 3
MOST_ERROR = 1e-5
ROUNDING_FACTOR, MOST_ROUNDING = 4, 1e-3
"""A larger error is rounding if eager is about as far from float64, up to that limit."""
LEAST_RESPONSE = 20 * MOST_ERROR


@dataclasses.dataclass
class Result:
    outcome: str
    axes: str = "all"
    """Which of the axes that the case asks for were dynamic: "all", "batch" or "none"."""
    message: str = ""
    """What failed. For a model that is right with fewer axes, why it was refused with all."""
    error: float = 0.0
    library_bytes: int = 0
    seconds: float = 0.0


class WrongError(Exception):
    pass


def distance(actual, expected):
    """The relative error in the 2-norm. Integers and infinities must be equal."""
    if actual.shape != expected.shape:
        return math.inf
    if torch.equal(actual, expected):
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    # Masks are often the least float, which would drown all other elements.
    usual = expected.abs() < 1e30
    if not torch.equal(actual[~usual], expected[~usual].to(actual.dtype)):
        return math.inf
    actual, expected = (x[usual].to(torch.complex128) for x in (actual, expected))
    error = (actual - expected).norm() / expected.norm()
    return float(error.nan_to_num(math.inf, math.inf))


def _in_float64(module, arguments):
    """No outputs if the model cannot run so, which leaves the plain tolerance."""
    wide = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, arguments
    )
    try:
        return tensors_of(copy.deepcopy(module).double()(**wide))
    except RuntimeError:
        return {}


def _calls(inputs):
    sizes = itertools.islice(itertools.cycle(inputs.sizes), max(CALLS, len(inputs.sizes)))
    return ((x, inputs.make(*x)) for x in sizes)


def compare(model, module, inputs):
    """The largest error of any output in any call. Raises `WrongError` if one is too large."""
    errors = []
    for sizes, arguments in _calls(inputs):
        actual = tensors_of(model(**copy.deepcopy(arguments)))
        expected, exact = tensors_of(module(**copy.deepcopy(arguments))), None
        kinds = [{path: x.dtype for path, x in found.items()} for found in (actual, expected)]
        if kinds[0] != kinds[1]:
            raise WrongError(f"the outputs are {kinds[0]}, but eager's are {kinds[1]}")
        for path in expected:
            errors.append(error := distance(actual[path], expected[path]))
            if error <= MOST_ERROR:
                continue
            exact = _in_float64(module, arguments) if exact is None else exact
            ours, eagers = (
                distance(x[path], exact.get(path, expected[path])) for x in (actual, expected)
            )
            if error > MOST_ROUNDING or ours > ROUNDING_FACTOR * eagers:
                raise WrongError(
                    f"{path} is off by {error:.1e} for sizes {sizes}, "
                    f"where eager is {eagers:.1e} from float64"
                )
    return max(errors)


def check_case(module, inputs):
    """Eager must take each size and respond to its inputs, or the comparison would be empty."""
    first, *others = (tensors_of(module(**arguments)) for _, arguments in _calls(inputs))
    if any(x.isnan().any() for found in (first, *others) for x in found.values()):
        raise ValueError("eager gives NaN")
    second = tensors_of(module(**inputs.make(*inputs.sizes[0])))
    response = max(distance(second[path], first[path]) for path in first)
    if response < LEAST_RESPONSE:
        raise ValueError(f"other inputs change eager's outputs by only {response:.1e}")


def _attempts(inputs):
    """What a user would try after each refusal."""
    yield "all", inputs
    shapes = inputs.dynamic_shapes
    batched = {
        name: {0: axes[0]} if isinstance(axes, dict) and _is_batch(axes.get(0)) else None
        for name, axes in shapes.items()
    }
    if any(batched.values()) and len(inputs.sizes[0]) > 1:
        sizes = tuple((x[0], *inputs.sizes[0][1:]) for x in inputs.sizes)
        yield "batch", Inputs(inputs.make, sizes, batched)
    yield "none", inputs.static()


def _is_batch(dim):
    return getattr(dim, "__name__", None) == "batch"


def _judge(case):
    module, refusals = case.make(), []
    check_case(module, case.inputs)
    for axes, inputs in _attempts(case.inputs):
        with tempfile.TemporaryDirectory() as folder:
            try:
                example = inputs.make(*inputs.sizes[0])
                ingot.build(module, example, out=folder, dynamic_shapes=inputs.dynamic_shapes)
                error = compare(ingot.load(folder), module, inputs)
            except WrongError as fault:
                return Result("wrong", axes, str(fault))
            except (ingot.ToolchainError, ingot.FormatError):
                raise  # Faults of Ingot or the machine, and no verdict on the model.
            except ingot.IngotError as refusal:
                refusals.append(f"{type(refusal).__name__}: {refusal}")
                continue
            size = Path(folder, "libmodel.so").stat().st_size
            return Result("right", axes, refusals[0] if refusals else "", error, size)
    return Result("refused", "none", refusals[-1])


@torch.no_grad()
def judge(case):
    start = time.monotonic()
    try:
        result = _judge(case)
    except Exception as error:
        result = Result("crashed", message=f"{error!r}\n{traceback.format_exc(-12)}")
    return dataclasses.replace(result, seconds=round(time.monotonic() - start, 1))
