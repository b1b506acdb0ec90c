"""Models from `transformers` with random weights, by the name of their class."""

import dataclasses
from collections.abc import Callable, Mapping

import torch
import transformers
from torch import nn
from torch.export import Dim

VOCABULARY, WIDTH = 61, 24

# Each configuration takes those that it has a field for.
_SMALL = {
    name: value
    for names, value in {
        "vocab_size": VOCABULARY,
        "hidden_size d_model n_embd dim": WIDTH,
        "num_hidden_layers num_layers n_layer n_layers": 2,
        "encoder_layers decoder_layers num_decoder_layers": 1,
        "num_attention_heads num_heads n_head n_heads": 4,
        "encoder_attention_heads decoder_attention_heads": 3,
        "num_key_value_heads": 2,
        "head_dim d_kv": 6,
        "intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim ffn_dim hidden_dim": 37,
        "image_size": 32,
        "patch_size": 8,
        "pad_token_id": 0,
        "bos_token_id decoder_start_token_id": 1,
        "eos_token_id": 2,
    }.items()
    for name in names.split()
}


@dataclasses.dataclass(frozen=True)
class Inputs:
    """`make` takes a value for each size. The first of `sizes` is the example's."""

    make: Callable[..., dict[str, torch.Tensor]]
    sizes: tuple[tuple[int, ...], ...]
    dynamic_shapes: Mapping[str, Mapping[int, object]] | None

    def static(self):
        return Inputs(self.make, self.sizes[:1], None)


