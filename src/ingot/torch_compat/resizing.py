"""Keeps the resizing operators from being decomposed in a trace, forward and backward.

In all versions, PyTorch's decompositions resample an axis that eager copies or doubles, and round
positions differently, so that they pick other elements.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_impls import op_implementations_dict as fake_kernels

from ingot.torch_compat.operators import AUTOGRAD, COMPOSITE, aten
from ingot.torch_compat.patches import Patches

_NAMES = (
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)


@contextlib.contextmanager
def whole_resizing() -> Iterator[None]:
    with Patches() as patch:
        for name in _NAMES:
            packet, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
            patch.kernel(packet.default, AUTOGRAD, None)
            if COMPOSITE in packet.default.py_kernels:
                # It must stay a composite, since export lists those once for the whole process.
                patch.kernel(packet.default, COMPOSITE, lambda *_, **__: NotImplemented)
            for key in (AUTOGRAD, COMPOSITE):
                # The C++ kernel would make the sizes static.
                patch.kernel(packet.vec, key, functools.partial(_with_lengths, packet.default))
            # Not a decomposition: modules that load during the trace would copy it and keep it.
            patch.entry(fake_kernels, backward, _fake_gradient)
        yield


def _with_lengths(operator: Any, image: torch.Tensor, lengths: Any, *rest: Any) -> Any:
    *aligned, factors = rest
    lengths = upsample_compute_output_size(image.shape, lengths, factors)  # type: ignore[no-untyped-call]
    return operator(image, lengths, *aligned, *factors or ())


def _fake_gradient(mode: Any, _: object, gradient: Any, *args: Any, **__: object) -> Any:
    """Replaces PyTorch's shape rule, which is in C++ and would make the sizes static."""
    input_shape = args[1]
    with mode:
        empty = gradient.new_empty(input_shape)
        return empty.contiguous(memory_format=suggest_memory_format(gradient))
