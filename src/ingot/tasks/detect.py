"""Objects in an image. The image processor's own code turns the model's outputs into boxes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ingot.capture.hf.loading import Loaded
from ingot.tasks import images
from ingot.tasks.program import Labels, TaskEntry, TaskProgram, require_weights, unfit

_EXAMPLE_THRESHOLD = 0.5


class _Detector(nn.Module):
    def __init__(self, prepare: nn.Module, model: nn.Module, finish: Callable[..., Any]) -> None:
        super().__init__()
        self.prepare, self.model, self.finish = prepare, model, finish

    def forward(self, image: Tensor, threshold: Tensor) -> dict[str, Tensor]:
        outputs = self.model(pixel_values=self.prepare(image))
        sides = torch.stack([torch.full((), x) for x in image.shape[:2]])
        (found,) = self.finish(outputs, threshold=threshold, target_sizes=sides[None])
        return {name: found[name] for name in ("boxes", "scores", "labels")}


def detect(loaded: Loaded) -> TaskProgram:
    model = loaded.module
    if "ForObjectDetection" not in type(model).__name__:
        raise unfit(loaded, "has no head that detects objects")
    require_weights(loaded, model)
    processor = images.image_processor(loaded)
    prepare = images.preparation_for(loaded, processor)
    detector = _Detector(prepare, model, processor.post_process_object_detection).eval()

    def inputs_for(image: Any) -> tuple[Tensor, Tensor]:
        return images.as_image(image), torch.tensor(_EXAMPLE_THRESHOLD)

    entry = TaskEntry(
        detector, inputs_for(images.noise_image(300, 400)), (images.IMAGE_SIZES, None)
    )
    return TaskProgram(
        "detect", {"forward": entry, "labels": TaskEntry(Labels(model.config))}, inputs_for
    )
