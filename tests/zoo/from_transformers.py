"""The table that the test suite samples, and more of `transformers`."""

import dataclasses
import functools

from torch.export import Dim

from tests.helpers.architectures import (
    ARCHITECTURES,
    TEXT,
    TEXT_PART,
    TOKENS,
    TRANSLATION,
    VISION_PART,
    VOCABULARY,
    WAVE,
    Inputs,
    any_image,
    batch_of,
    image,
    make_model,
    signal,
    small,
    with_decoder,
)
from tests.zoo.cases import BATCH, Axis, Case, below, given, normal, picture

_TEXTS_AND_IMAGES = given(
    input_ids=below(VOCABULARY, BATCH, Axis("length", (11, 2, 16))),
    pixel_values=picture(BATCH, 3, 32, 32),
)
# The table has static sizes for these.
_DYNAMIC_INPUTS = {
    "FNetModel": TOKENS,
    "GptOssForCausalLM": TEXT,
    "MambaForCausalLM": TEXT,
    "Mamba2ForCausalLM": TEXT,
    "CLIPModel": _TEXTS_AND_IMAGES,
    "SamModel": given(pixel_values=picture(BATCH, 3, 32, 32), input_points=normal(BATCH, 1, 3, 2)),
    "MoonshineForConditionalGeneration": with_decoder(signal("input_values", 1400, masked=False)),
    "SEWModel": WAVE,
    "DetrForObjectDetection-full": image(224, 224),
    "EfficientNetModel-full": image(224, 224),
    "MobileViTModel-full": image(256, 256),
    "SwinModel-full": image(224, 224),
}
_one_layer = functools.partial(small, num_hidden_layers=1)
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_MORE = {
    "BertForMaskedLM": _one_layer(TEXT),
    "CodeGenForCausalLM": small(TEXT, n_layer=1, rotary_dim=4),
    "CohereForCausalLM": _one_layer(TEXT),
    "DeepseekV3ForCausalLM": _one_layer(
        TEXT,
        **_EXPERTS,
        num_key_value_heads=4,
        first_k_dense_replace=0,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        kv_lora_rank=8,
        q_lora_rank=12,
        qk_rope_head_dim=6,
        qk_nope_head_dim=4,
        v_head_dim=8,
    ),
    "DistilBertForTokenClassification": small(TEXT, n_layers=1),
    "ElectraForPreTraining": _one_layer(TEXT, embedding_size=10),
    "EsmForMaskedLM": _one_layer(TEXT, position_embedding_type="rotary", mask_token_id=3),
    "Gemma3ForCausalLM": _one_layer(TEXT),
    "GPT2LMHeadModel": small(TEXT, n_layer=1),
    "GPTBigCodeForCausalLM": small(TEXT, n_layer=1),
    "GPTNeoForCausalLM": small(TEXT, attention_types=[[["global", "local"], 1]], window_size=4),
    "Lfm2ForCausalLM": small(TEXT, layer_types=["conv", "full_attention"]),
    "LongformerModel": _one_layer(TEXT, attention_window=8),
    "MarianMTModel": small(TRANSLATION, decoder_vocab_size=VOCABULARY),
    "MistralForCausalLM": _one_layer(TEXT),
    "MobileBertModel": _one_layer(
        TEXT, embedding_size=10, intra_bottleneck_size=12, num_feedforward_networks=2
    ),
    "MptForCausalLM": small(TEXT, n_layers=1),
    "Olmo2ForCausalLM": _one_layer(TEXT),
    "Qwen2MoeForCausalLM": _one_layer(
        TEXT, **_EXPERTS, num_experts=4, shared_expert_intermediate_size=12
    ),
    "RoFormerModel": _one_layer(TEXT, embedding_size=24),
    "RwkvForCausalLM": small(TOKENS, attention_hidden_size=24, intermediate_size=37),
    "SwitchTransformersEncoderModel": small(TEXT, num_experts=3, num_sparse_encoder_layers=1),
    "ResNetForImageClassification": small(
        any_image(33), embedding_size=8, hidden_sizes=[12, 20], depths=[1, 1]
    ),
    "SiglipModel": small(_TEXTS_AND_IMAGES, text_config=TEXT_PART, vision_config=VISION_PART),
    "TimesformerModel": _one_layer(batch_of("pixel_values", 4, 3, 32, 32), num_frames=4),
    "ViTForImageClassification": _one_layer(image()),
    "PatchTSTForPrediction": _one_layer(
        batch_of("past_values", 32, 3), num_input_channels=3, patch_length=8, patch_stride=4
    ),
}


def _from_two_tokens(inputs):
    """Each axis that may be 1 doubles the number of traces, so here only the batch may."""
    dims = {x.__name__: x for axes in inputs.dynamic_shapes.values() for x in axes.values()}
    for name in dims.keys() - {"batch"}:
        dims[name] = Dim(name, min=max(dims[name].min, 2), max=dims[name].max)
    shapes = {
        name: {at: dims[x.__name__] for at, x in axes.items()}
        for name, axes in inputs.dynamic_shapes.items()
    }
    sizes = tuple((batch, *(max(x, 2) for x in rest)) for batch, *rest in inputs.sizes)
    return Inputs(inputs.make, sizes, shapes)


def _case(name, architecture):
    inputs = _from_two_tokens(_DYNAMIC_INPUTS.get(name, architecture.inputs))
    architecture = dataclasses.replace(architecture, inputs=inputs)
    return Case(functools.partial(make_model, name, architecture), inputs)


MODELS = {name: _case(name, x) for name, x in {**_MORE, **ARCHITECTURES}.items()}
