"""A streaming echo, whose delay line is a class in C and whose saturation fuses with the mix.

python examples/echo.py
ingot build examples/echo.py:make --dynamic block:0=1..512 -o out
"""

import torch
from torch import Tensor, nn

import ingot

library = ingot.Library("echo", sources="echo.c")
Ring = library.define_class("Ring(int capacity)", c="ring")
library.define("Ring.push(Tensor block) -> ()", c="ring_push")
library.define(
    "Ring.read(int delay, SymInt count) -> Tensor",
    c="ring_read",
    shape=lambda self, delay, count: (count,),
)
library.define(
    "saturate(Tensor x, float drive) -> Tensor",
    expression="x / (1 + drive * (x < 0 ? -x : x))",
    backward=lambda grad, x, drive: grad / (1 + drive * x.abs()) ** 2,
)


class Echo(nn.Module):
    def __init__(self, delay: int = 4800, feedback: float = 0.6) -> None:
        super().__init__()
        self.line, self.delay, self.feedback = Ring(delay), delay, feedback

    def forward(self, block: Tensor) -> Tensor:
        delayed = self.line.read(self.delay, block.shape[0])
        mixed = torch.ops.echo.saturate(block + self.feedback * delayed, 0.25)
        self.line.push(mixed)
        return mixed


def make() -> tuple[nn.Module, tuple[Tensor]]:
    return Echo(), (torch.zeros(256),)


if __name__ == "__main__":
    model, click = ingot.compile(*make()), torch.zeros(60, 256)
    click[0, 0] = 1
    sound = torch.cat([model(block) for block in click])
    for sample in sound.nonzero().flatten().tolist():
        print(f"sample {sample}: {sound[sample]:.3f}")
