"""The model of index.html."""

import torch
from torch import Tensor, nn


def make() -> tuple[nn.Module, tuple[Tensor]]:
    torch.manual_seed(0)
    model, points = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), torch.rand(256, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy(model(points), (points.diff() > 0).float()).backward()
        optimizer.step()
    return model.eval(), (points[:1],)
