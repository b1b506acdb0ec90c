"""Prepares an image of any size as a model's image processor does, with Pillow's resampling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from ingot.capture.hf.loading import Loaded, reported
from ingot.runtime.tasks import pixels_of
from ingot.tasks.program import unfit
from ingot.tasks.sizes import size_from

_LARGEST_SIDE = 1 << 16
_SUPPORTS = {2: 1, 3: 2}
"""By Pillow's number for a bilinear and a bicubic filter: how many pixels it reaches."""
_FRACTION_BITS = 22
"""Those of Pillow's weights, so that every byte rounds as it does there."""
_TRIAL_SIZES = ((97, 131), (611, 333), (150, 150), (41, 403), (1500, 500))


def _filter(distance: Tensor, support: int) -> Tensor:
    if support == 1:
        return (1 - distance).clamp(min=0)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _resample(lines: Tensor, resized: Tensor, kept: Tensor, support: int) -> Tensor:
    """Resizes the first axis of bytes to the length `resized`, and gives only the lines `kept`."""
    length = lines.shape[0]
    scale = length / resized.double()
    centres, stretch = (kept[:, None].double() + 0.5) * scale, scale.clamp(min=1)
    taps = size_from((2 * support * stretch).long() + 1, 2, 2 * support * length + 1)
    places = (centres - support * stretch + 0.5).floor().long() + torch.arange(taps)
    weights = _filter((places - centres + 0.5).abs() / stretch, support)
    weights = torch.where((places >= 0) & (places < length), weights, 0)
    weights = weights / weights.sum(1, keepdim=True) * 2**_FRACTION_BITS
    fixed = (weights + 0.5 * weights.sign()).int()[..., None, None]
    sums = (lines[places.clamp(0, length - 1)] * fixed).sum(1, dtype=torch.int32)
    rounded: Tensor = (sums + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
    return rounded.clamp(0, 255).to(torch.uint8)


@dataclass(frozen=True)
class _Geometry:
    """An image is resized to `exact`, or else to a `shortest` side, and then cut to `crop`."""

    exact: tuple[int, int] | None = None
    shortest: int = 0
    longest: int = 0
    multiple: int = 1
    crop: tuple[int, int] | None = None
    tall_first: bool = False
    """Pillow 13 resizes the height first if that loses most, which changes the rounding."""

    def resized(self, sides: Tensor) -> Tensor:
        if self.exact:
            return torch.tensor(self.exact)
        short, long = sides.min().double(), sides.max().double()
        wanted = torch.tensor(self.shortest, dtype=torch.float64)
        if self.longest:
            is_too_long = long / short * wanted > self.longest
            wanted = torch.where(is_too_long, self.longest * short / long, wanted)
        scaled = torch.where(sides == short, wanted.round(), wanted * long / short).long()
        scaled = torch.where(wanted.round() == short, sides, scaled)
        return scaled - scaled % self.multiple


def _geometries(processor: Any) -> Iterator[_Geometry]:
    """What the processor's settings may mean. Its class decides, so each is tried against it."""

    def setting(size: Any, *names: str) -> Any:
        found = tuple(dict(size or {}).get(name) for name in names)
        return found if all(found) else None

    crops = getattr(processor, "do_center_crop", False)
    crop = setting(processor.crop_size, "height", "width") if crops else None
    if exact := setting(processor.size, "height", "width"):
        yield _Geometry(exact, crop=crop)
    elif edges := setting(processor.size, "shortest_edge", "longest_edge"):
        yield from (_Geometry(None, edges[0], edges[1], multiple=x) for x in (1, 16))
    elif edges := setting(processor.size, "shortest_edge"):
        square = 2 * edges
        yield from (_Geometry(None, edges[0], crop=crop), _Geometry(square, crop=crop))
        for share in filter(None, (getattr(processor, "crop_pct", None), 224 / 256)):
            yield _Geometry(None, int(edges[0] / share), crop=crop or square)


class ImagePreparation(nn.Module):
    """Takes uint8 [height, width, 3], and gives `pixel_values`."""

    def __init__(self, processor: Any, geometry: _Geometry) -> None:
        super().__init__()
        self.geometry, self.support = geometry, _SUPPORTS[int(processor.resample)]
        self.factor = processor.rescale_factor if processor.do_rescale else 1
        normalizes = getattr(processor, "do_normalize", False)
        self.mean = nn.Buffer(torch.tensor(processor.image_mean if normalizes else 0.0))
        self.deviation = nn.Buffer(torch.tensor(processor.image_std if normalizes else 1.0))
        self.reverses = bool(getattr(processor, "do_flip_channel_order", False))

    def forward(self, image: Tensor) -> Tensor:
        geometry = self.geometry
        sides = torch.stack([torch.full((), x) for x in image.shape[:2]])
        resized = geometry.resized(sides)
        if (resized < 1).any():
            raise ValueError("the image is too narrow for its length")
        if fixed := geometry.crop or geometry.exact:
            kept = [torch.arange(x) + (resized[at] - x) // 2 for at, x in enumerate(fixed)]
        else:
            kept = [torch.arange(size_from(x, 1, geometry.longest + 1)) for x in resized.unbind()]

        def along(axis: int, image: Tensor) -> Tensor:
            lines = _resample(image.transpose(0, axis), resized[axis], kept[axis], self.support)
            return lines.transpose(0, axis)

        lost = sides - resized
        if geometry.tall_first and lost[0] > 2 * lost[1].clamp(min=0):
            image = along(1, along(0, image))
        else:
            image = along(0, along(1, image))
        pixels = (image * self.factor - self.mean) / self.deviation
        return (pixels.flip(2) if self.reverses else pixels).permute(2, 0, 1)[None]


def image_processor(loaded: Loaded) -> Any:
    repository = loaded.repository
    with reported(repository, "the image processor of "):
        return repository.load(repository.transformers.AutoImageProcessor, backend="pil")


def preparation_for(loaded: Loaded, processor: Any) -> ImagePreparation:
    images = [noise_image(*size) for size in _TRIAL_SIZES]
    expected = [processor(x.numpy(), return_tensors="pt")["pixel_values"] for x in images]
    is_known = int(getattr(processor, "resample", 0)) in _SUPPORTS
    for geometry, order in product(_geometries(processor) if is_known else (), (False, True)):
        if geometry.exact or geometry.crop or geometry.longest:
            made = ImagePreparation(processor, replace(geometry, tall_first=order))
            if all(_agrees(made(x), y) for x, y in zip(images, expected, strict=True)):
                return made
    reason = f"has a {type(processor).__name__}, which does more than resize, crop and normalize"
    raise unfit(loaded, reason)


def _agrees(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, atol=1e-5)


def noise_image(height: int, width: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=(height, width, 3))).byte()


def as_image(image: Any) -> Tensor:
    return torch.tensor(np.asarray(pixels_of(image)))


IMAGE_SIZES = {
    axis: Dim(name, min=1, max=_LARGEST_SIDE) for axis, name in enumerate(("height", "width"))
}
