"""Forward and backward passes over images, at the ties and edges that random samples miss."""

import itertools
from functools import partial

import torch
from torch.nn import functional

SPATIAL = {1: (9,), 2: (6, 7), 3: (4, 5, 4)}
SMOOTH = ("bilinear", "bicubic")
RESIZES = [{"size": 5}, {"size": (1, 16)}, *({"scale_factor": x} for x in (2, 1.15, 1.1, 0.4))]


def image(rank):
    return (torch.randn(2, 2, *SPATIAL[rank]) * 2).round()


def both_passes(function, *inputs):
    result = function(*(x.requires_grad_(x.is_floating_point()) for x in inputs))
    if result.requires_grad:
        result.backward(torch.randn_like(result) / 8)


def resize(dtype, **keywords):
    pixels = image(2) if dtype is torch.float32 else torch.randint(256, (1, 3, 6, 7), dtype=dtype)
    both_passes(partial(functional.interpolate, **keywords), pixels)


def sample(rank, mode, padding, aligned):
    keywords = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    grid = torch.randint(-20, 21, (2, *(4,) * rank, rank)) / 8
    both_passes(partial(functional.grid_sample, **keywords), image(rank), grid)


def pool(rank, name, *arguments):
    both_passes(lambda x: getattr(functional, f"{name}{rank}d")(x, *arguments), image(rank))


def convolve(name, rank, *settings):
    def function(x, weight, bias):
        return getattr(functional, f"{name}{rank}d")(x, weight, bias, *settings)

    both_passes(function, image(rank), torch.randn(2, 1, *(3,) * rank), torch.randn(2))


CALLS = [
    *(partial(convolve, "conv", rank, 2, 3, 2, 2) for rank in SPATIAL),
    *(partial(convolve, "conv_transpose", rank, 1, 0, 1, 2, 2) for rank in SPATIAL),
    *(
        partial(resize, dtype, mode=mode, antialias=antialias, align_corners=aligned, **way)
        for dtype, mode, way in itertools.product((torch.float32, torch.uint8), SMOOTH, RESIZES)
        for antialias, aligned in itertools.product((False, True), repeat=2)
    ),
    *(
        partial(resize, torch.float32, mode=mode, **way)
        for mode, way in itertools.product(("nearest", "nearest-exact"), RESIZES)
    ),
    *(
        partial(sample, rank, mode, padding, aligned)
        for rank in (2, 3)
        for mode in ("nearest", *SMOOTH)[: 5 - rank]
        for padding, aligned in itertools.product(("zeros", "border", "reflection"), (False, True))
    ),
    *(
        partial(pool, rank, *way)
        for rank in (2, 3)
        for way in [
            ("avg_pool", 3, 2, 1, True, True),
            ("avg_pool", 2, 3, 1, True, False),
            ("avg_pool", 3, 1, 0, False, True, 2),
            ("adaptive_avg_pool", 9),
            ("adaptive_max_pool", 3),
            ("fractional_max_pool", 2, 2),
        ]
    ),
]
