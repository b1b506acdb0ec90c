"""Mends where the fake tensors of a trace would act unlike real ones, with no error to show it."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ingot import torch_compat
from ingot.capture.python.observer import Observer
from ingot.lower.origins import is_library_file


@contextlib.contextmanager
def uncaught_failures() -> Iterator[None]:
    """Raises again any failure of a fake tensor to give a value that the model has caught.

    Such a model would be traced down the wrong path.
    """
    with torch_compat.errors_about_values() as failures:
        yield
    for error in failures:
        # A traceback starts where it was caught. PyTorch itself tries such things, and goes on.
        catchers = traceback.extract_tb(error.__traceback__, 1)
        if catchers and not is_library_file(catchers[0].filename):
            raise error


@contextlib.contextmanager
def faithful_in_export(observer: Observer) -> Iterator[None]:
    def numpy(tensor: Tensor, **_: Any) -> None:
        observer.refuse("converts a tensor to NumPy", "use PyTorch's operators")

    with uncaught_failures(), torch_compat.stand_in_attributes({"numpy": numpy}):
        yield
