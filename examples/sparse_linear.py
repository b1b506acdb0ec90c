"""A linear layer whose weights are packed once, into an object that travels with the model.

python examples/sparse_linear.py
ingot build examples/sparse_linear.py:make -o out
"""

import torch
from torch import Tensor, nn

import ingot

library = ingot.Library("pruned", sources="sparse_linear.c")
SparseMatrix = library.define_class("SparseMatrix(Tensor weight)", c="sparse")
library.define(
    "SparseMatrix.apply(Tensor x) -> Tensor",
    c="sparse_apply",
    shape=lambda self, x: (*x.shape[:-1], self.weight.shape[0]),
)


class SparseLinear(nn.Module):
    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.matrix, self.bias = SparseMatrix(dense.weight), dense.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.apply(x) + self.bias


def pruned_layer() -> nn.Linear:
    torch.manual_seed(0)
    layer = nn.Linear(512, 256).requires_grad_(False)
    layer.weight *= torch.rand_like(layer.weight) < 0.02
    return layer


def make() -> tuple[nn.Module, tuple[Tensor]]:
    return SparseLinear(pruned_layer()), (torch.randn(4, 512),)


if __name__ == "__main__":
    module, (x,) = make()
    difference = ingot.compile(module, (x,))(x) - pruned_layer()(x)
    print(f"largest difference from the dense layer: {difference.abs().max():.1e}")
