"""A program of the fuzzer: Python text, and the inputs that it takes.

Inputs are small multiples of a quarter, so that sums and products are exact in any order.
"""

import linecache
import zlib
from dataclasses import dataclass

import torch

from .operators import OWN

DYNAMIC = "n"
LAYOUTS = ("dense", "dense", "dense", "permuted", "gaps", "offset", "expanded")
SCOPE = {"torch": torch, "F": torch.nn.functional, "own": OWN}


def function_of(text, file):
    """Staging needs a function's source, which `linecache` gives for a file that does not exist."""
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {**SCOPE, "__name__": __name__}
    exec(compile(text, file, "exec"), scope)
    return scope["program"]


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple
    dtype: str
    layout: str

    def make(self, n):
        shape, dtype = [n if x == DYNAMIC else x for x in self.shape], getattr(torch, self.dtype)
        generator = torch.Generator().manual_seed(int(self.name[1:]))

        def filled(sizes):
            whole = torch.randint(-8, 9, sizes, generator=generator)
            if dtype is torch.bool:
                return whole > 0
            return (whole / 4 if dtype.is_floating_point else whole).to(dtype)

        if self.layout == "dense" or not shape:
            return filled(shape)
        if self.layout == "permuted":
            return filled([*shape[1:], shape[0]]).movedim(-1, 0)
        if self.layout == "gaps":
            return filled([*shape[:-1], 2 * shape[-1] + 1])[..., 1::2]
        if self.layout == "offset":
            return filled([shape[0] + 1, *shape[1:]])[1:]
        return filled([1, *shape[1:]]).expand(shape)


@dataclass(frozen=True)
class Program:
    inputs: tuple
    lines: tuple
    results: tuple
    n: int
    """The dynamic size in the example."""
    has_control: bool = False
    """Whether it has a branch, a loop or a size from data."""

    @property
    def text(self):
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        head = f"def program({', '.join(x.name for x in self.inputs)}):"
        return "\n".join([head, *body]).replace("\n", "\n    ") + "\n"

    def function(self):
        return function_of(self.text, f"program{zlib.crc32(self.text.encode())}.py")

    def tensors(self, n=None):
        return [x.make(self.n if n is None else n) for x in self.inputs]

    def __str__(self):
        return "".join(f"# {x}\n" for x in self.inputs) + f"# n = {self.n}\n{self.text}"
