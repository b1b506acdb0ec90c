"""torchvision's operators: against its kernels if it is installed, and else against stand-ins."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot.dump import Dump
from ingot.ir import sizes
from ingot.pipeline import make_plan
from tests.helpers.runtimes import executed, offered_for
from tests.helpers.support import (
    assert_matches_eager,
    assert_rejects,
    assert_same,
    import_source,
)
from tests.helpers.sweeps import sampled
from tests.helpers.vision import odd_boxes, random_boxes, random_regions, vision

BOXES = {0: Dim("boxes", min=0)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "case",
    [
        (torch.float32, 1 / 3),  # As a float32 it is larger, and then some pairs just reach it.
        *sampled([(torch.float64, 1 / 3), (torch.float32, 0.0), (torch.float32, -1.0)], 3),
    ],
    ids=str,
)
def test_nms_keeps_the_same_boxes_in_the_same_order(case):
    dtype, threshold = case
    calls = [odd_boxes(count, dtype) for count in (9, 0, 1, 2, 63, 64, 65, 128, 700)]
    calls.append((random_boxes(1500, dtype=dtype), torch.rand(1500, dtype=dtype)))
    # Each box suppresses only the next, so settling a block takes as many rounds as it can.
    steps = torch.arange(150, dtype=dtype)
    calls.append((torch.stack([steps, 0 * steps, steps + 3, 0 * steps + 1], 1), -steps))
    calls.append((torch.tensor([[0, 0, 1, 1]] * 70, dtype=dtype), torch.ones(70, dtype=dtype)))
    assert_matches_eager(
        lambda boxes, scores: vision.nms(boxes, scores, threshold),
        calls[0],
        dynamic_shapes=(BOXES, BOXES),
        other_inputs=calls[1:],
    )


@pytest.mark.parametrize("count", sampled([0, 1, 5, 64, 100], 5))
def test_nms_of_a_static_number_of_boxes(count):
    assert_matches_eager(lambda boxes, scores: vision.nms(boxes, scores, 0.2), odd_boxes(count))


def test_the_memory_of_nms_is_linear():
    given = random_boxes(10_000), torch.rand(10_000)
    program = import_source(lambda *x: vision.nms(*x, 0.5), given).program
    (arena,) = make_plan(program, Dump()).arenas
    assert sizes.bounds(arena.size)[1] < 50 * 10_000


def detect(images, boxes, scores):
    confident = scores > 0.5
    boxes = boxes[confident]
    boxes = boxes[vision.nms(boxes, scores[confident], 0.4)[:20]]
    regions = torch.cat([torch.zeros_like(boxes[:, :1]), boxes], 1)
    return boxes, vision.roi_align(images, regions, 0.1, 2, 3, -1, True).flatten(1)


def test_boxes_whose_number_comes_from_data():
    images, boxes, scores = torch.randn(1, 5, 12, 11), random_boxes(600), torch.rand(600)
    others = [scores * 0, (scores == scores.max()).float(), scores + 1]
    calls = [(images, boxes, x) for x in others] + [(images, boxes[[0] * 600], scores)]
    assert_matches_eager(detect, (images, boxes, scores), other_inputs=calls)


POOLS = {
    "align": lambda *x: vision.roi_align(*x, 0.5, 2, 3, 2, False),
    "align adaptively": lambda *x: vision.roi_align(*x, 0.5, 3, 2, 0, False),
    "align once": lambda *x: vision.roi_align(*x, 0.5, 1, 1, 1, True),
    "align densely": lambda *x: vision.roi_align(*x, 0.5, 2, 1, 5, True),
    "align by position": lambda *x: vision.ps_roi_align(*x, 0.5, 2, 3, 2)[0],
    "align by position, adaptively": lambda *x: vision.ps_roi_align(*x, 0.5, 3, 2, -1)[0],
    "pool": lambda *x: vision.roi_pool(*x, 0.5, 2, 3)[0],
    "pool by position": lambda *x: vision.ps_roi_pool(*x, 0.5, 3, 2)[0],
}


def check_pooling(name, dtype):
    shapes = [(12, 2, 9, 12), (0, 2, 3, 3), (1, 1, 4, 2), (4, 3, 1, 1)]
    images = [torch.randn(batch, 12, *extent, dtype=dtype) for _, batch, *extent in shapes]
    calls = [(x, random_regions(shape[0], x, 0.5)) for x, shape in zip(images, shapes, strict=True)]
    axes = {0: Dim("batch", min=1), 2: Dim("height", min=1), 3: Dim("width", min=1)}
    assert_matches_eager(
        POOLS[name], calls[0], dynamic_shapes=((axes, BOXES),), other_inputs=calls[1:]
    )


@pytest.mark.parametrize("name", sampled(POOLS, 4))
def test_pooling_of_regions(name):
    check_pooling(name, torch.float32)


@pytest.mark.parametrize("name", sampled(POOLS, 8))
def test_pooling_of_regions_in_float64(name):
    check_pooling(name, torch.float64)


def test_a_region_must_be_of_an_image_and_of_a_finite_size():
    images, box = torch.randn(2, 1, 40, 40), torch.tensor([[1.0, 0, 0, 3, 3]])
    pool = POOLS["align adaptively"]
    assert_matches_eager(pool, (images, box))
    for bad in ([2.0, 0, 0, 3, 3], [0, 0, 0, math.inf, 3]):
        assert_rejects(pool, (images, box), (images, torch.tensor([bad])))


class Deformable(nn.Module):
    def __init__(self, outputs, taps, settings, groups, offset_groups, uses_mask):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(outputs, 6 // groups, *taps) / 4)
        self.bias = nn.Parameter(torch.randn(outputs))
        self.settings = *settings, groups, offset_groups, uses_mask
        self.offset_count = 2 * offset_groups * math.prod(taps)
        windows = taps, settings[:2], settings[2:4], settings[4:]
        self.pool = lambda x: nn.functional.conv2d(x, x.new_ones(1, 1, *taps), None, *windows[1:])

    def inputs(self, batch, height, width):
        """Half of the offsets are whole, so that points lie just on the image's edges."""
        images = torch.randn(batch, 6, height, width, dtype=self.bias.dtype)
        places = self.pool(images[:, :1]).shape[2:]
        offsets = 2 * torch.randn(batch, self.offset_count, *places, dtype=images.dtype)
        offsets = torch.where(torch.rand_like(offsets) < 0.5, offsets.round(), offsets)
        return images, offsets, torch.rand_like(offsets[:, ::2])

    def forward(self, images, offsets, mask):
        return vision.deform_conv2d(images, self.filters, offsets, mask, self.bias, *self.settings)


