"""Calls for the windows, fake quantization and repeats from a tensor."""

from functools import partial

import torch

_WINDOWS = [
    getattr(torch, f"{name}_window")
    for name in ("hann", "hamming", "blackman", "bartlett", "kaiser")
]
_ZEROS = torch.tensor([0, -3, 5], dtype=torch.int32)

CALLS = [
    *(partial(window, *args) for window in _WINDOWS for args in ((1,), (9,), (8, False))),
    *(partial(x, n, 0.3) for x in (torch.fft.fftfreq, torch.fft.rfftfreq) for n in (1, 6, 7)),
    lambda: torch.fft.fftfreq(5, dtype=torch.float64),
    lambda: torch.hamming_window(8, True, 0.6),
    lambda: torch.hamming_window(8, False, 0.6, 0.3),
    lambda: torch.kaiser_window(8, False, 3.0, dtype=torch.float64),
    lambda: torch.fake_quantize_per_tensor_affine(torch.randn(40), 0.1, 3, 0, 15),
    lambda: torch.fake_quantize_per_channel_affine(
        torch.randn(9, 3), torch.tensor([0.1, 0.3, 0.02]), _ZEROS, 1, -8, 7
    ),
    lambda: torch.repeat_interleave(torch.tensor([0, 4, 2, 0]), output_size=6),
]
