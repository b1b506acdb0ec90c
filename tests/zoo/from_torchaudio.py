"""torchaudio's models, and the transforms that are the front ends of such models."""

from torchaudio import models, transforms

from tests.zoo.cases import BATCH, Axis, below, case, given, lengths, normal

_SAMPLES, _FRAMES = Axis("samples", (901, 400, 1603)), Axis("frames", (21, 8, 40))
_STEPS = Axis("steps", (5, 2, 9))
_SOUND = given(waveform=normal(BATCH, _SAMPLES))
_WAVES = given(waveforms=normal(BATCH, _SAMPLES), lengths=lengths(_SAMPLES))
_FEATURES = given(input=normal(BATCH, _FRAMES, 16), lengths=lengths(_FRAMES))
_WAV2VEC2 = {
    "extractor_conv_layer_config": [(8, 10, 5), (12, 3, 2), (12, 2, 2)],
    "extractor_conv_bias": True,
    "encoder_embed_dim": 24,
    "encoder_projection_dropout": 0.1,
    "encoder_pos_conv_kernel": 8,
    "encoder_pos_conv_groups": 2,
    "encoder_num_layers": 1,
    "encoder_num_heads": 2,
    "encoder_attention_dropout": 0.1,
    "encoder_ff_interm_features": 37,
    "encoder_ff_interm_dropout": 0.1,
    "encoder_dropout": 0.1,
    "encoder_layer_norm_first": False,
    "encoder_layer_drop": 0.1,
    "aux_num_out": 10,
}

MODELS = {
    "Conformer": case(_FEATURES, models.Conformer, 16, 2, 24, 1, 5),
    "ConvTasNet": case(
        given(input=normal(BATCH, 1, _SAMPLES)), models.ConvTasNet, 2, 16, 12, 3, 8, 12, 2, 1
    ),
    "DeepSpeech": case(given(x=normal(BATCH, 1, _FRAMES, 16)), models.DeepSpeech, 16, 24),
    "Emformer": case(_FEATURES, models.Emformer, 16, 2, 24, 1, 4, left_context_length=3),
    "HDemucs": case(
        given(input=normal(BATCH, 2, _SAMPLES)),
        models.HDemucs,
        ["voice", "rest"],
        channels=8,
        nfft=64,
        depth=3,
        dconv_depth=1,
    ),
    "RNNT": case(
        given(
            sources=normal(BATCH, _FRAMES, 16),
            source_lengths=lengths(_FRAMES),
            targets=below(10, BATCH, _STEPS),
            target_lengths=lengths(_STEPS),
        ),
        models.emformer_rnnt_model,
        input_dim=16,
        encoding_dim=12,
        num_symbols=10,
        segment_length=4,
        right_context_length=2,
        time_reduction_input_dim=8,
        time_reduction_stride=2,
        transformer_num_heads=2,
        transformer_ffn_dim=24,
        transformer_num_layers=1,
        transformer_dropout=0.1,
        transformer_activation="gelu",
        transformer_left_context_length=3,
        transformer_max_memory_size=0,
        transformer_weight_init_scale_strategy="depthwise",
        transformer_tanh_on_mem=True,
        symbol_embedding_dim=8,
        num_lstm_layers=1,
        lstm_layer_norm=True,
        lstm_layer_norm_epsilon=1e-3,
        lstm_dropout=0.1,
    ),
    "SquimObjective": case(
        given(x=normal(BATCH, _SAMPLES)), models.squim_objective_model, 8, 16, 8, 2, 8, 1, "LSTM", 7
    ),
    "Wav2Letter": case(given(x=normal(BATCH, 13, _FRAMES)), models.Wav2Letter, 10, "mfcc", 13),
    "Wav2Vec2": case(_WAVES, models.wav2vec2_model, "layer_norm", **_WAV2VEC2),
    "WaveRNN": case(
        given(waveform=normal(BATCH, 1, 24), specgram=normal(BATCH, 1, 10, 10)),
        models.WaveRNN,
        [2, 2],
        16,
        4,
        n_res_block=1,
        n_rnn=12,
        n_fc=12,
        n_freq=10,
        n_hidden=8,
        n_output=8,
    ),
    "WavLM": case(
        given(waveforms=normal(BATCH, _SAMPLES)),
        models.wavlm_model,
        "group_norm",
        encoder_num_buckets=16,
        encoder_max_distance=40,
        **_WAV2VEC2,
    ),
    "MelSpectrogram": case(_SOUND, transforms.MelSpectrogram, n_fft=100, n_mels=12),
    "MFCC": case(_SOUND, transforms.MFCC, n_mfcc=8, melkwargs={"n_fft": 128, "n_mels": 12}),
    "Resample": case(_SOUND, transforms.Resample, 48000, 32000),
}