DEFORMABLE = {
    "plain": (20, (3, 3), (1, 1, 1, 1, 1, 1), 1, 1, True),
    "uneven": (4, (2, 3), (2, 1, 0, 2, 1, 2), 2, 3, False),
    "depthwise": (6, (3, 1), (1, 2, 1, 0, 2, 1), 6, 6, True),
    "pointwise": (1, (1, 1), (1, 1, 0, 0, 1, 1), 1, 2, True),
}


@pytest.mark.parametrize("name", sampled(DEFORMABLE, 4))
def test_deformable_convolution(name):
    layer = Deformable(*DEFORMABLE[name]).eval()
    axes = dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
    others = [layer.inputs(1, 8, 5), layer.inputs(3, 5, 9)]
    assert_matches_eager(
        layer, layer.inputs(2, 6, 7), dynamic_shapes=[axes] * 3, other_inputs=others
    )


@pytest.mark.parametrize("name", sampled(DEFORMABLE, 4))
def test_deformable_convolution_in_float64(name):
    layer = Deformable(*DEFORMABLE[name]).double().eval()
    assert_matches_eager(layer, layer.inputs(1, 5, 4))


def test_a_runtime_for_their_names_has_what_they_need():
    images, (boxes, scores) = torch.randn(1, 12, 5, 5), odd_boxes(70)
    regions, layer = random_regions(3, images, 0.5), Deformable(*DEFORMABLE["plain"]).eval()
    cases = [
        ("nms", lambda *x: vision.nms(*x, 0.5), (boxes, scores)),
        ("roi_align", POOLS["align adaptively"], (images, regions)),
        ("roi_pool", POOLS["pool"], (images, regions)),
        ("deform_conv2d", layer, layer.inputs(1, 3, 3)),
    ]
    for name, function, given in cases:
        captured, offered = import_source(function, given), {f"torchvision::{name}"}
        model = executed(
            captured.program, captured.conventions, within=offered_for(frozenset(offered))
        )
        with torch.no_grad():
            assert_same(model(*given), function(*given))


def test_16_bit_coordinates_are_refused():
    given = torch.randn(1, 2, 4, 4).half(), torch.tensor([[0, 0, 0, 3, 3]]).half()
    with pytest.raises(ingot.UnsupportedError, match="must all be float32, or all float64"):
        import_source(POOLS["align"], given)
