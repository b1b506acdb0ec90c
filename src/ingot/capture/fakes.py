"""Catches the cases in which a trace's fake tensors would silently act unlike real ones."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ingot import torch_compat
from ingot.capture.python.observer import Observer
from ingot.lower.origins import is_framework_file


@contextlib.contextmanager
def uncaught_failures() -> Iterator[None]:
    """Re-raises any data-dependent error that the model caught, which sent it down a wrong path."""
    with torch_compat.errors_about_values() as failures:
        yield
    for error in failures:
        # A traceback starts at the frame that caught it. PyTorch catches some on purpose.
        catchers = traceback.extract_tb(error.__traceback__, 1)
        if catchers and not is_framework_file(catchers[0].filename):
            raise error


def refusing_numpy(observer: Observer) -> contextlib.AbstractContextManager[None]:
    def numpy(tensor: Tensor, **_: Any) -> None:
        observer.refuse("converts a tensor to NumPy", "use PyTorch's operators")

    return torch_compat.fake_tensor_attributes({"numpy": numpy})
