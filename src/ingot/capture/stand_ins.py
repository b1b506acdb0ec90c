"""Mends where the tensors of a trace would act unlike real ones without an error to show it."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ingot.errors import UnsupportedError
from ingot.frontend import torch_private
from ingot.frontend.diagnostics import place_of
from ingot.frontend.origins import is_library_file


@contextlib.contextmanager
def uncaught_failures() -> Iterator[list[Exception]]:
    """A model that catches a stand-in's failure to give a value is traced down the wrong path.

    Such an error is raised again at the end. The list takes others of the kind.
    """
    with torch_private.errors_about_values() as failures:
        yield failures
    for error in failures:
        # A traceback starts where it was caught. PyTorch itself tries such things, and goes on.
        catchers = traceback.extract_tb(error.__traceback__, 1)
        if catchers and not is_library_file(catchers[0].filename):
            raise error


@contextlib.contextmanager
def faithful_in_export() -> Iterator[None]:
    def numpy(tensor: Tensor, **_: Any) -> None:
        failures.append(_refusal("converts a tensor to NumPy", "use PyTorch's operators"))
        raise failures[-1]

    def assign(tensor: Tensor, new: Tensor) -> None:
        failures.append(_refusal("assigns to .data", "write .data.copy_(...) instead"))
        raise failures[-1]

    # Export loses track of what `.data` gives, and drops an assignment to it.
    overrides = {"data": property(Tensor.detach, assign), "numpy": numpy}
    with uncaught_failures() as failures, torch_private.stand_in_attributes(overrides):
        yield


def _refusal(deed: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"the model {deed}{place_of(traceback.extract_stack())}; {remedy}")
