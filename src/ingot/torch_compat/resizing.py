"""Keeps the resizing operators whole in a trace, forward and backward.

PyTorch's rules for them resample an axis that eager copies or doubles, and round positions in
another way, so that they pick other elements.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_impls import op_implementations_dict as fake_kernels

from ingot.torch_compat.operators import COMPOSITE, aten

_NAMES = (
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_AUTOGRAD = torch._C.DispatchKey.Autograd


@contextlib.contextmanager
def whole_resizing() -> Iterator[None]:
    with contextlib.ExitStack() as undo:

        def change(table: dict[Any, Any], key: object, rule: object) -> None:
            if key in table:
                undo.callback(table.__setitem__, key, table.pop(key))
            if rule is not None:
                table[key] = rule
                undo.callback(table.pop, key)

        for name in _NAMES:
            packet, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
            change(packet.default.py_kernels, _AUTOGRAD, None)
            if COMPOSITE in packet.default.py_kernels:
                # It stays a composite, since export lists those once for the whole process.
                change(packet.default.py_kernels, COMPOSITE, lambda *_, **__: NotImplemented)
            for key in (_AUTOGRAD, COMPOSITE):
                # The kernel in C++ would fix the sizes.
                change(packet.vec.py_kernels, key, functools.partial(_with_lengths, packet.default))
            # Not a decomposition: modules that load during the trace would copy it and keep it.
            change(fake_kernels, backward, _fake_gradient)
            for operator in (packet.default, packet.vec):
                operator._dispatch_cache.clear()
                undo.callback(operator._dispatch_cache.clear)
        yield


def _with_lengths(operator: Any, image: torch.Tensor, lengths: Any, *rest: Any) -> Any:
    *aligned, factors = rest
    lengths = upsample_compute_output_size(image.shape, lengths, factors)  # type: ignore[no-untyped-call]
    return operator(image, lengths, *aligned, *factors or ())


def _fake_gradient(mode: Any, _: object, gradient: Any, *args: Any, **__: object) -> Any:
    """PyTorch's own shape rule is in C++, and would fix the sizes."""
    input_shape = args[1]
    with mode:
        empty = gradient.new_empty(input_shape)
        return empty.contiguous(memory_format=suggest_memory_format(gradient))
