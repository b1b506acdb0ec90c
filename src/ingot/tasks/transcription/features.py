"""The log-mel features of one window of a recording of any length."""

from typing import Any

import torch
from torch import Tensor, nn

_DECADES = 8
"""What is further than this below the recording's loudest bin is raised to there."""


class LogMel(nn.Module):
    """It has no matrix product, which a lower precision would round."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.hop, self.window = int(extractor.hop_length), int(extractor.nb_max_frames)
        self.taper = nn.Buffer(torch.hann_window(extractor.n_fft))
        filters = torch.from_numpy(extractor.mel_filters).float().T
        weights, bins = filters.topk(int(filters.count_nonzero(1).max()))
        self.weights, self.bins = nn.Buffer(weights), nn.Buffer(bins)

    def length(self, samples: Tensor) -> Tensor:
        """In samples. Silence makes a short recording as long as a window."""
        return torch.full((), samples.shape[0]).clamp(min=self.window * self.hop)

    def frames(self, samples: Tensor) -> Tensor:
        return self.length(samples) // self.hop

    def loudest(self, samples: Tensor) -> Tensor:
        loudest, first = torch.tensor(-torch.inf), torch.tensor(0)
        while first < self.frames(samples):
            loudest = loudest.maximum(self._levels(samples, first).max())
            first = first + self.window
        return loudest

    def forward(self, samples: Tensor, first: Tensor, loudest: Tensor) -> Tensor:
        """Gives [1, mels, window] from the frame `first` on, with zeros past the end."""
        scaled = (self._levels(samples, first).maximum(loudest - _DECADES) + 4) / 4
        is_there = first + torch.arange(self.window) < self.frames(samples)
        return torch.where(is_there, scaled, 0)[None]

    def _levels(self, samples: Tensor, first: Tensor) -> Tensor:
        """The last frame stands in for those past the end."""
        frames = (first + torch.arange(self.window)).clamp(max=self.frames(samples) - 1)
        size, last = len(self.taper), self.length(samples) - 1
        places = (frames[:, None] * self.hop + torch.arange(size) - size // 2).abs()
        places = last - (last - places).abs()  # Both ends are mirrored.
        count = samples.shape[0]
        sound = torch.where(places < count, samples[places.clamp(max=count - 1)], 0)
        powers = torch.view_as_real(torch.fft.rfft(sound * self.taper)).square().sum(2).T
        mels: Tensor = (powers[self.bins] * self.weights[..., None]).sum(1)
        return mels.clamp(min=1e-10).log10()
