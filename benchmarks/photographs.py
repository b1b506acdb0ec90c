"""Crops of the photographs that scikit-image and matplotlib ship, as classifiers take them."""

from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_FOR_CALIBRATION = ("astronaut.png", "coffee.png", "rocket.jpg", "brick.png")
_FOR_SCORING = ("chelsea.png", "motorcycle_left.png", "camera.png", "coins.png", "grass.png")
_SIDE = 224


def crops(
    count: int, for_calibration: bool, mean: list[float], deviation: list[float]
) -> list[Tensor]:
    """Calibration and scoring get different photographs."""
    names = _FOR_CALIBRATION if for_calibration else _FOR_SCORING
    paths = [files("skimage") / "data" / name for name in names]
    if not for_calibration:
        paths.append(files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg")
    images = [Image.open(str(path)).convert("RGB") for path in paths]
    random, made = np.random.default_rng(0), []
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        part = image.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side))
        pixels = (np.asarray(part) / 255 - mean) / deviation
        made.append(torch.from_numpy(pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")))
    return made
