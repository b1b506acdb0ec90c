"""Corrects what torchvision tells a tracer about its operators."""

import contextlib
from typing import Any
from unittest import mock

from torch._library.fake_impl import FakeImplCtx


def any_number_of_boxes() -> contextlib.AbstractContextManager[object]:
    """Lets `nms` keep 0 boxes or 1. Up to torchvision 0.29, its shape rule promises 2 or more.

    A trace would assert that, and leave out the model's code for an empty result.
    """
    original = getattr(FakeImplCtx, "create_unbacked_symint", None)

    def create(context: Any, **limits: Any) -> Any:
        if original is None or context._op.namespace == "torchvision":
            return context.new_dynamic_size(**limits)
        return original(context, **limits)

    return mock.patch.object(FakeImplCtx, "create_unbacked_symint", create, create=True)
