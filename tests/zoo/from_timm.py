"""A model from each of many families of `timm`, made shallow and narrow by its own arguments."""

import functools

from timm import create_model, models

from tests.zoo.cases import any_images, case, images


def _named(name, inputs, **settings):
    return case(inputs, create_model, name, num_classes=10, **settings)


def _fixed(name, side, **settings):
    return _named(name, images(side), img_size=side, **settings)


_ONES, _WIDTHS, _HEADS = (1, 1, 1, 1), (8, 16, 24, 32), (1, 2, 2, 4)
_vit = functools.partial(_fixed, side=32, patch_size=8, embed_dim=24, depth=1, num_heads=2)
_mixer = functools.partial(
    case, images(32), models.MlpMixer, img_size=32, patch_size=8, num_blocks=1, embed_dim=24
)

MODELS = {
    "ByobNet": _named("test_byobnet", images(64)),
    "CaiT": _vit("cait_xxs24_224"),
    "CAFormer": case(
        any_images(32),
        models.MetaFormer,
        depths=(1, 1),
        dims=(16, 32),
        token_mixers=[models.metaformer.SepConv, models.metaformer.Attention],
        norm_layers=[models.metaformer.LayerNorm2dNoBias, models.metaformer.LayerNormNoBias],
    ),
    "CoaT": _fixed("coat_lite_tiny", 64, embed_dims=(16, 16, 32, 32), serial_depths=_ONES),
    "CoAtNet": _named("test_coatnet", images(160)),
    "ConViT": _vit("convit_tiny", depth=2, local_up_to_layer=1, num_heads=4, embed_dim=6),
    "ConvMixer": case(any_images(16), models.ConvMixer, 16, 2, kernel_size=5, patch_size=4),
    "CrossViT": _fixed(
        "crossvit_tiny_240", 48, img_scale=(1.0, 2 / 3), embed_dim=[12, 24], depth=[[1, 1, 0]]
    ),
    "DaViT": _named("davit_tiny", images(48), depths=(1, 1), embed_dims=(12, 24), num_heads=(1, 2)),
    "DeiT": _vit("deit_tiny_distilled_patch16_224"),
    "DLA": _named("dla34", images(64), levels=[1] * 6, channels=[4, 8, *_WIDTHS]),
    "DPN": _named("dpn48b", images(64), k_r=16, groups=4, k_sec=_ONES, inc_sec=(4, 4, 8, 8)),
    "ECA-ResNet": _named("ecaresnet26t", images(64), layers=_ONES, channels=_WIDTHS),
    "EdgeNeXt": _named("edgenext_xx_small", images(64), depths=(1, 1, 1, 2), dims=_WIDTHS),
    "EfficientFormer": _named("efficientformer_l1", images(224), depths=_ONES, embed_dims=_WIDTHS),
    "EfficientNet-EvoNorm": _named("test_efficientnet_evos", images(64)),
    "EfficientViT": _named("efficientvit_b0", images(96), depths=(1,) * 5, head_widths=(32, 48)),
    "EVA-02": _vit("eva02_tiny_patch14_224"),
    "FasterNet": _named("fasternet_t0", any_images(32), embed_dim=8, depths=(1, 1)),
    "FastViT": _named("fastvit_sa12", images(64), layers=_ONES, embed_dims=(8, 16, 16, 32)),
    "FocalNet": case(any_images(32), models.FocalNet, embed_dim=8, depths=(1, 1)),
    "gMLP": _mixer(
        block_layer=models.mlp_mixer.SpatialGatingBlock,
        mlp_layer=models.mlp_mixer.GatedMlp,
        mlp_ratio=4,
    ),
    "Hiera": _fixed("hiera_tiny_224", 64, embed_dim=8, stages=_ONES),
    "InceptionNeXt": _named("inception_next_atto", any_images(32), depths=(1, 1), dims=(8, 16)),
    "MambaOut": _named("mambaout_femto", any_images(32), depths=(1, 1), dims=(8, 16)),
    "MLP-Mixer": _mixer(),
    "NesT": case(
        images(32),
        models.Nest,
        32,
        num_levels=2,
        embed_dims=(8, 16),
        num_heads=(1, 2),
        depths=(1, 1),
    ),
    "NFNet": _named("test_nfnet", images(64)),
    "PiT": _fixed("pit_ti_224", 48, base_dims=[4, 4, 4], depth=[1, 1, 1]),
    "PVTv2": _named("pvt_v2_b0", images(64), depths=_ONES, embed_dims=_WIDTHS, num_heads=_HEADS),
    "RepViT": _named("repvit_m0_9", images(32), embed_dim=(8, 16), depth=(1, 1)),
    "Res2Net": _named("res2net50_26w_4s", images(64), layers=_ONES, channels=_WIDTHS),
    "ResNeSt": _named("resnest14d", images(64), channels=_WIDTHS),
    "Sequencer": _named(
        "sequencer2d_s",
        images(42),
        layers=[1, 1],
        patch_sizes=[7, 2],
        embed_dims=[8, 16],
        hidden_sizes=[4, 6],
        mlp_ratios=[2, 2],
    ),
    "SKNet": _named("skresnet18", images(64), layers=_ONES, channels=_WIDTHS),
    "StarNet": _named("starnet_s050", any_images(32), base_dim=8, depths=[1, 1]),
    "SwiftFormer": _named("swiftformer_xs", images(64), layers=_ONES, embed_dims=_WIDTHS),
    "TinyViT": _named(
        "tiny_vit_5m_224", images(64), embed_dims=_WIDTHS, depths=_ONES, num_heads=_HEADS
    ),
    "TNT": _fixed("tnt_s_patch16_224", 32, embed_dim=24, inner_dim=8, depth=1),
    "Twins": _fixed(
        "twins_svt_small", 64, embed_dims=_WIDTHS, num_heads=_HEADS, depths=[2, 1, 1, 1]
    ),
    "Visformer": _fixed("visformer_tiny", 64, init_channels=4, embed_dim=48, depth=(1, 1, 1)),
    "ViT-RelPos": _vit("vit_relpos_small_patch16_224"),
    "VOLO": case(
        images(32),
        models.VOLO,
        _ONES,
        img_size=32,
        stem_hidden_dim=8,
        embed_dims=(12, 24, 24, 24),
        num_heads=(2, 2, 2, 2),
    ),
    "XCiT": _named("xcit_nano_12_p16_224", any_images(32), embed_dim=32, depth=1),
}
