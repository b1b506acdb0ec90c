"""Decides whether a result is right: against eager, and failing that against eager in float64."""

import functools

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_utils import set_default_dtype
from torch.testing._internal.opinfo.core import DecorateInfo

from .eligibility import IneligibleError, run_eagerly
from .unspecified import determined

ERROR_FACTOR = 3
"""Measured against float64, our largest error may be this many times eager's."""

DEFAULT, DECLARED, FLOAT64 = GROUNDS = "default tolerance", "declared tolerance", "float64"
"""The grounds on which a result passes, strictest first."""

_TESTS_OF_VALUES = (None, "test_noncontiguous_samples", "test_numpy_ref", "test_comprehensive")
"""Tolerances that an OpInfo declares for other tests, such as those of gradients, are not ours."""


class WrongError(Exception):
    pass


def judge(info, sample, actual, expected, whole=False):
    """The weakest ground that a part of `actual` needs. It raises `WrongError` if there is none."""

    def compared(observed):
        results = observed.results if whole else determined(info, sample, observed.results)
        return [*results, *observed.inputs]

    @functools.cache
    def exact():
        try:
            with set_default_dtype(torch.float64):
                return compared(run_eagerly(sample.map(_widened)))
        except IneligibleError:
            return None

    kinds = [list(map(_kind, observed.results)) for observed in (actual, expected)]
    if kinds[0] != kinds[1]:
        raise WrongError(f"the results are {kinds[0]}, not {kinds[1]}")
    try:
        parts = compared(actual)
    except (IndexError, RuntimeError) as error:
        raise WrongError(f"its indices are not valid: {error}") from error
    grounds = [DEFAULT]
    for at, pair in enumerate(zip(parts, compared(expected), strict=True)):
        ours, theirs = map(_tensor, pair)
        tolerance = default_tolerances(theirs)
        if _close(ours, theirs, tolerance).all():
            continue
        if _close(ours, theirs, _declared(info, theirs.dtype, tolerance)).all():
            grounds.append(DECLARED)
        elif exact() and _is_as_accurate(ours, theirs, _tensor(exact()[at]), tolerance):
            grounds.append(FLOAT64)
        else:
            raise WrongError(f"value {at} {_difference(ours, theirs, tolerance)}")
    return max(grounds, key=GROUNDS.index)


def _kind(result):
    return (
        f"{result.dtype}{list(result.shape)}" if torch.is_tensor(result) else type(result).__name__
    )


def _tensor(result):
    return result if torch.is_tensor(result) else torch.tensor(result)


def _widened(leaf):
    if torch.is_tensor(leaf) and leaf.is_floating_point():
        return leaf.double()
    return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf


def _wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _close(ours, theirs, tolerance):
    if not (ours.is_floating_point() or ours.is_complex()):
        return ours == theirs
    return torch.isclose(_wide(ours), _wide(theirs), *tolerance, equal_nan=True)


def _declared(info, dtype, tolerance):
    rtol, atol = tolerance
    for entry in info.decorators:
        if isinstance(entry, DecorateInfo):
            ours = entry.device_type in (None, "cpu") and entry.test_name in _TESTS_OF_VALUES
            decorators = entry.decorators if ours and entry.active_if else ()
        else:
            decorators = [entry]
        for decorator in decorators:
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
            elif isinstance(decorator, precisionOverride):
                atol = max(atol, decorator.d.get(dtype, 0))
    return rtol, atol


def _is_as_accurate(ours, theirs, exact, tolerance):
    """Errors count in tolerances, so that large elements do not excuse the small ones."""
    if exact.shape != theirs.shape or not (ours.is_floating_point() or ours.is_complex()):
        return False
    rtol, atol = tolerance
    our_error, their_error = (
        (_wide(x) - exact).abs() / (atol + rtol * exact.abs()) for x in (ours, theirs)
    )
    allowed = ERROR_FACTOR * their_error.nan_to_num(nan=0, posinf=0).max()
    agrees = _close(ours, theirs, tolerance) | _close(ours, exact, tolerance)
    return bool((agrees | (our_error <= allowed)).all())


def _difference(ours, theirs, tolerance):
    differs = ~_close(ours, theirs, tolerance)
    index = tuple(differs.nonzero()[0].tolist())
    return (
        f"differs in {int(differs.sum())} of {differs.numel()} elements; "
        f"at {list(index)} it is {ours[index].item()}, not {theirs[index].item()}"
    )
