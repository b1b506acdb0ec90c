"""torchvision's detectors, with random weights that behave as trained ones do.

As initialized, their signal either dies out or amplifies each rounding, and all classes are equally
likely at every anchor.
"""

import importlib
from typing import Any

import torch
from torch import Tensor, nn


def _detector(name: str) -> Any:
    detection = importlib.import_module("torchvision.models.detection")
    detector = getattr(detection, name)(weights_backbone=None)
    for module in detector.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0  # One pass sets its statistics.
            nn.init.constant_(module.bias, 1.5)  # Most units pass their input on.
    return detector


def _features(detector: Any, image: Tensor) -> list[Tensor]:
    images = detector.transform([image, torch.rand_like(image)])[0].tensors
    return list(detector.backbone(images).values())


@torch.no_grad()
def ssdlite(image: Tensor, candidates: int) -> nn.Module:
    """In that image, about so many pairs of an anchor and a class pass the score's threshold."""
    detector = _detector("ssdlite320_mobilenet_v3_large")
    logits = detector.head(_features(detector, image))["cls_logits"][0]
    odds = logits[:, 1:] - logits[:, :1]
    margin = odds.flatten().topk(candidates).values[-1] - torch.tensor(detector.score_thresh).log()
    for layer in detector.head.classification_head.module_list:
        layer[-1].bias.view(-1, logits.shape[1])[:, 0] += margin
    evaluated: nn.Module = detector.eval()
    return evaluated


@torch.no_grad()
def faster_rcnn(image: Tensor) -> nn.Module:
    detector = _detector("fasterrcnn_mobilenet_v3_large_320_fpn")
    _features(detector, image)
    detector.roi_heads.box_predictor.cls_score.weight *= 5  # Otherwise no score passes.
    evaluated: nn.Module = detector.eval()
    return evaluated
