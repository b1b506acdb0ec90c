"""Lets a model's control flow or sizes depend on a buffer that holds one integer or bool.

Export does not look at the values of buffers, so it cannot follow such a model by itself.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ingot import torch_compat


class ChangedBufferError(Exception):
    """The model changes a buffer that was taken for a literal."""


@dataclass(frozen=True)
class ControlBuffer:
    module: nn.Module
    name: str
    value: int
    memory: int

    @property
    def buffer(self) -> torch.Tensor | None:
        return torch_compat.buffers_of(self.module).get(self.name)


def find_all(roots: Sequence[nn.Module]) -> list[ControlBuffer]:
    return [
        ControlBuffer(module, name, int(buffer), torch_compat.memory_id(buffer))
        for module in dict.fromkeys(x for root in roots for x in root.modules())
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.numel() == 1 and not (buffer.is_floating_point() or buffer.is_complex())
    ]


@contextlib.contextmanager
def as_literals(controls: Sequence[ControlBuffer]) -> Iterator[None]:
    """Within a trace, shadows each buffer with a constant whose value the tracer knows.

    The graph checks that the buffer still has that value, as restored state may have another.
    """
    with contextlib.ExitStack() as undo:
        hidden, versions = [], []
        for control in controls:
            buffer = control.buffer
            assert buffer is not None
            nested = _nested(control.value, buffer.ndim)
            literal = vars(control.module)[control.name] = torch.tensor(nested, dtype=buffer.dtype)
            undo.callback(vars(control.module).pop, control.name, None)
            hidden.append((control, buffer, literal))
            versions.append(torch_compat.count_writes(literal))
            message = f"the buffer '{control.name}' steers the model, and must stay {control.value}"
            torch.ops.aten._assert_async((buffer == control.value).all(), message)
        try:
            yield
        except BaseException:  # A write in the arm of a branch stops the trace.
            for (control, _, literal), version in zip(hidden, versions, strict=True):
                if torch_compat.count_writes(literal) != version:
                    raise ChangedBufferError(control.name) from None
            raise
        for control, buffer, literal in hidden:
            value = literal.item()
            if (
                control.buffer is not buffer
                or isinstance(value, torch_compat.Symbolic)
                or value != control.value
            ):
                raise ChangedBufferError(control.name)


def _nested(value: int, rank: int) -> object:
    return [_nested(value, rank - 1)] if rank else value
