"""Lets a model choose its path or its sizes by a buffer that holds one integer or truth value.

Export does not look at the values of buffers, so it cannot follow such a model by itself.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ingot import torch_compat
from ingot.capture.modules import all_buffers, own_buffers
from ingot.errors import UnsupportedError


@dataclass(frozen=True)
class Setting:
    module: nn.Module
    name: str
    value: int

    @property
    def buffer(self) -> torch.Tensor | None:
        return own_buffers(self.module).get(self.name)


def settings_of(roots: Sequence[nn.Module]) -> list[Setting]:
    return [
        Setting(module, name, int(buffer))
        for module, name, buffer in all_buffers(roots)
        if buffer.numel() == 1 and not (buffer.is_floating_point() or buffer.is_complex())
    ]


@contextlib.contextmanager
def as_literals(settings: Sequence[Setting]) -> Iterator[None]:
    """Within a trace, hides each buffer behind a tensor whose value the tracer knows.

    The graph checks that the buffer still has that value, as another entry point may change it.
    """
    with contextlib.ExitStack() as undo:
        hidden = []
        for setting in settings:
            buffer = setting.buffer
            assert buffer is not None
            nested = _nested(setting.value, buffer.ndim)
            literal = vars(setting.module)[setting.name] = torch.tensor(nested, dtype=buffer.dtype)
            undo.callback(vars(setting.module).pop, setting.name, None)
            hidden.append((setting, buffer, literal))
            message = f"the buffer '{setting.name}' steers the model, and must stay {setting.value}"
            torch.ops.aten._assert_async((buffer == setting.value).all(), message)
        yield
        for setting, buffer, literal in hidden:
            value = literal.item()
            if (
                setting.buffer is not buffer
                or isinstance(value, torch_compat.Symbolic)
                or value != setting.value
            ):
                raise UnsupportedError(
                    f"the model's control flow or sizes depend on tensors, and it changes the "
                    f"buffer '{setting.name}'; compute both ways and choose with torch.where, "
                    "or to index by it, give it an axis, as in cache[:, position[None]]"
                )


def _nested(value: int, rank: int) -> object:
    return [_nested(value, rank - 1)] if rank else value
