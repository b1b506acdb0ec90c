"""Small training runs. As a script under torchrun, it compares them with two ranks."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional

STEPS = 200


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(17, 16), nn.Parameter(torch.randn(8, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(16, 17)

    def forward(self, ids):
        return self.head(self.layer(self.tokens(ids) + self.positions)).flatten(0, 1)

    @staticmethod
    def batch(generator):
        ids = torch.randint(17, (6, 8), generator=generator)
        return ids, ((ids + ids[:, :1]) % 3).flatten()


class Cnn(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            nn.Linear(8, 2),
        )

    @staticmethod
    def batch(generator):
        labels = torch.randint(2, (8,), generator=generator)
        return torch.randn(8, 2, 10, 10, generator=generator) + labels[:, None, None, None], labels


def losses(module, call, batch, seed):
    optimizer, generator = torch.optim.SGD(module.parameters(), 0.05), torch.Generator()
    generator.manual_seed(seed)
    curve = []
    for _ in range(STEPS):
        inputs, labels = batch(generator)
        loss = functional.cross_entropy(call(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


def assert_follows_eager(kind, compiled, wrapped=lambda module: module, seed=0):
    torch.manual_seed(0)
    eager = kind()
    source = copy.deepcopy(eager)
    expected = losses(eager, wrapped(eager), kind.batch, seed)
    torch.testing.assert_close(
        losses(source, compiled(source), kind.batch, seed), expected, rtol=1e-3, atol=1e-4
    )
    assert expected[-10:].mean() < 0.6 * expected[:3].mean()


if __name__ == "__main__":
    import ingot

    torch.distributed.init_process_group("gloo")
    parallel, rank = nn.parallel.DistributedDataParallel, torch.distributed.get_rank()
    for door in (
        lambda x: torch.compile(parallel(x), backend="ingot", options={"fallback": False}),
        lambda x: parallel(ingot.jit(x, fallback=False)),
    ):
        assert_follows_eager(Transformer, door, parallel, seed=rank)
    torch.distributed.destroy_process_group()
    sys.stdout.write("followed\n")
