"""A library with one of everything, and models that use it."""

import torch
from torch import nn

import ingot

library = ingot.Library("kit", sources=["kit.c"])
running_sum = library.define(
    "running_sum(Tensor x, float scale=1.0) -> Tensor",
    c="running_sum",
    backward=lambda grad, x, scale: scale * grad.flatten().flip(0).cumsum(0).flip(0).view_as(x),
)
everything = library.define(
    "everything.mixed(Tensor[] xs, Tensor? picks, SymInt[] sizes, float? bias, str text, *, "
    "bool flip=False) -> (Tensor, Tensor)",
    c="everything",
    shape=lambda *_: ((), torch.empty(3, dtype=torch.int64)),
    dtypes={"picks": torch.int64},
)
accumulate = library.define("accumulate(Tensor(a!) total, Tensor x) -> ()", c="accumulate")
leaky = library.define(
    "leaky(Tensor x, Tensor y, float slope, int steps) -> Tensor",
    expression="(x > 0 ? x : slope * x) + y * (steps % 3)",
    backward=lambda g, x, y, slope, steps: (
        torch.where(x > 0, g, slope * g).sum_to_size(x.shape),
        (g * (steps % 3)).sum_to_size(y.shape),
    ),
)
swish = library.define(
    "swish(Tensor x, float beta) -> Tensor", decomposition=lambda x, beta: x * (beta * x).sigmoid()
)


@torch.library.custom_op("elsewhere::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x + x


twice.register_fake(lambda x: torch.empty_like(x))
library.implement(twice, c="twice")

Stack = library.define_class("Stack(float first)", c="stack")
library.define("Stack.push(Tensor x) -> ()", c="stack_push")
library.define("Stack.pop() -> Tensor", c="stack_pop", shape=lambda self: ())
library.define("Stack.depth() -> int", c="stack_depth")


class Stacking(nn.Module):
    """Equal calls, unused results, and an answer that depends on their order."""

    def __init__(self, first=5.0):
        super().__init__()
        self.stack = Stack(first)
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x):
        for each in (x, x, x.sum(), x * 3):
            self.stack.push(each)
        self.stack.pop()
        accumulate(self.total[1], x)
        return self.stack.pop() + x * self.stack.depth() + self.total.sum()

    def pop(self):
        return self.stack.pop()


def make():
    return Stacking(), (torch.ones(3),)
