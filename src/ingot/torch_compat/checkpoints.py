"""Refuses random numbers that a checkpoint would draw again within the trace of a build.

In all versions it rewinds PyTorch's generator for that, which no trace records. The gradients would
belong to other numbers than the results.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ingot.torch_compat.operators import draws, intercepted
from ingot.torch_compat.refusals import refusal
from ingot.torch_compat.tensors import is_in_backward
from ingot.torch_compat.tracers import is_traced_below_autograd


def without_replayed_draws() -> contextlib.AbstractContextManager[Any]:
    original = torch.random.fork_rng

    @contextlib.contextmanager
    def fork_rng(*args: Any, **kwargs: Any) -> Iterator[None]:
        recomputes = is_in_backward() and is_traced_below_autograd()
        watching = intercepted(_refuse_draw) if recomputes else contextlib.nullcontext()
        with original(*args, **kwargs), watching:
            yield

    return mock.patch.object(torch.random, "fork_rng", fork_rng)


def _refuse_draw(operator: Any, args: Any, kwargs: Any) -> Any:
    if draws(operator):
        raise refusal("draws random numbers inside a checkpoint", "call the function directly")
    return operator(*args, **kwargs)
