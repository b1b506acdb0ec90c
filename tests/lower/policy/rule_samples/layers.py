"""Calls of layers whose operators are not named like them, and of their backward passes."""

from functools import partial

import torch
from torch.nn import functional

aten = torch.ops.aten


def _both_ways(function, *shapes, **options):
    def call():
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        result = function(*inputs, **options)
        if torch.is_grad_enabled():
            result.backward(torch.randn_like(result))

    return call


def _image(rank):
    return (2, 3, 5, 4, 6)[: rank + 2]


def _resizings(rank, mode, **options):
    for scale in ({"size": (7, 3, 4)[:rank]}, {"scale_factor": 1.7}):
        yield _both_ways(functional.interpolate, _image(rank), mode=mode, **scale, **options)


def _interpolations():
    for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1):
        for mode in ("nearest", "nearest-exact"):
            yield from _resizings(rank, mode)
        for mode in (linear, "bicubic") if rank == 2 else (linear,):
            for corners in (False, True):
                yield from _resizings(rank, mode, align_corners=corners)
    has_lanczos = hasattr(aten, "_upsample_lanczos2d_aa")
    for mode in ("bilinear", "bicubic", *["lanczos"] * has_lanczos):
        yield from _resizings(2, mode, antialias=True)


_IDS = torch.tensor([[0, 2, 2], [4, 1, 2]])

CALLS = [
    *_interpolations(),
    *(
        _both_ways(functional.pad, _image(rank), pad=(2, 1, 0, 3, 1, 1)[: 2 * rank], mode=mode)
        for rank in (1, 2, 3)
        for mode in ("reflect", "replicate")
    ),
    *(
        _both_ways(functional.affine_grid, (2, n, n + 1), size=_image(n), align_corners=corners)
        for n in (2, 3)
        for corners in (False, True)
    ),
    _both_ways(functional.conv1d, (2, 4, 9), (6, 2, 3), (6,), stride=2, padding=1, groups=2),
    _both_ways(functional.conv2d, (2, 3, 8, 7), (4, 3, 3, 2), stride=(3, 1), dilation=2),
    _both_ways(functional.conv_transpose2d, (2, 4, 3, 3), (4, 3, 3, 2), (3,), stride=2, padding=1),
    _both_ways(partial(torch.conv_tbc, pad=1), (5, 2, 3), (3, 3, 4), (4,)),
    _both_ways(partial(functional.embedding, _IDS), (5, 3), padding_idx=1),
    _both_ways(partial(functional.embedding, _IDS), (5, 3), scale_grad_by_freq=True),
    *(
        _both_ways(torch._weight_norm, (3, 4), gain, dim=dim)
        for dim, gain in enumerate([(3, 1), (1, 4)])
    ),
    lambda: aten.embedding_renorm(torch.randn(5, 3), _IDS, 1.0, 2.0),
]
