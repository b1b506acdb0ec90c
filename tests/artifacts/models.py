"""Models for the command line."""

import torch
from torch import nn


def seeded(*layers, seed=0):
    model = nn.Sequential(*layers).eval()
    torch.manual_seed(seed)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.2)
    return model


def mlp(seed=0):
    layers = nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32)
    return seeded(*layers, seed=seed), (torch.randn(3, 20),)


def tuned():
    return mlp(seed=1)


def other():
    """Of the same operators."""
    layers = nn.LayerNorm(7), nn.Linear(7, 50), nn.ReLU(), nn.Linear(50, 1, bias=False)
    return seeded(*layers), (torch.randn(2, 4, 7),)


def lookup():
    return seeded(nn.Embedding(10, 4)), (torch.arange(3),)


def wider():
    def function(x, image):
        return x.tanh(), x.double().erf(), nn.functional.conv2d(image, image[:, :, :2, :2])

    return function, (torch.randn(3), torch.randn(2, 3, 5, 5))


def many():
    names = "tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma digamma erfinv i0 exp2"

    def function(x):
        return [getattr(torch, name)(y) for name in names.split() for y in (x, x.double())]

    return function, (torch.rand(3),)


class Everything(nn.Module):
    """Each kind of step, region and generic kernel."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.gru = nn.Embedding(10, 16), nn.GRU(16, 4)
        self.conv, self.depthwise = nn.Conv1d(16, 16, 3, padding=1), nn.Conv1d(16, 16, 1, groups=16)
        self.register_buffer("seen", torch.zeros(10))

    def forward(self, tokens):
        self.seen.index_add_(0, tokens, torch.ones(tokens.shape))
        x = self.depthwise(self.conv(self.table(tokens).T)).T
        x = nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)
        x = self.gru(nn.functional.pad(x[0, :, 1:], (1, 0), "reflect"))[0].softmax(-1).cumsum(0)
        x = torch.cond(tokens.sum() > 12, torch.exp, torch.neg, (x,))
        return x, x.argsort(-1), self.seen * 2


def everything():
    return Everything().eval(), (torch.arange(5),)
