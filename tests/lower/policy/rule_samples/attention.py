"""Calls of the fused forms of attention."""

from functools import partial

import torch

aten = torch.ops.aten
_PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
_FUTURE = torch.ones(5, 5).triu(1).bool()
_MASKS = [(None, None), (_FUTURE, 0), (_PADDING, 1), (_FUTURE.expand(2, 3, 5, 5), 2)]


def _random(*shapes):
    return [torch.randn(shape) / 3 for shape in shapes]


def _projections():
    return _random((36, 12), (36,), (12, 12), (12,))


def _attention(mask, kind, average):
    inputs = _random(*[(2, 5, 12)] * 3)
    return aten._native_multi_head_attention(
        *inputs, 12, 3, *_projections(), mask, True, average, kind
    )


def _layer(mask, kind, flag):
    rest = _random(*[(12,)] * 4, (7, 12), (7,), (12, 7), (12,))
    return aten._transformer_encoder_layer_fwd(
        torch.randn(2, 5, 12), 12, 3, *_projections(), flag, flag, 1e-5, *rest, mask, kind
    )


CALLS = [
    lambda: aten._transform_bias_rescale_qkv(*_random((2, 5, 36), (36,)), 3),
    *(
        partial(call, *mask, flag)
        for call in (_attention, _layer)
        for mask in _MASKS
        for flag in (False, True)
    ),
]
