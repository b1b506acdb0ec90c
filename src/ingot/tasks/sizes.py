"""Sizes that a task's program reads from data."""

from typing import Any

import torch
from torch import Tensor


def size_from(count: Tensor, least: int = 0, most: int | None = None) -> Any:
    """Reads a size from data, and tells the tracer its range."""
    size: Any = count.item()
    torch._check(size >= least)  # type: ignore[no-untyped-call,unused-ignore]
    if most is not None:
        torch._check(size <= most)  # type: ignore[no-untyped-call,unused-ignore]
    return size
