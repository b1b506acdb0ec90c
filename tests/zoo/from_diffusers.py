"""The denoisers, autoencoders and adapters that the pipelines of `diffusers` are made of."""

import diffusers
import torch

from tests.zoo.cases import BATCH, Axis, Filled, below, case, given, normal, picture, sides

_WORDS, _PATCHES = Axis("words", (5, 2, 9)), Axis("patches", (12, 4, 20))
# The embedding of a time is a sine, so in float32 that of a late one has few digits.
_TIME = below(50, BATCH)
_PROMPT = {"timestep": _TIME, "encoder_hidden_states": normal(BATCH, _WORDS, 12)}
_LATENTS, _ANY_LATENTS = picture(BATCH, 4, 8, 8), picture(BATCH, 4, *sides(8, 2))
_IMAGES = given(sample=picture(BATCH, 3, *sides(8, 2)))
_STAGES = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_CONDITIONED = {
    **_STAGES,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "cross_attention_dim": 12,
    "attention_head_dim": 2,
}
_CODER = {
    **_STAGES,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_LAYER = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4}


def _case(name, inputs, **settings):
    return name, case(inputs, lambda: getattr(diffusers, name)(**settings))


MODELS = dict(
    [
        _case(
            "UNet2DModel",
            given(sample=_ANY_LATENTS, timestep=_TIME),
            **_STAGES,
            in_channels=4,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        ),
        _case(
            "UNet2DConditionModel",
            given(sample=_ANY_LATENTS, **_PROMPT),
            **_CONDITIONED,
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        ),
        _case(
            "ControlNetModel",
            given(sample=_LATENTS, **_PROMPT, controlnet_cond=picture(BATCH, 3, 16, 16)),
            **_CONDITIONED,
            conditioning_embedding_out_channels=(4, 8),
        ),
        _case(
            "T2IAdapter",
            given(x=picture(BATCH, 3, *sides(8, 2))),
            channels=[8, 16],
            num_res_blocks=1,
            downscale_factor=2,
        ),
        _case("AutoencoderKL", _IMAGES, **_CODER),
        _case("VQModel", _IMAGES, **_CODER, num_vq_embeddings=16),
        _case(
            "AutoencoderDC",
            given(sample=picture(BATCH, 3, 16, 16)),
            latent_channels=4,
            attention_head_dim=4,
            encoder_block_types=("ResBlock", "EfficientViTBlock"),
            decoder_block_types=("ResBlock", "EfficientViTBlock"),
            encoder_block_out_channels=(8, 16),
            decoder_block_out_channels=(8, 16),
            encoder_layers_per_block=(1, 1),
            decoder_layers_per_block=(1, 1),
            encoder_qkv_multiscales=((), (5,)),
            decoder_qkv_multiscales=((), (5,)),
        ),
        _case(
            "AutoencoderOobleck",
            given(sample=normal(BATCH, 2, Axis("samples", (50, 16, 81)))),
            encoder_hidden_size=8,
            downsampling_ratios=[2],
            channel_multiples=[2],
            decoder_channels=8,
            decoder_input_channels=4,
        ),
        _case(
            "DiTTransformer2DModel",
            given(hidden_states=_LATENTS, timestep=_TIME, class_labels=below(10, BATCH)),
            **_LAYER,
            sample_size=8,
        ),
        _case(
            "PixArtTransformer2DModel",
            given(hidden_states=_ANY_LATENTS, **_PROMPT),
            **_LAYER,
            sample_size=8,
            cross_attention_dim=24,
            caption_channels=12,
        ),
        _case(
            "SD3Transformer2DModel",
            given(hidden_states=_ANY_LATENTS, **_PROMPT, pooled_projections=normal(BATCH, 10)),
            **_LAYER,
            sample_size=8,
            joint_attention_dim=12,
            caption_projection_dim=24,
            pooled_projection_dim=10,
        ),
        _case(
            "FluxTransformer2DModel",
            given(
                hidden_states=normal(BATCH, _PATCHES, 4),
                encoder_hidden_states=normal(BATCH, _WORDS, 12),
                pooled_projections=normal(BATCH, 10),
                timestep=Filled(lambda x: torch.rand(x) / 20, (BATCH,)),
                img_ids=normal(_PATCHES, 3),
                txt_ids=normal(_WORDS, 3),
            ),
            **_LAYER,
            num_single_layers=1,
            joint_attention_dim=12,
            pooled_projection_dim=10,
            axes_dims_rope=(4, 4, 4),
        ),
        _case(
            "SanaTransformer2DModel",
            given(hidden_states=_ANY_LATENTS, **_PROMPT),
            **_LAYER,
            num_cross_attention_heads=2,
            cross_attention_head_dim=12,
            cross_attention_dim=24,
            caption_channels=12,
        ),
        _case(
            "WanTransformer3DModel",
            given(hidden_states=picture(BATCH, 4, Axis("frames", (3, 2, 5)), 8, 8), **_PROMPT),
            **_LAYER,
            text_dim=12,
            ffn_dim=37,
            rope_max_seq_len=32,
        ),
        _case(
            "CogVideoXTransformer3DModel",
            given(
                hidden_states=picture(BATCH, 2, 4, 8, 8),
                encoder_hidden_states=normal(BATCH, 5, 12),
                timestep=_TIME,
            ),
            **{**_LAYER, "attention_head_dim": 16},
            time_embed_dim=8,
            text_embed_dim=12,
            sample_width=8,
            sample_height=8,
            sample_frames=5,
            max_text_seq_length=5,
        ),
        _case(
            "PriorTransformer",
            given(
                hidden_states=normal(BATCH, 12),
                timestep=_TIME,
                proj_embedding=normal(BATCH, 12),
                encoder_hidden_states=normal(BATCH, 5, 12),
            ),
            num_attention_heads=2,
            attention_head_dim=12,
            num_layers=1,
            embedding_dim=12,
            num_embeddings=5,
        ),
    ]
)
