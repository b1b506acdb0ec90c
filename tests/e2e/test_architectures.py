"""Builds architectures from `transformers` as a user would, and compares them with eager.

The tests take a part of them. `make zoo` takes all.
"""

import pytest
import torch
import transformers

import ingot
from tests.helpers.architectures import ARCHITECTURES, make_model, tensors_of
from tests.helpers.sweeps import sampled

MOST_BYTES = 170_000
MOST_ERROR = 2e-5

WITH_DYNAMIC_SIZES = ["LlamaForCausalLM", "Dinov2Model", "SpeechT5HifiGan"]
WITH_STATIC_SIZES = [
    "AlbertForMaskedLM",
    "BartForConditionalGeneration",
    "BloomForCausalLM",
    "DebertaV2ForSequenceClassification",
    "FNetModel",
    "MambaForCausalLM",
    "MixtralForCausalLM",
    "ModernBertForMaskedLM",
    "T5ForConditionalGeneration",
    "CLIPModel",
    "ConvNextV2ForImageClassification",
    "DetrForObjectDetection",
    "SegformerForSemanticSegmentation",
    "SwinForImageClassification",
    "ASTForAudioClassification",
    "EncodecModel",
    "Speech2TextForConditionalGeneration",
    "WavLMModel",
]


def relative_error(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if torch.equal(actual, expected):
        return 0.0
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@torch.no_grad()
def check(name, folder, dynamic):
    architecture = ARCHITECTURES[name]
    module, inputs = make_model(name, architecture), architecture.inputs
    inputs = inputs if dynamic else inputs.static()
    example = inputs.make(*inputs.sizes[0])
    ingot.build(module, example, out=folder, dynamic_shapes=inputs.dynamic_shapes)
    assert (folder / "libmodel.so").stat().st_size < MOST_BYTES
    model = ingot.load(folder)
    for sizes in inputs.sizes:
        given = inputs.make(*sizes)
        actual, expected = tensors_of(model(**given)), tensors_of(module(**given))
        assert expected and actual.keys() == expected.keys()
        for path in expected:
            error = relative_error(actual[path], expected[path])
            assert error < MOST_ERROR, f"{path} is off by {error:.1e} for {sizes}"


@pytest.mark.parametrize("name", sampled(WITH_DYNAMIC_SIZES + WITH_STATIC_SIZES, 4))
def test_an_architecture_is_small_and_agrees_with_eager(name, tmp_path):
    check(name, tmp_path, dynamic=name in WITH_DYNAMIC_SIZES)


@torch.no_grad()
def test_eager_decodes_on_from_the_cache_of_a_compiled_model():
    architecture = ARCHITECTURES["OPTForCausalLM"]
    module = make_model("OPTForCausalLM", architecture)
    tokens = architecture.inputs.make(1, 8)["input_ids"]
    prompt = {"input_ids": tokens[:, :-1]}
    cache = ingot.compile(module, prompt)(**prompt).past_key_values
    assert type(cache) is transformers.DynamicCache
    step = module(tokens[:, -1:], past_key_values=cache).logits
    torch.testing.assert_close(step, module(tokens).logits[:, -1:])
