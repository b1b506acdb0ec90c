"""torchvision's classifiers, segmenters and detectors, and its models of video and motion."""

import torch
from torch import nn
from torchvision import models, ops
from torchvision.models import detection, segmentation, video
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from tests.helpers.architectures import Inputs
from tests.zoo.cases import BATCH, any_images, case, given, images, picture, sides

_ONES = [1, 1, 1, 1]
_CLIPS = given(x=picture(BATCH, 3, 4, 32, 32))


def _backbone():
    """Detectors and segmenters take any backbone, and the usual ones are among the classifiers."""
    layers = (ops.Conv2dNormActivation(x, 16, stride=2) for x in (3, 16, 16))
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 16
    return backbone


def _segmenter(kind, head):
    features = ops.Conv2dNormActivation
    body = nn.Sequential(features(3, 8, stride=2), features(8, 16, stride=2))
    return kind(models._utils.IntermediateLayerGetter(body, {"1": "out"}), head(16, 5))


def _lraspp():
    body = models._utils.IntermediateLayerGetter(_backbone(), {"1": "low", "2": "high"})
    return segmentation.LRASPP(body, 16, 16, 5, inter_channels=8)


def _photographs():
    height, width = sides(48)
    return Inputs(
        lambda *size: {"images": [torch.rand(3, *size)]},
        tuple(zip(height.sizes, width.sizes, strict=True)),
        {"images": [{1: height.dim(), 2: width.dim()}]},
    )


def _pyramid():
    return detection.backbone_utils.BackboneWithFPN(_backbone(), {"1": "0", "2": "1"}, [16, 16], 32)


def _anchors(*ratios):
    return AnchorGenerator(((8,), (16,), (32,)), (ratios,) * 3)


_RESIZE = {"min_size": 64, "max_size": 96}


def _two_stages(kind, **settings):
    return kind(
        _pyramid(),
        3,
        rpn_anchor_generator=_anchors(0.5, 2.0),
        rpn_pre_nms_top_n_test=30,
        rpn_post_nms_top_n_test=20,
        box_detections_per_img=6,
        **_RESIZE,
        **settings,
    )


def _keypoint_rcnn():
    head = detection.keypoint_rcnn.KeypointRCNNHeads(32, (16,))
    predictor = detection.keypoint_rcnn.KeypointRCNNPredictor(16, 4)
    return _two_stages(detection.KeypointRCNN, keypoint_head=head, keypoint_predictor=predictor)


def _one_stage(kind, *ratios):
    limits = {"score_thresh": 0.01, "topk_candidates": 30, "detections_per_img": 10}
    return kind(_pyramid(), 3, anchor_generator=_anchors(*ratios), **_RESIZE, **limits)


def _ssd():
    backbone = _backbone()
    backbone.out_channels = [16]
    limits = {"topk_candidates": 30, "detections_per_img": 10}
    return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2]]), (64, 64), 3, **limits)


def _efficientnet():
    stages = [
        models.efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 1),
        models.efficientnet.MBConvConfig(4, 5, 2, 8, 16, 2),
    ]
    return models.EfficientNet(stages, 0.2, num_classes=10)


def _regnet():
    blocks = models.regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], 0.25)
    return models.RegNet(blocks, num_classes=10)


def _mobilenet_v3():
    block = models.mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, False, "RE", 1, 1, 1), block(8, 5, 24, 16, True, "HS", 2, 1, 1)]
    return models.MobileNetV3(blocks, 32, num_classes=10)


def _mvit():
    block = video.mvit.MSBlockConfig
    blocks = [
        block(1, 8, 8, [3, 3, 3], [3, 3, 3], [1, 1, 1], [1, 2, 2]),
        block(2, 8, 16, [3, 3, 3], [3, 3, 3], [1, 2, 2], [1, 2, 2]),
    ]
    return video.MViT((32, 32), 4, blocks, True, False, True, True)


_CONVNEXT = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
_FRAME = picture(BATCH, 3, 128, 128)

MODELS = {
    "FasterRCNN": case(_photographs(), _two_stages, detection.FasterRCNN),
    "MaskRCNN": case(_photographs(), _two_stages, detection.MaskRCNN),
    "KeypointRCNN": case(_photographs(), _keypoint_rcnn),
    "RetinaNet": case(_photographs(), _one_stage, detection.RetinaNet, 0.5, 2.0),
    "FCOS": case(_photographs(), _one_stage, detection.FCOS, 1.0),
    "SSD": case(_photographs(), _ssd),
    "DeepLabV3": case(
        any_images(24), _segmenter, segmentation.DeepLabV3, segmentation.deeplabv3.DeepLabHead
    ),
    "FCN": case(any_images(24), _segmenter, segmentation.FCN, segmentation.fcn.FCNHead),
    "LRASPP": case(given(input=picture(BATCH, 3, *sides(24))), _lraspp),
    "RAFT": case(
        given(image1=_FRAME, image2=_FRAME, num_flow_updates=2), models.optical_flow.raft_small
    ),
    "AlexNet": case(images(96), models.alexnet, num_classes=10),
    "ConvNeXt": case(any_images(32), models.ConvNeXt, _CONVNEXT),
    "DenseNet": case(any_images(32), models.DenseNet, 4, (2, 2), 8),
    "EfficientNetV2": case(any_images(32), _efficientnet),
    "GoogLeNet": case(images(64), models.GoogLeNet, aux_logits=False, init_weights=False),
    "MaxVit": case(images(32), models.MaxVit, (32, 32), 8, 2, [8, 16], [1, 1], 4, 0.0),
    "MobileNetV3": case(any_images(32), _mobilenet_v3),
    "RegNet": case(any_images(32), _regnet),
    "ResNeXt": case(
        any_images(64), models.ResNet, models.resnet.Bottleneck, _ONES, groups=4, width_per_group=4
    ),
    "ShuffleNetV2": case(images(64), models.ShuffleNetV2, [2, 1, 1], [8, 16, 24, 32, 48]),
    "SqueezeNet": case(images(64), models.squeezenet1_1, num_classes=10),
    "SwinTransformer": case(images(40), models.SwinTransformer, [4, 4], 8, [2, 1], [1, 2], [4, 4]),
    "VisionTransformer": case(images(32), models.VisionTransformer, 32, 8, 1, 2, 24, 37),
    "MViT": case(_CLIPS, _mvit),
    "R(2+1)D": case(
        _CLIPS,
        video.VideoResNet,
        video.resnet.BasicBlock,
        [video.resnet.Conv2Plus1D] * 4,
        _ONES,
        video.resnet.R2Plus1dStem,
    ),
    "SwinTransformer3d": case(_CLIPS, video.SwinTransformer3d, [2, 4, 4], 8, [2], [2], [2, 3, 3]),
}