def _padding_mask(batch, length):
    """The first row is full, and later ones are shorter."""
    lengths = (length - torch.arange(batch) * length // 4).clamp(min=1)
    return (torch.arange(length) < lengths[:, None]).long()


def _tokens(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def _text(batch, length):
    mask = _padding_mask(batch, length)
    return {"input_ids": _tokens(batch, length) * mask, "attention_mask": mask}


_BATCH = {0: Dim("batch", max=16)}
_SEQUENCE = {**_BATCH, 1: Dim("length", max=64)}
_TEXT_AXES = {"input_ids": _SEQUENCE, "attention_mask": _SEQUENCE}
TEXT = Inputs(_text, ((2, 11), (1, 1), (3, 40)), _TEXT_AXES)
TOKENS = Inputs(lambda *x: {"input_ids": _tokens(*x)}, TEXT.sizes, {"input_ids": _SEQUENCE})


def with_decoder(inputs):
    def make(*sizes):
        *own, steps = sizes
        return {**inputs.make(*own), "decoder_input_ids": _tokens(own[0], steps)}

    axes = {"decoder_input_ids": {**_BATCH, 1: Dim("steps", max=32)}}
    sizes = tuple((*own, steps) for own, steps in zip(inputs.sizes, (5, 1, 18), strict=False))
    return Inputs(make, sizes, {**inputs.dynamic_shapes, **axes})


def batch_of(name, *shape):
    return Inputs(lambda n: {name: torch.randn(n, *shape)}, ((2,), (1,), (3,)), {name: _BATCH})


def image(height=32, width=32):
    return batch_of("pixel_values", 3, height, width)


def any_image(least):
    axes = {**_BATCH, 2: Dim("height", min=least, max=256), 3: Dim("width", min=least, max=256)}
    return Inputs(
        lambda batch, *sides: {"pixel_values": torch.randn(batch, 3, *sides)},
        ((2, least + 13, least + 6), (1, least, least), (3, least + 2, 2 * least + 1)),
        {"pixel_values": axes},
    )


def signal(name, least, *features, masked=True):
    def make(batch, length):
        mask = {"attention_mask": _padding_mask(batch, length)} if masked else {}
        return {name: torch.randn(batch, length, *features), **mask}

    axes = {**_BATCH, 1: Dim("length", min=least, max=8000)}
    sizes = (2, 3 * least + 1), (1, least), (3, 5 * least + 3)
    return Inputs(make, sizes, dict.fromkeys(make(1, least), axes))


def both(first, second):
    return Inputs(
        lambda: {**first.make(*first.sizes[0]), **second.make(*second.sizes[0])}, ((),), None
    )


@dataclasses.dataclass(frozen=True)
class Architecture:
    inputs: Inputs
    settings: Mapping[str, object]
    defaults: Mapping[str, object]


def small(inputs, **settings):
    return Architecture(inputs, settings, _SMALL)


def full_size(side, **settings):
    return Architecture(image(side, side).static(), settings, {})


def make_model(name, architecture):
    kind = getattr(transformers, name.removesuffix("-full"))
    usual = kind.config_class()
    fields = {usual.attribute_map.get(key, key): x for key, x in architecture.defaults.items()}
    known = {key for key, value in vars(usual).items() if not isinstance(value, list | tuple)}
    settings = {key: value for key, value in fields.items() if key in known}
    torch.manual_seed(0)
    model = kind(kind.config_class(**{**settings, **architecture.settings})).eval()
    randomize(model, architecture.inputs)
    return model


@torch.no_grad()
def randomize(model, inputs):
    """A new model's biases are 0, its scales 1 and its matrices tiny, which would hide faults."""
    for tensor in model.parameters():
        if tensor.squeeze().ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        else:
            tensor.add_(torch.randn_like(tensor) * 0.2)
    for name, tensor in model.named_buffers():
        if name.endswith("codebook.embed"):
            tensor.normal_(std=0.2)
    # With statistics that fit the data, the input still shows after dozens of layers.
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    norms = [x for x in model.modules() if isinstance(x, kinds)]
    for norm in norms:
        norm.train().momentum = 0.95
        if norm.affine:  # Some start near 0, which would silence the input.
            norm.weight.normal_(1, 0.2)
    if norms:
        model(**inputs.make(*inputs.sizes[-1]))
    model.eval()


def tensors_of(value, path="output"):
    """Each tensor of a result, by its path. A loaded folder gives dicts in place of objects."""
    if isinstance(value, torch.Tensor):
        return {path: value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    found = (tensors_of(item, f"{path}.{key}") for key, item in items.items())
    return {} if isinstance(value, type) else {k: x for part in found for k, x in part.items()}


_PART = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "intermediate_size": 37,
}
TEXT_PART = {**_PART, "vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
VISION_PART = {**_PART, "image_size": 32, "patch_size": 8}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [12, 20],
    "depths": [1, 1],
    "out_features": ["stage2"],
}
_WAVE = {
    "conv_dim": (10, 14, 18),
    "conv_kernel": (10, 3, 2),
    "conv_stride": (5, 2, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
WAVE = signal("input_values", 100)
TRANSLATION = with_decoder(TEXT)

TEXT_MODELS = {
    "AlbertForMaskedLM": small(TEXT, embedding_size=10),
    "BartForConditionalGeneration": small(TRANSLATION),
    "BloomForCausalLM": small(TEXT),
    "ConvBertModel": small(TEXT, embedding_size=WIDTH),
    "DebertaV2ForSequenceClassification": small(
        TEXT,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        conv_kernel_size=3,
        pooler_hidden_size=WIDTH,
    ),
    "FalconForCausalLM": small(TEXT),
    "FNetModel": small(TOKENS.static()),
    "Gemma2ForCausalLM": small(TEXT, sliding_window=5, use_cache=False),
    "GPTJForCausalLM": small(TEXT, rotary_dim=4),
    "GptOssForCausalLM": small(TEXT.static(), **_EXPERTS, intermediate_size=36),
    "GPTNeoXForCausalLM": small(TEXT, hidden_size=32),
    "LlamaForCausalLM": small(TEXT),
    "MambaForCausalLM": small(TEXT.static(), state_size=5),
    "Mamba2ForCausalLM": small(TEXT.static(), num_heads=8, n_groups=2, state_size=5, chunk_size=4),
    "MixtralForCausalLM": small(TEXT, **_EXPERTS, intermediate_size=36),
    "ModernBertForMaskedLM": small(TEXT, local_attention=6, cls_token_id=1, sep_token_id=2),
    "MPNetModel": small(TEXT),
    "OPTForCausalLM": small(TEXT, word_embed_proj_dim=10),
    "PhiForCausalLM": small(TEXT, hidden_size=32),
    "Qwen3ForSequenceClassification": small(TEXT),
    "RobertaForQuestionAnswering": small(TEXT),
    "T5ForConditionalGeneration": small(TRANSLATION),
    "XLNetModel": small(TEXT, d_head=6, d_inner=37),
}
VISION_MODELS = {
    "BeitForImageClassification": small(image(), use_relative_position_bias=True),
    "CLIPModel": small(both(TEXT, image()), text_config=TEXT_PART, vision_config=VISION_PART),
    "ConvNextV2ForImageClassification": small(
        any_image(32), patch_size=4, num_stages=2, hidden_sizes=[10, 18], depths=[1, 2]
    ),
    "DetrForObjectDetection": small(image(45, 38), backbone_config=_RESNET, num_queries=7),
    "Dinov2Model": small(image(40, 56)),
    "DPTForDepthEstimation": small(
        image(),
        num_hidden_layers=4,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[6, 10, 12, 14],
        fusion_hidden_size=10,
    ),
    "EfficientNetForImageClassification": small(
        image(45, 38), width_coefficient=0.25, depth_coefficient=0.2, hidden_dim=320
    ),
    "LevitModel": small(
        image(64, 64), image_size=64, patch_size=16, hidden_sizes=[16, 32, 48], depths=[1, 1, 1]
    ),
    "MobileNetV2ForSemanticSegmentation": small(image(45, 38), depth_multiplier=0.25),
    "MobileViTForImageClassification": small(
        image(72, 64),
        patch_size=2,
        hidden_sizes=[8, 12, 16],
        neck_hidden_sizes=[4, 6, 8, 10, 12, 14, 18],
    ),
    "PoolFormerModel": small(any_image(64), hidden_sizes=[6, 10, 12, 14], depths=[1, 1, 1, 1]),
    "RegNetForImageClassification": small(
        any_image(33), embedding_size=8, hidden_sizes=[12, 24], depths=[1, 2], groups_width=4
    ),
    "SamModel": small(
        both(image(), batch_of("input_points", 1, 3, 2)),
        vision_config={
            **VISION_PART,
            "num_hidden_layers": 2,
            "output_channels": 16,
            "num_pos_feats": 8,
            "window_size": 3,
            "global_attn_indexes": [1],
            "mlp_dim": 37,
        },
        prompt_encoder_config={"hidden_size": 16, "image_size": 32, "patch_size": 8},
        mask_decoder_config={"hidden_size": 16, "num_attention_heads": 2, "mlp_dim": 37},
    ),
    "SegformerForSemanticSegmentation": small(
        image(64, 72), hidden_sizes=[4, 8, 10, 16], depths=[1, 1, 1, 1], decoder_hidden_size=12
    ),
    "SwinForImageClassification": small(
        image(36, 44), patch_size=2, embed_dim=12, depths=[2, 2], num_heads=[2, 3], window_size=4
    ),
    "Swinv2Model": small(
        image(), patch_size=2, embed_dim=12, depths=[2, 1], num_heads=[2, 3], window_size=4
    ),
    "VideoMAEModel": small(batch_of("pixel_values", 4, 3, 32, 32), num_frames=4),
    "YolosForObjectDetection": small(image(40, 56), image_size=[32, 48], num_detection_tokens=5),
}
SPEECH_MODELS = {
    "ASTForAudioClassification": small(
        batch_of("input_values", 45, 20), max_length=45, num_mel_bins=20
    ),
    "EncodecModel": small(
        batch_of("input_values", 1, 101),
        num_filters=4,
        upsampling_ratios=[4, 2],
        codebook_size=16,
        codebook_dim=WIDTH,
        sampling_rate=800,
        target_bandwidths=[1.2],
    ),
    "HubertForSequenceClassification": small(WAVE, **_WAVE),
    "MoonshineForConditionalGeneration": small(
        with_decoder(signal("input_values", 1400, masked=False)).static(),
        hidden_size=32,
        encoder_num_hidden_layers=1,
        decoder_num_hidden_layers=1,
    ),
    "SEWModel": small(WAVE.static(), **_WAVE),
    "Speech2TextForConditionalGeneration": small(
        with_decoder(signal("input_features", 9, 10)), input_feat_per_channel=10, conv_channels=14
    ),
    "SpeechT5HifiGan": small(
        signal("spectrogram", 4, 10, masked=False),
        model_in_dim=10,
        upsample_initial_channel=20,
        upsample_rates=[4, 2],
        upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3, 7],
        resblock_dilation_sizes=[[1, 3], [1, 5]],
    ),
    "Wav2Vec2BertModel": small(
        signal("input_features", 5, 10),
        feature_projection_input_dim=10,
        conv_depthwise_kernel_size=5,
    ),
    "Wav2Vec2ConformerModel": small(WAVE, **_WAVE, conv_depthwise_kernel_size=5),
    "Wav2Vec2ForCTC": small(WAVE, **_WAVE),
    "WavLMModel": small(WAVE, **_WAVE),
    "WhisperForConditionalGeneration": small(
        with_decoder(batch_of("input_features", 10, 38)),
        num_mel_bins=10,
        max_source_positions=19,
    ),
}
# Their stages differ in shape, so their kernels do not repeat and their code grows with depth.
FULL_SIZE_MODELS = {
    "DetrForObjectDetection-full": full_size(
        224, backbone_config={"model_type": "resnet", "out_features": ["stage4"]}
    ),
    "EfficientNetModel-full": full_size(
        224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    ),
    "MobileViTModel-full": full_size(256),
    "SwinModel-full": full_size(224),
}
ARCHITECTURES = {**TEXT_MODELS, **VISION_MODELS, **SPEECH_MODELS, **FULL_SIZE_MODELS}
