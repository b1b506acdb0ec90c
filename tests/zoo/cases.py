"""How a model of the zoo and its inputs are written down."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.export import Dim

from tests.helpers.architectures import Inputs, randomize


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable[[], nn.Module]
    inputs: Inputs


def case(inputs, constructor, /, *arguments, **settings):
    def make():
        torch.manual_seed(0)
        module = constructor(*arguments, **settings).eval()
        randomize(module, inputs)
        return module

    return Case(make, inputs)


@dataclasses.dataclass(frozen=True)
class Axis:
    """It has a size for each of three calls, and may be any multiple of `step` from the least."""

    name: str
    sizes: tuple[int, int, int]
    step: int = 1

    def dim(self):
        least, most = min(self.sizes) // self.step, 4 * max(self.sizes) // self.step
        dim = Dim(self.name, min=least, max=most)
        return dim if self.step == 1 else self.step * dim


BATCH = Axis("batch", (2, 1, 3))


@dataclasses.dataclass(frozen=True)
class Filled:
    """`fill` takes the shape, and then the size of each axis in `needs`."""

    fill: Callable[..., torch.Tensor]
    shape: tuple[int | Axis, ...]
    needs: tuple[int | Axis, ...] = ()


def normal(*shape):
    return Filled(torch.randn, shape)


def picture(*shape):
    """Each channel has its own mean, as pure noise pools to nearly the same features each time."""
    return Filled(lambda x: torch.randn(x) + torch.randn(*x[:2], *[1] * (len(x) - 2)), shape)


def below(limit, *shape):
    return Filled(lambda x, limit: torch.randint(limit, x), shape, (limit,))


def lengths(axis):
    """The first row is full, and later ones are shorter."""
    return Filled(lambda x, full: full - torch.arange(*x) * full // 4, (BATCH,), (axis,))


def given(**arguments):
    """The inputs of a model by name. Whatever is not `Filled` is passed as it is."""
    filled = {name: x for name, x in arguments.items() if isinstance(x, Filled)}
    found = (x for tensor in filled.values() for x in tensor.shape if isinstance(x, Axis))
    axes = sorted(dict.fromkeys(found), key=lambda x: x != BATCH)
    dims = {axis: axis.dim() for axis in axes}

    def make(*sizes):
        def resolved(shape):
            return tuple(sizes[axes.index(x)] if x in dims else x for x in shape)

        made = {name: x.fill(resolved(x.shape), *resolved(x.needs)) for name, x in filled.items()}
        return {**arguments, **made}

    shapes = {
        name: {i: dims[x] for i, x in enumerate(tensor.shape) if x in dims}
        for name, tensor in filled.items()
    }
    sizes = tuple(zip(*(x.sizes for x in axes), strict=True))
    return Inputs(make, sizes, {**dict.fromkeys(arguments), **shapes})


def sides(least, step=1):
    """A height and a width."""
    return (
        Axis("height", (least + 5 * step, least, least + 2 * step), step),
        Axis("width", (least + 2 * step, least, 2 * least + step), step),
    )


def images(side):
    return given(x=picture(BATCH, 3, side, side))


def any_images(least, step=1):
    return given(x=picture(BATCH, 3, *sides(least, step)))
