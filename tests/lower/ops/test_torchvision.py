"""Checks against torchvision itself. Run it, and `test_vision.py`, where that is installed."""

import pytest
import torch
from torch import nn

import ingot
from ingot import torch_compat
from tests.helpers import vision as plain
from tests.helpers.support import assert_matches_eager, assert_same
from tests.helpers.vision import odd_boxes, random_boxes, random_regions, vision
from tests.lower.ops.test_vision import DEFORMABLE, Deformable

torchvision = pytest.importorskip("torchvision", reason="torchvision needs another PyTorch")
pytestmark = pytest.mark.sweep


def test_the_stand_ins_have_its_schemas():
    for function, (schema, _) in plain.STAND_INS.items():
        real = getattr(vision, function.__name__).default
        assert str(torch_compat.schema(real)) == f"torchvision::{function.__name__}{schema}"


def calls(dtype):
    for threshold in (-1.0, 0.0, 0.2, 1 / 3, 0.5, 1.0):
        yield "nms", *odd_boxes(300, dtype), threshold
    images = torch.randn(2, 12, 9, 12, dtype=dtype)
    pooled = images, random_regions(60, images, 0.5), 0.5, 2, 3
    yield from ((name, *pooled) for name in ("roi_pool", "ps_roi_pool"))
    for ratio in (-1, 0, 1, 2, 5):
        yield from (("roi_align", *pooled, ratio, is_aligned) for is_aligned in (False, True))
        yield "ps_roi_align", *pooled, ratio
    for settings in DEFORMABLE.values():
        layer = Deformable(*settings).to(dtype).requires_grad_(False)
        images, *maps = layer.inputs(2, 6, 7)
        yield "deform_conv2d", images, layer.filters, *maps, layer.bias, *layer.settings


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_stand_ins_have_its_results(dtype):
    torch.manual_seed(0)
    for name, *arguments in calls(dtype):
        results = (getattr(source, name)(*arguments) for source in (plain, vision))
        assert_same(*(x[0] if isinstance(x, tuple) else x for x in results), name)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = nn.Conv2d(3, 18, 3, padding=1)
        self.conv = torchvision.ops.DeformConv2d(3, 8, 3, padding=1)

    def forward(self, images, boxes, scores):
        ops, features = torchvision.ops, self.conv(images, self.offsets(images))
        boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
        kept = [boxes[ops.nms(boxes, scores, 0.5)]]
        pools = ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool
        return kept, [pool(features, kept, 2, 0.1) for pool in pools]


def test_its_python_compiles_and_builds(tmp_path):
    torch.manual_seed(0)
    detector, scores = Detector().eval(), torch.rand(200)
    given = torch.randn(1, 3, 12, 12), random_boxes(200)
    others = [(*given, x) for x in (scores * 0, (scores == scores.max()).float())]
    assert_matches_eager(detector, (*given, scores), other_inputs=others)
    ingot.build(detector, (*given, scores), out=tmp_path)
    with torch.no_grad():
        assert_same(ingot.load(tmp_path)(*given, scores), detector(*given, scores))


def test_the_jit_compiles_suppression():
    def kept(boxes, scores):
        return boxes[torchvision.ops.nms(boxes * 2, scores, 0.5)] + 1

    fast, inputs = ingot.jit(kept, fallback=False), odd_boxes(30, torch.float32)
    for _ in range(2):
        assert_same(fast(*inputs), kept(*inputs))
    assert [x.hits for x in fast.specializations] == [1]
