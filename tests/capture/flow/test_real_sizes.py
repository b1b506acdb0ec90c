"""Sizes that are computed with floats, as every resize that keeps an aspect ratio does."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import ingot

AXES = ({2: Dim("height", min=8, max=200), 3: Dim("width", min=8, max=200)},)
SIZES = (40, 30), (30, 41), (17, 200), (64, 64), (33, 64), (35, 64), (49, 49), (8, 8)


def to_a_width(image):
    height, width = image.shape[2:]
    ratio = 32 / width
    return functional.interpolate(image, (round(height * ratio), 32))


def up_and_down(image):
    height, width = image.shape[2:]
    ratio = 1 / width
    return image.new_ones(int(ratio * width) + 1, math.ceil(height * 0.6 + 0.1), round(height / 2))


def letterbox(image):
    height, width = image.shape[2:]
    ratio = min(32 / height, 32 / width)
    rows, columns = round(height * ratio), round(width * ratio)
    across, down = (32 - columns) % 8 / 2, (32 - rows) % 8 / 2
    margins = [round(half + nudge) for half in (across, down) for nudge in (-0.1, 0.1)]
    return functional.pad(functional.interpolate(image, (rows, columns)), margins, value=0.5)


@pytest.mark.parametrize(
    "function", [up_and_down, to_a_width, pytest.param(letterbox, marks=pytest.mark.slow)]
)
def test_a_rounded_float_is_a_size(function):
    model = ingot.compile(function, (torch.rand(1, 2, 40, 30),), dynamic_shapes=AXES)
    for size in SIZES:
        image = torch.rand(1, 2, *size)
        assert torch.equal(model(image), function(image))


class Rises(nn.Module):
    last = None

    def forward(self, x):
        count = x.long().sum().item()
        has_risen = 0
        if self.last is not None and count > self.last:
            has_risen = 1
        self.last = count
        return x * has_risen


def test_a_number_from_data_that_was_kept_may_be_tested():
    eager, model = Rises(), ingot.compile(Rises(), (torch.ones(2),))
    for value in (1.0, 2.0, 2.0, 1.0, 5.0):
        x = torch.full((2,), value)
        assert torch.equal(model(x), eager(x))


class Anchored(nn.Module):
    shape, is_dynamic = None, False

    def forward(self, image):
        features = to_a_width(image)
        if self.is_dynamic or self.shape != features.shape:
            self.anchors, self.shape = torch.arange(features.shape[2]), features.shape
        return features + self.anchors[:, None]


@pytest.mark.slow
def test_a_cache_by_such_a_size_is_refused_with_a_remedy():
    module, image = Anchored(), torch.rand(1, 2, 40, 30)
    with pytest.raises(ingot.UnsupportedError, match=r"self\.anchors.*compute it on every call"):
        ingot.compile(module, (image,), dynamic_shapes=AXES)
    module.is_dynamic = True
    model = ingot.compile(module, (image,), dynamic_shapes=AXES)
    assert torch.equal(model(image.mT), module(image.mT))


def anchors(image):
    """The loop over each piece is split into rows, and must still know its piece."""
    height, width = (round(x / 20) for x in image.shape[2:])
    less = round(image.shape[2] / 90)
    cells = functional.pad(torch.ones(height + 2, width + 2), (0, -less, 0, -less))
    grids = []
    for factor in (4, 2, 1):
        rows, columns = (torch.arange(factor * (x // 3)) + 0.5 for x in cells.shape)
        grids.append(torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1).flatten(0, 1))
    return torch.cat(grids)


def test_grids_that_may_be_empty_are_joined():
    model = ingot.compile(anchors, (torch.rand(1, 2, 40, 60),), dynamic_shapes=AXES)
    for size in SIZES:
        image = torch.rand(1, 2, *size)
        assert torch.equal(model(image), anchors(image))
