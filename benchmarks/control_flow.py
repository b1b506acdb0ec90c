"""Small programs with branches and loops on data, written so that TorchScript takes them too."""

import torch
from torch import Tensor, nn


class Suppression(nn.Module):
    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        order, kept = scores.argsort(descending=True), []
        area = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        while order.numel() > 0:
            best, order = order[0], order[1:]
            kept.append(best)
            low = torch.maximum(boxes[order, :2], boxes[best, :2])
            shared = (torch.minimum(boxes[order, 2:], boxes[best, 2:]) - low).clamp(min=0).prod(1)
            order = order[shared / (area[order] + area[best] - shared) < 0.3]
        return torch.stack(kept)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.cell, self.out = nn.Embedding(6, 8), nn.GRUCell(8, 8), nn.Linear(8, 6)

    def forward(self, hidden: Tensor) -> Tensor:
        token, tokens = torch.ones(1, dtype=torch.long), []
        for _ in range(40):
            hidden = self.cell(self.letters(token), hidden)
            token = (self.out(hidden) * 50).sin().argmax(1)
            tokens.append(token)
            if token.item() == 0:
                break
        return torch.cat(tokens)


class EarlyExits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(6, 6) for _ in range(24)), nn.Linear(6, 3)

    def forward(self, x: Tensor) -> Tensor:
        chances = x
        for layer in self.layers:
            x = x + layer(x).tanh()
            chances = self.head(x).softmax(-1)
            if chances.max() > 0.8:
                return chances
        return chances


class LongLoop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(16, 32)

    def forward(self, frames: Tensor) -> Tensor:
        hidden = torch.zeros(1, 32)
        for step in range(1000):
            hidden = self.cell(frames[step], hidden)
        return hidden
