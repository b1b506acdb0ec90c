"""Builds architectures from `transformers` as a user would, and compares them with eager.

The tests take a part of them. `python -m tests.e2e.test_architectures [PATTERN...]` takes all.
"""

import fnmatch
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
import transformers

import ingot
from tests.helpers.architectures import ARCHITECTURES, make_model
from tests.helpers.sweeps import sampled

MOST_BYTES = 170_000
"""The bound that docs/models.md states."""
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


def tensors_of(value, path="output"):
    """Each tensor of a result, by its path. A loaded folder gives dicts in place of objects."""
    if isinstance(value, torch.Tensor):
        return {path: value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    found = (tensors_of(item, f"{path}.{key}") for key, item in items.items())
    return {} if isinstance(value, type) else {k: x for part in found for k, x in part.items()}


def relative_error(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if torch.equal(actual, expected):
        return 0.0
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@torch.no_grad()
def check(name, folder, dynamic=True):
    """The size of the library, and the largest error of any output for any of the sizes."""
    architecture = ARCHITECTURES[name]
    module, inputs = make_model(name, architecture), architecture.inputs
    inputs = inputs if dynamic else inputs.static()
    example = inputs.make(*inputs.sizes[0])
    ingot.build(module, example, out=folder, dynamic_shapes=inputs.dynamic_shapes)
    size = (folder / "libmodel.so").stat().st_size
    assert size < MOST_BYTES
    model, errors = ingot.load(folder), []
    for sizes in inputs.sizes:
        given = inputs.make(*sizes)
        actual, expected = tensors_of(model(**given)), tensors_of(module(**given))
        assert expected and actual.keys() == expected.keys()
        for path in expected:
            errors.append(relative_error(actual[path], expected[path]))
            assert errors[-1] < MOST_ERROR, f"{path} is off by {errors[-1]:.1e} for {sizes}"
    return size, max(errors)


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


def main(patterns):
    transformers.logging.set_verbosity_error()
    failures = 0
    for name, architecture in ARCHITECTURES.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        start, kind = (
            time.monotonic(),
            "dynamic" if architecture.inputs.dynamic_shapes else "static",
        )
        try:
            with tempfile.TemporaryDirectory() as folder:
                size, error = check(name, Path(folder))
            outcome = f"{size // 1000:4} KB  error {error:.0e}  {time.monotonic() - start:3.0f} s"
        except Exception:
            failures, outcome = failures + 1, f"FAILED\n{traceback.format_exc(-1, chain=False)}"
        print(f"{name:38}{kind:8}{outcome}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
