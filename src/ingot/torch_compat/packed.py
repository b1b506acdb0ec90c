"""What a trace of packed sequences needs of PyTorch's private names and of its layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from ingot.torch_compat.operators import aten
from ingot.torch_compat.tensors import is_fake

PACKS = (torch._pack_padded_sequence, aten._pack_padded_sequence.default)
PADS_PACKED = (torch._pad_packed_sequence, aten._pad_packed_sequence.default)
PADS_LIST = (torch._C._nn.pad_sequence, aten.pad_sequence.default)


@contextlib.contextmanager
def any_packed_batch() -> Iterator[None]:
    """Leaves the check of a state's batch size to the run, if the sequence is packed.

    In all versions, a recurrent layer takes `int(batch_sizes[0])` for it, which a trace cannot.
    """

    def lenient(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def expected(layer: nn.RNNBase, data: torch.Tensor, batch_sizes: Any) -> Any:
            if batch_sizes is None or not is_fake(batch_sizes):
                return original(layer, data, batch_sizes)
            layers, _, width = original(layer, data, [0])
            return layers, mock.ANY, width

        return expected

    methods = (nn.RNNBase, "get_expected_hidden_size"), (nn.LSTM, "get_expected_cell_size")
    with contextlib.ExitStack() as undo:
        for kind, name in methods:
            undo.enter_context(mock.patch.object(kind, name, lenient(getattr(kind, name))))
        yield
